"""One thread's position in a `Tiling`, and the addresses of its values in global memory."""

from collections.abc import Callable, Sequence

from jaxscan.backends.gpu.rows import multiply_values
from jaxscan.backends.gpu.threads import (
    THREADS_PER_BLOCK,
    AffineIndex,
    Index,
    Mask,
    Pointer,
    Pointers,
    Threads,
    Vector,
    and_masks,
)
from jaxscan.ops.scan.gpu.tiling import MAX_THREAD_CHANNELS, WINDOW_LENGTH, Tiling
from jaxscan.ops.scan.gpu.weight_table import SharedWeightTable

type Window = list[Vector]
"""One value for each token of a window."""
type Tile = list[Window]
"""A window for each of a thread's channels, indexed as [d][t]."""
type Rows = list[list[Vector]]
"""Rows that have a value for each of a thread's channels, such as a state, indexed as [n][d]."""


def transpose_lists(values: Sequence[Sequence[Vector]]) -> list[list[Vector]]:
    """Swaps the two axes of a nested list of registers."""
    return [list(column) for column in zip(*values, strict=True)]


def multiply_tiles(a: Tile, b: Tile) -> Tile:
    """Returns the elementwise product of `a` and `b`."""
    return [multiply_values(x, y) for x, y in zip(a, b, strict=True)]


class ScanThread:
    """A thread's chunk and channels. Constructing it loads the block's weight table."""

    def __init__(self, tiling: Tiling, threads: Threads, memory: Pointers) -> None:
        self.tiling, self.threads, self.memory = tiling, threads, memory
        table_count = tiling.sizes.groups * tiling.channel_block_count
        block_row, self._table_index = threads.divmod(threads.block_idx, table_count)
        self.group, self.channel_block = threads.divmod(
            self._table_index, tiling.channel_block_count
        )
        self.chunk_in_block, self.lane_in_group = threads.divmod(
            threads.thread_idx, tiling.thread_group_size
        )
        self._chunk = block_row * tiling.chunks_per_block + self.chunk_in_block
        self.sample, chunk_in_sample = threads.divmod(self._chunk, tiling.chunks_per_sample)
        self.first_token = chunk_in_sample * tiling.chunk_length
        self.channel_in_block = self.lane_in_group * tiling.thread_channels
        self.channel = self.channel_block * tiling.block_channels + self.channel_in_block
        has_partial_block = tiling.chunk_count % tiling.chunks_per_block
        self.chunk_mask = self._chunk < tiling.chunk_count if has_partial_block else None
        self.channel_mask = self.channel < tiling.sizes.channels if tiling.channel_padding else None
        self.table = SharedWeightTable(tiling, threads, memory, self._table_index)

    def load_channels(self, table_row: Pointer) -> list[Vector]:
        """Loads this thread's channels from a row of the weight table."""
        return (table_row + self.channel_in_block).load(self.tiling.thread_channels)

    def make_A_loader(self) -> Callable[[int], list[Vector]]:
        """Returns a function from a state index to A log2(e), preloaded if there are registers."""

        def load_A(n: int) -> list[Vector]:
            return self.load_channels(self.table.get_A_row(n))

        if self.tiling.thread_channels == MAX_THREAD_CHANNELS:
            return load_A
        preloaded = [load_A(n) for n in range(self.tiling.sizes.d_state)]
        return lambda n: preloaded[n]

    def make_zero_rows(self, count: int) -> Rows:
        """Returns `count` rows of zeros."""
        return [[self.threads.zero] * self.tiling.thread_channels for _ in range(count)]

    def get_per_thread_pointer(self, name: str, row: Index, row_count: int) -> Pointer:
        """Locates this thread's `row` in an array of `Tiling.get_per_thread_shape(row_count)`."""
        width, threads = self.tiling.thread_channels, self.threads
        first_row = threads.block_idx * (row_count * THREADS_PER_BLOCK) + threads.thread_idx
        return self.memory[name] + first_row * width + row * (THREADS_PER_BLOCK * width)

    def get_residual_pointer(self, window: Index, n: Index) -> Pointer:
        """Locates this thread's state `n` at the start of `window`."""
        row = AffineIndex() + n + window * self.tiling.sizes.d_state
        return self.get_per_thread_pointer("residuals", row, self.tiling.residual_shape[1])

    def get_chunk_state_pointers(self, name: str, extra_rows: int = 0) -> list[Pointer]:
        """Locates this thread's channels in each row of `Tiling.get_chunk_state_shape`."""
        _, row_count, stride = self.tiling.get_chunk_state_shape(extra_rows)
        column = self._table_index * self.tiling.block_channels + self.channel_in_block
        start = self.memory[name] + (self._chunk * (row_count * stride) + column)
        return [start + row * stride for row in range(row_count)]

    def load_start_state(self) -> Rows:
        """Loads the state that the carry launch computed for this thread's chunk."""
        pointers = self.get_chunk_state_pointers("start_states")
        return [pointer.load(self.tiling.thread_channels, self.chunk_mask) for pointer in pointers]


