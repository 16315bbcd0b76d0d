"""Tests that configs are validated identically from Python, flags and stored files."""

import importlib.metadata
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import jax
import pytest
import safetensors
import safetensors.numpy
import tyro

import jaxrestore
from jaxrestore import cli, convert, erf, evaluate, export, profile, restore, train
from jaxrestore.architectures import Block, Compute, EAMambaConfig, EAMambaSRConfig, PixMambaConfig
from jaxrestore.config import (
    Config,
    Data,
    Degradation,
    Optimizer,
    Schedule,
    Stage,
    Validation,
    load_config,
)
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.constraints import ASCENDING, Fraction
from jaxrestore.errors import InputError
from jaxrestore.io.files import to_json
from jaxrestore.losses import FFT, L1
from tests.helpers import REPOSITORY_ROOT, STORED_DIRECTORY, run_module


def parse_train_flags(flags):
    return cli.parse_config(["--config", "sidd", *flags.split()], "train", "")


@pytest.mark.parametrize(
    ("make_config", "message"),
    [
        (lambda: Optimizer("sgd"), "name cannot be 'sgd'.*'adamw' or 'muon'"),
        (lambda: Optimizer(weight_decay=-1), "weight_decay cannot be -1: .* equal to 0$"),
        (lambda: Optimizer(ema=1), "ema cannot be 1: it should be less than 1"),
        (lambda: Degradation(jpeg=(90, 10)), "jpeg cannot be .* low <= high$"),
        (lambda: Config(stages=()), "stages cannot be .* at least 1 item"),
        (lambda: parse_train_flags("--stages.0.crop 0"), "crop cannot be 0: .* greater than 0$"),
        (lambda: parse_train_flags("--data.degradation.noise 0 300"), "noise cannot be .* 255$"),
        (lambda: Block(mixer="swiglu"), "no channel mixer 'swiglu'"),
        (lambda: Block(curves="hilbert"), "curves cannot be"),
        (lambda: Block(directions=3), "directions cannot be 3"),
        (lambda: Block(states=257), "states cannot be 257: .* less than or equal to 256$"),
        (lambda: Block(curves=()), r"curves cannot be \(\): it should have at least 1 item"),
        (lambda: Block(mixer_expand=0), "mixer_expand cannot be 0: .* greater than 0$"),
        (lambda: EAMambaConfig(width=7), "width cannot be 7: it should be a multiple of 2$"),
        (lambda: EAMambaConfig(width=0), "width cannot be 0: it should be greater than 0$"),
        (lambda: EAMambaConfig(depths=(1,)), "depths cannot be .* at least 2 items"),
        (lambda: EAMambaConfig(depths=(1, -1)), ": item 1 should be greater than or equal to 0$"),
        (lambda: EAMambaConfig(out_channels=1), "must equal out_channels .* got 3 and 1"),
        (lambda: EAMambaSRConfig(depths=(0,)), "depths cannot be .*: item 0 .* greater than 0$"),
        (lambda: PixMambaConfig(drop_path=1), "drop_path cannot be 1: it should be less than 1$"),
        (lambda: PixMambaConfig(pixel_stages=4), "pixel_stages must be at most .* 3, got 4"),
        (lambda: parse_train_flags("--model.patch 0"), "patch cannot be 0"),
        (lambda: Compute("float16"), "precision cannot be"),
        (lambda: Schedule(final_lr=-1e-6), "final_lr cannot be -1e-06: .* equal to 0$"),
        (lambda: Degradation(noise=25), "noise cannot be 25"),
        (lambda: Validation(best=("lpips",)), "not scored"),
        (lambda: Config(steps=1.5), "steps cannot be 1.5"),
        (lambda: Config(loss=[]), "loss needs a term with a positive weight"),
        (lambda: Config(model=Block()), "expected a network"),
        (lambda: Config().changed({"model.widht": 8}), "did you mean width"),
        (lambda: Config().changed({"stages.9.crop": 8}), "no item 9"),
        (lambda: Config().changed({"steps.more": 8}), "has no field more"),
        (lambda: parse_train_flags("--schedule.warmup nan"), "warmup cannot be nan"),
        (lambda: parse_train_flags("--loss l2"), "no loss 'l2'"),
        (lambda: parse_train_flags("--model"), "needs a name"),
        (lambda: restore.main(["a", "--output", "b", "--memory", "nan"]), "memory cannot be nan"),
        (lambda: jaxrestore.load(STORED_DIRECTORY / "v1", memory=-1), "memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_field_raises_error_with_its_name(make_config, message):
    with pytest.raises(InputError, match=message):
        make_config()


def test_config_converts_values_to_annotated_types():
    config = Config(
        workdir="runs/a",
        steps=1e5,
        model=EAMambaConfig(depths=[1, 2]),
        data=Data(root="photos", degradation={"noise": [0, 25]}),
        stages=[Stage(1, 32, 4)],
    )
    assert (config.workdir, config.data.root) == (Path("runs/a"), Path("photos"))
    assert (config.model.depths, config.data.degradation.noise) == ((1, 2), (0, 25))
    assert type(config.steps) is int
    assert hash(config) == hash(config.changed({}))
    assert jaxrestore.load(STORED_DIRECTORY / "v1", memory=4e9).memory == 4 * 10**9


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--model.width 32 --model pixmamba", {"model": PixMambaConfig(), "model.width": 32}),
        ("--model=pixmamba --model.width=32", {"model.width": 32, "model": "pixmamba"}),
        ("--steps 200", {"steps": 200}),
        ("--steps 200 --optimizer.ema 0.999", {"steps": 200, "optimizer.ema": 0.999}),
        ("--stages.1.crop 64 --no-zero-output", {"stages.1.crop": 64}),
        ("--model.in-channels 1", {"model": EAMambaConfig(in_channels=1, out_channels=1)}),
        ("--model.block.mixer gdfn", {"model.block": Block(mixer="gdfn")}),
        ("--loss l1 fft --loss.1.weight 0.1", {"loss": [L1(), FFT(weight=0.1)]}),
    ],
)
def test_parse_config_equals_changed(flags, changes):
    assert parse_train_flags(flags) == load_config("sidd").changed(
        changes | {"workdir": "runs/sidd"}
    )


def test_short_run_lowers_ema_decay_in_constructor_and_override():
    shortened = load_config("sidd").changed({"steps": 200})
    assert shortened.optimizer.ema == Config(steps=200).optimizer.ema == 0.9
    assert Config(steps=200, optimizer=Optimizer(ema=0.999)).optimizer.ema == 0.999
    assert load_config("uieb").changed({"steps": 200}).optimizer.ema is None


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "configs").glob("*.py")), ids=lambda p: p.stem
)
def test_config_round_trips_through_json(path):
    config = load_config(path)
    assert Config.parse(json.loads(to_json(config.as_dict()))) == config


