"""Fills transparent and no-data pixels, so that their values cannot affect their neighbours."""

import numpy as np
from jaxtyping import Bool, Int

from jaxrestore.imaging.types import ImageArray

type Mask = Bool[np.ndarray, "h w"]

_BAND_PIXELS = 1 << 20


def _mirror_along_rows(image: ImageArray, valid: Mask) -> ImageArray:
    """Replaces each invalid pixel by its reflection in the nearest valid run of its row."""
    width = valid.shape[1]
    columns = np.arange(width, dtype=np.int32)

    def find_previous(condition: Mask, default: int) -> Int[np.ndarray, "h w"]:
        return np.maximum.accumulate(np.where(condition, columns, default), 1)

    def find_next(condition: Mask, default: int) -> Int[np.ndarray, "h w"]:
        return np.minimum.accumulate(np.where(condition, columns, default)[:, ::-1], 1)[:, ::-1]

    left, right = find_previous(valid, -2 * width), find_next(valid, 3 * width)
    nearest = np.where(columns - left <= right - columns, left, right).clip(0, width - 1)
    run_start = np.take_along_axis(find_previous(~valid, -1) + 1, nearest, 1)
    run_end = np.take_along_axis(find_next(~valid, width), nearest, 1)
    run_length = np.maximum(run_end - run_start, 1)
    phase = (columns - run_start) % (2 * run_length)
    source = (run_start + np.minimum(phase, 2 * run_length - 1 - phase)).clip(0, width - 1)
    return np.take_along_axis(image, source[..., None], 1)


def fill_by_mirroring(image: ImageArray, valid: Mask) -> ImageArray:
    """Returns `image` with each pixel outside `valid` replaced by a mirrored valid one.

    A constant or smeared fill would tell a denoiser that there is no noise. With no valid pixel,
    the result is black.
    """
    if not valid.any():
        return np.zeros_like(image)
    filled, band_height = np.empty_like(image), max(1, _BAND_PIXELS // image.shape[1])
    for top in range(0, len(image), band_height):
        rows = slice(top, top + band_height)
        filled[rows] = _mirror_along_rows(image[rows], valid[rows])
    row_indices = np.arange(len(image))[None, :, None]
    return filled[_mirror_along_rows(row_indices, valid.any(1)[None]).ravel()]
