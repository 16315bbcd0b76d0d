"""A layer norm of one row inside a GPU kernel, and its gradient."""

from typing import NamedTuple

from jaxscan.backends.gpu.rows import LaneGroup, Values, add_values, multiply_values
from jaxscan.backends.gpu.threads import Vector


class StandardizedRow(NamedTuple):
    """x_hat = (x - mean(x)) * rstd, with rstd = 1 / sqrt(var(x) + epsilon)."""

    group: LaneGroup
    x_hat: Values
    rstd: Vector

    def apply_affine(self, weight: Values, bias: Values) -> Values:
        """Returns x_hat * weight + bias."""
        return add_values(multiply_values(self.x_hat, weight), bias)

    def backpropagate(self, dx_hat: Values) -> Values:
        """Returns the gradient of x, given that of x_hat."""
        mean_term = -self.group.reduce_mean(dx_hat)
        variance_term = -self.group.reduce_mean(multiply_values(dx_hat, self.x_hat))
        pairs = zip(self.x_hat, dx_hat, strict=True)
        return [(x * variance_term + (dx + mean_term)) * self.rstd for x, dx in pairs]


def standardize_row(group: LaneGroup, x: Values, epsilon: float) -> StandardizedRow:
    """Standardises the row x, which is distributed over the lanes of `group`."""
    mean = group.reduce_mean(x)
    centred = [value - mean for value in x]
    variance = group.reduce_mean(multiply_values(centred, centred))
    rstd = 1 / group.threads.math.sqrt(variance + epsilon)
    return StandardizedRow(group, [value * rstd for value in centred], rstd)