class TokenWindow:
    """The tokens of one window of a thread's chunk. Those past the end of a sample load as zeros.

    If the launch has the input "order", accesses gather and scatter through it.
    """

    def __init__(self, thread: ScanThread, window: Index) -> None:
        self.thread = thread
        length = thread.tiling.sizes.length
        position = thread.first_token + window * WINDOW_LENGTH
        has_partial_chunk = length % thread.tiling.chunk_length
        self.in_bounds: list[Mask] = [
            and_masks(thread.chunk_mask, position < length - t if has_partial_chunk else None)
            for t in range(WINDOW_LENGTH)
        ]
        self._first_row = thread.sample * length + position
        self._gathered_rows = None
        if "order" in thread.memory:
            order = thread.memory["order"] + (thread.group * length + position)
            indices = [(order + t).load(1, mask)[0] for t, mask in enumerate(self.in_bounds)]
            xp = thread.threads.math
            # An invalid order must not cause an out-of-bounds access.
            clamped = (xp.minimum(xp.maximum(index, 0), length - 1) for index in indices)
            self._gathered_rows = [thread.sample * length + index for index in clamped]

    def get_token_pointers(self, start: Pointer, stride: int) -> list[Pointer]:
        """Locates each token in an array at `start` that has `stride` elements per token."""
        if self._gathered_rows is not None:
            return [start + row * stride for row in self._gathered_rows]
        start += self._first_row * stride
        return [start + t * stride for t in range(WINDOW_LENGTH)]

    def _get_accesses(self, name: str, has_one_group: bool = False) -> list[tuple[Pointer, Mask]]:
        thread, sizes = self.thread, self.thread.tiling.sizes
        group_offset = 0 if has_one_group else thread.group * sizes.channels
        stride = sizes.channels if has_one_group else sizes.groups * sizes.channels
        start = thread.memory[name] + (thread.channel + group_offset)
        pointers = self.get_token_pointers(start, stride)
        masks = [and_masks(mask, thread.channel_mask) for mask in self.in_bounds]
        return list(zip(pointers, masks, strict=True))

    def load(self, name: str, has_one_group: bool = False) -> Tile:
        """Loads this thread's tile of the (b, l, g, d) array `name`, or of a (b, l, 1, d) one."""
        width = self.thread.tiling.thread_channels
        accesses = self._get_accesses(name, has_one_group)
        return transpose_lists([pointer.load(width, mask) for pointer, mask in accesses])

    def store(self, name: str, tile: Tile) -> None:
        """Stores `tile` as this thread's part of the (b, l, g, d) array `name`."""
        accesses = self._get_accesses(name)
        for (pointer, mask), token in zip(accesses, transpose_lists(tile), strict=True):
            pointer.store(token, mask)
