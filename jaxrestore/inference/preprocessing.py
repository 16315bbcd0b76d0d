"""Converts a user's image to a network's input and back: range, dtype, alpha and no-data."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float32, Shaped

from jaxrestore.errors import require
from jaxrestore.imaging.conversion import (
    check_float_range,
    from_float,
    get_max_value,
    split_alpha,
    to_float,
)
from jaxrestore.imaging.limits import check_image_size, check_output_size
from jaxrestore.imaging.resizing import repeat_pixels
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.inference.inpainting import fill_by_mirroring
from jaxrestore.inference.value_range import (
    ValueRange,
    estimate_integer_range,
    estimate_noise_margin,
    get_white_level,
    normalize_range,
)
from jaxrestore.weights.serialization import Weights

type Image = Shaped[np.ndarray, "h w *c"]
"""Of uint8, uint16 or floats. A masked array marks no-data values."""

_BYPASS_RAMP = 0.25
"""A pixel this far outside the model's range is returned unchanged; a nearer one is blended."""
_BAND_PIXELS = 1 << 20


@dataclasses.dataclass(frozen=True)
class PreprocessedImage:
    """An image as a model takes it, and what `postprocess` needs to undo that."""

    original: Image
    color: ImageArray
    """Without alpha, no-data values and values outside the model's range."""
    alpha: ImageArray | None
    white_level: float
    """The fraction of the range of `color`'s dtype that is white."""
    normalized_range: ValueRange | None
    """The range that was mapped to [0, 1], if `color` was rescaled."""
    nodata: Bool[np.ndarray, "h w"] | None
    excess: FloatImage | None
    """What was clipped from `color`."""
    bypass_weight: Float32[np.ndarray, "h w 1"] | None
    """How much of each original pixel replaces the model's result."""


def _check_image(image: Image, scale: int) -> None:
    require(
        image.dtype in (np.uint8, np.uint16) or image.dtype.kind == "f",
        f"expected an image of uint8, uint16 or floats, got {image.dtype}",
    )
    require(
        image.ndim in (2, 3) and image.size,
        f"expected an image of shape (height, width[, channels]), got {image.shape}",
    )
    height, width = image.shape[:2]
    check_image_size(width, height, "the image")
    check_output_size(width, height, scale, "the image")


def preprocess(
    image: Image, models: Sequence[Weights], value_range: ValueRange | None, is_video: bool
) -> PreprocessedImage:
    """Prepares `image` for `models`, which run in order.

    Args:
        value_range: Black and white in the units of `image`. None is [0, 1] for floats, and is
            estimated for the integers of a still image.
        is_video: Whether `image` is one of a sequence, which must all be treated alike.

    Raises:
        InputError: If the dtype, shape, size or values of `image` are not supported.
    """
    _check_image(image, math.prod(weights.config.scale for weights in models))
    channel_count, tasks = models[0].config.in_channels, [weights.task for weights in models]
    masked = np.atleast_3d(image)
    color, alpha = np.asarray(masked), None
    if color.shape[2] != channel_count:
        color, alpha = split_alpha(color)
    require(
        color.shape[2] == channel_count or (color.shape[2], channel_count) == (1, 3),
        f"this model takes {channel_count} channels, last, but the image's shape is {image.shape}",
    )
    masked = masked[..., : color.shape[2]]
    nodata = np.ma.getmaskarray(masked).any(2) if np.ma.is_masked(masked) else None
    if value_range is None:
        check_float_range(np.ma.filled(image, 0), "the image")
        value_range = (0, get_max_value(color.dtype))
        if not is_video:
            value_range = estimate_integer_range(masked, tasks)

    black, white = value_range
    needs_rescaling = black != 0 or white > get_max_value(color.dtype)
    white_level = 1 if needs_rescaling else get_white_level(white, color.dtype)
    if needs_rescaling:
        color = normalize_range(color, value_range)

    hidden = [] if nodata is None else [nodata]
    if alpha is not None and not alpha.all():
        hidden.append(alpha[..., 0] == 0)
    excess = bypass_weight = None
    if color.dtype.kind == "f" and not (color.min() >= 0 and color.max() <= 1):
        with np.errstate(all="ignore"):
            color = to_float(color)
            # A denoiser must see noise that overshoots the range, in order to remove it.
            margin = estimate_noise_margin(color) if tasks[0] in ("denoise", "other") else 0
            clipped = color.clip(-margin, 1 + margin)
            excess = color - clipped
        color = clipped
        # A video's range is bounded, and its out-of-gamut colours are part of the scene.
        if not is_video:
            excess = np.nan_to_num(excess, copy=False, nan=1).clip(-1, 1)
            bypass_weight = (abs(excess).max(2, keepdims=True) / _BYPASS_RAMP).clip(0, 1)
            hidden.append(bypass_weight[..., 0] == 1)
    if hidden and (is_hidden := np.logical_or.reduce(hidden)).any():
        color = fill_by_mirroring(color, ~is_hidden)
    normalized_range = value_range if needs_rescaling else None
    return PreprocessedImage(
        image, color, alpha, white_level, normalized_range, nodata, excess, bypass_weight
    )


