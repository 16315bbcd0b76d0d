"""The JAX side of the CPU kernel that runs a `Program` on one strip of pixels at a time."""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array

from jaxscan.backends.cpu import ffi
from jaxscan.backends.cpu.backend import CPU
from jaxscan.backends.cpu.layout import LANES, get_channel_count_reason
from jaxscan.backends.op import Kernel, make_float32_spec
from jaxscan.ops.pixel_program.compiler import CompiledProgram
from jaxscan.ops.pixel_program.program import Program, Step

_MATMUL_OPERATIONS = ("linear", "convolve")
_MAX_INPUTS = 2
_FIRST_INPUT_OPERAND = 2  # The FFI call's operands are the table, the weights and two inputs.


@dataclasses.dataclass(frozen=True)
class CpuPixelProgram(Kernel[Program]):
    """Compiles a program to instructions, and calls the numba kernel in `cpu_code`."""

    allow_bfloat16: bool
    """Whether matmuls round their operands to bfloat16, on a CPU that has AVX-512 BF16."""

    backend = CPU
    forward_only = True

    def get_unsupported_reason(self, program: Program) -> str | None:
        dtypes = {step.dtype for step in program.steps if step.operation in _MATMUL_OPERATIONS}
        if self.allow_bfloat16 and dtypes != {"bfloat16"}:
            return f"all matmuls must be in bfloat16, got {sorted(map(str, dtypes))}"
        if len(program.inputs) > _MAX_INPUTS:
            return f"there must be at most {_MAX_INPUTS} input arrays, got {len(program.inputs)}"
        if not math.prod(program.inputs[0].shape):
            return f"the input must not be empty, got shape {program.inputs[0].shape}"
        for step in program.steps:
            if step.operation == "convolve":
                channels = program.arrays[step.arrays[0]].shape[2]
                if channels % (2 * LANES):
                    return f"conv3x3 requires a multiple of {2 * LANES} channels, got {channels}"
            elif step.operation == "norm" and (reason := get_channel_count_reason(step.channels)):
                return reason
        return None

    def is_faster_than_xla(self, program: Program) -> bool:
        # XLA's convolution is as fast in float32, and faster with few output channels.
        convolutions = [step for step in program.steps if step.operation == "convolve"]
        if not all(self.allow_bfloat16 and step.channels > LANES for step in convolutions):
            return False
        # Every call repacks the weights. In float32, that takes enough pixels to amortise.
        pixel_count = math.prod(program.inputs[0].shape[:-1])
        max_channels = max(step.channels for step in program.steps)
        return self.allow_bfloat16 or pixel_count >= 2 * max_channels

    def forward(self, program: Program, save_residuals: bool) -> tuple[Array, None]:
        from jaxscan.backends.cpu.matmul import HAS_BFLOAT16
        from jaxscan.ops.pixel_program import cpu_code

        compiled = CompiledProgram(program, self.allow_bfloat16 and HAS_BFLOAT16)
        weights, inputs = compiled.concatenate_weights(), program.inputs
        pixel_shape = inputs[0].shape[:-1]
        image_shape = (-1, *pixel_shape[-2:]) if len(pixel_shape) > 2 else (1, 1, -1)
        first, second = (x.reshape(*image_shape, x.shape[-1]) for x in (inputs[0], inputs[-1]))
        result_shape = *first.shape[:-1], program.steps[-1].channels
        # A residual stream is updated in place. Otherwise a loop over blocks would copy it.
        reads_neighbours = any(step.operation == "convolve" for step in program.steps)
        is_in_place = len(inputs) == 2 and first.shape == result_shape and not reads_neighbours
        (y,) = ffi.call_target(
            cpu_code.FORWARD,
            [result_shape],
            jnp.asarray(compiled.build_table()),
            weights,
            first,
            second,
            aliased_operand=_FIRST_INPUT_OPERAND if is_in_place else None,
        )
        return y.reshape(*pixel_shape, -1), None

    def make_test_problem(self, program: Program) -> tuple[Kernel[Program], Program]:
        """Returns a program that uses every opcode, and every tile width of the matmul.

        Its matmuls read only inputs, whose sampled values are exact in bfloat16.
        """
        narrow, wide = 32, 112
        vector = make_float32_spec(wide)
        arrays = (
            make_float32_spec(2, 9, 7, narrow),
            make_float32_spec(3, 3, narrow, wide),
            make_float32_spec(2, 9, 7, wide),
            make_float32_spec(wide, wide),
            *[vector] * 3,
        )
        steps = (
            Step("input", sources=(), arrays=(0,), channels=narrow),
            Step("convolve", sources=(0,), arrays=(1,), channels=wide),
            Step("input", sources=(), arrays=(2,), channels=wide),
            Step("linear", sources=(2,), arrays=(3,), channels=wide),
            Step("norm", sources=(1, 3), arrays=(4, 5), channels=wide, epsilon=1e-5),
            Step("add_bias", sources=(4,), arrays=(6,), channels=wide),
            Step("multiply", sources=(5, 2), arrays=(), channels=wide),
            Step("add", sources=(6, 3), arrays=(), channels=wide),
        )
        return self, Program(arrays, steps)
