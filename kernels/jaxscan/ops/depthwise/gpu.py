"""The GPU kernels of the depthwise convolution.

    conv[h, w] = bias + sum over i, j of taps[3 i + j] * x[h + i - 1, w + j - 1]
    y = SiLU(conv), or conv

The backward pass has two launches. The first computes the gradients of the taps and of conv, and
the second is the forward kernel with flipped taps, which gives the gradient of x.

Thread layout: a thread moves down a strip of one image column, for four channels, with a sliding
3x3 window in registers. Consecutive threads have consecutive channels, then columns.

Memory layout: arrays are channels-last, so a warp's accesses are contiguous. There is no shared
memory. Each strip writes its own partial sums of the taps' gradient, which XLA adds up.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxscan.backends.gpu import launcher
from jaxscan.backends.gpu.activations import compute_silu
from jaxscan.backends.gpu.backend import GPU, MIN_KERNEL_ELEMENTS, get_size_limit_reason
from jaxscan.backends.gpu.rows import Values, add_values, multiply_values
from jaxscan.backends.gpu.threads import (
    THREADS_PER_BLOCK,
    Index,
    Launch,
    Mask,
    Pointer,
    Pointers,
    Threads,
    Vector,
    and_masks,
    make_output_spec,
)
from jaxscan.backends.op import Kernel, Op, Residuals, copy_dtypes, make_float32_spec
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.depthwise.reference import (
    BIAS_ROW,
    TAP_COUNT,
    TAP_ROWS,
    Images,
    Operands,
    correlate_taps,
    flip_taps,
)
from jaxscan.ops.rounding import round_cotangent

_LANE_CHANNELS = 4
_ROWS_PER_ITERATION = 4  # Their loads are in flight together.
_FORWARD_STRIP_ROWS = 16
_GRADIENT_STRIP_ROWS = 64  # A thread's ten partial sums must be small relative to its strip.


@dataclasses.dataclass(frozen=True)
class GpuDepthwise(Kernel[Operands]):
    """The depthwise convolution on a GPU, for a multiple of four channels."""

    backend = GPU

    def get_unsupported_reason(self, operands: Operands) -> str | None:
        batch, height, width, channels = operands.x.shape
        if channels % _LANE_CHANNELS:
            return f"the channel count must be a multiple of {_LANE_CHANNELS}, got {channels}"
        return get_size_limit_reason(2 * batch * max(height, TAP_ROWS) * width * channels)

    def is_faster_than_xla(self, operands: Operands) -> bool:
        return operands.x.size >= MIN_KERNEL_ELEMENTS

    def forward(self, operands: Operands, save_residuals: bool) -> tuple[Images, None]:
        return launcher.run_launch(_make_forward_launch(operands))["y"], None

    def backward(self, operands: Operands, residuals: Residuals | None, dy: Images) -> Operands:
        results = launcher.run_launch(_make_gradient_launch(operands, dy))
        transposed = Operands(results.get("dconv", dy), flip_taps(operands.taps), silu=False)
        return Operands(self.forward(transposed, False)[0], results["sums"].sum(0), operands.silu)

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        x, taps = make_float32_spec(2, 67, 5, 24), make_float32_spec(TAP_ROWS, 24)
        return self, copy_dtypes(operands, Operands(x, taps, operands.silu))

    def get_reference(self, op: Op[Operands], specs: Operands) -> Callable[[Operands], Images]:
        def convolve_rounded(operands: Operands) -> Images:
            y = round_cotangent(correlate_taps(operands.x, operands.taps), specs.x.dtype.name)
            return jax.nn.silu(y) if operands.silu else y

        return convolve_rounded


@dataclasses.dataclass(frozen=True)
class _Partition:
    """Divides each column of an image into equal strips of at most about `max_strip_rows` rows."""

    shape: tuple[int, ...]
    max_strip_rows: int

    @property
    def strip_count(self) -> int:
        return ceil_div(self.shape[1], self.max_strip_rows)

    @property
    def iteration_count(self) -> int:
        return ceil_div(self.shape[1], self.strip_count * _ROWS_PER_ITERATION)

    @property
    def total_strips(self) -> int:
        return self.shape[0] * self.strip_count * self.shape[2]

    @property
    def block_count(self) -> int:
        return ceil_div(self.total_strips * self.shape[3], _LANE_CHANNELS * THREADS_PER_BLOCK)


class _Strip:
    """The pixels of one thread, and its taps in registers."""

    def __init__(self, threads: Threads, memory: Pointers, partition: _Partition) -> None:
        self._threads, self._memory, self._partition = threads, memory, partition
        _, self._height, width, self._channels = partition.shape
        self._row_stride = width * self._channels
        global_id = threads.block_idx * THREADS_PER_BLOCK + threads.thread_idx
        self.index, self.channel = threads.divmod(global_id * _LANE_CHANNELS, self._channels)
        strip_in_batch, column = threads.divmod(self.index, width)
        sample, strip = threads.divmod(strip_in_batch, partition.strip_count)
        self._top = strip * (partition.iteration_count * _ROWS_PER_ITERATION)
        row = sample * self._height + self._top
        self._origin = row * self._row_stride + column * self._channels + self.channel
        self.mask = self.index < partition.total_strips
        self._column_masks = [self.mask & (column > 0), self.mask, self.mask & (column < width - 1)]
        taps = memory["taps"] + self.channel
        self._taps = [(taps + i * self._channels).load(_LANE_CHANNELS) for i in range(TAP_ROWS)]

    def get_pixel_pointer(self, name: str, row: Index) -> tuple[Pointer, Mask]:
        """Returns the address of this thread's pixel in a `row` >= 0 of the strip, and its mask."""
        pointer = self._memory[name] + self._origin + row * self._row_stride
        return pointer, self.mask & (self._top + row < self._height)

    def _load_neighbours(self, row: Index) -> list[Values]:
        in_image = (self._top + row >= 0) & (self._top + row < self._height)
        pointer = self._memory["x"] + self._origin + row * self._row_stride
        return [
            (pointer + (i - 1) * self._channels).load(_LANE_CHANNELS, and_masks(in_image, mask))
            for i, mask in enumerate(self._column_masks)
        ]

    def correlate_window(self, window: list[Values]) -> Values:
        return functools.reduce(
            add_values, map(multiply_values, window, self._taps), self._taps[BIAS_ROW]
        )

    def scan_pixels[T](self, body: Callable[[Vector, list[Values], T], T], carry: T) -> T:
        """Calls `body(row, window, carry)` with the 3x3 window of x around each pixel."""

        def process_rows(i: Vector, state: tuple[list[Values], T]) -> tuple[list[Values], T]:
            window, carry = state
            rows = [i * _ROWS_PER_ITERATION + k for k in range(_ROWS_PER_ITERATION)]
            window = window + [pixel for row in rows for pixel in self._load_neighbours(row + 1)]
            for k, row in enumerate(rows):
                carry = body(row, window[3 * k : 3 * k + TAP_COUNT], carry)
            return window[-2 * 3 :], carry  # The next iteration reuses the last two rows.

        state = self._load_neighbours(-1) + self._load_neighbours(0), carry
        return self._threads.fori_loop(self._partition.iteration_count, process_rows, state)[1]


