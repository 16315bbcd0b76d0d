"""The assignment of a scan to GPU threads, and the array shapes that follow from it.

A thread scans `thread_channels` channels of one chunk of tokens, one window at a time. A thread
group is a set of consecutive lanes that have the same chunk, and so the same B and C; their
channels form a channel block. A thread block has several chunks of one channel block. Chunks are
numbered through the whole batch.
"""

import dataclasses
import math

from jaxscan.backends.gpu.threads import THREADS_PER_BLOCK, WARP_SIZE
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.scan.operands import Sizes

WINDOW_LENGTH = 8
"""The number of tokens in registers at once. The state is saved at the start of each window."""

MAX_THREAD_CHANNELS = 4

_THREAD_GROUP_SIZES = (4, 8, 16)
_BLOCKS_PER_WAVE = 2 * 132  # Each multiprocessor of an H100 runs two blocks of the backward pass.
_MIN_TWO_WAVE_CHUNK_LENGTH = 128


def _select_thread_channels(channels: int, fused: bool) -> int:
    """More channels share more of the work on B and C, but need more registers and smem."""
    if channels >= 32 and not fused:
        limit = MAX_THREAD_CHANNELS
    else:
        limit = 2 if channels > _THREAD_GROUP_SIZES[0] else 1
    return math.gcd(channels, limit)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The parameters that determine the thread layout of a scan."""

    sizes: Sizes
    chunk_length: int
    """A multiple of WINDOW_LENGTH."""
    thread_channels: int
    """1, 2 or 4."""
    fused: bool = False
    """Whether the kernels project u to delta, B and C. A group must then be one channel block."""

    @classmethod
    def from_sizes(cls, sizes: Sizes, fused: bool = False) -> "Tiling":
        """Returns the tiling of `sizes` whose blocks fill an H100 once or twice."""
        min_chunk_length = 2 * WINDOW_LENGTH if sizes.length > WINDOW_LENGTH else WINDOW_LENGTH
        finest = cls(sizes, min_chunk_length, _select_thread_channels(sizes.channels, fused), fused)
        # Two waves of blocks hide more latency than one, unless combining short chunks costs more.
        two_waves = finest._coarsen_chunks(2 * _BLOCKS_PER_WAVE)
        if two_waves.chunk_length >= _MIN_TWO_WAVE_CHUNK_LENGTH:
            return two_waves
        return finest._coarsen_chunks(_BLOCKS_PER_WAVE)

    def _coarsen_chunks(self, target_block_count: int) -> "Tiling":
        batch, length, groups, _, _ = self.sizes
        block_rows = max(1, target_block_count // (groups * self.channel_block_count))
        chunks_per_sample = max(1, block_rows * self.chunks_per_block // batch)
        window_count = ceil_div(length, chunks_per_sample * WINDOW_LENGTH)
        shortest = max(window_count * WINDOW_LENGTH, self.chunk_length)
        # A divisor of the length needs no masks, which is worth chunks up to an eighth longer.
        candidates = range(shortest, shortest + shortest // 8 + 1, WINDOW_LENGTH)
        chunk_length = next((n for n in candidates if length % n == 0), shortest)
        return dataclasses.replace(self, chunk_length=chunk_length)

    def make_test_tiling(self) -> "Tiling":
        """Returns a small tiling with the same thread layout and masks, whose loops all repeat."""
        _, length, groups, channels, d_state = self.sizes
        if self.channel_block_count > 2:
            channels -= (self.channel_block_count - 2) * self.block_channels
        # Both choices give the carry four segments of two iterations. 96 chunks divide into whole
        # blocks for every thread group size, and 135 chunks for none.
        has_partial_block = self.chunk_count % self.chunks_per_block
        batch, chunks_per_sample = (3, 45) if has_partial_block else (2, 48)
        chunk_length = min(self.chunk_length, 2 * WINDOW_LENGTH)
        test_length = chunks_per_sample * chunk_length
        if length % self.chunk_length:  # Keep the masks of a partial last chunk.
            test_length -= 5
        sizes = Sizes(batch, test_length, min(groups, 2), channels, d_state)
        return Tiling(sizes, chunk_length, self.thread_channels, self.fused)

    @property
    def thread_group_size(self) -> int:
        for size in _THREAD_GROUP_SIZES:
            if size * self.thread_channels >= self.sizes.channels:
                return size
        return _THREAD_GROUP_SIZES[-1]

    @property
    def block_channels(self) -> int:
        """The width of a channel block."""
        return self.thread_group_size * self.thread_channels

    @property
    def channel_block_count(self) -> int:
        """The number of channel blocks in each of the scan's groups."""
        return ceil_div(self.sizes.channels, self.block_channels)

    @property
    def channel_padding(self) -> int:
        """The number of channels that each group lacks to fill its last channel block."""
        return self.channel_block_count * self.block_channels - self.sizes.channels

    @property
    def windows_per_chunk(self) -> int:
        return self.chunk_length // WINDOW_LENGTH

    @property
    def chunks_per_sample(self) -> int:
        return ceil_div(self.sizes.length, self.chunk_length)

    @property
    def chunk_count(self) -> int:
        return self.sizes.batch * self.chunks_per_sample

    @property
    def chunks_per_block(self) -> int:
        return THREADS_PER_BLOCK // self.thread_group_size

    @property
    def chunks_per_warp(self) -> int:
        return WARP_SIZE // self.thread_group_size

    @property
    def block_count(self) -> int:
        block_rows = ceil_div(self.chunk_count, self.chunks_per_block)
        return block_rows * self.sizes.groups * self.channel_block_count

    @property
    def total_channels(self) -> int:
        """The number of channels in all groups, including their padding."""
        return self.sizes.groups * self.channel_block_count * self.block_channels

    @property
    def feature_count(self) -> int:
        """The number of values that a fused kernel projects each token to: B, C and delta."""
        return 2 * self.sizes.d_state + self.block_channels

    @property
    def features_per_thread(self) -> int:
        """The number of features whose weight gradient a thread accumulates.

        The features are distributed round-robin over the thread groups of a warp.
        """
        return ceil_div(self.feature_count, self.chunks_per_warp) if self.fused else 0

    @property
    def channel_weight_count(self) -> int:
        """The number of weights per channel, apart from projections: A, delta_bias and D."""
        return self.sizes.d_state + 2

    def get_chunk_state_shape(self, extra_rows: int = 0) -> tuple[int, ...]:
        """Returns the shape of an array with each chunk's state, followed by `extra_rows` rows."""
        return (self.chunk_count, self.sizes.d_state + extra_rows, self.total_channels)

    def get_per_thread_shape(self, row_count: int) -> tuple[int, ...]:
        """Returns the shape of an array that has `row_count` rows of each thread's channels."""
        return (self.block_count, row_count, THREADS_PER_BLOCK, self.thread_channels)

    @property
    def residual_shape(self) -> tuple[int, ...]:
        """The shape of the states at the start of each window."""
        return self.get_per_thread_shape(self.windows_per_chunk * self.sizes.d_state)

    @property
    def partial_sums_shape(self) -> tuple[int, ...]:
        """The shape of the per-thread partial sums of the weight gradients."""
        return self.get_per_thread_shape(self.channel_weight_count + self.features_per_thread)

    @property
    def max_array_size(self) -> int:
        """The element count of the largest array that the launches access."""
        padded_tokens = self.chunk_count * self.chunk_length
        token_blocks = padded_tokens * self.sizes.groups * self.channel_block_count
        sequence_size = token_blocks * max(self.block_channels, self.sizes.d_state)
        return max(
            math.prod(self.residual_shape), math.prod(self.partial_sums_shape), sequence_size
        )
