"""Rounding at chosen points of a float64 reference, to match a reduced-precision kernel."""

import jax
from jaxtyping import Array, Float

_EXPONENT_BITS = 8
_MANTISSA_BITS = {"bfloat16": 7, "tf32": 10}


def _reduce_precision(x: Array, precision: str) -> Array:
    bits = _MANTISSA_BITS.get(precision)
    return x if bits is None else jax.lax.reduce_precision(x, _EXPONENT_BITS, bits)


def round_value(x: Float[Array, "*shape"], precision: str) -> Float[Array, "*shape"]:
    """Rounds x to "bfloat16" or "tf32", and leaves its cotangent unrounded."""
    return x + jax.lax.stop_gradient(_reduce_precision(x, precision) - x)


def round_cotangent(x: Float[Array, "*shape"], precision: str) -> Float[Array, "*shape"]:
    """Returns x, and rounds its cotangent to "bfloat16" or "tf32"."""
    rounded = _reduce_precision(x, precision)
    return rounded + jax.lax.stop_gradient(x - rounded)
