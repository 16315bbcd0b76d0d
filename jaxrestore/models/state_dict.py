"""Converts Flax variables to and from a flat state dict with the authors' keys and layouts.

In a module's name, `*` stands for the index in a stack of blocks. The name `~` is omitted.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from jaxrestore.errors import require
from jaxrestore.models import trace_cache
from jaxrestore.models.network import Network
from jaxrestore.models.types import Variables

_STACK_INDEX = "*"
_OMITTED_NAME = "~"
_MAX_LISTED_KEYS = 3


class _Leaf(NamedTuple):
    """One Flax variable. A stacked one has a state dict key for each index of its first axis."""

    path: tuple[str, ...]
    value: Any
    keys: list[str]
    is_stacked: bool


def get_state_dict_key(path: tuple[str, ...]) -> str:
    """Returns the dotted key of the variable at `path` in its collection, with `*` unexpanded."""
    return ".".join(name for name in path if name != _OMITTED_NAME)


def _iterate_leaves(variables: Variables) -> Iterator[_Leaf]:
    for path, value in traverse_util.flatten_dict(variables).items():
        pattern = get_state_dict_key(path[1:])
        is_stacked = _STACK_INDEX in pattern
        key_count = value.shape[0] if is_stacked else 1
        keys = [pattern.replace(_STACK_INDEX, str(index)) for index in range(key_count)]
        yield _Leaf(path, value, keys, is_stacked)


def to_state_dict(variables: Variables) -> dict[str, np.ndarray]:
    """Returns the variables of all collections by key. Integers become int64, as in PyTorch."""
    state_dict: dict[str, np.ndarray] = {}
    for leaf in _iterate_leaves(variables):
        array = np.asarray(leaf.value)
        if array.dtype.kind == "i":
            array = array.astype(np.int64)
        state_dict.update(zip(leaf.keys, array if leaf.is_stacked else [array], strict=True))
    return state_dict


def _format_keys(keys: list[str]) -> str:
    listed, omitted_count = ", ".join(keys[:_MAX_LISTED_KEYS]), len(keys) - _MAX_LISTED_KEYS
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def _get_variable_shapes(network: Network) -> Variables:
    """Returns `network.get_variable_shapes()`, from the trace cache if it is there."""
    key = "variable shapes", network.config
    serialized = trace_cache.read_entry(key)
    if serialized is None:
        specs = traverse_util.flatten_dict(network.get_variable_shapes())
        rows = [(path, spec.shape, spec.dtype.name) for path, spec in specs.items()]
        serialized = json.dumps(rows).encode()
        trace_cache.write_entry(key, serialized)
    specs = {
        tuple(path): jax.ShapeDtypeStruct(shape, dtype)
        for path, shape, dtype in json.loads(serialized)
    }
    return dict(traverse_util.unflatten_dict(specs))


def from_state_dict(network: Network, state_dict: Mapping[str, np.ndarray]) -> Variables:
    """Returns the variables of `network`, as NumPy arrays with the values of `state_dict`.

    Raises:
        InputError: If a key is missing or unexpected, or a tensor has the wrong shape.
    """
    leaves = list(_iterate_leaves(_get_variable_shapes(network)))
    expected_keys = {key for leaf in leaves for key in leaf.keys}
    missing_keys = sorted(expected_keys - set(state_dict))
    unexpected_keys = sorted(set(state_dict) - expected_keys)
    require(not missing_keys, f"the weights lack {_format_keys(missing_keys)}")
    require(
        not unexpected_keys, f"the weights have unexpected keys: {_format_keys(unexpected_keys)}"
    )
    variables = {}
    for path, expected, keys, is_stacked in leaves:
        expected_shape = expected.shape[1:] if is_stacked else expected.shape
        for key in keys:
            shape = state_dict[key].shape
            require(shape == expected_shape, f"{key} has shape {shape}, expected {expected_shape}")
        stacked = np.stack([state_dict[key] for key in keys])
        variables[path] = stacked.astype(expected.dtype).reshape(expected.shape)
    return dict(traverse_util.unflatten_dict(variables))