def write_edited_metadata(tmp_path, edit):
    source = STORED_DIRECTORY / "v1/model.safetensors"
    with safetensors.safe_open(source, "np") as file:
        metadata = edit(file.metadata())
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(source), tmp_path / "a.safetensors", metadata
    )
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"simple"', '"swiglu"', "no channel mixer 'swiglu'.*--plugin"),
        ("eamamba", "mine", "no network 'mine'.*--plugin"),
        ('"width": 8', '"width": NaN', "width cannot be nan"),
        ('"step"', '"side": -4, "step"', "side cannot be -4"),
        ("denoise", "denoising", "task cannot be"),
    ],
)
def test_load_validates_stored_config(tmp_path, old, new, message):
    path = write_edited_metadata(
        tmp_path, lambda metadata: {k: v.replace(old, new) for k, v in metadata.items()}
    )
    with pytest.raises(InputError, match=f"a.safetensors.*{message}"):
        jaxrestore.load(path)


def test_save_writes_format_1_metadata(tmp_path):
    jaxrestore.load(STORED_DIRECTORY / "v1").weights.save(tmp_path / "a.safetensors")
    headers = []
    for path in tmp_path / "a.safetensors", STORED_DIRECTORY / "v1/model.safetensors":
        with safetensors.safe_open(path, "np") as file:
            headers.append(file.metadata() | {"config": json.loads(file.metadata()["config"])})
    assert headers[0]["config"].pop("patch") == 1  # Optional, and absent from the sample.
    assert headers[0] == headers[1]


