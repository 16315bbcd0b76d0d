"""Tests of loading pretrained tensors into a different architecture."""

import re

import jax
import numpy as np
import pytest

from jaxrestore import models
from jaxrestore.architectures import EAMambaSRConfig
from jaxrestore.errors import InputError
from jaxrestore.models.state_dict import to_state_dict
from jaxrestore.training import initialization
from tests.training.steps import TINY_EAMAMBA

PRETRAINED_VALUE, NEW_VALUE = 100, -1
DENOISER = TINY_EAMAMBA.changed({"model.depths": (0, 2)})
UPSCALER = TINY_EAMAMBA.changed({"model": EAMambaSRConfig(width=8, depths=(1,), scale=2)})


def make_variables(config, make_array):
    return jax.tree.map(make_array, models.build(config.model).get_variable_shapes())


def make_pretrained_variables(config):
    """Every element of a variable is distinct, so that the blocks of a stack differ."""
    return make_variables(
        config, lambda spec: PRETRAINED_VALUE + np.arange(spec.size, dtype="f").reshape(spec.shape)
    )


@pytest.fixture(autouse=True)
def _initialize_with_constant(monkeypatch):
    """Makes new tensors recognizable, and avoids compiling each network's initialization."""
    monkeypatch.setattr(
        initialization,
        "initialize_variables",
        lambda config: make_variables(config, lambda spec: np.full(spec.shape, NEW_VALUE, "f")),
    )


@pytest.mark.parametrize(
    ("config", "changes", "new_key_pattern", "expected_messages"),
    [
        (DENOISER, {"model.depths": (0, 3)}, r"latent\.2\.", [r"Newly.*: latent\.2\.\*$"]),
        (DENOISER, {"model.depths": (0, 1)}, "$^", [r"Left out.*: latent\.1\.\*$"]),
        (
            DENOISER,
            {"model.in_channels": 1},
            r"patch_embed|output",
            [r"Left out.*: output\.\*, patch_embed\.\*$", r"output.weight \(3, .* -> \(1, "],
        ),
        (
            DENOISER,
            {"model.block.mixer": "gdfn"},
            r"latent\.\d\.ffn\.",
            [r"Left out.*: latent\.0\.ffn\.\*, ", r"Newly.*: latent\.0\.ffn\.\*, "],
        ),
        (UPSCALER, {"model.scale": 3}, r"upsample\.", [r"Newly.*: upsample\.\*$"]),
    ],
    ids=["deeper", "shallower", "channels", "mixer", "scale"],
)
def test_load_matching_variables_loads_matches_and_logs_others(
    info_log, config, changes, new_key_pattern, expected_messages
):
    pretrained = make_pretrained_variables(config)
    variables = initialization.load_matching_variables(config.changed(changes), pretrained)
    source = to_state_dict(pretrained)
    for key, tensor in to_state_dict(variables).items():
        expected = NEW_VALUE if re.match(new_key_pattern, key) else source[key]
        np.testing.assert_array_equal(tensor, expected, err_msg=key)
    for pattern in expected_messages:
        assert any(re.search(pattern, message) for message in info_log.messages), info_log.text


def test_load_matching_variables_raises_if_nothing_matches():
    with pytest.raises(InputError, match="no tensor of init_from=None has the name and shape"):
        initialization.load_matching_variables(DENOISER, {"params": {"other": np.zeros(3)}})
