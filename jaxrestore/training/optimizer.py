"""The learning-rate schedule and the Optax gradient transformation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxrestore.config import Config, Optimizer

_SMALL_LEAF_SIZE = 2**16
_CLIP_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.
_MIN_MUON_CHANNELS = 8
_ADAM_UPDATE_RMS = 0.2
_MAX_UNSCALED_FAN_IN = 32


def compute_global_norm(tree: Any) -> Float[Array, ""]:
    """Returns the 2-norm of all leaves. Small leaves are concatenated to share one reduction."""
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    small_leaves = [leaf for leaf in leaves if leaf.size < _SMALL_LEAF_SIZE]
    vectors = [leaf for leaf in leaves if leaf.size >= _SMALL_LEAF_SIZE]
    if small_leaves:
        vectors.insert(0, jax.lax.optimization_barrier(jnp.concatenate(small_leaves)))
    return optax.tree.norm(vectors)


def bound_updated_norm(
    options: Optimizer, params: Any, learning_rate: Float[Array, ""]
) -> Float[Array, ""]:
    """Returns an approximate upper bound on the norm of `params` after one update.

    The elements of an AdamW or Muon direction are of order 1 for any gradient. Unlike the exact
    norm, the bound does not require the update to be computed twice.
    """
    element_count = sum(leaf.size for leaf in jax.tree.leaves(params))
    decayed_norm = (1 + learning_rate * options.weight_decay) * compute_global_norm(params)
    return decayed_norm + learning_rate * math.sqrt(element_count)


def compute_learning_rate(config: Config, step: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the learning rate of the update with the zero-based index `step`."""
    schedule, peak_rate = config.schedule, config.optimizer.lr

    def to_steps(fraction: float) -> int:
        return round(fraction * config.steps)

    warmup_steps = to_steps(schedule.warmup)
    decay_start = warmup_steps + to_steps(schedule.hold)
    decay_steps = (
        config.steps - decay_start if schedule.cosine is None else to_steps(schedule.cosine)
    )
    decay_progress = jnp.clip((step - decay_start) / max(decay_steps, 1), 0, 1)
    # cos(x / 2) ** 2 equals (1 + cos(x)) / 2, which loses precision where the rate is smallest.
    cosine_factor = jnp.cos(jnp.pi / 2 * decay_progress) ** 2
    rate = schedule.final_lr + (peak_rate - schedule.final_lr) * cosine_factor
    if warmup_steps:
        level_count = min(schedule.warmup_stairs or warmup_steps, warmup_steps)
        level = jnp.floor((step + 0.5) / (warmup_steps / level_count))
        warmup_progress = level / max(level_count - 1, 1)
        warmup_factor = schedule.warmup_from + (1 - schedule.warmup_from) * warmup_progress
        rate = jnp.where(step < warmup_steps, peak_rate * warmup_factor, rate)
    for fraction in schedule.halve_at:
        rate = jnp.where(step >= to_steps(fraction), rate / 2, rate)
    return rate


class _MatrixLayout(NamedTuple):
    """How a linear or convolutional layer's weight is viewed as a matrix."""

    output_axis: int
    input_axes: tuple[int, ...]
    out_channels: int
    in_channels: int
    fan_in: int


def _get_matrix_layout(path: Any, array: Array) -> _MatrixLayout | None:
    """Returns None for a parameter that is not a matrix. Axes that stack blocks are batch axes."""
    stack_axis_count = sum("*" in str(entry.key) for entry in path)
    axes = list(range(stack_axis_count, array.ndim))
    name = path[-1].key
    if name not in ("weight", "kernel") or len(axes) < 2:
        return None
    # The output axis is first in a PyTorch-style "weight", and last in a Flax "kernel".
    output_axis, *input_axes = axes if name == "weight" else axes[::-1]
    return _MatrixLayout(
        output_axis,
        tuple(sorted(input_axes)),
        out_channels=array.shape[output_axis],
        in_channels=array.shape[input_axes[0]],
        fan_in=math.prod(array.shape[axis] for axis in input_axes),
    )


def _select_algorithm(path: Any, parameter: Array) -> str:
    layout = _get_matrix_layout(path, parameter)
    if layout and min(layout.out_channels, layout.in_channels) >= _MIN_MUON_CHANNELS:
        return "muon"
    return "adam"


def _get_muon_axes(path: Any, parameter: Array) -> optax.contrib.MuonDimensionNumbers:
    layout = _get_matrix_layout(path, parameter)
    assert layout
    return optax.contrib.MuonDimensionNumbers(layout.input_axes, layout.output_axis)


def _scale_to_adam_rms(path: Any, update: Array) -> Array:
    """Gives a Muon update the typical RMS of an AdamW update, so that both use one rate."""
    layout = _get_matrix_layout(path, update)
    assert layout
    return update * _ADAM_UPDATE_RMS * math.sqrt(max(layout.out_channels, layout.fan_in))


def _scale_by_fan_in(path: Any, update: Array) -> Array:
    """At Muon's learning rates, the output layer's many correlated updates would overshoot."""
    layout = _get_matrix_layout(path, update)
    return update * min(1, _MAX_UNSCALED_FAN_IN / layout.fan_in) if layout else update


def _map_updates(function: Callable[[Any, Array], Array]) -> optax.GradientTransformation:
    return optax.stateless(lambda updates, _: jax.tree.map_with_path(function, updates))


def _make_muon(adam: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns Muon for the large matrices, combined with `adam` for the other parameters."""
    muon = optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda params: jax.tree.map_with_path(_get_muon_axes, params)
    )
    return optax.partition(
        {
            "muon": optax.chain(muon, _map_updates(_scale_to_adam_rms)),
            "adam": optax.chain(adam, _map_updates(_scale_by_fan_in)),
        },
        lambda params: jax.tree.map_with_path(_select_algorithm, params),
    )


def make_optimizer(options: Optimizer) -> optax.GradientTransformation:
    """Returns the chain of gradient clipping, Adam or Muon, and weight decay.

    Its output is a direction: the caller subtracts it, times the learning rate, from the
    parameters. Checkpoints depend on the order of the chain.
    """

    def clip_gradients(gradients: Any, _: Any) -> Any:
        if options.clip is None:
            return gradients
        factor = jnp.minimum(1, options.clip / (compute_global_norm(gradients) + _CLIP_EPSILON))
        return optax.tree.scale(factor, gradients)

    adam = optax.scale_by_adam(*options.betas)
    return optax.chain(
        optax.stateless(clip_gradients),
        _make_muon(adam) if options.name == "muon" else adam,
        optax.add_decayed_weights(options.weight_decay),
    )
