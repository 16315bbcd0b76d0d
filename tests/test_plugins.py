"""Tests plugin components through the commands and the Python API."""

import importlib
import json
import logging
import shutil
import signal

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxrestore
from jaxrestore import cli, evaluate, models, plugins
from jaxrestore.analysis.flops import count_flops, count_params
from jaxrestore.config import Config, load_config, registry
from jaxrestore.errors import InputError
from jaxrestore.inference.restorer import Restorer
from jaxrestore.io import image_reader
from jaxrestore.models import scan_orders
from jaxrestore.models.tracing import estimate_bytes_per_pixel
from jaxrestore.weights.serialization import Weights
from tests.helpers import PHOTO_PATH, REPOSITORY_ROOT, read_metric_rows, run_module, save_image

PLUGIN_PATH = REPOSITORY_ROOT / "tests/example_plugins.py"
SAME_DEVICE_COUNT_ENV = {"JAX_NUM_CPU_DEVICES": "4"}


@pytest.fixture
def plugin_config(monkeypatch):
    """Registers the example plugins for one test, and returns their training config."""
    monkeypatch.setattr(scan_orders, "_CURVES", dict(scan_orders._CURVES))
    monkeypatch.setattr(registry, "_ENTRIES", dict(registry._ENTRIES))
    return load_config(PLUGIN_PATH)


@pytest.fixture
def paired_dataset(tmp_path):
    photo = image_reader.read_image(PHOTO_PATH).pixels
    for index in range(2):
        top = 32 * index
        save_image(tmp_path / f"pairs/target/{index}.png", photo[top : top + 32, :32])
        save_image(tmp_path / f"pairs/input/{index}.png", photo[top + 1 : top + 33, :32])
    return tmp_path / "pairs"


def parse_train_flags(flags):
    arguments = ["--config", "demo", "--plugin", str(PLUGIN_PATH), *flags.split()]
    return cli.parse_config(arguments, "train", "")


def unregister_plugins():
    """Leaves the registries as they are in a new process. Patch `registry._ENTRIES` first."""
    for key, entry in list(registry._ENTRIES.items()):
        if not entry.__module__.startswith("jaxrestore."):
            del registry._ENTRIES[key]


@pytest.mark.slow
def test_fit_and_score_equal_the_commands_with_plugins(
    plugin_config, tmp_path, paired_dataset, capsys
):
    overrides = {"model.width": 12, "loss.1.power": 2, "data.degradation.extra.0.strength": 0.2}
    flags = [f"--{key}={value}" for key, value in overrides.items()]
    command_workdir, api_workdir = tmp_path / "command", tmp_path / "api"
    flags += ["--config", PLUGIN_PATH, "--workdir", command_workdir]
    run_module("jaxrestore.train", *flags, env=SAME_DEVICE_COUNT_ENV)
    config, rows = plugin_config.changed(overrides | {"workdir": api_workdir}), []

    def interrupt_at_step_13(row):
        rows.append(row)
        if row["step"] == 13:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        jaxrestore.fit(config, interrupt_at_step_13)
    model = jaxrestore.fit(config, rows.append)
    assert rows == read_metric_rows(command_workdir) == read_metric_rows(api_workdir)
    assert rows[-1]["skipped"] == 0
    assert rows[-1]["val_psnr"] > rows[-1]["val_input_psnr"] + 1

    best_row = min((row for row in rows if "val_worst" in row), key=lambda row: row["val_worst"])
    best_model = jaxrestore.load(command_workdir / "best_worst.safetensors")
    assert best_model.weights.notes["step"] == best_row["step"]
    recorded = json.loads((command_workdir / "config.json").read_text())["config"]
    expected_loss = {"kind": "cosine", "weight": 0.5, "power": 2}
    assert recorded["loss"][1] == model.weights.notes["training"]["loss"][1] == expected_loss
    assert recorded["model"] == {"kind": "small_conv_net", "width": 12, "in_channels": 3}
    with pytest.raises(InputError, match="loss"):
        jaxrestore.fit(config.changed({"loss": "l1"}))

    metrics = [{"kind": "worst", "scale": 255}]
    scores = jaxrestore.score(model, "paired", data=str(paired_dataset), metrics=metrics)
    assert scores["worst"] > 1

    unregister_plugins()
    flags = ["--model", str(command_workdir), "--benchmark=paired", "--data", str(paired_dataset)]
    with pytest.raises(InputError, match="no network 'small_conv_net'"):
        evaluate.main(flags)
    flags += ["--plugin", str(PLUGIN_PATH), "--metrics=worst", "--metrics.0.scale=255"]
    capsys.readouterr()
    evaluate.main([*flags, "--json", str(tmp_path / "scores.json")])
    assert "WORST" in capsys.readouterr().out
    written = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["sets"], scores["protocol"]) == (written["sets"], written["protocol"])


