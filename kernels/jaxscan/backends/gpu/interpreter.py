"""Runs a thread program in NumPy, with all threads in lockstep, and detects invalid accesses.

Pallas's own interpreter models a block as one thread, so it cannot detect races between threads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Int64, Shaped

from jaxscan.backends.gpu.threads import (
    THREADS_PER_BLOCK,
    WARP_SIZE,
    AffineIndex,
    Launch,
    Mask,
    MatmulDtype,
    Pointer,
    Vector,
)

type Indices = Int64[np.ndarray, " accesses"]

_TF32_ULP = 1 << 13  # tf32 drops the low 13 of float32's 23 mantissa bits.
_NO_THREAD = -1


class MemoryAccessError(RuntimeError):
    """A memory access whose result would be undefined on a GPU."""


class InterpretedThreads:
    """Implements `Threads` on NumPy arrays that have one element per thread of the grid."""

    math: Any = np

    def __init__(self, block_count: int) -> None:
        self.global_ids = np.arange(block_count * THREADS_PER_BLOCK)
        self.block_idx, self.thread_idx = np.divmod(self.global_ids, THREADS_PER_BLOCK)
        self.zero = np.zeros(len(self.global_ids), np.float32)
        self.epoch = 0
        """The number of barriers executed so far."""
        self._block_sync_epoch = 0

    def divmod(self, index: Vector, divisor: int) -> tuple[Vector, Vector]:
        return index // divisor, index % divisor

    def fori_loop[T](self, trip_count: int, body: Callable[[Vector, T], T], carry: T) -> T:
        return functools.reduce(lambda carry, i: body(i, carry), range(trip_count), carry)

    def shuffle_xor(self, value: Vector, lane_mask: int) -> Vector:
        return value[self.global_ids ^ (lane_mask % WARP_SIZE)]

    def round(self, values: Sequence[Vector], dtype: MatmulDtype) -> list[Vector]:
        stacked = np.stack(values).astype(np.float32)
        if dtype == "tf32":  # Ties round away from zero.
            bits = (stacked.view(np.int32) + _TF32_ULP // 2) & -_TF32_ULP
            return list(bits.view(np.float32))
        return list(stacked.astype(jnp.bfloat16).astype(np.float32))

    def pack(self, values: Sequence[Vector], dtype: MatmulDtype) -> list[Vector]:
        if dtype == "tf32":
            return self.round(values, dtype)
        return list(np.stack(values, -1).astype(jnp.bfloat16).view(np.int32).T)

    def mma(
        self, a: Sequence[Vector], b: Sequence[Vector], c: Sequence[Vector], dtype: MatmulDtype
    ) -> list[Vector]:
        def unpack_matrix(words: Sequence[Vector], pattern: str) -> np.ndarray:
            bits = np.stack(words).view(np.int32)[..., None]
            if dtype == "tf32":
                values = (bits & -_TF32_ULP).view(np.float32)
            else:
                values = bits.view(jnp.bfloat16).astype(np.float32)
            return rearrange(values, pattern, k=2, g=8, q=4)

        lhs = unpack_matrix(a, "(k i) (warp g q) e -> warp (i g) (k q e)")
        rhs = unpack_matrix(b, "k (warp g q) e -> warp (k q e) g")
        product = rearrange(lhs @ rhs, "warp (i g) (q j) -> (i j) (warp g q)", i=2, j=2)
        return list(np.stack(c) + product)

    def sync_warp(self) -> None:
        self.epoch += 1

    def sync_block(self) -> None:
        self.epoch += 1
        self._block_sync_epoch = self.epoch

    def is_ordered_after(self, ids: Indices, earlier_ids: Indices, earlier_epochs: Indices) -> bool:
        """Returns whether each access by `ids` is ordered after the one by `earlier_ids`."""
        is_same_thread = (earlier_ids == _NO_THREAD) | (ids == earlier_ids)
        if is_same_thread.all():
            return True
        is_same_warp = ids // WARP_SIZE == earlier_ids // WARP_SIZE
        is_same_block = ids // THREADS_PER_BLOCK == earlier_ids // THREADS_PER_BLOCK
        after_warp_sync = is_same_warp & (earlier_epochs < self.epoch)
        after_block_sync = is_same_block & (earlier_epochs < self._block_sync_epoch)
        return bool((is_same_thread | after_warp_sync | after_block_sync).all())


class CheckedMemory:
    """Implements `Memory`, and raises `MemoryAccessError` on an invalid access.

    Args:
        name: The array's name in error messages.
        threads: The threads that access it.
        values: One row for global memory, or one row per block for shared memory.
        is_input: Whether it is initialised and read-only.
    """

    def __init__(
        self,
        name: str,
        threads: InterpretedThreads,
        values: Shaped[np.ndarray, "rows size"],
        is_input: bool,
    ) -> None:
        self.values, self.dtype = values.ravel(), values.dtype
        self._name, self._threads, self._is_input = name, threads, is_input
        self._size = values.shape[1]
        self._row_offsets = threads.block_idx % len(values) * self._size
        history = np.full((5, 0 if is_input else values.size), _NO_THREAD)
        self._writer, self._write_epoch, self._read_epoch = history[:3]
        # The lowest and highest ids represent all threads that read a value since its last write.
        self._min_reader, self._max_reader = history[3:]

    def _check(self, condition: object, message: str) -> None:
        if not condition:
            raise MemoryAccessError(f"{self._name}: {message}")

    def _resolve_access(
        self, offset: AffineIndex, count: int, mask: Mask
    ) -> tuple[Indices, Indices]:
        """Returns the thread id and the flat address of each accessed element."""
        ids, row_offsets = self._threads.global_ids, self._row_offsets
        first = np.broadcast_to(offset.variable + offset.constant, ids.shape)
        if mask is not None:
            ids = ids[np.broadcast_to(mask, ids.shape)]
            first, row_offsets = first[ids], row_offsets[ids]
        self._check(((first >= 0) & (first + count <= self._size)).all(), "out-of-bounds access")
        self._check(not (first % count).any(), "misaligned access")
        addresses = (row_offsets + first)[:, None] + np.arange(count)
        return ids.repeat(count), addresses.ravel()

    def load(self, offset: AffineIndex, count: int, mask: Mask) -> list[Vector]:
        ids, addresses = self._resolve_access(offset, count, mask)
        threads = self._threads
        if not self._is_input:
            writers = self._writer[addresses]
            self._check((writers != _NO_THREAD).all(), "read of uninitialised memory")
            is_ordered = threads.is_ordered_after(ids, writers, self._write_epoch[addresses])
            self._check(is_ordered, "read-after-write race")
            min_readers = self._min_reader[addresses]
            self._min_reader[addresses] = np.where(min_readers == _NO_THREAD, ids, min_readers)
            np.minimum.at(self._min_reader, addresses, ids)
            np.maximum.at(self._max_reader, addresses, ids)
            self._read_epoch[addresses] = threads.epoch
        result_dtype = np.int32 if self.dtype == np.int32 else np.float32
        result = np.zeros((count, len(threads.global_ids)), result_dtype)
        active = slice(None) if mask is None else ids[::count]
        result[:, active] = self.values[addresses].reshape(-1, count).T
        return list(result)

    def store(self, offset: AffineIndex, values: Sequence[Vector], mask: Mask) -> None:
        self._check(not self._is_input, "write to a read-only input")
        ids, addresses = self._resolve_access(offset, len(values), mask)
        threads = self._threads
        read_epochs = self._read_epoch[addresses]
        for readers in self._min_reader, self._max_reader:
            is_ordered = threads.is_ordered_after(ids, readers[addresses], read_epochs)
            self._check(is_ordered, "write-after-read race")
            readers[addresses] = _NO_THREAD
        is_ordered = threads.is_ordered_after(
            ids, self._writer[addresses], self._write_epoch[addresses]
        )
        self._writer[addresses], self._write_epoch[addresses] = ids, threads.epoch
        has_unique_writers = (self._writer[addresses] == ids).all()
        self._check(is_ordered and has_unique_writers, "write-after-write race")
        self.values[addresses] = np.stack(values, 1)[ids[:: len(values)]].ravel()

    def prefetch(self, offset: AffineIndex) -> None:
        self._resolve_access(offset, 1, None)

    def check_fully_written(self) -> None:
        """Raises `MemoryAccessError` if any element has not been written."""
        self._check((self._writer != _NO_THREAD).all(), "some elements are never written")


def run_launch(launch: Launch) -> dict[str, Array]:
    """Runs `launch` in a host callback, and returns its outputs by name."""
    # The callback must not capture `launch.inputs`, which are tracers.
    program, block_count, inputs, outputs, smem_sizes, *_ = launch

    def execute_program(arrays: dict[str, Array]) -> dict[str, np.ndarray]:
        threads = InterpretedThreads(block_count)
        buffers = {name: np.asarray(x).reshape(1, -1) for name, x in arrays.items()}
        for name, spec in outputs.items():
            buffers[name] = np.empty((1, spec.size), spec.dtype)
        for name, size in smem_sizes.items():
            buffers[name] = np.empty((block_count, size), np.float32)
        memory = {
            name: CheckedMemory(name, threads, buffer, is_input=name in arrays)
            for name, buffer in buffers.items()
        }
        with np.errstate(all="ignore"):
            program(threads, {name: Pointer(x) for name, x in memory.items()})
        for name in outputs:
            memory[name].check_fully_written()
        return {name: memory[name].values.reshape(spec.shape) for name, spec in outputs.items()}

    results: dict[str, Array] = jax.pure_callback(execute_program, outputs, inputs)
    return results
