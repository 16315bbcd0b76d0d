"""Compares the full-size networks' keys, parameter counts and FLOPs with the authors'."""

import jax
import numpy as np
import pytest

from jaxrestore import models
from jaxrestore.analysis.flops import count_flops, count_params
from jaxrestore.models.state_dict import to_state_dict
from jaxrestore.weights.torch_import import convert_torch_config
from tests.reference_data import read_reference_json

CASES = {
    f"{family}/{name}": {"model": family} | case
    for family, cases in read_reference_json("full_size/counts.json").items()
    for name, case in cases.items()
}


def make_case_config(name):
    # The authors' constructor cannot omit the mixer, so their arguments do not record it.
    overrides = {"channel_mixer_type": "None"} if name.endswith("no_mixer") else {}
    return convert_torch_config(CASES[name]["model"], CASES[name]["args"] | overrides)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_network_has_the_authors_keys_parameter_count_and_flops(name):
    case, config = CASES[name], make_case_config(name)
    variables = jax.tree.map(
        lambda spec: np.broadcast_to(np.float32(0), spec.shape),
        models.build(config).get_variable_shapes(),
    )
    shapes = {key: list(tensor.shape) for key, tensor in to_state_dict(variables).items()}
    assert shapes == read_reference_json(case["shapes"])
    assert count_params(config) == case["params"]
    assert count_flops(config, 1, 256, 256) == pytest.approx(case["flops"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "config_class", "network_class"),
    [
        ("eamamba/default", models.EAMambaConfig, models.EAMamba),
        ("eamamba/sr_x2", models.EAMambaSRConfig, models.EAMambaSR),
        ("pixmamba/final", models.PixMambaConfig, models.PixMamba),
    ],
)
def test_default_config_is_the_published_one(name, config_class, network_class):
    assert config_class() == network_class().config == make_case_config(name)
