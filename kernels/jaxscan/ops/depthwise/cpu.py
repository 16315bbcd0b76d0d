"""The JAX side of the CPU kernel. XLA's depthwise convolution is far from memory-bound."""

import dataclasses

from jaxscan.backends.cpu import ffi
from jaxscan.backends.cpu.backend import CPU
from jaxscan.backends.cpu.layout import get_channel_count_reason, get_partial_sums_shape
from jaxscan.backends.op import Kernel, Residuals, make_float32_spec
from jaxscan.ops.depthwise.reference import TAP_ROWS, Images, Operands, flip_taps


@dataclasses.dataclass(frozen=True)
class CpuDepthwise(Kernel[Operands]):
    """Calls the numba kernels in `cpu_code`."""

    backend = CPU

    def get_unsupported_reason(self, operands: Operands) -> str | None:
        return get_channel_count_reason(operands.x.shape[3])

    def forward(self, operands: Operands, save_residuals: bool) -> tuple[Images, None]:
        from jaxscan.ops.depthwise import cpu_code

        target = cpu_code.FORWARD_TARGETS[operands.silu]
        (y,) = ffi.call_target(target, [operands.x.shape], operands.x, operands.taps)
        return y, None

    def backward(self, operands: Operands, residuals: Residuals | None, dy: Images) -> Operands:
        from jaxscan.ops.depthwise import cpu_code

        x, taps = operands.x, operands.taps
        shapes = [x.shape, get_partial_sums_shape(x.size, *taps.shape)]
        target = cpu_code.BACKWARD_TARGETS[operands.silu]
        dconv, partial_dtaps = ffi.call_target(target, shapes, x, taps, dy)
        dx, _ = self.forward(Operands(dconv, flip_taps(taps), silu=False), save_residuals=False)
        return Operands(dx, partial_dtaps.sum(0), operands.silu)

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        x, taps = make_float32_spec(3, 67, 11, 32), make_float32_spec(TAP_ROWS, 32)
        return self, Operands(x, taps, operands.silu)
