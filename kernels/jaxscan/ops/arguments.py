"""Validation and conversion of the public functions' arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

_SUPPORTED_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)


def check_arrays(**arrays: tuple[Array | None, str]) -> None:
    """Validates the shapes and dtypes of a function's arguments.

    Args:
        arrays: For each parameter name, its value and its space-separated axes. An axis is a
            number, or a name that must have the same size in all arrays. A leading "..." matches
            any number of axes. A value of None is skipped.

    Raises:
        ValueError: If a shape does not match its axes.
        TypeError: If a dtype is not float32, bfloat16, float16 or float64.
    """
    axis_sizes: dict[str, int] = {}

    def get_expected_size(axis: str, size: int) -> int:
        return int(axis) if axis.isdecimal() else axis_sizes.setdefault(axis, size)

    for name, (x, layout) in arrays.items():
        if x is None:
            continue
        axes, shape = layout.split(), x.shape
        expected = ", ".join(
            f"{axis}={axis_sizes[axis]}" if axis in axis_sizes else axis for axis in axes
        )
        if axes[0] == "...":
            axes = axes[1:]
            shape = shape[-len(axes) :]
        if len(shape) != len(axes) or any(
            size != get_expected_size(axis, size) for axis, size in zip(axes, shape, strict=True)
        ):
            raise ValueError(f"{name} must have shape ({expected}), got {x.shape}")
        if x.dtype not in _SUPPORTED_DTYPES:
            raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {x.dtype}")


def get_compute_dtype(x: Array) -> Any:
    """Returns the dtype of an op's arithmetic and weights, given its main input x."""
    return jnp.promote_types(x.dtype, jnp.float32)


def cast_parameters[T](parameters: T, x: Array) -> T:
    """Casts every array of `parameters` to the compute dtype of x."""
    result: T = jax.tree.map(lambda parameter: parameter.astype(get_compute_dtype(x)), parameters)
    return result


def ceil_div(a: int, b: int) -> int:
    """Returns a / b, rounded up."""
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple
