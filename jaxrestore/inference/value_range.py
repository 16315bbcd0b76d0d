"""Decides which values of an image are black and white, and the gain that a network gets."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrestore.imaging.conversion import (
    estimate_white_level,
    get_max_value,
    subsample_pixels,
    to_float,
)
from jaxrestore.imaging.resizing import repeat_pixels
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.weights.serialization import Weights

type ValueRange = tuple[float, float]
"""The values of black and white, in the array's own units."""

COLOR_TASKS = ("dehaze", "underwater")
"""Tasks whose correction depends on the brightness and colour of the whole scene."""

_UINT8_TO_UINT16 = 257
_SATURATED_14_BIT = range(255 << 6, 1 << 14)
_MIN_UNIT_FRACTION = 0.1
"""A float image with this fraction of its values strictly inside (0, 1) has white at 1."""
_OUTLIER_IQRS = 10
_NOISE_SIGMAS = 8
_MIN_NOISE_MARGIN = 0.1
_MEDIAN_DIFFERENCE_PER_SIGMA = 0.6745 * math.sqrt(2)


def _sample_valid_values(image: ImageArray) -> Float[np.ndarray, " n"]:
    values = np.ma.compressed(subsample_pixels(image)).astype(np.float64)
    return values[np.isfinite(values)]


def estimate_noise_margin(image: ImageArray, white: float = 1) -> float:
    """Returns how far noise can take `image` outside [0, `white`], as a fraction of `white`."""
    differences = _sample_valid_values(
        subsample_pixels(image[:, 1:]) - subsample_pixels(image[:, :-1])
    )
    sigma = np.median(abs(differences)) / _MEDIAN_DIFFERENCE_PER_SIGMA if differences.size else 0
    return float(np.clip(_NOISE_SIGMAS * sigma / white, _MIN_NOISE_MARGIN, 3))


def _round_up_to_power_of_two(value: float) -> float:
    return 2.0 ** min(math.ceil(math.log2(value)), 127)


def estimate_float_range(image: ImageArray) -> ValueRange:
    """Estimates the range of a float image that declares none, ignoring masked values.

    Highlights, hot pixels and undeclared no-data values do not affect the result. White is 1 or
    a larger power of two, so that scaling by it is exact. Black is 0 unless the data is signed.
    """
    values = _sample_valid_values(image)
    if not values.size:
        return (0, 1)
    is_unit = np.mean((values > 0) & (values < 1)) >= _MIN_UNIT_FRACTION
    if is_unit:
        values = values[abs(values) <= 1]
    else:
        # Each distinct value counts once, so a large constant region cannot move the quartiles.
        lower, upper = np.quantile(np.unique(values), [0.25, 0.75])
        fence = _OUTLIER_IQRS * (upper - lower)
        values = values[(values >= lower - fence) & (values <= upper + fence)]
    low, first_decile, high = np.quantile(values, [0.001, 0.1, 0.999])
    white = _round_up_to_power_of_two(max(high, 1))
    with np.errstate(all="ignore"):
        is_signed = first_decile < -white * estimate_noise_margin(image, white) / 2
    return (-_round_up_to_power_of_two(-low) if is_signed else 0, white)


def estimate_integer_range(image: ImageArray, tasks: Collection[str]) -> ValueRange:
    """Detects a sensor's 8 to 14 bits in a uint16 `image` that declares no range.

    Any other image has the full range of its dtype, as has every image if all `tasks` are
    "other", since such a model may measure brightness itself.
    """
    full_range = (0, get_max_value(image.dtype))
    if image.dtype != np.uint16 or set(tasks) == {"other"}:
        return full_range
    values = _sample_valid_values(image)
    if not (values % _UINT8_TO_UINT16).any():  # Expanded from 8 bits.
        return full_range
    bit_count = max(8, int(np.quantile(values, 0.999, method="lower")).bit_length())
    # A peak of 13 or 14 bits is as likely a dark exposure, which a colour correction must be
    # shown as dark. Only saturation at 14 bits tells them apart.
    may_be_dark = any(task in COLOR_TASKS for task in tasks) and bit_count > 12
    if bit_count > 14 or (may_be_dark and int(image.max()) not in _SATURATED_14_BIT):
        return full_range
    return (0, 2**bit_count - 1)


def get_file_range(color: ImageArray, bit_depth: int | None) -> ValueRange | None:
    """Returns the range of a file's `color` channels, given the `bit_depth` that it declares.

    The result is None for integers that declare nothing; see `estimate_integer_range`.
    """
    if color.dtype.kind == "f":
        return estimate_float_range(color)
    return (0, 2 ** min(bit_depth, 16) - 1) if color.dtype == np.uint16 and bit_depth else None


def estimate_video_range(
    frames: Iterable[ImageArray], models: Sequence[Weights]
) -> ValueRange | None:
    """Returns one range for a whole video, or None for the full range that it declares.

    Only a denoiser has a dark video amplified, so `frames` is not read for any other task.
    """
    # A chain shares the range, and a colour correction must see the true exposure.
    tasks = {weights.task for weights in models}
    if "denoise" not in tasks or tasks & {*COLOR_TASKS, "other"}:
        return None
    white = 0.0
    for frame in frames:
        white_level = float(estimate_white_level(frame[..., :3]))
        if white_level == 1:
            return None
        white = max(white, white_level * get_max_value(frame.dtype))
    return (0, white) if white else None


def normalize_range(color: ImageArray, value_range: ValueRange) -> FloatImage:
    """Returns `color` as float32 with `value_range` mapped to [0, 1], unclipped."""
    black, white = value_range
    wide_dtype = np.promote_types(color.dtype, np.float32)
    with np.errstate(over="ignore"):
        return ((color.astype(wide_dtype) - black) / (white - black)).astype(np.float32)


def get_white_level(white: float, dtype: np.dtype) -> float:
    """Returns `white` as a fraction of the range of `dtype`: 1/16 for 4095 in uint16."""
    return (int(white) + 1) / 2**16 if dtype == np.uint16 else white / get_max_value(dtype)


def compute_gain(image: ImageArray, weights: Weights, white_level: float, is_video: bool) -> Any:
    """Returns the factor, at least 1, that brings `image` to the range of the training images.

    `white_level` is the fraction of the dtype's range that is white. A denoiser also has a dark
    still image amplified. `image` may be a traced JAX array.
    """
    if weights.task == "denoise" and not is_video:
        return (weights.white_level / estimate_white_level(image)).clip(1)
    return max(weights.white_level / white_level, 1)


def apply_gain(image: ImageArray, gain: Any) -> FloatImage:
    """Returns `image` as floats, multiplied by `gain` and clipped to [-1, 1]."""
    return (to_float(image) * gain).clip(-1, 1)


def remove_gain(output: FloatImage, image: ImageArray, gain: Any, clip: bool) -> FloatImage:
    """Divides the network's `output` for `apply_gain(image, gain)` by `gain`.

    The highlights that `apply_gain` clipped are added back, unless the network removed most of
    one, as it does a hot pixel. With `clip`, other values stay within the amplified range.
    """
    original, output, limit = to_float(image), output / gain, 1 / gain
    if image.dtype == np.uint16:  # 12 bits end at 4095, not at 65535 / 16.
        limit = (65536 * limit - 1) / 65535
    output = output.clip(0, limit) if clip else output
    if output.shape[2] != original.shape[2]:
        return output
    scale = output.shape[0] // original.shape[0]
    highlight_weight = (4 * abs(output) / limit - 2).clip(0, 1)
    excess = repeat_pixels(original - original.clip(-limit, limit), scale)
    return output + highlight_weight * excess
