"""Activation functions and their derivatives inside a kernel."""

import functools
import math
from collections.abc import Sequence

from jaxscan.backends.gpu.rows import Values, multiply_values
from jaxscan.backends.gpu.threads import Threads, Vector

LOG2_E = math.log2(math.e)

# erfc(x) = t p(t) exp(-x**2) for t = 1 / (1 + _ERFC_SCALE x) and x >= 0, to 1.5e-7: Abramowitz and
# Stegun, 7.1.26. The coefficients of p have the highest power first.
_ERFC_SCALE = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

# A minimax fit of log(1 + e) / e on [0, 1], with a relative error of 2e-7. Highest power first.
_LOG1P_COEFFICIENTS = (
    -0.00853919782,
    0.0440895916,
    -0.107681653,
    0.177452369,
    -0.244954611,
    0.332754794,
    -0.499974054,
    0.999999806,
)


def evaluate_polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    """Evaluates a polynomial at x by Horner's rule. `coefficients` has the highest power first."""
    return functools.reduce(lambda result, coefficient: result * x + coefficient, coefficients)


def compute_sigmoid(threads: Threads, x: Vector) -> Vector:
    """Returns 1 / (1 + exp(-x))."""
    return 1 / (1 + threads.math.exp2(x * -LOG2_E))


def compute_silu(threads: Threads, x: Vector) -> tuple[Vector, Vector]:
    """Returns SiLU(x) and its derivative."""
    sigmoid = compute_sigmoid(threads, x)
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))


def compute_gelu(threads: Threads, x: Vector) -> tuple[Vector, Vector]:
    """Returns the exact (erf) form of GELU(x) and its derivative."""
    xp = threads.math
    t = 1 / (1 + xp.abs(x) * (_ERFC_SCALE * math.sqrt(0.5)))
    gaussian = xp.exp2(x * x * (-0.5 * LOG2_E))
    tail = evaluate_polynomial(_ERFC_COEFFICIENTS, t) * t * gaussian * 0.5
    cdf = xp.where(x < 0, tail, 1 - tail)
    return x * cdf, x * gaussian * (1 / math.sqrt(2 * math.pi)) + cdf


def compute_softplus(threads: Threads, x: Vector) -> Vector:
    """Returns log(1 + exp(x)).

    The logarithm is a polynomial, because the hardware's is inaccurate for small results.
    """
    xp = threads.math
    e = xp.exp2(xp.abs(x) * -LOG2_E)
    return xp.maximum(x, 0.0) + e * evaluate_polynomial(_LOG1P_COEFFICIENTS, e)


def apply_gate(threads: Threads, x: Values, gate: Values) -> Values:
    """Returns x * SiLU(gate)."""
    return multiply_values(x, [compute_silu(threads, z)[0] for z in gate])


def backpropagate_gate(
    threads: Threads, x: Values, gate: Values, dy: Values
) -> tuple[Values, Values, Values]:
    """Returns y = x * SiLU(gate), and the gradients of x and of the gate."""
    silu, derivative = zip(*(compute_silu(threads, z) for z in gate), strict=True)
    dgate = multiply_values(multiply_values(dy, x), derivative)
    return multiply_values(x, silu), multiply_values(dy, silu), dgate
