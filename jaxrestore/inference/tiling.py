"""Runs a function over overlapping tiles of an image and blends the results."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jaxtyping import Float32

from jaxrestore.imaging.padding import ceil_div, pad_to_size, round_down, round_up
from jaxrestore.imaging.types import FloatImage, ImageArray

DEFAULT_OVERLAP = 32


def get_tile_starts(
    length: int, tile: int, multiple: int, overlap: int = DEFAULT_OVERLAP
) -> list[int]:
    """Returns the offsets of tiles of size `tile` that cover `length` with at least `overlap`.

    They are evenly spaced multiples of `multiple`, so that all tiles share the network's grid.
    """
    length, overlap = round_up(length, multiple), min(overlap, tile // 4)
    if length <= tile:
        return [0]
    stride = max(multiple, round_down(tile - overlap, multiple))
    gap_count, last_start_index = ceil_div(length - tile, stride), (length - tile) // multiple
    return [last_start_index * i // gap_count * multiple for i in range(gap_count + 1)]


def count_tiles(size: tuple[int, ...], tile: tuple[int, int], multiple: int, overlap: int) -> int:
    """Returns how many tiles `run_tiled` takes from an image of `size` (height, width)."""
    return math.prod(
        len(get_tile_starts(length, tile_size, multiple, overlap))
        for length, tile_size in zip(size, tile, strict=True)
    )


def _compute_blend_weights(starts: list[int], tile: int) -> Float32[np.ndarray, "tiles tile"]:
    """The weights fall smoothly to 0 at a tile's edge, and sum to 1 at every position."""
    ramp = np.minimum(np.arange(tile) + 0.5, np.arange(tile, 0, -1) - 0.5) ** 2
    total = np.zeros(starts[-1] + tile)
    for start in starts:
        total[start : start + tile] += ramp
    return np.array([ramp / total[start : start + tile] for start in starts], np.float32)


def _measure_seams(
    results: Iterable[FloatImage], starts: list[list[int]], on_seam: Callable[[float], None]
) -> Iterator[FloatImage]:
    """Yields `results`, comparing each with the tile above it and the one to its left."""
    edge_means: dict[tuple[int, int, int], Float32[np.ndarray, " c"]] = {}
    for index, result in zip(np.ndindex(*map(len, starts)), results, strict=True):
        for axis, axis_starts in enumerate(starts):
            lines, position = result.swapaxes(0, axis), index[axis]
            if position > 0:
                overlap = axis_starts[position - 1] + len(lines) - axis_starts[position]
                previous = edge_means.pop((axis, position - 1, index[1 - axis]))
                if overlap > 0:
                    on_seam(float(abs(lines[:overlap].mean((0, 1)) - previous).max()))
            if position + 1 < len(axis_starts):
                stride = min(axis_starts[position + 1] - axis_starts[position], len(lines) - 1)
                edge_means[axis, position, index[1 - axis]] = lines[stride:].mean((0, 1))
        yield result


def run_tiled(
    restore: Callable[[Iterator[ImageArray]], Iterable[FloatImage]],
    image: ImageArray,
    tile: tuple[int, int],
    multiple: int,
    scale: int,
    channels: int,
    overlap: int = DEFAULT_OVERLAP,
    on_seam: Callable[[float], None] | None = None,
) -> FloatImage:
    """Returns the blended results of the tiles of `image`, which is padded to hold them all.

    Args:
        restore: Maps tiles to their results, in order.
        on_seam: Called with the mean difference between each two adjacent results where they
            overlap. It requires a `scale` of 1.
    """
    starts = [
        get_tile_starts(n, size, multiple, overlap)
        for n, size in zip(image.shape, tile, strict=False)
    ]
    corners = list(itertools.product(*starts))
    results = restore(image[top : top + tile[0], left : left + tile[1]] for top, left in corners)
    if len(corners) == 1:
        return next(iter(results))
    if on_seam:
        results = _measure_seams(results, starts, on_seam)
    weights = (
        _compute_blend_weights([s * scale for s in axis], size * scale)
        for axis, size in zip(starts, tile, strict=True)
    )
    output = np.zeros((image.shape[0] * scale, image.shape[1] * scale, channels), np.float32)
    for (top, left), (rows, columns), result in zip(
        corners, itertools.product(*weights), results, strict=True
    ):
        window = output[top * scale :, left * scale :][: len(rows), : len(columns)]
        window += result * np.outer(rows, columns)[..., None]
    return output


def run_folded(
    restore: Callable[[ImageArray], FloatImage], image: ImageArray, multiple: int
) -> FloatImage:
    """Returns `restore` of an `image` that is narrower than half of `multiple`.

    Consecutive rows are placed side by side, to fill the width that would otherwise be padding.
    """
    if image.shape[0] < image.shape[1]:
        return run_folded(restore, image.swapaxes(0, 1), multiple).swapaxes(0, 1)
    (length, width), fold_count = image.shape[:2], multiple // image.shape[1]
    folded = pad_to_size(image, round_up(length, fold_count), width).reshape(
        -1, fold_count * width, image.shape[2]
    )
    output = restore(folded)
    return output.reshape(-1, width, output.shape[2])[:length]
