"""The JAX side of the CPU kernel. XLA's layer norm is far from memory-bound."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxscan.backends.cpu import ffi
from jaxscan.backends.cpu.backend import CPU
from jaxscan.backends.cpu.layout import get_channel_count_reason, get_partial_sums_shape
from jaxscan.backends.op import Kernel, Residuals, make_float32_spec
from jaxscan.ops.norm.reference import Operands, fold_addend, make_result, split_cotangent


def _pack_inputs(operands: Operands) -> list[Array]:
    inputs = [operands.x, operands.affine, jnp.full(1, operands.epsilon)]
    return inputs if operands.gate is None else [*inputs, operands.gate]


@dataclasses.dataclass(frozen=True)
class CpuNorm(Kernel[Operands]):
    """Calls the numba kernels in `cpu_code`, and leaves the residual additions to XLA."""

    backend = CPU

    def get_unsupported_reason(self, operands: Operands) -> str | None:
        return get_channel_count_reason(operands.x.shape[1])

    def forward(self, operands: Operands, save_residuals: bool) -> tuple[Any, None]:
        from jaxscan.ops.norm import cpu_code

        operands = fold_addend(operands)
        target = cpu_code.FORWARD if operands.gate is None else cpu_code.GATED_FORWARD
        (y,) = ffi.call_target(target, [operands.x.shape], *_pack_inputs(operands))
        return make_result(operands, y), None

    def backward(self, operands: Operands, residuals: Residuals | None, cotangent: Any) -> Operands:
        from jaxscan.ops.norm import cpu_code

        has_addend = operands.addend is not None
        operands = fold_addend(operands)
        dresidual, dy = split_cotangent(operands, cotangent)
        inputs = *_pack_inputs(operands), dy
        shapes = [get_partial_sums_shape(operands.x.size, *operands.affine.shape), dy.shape]
        dgate = None
        if operands.gate is None:
            partial_daffine, dx = ffi.call_target(cpu_code.BACKWARD, shapes, *inputs)
        else:
            shapes.append(dy.shape)
            partial_daffine, dx, dgate = ffi.call_target(cpu_code.GATED_BACKWARD, shapes, *inputs)
        if dresidual is not None:
            dx += dresidual
        daddend = dx if has_addend else None
        return dataclasses.replace(
            operands, x=dx, affine=partial_daffine.sum(0), gate=dgate, addend=daddend
        )

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        x = make_float32_spec(1501, 48)
        return self, Operands(x, make_float32_spec(2, 48), None if operands.gate is None else x)
