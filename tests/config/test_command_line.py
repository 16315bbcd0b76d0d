"""Overriding a shipped config on the command line, and the errors and help of the commands."""

from pathlib import Path

import pytest

from jaxrestore import cli
from jaxrestore.config import load_config
from jaxrestore.errors import InputError
from tests.helpers import run_module


def parse_sidd_config(flags=""):
    return cli.parse_config(["--config", "sidd", *flags.split()], "train", "")


def test_parse_config_overrides_nested_fields():
    config = parse_sidd_config(
        "--optimizer.lr 1e-3 --stages.1.crop 64 --model.block.curves hilbert 2d --seed 3"
    )
    assert config.optimizer.lr == 1e-3
    assert config.stages[1].crop == 64
    assert config.model.block.curves == ("hilbert", "2d")
    assert config.seed == 3
    assert str(config.workdir) == "runs/sidd"


@pytest.mark.parametrize(
    ("flags", "expected_decay"),
    [("", 0.999), ("--steps 200", 0.9), ("--steps 200 --optimizer.ema 0.999", 0.999)],
)
def test_parse_config_lowers_the_default_ema_decay_of_a_short_run(flags, expected_decay):
    assert parse_sidd_config(flags).optimizer.ema == expected_decay


def test_parse_config_suggests_a_flag_for_a_misspelled_one(capsys):
    with pytest.raises(SystemExit) as exit_info:
        parse_sidd_config("--checkpoint-evry 5")
    assert exit_info.value.code == 2
    assert "--checkpoint-every" in capsys.readouterr().err


def test_load_config_suggests_a_config_for_a_misspelled_one():
    with pytest.raises(InputError, match="did you mean sidd"):
        load_config("configs/sid.py")


def test_load_config_reports_the_line_of_a_misspelled_field():
    with pytest.raises(InputError, match=r"line 5: .*Did you mean 'steps'"):
        load_config(Path(__file__).with_name("misspelled_config.py"))


def test_train_reports_a_missing_dataset_in_one_line(tmp_path):
    missing_path = tmp_path / "missing"
    flags = "--config", "sidd", "--data.root", missing_path, "--workdir", tmp_path / "run"
    output = run_module("jaxrestore.train", *flags, exit_code=1, env={"JAX_PLATFORMS": ""})
    assert output == f"error: {missing_path} does not exist; expected a directory of images\n"


@pytest.mark.parametrize(
    "command", ["train", "restore", "evaluate", "convert", "export", "profile", "erf"]
)
def test_help_does_not_import_jax(command):
    output = run_module("jaxrestore", command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"jaxrestore {command}" in output
    assert " jax\n" not in output
