"""Matrix multiplication inside a CPU kernel, for operands that are already in the cache.

    output[rows, width] = input[rows, depth] @ weight[depth, width]

Memory layout: the input and the output are row-major, at offsets of one workspace array. The weight
is stored as (width / 16, depth, 16) panels. In bfloat16, each float32 slot along `depth` holds two
values. A microkernel computes 6 rows by up to 4 vectors, with its accumulators in registers.
"""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import (
    CPU_FEATURES,
    FLOAT32_BYTES,
    FLOAT_VECTOR,
    IntrinsicDefinition,
    emit_address,
    emit_call,
    emit_fma,
    emit_splat,
    inline_function,
    intrinsic,
    vector_type,
)

HAS_BFLOAT16 = "+avx512bf16" in CPU_FEATURES

_TILE_ROWS = 6
# The accumulators must fit in registers, and without AVX-512 one vector occupies several.
_MAX_TILE_VECTORS = 4 if "+avx512f" in CPU_FEATURES else 1


class _BFloat16Type(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_VECTOR = ir.VectorType(_BFloat16Type(), 2 * LANES)


def _emit_bfloat16_dot(builder: Any, a: Any, b: Any, accumulator: Any) -> Any:
    """Adds to each lane of `accumulator` the dot product of that lane's two pairs of bfloat16."""
    if not HAS_BFLOAT16:  # The instruction is unreachable, but must still compile.
        return accumulator
    pairs = (builder.bitcast(x, _BFLOAT16_VECTOR) for x in (a, b))
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_VECTOR, accumulator, *pairs)


@intrinsic
def store_bfloat16(_: Any, array: Any, offset: Any, low: Any, high: Any) -> IntrinsicDefinition:
    """Rounds the vectors `low` and `high` to bfloat16, and stores them as one vector."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if HAS_BFLOAT16:
            name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
            packed = emit_call(builder, name, _BFLOAT16_VECTOR, args[3], args[2])
            address = emit_address(context, builder, signature, args)
            builder.store(builder.bitcast(packed, FLOAT_VECTOR), address, align=FLOAT32_BYTES)

    return types.void(array, types.intp, vector_type, vector_type), emit_ir


def _make_microkernel(
    vector_count: int, emit_multiply_add: Callable[..., Any]
) -> Callable[..., None]:
    """Returns an intrinsic that computes `_TILE_ROWS` rows by `vector_count` vectors."""

    @intrinsic
    def multiply_tile(
        _: Any, workspace: Any, weights: Any, offsets: Any, depth: Any, width: Any
    ) -> IntrinsicDefinition:
        """`offsets` are those of the tile's output, input and first weight panel."""

        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
            workspace_data, weight_data = (
                context.make_array(signature.args[i])(context, builder, args[i]).data
                for i in range(2)
            )
            output_offset, input_offset, weight_offset = cgutils.unpack_tuple(builder, args[2])
            depth, width = args[3:]

            def emit_pointer(base: Any, offset: Any, *terms: tuple[Any, int]) -> Any:
                for value, factor in terms:
                    offset = builder.add(offset, builder.mul(value, value.type(factor)))
                return builder.gep(base, [offset])

            def emit_vector_pointer(*address: Any) -> Any:
                return builder.bitcast(emit_pointer(*address), FLOAT_VECTOR.as_pointer())

            zero = ir.Constant(FLOAT_VECTOR, None)
            accumulators = {
                position: cgutils.alloca_once_value(builder, zero)
                for position in itertools.product(range(_TILE_ROWS), range(vector_count))
            }
            with cgutils.for_range(builder, depth) as loop:
                k = loop.index
                weight_vectors = []
                for panel in range(vector_count):
                    terms = (depth, panel * LANES), (k, LANES)
                    pointer = emit_vector_pointer(weight_data, weight_offset, *terms)
                    weight_vectors.append(builder.load(pointer, align=FLOAT32_BYTES))
                for row in range(_TILE_ROWS):
                    pointer = emit_pointer(workspace_data, input_offset, (depth, row), (k, 1))
                    x = emit_splat(builder, builder.load(pointer))
                    for panel, weight in enumerate(weight_vectors):
                        accumulator = accumulators[row, panel]
                        updated = emit_multiply_add(builder, x, weight, builder.load(accumulator))
                        builder.store(updated, accumulator)
            for (row, panel), accumulator in accumulators.items():
                terms = (width, row), (width.type(LANES), panel)
                pointer = emit_vector_pointer(workspace_data, output_offset, *terms)
                builder.store(builder.load(accumulator), pointer, align=FLOAT32_BYTES)

        offsets_type = types.UniTuple(types.intp, 3)
        return types.void(workspace, weights, offsets_type, types.intp, types.intp), emit_ir

    return multiply_tile


def _make_matmul(emit_multiply_add: Callable[..., Any]) -> Callable[..., None]:
    multiply_6x4, multiply_6x2, multiply_6x1 = (
        _make_microkernel(vector_count, emit_multiply_add) for vector_count in (4, 2, 1)
    )

    @inline_function
    def matmul(
        workspace: Any,
        output_offset: int,
        input_offset: int,
        row_count: int,
        depth: int,
        width: int,
        weights: Any,
        weight_offset: int,
    ) -> None:
        """`row_count` must be a multiple of 6, and `width` of 16."""
        column = 0
        while column < width:
            vector_count = min(_MAX_TILE_VECTORS, (width - column) // LANES)
            if vector_count == 3:
                vector_count = 2
            for row in range(0, row_count, _TILE_ROWS):
                offsets = (
                    output_offset + row * width + column,
                    input_offset + row * depth,
                    weight_offset + column * depth,
                )
                if vector_count == 4:
                    multiply_6x4(workspace, weights, offsets, depth, width)
                elif vector_count == 2:
                    multiply_6x2(workspace, weights, offsets, depth, width)
                else:
                    multiply_6x1(workspace, weights, offsets, depth, width)
            column += vector_count * LANES

    return matmul


matmul_float32 = _make_matmul(emit_fma)
matmul_bfloat16 = _make_matmul(_emit_bfloat16_dot)
