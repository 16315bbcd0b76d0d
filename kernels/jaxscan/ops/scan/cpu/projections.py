"""The prefetching and the small matmul with which both multi-head kernels project their tokens."""

import numpy as np
from jaxtyping import Float32, Int32

from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import (
    Rows,
    inline_function,
    load,
    load_splat,
    prefetch,
    splat,
    store,
)
from jaxscan.ops.scan.cpu.window import Order, Tokens

type Orders = Int32[np.ndarray, "heads l"]
type Matrix = Float32[np.ndarray, "rows columns"]

_MAX_PREFETCH_CHANNELS = 4 * LANES
_ROW_UNROLL = 4  # Independent accumulators hide the latency of the multiply-adds.


@inline_function
def prefetch_window(x: Tokens, order: Order, start: int, head: int) -> None:
    """Prefetches x[order[start : start + 16], head], which the hardware cannot predict."""
    _, heads, channels = x.shape
    for t in range(max(start, 0), min(start + LANES, len(order))):
        for d in range(0, min(channels, _MAX_PREFETCH_CHANNELS), LANES):
            prefetch(x, (order[t] * heads + head) * channels + d)


@inline_function
def accumulate_matmul(output: Rows, matrix: Matrix, transposed: bool, vectors: Rows) -> None:
    """Adds `matrix` @ `vectors` to `output`, or `matrix.T` @ `vectors` if `transposed`."""
    row_stride, column_stride = (1, matrix.shape[1]) if transposed else (matrix.shape[1], 1)
    unrolled_rows = len(output) // _ROW_UNROLL * _ROW_UNROLL
    for row in range(0, unrolled_rows, _ROW_UNROLL):
        sum0 = sum1 = sum2 = sum3 = splat(0)
        for k in range(len(vectors)):
            vector = load(vectors, k * LANES)
            offset = row * row_stride + k * column_stride
            sum0 = sum0 + load_splat(matrix, offset) * vector
            sum1 = sum1 + load_splat(matrix, offset + row_stride) * vector
            sum2 = sum2 + load_splat(matrix, offset + 2 * row_stride) * vector
            sum3 = sum3 + load_splat(matrix, offset + 3 * row_stride) * vector
        offset = row * LANES
        store(output, offset, load(output, offset) + sum0)
        store(output, offset + LANES, load(output, offset + LANES) + sum1)
        store(output, offset + 2 * LANES, load(output, offset + 2 * LANES) + sum2)
        store(output, offset + 3 * LANES, load(output, offset + 3 * LANES) + sum3)
    for row in range(unrolled_rows, len(output)):
        total = load(output, row * LANES)
        for k in range(len(vectors)):
            weight = load_splat(matrix, row * row_stride + k * column_stride)
            total = total + weight * load(vectors, k * LANES)
        store(output, row * LANES, total)
