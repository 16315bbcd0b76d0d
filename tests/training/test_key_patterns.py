"""Tests of the patterns that select state dict keys."""

import pytest

from jaxrestore.errors import InputError
from jaxrestore.training.key_patterns import format_keys, select_keys

KEYS = ["latent.1.bias", "latent.1.weight", "latent.10.weight", "output.weight"]


@pytest.mark.parametrize(
    ("patterns", "expected_keys"),
    [
        (["output.weight"], KEYS[3:]),
        (["latent.1"], KEYS[:2]),
        (["latent.1*"], KEYS[:3]),
        (["*.bias", "output"], [KEYS[0], KEYS[3]]),
        (["*", "!latent", "latent.10"], KEYS[2:]),
    ],
)
def test_select_keys_matches_tensors_and_modules(patterns, expected_keys):
    assert select_keys(patterns, KEYS, "freeze") == set(expected_keys)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["output", "latnet"], "freeze pattern 'latnet' matches no tensor.*did you mean latent"),
        (["lat"], "'lat' matches no tensor"),
        ([""], "'' matches no tensor"),
        (["*", "!decoder"], "'!decoder' matches no tensor"),
        (["!output"], "'!output' excludes nothing"),
    ],
)
def test_select_keys_rejects_pattern_without_effect(patterns, message):
    with pytest.raises(InputError, match=message):
        select_keys(patterns, KEYS, "freeze")


def test_format_keys_abbreviates_only_complete_modules():
    assert format_keys(KEYS, KEYS) == "latent.*, output.*"
    assert format_keys(KEYS[1:3], KEYS) == "latent.1.weight, latent.10.*"
