"""The weights of each channel block, as one table that a thread block copies to shared memory.

A row has one value per channel. The rows are A log2(e) for each state, delta_bias and D. A fused
scan then has a row for each feature, with each channel's weight in the projection to that feature.
"""

import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from jaxscan.backends.gpu.activations import LOG2_E
from jaxscan.backends.gpu.threads import THREADS_PER_BLOCK, Index, Pointer, Pointers, Threads
from jaxscan.ops.arguments import round_up
from jaxscan.ops.scan.gpu.tiling import Tiling

type Weights = Float[Array, "g d table_rows"]

_BANK_PADDING = 4  # Makes threads that read different rows use different banks.


def get_row_stride(tiling: Tiling) -> int:
    """Returns the distance between the rows of a table, in elements."""
    return tiling.block_channels + (_BANK_PADDING if tiling.fused else 0)


def get_table_size(tiling: Tiling) -> int:
    """Returns the element count of a table, padded so that all threads copy equal parts."""
    row_count = tiling.channel_weight_count + (tiling.feature_count if tiling.fused else 0)
    return round_up(row_count * get_row_stride(tiling), THREADS_PER_BLOCK)


def pack_tables(tiling: Tiling, weights: Weights) -> Float[Array, "channel_blocks size"]:
    """Returns the table of each channel block of each group."""
    # The hardware's exponential has base 2.
    weights = weights.at[..., : tiling.sizes.d_state].multiply(LOG2_E)
    weights = jnp.pad(weights, ((0, 0), (0, tiling.channel_padding), (0, 0)))
    tables = rearrange(weights, "g (block d) rows -> (g block) rows d", d=tiling.block_channels)
    row_padding = get_row_stride(tiling) - tiling.block_channels
    tables = jnp.pad(tables, ((0, 0), (0, 0), (0, row_padding))).reshape(len(tables), -1)
    return jnp.pad(tables, ((0, 0), (0, get_table_size(tiling) - tables.shape[1])))


class SharedWeightTable:
    """Copies table `table_index` of the input "tables" to shared memory, and locates its rows."""

    def __init__(
        self, tiling: Tiling, threads: Threads, memory: Pointers, table_index: Index
    ) -> None:
        self._start, self._stride = memory["smem_table"], get_row_stride(tiling)
        self._d_state = tiling.sizes.d_state
        size = get_table_size(tiling)
        source = memory["tables"] + (table_index * size + threads.thread_idx)
        loaded = {i: (source + i).load(1) for i in range(0, size, THREADS_PER_BLOCK)}
        target = self._start + threads.thread_idx
        for i, values in loaded.items():
            (target + i).store(values)
        threads.sync_block()

    def get_A_row(self, n: Index) -> Pointer:
        """Returns the row of A log2(e) for state `n`."""
        return self._start + n * self._stride

    @property
    def delta_bias_row(self) -> Pointer:
        return self._start + self._d_state * self._stride

    @property
    def D_row(self) -> Pointer:
        return self.delta_bias_row + self._stride

    def get_projection_row(self, feature: Index) -> Pointer:
        """Returns the row of the weights that project u to `feature`."""
        return self.D_row + self._stride + feature * self._stride
