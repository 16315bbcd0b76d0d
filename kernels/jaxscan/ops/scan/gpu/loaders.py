"""The loaders that supply a window's u, delta, B and C, and store their gradients."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Protocol

from jaxscan.backends.gpu.threads import (
    AffineIndex,
    Index,
    Mask,
    Pointer,
    Vector,
    and_masks,
    run_unrolled_loop,
)
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.scan.gpu.thread import Rows, ScanThread, Tile, TokenWindow, transpose_lists
from jaxscan.ops.scan.gpu.tile_buffer import SharedTileBuffer
from jaxscan.ops.scan.gpu.tiling import WINDOW_LENGTH

_ACCESS_WIDTH = 4  # The number of float32 values in the widest access.
_FEATURE_UNROLL = 8


class OperandLoader(Protocol):
    """The source of a scan's sequence operands."""

    buffer: SharedTileBuffer

    def load_window(
        self, tokens: TokenWindow, matrices: tuple[str, ...], will_reload: bool = False
    ) -> tuple[Tile, Tile]:
        """Returns u and delta, and stores `matrices` ("B", "C" or both) in `buffer`.

        `will_reload` must be true if `reload_window` is going to be called.
        """

    def reload_window(self, tokens: TokenWindow) -> tuple[Tile, Tile]:
        """Returns u and delta again, which is cheaper than keeping them in registers."""

    def store_gradients(self, tokens: TokenWindow, du: Tile, ddelta: Tile, dweights: Rows) -> Rows:
        """Stores the inputs' gradients, given `du`, `ddelta`, and dB and dC in `buffer`.

        Returns `dweights`, the thread's partial sums of the projections' gradient, updated.
        """


def _get_assigned_states(thread: ScanThread) -> list[tuple[Index, Mask]]:
    """Returns the index and mask of each state whose B and C this thread puts in the buffer."""
    d_state, group_size = thread.tiling.sizes.d_state, thread.tiling.thread_group_size
    count = ceil_div(d_state, group_size)
    first_state = thread.lane_in_group * count
    states: list[tuple[Index, Mask]] = []
    for i in range(count):
        needs_mask = (group_size - 1) * count + i >= d_state
        states.append(
            (AffineIndex(first_state, i), first_state < d_state - i if needs_mask else None)
        )
    return states


@dataclasses.dataclass
class GlobalOperandLoader:
    """An `OperandLoader` that reads all four operands from global memory."""

    thread: ScanThread
    buffer: SharedTileBuffer
    is_input_shared: bool
    """Whether u has one group, which all groups read."""

    def _iterate_accesses(
        self, tokens: TokenWindow, start: Pointer
    ) -> Iterator[tuple[list[Index], list[tuple[Pointer, Mask]]]]:
        """Yields the states of each vector access to a (b, l, g, n) array at `start`.

        With them comes the pointer and the mask of that access for each token.
        """
        sizes = self.thread.tiling.sizes
        assigned = _get_assigned_states(self.thread)
        states, state_masks = transpose_lists(assigned)
        width = math.gcd(len(states), sizes.d_state, _ACCESS_WIDTH)
        start = start + self.thread.group * sizes.d_state + states[0]
        pointers = tokens.get_token_pointers(start, sizes.groups * sizes.d_state)
        for i in range(0, len(states), width):
            masks = [and_masks(mask, state_masks[i]) for mask in tokens.in_bounds]
            accesses = zip([pointer + i for pointer in pointers], masks, strict=True)
            yield states[i : i + width], list(accesses)

    def load_window(
        self, tokens: TokenWindow, matrices: tuple[str, ...], will_reload: bool = False
    ) -> tuple[Tile, Tile]:
        loaded = []
        for name in matrices:
            for states, accesses in self._iterate_accesses(tokens, self.thread.memory[name]):
                values = [pointer.load(len(states), mask) for pointer, mask in accesses]
                loaded.append((name, states, transpose_lists(values)))
        u, delta = self.reload_window(tokens)
        self.thread.threads.sync_warp()
        for name, states, windows in loaded:
            for n, window in zip(states, windows, strict=True):
                self.buffer.store(name, n, window)
        self.thread.threads.sync_warp()
        return u, delta

    def reload_window(self, tokens: TokenWindow) -> tuple[Tile, Tile]:
        return tokens.load("u", self.is_input_shared), tokens.load("delta")

    def store_gradients(self, tokens: TokenWindow, du: Tile, ddelta: Tile, dweights: Rows) -> Rows:
        tokens.store("du", du)
        tokens.store("ddelta", ddelta)
        batch, length, groups, _, d_state = self.thread.tiling.sizes
        # Each channel block writes its own partial sums of dB and dC, which XLA adds up.
        block_offset = self.thread.channel_block * (batch * length * groups * d_state)
        for name in ("B", "C"):
            start = self.thread.memory[f"d{name}"] + block_offset
            for states, accesses in self._iterate_accesses(tokens, start):
                windows = [self.buffer.load(name, n) for n in states]
                for (pointer, mask), token in zip(accesses, transpose_lists(windows), strict=True):
                    pointer.store(token, mask)
        return dweights


