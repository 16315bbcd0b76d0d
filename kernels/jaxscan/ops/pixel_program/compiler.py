"""Compiles a `Program` to an instruction table and one flat array of weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int32

from jaxscan.backends.cpu.layout import LANES
from jaxscan.ops.arguments import round_up
from jaxscan.ops.pixel_program.instructions import STRIP_PIXELS, Instruction, Opcode
from jaxscan.ops.pixel_program.program import Program, Step


def _pack_panels(weight: Float[Array, "outputs inputs"], use_bfloat16: bool) -> Array:
    """Pads `weight` and arranges it in the panels that `backends.cpu.matmul` reads."""
    weight = jnp.pad(weight, [(0, -size % LANES) for size in weight.shape])
    if use_bfloat16:
        pairs = weight.astype(jnp.bfloat16).reshape(len(weight), -1, 2)
        weight = jax.lax.bitcast_convert_type(pairs, jnp.float32)
    return rearrange(weight.astype(jnp.float32), "(panel o) i -> panel i o", o=LANES)


class CompiledProgram:
    """The instructions and weights of `program`, with bfloat16 matmuls if `use_bfloat16`."""

    def __init__(self, program: Program, use_bfloat16: bool) -> None:
        self._program, self._use_bfloat16 = program, use_bfloat16
        self._weights: list[Array] = []
        self._instruction_indices: dict[Instruction, int] = {}
        self._instruction_by_step: dict[int, int] = {}
        self._input_by_step: dict[int, int] = {}
        input_count = 0
        for index, step in enumerate(program.steps):
            if step.operation == "input":
                self._input_by_step[index] = input_count
                input_count += 1
            elif step.operation == "cast" and step.sources[0] in self._input_by_step:
                self._input_by_step[index] = self._input_by_step[step.sources[0]]
        result = self._compile_step_once(len(program.steps) - 1)
        self._emit(Opcode.STORE, 0, result, depth=round_up(program.steps[-1].channels, LANES))

    def _emit(self, *args: Any, **kwargs: Any) -> int:
        """Appends an `Instruction` unless an equal one exists, and returns its index."""
        next_index = len(self._instruction_indices)
        return self._instruction_indices.setdefault(Instruction(*args, **kwargs), next_index)

    def _append_weights(self, *weights: Array) -> int:
        """Returns the offset of the first of `weights`."""
        offset = sum(map(len, self._weights))
        self._weights += [weight.astype(jnp.float32).ravel() for weight in weights]
        return offset

    def _get_matmul_depth(self, channels: int) -> int:
        """Returns the number of float32 slots per pixel in a matmul's input."""
        padded_channels = round_up(channels, LANES)
        return padded_channels // 2 if self._use_bfloat16 else padded_channels

    def _emit_matmul(self, source: int, weight: Float[Array, "outputs inputs"]) -> int:
        """For a bfloat16 matmul, `source` must already be packed."""
        opcode = Opcode.MATMUL_BFLOAT16 if self._use_bfloat16 else Opcode.MATMUL
        offset = self._append_weights(_pack_panels(weight, self._use_bfloat16))
        width, depth = round_up(len(weight), LANES), self._get_matmul_depth(weight.shape[1])
        return self._emit(opcode, width, source, immediate=offset, depth=depth)

    def _compile_step_once(self, index: int) -> int:
        if index not in self._instruction_by_step:
            self._instruction_by_step[index] = self._compile_step(index, self._program.steps[index])
        return self._instruction_by_step[index]

    def _compile_step(self, index: int, step: Step) -> int:
        """Returns the index of the instruction that produces the result of `step`."""
        arrays = [self._program.arrays[i] for i in step.arrays]
        width = round_up(step.channels, LANES)
        if index in self._input_by_step:
            return self._emit(Opcode.LOAD, width, immediate=self._input_by_step[index])
        if step.operation == "convolve":
            weight = arrays[0].reshape(-1, step.channels).T
            depth = self._get_matmul_depth(weight.shape[1])
            input_index = self._input_by_step[step.sources[0]]
            patches = self._emit(Opcode.IM2COL, depth, immediate=input_index)
            return self._emit_matmul(patches, weight)
        source, *other_sources = map(self._compile_step_once, step.sources)
        match step.operation:
            case "linear":
                if self._use_bfloat16:
                    depth = self._get_matmul_depth(arrays[0].shape[1])
                    source = self._emit(Opcode.PACK_BFLOAT16, depth, source)
                return self._emit_matmul(source, arrays[0])
            case "norm":
                offset = self._append_weights(*arrays, jnp.full(LANES, step.epsilon))
                normed = self._emit(Opcode.NORM, width, source, immediate=offset)
                if other_sources:
                    return self._emit(Opcode.GATE, width, normed, *other_sources)
                return normed
            case "add_bias":
                offset = self._append_weights(jnp.pad(arrays[0], (0, width - step.channels)))
                return self._emit(Opcode.ADD_BIAS, width, source, immediate=offset)
            case "add":
                return self._emit(Opcode.ADD, width, source, *other_sources)
            case "multiply":
                return self._emit(Opcode.MULTIPLY, width, source, *other_sources)
        return source  # A cast needs no instruction: only the operands of matmuls are rounded.

    def concatenate_weights(self) -> Float[Array, " weights"]:
        """Returns all weights as one array, padded so that it is never empty."""
        return jnp.concatenate([*self._weights, jnp.zeros(LANES, jnp.float32)])

    def build_table(self) -> Int32[np.ndarray, "instructions 7"]:
        """Allocates each result in the workspace, and returns one table row per instruction.

        Allocation is first-fit, and frees a buffer after its last use to keep the workspace cached.
        """
        instructions = list(self._instruction_indices)
        last_use = {
            source: index
            for index, instruction in enumerate(instructions)
            for source in (instruction.first_source, instruction.second_source)
        }
        buffers: list[range] = []
        rows = []
        for index, (opcode, width, *sources, immediate, depth) in enumerate(instructions):
            target, size = 0, STRIP_PIXELS * width
            live_buffers = (buffer for i, buffer in enumerate(buffers) if last_use[i] >= index)
            for buffer in sorted(live_buffers, key=lambda buffer: buffer.start):
                if target + size > buffer.start:
                    target = buffer.stop
            buffers.append(range(target, target + size))
            source_offsets = (buffers[source].start for source in sources)
            rows.append((opcode, target, *source_offsets, width, depth, immediate))
        return np.array(rows, np.int32)
