"""Tests the public building blocks on a feature map alone."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscan
from jaxrestore import cli, models, plugins
from jaxrestore.config import registry
from jaxrestore.errors import InputError
from jaxrestore.models.state_dict import to_state_dict
from jaxrestore.models.tracing import estimate_bytes_per_pixel
from jaxrestore.weights.serialization import Weights, read_safetensors
from tests.errors import compute_relative_error
from tests.models.helpers import make_random_features, make_random_variables

BLOCK_CLASSES = [
    models.MambaFormer,
    models.MHSSM,
    models.MultiHeadScan2D,
    models.EfficientMambaBlock,
]
FEATURES = make_random_features(2, 3, 5, 16)


def list_keys(module):
    return set(to_state_dict(make_random_variables(module, FEATURES)))


@pytest.fixture
def conv_token_mixer(monkeypatch):
    """Registers the token mixer "conv" for one test, and returns its config class."""
    monkeypatch.setattr(registry, "_ENTRIES", dict(registry._ENTRIES))

    @plugins.register("conv")
    class ConvTokenMixer(plugins.TokenMixer):
        size: int = 3

        def build(self, compute):
            return nn.Conv(16, (self.size, self.size))

    return ConvTokenMixer


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("block_class", BLOCK_CLASSES)
def test_block_with_defaults_preserves_shape_and_dtype(block_class, precision):
    block = block_class(compute=models.Compute(precision))
    output, _ = jax.eval_shape(block.init_with_output, jax.random.key(0), FEATURES)
    assert (output.shape, output.dtype) == (FEATURES.shape, jnp.float32)


def test_mambaformer_defaults_equal_those_of_its_config():
    built = models.Block().build(models.Compute())
    assert dataclasses.replace(built, token_mixer=None) == models.MambaFormer()
    for block in models.MHSSM(), models.MultiHeadScan2D():
        for name in "curves", "directions", "merge", "states":
            assert getattr(block, name) == getattr(built, name)


@pytest.mark.slow
def test_mambaformer_with_mhssm_as_token_mixer_equals_the_fused_block():
    fused, unfused = models.MambaFormer(), models.MambaFormer(token_mixer=models.MHSSM())
    variables = make_random_variables(fused, FEATURES)
    renamed = dict(variables["params"])
    renamed["token_mixer"] = renamed.pop("mamba")
    output = jax.jit(unfused.apply)({"params": renamed}, FEATURES)
    assert compute_relative_error(output, jax.jit(fused.apply)(variables, FEATURES)) <= 1e-5


@pytest.mark.slow
def test_multi_head_scan_2d_is_causal_in_row_major_order():
    scan = models.MultiHeadScan2D(curves=("2d",), directions=1)
    variables, apply = make_random_variables(scan, FEATURES), jax.jit(scan.apply)
    perturbed = FEATURES.copy()
    perturbed[:, 1, 2] += 1
    is_changed = np.any(apply(variables, perturbed) != apply(variables, FEATURES), axis=(0, 3))
    perturbed_index = 1 * 5 + 2
    assert not is_changed.ravel()[:perturbed_index].any()
    assert is_changed.ravel()[perturbed_index : perturbed_index + 2].all()


def test_token_mixer_replaces_only_the_mhssm_parameters(conv_token_mixer):
    kept_keys = {key for key in list_keys(models.MambaFormer()) if not key.startswith("mamba.")}
    from_module = models.MambaFormer(token_mixer=nn.Conv(16, (3, 3)))
    from_config = models.Block(token_mixer="conv").build(models.Compute())
    expected = kept_keys | {"token_mixer.kernel", "token_mixer.bias"}
    assert list_keys(from_module) == list_keys(from_config) == expected


def test_token_mixer_is_selected_by_flags_and_stored_with_the_weights(conv_token_mixer, tmp_path):
    flags = (
        "--config demo --model.width 8 --model.depths 0 2"
        " --model.block.token-mixer conv --model.block.token-mixer.size 1"
    )
    config = cli.parse_config(flags.split(), "train", "").model
    assert config.block.token_mixer == conv_token_mixer(size=1)
    variables = make_random_variables(models.build(config), make_random_features(1, 8, 8, 3))
    Weights(config, variables).save(tmp_path / "model.safetensors")
    weights = read_safetensors(tmp_path / "model.safetensors")
    assert weights.config == config
    assert weights.state_dict()["latent.1.token_mixer.kernel"].shape == (1, 1, 16, 16)
    assert config.bytes_per_pixel is None
    assert estimate_bytes_per_pixel(config) > 0


def test_block_as_dict_omits_the_default_token_mixer():
    assert "token_mixer" not in models.Block().as_dict()
    assert models.Block.parse(models.Block().as_dict()) == models.Block(token_mixer="mhssm")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (models.MambaFormer(token_mixer=nn.Dense(1)), r"token_mixer .* got \(2, 3, 5, 1\)"),
        (models.MambaFormer(directions=3), "directions must be 1, 2 or 4, got 3"),
        (models.MHSSM(curves="hilbert"), "curves must be .* got 'hilbert'"),
        (models.MultiHeadScan2D(merge="sum"), "merge must be .* got 'sum'"),
        (models.MultiHeadScan2D(curves=("2d",) * 5), "head count, 20, got 16"),
        (models.EfficientMambaBlock(directions=1), "directions must be 2 or 4, got 1"),
    ],
    ids=["token_mixer", "directions", "curves", "merge", "channels", "pixmamba_directions"],
)
def test_block_rejects_invalid_attributes(block, message):
    with pytest.raises(InputError, match=message):
        make_random_variables(block, FEATURES)


def test_mhssm_rejects_a_channel_mixer_without_pre_norm():
    norm = jaxscan.Norm(np.ones(16), None)
    mixer = jaxscan.ChannelMixer(norm, np.ones((32, 16)), np.ones((16, 16)), None, None)
    with pytest.raises(InputError, match="channel_mixer requires pre_norm"):
        models.MHSSM().init(jax.random.key(0), FEATURES, channel_mixer=mixer)
