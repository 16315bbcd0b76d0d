"""Every shipped config trains for one step on a synthetic dataset with its dataset's layout.

Compiling the step takes most of the time. The networks are therefore minimal, and constants that
do not affect the program's structure are equal, so that configs share entries of the cache.
"""

import math

import pytest

from jaxrestore import train
from jaxrestore.config import load_config
from jaxrestore.weights.locate import load_weights
from tests.helpers import REPOSITORY_ROOT, read_metric_rows
from tests.synthetic_datasets import DATASET_WRITERS_BY_CONFIG, write_dfwb, write_uieb

CLEAN_IMAGE_CONFIGS = ["deblur", "dehaze", "denoise_small", "upscale_x2", "upscale_x4"]
CONFIGS_TESTED_ELSEWHERE = ["demo", "nafnet"]

COMMON_FLAGS = (
    "--steps 1 --batch 2 --crop 16 --validation.crop 16 --compute.no-remat --model.width 8"
    " --seed 0 --optimizer.lr 1e-3 --optimizer.weight-decay 0.05 --schedule.hold 0"
)
SMALL_BLOCK_FLAGS = "--model.block.directions 2 --model.block.states 2 --model.block.mixer none"
FLAGS_BY_ARCHITECTURE = {
    "eamamba": f"--model.depths 0 1 --model.refinement 0 {SMALL_BLOCK_FLAGS}",
    "eamamba_sr": f"--model.depths 1 {SMALL_BLOCK_FLAGS}",
    "pixmamba": (
        "--model.depths 1 1 --model.states 4 --model.no-attention --model.upsampler conv"
        " --model.pixel-stages 1 --model.pixel-states 4 --model.pixel-directions 2"
    ),
}
HOLDOUT_FLAGS = "--validation.holdout 1"
# The synthetic images are constant, so without noise the gradient can be zero.
NOISE_FLAGS = (
    "--data.degradation.noise 20 30 --data.degradation.jpeg-instead 0"
    " --data.degradation.untouched 0 --data.degradation.flat 0 --data.degradation.faded 0"
)


def make_case(config_name, write_dataset, flags="", case_id=None):
    return pytest.param(config_name, write_dataset, flags, id=case_id or config_name)


CASES = [
    *(
        make_case(name, write_dataset, "--data.resize 16" if name == "uieb" else "")
        for name, write_dataset in DATASET_WRITERS_BY_CONFIG.items()
    ),
    make_case(
        "dpdd",
        DATASET_WRITERS_BY_CONFIG["dpdd"],
        "--model.dual-pixel --model.in-channels 6",
        case_id="dpdd_dual_pixel",
    ),
    make_case("underwater", write_uieb, HOLDOUT_FLAGS),
    *(
        make_case(name, write_dfwb, f"{HOLDOUT_FLAGS} {NOISE_FLAGS}")
        for name in CLEAN_IMAGE_CONFIGS
    ),
    make_case(
        "custom",
        write_dfwb,
        f"--data.targets DIV2K_train_HR --data.degradation.blur 1 2 {NOISE_FLAGS}",
    ),
]


def test_cases_cover_every_shipped_config():
    shipped_names = {path.stem for path in (REPOSITORY_ROOT / "configs").rglob("*.py")}
    assert shipped_names == {*(case.values[0] for case in CASES), *CONFIGS_TESTED_ELSEWHERE}


@pytest.mark.slow
@pytest.mark.parametrize(("config_name", "write_dataset", "case_flags"), CASES)
def test_train_completes_one_step(tmp_path, config_name, write_dataset, case_flags):
    data_root, workdir = tmp_path / "data", tmp_path / "run"
    write_dataset(data_root)
    model = load_config(config_name).model
    argv = ["--config", f"configs/{config_name}.py"]
    argv += ["--data.root", str(data_root), "--workdir", str(workdir)]
    argv += f"{COMMON_FLAGS} {FLAGS_BY_ARCHITECTURE[model.kind]} {case_flags}".split()
    assert train.main(argv) == 0
    (row,) = read_metric_rows(workdir)
    assert row["step"] == 1
    assert math.isfinite(row["loss"] + row["val_psnr"])
    assert row["grad_norm"] > 0
    assert load_weights(workdir).config.scale == model.scale
