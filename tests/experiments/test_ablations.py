import functools
import json
import shlex
import shutil

import pytest

from experiments import ablations
from experiments.ablation_tables import REDUCED_VARIANTS, TABLES
from jaxrestore import bundled, cli
from jaxrestore.analysis.flops import count_flops, count_params
from jaxrestore.evaluation import published
from tests.helpers import make_random_image, save_image

pytestmark = pytest.mark.slow


def list_configs(capsys, *arguments):
    """Returns the config of each command that the `list` action prints."""
    ablations.main(["list", *arguments])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    return [cli.parse_config(argv[argv.index("--config") :], "train", "") for argv in commands]


@functools.cache
def compute_model_size(model):
    """Returns millions of parameters and billions of FLOPs, as the papers report them."""
    return count_params(model) / 1e6, count_flops(model, 1, 256, 256) / 1e9


def copy_weights(weights_path, workdir):
    workdir.mkdir(parents=True)
    shutil.copy(weights_path, workdir / "model.safetensors")


def collect_mhssm_row(capsys, directory, *flags):
    """Scores the runs in `directory` on one image, and returns the printed table."""
    save_image(directory / "Urban100/a.png", make_random_image(32, 32))
    path_flags = "--workdir", str(directory), "--data", str(directory / "Urban100")
    ablations.main(["collect", "eamamba-8", *path_flags, "--row", "2", *flags])
    return capsys.readouterr().out


@pytest.mark.parametrize("table", TABLES)
def test_list_prints_a_model_of_the_published_size_for_each_row(table, capsys):
    path_with_shell_syntax = "my data; $(x)"
    configs = list_configs(capsys, table, "--data", path_with_shell_syntax)
    variants, paper_rows = TABLES[table].variants, published.load_table(table)
    assert len({config.model for config in configs}) == len(configs)
    assert len({config.workdir for config in configs}) == len(configs)
    assert {variant.paper_label for variant in variants} >= paper_rows.keys()
    for config, variant in zip(configs, variants, strict=True):
        assert str(config.data.root) == path_with_shell_syntax
        paper_row = paper_rows[variant.paper_label] if variant.paper_label else None
        if paper_row and paper_row.params:
            tolerance = 0.05 if variant.name == "unet" else 0.005  # The U-Net is our own design.
            expected_size = pytest.approx((paper_row.params, paper_row.flops), rel=tolerance)
            assert compute_model_size(config.model) == expected_size


@pytest.mark.parametrize("table", REDUCED_VARIANTS)
def test_list_reduced_prints_a_small_run_for_each_row_and_seed(table, capsys):
    configs = list_configs(capsys, table, "--data", "photos", "--reduced")
    assert len({(config.model, config.seed) for config in configs}) == 10
    assert len({config.workdir for config in configs}) == 10
    assert max(map(count_params, {config.model for config in configs})) < 3e6


def test_collect_prints_the_published_score_and_caveats(identity_model_path, tmp_path, capsys):
    copy_weights(identity_model_path, tmp_path / "eamamba-8/gaussian/mhssm")
    table = collect_mhssm_row(capsys, tmp_path)
    assert "| 32.89        | the paper has 100 images, and this has 1; a shorter run" in table


def test_collect_prints_the_mean_and_each_score_of_seeds(identity_model_path, tmp_path, capsys):
    workdirs = [tmp_path / f"eamamba-8/reduced/mhssm-seed{seed}" for seed in (1, 2)]
    copy_weights(identity_model_path, workdirs[0])
    copy_weights(bundled.WEIGHTS_DIRECTORY / "denoise-small.safetensors", workdirs[1])
    table = collect_mhssm_row(capsys, tmp_path, "--reduced")
    first, second = (json.loads((path / "scores.json").read_text())["psnr"] for path in workdirs)
    assert first != second
    assert f"{(first + second) / 2:.3f} ({first:.3f}, {second:.3f})" in table