@dataclasses.dataclass
class FusedProjectionLoader:
    """An `OperandLoader` that projects u to delta, B and C, which never reach global memory.

    The buffer's slots for B, C and delta are consecutive, so slot i of "B" is feature i.
    """

    thread: ScanThread
    buffer: SharedTileBuffer
    is_input_shared: bool
    """Whether u has one group, which all groups read."""

    def _get_channels(self) -> list[Index]:
        count = self.thread.tiling.thread_channels
        return [AffineIndex(self.thread.channel_in_block, d) for d in range(count)]

    def _store_tile(self, name: str, tile: Tile) -> None:
        for channel, window in zip(self._get_channels(), tile, strict=True):
            self.buffer.store(name, channel, window)

    def _load_tile(self, name: str, chunk: Index | None = None) -> Tile:
        return [self.buffer.load(name, channel, chunk=chunk) for channel in self._get_channels()]

    def load_window(
        self, tokens: TokenWindow, matrices: tuple[str, ...], will_reload: bool = False
    ) -> tuple[Tile, Tile]:
        thread, buffer, threads = self.thread, self.buffer, self.thread.threads
        u = tokens.load("u", self.is_input_shared)
        threads.sync_warp()
        self._store_tile("u", u)
        threads.sync_warp()
        # The name, slot index and mask of each feature that this thread computes.
        assigned: list[tuple[str, Index, Mask]] = [("delta", d, None) for d in self._get_channels()]
        assigned += [
            (name, n, mask) for name in matrices for n, mask in _get_assigned_states(thread)
        ]
        weight_rows = [
            thread.table.get_projection_row(index + buffer.first_slot[name])
            for name, index, _ in assigned
        ]

        def accumulate_channels(i: Vector, features: Tile) -> Tile:
            first_channel = _ACCESS_WIDTH * i
            inputs = [buffer.load("u", AffineIndex(first_channel, d)) for d in range(_ACCESS_WIDTH)]
            for feature, row, (*_, mask) in zip(features, weight_rows, assigned, strict=True):
                weights = (row + first_channel).load(_ACCESS_WIDTH, mask)
                for weight, window in zip(weights, inputs, strict=True):
                    for t in range(WINDOW_LENGTH):
                        feature[t] = feature[t] + weight * window[t]
            return features

        zeros = [[threads.zero] * WINDOW_LENGTH for _ in assigned]
        trip_count = thread.tiling.block_channels // _ACCESS_WIDTH
        features = threads.fori_loop(trip_count, accumulate_channels, zeros)
        for (name, index, mask), feature in zip(assigned, features, strict=True):
            if will_reload or name != "delta":
                buffer.store(name, index, feature, mask)
        threads.sync_warp()
        return u, features[: thread.tiling.thread_channels]

    def reload_window(self, tokens: TokenWindow) -> tuple[Tile, Tile]:
        return self._load_tile("u"), self._load_tile("delta")

    def store_gradients(self, tokens: TokenWindow, du: Tile, ddelta: Tile, dweights: Rows) -> Rows:
        thread, buffer = self.thread, self.buffer
        tiling, threads = thread.tiling, thread.threads
        self._store_tile("delta", ddelta)
        threads.sync_warp()

        def accumulate_du(feature: Index, du: Tile) -> Tile:
            dfeature = buffer.load("B", feature)
            weights = thread.load_channels(thread.table.get_projection_row(feature))
            for window, weight in zip(du, weights, strict=True):
                for t in range(WINDOW_LENGTH):
                    window[t] = window[t] + weight * dfeature[t]
            return du

        du = run_unrolled_loop(threads, tiling.feature_count, _FEATURE_UNROLL, accumulate_du, du)
        tokens.store("du", du)
        _, chunk_in_warp = threads.divmod(thread.chunk_in_block, tiling.chunks_per_warp)

        def accumulate_dweights(i: Vector, dweights: Rows) -> Rows:
            """Adds the warp's chunk i to the gradients of this thread group's features."""
            chunk = thread.chunk_in_block - chunk_in_warp + i
            u = self._load_tile("u", chunk)
            for row, dweight in enumerate(dweights):
                first_feature = row * tiling.chunks_per_warp
                remaining = tiling.feature_count - first_feature
                mask = chunk_in_warp < remaining if remaining < tiling.chunks_per_warp else None
                dfeature = buffer.load("B", AffineIndex(chunk_in_warp, first_feature), mask, chunk)
                for d, window in enumerate(u):
                    for t in range(WINDOW_LENGTH):
                        dweight[d] = dweight[d] + window[t] * dfeature[t]
            return dweights

        return threads.fori_loop(tiling.chunks_per_warp, accumulate_dweights, dweights)