@pytest.mark.parametrize(
    ("command", "arguments", "flag"),
    [
        (train, "--config sidd --config demo", "--config"),
        (train, "--config=sidd --config sidd", "--config"),
        (train, "--config sidd --steps 1 --steps=2", "--steps"),
        (train, "--config sidd --keep-last 1 --keep_last 2", "--keep-last"),
        (train, "--config sidd --zero-output --no-zero-output", "--zero-output"),
        (train, "--config sidd --compute.no_remat --compute.remat", "--compute.remat"),
        (train, "--config sidd --model pixmamba --model=eamamba", "--model"),
        (train, "--config sidd --loss l1 --loss fft", "--loss"),
        (train, "--config sidd --model.depths 1 1 --model.depths 2 2", "--model.depths"),
        (train, "--config sidd --stages.0.crop 8 --stages.0.crop 16", "--stages.0.crop"),
        (profile, "--config sidd --size 8 --size 16", "--size"),
        (restore, "a.png --output a --output b", "--output"),
        (evaluate, "--benchmark gaussian --model identity --sigma 15 --sigma 25", "--sigma"),
        (export, "--model a --model b --output c.jax --size 8 8", "--model"),
        (convert, "a.pth b.safetensors --task deblur --task dehaze", "--task"),
        (erf, "--output a.png --model a --model b", "--model"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.__name__,
)
def test_command_rejects_repeated_flag(command, arguments, flag):
    with pytest.raises(InputError, match=f"^{flag} is given more than once"):
        command.main(arguments.split())


@dataclass(frozen=True)
class RangeOptions(BaseConfig):
    """Options with an optional, constrained range."""

    haze: Annotated[tuple[Fraction, Fraction], ASCENDING] | None = None


@pytest.mark.parametrize(
    ("values", "message"),
    [("0.5 0.25", "with low <= high$"), ("0 2", ": item 1 should be less than or equal to 1$")],
)
def test_parse_enforces_constraints_of_optional_range(values, message):
    assert cli.parse_options(RangeOptions, ["--haze", "0", "1"], "").haze == (0, 1)
    assert cli.parse_options(RangeOptions, ["--haze", "None"], "").haze is None
    with pytest.raises(InputError, match=f"^haze cannot be .*{message}"):
        cli.parse_options(RangeOptions, ["--haze", *values.split()], "")


@dataclass(frozen=True)
class AppendOptions(BaseConfig):
    """Options with a repeatable flag."""

    inputs: tyro.conf.Positional[tuple[str, ...]]
    model: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    exact: bool = False


def test_parse_allows_repeated_append_flag_and_flag_like_positionals():
    arguments = "--model a --exact --model=b -- --exact --plugin"
    expected = AppendOptions(inputs=("--exact", "--plugin"), model=("a", "b"), exact=True)
    assert cli.parse_options(AppendOptions, arguments.split(), "") == expected


def test_parse_runs_every_plugin(tmp_path, capsys):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(f"print({name!r})")
    arguments = ["--plugin", str(tmp_path / "a.py"), "input", f"--plugin={tmp_path / 'b.py'}"]
    assert cli.parse_options(AppendOptions, arguments, "").inputs == ("input",)
    assert capsys.readouterr().out.split() == ["a", "b"]


def test_parse_config_as_returns_keys_of_given_flags():
    arguments = "--config sidd --batch=4 --model eamamba --model.no-dual-pixel"
    parsed = cli.parse_config_as(Config, arguments.split(), "", "")
    assert parsed.flag_keys == {"batch", "model", "model.dual_pixel"}


@pytest.mark.parametrize("suffix", [".pt", ".tflite", ".npz"])
@pytest.mark.parametrize(
    ("command", "arguments", "expected_suffix"),
    [
        (export, "--model absent --size 8 8 --output", ".onnx or .jax"),
        (convert, "absent.pth", ".safetensors"),
        (profile, "--config sidd --json", ".json"),
        (evaluate, "--benchmark sidd --model identity --json", ".json"),
        (evaluate, "--benchmark sidd --model identity --csv", ".csv"),
        (evaluate, "--benchmark sidd --model identity --submission", ".csv"),
    ],
    ids=["export", "convert", "profile", "evaluate_json", "evaluate_csv", "submission"],
)
def test_command_rejects_suffix_of_another_format(
    tmp_path, command, arguments, expected_suffix, suffix
):
    with pytest.raises(InputError, match=f"output{suffix}': it should end in {expected_suffix},"):
        command.main([*arguments.split(), str(tmp_path / f"output{suffix}")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.jax", "MODEL.JAX", "model.onnx", "model"])
def test_export_options_accept_own_suffix_or_none(name):
    assert export.Options("denoise-small", name, (8, 8)).output == Path(name)


def test_version_prints_package_versions_and_device():
    package_line, jax_line, device_line = run_module("jaxrestore", "--version").splitlines()[-3:]
    assert package_line == f"jaxrestore {importlib.metadata.version('jaxrestore')}"
    assert jax_line == f"jax {jax.__version__}"
    assert device_line.startswith(f"device: {jax.default_backend()} (")  # noqa: TID251
