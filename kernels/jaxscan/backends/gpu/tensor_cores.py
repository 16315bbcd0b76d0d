"""Multiplication of a warp's tile of 16 rows by a weight matrix, on tensor cores.

Thread layout: lane 4 g + q holds rows g and g + 8, and columns 4 q to 4 q + 3 of each block of 16
(`rows.LaneGroup` of size 4). `mma` expects other columns, but a product does not change when its
contracted axis is permuted, so `pack_weight` permutes the weights instead. A product's result
then has the layout of its operand, and a chain of products stays in registers.

Memory layout: weights are stored in the order in which lanes read them, 512 contiguous bytes for
each warp's load. They are read through the L1 cache, so no shared memory or barrier is needed.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from jaxscan.backends.gpu.rows import LANE_COLUMNS, LaneGroup, Values
from jaxscan.backends.gpu.threads import (
    THREADS_PER_BLOCK,
    WARP_SIZE,
    AffineIndex,
    Index,
    MatmulDtype,
    Pointer,
    Pointers,
    Threads,
    Vector,
)

type Precision = MatmulDtype | Literal["float32"]
"""The precision of a matmul's operands. float32 is emulated with three tf32 matmuls."""
type Fragment = list[Values]
"""A lane's values in each of its two rows."""

BLOCK_COLUMNS = 16
WARP_ROWS = 16
BLOCK_ROWS = WARP_ROWS * THREADS_PER_BLOCK // WARP_SIZE
_GROUP_SIZE = BLOCK_COLUMNS // LANE_COLUMNS
_GROUP_COUNT = WARP_SIZE // _GROUP_SIZE
_WORDS_PER_LOAD = 4


def _get_values_per_word(precision: Precision) -> int:
    return 2 if precision == "bfloat16" else 1


def pack_weight(
    weight: Float[Array, "outputs inputs"], precision: Precision
) -> Float[Array, " words"]:
    """Rounds `weight` and orders it for `WarpTile.matmul`. A word may hold two bfloat16 values."""
    if precision == "bfloat16":
        pairs = weight.astype(jnp.bfloat16).reshape(len(weight), -1, 2)
        weight = jax.lax.bitcast_convert_type(pairs, jnp.float32)
    elif precision == "tf32":
        weight = jax.lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=10)
    return rearrange(
        weight,
        "(n_block n_q n_tile n_e) (k_block q step word)"
        " -> (n_block k_block step n_q n_e q n_tile word)",
        n_q=4,
        n_tile=2,
        n_e=2,
        q=4,
        step=2 // _get_values_per_word(precision),
        word=2,
    )


