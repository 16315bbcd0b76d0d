"""Each chain, written once in terms of `Layers`, and the two implementations of those on arrays."""

import dataclasses
from typing import Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array

from jaxscan.backends.op import Implementation
from jaxscan.ops.chains.operands import (
    GatedLinearOperands,
    Norm,
    NormLinear,
    NormLinearOperands,
    Options,
    Projections,
)
from jaxscan.ops.linear import linear
from jaxscan.ops.norm.api import NormOptions, apply_norm
from jaxscan.ops.rounding import round_cotangent, round_value


class Layers(Protocol):
    """The layers of a chain, on values that support `+` and `*`."""

    def normalize(self, x: Any, norm: Norm, gate: Any = None) -> Any:
        """Returns layer_norm(x) * SiLU(gate)."""

    def normalize_stream(self, x: Any, norm: Norm, branch: Any = None) -> tuple[Any, Any]:
        """Returns the residual stream x + branch, and its norm."""

    def project(self, x: Any, weight: Array, x_is_shared: bool = False) -> Any:
        """Returns x @ weight.T. `x_is_shared` is as for `linear`."""


def apply_norm_linear(layers: Layers, operands: NormLinearOperands) -> Projections:
    """Computes `norm_linear` on `operands` with `layers`."""
    if operands.options.has_residual:
        residual, normed = layers.normalize_stream(operands.x, operands.norm)
    else:
        residual, normed = None, layers.normalize(operands.x, operands.norm)
    outputs = (
        layers.project(normed, weight, len(operands.weights) > 1) for weight in operands.weights
    )
    if operands.options.has_float32_outputs:
        outputs = (y.astype("float32") for y in outputs)
    return Projections(residual, tuple(outputs))


def apply_gated_linear(layers: Layers, operands: GatedLinearOperands) -> Any:
    """Computes `gated_linear` on `operands` with `layers`."""

    def add_bias(y: Any, bias: Array | None) -> Any:
        return y if bias is None else y + bias.astype(y.dtype)

    x, gate = operands.x, operands.gate
    if isinstance(gate, NormLinear):
        x, normed = layers.normalize_stream(x, gate.norm)
        gate = layers.project(normed, gate.weight, x_is_shared=True)
    branch = layers.project(layers.normalize(operands.y, operands.norm, gate), operands.weight)
    if x is None:
        return branch
    if (mixer := operands.mixer) is None:
        return (x + branch).astype(x.dtype)
    x, normed = layers.normalize_stream(x, mixer.norm, branch)
    biases = (None, None) if mixer.in_bias is None else jnp.split(mixer.in_bias, 2)
    first, second = (
        add_bias(layers.project(normed, weight, x_is_shared=True), bias)
        for weight, bias in zip(jnp.split(mixer.in_weight, 2), biases, strict=True)
    )
    branch = add_bias(layers.project(first * second, mixer.out_weight), mixer.out_bias)
    return (x + branch).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class SeparateOps:
    """Implements `Layers` with one op, and so one pass over memory, per layer."""

    options: Options
    implementation: Implementation

    def normalize(self, x: Array, norm: Norm, gate: Array | None = None) -> Any:
        options = NormOptions(self.options.epsilon, self.options.dtype)
        return apply_norm(x, *norm, gate, options, self.implementation)

    def normalize_stream(self, x: Array, norm: Norm, branch: Array | None = None) -> Any:
        options = NormOptions(
            self.options.epsilon, self.options.dtype, self.options.x_is_aligned, has_residual=True
        )
        return apply_norm(x, *norm, None, options, self.implementation, addend=branch)

    def project(self, x: Array, weight: Array, x_is_shared: bool = False) -> Array:
        return linear(x, weight, x_is_shared=x_is_shared, implementation=self.implementation)


@dataclasses.dataclass(frozen=True)
class RoundedMatmuls(SeparateOps):
    """The float64 reference. Like the GPU kernels, it rounds matmul operands in both passes."""

    def project(self, x: Array, weight: Array, x_is_shared: bool = False) -> Array:
        precision = self.options.precision
        product = round_value(x, precision) @ round_value(weight, precision).T
        return round_cotangent(product, precision)