def _make_forward_launch(operands: Operands) -> Launch:
    partition = _Partition(operands.x.shape, _FORWARD_STRIP_ROWS)

    def depthwise_forward(threads: Threads, memory: Pointers) -> None:
        strip = _Strip(threads, memory, partition)

        def process_pixel(row: Vector, window: list[Values], _: None) -> None:
            y = strip.correlate_window(window)
            pointer, mask = strip.get_pixel_pointer("y", row)
            pointer.store([compute_silu(threads, x)[0] for x in y] if operands.silu else y, mask)

        strip.scan_pixels(process_pixel, None)

    outputs = {"y": make_output_spec(operands.x.shape, operands.x.dtype)}
    inputs = {"x": operands.x, "taps": operands.taps}
    return Launch(depthwise_forward, partition.block_count, inputs, outputs, {})


def _make_gradient_launch(operands: Operands, dy: Images) -> Launch:
    """The outputs are "sums", each strip's gradient of the taps, and with SiLU also "dconv"."""
    partition, channels = _Partition(dy.shape, _GRADIENT_STRIP_ROWS), dy.shape[3]

    def depthwise_gradient(threads: Threads, memory: Pointers) -> None:
        strip = _Strip(threads, memory, partition)

        def process_pixel(row: Vector, window: list[Values], sums: list[Values]) -> list[Values]:
            pointer, mask = strip.get_pixel_pointer("dy", row)
            dconv = pointer.load(_LANE_CHANNELS, mask)
            if operands.silu:
                derivatives = [compute_silu(threads, x)[1] for x in strip.correlate_window(window)]
                dconv = multiply_values(dconv, derivatives)
                if operands.x.dtype == jnp.bfloat16:
                    dconv = threads.round(dconv, "bfloat16")
                strip.get_pixel_pointer("dconv", row)[0].store(dconv, mask)
            terms = [*(multiply_values(pixel, dconv) for pixel in window), dconv]
            return list(map(add_values, terms, sums))

        sums = strip.scan_pixels(process_pixel, [[threads.zero] * _LANE_CHANNELS] * TAP_ROWS)
        start = memory["sums"] + (strip.index * (TAP_ROWS * channels) + strip.channel)
        for i, values in enumerate(sums):
            (start + i * channels).store(values, strip.mask)

    outputs = {"sums": make_output_spec((partition.total_strips, TAP_ROWS, channels))}
    if operands.silu:
        outputs["dconv"] = make_output_spec(dy.shape, operands.x.dtype)
    inputs = {"x": operands.x, "taps": operands.taps, "dy": dy}
    return Launch(depthwise_gradient, partition.block_count, inputs, outputs, {})
