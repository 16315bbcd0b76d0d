"""The numba kernel that executes an instruction table. Importing this module imports numba.

Thread layout: a call processes the strips `begin` to `end`, of 48 pixels each. It runs every
instruction on one strip before it starts the next, so intermediate results stay in the cache.

Memory layout: a buffer in the workspace has one row per pixel of the strip. A row has `width`
float32 slots, which is the channel count padded to whole vectors, or half of that in bfloat16.
"""

from typing import Any

import numpy as np
from jaxtyping import Float32, Int

from jaxscan.backends.cpu import ffi, pool
from jaxscan.backends.cpu.activations import sigmoid
from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.matmul import matmul_bfloat16, matmul_float32, store_bfloat16
from jaxscan.backends.cpu.vector import (
    Rows,
    allocate_aligned,
    compile_kernel,
    copy_scalar,
    inline_function,
    load,
    load_splat,
    prefetch,
    reduce_row_sums,
    splat,
    sqrt,
    store,
)
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.depthwise.reference import TAP_COUNT
from jaxscan.ops.pixel_program import instructions
from jaxscan.ops.pixel_program.instructions import STRIP_PIXELS, Opcode

type Images = Float32[np.ndarray, "b h w c"]
type Weights = Float32[np.ndarray, " weights"]
type Table = Int[np.ndarray, "instructions 7"]

# The norm's scratch array has a row of partial sums for each of 16 pixels, then these two rows.
_MEAN_OFFSET = LANES * LANES
_RSTD_OFFSET = _MEAN_OFFSET + LANES
_SCRATCH_ROWS = LANES + 2


@inline_function
def _copy_values(
    source: Any, source_offset: int, target: Any, target_offset: int, count: int
) -> None:
    vectorized_count = count // LANES * LANES
    for i in range(0, vectorized_count, LANES):
        store(target, target_offset + i, load(source, source_offset + i))
    for i in range(vectorized_count, count):
        copy_scalar(source, source_offset + i, target, target_offset + i)


@inline_function
def _fill_slots(
    source: Any, source_offset: int, workspace: Rows, target: int, count: int, as_bfloat16: bool
) -> None:
    """Fills `count` slots from offset `target`, with two values in each if `as_bfloat16`."""
    if as_bfloat16:
        for i in range(0, count, LANES):
            low = load(source, source_offset + 2 * i)
            high = load(source, source_offset + 2 * i + LANES)
            store_bfloat16(workspace, target + i, low, high)
    else:
        for i in range(0, count, LANES):
            store(workspace, target + i, load(source, source_offset + i))


@inline_function
def _zero_slots(workspace: Rows, target: int, count: int) -> None:
    for offset in range(target, target + count, LANES):
        store(workspace, offset, splat(0))


@inline_function
def _copy_pixels(
    source: Any,
    source_offset: int,
    source_stride: int,
    target: Any,
    target_offset: int,
    target_stride: int,
    pixel_count: int,
) -> None:
    """Copies between an image array and a buffer, whose stride may include padding."""
    if source_stride == target_stride:
        _copy_values(source, source_offset, target, target_offset, pixel_count * source_stride)
        return
    channels = min(source_stride, target_stride)
    for pixel in range(pixel_count):
        source_row = source_offset + pixel * source_stride
        _copy_values(source, source_row, target, target_offset + pixel * target_stride, channels)


@inline_function
def _load_strip(
    x: Images, first_pixel: int, pixel_count: int, workspace: Rows, target: int, width: int
) -> None:
    channels = x.shape[3]
    if channels < width or pixel_count < STRIP_PIXELS:
        _zero_slots(workspace, target, STRIP_PIXELS * width)
    _copy_pixels(x, first_pixel * channels, channels, workspace, target, width, pixel_count)


@inline_function
def _load_im2col(
    x: Images, first_pixel: int, pixel_count: int, workspace: Rows, target: int, width: int
) -> None:
    """Fills each pixel's row with its zero-padded 3x3 neighbourhood, in row-major order."""
    _, image_height, image_width, channels = x.shape
    as_bfloat16 = width < TAP_COUNT * channels
    tap_slots = width // TAP_COUNT
    batch_row, column = divmod(first_pixel, image_width)
    row = batch_row % image_height
    for pixel in range(pixel_count):
        for i in range(3):
            left_source = (first_pixel + pixel + (i - 1) * image_width - 1) * channels
            left_target = target + pixel * width + 3 * i * tap_slots
            row_in_bounds = 0 < row + i <= image_height
            if row_in_bounds and 0 < column < image_width - 1:
                _fill_slots(x, left_source, workspace, left_target, 3 * tap_slots, as_bfloat16)
                continue
            for j in range(3):
                tap_source, tap_target = left_source + j * channels, left_target + j * tap_slots
                if row_in_bounds and 0 < column + j <= image_width:
                    _fill_slots(x, tap_source, workspace, tap_target, tap_slots, as_bfloat16)
                else:
                    _zero_slots(workspace, tap_target, tap_slots)
        column += 1
        if column == image_width:
            row, column = (row + 1) % image_height, 0


