"""Activation functions of SIMD vectors, for use inside CPU kernels."""

import math

from jaxscan.backends.cpu.vector import Vector, exp2, inline_function, maximum, splat

LOG2_E = math.log2(math.e)

_ATANH_DEGREE = 13


@inline_function
def sigmoid(x: Vector) -> Vector:
    """Returns 1 / (1 + exp(-x))."""
    return splat(1) / (splat(1) + exp2(x * splat(-LOG2_E)))


@inline_function
def compute_silu_derivative(x: Vector, sigmoid_x: Vector) -> Vector:
    """Returns the derivative of SiLU at `x`, given `sigmoid_x` = sigmoid(x)."""
    return sigmoid_x * (splat(1) + x * (splat(1) - sigmoid_x))


@inline_function
def softplus(x: Vector) -> Vector:
    """Returns max(x, 0) + log(1 + e), with e = exp(-|x|).

    The logarithm is the Taylor series of 2 atanh(s), with s = e / (2 + e).
    """
    e = exp2(maximum(x, splat(0) - x) * splat(-LOG2_E))
    s = e / (splat(2) + e)
    series = splat(2 / _ATANH_DEGREE)
    for power in range(_ATANH_DEGREE - 2, 0, -2):
        series = series * (s * s) + splat(2 / power)
    return maximum(x, splat(0)) + s * series
