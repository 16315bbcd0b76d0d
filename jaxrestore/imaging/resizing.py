"""Resampling with bicubic and other filters."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from jaxrestore.imaging.padding import crop_to_multiple
from jaxrestore.imaging.types import ImageArray

ResamplingFilter = Literal["bicubic", "bilinear", "box", "lanczos"]

_CUBIC_RADIUS = 2
_LANCZOS_RADIUS = 3


def cubic_kernel(distance: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Returns the weight of Keys' cubic filter (a = -0.5) at each `distance`, in pixels."""
    x = np.abs(distance)
    inner = 1.5 * x**3 - 2.5 * x**2 + 1
    outer = -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2
    return np.where(x <= 1, inner, np.where(x <= _CUBIC_RADIUS, outer, 0))


_RADIUS_AND_KERNEL: dict[ResamplingFilter, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "bicubic": (_CUBIC_RADIUS, cubic_kernel),
    "bilinear": (1, lambda x: np.maximum(0, 1 - np.abs(x))),
    "box": (0.5, lambda x: np.where(np.abs(x) <= 0.5, 1.0, 0.0)),
    "lanczos": (
        _LANCZOS_RADIUS,
        lambda x: np.sinc(x) * np.sinc(x / _LANCZOS_RADIUS) * (np.abs(x) < _LANCZOS_RADIUS),
    ),
}


def _resample_rows(
    image: ImageArray, output_height: int, filter_name: ResamplingFilter
) -> ImageArray:
    radius, kernel = _RADIUS_AND_KERNEL[filter_name]
    height = len(image)
    stride = height / output_height
    filter_scale = max(stride, 1)  # A wider filter antialiases when downscaling.
    centers = (np.arange(output_height) + 0.5) * stride - 0.5
    first_taps = np.floor(centers - radius * filter_scale).astype(int)
    taps = first_taps[:, None] + np.arange(math.ceil(2 * radius * filter_scale) + 2)
    weights = kernel((taps - centers[:, None]) / filter_scale)
    weights /= weights.sum(1, keepdims=True)
    taps %= 2 * height
    taps = np.minimum(taps, 2 * height - 1 - taps)  # Reflected at the edges.
    result: Any = sum(
        weight[:, None, None] * image[rows] for weight, rows in zip(weights.T, taps.T, strict=True)
    )
    if image.dtype.kind != "f":
        result = np.clip(np.floor(result + 0.5), 0, np.iinfo(image.dtype).max)
    return result.astype(image.dtype)


def resample(
    image: ImageArray, height: int, width: int, filter_name: ResamplingFilter
) -> ImageArray:
    """Resizes `image` as `resize_bicubic` does, but with the filter `filter_name`."""
    transposed = _resample_rows(image, height, filter_name).swapaxes(0, 1)
    return _resample_rows(transposed, width, filter_name).swapaxes(0, 1)


def resize_bicubic(image: ImageArray, height: int, width: int) -> ImageArray:
    """Resizes `image` as MATLAB's imresize does, which made the super-resolution benchmarks.

    It antialiases, reflects at the edges, and rounds integers after each axis. None of our
    libraries does all three.
    """
    return resample(image, height, width, "bicubic")


def downscale_bicubic(image: ImageArray, scale: int) -> ImageArray:
    """Crops `image` to a multiple of `scale`, and divides its height and width by `scale`."""
    image = crop_to_multiple(image, scale)
    return resize_bicubic(image, image.shape[0] // scale, image.shape[1] // scale)


def resize_area(image: ImageArray, height: int, width: int) -> ImageArray:
    """Resizes `image` so that each output pixel is the mean of the area that it covers."""
    import cv2

    resized = cv2.resize(np.ascontiguousarray(image), (width, height), interpolation=cv2.INTER_AREA)
    return resized.reshape(height, width, -1)


def repeat_pixels(image: Any, scale: int) -> Any:
    """Upscales the first two axes of a NumPy or JAX array by nearest neighbour."""
    return image if scale == 1 else image.repeat(scale, 0).repeat(scale, 1)
