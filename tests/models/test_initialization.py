"""Compares the distributions of the initial weights with those of the authors' code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from jaxrestore import models
from jaxrestore.models.network import REFERENCE_COMPUTE
from jaxrestore.models.state_dict import get_state_dict_key


def initialize_parameters(config, keys):
    """Returns only the parameters `keys`, so that the other initializers are not compiled."""
    network = models.build(config, REFERENCE_COMPUTE)

    @jax.jit
    def initialize(rng_key):
        parameters = network.init(rng_key, jnp.zeros((1, 8, 8, 3)))["params"]
        flat = traverse_util.flatten_dict(parameters)
        by_key = {get_state_dict_key(path): value for path, value in flat.items()}
        return {key: by_key[key] for key in keys}

    return jax.device_get(initialize(jax.random.key(0)))


def assert_uniform(values, bound):
    assert 0.9 * bound < np.abs(values).max() <= bound
    assert values.std() == pytest.approx(bound / 3**0.5, rel=0.15)


@pytest.mark.slow
def test_eamamba_initializes_with_the_authors_distributions():
    conv_fan_ins = {"patch_embed.proj.weight": 27, "up2_1.body.0.weight": 128 * 9}
    block_fan_ins = {
        "mamba.in_proj.weight": 128,
        "mamba.conv.weight": 9,
        "mamba.conv.bias": 9,
        "mamba.x_proj_weight": 16,
        "mamba.dt_projs_weight": 8,
        "ffn.project_in.weight": 128,
    }
    scan_keys = "mamba.dt_projs_bias", "mamba.A_logs", "mamba.Ds"
    block_keys = *block_fan_ins, *scan_keys, "norm1.body.weight", "norm1.body.bias"
    parameters = initialize_parameters(
        models.EAMambaConfig(depths=(2, 0), refinement=0),
        [*conv_fan_ins, *(f"decoder_level1.*.{key}" for key in block_keys)],
    )
    first_block, block = (
        {key: parameters[f"decoder_level1.*.{key}"][index] for key in block_keys}
        for index in range(2)
    )
    for key, fan_in in (conv_fan_ins | block_fan_ins).items():
        assert_uniform((parameters | block)[key], fan_in**-0.5)
    log10_dt = np.log10(np.logaddexp(0, block["mamba.dt_projs_bias"]))
    assert_uniform(log10_dt + 2, 1)
    expected_rates = np.tile(np.arange(1, 17), (128, 1))
    np.testing.assert_allclose(np.exp(block["mamba.A_logs"]), expected_rates, rtol=1e-6)
    assert (block["mamba.Ds"] == 1).all()
    assert (block["norm1.body.weight"] == 1).all()
    assert not block["norm1.body.bias"].any()
    assert not np.array_equal(block["mamba.in_proj.weight"], first_block["mamba.in_proj.weight"])


@pytest.mark.slow
def test_pixmamba_initializes_with_the_authors_distributions():
    config = models.PixMambaConfig(
        width=64, depths=(1, 1), pixel_stages=0, upsampler="conv", attention=False
    )
    keys = "concat_back_dim.1.weight", "concat_back_dim.1.bias", "layers_up.0.up.weight"
    parameters = initialize_parameters(config, [*keys, "pos_embed"])
    assert parameters["concat_back_dim.1.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert not parameters["concat_back_dim.1.bias"].any()
    assert_uniform(parameters["layers_up.0.up.weight"], (64 * 4) ** -0.5)
    assert np.abs(parameters["pos_embed"]).max() <= 2
    assert parameters["pos_embed"].std() == pytest.approx(0.88, rel=0.02)