@inline_function
def _normalize_strip(
    workspace: Rows,
    target: int,
    source: int,
    width: int,
    weights: Weights,
    weight_offset: int,
    scratch: Rows,
) -> None:
    """Processes 16 pixels at a time, so that they share one `reduce_row_sums`.

    From `weight_offset`, `weights` holds the weight, the bias and a vector of epsilon.
    """
    inverse_count = splat(np.float32(1) / np.float32(width))
    for group_offset in range(0, STRIP_PIXELS * width, LANES * width):
        for pixel in range(LANES):
            sums = splat(0)
            for channel in range(0, width, LANES):
                sums = sums + load(workspace, source + group_offset + pixel * width + channel)
            store(scratch, pixel * LANES, sums)
        store(scratch, _MEAN_OFFSET, reduce_row_sums(scratch) * inverse_count)
        for pixel in range(LANES):
            squares, mean = splat(0), load_splat(scratch, _MEAN_OFFSET + pixel)
            for channel in range(0, width, LANES):
                centred = load(workspace, source + group_offset + pixel * width + channel) - mean
                squares = squares + centred * centred
            store(scratch, pixel * LANES, squares)
        variance = reduce_row_sums(scratch) * inverse_count
        epsilon = load(weights, weight_offset + 2 * width)
        store(scratch, _RSTD_OFFSET, splat(1) / sqrt(variance + epsilon))
        for channel in range(0, width, LANES):
            weight = load(weights, weight_offset + channel)
            bias = load(weights, weight_offset + width + channel)
            for pixel in range(LANES):
                i = group_offset + pixel * width + channel
                centred = load(workspace, source + i) - load_splat(scratch, _MEAN_OFFSET + pixel)
                x_hat = centred * load_splat(scratch, _RSTD_OFFSET + pixel)
                store(workspace, target + i, x_hat * weight + bias)


@inline_function
def _prefetch_strip_part(x: Images, first_pixel: int, part: int, part_count: int) -> None:
    start, size = first_pixel * x.shape[3], STRIP_PIXELS * x.shape[3]
    begin, end = start + size * part // part_count, start + size * (part + 1) // part_count
    for offset in range(begin, end, LANES):
        prefetch(x, offset)


@compile_kernel
def _forward(
    begin: int, end: int, table: Table, weights: Weights, x0: Images, x1: Images, y: Images
) -> None:
    workspace_size = 0
    for index in range(len(table)):
        buffer_size = STRIP_PIXELS * table[index, instructions.WIDTH]
        workspace_size = max(workspace_size, table[index, instructions.TARGET] + buffer_size)
    workspace = allocate_aligned(workspace_size // LANES + 1)
    scratch = allocate_aligned(_SCRATCH_ROWS)
    output_channels = y.shape[3]
    total_pixels = y.size // output_channels
    for first_pixel in range(begin * STRIP_PIXELS, end * STRIP_PIXELS, STRIP_PIXELS):
        pixel_count = min(STRIP_PIXELS, total_pixels - first_pixel)
        for index in range(len(table)):
            # Each instruction prefetches part of the next strip, to overlap memory with compute.
            _prefetch_strip_part(x0, first_pixel + STRIP_PIXELS, index, len(table))
            _prefetch_strip_part(x1, first_pixel + STRIP_PIXELS, index, len(table))
            _prefetch_strip_part(y, first_pixel + STRIP_PIXELS, index, len(table))
            opcode = table[index, instructions.OPCODE]
            target = table[index, instructions.TARGET]
            a = table[index, instructions.FIRST_SOURCE]
            b = table[index, instructions.SECOND_SOURCE]
            width = table[index, instructions.WIDTH]
            depth = table[index, instructions.DEPTH]
            immediate = table[index, instructions.IMMEDIATE]
            size = STRIP_PIXELS * width
            if opcode == Opcode.LOAD:
                _load_strip(
                    x1 if immediate else x0, first_pixel, pixel_count, workspace, target, width
                )
            elif opcode == Opcode.IM2COL:
                _load_im2col(
                    x1 if immediate else x0, first_pixel, pixel_count, workspace, target, width
                )
            elif opcode == Opcode.PACK_BFLOAT16:
                _fill_slots(workspace, a, workspace, target, size, True)
            elif opcode == Opcode.MATMUL:
                matmul_float32(workspace, target, a, STRIP_PIXELS, depth, width, weights, immediate)
            elif opcode == Opcode.MATMUL_BFLOAT16:
                matmul_bfloat16(
                    workspace, target, a, STRIP_PIXELS, depth, width, weights, immediate
                )
            elif opcode == Opcode.NORM:
                _normalize_strip(workspace, target, a, width, weights, immediate, scratch)
            elif opcode == Opcode.GATE:
                for i in range(0, size, LANES):
                    gate = load(workspace, b + i)
                    store(workspace, target + i, load(workspace, a + i) * gate * sigmoid(gate))
            elif opcode == Opcode.ADD_BIAS:
                for channel in range(0, width, LANES):
                    bias = load(weights, immediate + channel)
                    for i in range(channel, size, width):
                        store(workspace, target + i, load(workspace, a + i) + bias)
            elif opcode == Opcode.ADD:
                for i in range(0, size, LANES):
                    store(workspace, target + i, load(workspace, a + i) + load(workspace, b + i))
            elif opcode == Opcode.MULTIPLY:
                for i in range(0, size, LANES):
                    store(workspace, target + i, load(workspace, a + i) * load(workspace, b + i))
            else:  # Opcode.STORE
                y_offset = first_pixel * output_channels
                _copy_pixels(workspace, a, depth, y, y_offset, output_channels, pixel_count)


def _run_forward(table: Table, weights: Weights, x0: Images, x1: Images, y: Images) -> None:
    strip_count = ceil_div(y.size // y.shape[3], STRIP_PIXELS)
    arrays = table.astype(np.intp), weights, x0, x1, y
    pool.parallel_for(
        lambda begin, end: _forward(begin, end, *arrays), strip_count, x0.size + y.size
    )


FORWARD = ffi.register_target("jaxscan_per_pixel", _run_forward)