@pytest.mark.parametrize(
    "flags",
    [
        "--model.block dense --model.block.hidden 6",
        "--model.block.mixer gated --model.block.mixer.sharpness 2 --model.block.curves serpent",
    ],
    ids=["block", "mixer"],
)
@pytest.mark.slow
def test_fit_trains_and_stores_a_plugin_block_or_mixer(plugin_config, tmp_path, flags):
    config = parse_train_flags(
        f"{flags} --model.depths 0 2 --model.width 8 --steps 3 --crop 8 --batch 4"
        " --validation.crop 8 --no-zero-output --optimizer.name adamw --optimizer.weight-decay 0"
    )
    initial_variables = models.build(config.model).initial_variables(jax.random.key(config.seed))
    model = jaxrestore.fit(config.changed({"workdir": tmp_path, "compute.remat": True}))
    assert model.weights.config == config.model
    initial = Weights(config.model, initial_variables).state_dict()
    trained = model.weights.state_dict()
    plugin_keys = [key for key in trained if key.startswith("latent.1.") and key.endswith("kernel")]
    assert len(plugin_keys) == 2
    assert all((initial[key] != trained[key]).any() for key in plugin_keys)


def test_nafnet_has_the_published_flops_and_parameter_count():
    config = load_config("nafnet").model
    assert round(count_flops(config, 1, 256, 256) / 1e9) == 16
    assert round(count_params(config) / 1e6, 1) == 29.2


@pytest.mark.slow
def test_commands_accept_a_copy_of_nafnet_outside_the_checkout(
    tmp_path, paired_dataset, monkeypatch, capsys, caplog
):
    shutil.copy(REPOSITORY_ROOT / "configs/nafnet.py", tmp_path / "copy_of_nafnet.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_ENTRIES", dict(registry._ENTRIES))
    caplog.set_level(logging.INFO, "jaxrestore")
    plugin, model = "--plugin copy_of_nafnet.py", "--model runs/copy_of_nafnet"
    config = (
        "--config copy_of_nafnet.py --model.width 4 --model.encoder 0 --model.decoder 0"
        " --model.middle 1"
    )
    train_flags = f"{config} --data.root pairs --steps 2 --batch 2 --crop 16"
    for command, flags, expected_output in [
        ("train", train_flags, "Finished"),
        ("train", f"{train_flags} {plugin}", "already finished"),
        ("evaluate", f"{plugin} {model} --benchmark paired --data pairs", "PSNR"),
        ("restore", f"pairs/input --output restored {model} {plugin}", "Restored 2 of 2"),
        ("profile", f"{config} --size 16", "flops"),
    ]:
        unregister_plugins()
        caplog.clear()
        assert not importlib.import_module(f"jaxrestore.{command}").main(flags.split())
        captured = capsys.readouterr()
        assert expected_output in captured.out + captured.err + caplog.text


def test_count_flops_counts_the_products_of_plugin_modules(plugin_config):
    assert count_flops(plugin_config.model, 2, 10, 10) == 2 * 100 * (27 * 8 + 8 * 8 + 72 * 3)
    flags = "--model.block dense --model.width 8 --model.depths 0"
    three_blocks, no_blocks = (parse_train_flags(f"{flags} {depth}").model for depth in (3, 0))
    block_flops = count_flops(three_blocks, 1, 8, 8) - count_flops(no_blocks, 1, 8, 8)
    assert block_flops == 3 * 16 * 2 * 16 * 4


def test_estimate_bytes_per_pixel_bounds_the_memory_of_plugin_networks(plugin_config):
    small_nafnet = load_config("nafnet").model.changed({"encoder": [1], "decoder": [1]})
    image = jax.ShapeDtypeStruct((1, 256, 256, 3), "float32")
    for config in plugin_config.model, small_nafnet:
        network = models.build(config)
        compiled = jax.jit(network.apply).lower(network.get_variable_shapes(), image).compile()
        used_bytes = compiled.memory_analysis().temp_size_in_bytes
        assert used_bytes <= estimate_bytes_per_pixel(config) * 256**2 <= 8 * used_bytes


