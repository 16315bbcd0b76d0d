"""Creates the variables from which a run starts."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxrestore import models
from jaxrestore.config import Config
from jaxrestore.errors import require
from jaxrestore.models.state_dict import from_state_dict, get_state_dict_key, to_state_dict
from jaxrestore.training.key_patterns import format_keys

logger = logging.getLogger(__name__)

_MAX_LOGGED_SHAPES = 8


def _zero_layer(params: Any, layer_name: str) -> Any:
    flat_params = traverse_util.flatten_dict(params)
    zeros = {
        path: jnp.zeros_like(parameter)
        for path, parameter in flat_params.items()
        if get_state_dict_key(path).startswith(f"{layer_name}.")
    }
    require(zeros, f"output_layer is {layer_name!r}, but the network has no layer of that name")
    return traverse_util.unflatten_dict(flat_params | zeros)


def initialize_variables(config: Config) -> models.Variables:
    """Returns random variables for `config.model` from `config.seed`, with `zero_output` applied.

    Raises:
        InputError: If `zero_output` is set and the model's `output_layer` does not exist.
    """
    variables = models.build(config.model).initial_variables(jax.random.key(config.seed))
    if config.zero_output and (layer_name := config.model.output_layer):
        variables["params"] = _zero_layer(variables["params"], layer_name)
    return variables


def load_matching_variables(config: Config, pretrained: models.Variables) -> models.Variables:
    """Returns new variables for `config.model`, with the tensors of `pretrained` that fit it.

    A tensor is loaded if its state dict key and its shape match, so each block of a stack is
    matched separately. The tensors that are not loaded are logged, for both models.

    Raises:
        InputError: If no tensor matches.
    """
    source, target = to_state_dict(pretrained), to_state_dict(initialize_variables(config))
    common_keys = source.keys() & target.keys()
    loaded = {key: source[key] for key in common_keys if source[key].shape == target[key].shape}
    require(
        loaded,
        f"no tensor of init_from={config.init_from} has the name and shape of one in"
        f" {config.model}; expected a related architecture of the same width",
    )
    logger.info(
        "Loaded %s of the model's %s tensors from %s", len(loaded), len(target), config.init_from
    )
    for label, tensors in ("Left out", source), ("Newly initialized", target):
        if keys := tensors.keys() - loaded.keys():
            logger.info("%s (%s): %s", label, len(keys), format_keys(keys, tensors))
    if reshaped_keys := sorted(common_keys - loaded.keys()):
        changes = [f"{key} {source[key].shape} -> {target[key].shape}" for key in reshaped_keys]
        omitted = ", ..." if len(changes) > _MAX_LOGGED_SHAPES else ""
        listed = ", ".join(changes[:_MAX_LOGGED_SHAPES])
        logger.info("Different shapes (%s): %s%s", len(changes), listed, omitted)
    return from_state_dict(models.build(config.model), target | loaded)
