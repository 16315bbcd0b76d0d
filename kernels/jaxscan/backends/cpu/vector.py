"""A numba type for SIMD vectors of 16 float32 lanes, and its intrinsics.

The intrinsics emit LLVM IR, which maps onto AVX, AVX-512 or NEON. Arrays must be contiguous, an
offset is a flat index, and no access is bounds-checked.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from jaxtyping import Float32
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, registry
from numba.extending import models, overload, register_model

from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.selfcheck_cache import compute_source_digest

type Vector = Any
"""A value of `vector_type`, inside a compiled function."""
type Rows = Float32[np.ndarray, "rows 16"]
"""An array with one vector in each row."""
type IntrinsicDefinition = tuple[Any, Callable[..., Any]]
"""An intrinsic's numba signature, and the function that emits its IR."""

CPU_FEATURES = registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")
"""The LLVM features of numba's target CPU, which need not be the host."""

FLOAT32_BYTES = 4
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INT_VECTOR = ir.VectorType(_INT32, LANES)
_CONTRACT = ("contract",)  # Allows fused multiply-adds, but no other fast-math transformation.
_BUTTERFLY_DISTANCES = (1, 2, 4, 8)


def compile_kernel[F: Callable[..., None]](function: F) -> F:
    """Decorates a kernel's entry point, which numba compiles on first use and caches on disk."""
    # numba invalidates its cache only when the function's own file changes, not a helper's.
    function.__qualname__ += f"_{compute_source_digest()}"
    return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def inline_function[F: Callable[..., Any]](function: F) -> F:
    """Decorates a helper of kernels. It must not allocate, because it has no reference counting."""
    options: dict[str, Any] = {"error_model": "numpy", "forceinline": True, "_nrt": False}
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # Python never calls it.
    return cast(F, numba.njit(**options)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps numba's `intrinsic`, whose annotation keeps the first parameter that callers omit."""
    return extending.intrinsic(definition)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("jaxscan.vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)  # type: ignore[no-untyped-call]


vector_type = _VectorType()


@numba.njit
def allocate_aligned(row_count: int) -> Rows:
    """Returns (row_count, 16) zeros that start on a cache line, so no vector straddles two."""
    buffer = np.zeros((row_count + 1) * LANES, np.float32)
    start = -(np.int64(buffer.ctypes.data) // FLOAT32_BYTES) % LANES
    return buffer[start : start + row_count * LANES].reshape(row_count, LANES)


def emit_call(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    """Emits a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _make_constant(value: float) -> ir.Constant:
    return ir.Constant(FLOAT_VECTOR, [value] * LANES)


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emits a vector with `scalar` in every lane."""
    first_lane = builder.insert_element(_make_constant(0), scalar, _INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.Constant(_INT_VECTOR, [0] * LANES))


def emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emits a vector pointer for an intrinsic whose first arguments are an array and an offset."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), FLOAT_VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    """Loads the vector at `offset` of `array`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(emit_address(context, builder, signature, args), align=FLOAT32_BYTES)

    return vector_type(array, types.intp), emit_ir


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> IntrinsicDefinition:
    """Stores the vector `value` at `offset` of `array`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = emit_address(context, builder, signature, args)
        builder.store(args[2], address, align=FLOAT32_BYTES)

    return types.void(array, types.intp, vector_type), emit_ir


@intrinsic
def copy_scalar(
    _: Any, source: Any, source_offset: Any, target: Any, target_offset: Any
) -> IntrinsicDefinition:
    """Copies one value from `source_offset` of `source` to `target_offset` of `target`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def emit_pointer(array_type: Any, array: Any, offset: Any) -> Any:
            data = context.make_array(array_type)(context, builder, array).data
            return builder.gep(data, [offset])

        source_pointer = emit_pointer(source, *args[:2])
        target_pointer = emit_pointer(target, *args[2:])
        builder.store(builder.load(source_pointer), target_pointer)

    return types.void(source, types.intp, target, types.intp), emit_ir


@intrinsic
def load_splat(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    """Loads the value at `offset` of `array` into every lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, signature, args)
        scalar = builder.load(builder.bitcast(address, ir.FloatType().as_pointer()))
        return emit_splat(builder, scalar)

    return vector_type(array, types.intp), emit_ir


@intrinsic
def splat(_: Any, value: Any) -> IntrinsicDefinition:
    """Returns a vector with the scalar `value` in every lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0])

    return vector_type(types.float32), emit_ir


@intrinsic
def reduce_sum(_: Any, value: Any) -> IntrinsicDefinition:
    """Returns the sum of the lanes of `value`, as a scalar."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar_type = ir.FloatType()
        function_type = ir.FunctionType(scalar_type, [scalar_type, FLOAT_VECTOR])
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [scalar_type(-0.0), args[0]], fastmath=("reassoc",))

    return types.float32(vector_type), emit_ir


def _emit_row_addresses(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Emits the addresses of the 16 consecutive vectors that start at an array's offset."""
    first_row = emit_address(context, builder, signature, args)
    return [builder.gep(first_row, [_INT32(i)]) for i in range(LANES)]


def _emit_butterfly(builder: Any, a: Any, b: Any, distance: int) -> list[Any]:
    """Swaps the odd groups of `distance` lanes in `a` with the even groups in `b`."""
    low_indices = [i - distance + LANES if i & distance else i for i in range(LANES)]
    high_indices = [i + distance for i in low_indices]
    return [
        builder.shuffle_vector(a, b, ir.Constant(_INT_VECTOR, indices))
        for indices in (low_indices, high_indices)
    ]


@intrinsic
def reduce_row_sums(_: Any, array: Any) -> IntrinsicDefinition:
    """Returns the row sums of a (16, 16) `array`, at a third of the cost of 16 `reduce_sum`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = _emit_row_addresses(context, builder, signature, (args[0], _INT32(0)))
        rows = [builder.load(address, align=FLOAT32_BYTES) for address in addresses]
        # Each stage merges pairs of rows. Short shuffles are the cheapest, so they come first.
        for distance in _BUTTERFLY_DISTANCES:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [builder.fadd(*_emit_butterfly(builder, a, b, distance)) for a, b in pairs]
        return rows[0]

    return vector_type(array), emit_ir


@intrinsic
def transpose_block(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    """Transposes the (16, 16) block at `offset` of `array` in place."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        addresses = _emit_row_addresses(context, builder, signature, args)
        rows = [builder.load(address, align=FLOAT32_BYTES) for address in addresses]
        for distance, i in itertools.product(_BUTTERFLY_DISTANCES, range(LANES)):
            if not i & distance:
                j = i + distance
                rows[i], rows[j] = _emit_butterfly(builder, rows[i], rows[j], distance)
        for row, address in zip(rows, addresses, strict=True):
            builder.store(row, address, align=FLOAT32_BYTES)

    return types.void(array, types.intp), emit_ir


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emits a * b + c."""
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, a, b, c)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> IntrinsicDefinition:
    """Returns a * b + c.

    In a sum of two products, this fuses the one on the critical path. LLVM might fuse the other.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_fma(builder, *args)

    return vector_type(vector_type, vector_type, vector_type), emit_ir


@intrinsic
def sqrt(_: Any, value: Any) -> IntrinsicDefinition:
    """Returns the square root of each lane of `value`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_call(builder, f"llvm.sqrt.v{LANES}f32", FLOAT_VECTOR, *args)

    return vector_type(vector_type), emit_ir


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> IntrinsicDefinition:
    """Returns the lane-wise maximum of `a` and `b`. A NaN in `a` propagates."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), args[1], args[0])

    return vector_type(vector_type, vector_type), emit_ir


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    """Prefetches the cache line at `offset` of `array` into the L2 cache."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = emit_address(context, builder, signature, args)
        for_reading, l2_locality, data_cache = _INT32(0), _INT32(2), _INT32(1)
        options = for_reading, l2_locality, data_cache
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)

    return types.void(array, types.intp), emit_ir


# A minimax fit of (2**f - 1) / f on [-1/2, 1/2] for relative error, highest power first.
_EXP2_COEFFICIENTS = (
    0.000154035118,
    0.00133907355,
    0.0096182375,
    0.0555035743,
    0.240226498,
    0.693147188,
)

# The same function on [-1/32, 1/32]: its Taylor series, with the next term folded into these.
_EXP2_NEAR_ZERO_COEFFICIENTS = (0.0555041087, 0.240233551, 0.693147181)

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_TABLE_INDEX_BITS = 4


def _emit_exp2_polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    """Emits 1 + x * p(x), where p has `coefficients`."""
    result = _make_constant(coefficients[0])
    for coefficient in (*coefficients[1:], 1):
        product = builder.fmul(result, x, flags=_CONTRACT)
        result = builder.fadd(product, _make_constant(coefficient), flags=_CONTRACT)
    return result


def _emit_exp2_portable(builder: Any, x: Any) -> Any:
    for comparison, bound in ("<", -_EXPONENT_BIAS), (">", _EXPONENT_BIAS + 1):
        limit = _make_constant(bound)
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    # Adding this constant rounds x to an integer, and leaves the biased exponent in the low bits.
    rounding_constant = _make_constant(1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS)
    shifted = builder.fadd(x, rounding_constant)
    fraction = builder.fsub(x, builder.fsub(shifted, rounding_constant))
    shift = ir.Constant(_INT_VECTOR, [_MANTISSA_BITS] * LANES)
    power_bits = builder.shl(builder.bitcast(shifted, _INT_VECTOR), shift)
    polynomial = _emit_exp2_polynomial(builder, fraction, _EXP2_COEFFICIENTS)
    return builder.fmul(polynomial, builder.bitcast(power_bits, FLOAT_VECTOR))


def _emit_exp2_avx512(builder: Any, x: Any) -> Any:
    """Looks up 2**(i / 16) in a register, which halves the polynomial. It needs no clamping."""

    def emit_avx512(name: str, *args: Any) -> Any:
        return emit_call(builder, f"llvm.x86.avx512.{name}.512", FLOAT_VECTOR, *args)

    all_lanes, current_rounding_mode = ir.IntType(LANES)(-1), _INT32(4)
    unmasked = _make_constant(0), all_lanes, current_rounding_mode
    # VREDUCEPS takes the number of fraction bits to keep in the high half of its immediate.
    suppress_exceptions = 8
    to_nearest_sixteenth = _INT32(_TABLE_INDEX_BITS << 4 | suppress_exceptions)
    remainder = emit_avx512("mask.reduce.ps", x, to_nearest_sixteenth, *unmasked)
    rounding_constant = _make_constant(1.5 * 2 ** (_MANTISSA_BITS - _TABLE_INDEX_BITS))
    table_index = builder.bitcast(builder.fadd(x, rounding_constant), _INT_VECTOR)
    table = ir.Constant(FLOAT_VECTOR, [2 ** (i / LANES) for i in range(LANES)])
    table_value = emit_avx512("permvar.sf", table, table_index)
    scaled = emit_avx512("mask.scalef.ps", table_value, builder.fsub(x, remainder), *unmasked)
    polynomial = _emit_exp2_polynomial(builder, remainder, _EXP2_NEAR_ZERO_COEFFICIENTS)
    return builder.fmul(scaled, polynomial)


@intrinsic
def exp2(_: Any, value: Any) -> IntrinsicDefinition:
    """Returns 2**value. The error vanishes at zero, so slow decays stay accurate in long scans."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_exp2 = _emit_exp2_avx512 if "+avx512dq" in CPU_FEATURES else _emit_exp2_portable
        return emit_exp2(builder, args[0])

    return vector_type(vector_type), emit_ir


def _overload_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply_operator(_: Any, a: Any, b: Any) -> IntrinsicDefinition:
        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=_CONTRACT)

        return vector_type(vector_type, vector_type), emit_ir

    @overload(python_operator)
    def _(a, b):  # type: ignore[no-untyped-def]  # numba requires the lambda's exact signature.
        return (lambda a, b: apply_operator(a, b)) if a == b == vector_type else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.truediv, "fdiv")