@pytest.mark.parametrize(("name", "base_class"), [("l1", plugins.Loss), ("psnr", plugins.Metric)])
def test_register_rejects_a_builtin_name(name, base_class):
    with pytest.raises(InputError, match=f"'{name}' is taken"):
        plugins.register(name)(type("Duplicate", (base_class,), {}))


def test_config_rejects_an_unregistered_network(plugin_config):
    with pytest.raises(InputError, match="Unnamed needs a name"):
        Config(model=type("Unnamed", (type(plugin_config.model),), {})())


def test_model_config_rejects_an_unhashable_field(plugin_config):
    @plugins.register("with_list")
    class ListConfig(type(plugin_config.model)):
        sizes: list[int] | None = None

    with pytest.raises(InputError, match="declare a tuple"):
        ListConfig(sizes=[1])


@pytest.mark.usefixtures("unchecked_annotations")
def test_network_rejects_an_output_that_contradicts_its_scale(plugin_config):
    @plugins.register("wrong_scale")
    class WrongScaleConfig(type(plugin_config.model)):
        scale = 2

    with pytest.raises(InputError, match=r"according to its scale .* got \(1, 8, 8, 3\)"):
        models.build(WrongScaleConfig()).get_variable_shapes()


def test_plan_inference_does_not_tile_a_network_that_forbids_it(plugin_config):
    @plugins.register("untiled")
    class UntiledConfig(type(plugin_config.model)):
        tiling, bytes_per_pixel = "whole", 100

    restorer = Restorer(Weights(UntiledConfig(), {}, "denoise"), memory=10**6, exact=False)
    assert restorer.plan_inference(90, 100).mode == "whole"
    with pytest.raises(InputError, match="runs 200x100 whole"):
        restorer.plan_inference(100, 200)


@pytest.mark.usefixtures("plugin_config")
def test_plugin_block_wraps_mambaformer_without_scan_orders():
    class Wrapper(nn.Module):
        compute: models.Compute

        @nn.compact
        def __call__(self, x):
            return models.Block().build(self.compute)(x)

    @plugins.register("wrapper")
    class WrapperConfig(plugins.BlockConfig):
        def build(self, compute):
            return Wrapper(compute)

    unwrapped = models.EAMambaConfig(width=8, depths=(0, 1), refinement=0)
    wrapped = unwrapped.changed({"block": WrapperConfig()})
    assert count_params(wrapped) == count_params(unwrapped)


@pytest.mark.usefixtures("plugin_config")
@pytest.mark.slow
def test_fit_adds_the_weighted_losses_of_auxiliary_outputs(tmp_path):
    class ThreeOutputs(nn.Module):
        @nn.compact
        def __call__(self, image):
            auxiliary = image + self.param("auxiliary_offset", nn.initializers.zeros, ())
            return image + 0.1, auxiliary + 0.2, auxiliary[:, ::2, ::2] + 0.4

    @plugins.register("three_outputs")
    class ThreeOutputsConfig(plugins.ModelConfig):
        auxiliary_loss_weight: float = 0.5

        def build(self, compute):
            return ThreeOutputs()

    for role in "input", "target":
        save_image(tmp_path / f"data/{role}/1.png", np.full((8, 8, 3), 51, np.uint8))
    config = Config(tmp_path / "run", steps=1, batch=4, crop=8, model=ThreeOutputsConfig())
    model = jaxrestore.fit(config.changed({"data.root": tmp_path / "data"}))
    (row,) = (row for row in read_metric_rows(tmp_path / "run") if "loss" in row)
    assert row["loss"] == pytest.approx(0.1 + 0.5 * (0.2 + 0.4), abs=1e-6)
    # Only the auxiliary outputs depend on the parameter, each with an L1 gradient of 1.
    assert row["grad_norm"] == pytest.approx(0.5 * (1 + 1), rel=1e-5)
    assert model.weights.state_dict()["auxiliary_offset"] < 0
    output = model.run_network(np.full((8, 8, 3), 0.2, np.float32))
    np.testing.assert_allclose(output, 0.3, atol=1e-3)
