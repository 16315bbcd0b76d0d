"""Excludes the variables that `Config.freeze` selects from training.

Frozen variables stay in the training state, so a checkpoint has the same structure with or without
them. Their gradients are zero, and every update of them is discarded.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Bool

from jaxrestore import models
from jaxrestore.config import Config
from jaxrestore.errors import require
from jaxrestore.models.state_dict import get_state_dict_key
from jaxrestore.training.key_patterns import format_keys, select_keys

type _VariablePath = tuple[str, ...]
"""The name of a Flax collection, followed by a variable's path in it."""


@dataclasses.dataclass(frozen=True)
class FrozenVariables:
    """The frozen parameters and batch statistics of a network. By default there are none."""

    masks: Mapping[_VariablePath, Bool[np.ndarray, "..."]] = dataclasses.field(default_factory=dict)
    """For each variable that is frozen wholly or in some blocks of its stack, a mask that
    broadcasts to it and is true where it is frozen."""
    summary: str = ""
    """The count and the names of the frozen variables, for the log."""

    def select(self, collection: str, frozen_tree: Any, trainable_tree: Any) -> Any:
        """Returns `frozen_tree` where `collection` is frozen, and `trainable_tree` elsewhere."""

        def select_leaf(key_path: Any, frozen_leaf: Any, trainable_leaf: Any) -> Any:
            mask = self.masks.get((collection, *(entry.key for entry in key_path)))
            if mask is None:
                return trainable_leaf
            return frozen_leaf if mask.all() else jnp.where(mask, frozen_leaf, trainable_leaf)

        if not self.masks:
            return trainable_tree
        return jax.tree.map_with_path(select_leaf, frozen_tree, trainable_tree)

    def stop_gradients(self, params: Any) -> Any:
        """Returns `params`, through whose frozen elements no gradient flows."""
        return self.select("params", jax.lax.stop_gradient(params), params)

    def use_running_statistics(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which each frozen `BatchNorm` runs in inference mode.

        The blocks of a stack share one trace, so there this applies only if all are frozen.
        """
        layer_paths = {
            path[1:-1]
            for path, mask in self.masks.items()
            if path[0] == "batch_stats" and mask.all()
        }

        def intercept_call(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            module = context.module
            is_call = isinstance(module, models.BatchNorm) and context.method_name == "__call__"
            if is_call and module.path in layer_paths:
                return method(args[0] if args else kwargs["x"], None)
            return method(*args, **kwargs)

        return nn.intercept_methods(intercept_call) if layer_paths else contextlib.nullcontext()


def _list_keys(path: _VariablePath, shape: tuple[int, ...]) -> list[str]:
    """Returns a variable's state dict keys: one, or one for each block of its stack."""
    key = get_state_dict_key(path[1:])
    return [key.replace("*", str(index)) for index in range(shape[0])] if "*" in key else [key]


def _get_layer_name(key: str) -> str:
    return key.rpartition(".")[0]


def _select_statistics(
    selected_keys: set[str], parameter_keys: set[str], statistic_keys: set[str]
) -> set[str]:
    """A layer's statistics are frozen if any is selected, or if all its parameters are."""
    layers = set(map(_get_layer_name, parameter_keys & selected_keys))
    layers -= set(map(_get_layer_name, parameter_keys - selected_keys))
    layers |= set(map(_get_layer_name, statistic_keys & selected_keys))
    return {key for key in statistic_keys if _get_layer_name(key) in layers}


def find_frozen_variables(config: Config) -> FrozenVariables:
    """Returns the variables of `config.model` that the patterns in `config.freeze` select.

    Raises:
        InputError: If a pattern matches nothing, or no parameter is left to train.
    """
    if not config.freeze:
        return FrozenVariables()
    specs = traverse_util.flatten_dict(models.build(config.model).get_variable_shapes())
    keys_by_path = {path: _list_keys(path, spec.shape) for path, spec in specs.items()}
    parameter_sizes = {
        key: math.prod(specs[path].shape) // len(keys)
        for path, keys in keys_by_path.items()
        for key in keys
        if path[0] == "params"
    }
    all_keys = {key for keys in keys_by_path.values() for key in keys}
    parameter_keys = set(parameter_sizes)
    frozen_keys = select_keys(config.freeze, all_keys, "freeze")
    require(
        parameter_keys - frozen_keys,
        f"freeze={config.freeze} selects every parameter, which leaves none to train",
    )
    frozen_keys |= _select_statistics(frozen_keys, parameter_keys, all_keys - parameter_keys)
    masks = {}
    for path, keys in keys_by_path.items():
        mask = np.array([key in frozen_keys for key in keys])
        if mask.any():
            masks[path] = mask.reshape(-1, *[1] * (specs[path].ndim - 1))
    frozen_count = sum(parameter_sizes[key] for key in frozen_keys & parameter_keys)
    counts = f"{frozen_count:,} of {sum(parameter_sizes.values()):,} parameters"
    return FrozenVariables(masks, f"{counts}: {format_keys(frozen_keys, all_keys)}")
