"""Conversion between image dtypes and between channel counts."""

from typing import Any

import numpy as np

from jaxrestore.errors import require
from jaxrestore.imaging.types import FloatImage, ImageArray

_MIN_FLOAT, _MAX_FLOAT = -3, 4
"""Unclipped noise reaches outside [0, 1], but never this far."""
_SAMPLES_PER_AXIS = 256
_WHITE_PERMILLE = 999
_WHITE_LEVELS = 0.5 ** np.arange(40, dtype=np.float32)
_BT601_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


def get_max_value(dtype: np.dtype) -> int:
    """Returns the value of white: the largest of an integer `dtype`, or 1 for floats."""
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def check_float_range(image: ImageArray, name: object) -> None:
    """Raises InputError if the float `image` called `name` is not finite or far outside [0, 1]."""
    if image.dtype.kind != "f":
        return
    low, high = float(image.min()), float(image.max())
    require(np.isfinite([low, high]).all(), f"{name} contains NaN or infinity")
    require(
        low > _MIN_FLOAT and high < _MAX_FLOAT,
        f"floats must be in [0, 1], but those of {name} span {low:g} to {high:g};"
        " divide by 255, or by the value of white",
    )


def subsample_pixels(image: ImageArray) -> ImageArray:
    """Returns a regular grid of a few hundred pixels of `image` along each axis."""
    # Odd strides include every site of a sensor's mosaic.
    # The sizes are symbolic in an ONNX export, so they support only arithmetic.
    row_stride, column_stride = (size // _SAMPLES_PER_AXIS // 2 * 2 + 1 for size in image.shape[:2])
    return image[::row_stride, ::column_stride]


def estimate_white_level(image: ImageArray) -> Any:
    """Returns the smallest power of two, up to 1, above all but a thousandth of the values.

    `image` may be a traced JAX array. The result for a black image is 1/256.
    """
    xp = image.__array_namespace__()
    values = abs(to_float(subsample_pixels(image))).ravel()
    # A mask selects the quantile, because JAX cannot index an array whose size is symbolic.
    is_inlier = xp.arange(values.size) <= _WHITE_PERMILLE * (values.size - 1) // 1000
    peak = xp.sort(values).max(where=is_inlier, initial=0)
    peak = xp.where(peak > 0, peak, 1 / 256)
    return xp.where(peak <= _WHITE_LEVELS, _WHITE_LEVELS, 1).min()


def to_float(image: ImageArray, dtype: Any = np.float32) -> FloatImage:
    """Returns `image` as floats of `dtype`, with an integer's largest value mapped to 1."""
    if image.dtype.kind == "f":
        return image.astype(dtype, copy=False)
    return np.divide(image, np.iinfo(image.dtype).max, dtype=dtype)


def from_float(image: FloatImage, dtype: Any) -> ImageArray:
    """Clips `image` to [0, 1] and converts it to `dtype`, rounding to the nearest integer."""
    clipped = np.clip(image, 0, 1)
    if np.dtype(dtype).kind != "f":
        clipped *= np.iinfo(dtype).max
        np.rint(clipped, out=clipped)
    return clipped.astype(dtype, copy=False)


def split_alpha(image: ImageArray) -> tuple[ImageArray, ImageArray | None]:
    """Returns the colour and the alpha of an image of 2 or 4 channels, or else (image, None)."""
    return (image[..., :-1], image[..., -1:]) if image.shape[2] in (2, 4) else (image, None)


def to_rgb(image: ImageArray) -> ImageArray:
    """Returns `image` without alpha, and with a gray channel repeated three times."""
    color, _ = split_alpha(image)
    return np.repeat(color, 3, 2) if color.shape[2] == 1 else color


def convert_channels(image: ImageArray, channels: int, name: object) -> ImageArray:
    """Returns `image` with `channels` channels, dropping alpha and converting gray or RGB.

    Raises InputError, naming `name`, if no such conversion gives that many.
    """
    if image.shape[2] == channels:
        return image
    check_channels(image.shape[2], image.shape[2] in (2, 4), channels, name)
    color, _ = split_alpha(image)
    if channels == 3:
        return to_rgb(color)
    if color.shape[2] == 1:
        return color
    gray = to_float(color) @ _BT601_LUMA
    return gray if image.dtype.kind == "f" else from_float(gray, image.dtype)


def check_channels(actual: int, has_alpha: bool, expected: int, name: object) -> None:
    """Raises InputError if `convert_channels` cannot turn `actual` channels into `expected`."""
    require(
        actual == expected or {actual - has_alpha, expected} <= {1, 3},
        f"{name} has {actual} channels, counted along its last axis, and the model takes"
        f" {expected}; to train on such images, set --model.in-channels {actual}",
    )


def invert_first_channel(image: ImageArray) -> ImageArray:
    """Returns a copy of a gray `image` with black and white exchanged, and alpha unchanged."""
    inverted = image.copy()
    inverted[..., 0] = get_max_value(image.dtype) - image[..., 0]
    return inverted
