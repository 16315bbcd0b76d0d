"""Row-wise access and reductions, for kernels that treat each row of a matrix independently.

A group of consecutive lanes of one warp owns a row. The row is divided into blocks of
4 * group_size columns, and each lane holds 4 consecutive columns of each block, so that every
access covers whole 32-byte sectors.
"""

import dataclasses
import math
from collections.abc import Sequence

from jaxscan.backends.gpu.threads import WARP_SIZE, Index, Mask, Pointer, Threads, Vector

LANE_COLUMNS = 4
"""Consecutive columns that a lane holds in each block."""

type Values = list[Vector]
"""One lane's columns of a row, block after block."""


def sum_values(values: Sequence[Vector]) -> Vector:
    """Returns the sum of one thread's `values`."""
    return sum(values[1:], values[0])


def multiply_values(a: Sequence[Vector], b: Sequence[Vector]) -> Values:
    """Returns the elementwise product of `a` and `b`."""
    return [x * y for x, y in zip(a, b, strict=True)]


def add_values(a: Sequence[Vector], b: Sequence[Vector]) -> Values:
    """Returns the elementwise sum of `a` and `b`."""
    return [x + y for x, y in zip(a, b, strict=True)]


def get_max_group_size(column_count: int) -> int:
    """Returns the largest power of two of lanes that can share `column_count` columns equally."""
    return math.gcd(column_count // LANE_COLUMNS, WARP_SIZE)


@dataclasses.dataclass(frozen=True)
class LaneGroup:
    """Consecutive lanes of a warp that hold one row between them."""

    threads: Threads
    size: int
    """Lanes that share a row: a power of two, up to a warp."""

    @property
    def index(self) -> Vector:
        """The group's index in its thread block."""
        return self.threads.divmod(self.threads.thread_idx, self.size)[0]

    def _get_blocks(self, start: Pointer, column_count: int) -> list[Pointer]:
        start += self.threads.divmod(self.threads.thread_idx, self.size)[1] * LANE_COLUMNS
        return [start + i for i in range(0, column_count, LANE_COLUMNS * self.size)]

    def load(self, start: Pointer, column_count: int, mask: Mask = None) -> Values:
        """Loads the `column_count` columns from `start`. Masked lanes get zeros."""
        blocks = self._get_blocks(start, column_count)
        return [value for block in blocks for value in block.load(LANE_COLUMNS, mask)]

    def load_row(self, matrix: Pointer, row: Index, column_count: int, mask: Mask = None) -> Values:
        """Loads `row` of a row-major `matrix` with `column_count` columns."""
        return self.load(matrix + row * column_count, column_count, mask)

    def store(self, start: Pointer, values: Sequence[Vector], mask: Mask = None) -> None:
        """Stores each lane's `values` as consecutive columns from `start`."""
        for i, block in enumerate(self._get_blocks(start, len(values) * self.size)):
            block.store(values[LANE_COLUMNS * i : LANE_COLUMNS * (i + 1)], mask)

    def store_row(
        self, matrix: Pointer, row: Index, values: Sequence[Vector], mask: Mask = None
    ) -> None:
        """Stores each lane's `values` as `row` of a row-major `matrix`."""
        self.store(matrix + row * (len(values) * self.size), values, mask)

    def reduce_sum(self, value: Vector) -> Vector:
        """Returns the sum of `value` over the group, in each of its lanes."""
        for bit in range(self.size.bit_length() - 1):
            value = value + self.threads.shuffle_xor(value, 1 << bit)
        return value

    def reduce_dot(self, a: Sequence[Vector], b: Sequence[Vector]) -> Vector:
        """Returns the dot product of the rows `a` and `b`, in each lane of the group."""
        return self.reduce_sum(sum_values(multiply_values(a, b)))

    def reduce_mean(self, values: Sequence[Vector]) -> Vector:
        """Returns the mean of the row `values`, in each lane of the group."""
        return self.reduce_sum(sum_values(values)) * (1 / (len(values) * self.size))