def _quantize(output: FloatImage, dtype: np.dtype) -> ImageArray:
    """`from_float` in bands of rows, which avoids a second float copy of a large output."""
    result, band_height = np.empty(output.shape, dtype), max(1, _BAND_PIXELS // output.shape[1])
    for top in range(0, len(output), band_height):
        result[top : top + band_height] = from_float(output[top : top + band_height], dtype)
    return result


def _convert_to_original_units(
    image: PreprocessedImage, output: FloatImage, clip: bool
) -> ImageArray:
    dtype = image.original.dtype
    if image.normalized_range:
        black, white = image.normalized_range
        output = (output.clip(0, 1) if clip else output) * (white - black) + black
        if dtype.kind != "f":
            return _quantize(output / np.iinfo(dtype).max, dtype)
    elif clip or dtype.kind != "f":
        return _quantize(output, dtype)
    return output.astype(dtype)


def postprocess(
    image: PreprocessedImage, output: FloatImage, alpha: ImageArray | None, clip: bool
) -> Image:
    """Returns a model's `output` for `image.color` as the same kind of array as the original.

    Args:
        alpha: `image.alpha` at the size of `output`.
        clip: Whether floats are clipped to the range. Integers always are, to their dtype's.
    """
    scale = len(output) // len(image.color)
    original = np.asarray(np.atleast_3d(image.original))[..., : image.color.shape[2]]
    has_same_channels = output.shape[2] == original.shape[2]
    if image.excess is not None and has_same_channels:
        output = output + repeat_pixels(image.excess, scale)
    clip = clip and original.dtype.kind == "f"
    result = _convert_to_original_units(image, output, clip)

    def copy_pixels(source: ImageArray, where: np.ndarray) -> None:
        source = source if has_same_channels else source[..., :1]
        np.copyto(result, repeat_pixels(source, scale), where=repeat_pixels(where, scale))

    if image.bypass_weight is not None and has_same_channels:
        bypassed = original.clip(*(image.normalized_range or (0, 1))) if clip else original
        weight = repeat_pixels(image.bypass_weight, scale)
        on_ramp = (weight[..., 0] > 0) & (weight[..., 0] < 1)
        weight, source = weight[on_ramp], repeat_pixels(bypassed, scale)[on_ramp]
        result[on_ramp] = (1 - weight) * result[on_ramp] + weight * source
        copy_pixels(bypassed, image.bypass_weight == 1)
    if image.nodata is not None:
        copy_pixels(original, image.nodata[..., None])
    if alpha is not None:
        if scale == 1 and has_same_channels and not alpha.all():
            copy_pixels(original, alpha == 0)
        result = np.concatenate([result, alpha], 2)
    if np.ma.isMaskedArray(image.original):
        nodata = False if image.nodata is None else repeat_pixels(image.nodata[..., None], scale)
        result = np.ma.masked_array(result, np.broadcast_to(nodata, result.shape).copy())
    return result[..., 0] if image.original.ndim == 2 and result.shape[2] == 1 else result
