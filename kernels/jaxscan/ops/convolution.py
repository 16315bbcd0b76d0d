"""`conv3x3`: a dense 3x3 convolution, with CPU kernels for its gradient and for bfloat16."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from jaxscan.backends import dispatch
from jaxscan.backends.cpu.backend import CPU, XLA_CPU
from jaxscan.backends.op import (
    Implementation,
    Kernel,
    Op,
    Residuals,
    make_float32_spec,
    sample_bfloat16_exact,
)
from jaxscan.ops.arguments import check_arrays
from jaxscan.ops.depthwise.reference import TAP_COUNT, extract_neighbours
from jaxscan.ops.linear import sum_outer_products
from jaxscan.ops.pixel_program.cpu import CpuPixelProgram
from jaxscan.ops.pixel_program.program import Program, Step


class Operands(NamedTuple):
    """The arguments of `conv3x3`."""

    x: Float[Array, "b h w i"]
    weight: Float[Array, "3 3 i o"]


def conv3x3_ref(operands: Operands) -> Float[Array, "b h w o"]:
    """Returns XLA's zero-padded convolution of x with the weight."""
    return jax.lax.conv_general_dilated(
        operands.x, operands.weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _is_input_narrower(operands: Operands) -> bool:
    input_channels, output_channels = operands.weight.shape[2:]
    return bool(input_channels <= output_channels)


@dataclasses.dataclass(frozen=True)
class CpuConvolutionGradient(Kernel[Operands]):
    """Replaces autodiff's convolutions, which XLA runs 200 times slower inside a loop on a CPU."""

    backend = XLA_CPU
    gradient_only = True

    def backward(
        self, operands: Operands, residuals: Residuals | None, dy: Float[Array, "b h w o"]
    ) -> Operands:
        x, weight = operands
        # im2col makes nine copies, so apply it to whichever of x and dy has fewer channels.
        if _is_input_narrower(operands):
            dweight = sum_outer_products(jnp.concatenate(extract_neighbours(x), -1), dy)
        else:
            dweight = sum_outer_products(x, jnp.concatenate(extract_neighbours(dy)[::-1], -1))
            dweight = rearrange(dweight, "i (tap o) -> tap i o", tap=TAP_COUNT)
        flipped_weight = rearrange(weight[::-1, ::-1], "h w i o -> h w o i")
        dx = self._convolve(Operands(dy, jax.lax.optimization_barrier(flipped_weight)))
        return Operands(dx, dweight.reshape(weight.shape))

    def _convolve(self, operands: Operands) -> Float[Array, "b h w o"]:
        return conv3x3_ref(operands)

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        weight = make_float32_spec(3, 3, 3, 4 if _is_input_narrower(operands) else 2)
        return self, Operands(make_float32_spec(2, 4, 5, 3), weight)


@dataclasses.dataclass(frozen=True)
class CpuBFloat16Convolution(CpuConvolutionGradient):
    """Uses the CPU's bfloat16 instructions, which XLA's convolution does not."""

    backend = CPU
    gradient_only = False

    def is_faster_than_xla(self, operands: Operands) -> bool:
        return bool(operands.x.dtype == jnp.bfloat16)

    def forward(
        self, operands: Operands, save_residuals: bool
    ) -> tuple[Float[Array, "b h w o"], None]:
        return self._convolve(operands), None

    def _convolve(self, operands: Operands) -> Float[Array, "b h w o"]:
        input_channels, output_channels = operands.weight.shape[2:]
        steps = (
            Step("input", sources=(), arrays=(0,), channels=input_channels),
            Step("convolve", sources=(0,), arrays=(1,), channels=output_channels, dtype="bfloat16"),
        )
        program = Program(tuple(operands), steps)
        kernel = CpuPixelProgram(allow_bfloat16=True)
        if kernel.get_unsupported_reason(program) or not kernel.is_faster_than_xla(program):
            return conv3x3_ref(operands)
        return kernel.forward(program, save_residuals=False)[0]

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        weight = make_float32_spec(3, 3, 64, 96 if _is_input_narrower(operands) else 32)
        return self, Operands(make_float32_spec(2, 4, 5, 64), weight)


CONVOLUTION = Op(
    name="convolution",
    xla_implementations={"reference": conv3x3_ref},
    kernels=(CpuBFloat16Convolution(), CpuConvolutionGradient()),
    make_abstract_result=conv3x3_ref,
    sample_operands=sample_bfloat16_exact,
)


@functools.partial(jax.jit, static_argnames="implementation")
def conv3x3(
    x: Float[Array, "batch height width inputs"],
    weight: Float[Array, "3 3 inputs outputs"],
    *,
    implementation: Implementation = "auto",
) -> Float[Array, "batch height width outputs"]:
    """Computes a 3x3 convolution (a cross-correlation) with stride 1 and zero padding.

    Args:
        x: Images of shape (batch, height, width, inputs).
        weight: Filters of shape (3, 3, inputs, outputs), which are cast to the dtype of x.
        implementation: "auto", "cpu" or "reference"; see `selective_scan`.

    Returns:
        Images of shape (batch, height, width, outputs), in the dtype of x.

    Raises:
        ValueError: If a shape or `implementation` is invalid.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    check_arrays(x=(x, "batch height width inputs"), weight=(weight, "3 3 inputs outputs"))
    return dispatch.apply_op(CONVOLUTION, Operands(x, weight.astype(x.dtype)), implementation)
