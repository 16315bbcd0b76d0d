"""Decides how an image of some size runs: untiled, in tiles, or through a downscaled copy."""

import dataclasses
import functools
import itertools
import math
from typing import Literal

from jaxrestore.errors import require
from jaxrestore.imaging.padding import round_down, round_up
from jaxrestore.inference.tiling import DEFAULT_OVERLAP, get_tile_starts
from jaxrestore.inference.value_range import COLOR_TASKS
from jaxrestore.models.tracing import estimate_bytes_per_pixel
from jaxrestore.weights.serialization import Weights

type Size = tuple[int, int]
"""Height, then width."""

_MAX_TILES_IN_FLIGHT = 2
"""For each device: while one tile is in the network, the other is being cropped or blended."""
_CPU_BATCH_PIXELS, _ACCELERATOR_BATCH_PIXELS = 1 << 14, 1 << 20
"""A device is not saturated by fewer pixels than these, so smaller images are batched."""
_MAX_BATCH_SIZE = 16

_LOCAL_TASKS = ("denoise", "deblur", "derain", "super-resolution")
_SCENE_PIXELS = 640 * 480
"""The size of the copy that a colour task gets of a large image, close to that of its datasets."""
_DEFAULT_COLOR_TRANSFER_SIZE = 256

_SQUARE_TILE_SIZES = (64, 128, 256, 384, 512)
_MIN_SQUARE_TILE_SIZE = 256
"""Smaller tiles are only for images that are smaller than this."""
_MIN_PIXELS_FOR_FITTED_TILES = 600_000
"""Above this, the work that square tiles waste outweighs a compilation."""
_FITTED_TILE_SIZES = [range(384, 641, step) for step in (64, 32, 8)]
"""Increasingly fine grids. The first that wastes little is used, so that images share programs."""
_ACCEPTABLE_WASTE = 0.15
_MIN_DENOISE_OVERLAP = 16
_MAX_MASKED_TILE_SIZE = 256
"""Reflected padding changes a thumbnail's PSNR by tenths of a dB, and a larger image's by less."""
_MIN_STRIP_LENGTH, _STRIP_TILE_PIXELS = 1024, 1 << 16
"""A narrow image that is longer than the first is split into narrow tiles of the second."""


@dataclasses.dataclass(frozen=True)
class InferencePlan:
    """How a network runs on an image of one size."""

    mode: Literal["whole", "padded", "tiled", "folded", "colour transfer"]
    tile: Size
    """The input size that the network is compiled for."""
    is_masked: bool = False
    """Whether the network is told how much of a tile is padding."""
    overlap: int = DEFAULT_OVERLAP
    is_unverified: bool = False
    """Whether the model's task may need the whole scene, so that its tiles must be compared."""


def is_local_model(weights: Weights) -> bool:
    """Returns whether a crop contains all the context that the model needs."""
    return weights.task in _LOCAL_TASKS and weights.config.tiling == "tiles"


def get_max_pixel_count(weights: Weights, memory: int) -> int:
    """Returns how many input pixels the network of `weights` can process in `memory` bytes."""
    return memory // estimate_bytes_per_pixel(weights.config)


