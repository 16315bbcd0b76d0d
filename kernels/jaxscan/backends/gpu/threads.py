"""The interface that GPU kernels are written against: the program of one thread, as in CUDA.

A `Vector` has one value per thread. Registers cannot be indexed dynamically, so an array of them is
a Python list, and Python loops over it are unrolled. `mosaic` runs a thread program on a GPU, and
`interpreter` runs it on a CPU.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

THREADS_PER_BLOCK = 128
WARP_SIZE = 32

_MAX_ACCESS_BYTES = 16
_MAX_CONSTANT_OFFSET = 2**28  # In elements. In bytes it must fit PTX's signed 32-bit immediate.

type Vector = Any
type Index = int | Vector | AffineIndex
type Mask = Vector | None
"""A predicate that selects the active threads. None selects all threads."""
type MatmulDtype = Literal["bfloat16", "tf32"]


def and_masks(a: Mask, b: Mask) -> Mask:
    """Returns the mask of the threads that are active in both `a` and `b`."""
    if a is None:
        return b
    return a if b is None else a & b


@dataclasses.dataclass(frozen=True)
class AffineIndex:
    """The index `variable + constant`. The constant becomes an address's immediate offset."""

    variable: Vector = 0
    constant: int = 0

    def __add__(self, other: Index) -> "AffineIndex":
        if isinstance(other, int):
            return AffineIndex(self.variable, self.constant + other)
        if isinstance(other, AffineIndex):
            return self + other.variable + other.constant
        return AffineIndex(self.variable + other, self.constant)

    def __mul__(self, factor: int) -> "AffineIndex":
        return AffineIndex(self.variable * factor, self.constant * factor)


class Memory(Protocol):
    """A flat array in global or shared memory, which programs access through a `Pointer`.

    The size of an access is a power of two of up to 16 bytes, and it is aligned to that size.
    Accesses convert bfloat16 values to and from float32.
    """

    @property
    def dtype(self) -> np.dtype: ...

    def load(self, offset: AffineIndex, count: int, mask: Mask) -> Sequence[Vector]: ...

    def store(self, offset: AffineIndex, values: Sequence[Vector], mask: Mask) -> None: ...

    def prefetch(self, offset: AffineIndex) -> None: ...


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A per-thread address in `memory`. Offsets are in elements."""

    memory: Memory
    offset: AffineIndex = AffineIndex()

    def __add__(self, distance: Index) -> "Pointer":
        offset = self.offset + distance
        if abs(offset.constant) >= _MAX_CONSTANT_OFFSET:
            offset = AffineIndex(offset.variable + offset.constant)
        return Pointer(self.memory, offset)

    def _get_access_width(self, count: int) -> int:
        return math.gcd(count, _MAX_ACCESS_BYTES // self.memory.dtype.itemsize)

    def load(self, count: int, mask: Mask = None) -> list[Vector]:
        """Loads `count` consecutive values. Threads outside `mask` get zeros."""
        width = self._get_access_width(count)
        return [
            value
            for i in range(0, count, width)
            for value in self.memory.load(self.offset + i, width, mask)
        ]

    def store(self, values: Sequence[Vector], mask: Mask = None) -> None:
        """Stores `values` consecutively, from the threads in `mask`."""
        width = self._get_access_width(len(values))
        for i in range(0, len(values), width):
            self.memory.store(self.offset + i, values[i : i + width], mask)

    def prefetch(self) -> None:
        """Prefetches one 32-byte sector into the L2 cache."""
        self.memory.prefetch(self.offset)


type Pointers = dict[str, Pointer]
"""A launch's inputs, outputs and shared memory arrays, by name."""


class Threads(Protocol):
    """The built-in variables and intrinsics of a thread program."""

    block_idx: Vector
    """CUDA's blockIdx.x."""
    thread_idx: Vector
    """CUDA's threadIdx.x."""
    zero: Vector
    math: Any
    """A namespace with NumPy's exp2, sqrt, abs, maximum, minimum and where."""

    def divmod(self, index: Vector, divisor: int) -> tuple[Vector, Vector]:
        """Returns the quotient and remainder of a non-negative `index`."""

    def fori_loop[T](self, trip_count: int, body: Callable[[Vector, T], T], carry: T) -> T:
        """Runs `carry = body(i, carry)` for each i below `trip_count`, without unrolling."""

    def shuffle_xor(self, value: Vector, lane_mask: int) -> Vector:
        """Returns `value` from lane `lane ^ lane_mask` of this warp, like `__shfl_xor_sync`."""

    def round(self, values: Sequence[Vector], dtype: MatmulDtype) -> list[Vector]:
        """Rounds an even number of float32 values to the precision of `dtype`."""

    def pack(self, values: Sequence[Vector], dtype: MatmulDtype) -> list[Vector]:
        """Rounds float32 values to 32-bit `mma` operands: two bfloat16 or one tf32 in each."""

    def mma(
        self, a: Sequence[Vector], b: Sequence[Vector], c: Sequence[Vector], dtype: MatmulDtype
    ) -> list[Vector]:
        """Returns c + a @ b on a warp's tensor cores. a is 16 x 8 words and b is 8 words x 8.

        Lane 4 g + q holds, as (row, column): a at (g, q), (g + 8, q), (g, q + 4), (g + 8, q + 4);
        b at (q, g), (q + 4, g); and c at (g, 2 q), (g, 2 q + 1), (g + 8, 2 q), (g + 8, 2 q + 1).
        """

    def sync_warp(self) -> None:
        """Orders the memory accesses of a warp's threads, like `__syncwarp`."""

    def sync_block(self) -> None:
        """Orders the memory accesses of a block's threads, like `__syncthreads`."""


def run_unrolled_loop[T](
    threads: Threads,
    trip_count: int,
    max_unroll: int,
    body: Callable[[AffineIndex, T], T],
    carry: T,
) -> T:
    """Runs `Threads.fori_loop`, unrolled by the largest divisor of `max_unroll` that fits."""
    unroll = math.gcd(trip_count, max_unroll)

    def run_iteration(i: Vector, carry: T) -> T:
        first_index = AffineIndex(i * unroll)
        for k in range(unroll):
            carry = body(first_index + k, carry)
        return carry

    return threads.fori_loop(trip_count // unroll, run_iteration, carry)


def make_output_spec(shape: Sequence[int], dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    """Returns the spec in which a kernel writes a result of `dtype`: bfloat16, or else float32."""
    is_bfloat16 = jnp.dtype(dtype) == jnp.bfloat16
    return jax.ShapeDtypeStruct(tuple(shape), jnp.bfloat16 if is_bfloat16 else jnp.float32)


class Launch(NamedTuple):
    """A thread program with its grid size and buffers."""

    program: Callable[[Threads, Pointers], None]
    """Its `__name__` becomes the kernel's name."""
    block_count: int
    inputs: dict[str, Array]
    """Read-only arrays."""
    outputs: dict[str, jax.ShapeDtypeStruct]
    """Arrays that start uninitialised, and that the program must write completely."""
    smem_sizes: dict[str, int]
    """The element count of each of a block's uninitialised float32 shared memory arrays."""
    aligned: tuple[str, ...] = ()
    """Inputs and outputs that are known to start on a multiple of 256 bytes."""
    overwritten_input: str | None = None
    """The input whose buffer the only output reuses. A thread must have read each element that it
    overwrites, and no other thread may read it."""