@dataclasses.dataclass(frozen=True)
class WeightTable:
    """A kernel's vectors and matrices as one array, which XLA builds in one fusion."""

    weights: Mapping[str, Array]
    precision: Precision

    def pack(self) -> Float[Array, " words"]:
        """Returns the concatenation of the weights, with each matrix in `pack_weight`'s order."""
        return jnp.concatenate(
            [pack_weight(x, self.precision) if x.ndim == 2 else x for x in self.weights.values()]
        )

    def get_offsets(self) -> dict[str, int]:
        """Returns the offset of each weight in the result of `pack`."""
        per_word = _get_values_per_word(self.precision)
        sizes = (x.size // per_word if x.ndim == 2 else x.size for x in self.weights.values())
        return dict(zip(self.weights, itertools.accumulate(sizes, initial=0), strict=False))


def map_rows(function: Callable[..., Values], *fragments: Fragment) -> Fragment:
    """Applies `function` to the corresponding rows of `fragments`."""
    return [function(*rows) for rows in zip(*fragments, strict=True)]


class WarpTile:
    """A warp's 16 rows of the matrices in `memory`, whose "weights" is `table.pack()`."""

    def __init__(
        self, threads: Threads, memory: Pointers, table: WeightTable, row_count: int
    ) -> None:
        self.threads, self.group = threads, LaneGroup(threads, _GROUP_SIZE)
        self._memory, self._table, self._offsets = memory, table, table.get_offsets()
        warp, self._lane = threads.divmod(threads.thread_idx, WARP_SIZE)
        self._warp = threads.block_idx * (THREADS_PER_BLOCK // WARP_SIZE) + warp
        self._first_row = self._warp * WARP_ROWS + threads.divmod(self._lane, _GROUP_SIZE)[0]
        self._masks = [
            self._first_row < row_count - offset if row_count % BLOCK_ROWS else None
            for offset in (0, _GROUP_COUNT)
        ]

    def _get_rows(self, name: str, stride: int, first_column: Index) -> list[Pointer]:
        start = self._memory[name] + self._first_row * stride + first_column
        return [start, start + _GROUP_COUNT * stride]

    def load(self, name: str, column_count: int) -> Fragment:
        """Loads whole rows. Those past the end of the matrix are zeros."""
        rows = zip(self._get_rows(name, column_count, 0), self._masks, strict=True)
        return [self.group.load(row, column_count, mask) for row, mask in rows]

    def load_block(self, name: str, stride: int, block: Index) -> Fragment:
        """Loads one `block` of 16 columns of the matrix `name`, whose row length is `stride`."""
        rows = zip(self._get_rows(name, stride, block * BLOCK_COLUMNS), self._masks, strict=True)
        return [self.group.load(row, BLOCK_COLUMNS, mask) for row, mask in rows]

    def store(self, name: str, fragment: Fragment) -> None:
        """Stores `fragment` as whole rows of the matrix `name`."""
        self.store_block(name, len(fragment[0]) * _GROUP_SIZE, 0, fragment)

    def store_operand(self, name: str, fragment: Fragment) -> None:
        """Stores a product's operand, rounded, if the launch has an output of that name."""
        if name in self._memory:
            self.store(name, self.round(fragment))

    def store_block(self, name: str, stride: int, block: Index, fragment: Fragment) -> None:
        """Stores `fragment` from column 16 * `block` of a matrix whose row length is `stride`."""
        rows = self._get_rows(name, stride, block * BLOCK_COLUMNS)
        for row, values, mask in zip(rows, fragment, self._masks, strict=True):
            self.group.store(row, values, mask)

    def load_vector(self, name: str) -> Values:
        """Loads this lane's columns of the table's vector `name`."""
        start = self._memory["weights"] + self._offsets[name]
        return self.group.load(start, self._table.weights[name].size)

    def make_zeros(self, column_count: int) -> Fragment:
        """Returns a fragment of zeros with `column_count` columns."""
        return [[self.threads.zero] * (column_count // _GROUP_SIZE) for _ in range(2)]

    def round(self, fragment: Fragment) -> Fragment:
        """Rounds as `matmul` does, for an operand that is also stored."""
        precision = self._table.precision
        if precision == "float32":
            return fragment
        return [self.threads.round(row, precision) for row in fragment]

    def matmul(
        self,
        x: Fragment,
        name: str,
        accumulator: Fragment | None = None,
        input_block: Index = 0,
        output_block: Index | None = None,
    ) -> Fragment:
        """Returns `accumulator` + x @ weight.T for the table's matrix `name`.

        x holds the input columns from `input_block` on. If `output_block` is given, only that
        block of the output columns is computed.
        """
        precision = self._table.precision
        output_count, input_count = self._table.weights[name].shape
        output_block_count = output_count // BLOCK_COLUMNS if output_block is None else 1
        accumulator = accumulator or self.make_zeros(output_block_count * BLOCK_COLUMNS)
        result = [list(row) for row in accumulator]
        block_words = BLOCK_COLUMNS // _get_values_per_word(precision) * BLOCK_COLUMNS
        output_stride = input_count // BLOCK_COLUMNS * block_words
        start = self._memory["weights"] + self._offsets[name] + self._lane * _WORDS_PER_LOAD
        start += (AffineIndex() + input_block) * block_words
        start += (AffineIndex() + (0 if output_block is None else output_block)) * output_stride
        upper, lower = x if precision == "float32" else (self.threads.pack(r, precision) for r in x)
        for step in range(len(upper) // 2):
            a = [row[2 * step + i] for i in range(2) for row in (upper, lower)]
            for block in range(output_block_count):
                b = (start + (block * output_stride + step * WARP_SIZE * _WORDS_PER_LOAD)).load(
                    _WORDS_PER_LOAD
                )
                for tile in range(2):
                    columns = slice(4 * block + 2 * tile, 4 * block + 2 * tile + 2)
                    c = result[0][columns] + result[1][columns]
                    c = self._multiply_add(a, b[2 * tile : 2 * tile + 2], c)
                    result[0][columns], result[1][columns] = c[:2], c[2:]
        return result

    def _multiply_add(self, a: Values, b: Values, c: Values) -> Values:
        threads, precision = self.threads, self._table.precision
        if precision != "float32":
            return threads.mma(a, b, c, precision)

        def split_tf32(values: Values) -> tuple[Values, Values]:
            high = threads.round(values, "tf32")
            return high, threads.round([x - y for x, y in zip(values, high, strict=True)], "tf32")

        (a_high, a_low), (b_high, b_low) = split_tf32(a), split_tf32(b)
        product = [threads.zero] * len(c)
        for factors in (a_low, b_high), (a_high, b_low), (a_high, b_high):
            product = threads.mma(*factors, product, "tf32")
        # Tensor cores truncate their sums, which would bias a long accumulation.
        return [x + y for x, y in zip(c, product, strict=True)]

    def store_column_sums(self, name: str, first: Fragment, second: Fragment) -> None:
        """Sums two fragments over the tile's rows, into an array of `get_column_sums_shape`."""
        threads, block_count = self.threads, len(first[0]) // LANE_COLUMNS
        start = self._memory[name] + (self._warp * (block_count * WARP_SIZE) + self._lane)
        for block in range(block_count):
            columns = range(block * LANE_COLUMNS, (block + 1) * LANE_COLUMNS)
            sums: list[Vector] = [x[0][i] + x[1][i] for x in (first, second) for i in columns]
            # At each step a lane sends half of its sums to its partner, so 8 sums cost 7 shuffles.
            for lane_mask in (16, 8, 4):
                is_upper, half = (self._lane & lane_mask) > 0, len(sums) // 2
                sums = [
                    threads.math.where(is_upper, upper, lower)
                    + threads.shuffle_xor(threads.math.where(is_upper, lower, upper), lane_mask)
                    for lower, upper in zip(sums[:half], sums[half:], strict=True)
                ]
            (start + block * WARP_SIZE).store(sums)


def get_column_sums_shape(block_count: int, column_count: int) -> tuple[int, int]:
    """Returns the shape that `store_column_sums` fills in a launch of `block_count` blocks."""
    return block_count * THREADS_PER_BLOCK // WARP_SIZE, 2 * column_count


def reduce_column_sums(sums: Float[Array, "warps values"]) -> Float[Array, "2 columns"]:
    """Adds up the per-warp `sums` that `store_column_sums` wrote, in column order."""
    return rearrange(sums.sum(0), "(block pair e q) -> pair (block q e)", pair=2, e=4, q=4)
