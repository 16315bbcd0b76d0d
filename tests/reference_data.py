"""Reads the results of the authors' code from tests/fixtures/reference."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from jaxrestore import models
from jaxrestore.models.state_dict import from_state_dict
from jaxrestore.weights.torch_import import convert_torch_config

REFERENCE_DIRECTORY = Path(__file__).parent / "fixtures" / "reference"


def read_reference_json(name):
    return json.loads((REFERENCE_DIRECTORY / name).read_text())


def load_reference_tensors(name, prefix=""):
    """Returns the tensors of the file `name` whose keys start with `prefix`, without it."""
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in load_file(REFERENCE_DIRECTORY / name).items()
        if key.startswith(prefix)
    }


def to_channels_last(x):
    return np.moveaxis(x, -3, -1)


def load_reference_state_dict(case):
    """Merges the files `case["weights"]` in order, and removes `case["drop_keys"]`."""
    state_dict = {}
    for name in case["weights"]:
        state_dict |= load_reference_tensors(name, prefix="sd/")
    return {key: tensor for key, tensor in state_dict.items() if key not in case["drop_keys"]}


def load_reference_network(case, compute=models.Compute()):
    """Returns the network and the variables of an entry of a cases.json file."""
    network = models.build(convert_torch_config(case["model"], case["args"]), compute)
    return network, from_state_dict(network, load_reference_state_dict(case))
