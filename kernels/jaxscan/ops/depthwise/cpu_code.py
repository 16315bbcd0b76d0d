"""The numba kernels of the depthwise convolution. Importing this module imports numba.

    conv[h, w] = bias + sum over i, j of taps[3 i + j] * x[h + i - 1, w + j - 1]
    y = SiLU(conv), or conv

Thread layout: a call processes the image rows `begin` to `end`, counted through the whole batch.
Memory layout: arrays are channels-last, and a vector holds 16 channels of one pixel.
"""

import functools

import numpy as np
from jaxtyping import Float32

from jaxscan.backends.cpu import ffi, pool
from jaxscan.backends.cpu.activations import compute_silu_derivative, sigmoid
from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import Vector, compile_kernel, inline_function, load, store
from jaxscan.ops.depthwise.reference import BIAS_ROW

type Images = Float32[np.ndarray, "b h w c"]
type Taps = Float32[np.ndarray, "10 c"]


@inline_function
def _correlate_pixel(
    x: Images, taps: Taps, offset: int, channel: int, row: int, column: int
) -> Vector:
    """`offset` is the flat index of `channel` in the pixel at `row` and `column`."""
    _, height, width, channels = x.shape
    conv = load(taps, BIAS_ROW * channels + channel)
    for i in range(3):
        for j in range(3):
            if 0 < row + i <= height and 0 < column + j <= width:
                neighbour = load(x, offset + ((i - 1) * width + j - 1) * channels)
                conv = conv + neighbour * load(taps, (3 * i + j) * channels + channel)
    return conv


@compile_kernel
def _forward(begin: int, end: int, silu: bool, x: Images, taps: Taps, y: Images) -> None:
    _, height, width, channels = x.shape
    for batch_row in range(begin, end):
        row = batch_row % height
        for column in range(width):
            for channel in range(0, channels, LANES):
                offset = (batch_row * width + column) * channels + channel
                conv = _correlate_pixel(x, taps, offset, channel, row, column)
                store(y, offset, conv * sigmoid(conv) if silu else conv)


@compile_kernel
def _backward(
    begin: int, end: int, dtaps: Taps, silu: bool, x: Images, taps: Taps, dy: Images, dconv: Images
) -> None:
    """Writes `dconv` and adds to `dtaps`. dx is `dconv` convolved with the flipped taps."""
    _, height, width, channels = x.shape
    for batch_row in range(begin, end):
        row = batch_row % height
        for column in range(width):
            for channel in range(0, channels, LANES):
                offset = (batch_row * width + column) * channels + channel
                gradient = load(dy, offset)
                if silu:
                    conv = _correlate_pixel(x, taps, offset, channel, row, column)
                    gradient = gradient * compute_silu_derivative(conv, sigmoid(conv))
                store(dconv, offset, gradient)
                bias_offset = BIAS_ROW * channels + channel
                store(dtaps, bias_offset, load(dtaps, bias_offset) + gradient)
                for i in range(3):
                    for j in range(3):
                        if 0 < row + i <= height and 0 < column + j <= width:
                            neighbour = load(x, offset + ((i - 1) * width + j - 1) * channels)
                            tap_offset = (3 * i + j) * channels + channel
                            store(dtaps, tap_offset, load(dtaps, tap_offset) + neighbour * gradient)


def _run_forward(silu: bool, x: Images, taps: Taps, y: Images) -> None:
    row_count = x.shape[0] * x.shape[1]
    pool.parallel_for(lambda begin, end: _forward(begin, end, silu, x, taps, y), row_count, x.size)


def _run_backward(
    silu: bool, x: Images, taps: Taps, dy: Images, dconv: Images, partial_dtaps: np.ndarray
) -> None:
    def process_rows(begin: int, end: int, dtaps: Taps) -> None:
        _backward(begin, end, dtaps, silu, x, taps, dy, dconv)

    pool.parallel_sum(process_rows, x.shape[0] * x.shape[1], x.size, partial_dtaps)


_NAME_BY_SILU = {False: "jaxscan_depthwise", True: "jaxscan_depthwise_silu"}
FORWARD_TARGETS = {
    silu: ffi.register_target(name, functools.partial(_run_forward, silu))
    for silu, name in _NAME_BY_SILU.items()
}
BACKWARD_TARGETS = {
    silu: ffi.register_target(f"{name}_gradient", functools.partial(_run_backward, silu))
    for silu, name in _NAME_BY_SILU.items()
}