def choose_batch_size(plan: InferencePlan, max_pixel_count: int, platform: str) -> int:
    """Returns how many images with `plan` run as one batch on a device of `platform`."""
    if plan.mode != "whole":
        return 1
    saturating_pixels = _CPU_BATCH_PIXELS if platform == "cpu" else _ACCELERATOR_BATCH_PIXELS
    pixel_count = min(saturating_pixels, max_pixel_count)
    return max(1, min(_MAX_BATCH_SIZE, pixel_count // math.prod(plan.tile)))


def choose_tiles_in_flight(tile_pixel_count: int, max_pixel_count: int) -> int:
    """Returns how many tiles of `tile_pixel_count` pixels one device processes concurrently."""
    return max(1, min(_MAX_TILES_IN_FLIGHT, max_pixel_count // tile_pixel_count))


def plan_inference(
    weights: Weights, height: int, width: int, memory: int, exact: bool
) -> InferencePlan:
    """Returns the plan for an image of `height` x `width` within `memory` bytes.

    Without `exact`, images of all sizes share a few tile sizes, if the model's task allows that.

    Raises:
        InputError: If `memory` is too small for any plan that the model supports.
    """
    config, max_pixels = weights.config, get_max_pixel_count(weights, memory)
    multiple = config.multiple
    size = round_up(height, multiple), round_up(width, multiple)
    fits = math.prod(size) <= max_pixels
    if config.tiling == "colour transfer":
        train_size = weights.train_image_size
        copy_size = round_up(train_size or _DEFAULT_COLOR_TRANSFER_SIZE, multiple)
        if height == width == copy_size or (fits and exact and not train_size):
            return InferencePlan("whole", size)
        return InferencePlan("colour transfer", (copy_size, copy_size))
    is_local = is_local_model(weights)
    if fits and (exact or not is_local):
        return InferencePlan("whole", size)

    message = f"{memory / 2**30:.3g} GiB of memory is too little for this model"
    require(
        config.tiling == "tiles", f"{message}, which runs {width}x{height} whole; raise --memory"
    )
    max_tile_size = round_down(math.isqrt(max_pixels), multiple)
    tile_sizes = [round_up(n, multiple) for n in _SQUARE_TILE_SIZES if n <= max_tile_size]
    require(tile_sizes, f"{message}; raise --memory")
    if weights.task in COLOR_TASKS and (config.scale, *config.image_channels) == (1, 3, 3):
        # Each tile would estimate the scene's colour separately, and so differ in brightness.
        factor = math.sqrt(min(max_pixels, _SCENE_PIXELS) / math.prod(size))
        rows, columns = (max(2, int(n * factor) // multiple) * multiple for n in size)
        if rows * columns <= max_pixels:
            return InferencePlan("colour transfer", (rows, columns))
    if not is_local:
        tile = min(max_tile_size, size[0]), min(max_tile_size, size[1])
        return InferencePlan("tiled", tile, is_unverified=config.scale == 1)
    if max(size) > _MIN_STRIP_LENGTH and min(size) <= _MAX_MASKED_TILE_SIZE // 2:
        is_line = 2 * min(height, width) <= multiple and max(height, width) > _STRIP_TILE_PIXELS
        # Folding changes which pixels are neighbours, which matters for blur but not for noise.
        if is_line and weights.task == "denoise" and config.scale == 1:
            return InferencePlan("folded", size)
        return _plan_strips(size, multiple, min(max_pixels, _STRIP_TILE_PIXELS))

    overlap = DEFAULT_OVERLAP
    if weights.task == "denoise":  # It needs less context than deblurring or deraining.
        overlap = min(overlap, max(_MIN_DENOISE_OVERLAP, 4 * multiple))
    min_tile_size = min(_MIN_SQUARE_TILE_SIZE, max(size), tile_sizes[-1])
    squares = tuple((n, n) for n in tile_sizes if n >= min_tile_size)
    tile = _choose_tile(size, squares, multiple, overlap, max_pixels // _MAX_TILES_IN_FLIGHT)
    mode: Literal["padded", "tiled"] = "padded" if min(tile) >= max(size) else "tiled"
    return InferencePlan(mode, tile, max(tile) <= _MAX_MASKED_TILE_SIZE, overlap)


@functools.lru_cache(maxsize=64)
def _choose_tile(
    size: Size, squares: tuple[Size, ...], multiple: int, overlap: int, max_tile_pixels: int
) -> Size:
    """Returns the tile size that computes the fewest pixels beyond the image's own."""

    @functools.cache
    def get_computed_length(length: int, tile_size: int) -> int:
        return tile_size * len(get_tile_starts(length, tile_size, multiple, overlap))

    def compute_waste(tile: Size) -> float:
        return math.prod(map(get_computed_length, size, tile)) / math.prod(size) - 1

    best = min(squares, key=compute_waste)
    if math.prod(size) <= _MIN_PIXELS_FOR_FITTED_TILES:
        return best
    for tile_sizes in _FITTED_TILE_SIZES:
        if compute_waste(best) <= _ACCEPTABLE_WASTE:
            break
        tiles = itertools.product([round_up(n, multiple) for n in tile_sizes], repeat=2)
        candidates = [
            (rows, columns) for rows, columns in tiles if rows * columns <= max_tile_pixels
        ]
        best = min([best, *candidates], key=compute_waste)
    return best


def _plan_strips(size: Size, multiple: int, tile_pixels: int) -> InferencePlan:
    short_size = round_up(2 ** math.ceil(math.log2(min(size))), multiple)
    long_size = max(multiple, round_down(tile_pixels // short_size, multiple))
    is_landscape = size[0] < size[1]
    return InferencePlan(
        "tiled", (short_size, long_size) if is_landscape else (long_size, short_size)
    )
