"""Transfers a colour correction from a downscaled copy of an image to the full image.

In a window around each pixel, the correction is fitted as an affine map of colours (a guided filter
with a colour guide). The maps vary smoothly, so upscaling them preserves the full image's detail.
"""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.types import FloatImage, ImageArray

_WINDOW_SIZE = 17, 17
"""In pixels of the copy. A smaller window follows the network's errors, and causes halos."""
_RIDGE = 1e-4
"""Where the variance of colour is below this, the fit tends to the whole image's map."""
_BAND_PIXELS = 1 << 16
"""A band of this many float pixels stays in the CPU cache."""
_MIN_UPDATE_RATE = 0.08
"""The weight of each new frame in the moving average of a static scene's maps."""
_SCENE_CUT_DIFFERENCE = 0.04
"""The mean difference between consecutive frames at which the moving average restarts."""

type Matrices = Float[np.ndarray, "rows columns h w"]
type ColorMaps = Float[np.ndarray, "3 4 h w"]
type FitFunction = Callable[[FloatImage, FloatImage], ColorMaps]


def _matmul_transposed(a: Matrices, b: Matrices) -> Matrices:
    """Returns a @ b.T at each pixel."""
    product: Matrices = np.einsum("ik...,jk...->ij...", a, b)
    return product


def _solve_right(a: Matrices, symmetric: Matrices) -> Matrices:
    """Returns a @ inv(symmetric) by Cramer's rule, since LAPACK is slow on many 3x3 systems."""
    cofactors = np.cross(symmetric[[1, 2, 0]], symmetric[[2, 0, 1]], axis=1)
    quotient: Matrices = _matmul_transposed(a, cofactors) / (symmetric[0] * cofactors[0]).sum(0)
    return quotient


def fit_color_maps(source: FloatImage, target: FloatImage) -> ColorMaps:
    """Returns for each pixel the 3x4 affine map that best takes RGB `source` to `target`."""
    import cv2

    def compute_local_mean(x: Matrices) -> Matrices:
        return np.array(
            [[cv2.blur(p, _WINDOW_SIZE, borderType=cv2.BORDER_REFLECT) for p in r] for r in x]
        )

    def compute_global_mean(x: Matrices) -> Matrices:
        mean: Matrices = x.mean((2, 3), keepdims=True)
        return mean

    x, y = (np.ascontiguousarray(np.moveaxis(p, 2, 0)[:, None], float) for p in (source, target))
    mean_x, mean_y, ridge = (
        compute_local_mean(x),
        compute_local_mean(y),
        _RIDGE * np.eye(3)[..., None, None],
    )
    covariance = (
        compute_local_mean(_matmul_transposed(x, x)) - _matmul_transposed(mean_x, mean_x) + ridge
    )
    cross_covariance = compute_local_mean(_matmul_transposed(y, x)) - _matmul_transposed(
        mean_y, mean_x
    )
    slope = _solve_right(
        cross_covariance
        + _RIDGE
        * _solve_right(
            compute_global_mean(cross_covariance) + ridge, compute_global_mean(covariance)
        ),
        covariance,
    )
    offset = mean_y - _matmul_transposed(slope, mean_x.swapaxes(0, 1))
    return compute_local_mean(np.concatenate([slope, offset], 1)).astype(np.float32)


class TemporalFitter:
    """`fit_color_maps` for video, with a moving average that restarts at a scene cut."""

    def __init__(self) -> None:
        self._previous: tuple[FloatImage, ColorMaps] | None = None
        self._update_rate, self._statistic = 1.0, 0.0

    def __call__(self, source: FloatImage, target: FloatImage) -> ColorMaps:
        import cv2

        maps = fit_color_maps(source, target)
        if self._previous:
            previous_input, previous_maps = self._previous
            change = np.abs(
                cv2.blur(source - previous_input, (3, 3))
            ).mean()  # Noise is not a change.
            self._update_rate = min(1, _MIN_UPDATE_RATE + float(change) / _SCENE_CUT_DIFFERENCE)
            maps = previous_maps + self._update_rate * (maps - previous_maps)
        self._previous = source, maps
        return maps

    def smooth_statistic(self, value: float) -> float:
        """Returns the same moving average of one `value` per frame. Call it after the fit."""
        self._statistic += self._update_rate * (value - self._statistic)
        return self._statistic


def _apply_maps_to_rows(
    maps: Float[np.ndarray, "knots 3 4 w"],
    position: Float[np.ndarray, " h"],
    image: FloatImage,
    output: FloatImage,
) -> None:
    """Interpolates the maps between two knots, at each row's `position`."""
    for row in range(len(image)):
        knot = min(int(position[row]), len(maps) - 2)
        weight = np.float32(position[row] - knot)
        above, below = maps[knot], maps[knot + 1]
        for x in range(image.shape[1]):
            for i in range(3):
                upper, lower = above[i, 3, x], below[i, 3, x]
                for j in range(3):
                    upper += above[i, j, x] * image[row, x, j]
                    lower += below[i, j, x] * image[row, x, j]
                output[row, x, i] = upper + weight * (lower - upper)


@functools.cache
def _get_compiled_kernel() -> Callable[..., None]:
    import numba

    compiled: Callable[..., None] = numba.njit(_apply_maps_to_rows, nogil=True, cache=True)
    return compiled


def apply_color_maps(maps: ColorMaps, image: ImageArray) -> FloatImage:
    """Returns the RGB `image` transformed by `maps`, which are upscaled bilinearly to its size."""
    import cv2

    (height, width), knot_count = image.shape[:2], maps.shape[2]
    lines = np.moveaxis(maps, 2, 0).reshape(knot_count * 12, -1)
    full_width_maps = cv2.resize(lines, (width, len(lines)), interpolation=cv2.INTER_LINEAR)
    full_width_maps = full_width_maps.reshape(knot_count, 3, 4, width)
    position = np.clip((np.arange(height) + 0.5) * knot_count / height - 0.5, 0, knot_count - 1)
    output, kernel = np.empty((height, width, 3), np.float32), _get_compiled_kernel()
    band_height = max(1, _BAND_PIXELS // width)
    for top in range(0, height, band_height):
        rows = slice(top, top + band_height)
        kernel(
            full_width_maps,
            position[rows],
            np.ascontiguousarray(to_float(image[rows])),
            output[rows],
        )
    return output
