"""The chains on a CPU: `PerPixel` runs all layers on one cached strip of pixels at a time."""

import dataclasses
from typing import Any

from jaxtyping import Array

from jaxscan.backends.cpu.backend import XLA_CPU
from jaxscan.backends.op import Kernel
from jaxscan.ops.chains.definition import apply_gated_linear, apply_norm_linear
from jaxscan.ops.chains.operands import (
    GatedLinearOperands,
    Norm,
    NormLinearOperands,
    Options,
    Projections,
)
from jaxscan.ops.per_pixel.api import PerPixel


@dataclasses.dataclass(frozen=True)
class _PerPixelLayers:
    """Implements `Layers` on lazy `PerPixel` values."""

    options: Options

    def normalize(self, x: Any, norm: Norm, gate: Any = None) -> PerPixel:
        assert norm.bias is not None
        normed = PerPixel.of(x).astype("float32")
        normed = normed.layer_norm(norm.weight, norm.bias, gate, epsilon=self.options.epsilon)
        return normed.astype(self.options.dtype)

    def normalize_stream(self, x: Any, norm: Norm, branch: Any = None) -> tuple[Any, PerPixel]:
        x = x if branch is None else (x + branch).astype(x.dtype)
        return x, self.normalize(x, norm)

    def project(self, x: PerPixel, weight: Array, x_is_shared: bool = False) -> PerPixel:
        return x.linear(weight)


class _CpuChain[T: (NormLinearOperands, GatedLinearOperands)](Kernel[T]):
    backend = XLA_CPU
    forward_only = True
    needs_self_check = False

    def get_unsupported_reason(self, operands: T) -> str | None:
        if any(norm.bias is None for norm in operands.norms):
            return "every norm's bias must be an array, got None"
        return None


@dataclasses.dataclass(frozen=True)
class CpuNormLinear(_CpuChain[NormLinearOperands]):
    """The forward pass of `norm_linear`, as one `PerPixel` expression per output."""

    def forward(
        self, operands: NormLinearOperands, save_residuals: bool
    ) -> tuple[Projections, None]:
        residual, outputs = apply_norm_linear(_PerPixelLayers(operands.options), operands)
        evaluated = (y.astype("float32").evaluate() for y in outputs)  # type: ignore[attr-defined]
        return Projections(residual, tuple(evaluated)), None


@dataclasses.dataclass(frozen=True)
class CpuGatedLinear(_CpuChain[GatedLinearOperands]):
    """The forward pass of `gated_linear`, as one `PerPixel` expression."""

    def forward(self, operands: GatedLinearOperands, save_residuals: bool) -> tuple[Array, None]:
        # One node for x, which the gate and the residual connection both read.
        x: Any = None if operands.x is None else PerPixel.of(operands.x)
        result = apply_gated_linear(
            _PerPixelLayers(operands.options), dataclasses.replace(operands, x=x)
        )
        return result.astype("float32").evaluate(), None
