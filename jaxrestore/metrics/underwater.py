"""UIQM and UCIQE, the no-reference metrics of underwater images.

They reproduce the scripts behind PixMamba's tables. Comments mark where those scripts deviate from
the metrics' definitions.
"""

import math

import numpy as np
from einops import rearrange
from jaxtyping import Float

from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.padding import crop_to_multiple
from jaxrestore.imaging.types import ImageArray

_BLOCK_SIZE = 10
_TRIM_FRACTION = 0.1
_UICM_MEAN_WEIGHT, _UICM_DEVIATION_WEIGHT = -0.0268, 0.1586
_UISM_CHANNEL_WEIGHTS = 0.299, 0.587, 0.144  # The definition has 0.114 for blue.
_UICM_WEIGHT, _UISM_WEIGHT, _UICONM_WEIGHT = 0.0282, 0.2953, 3.5753

_UCIQE_CHROMA_WEIGHT, _UCIQE_CONTRAST_WEIGHT, _UCIQE_SATURATION_WEIGHT = 0.4680, 0.2745, 0.2576
_LIGHTNESS_BIN_COUNT = 65536
_DARK_QUANTILE, _BRIGHT_QUANTILE = 0.01, 0.99


def _convert_to_uint8(image: ImageArray) -> ImageArray:
    return image if image.dtype == np.uint8 else from_float(to_float(image), np.uint8)


def _compute_colorfulness(rgb: Float[np.ndarray, "3 h w"]) -> float:
    """Returns UICM, from the trimmed means and the variances of the two opponent channels."""
    red, green, blue = rgb.reshape(3, -1)
    pixel_count = red.size
    opponents = np.sort([red - green, (red + green) / 2 - blue])
    low_trim_count = math.ceil(_TRIM_FRACTION * pixel_count)
    high_trim_count = math.floor(_TRIM_FRACTION * pixel_count)
    kept_count = pixel_count - low_trim_count - high_trim_count
    # The scripts sum one value fewer than `kept_count`.
    kept = opponents[:, low_trim_count + 1 : pixel_count - high_trim_count]
    means = kept.sum(1) / max(kept_count, 1)
    variance = ((opponents - means[:, None]) ** 2).mean(1).sum()
    return _UICM_MEAN_WEIGHT * math.hypot(*means) + _UICM_DEVIATION_WEIGHT * math.sqrt(variance)


def _compute_block_extrema(
    planes: Float[np.ndarray, "c h w"],
) -> tuple[Float[np.ndarray, " blocks"], Float[np.ndarray, " blocks"]]:
    """Returns the minimum and the maximum of each complete block, over all channels."""
    cropped = crop_to_multiple(planes.transpose(1, 2, 0), _BLOCK_SIZE)
    blocks = rearrange(cropped, "(h i) (w j) c -> (h w) (i j c)", i=_BLOCK_SIZE, j=_BLOCK_SIZE)
    return blocks.min(1), blocks.max(1)


def _sum_block_sharpness(plane: Float[np.ndarray, "h w"]) -> float:
    import cv2

    dx = cv2.Sobel(plane, -1, 1, 0, borderType=cv2.BORDER_REPLICATE)
    dy = cv2.Sobel(plane, -1, 0, 1, borderType=cv2.BORDER_REPLICATE)
    # The scripts scale the gradient to a maximum of 255, which cancels in each ratio.
    edges = np.sqrt(dx * dx + dy * dy) * plane
    minima, maxima = _compute_block_extrema(edges[None])
    is_positive = minima > 0
    return float(2 * np.log(maxima[is_positive] / minima[is_positive]).sum())


def _sum_block_contrast(rgb: Float[np.ndarray, "3 h w"]) -> float:
    minima, maxima = _compute_block_extrema(rgb)
    has_contrast = maxima > minima
    contrast = (maxima - minima)[has_contrast] / (maxima + minima)[has_contrast]
    return float(-(contrast * np.log(contrast)).sum())


def uiqm(image: ImageArray) -> float:
    """Returns the Underwater Image Quality Measure. Higher is better.

    Args:
        image: (height, width, 3) RGB, which is quantized to 8 bits. If its height or width is
            less than 10, only the colorfulness term counts.
    """
    rgb = np.ascontiguousarray(_convert_to_uint8(image).transpose(2, 0, 1), np.float64)
    colorfulness_term = _UICM_WEIGHT * _compute_colorfulness(rgb)
    if min(image.shape[:2]) < _BLOCK_SIZE:
        return colorfulness_term
    # The scripts do not round this count, although they sum only complete blocks.
    block_count = rgb[0].size / _BLOCK_SIZE**2
    sharpness = sum(
        weight * _sum_block_sharpness(plane)
        for weight, plane in zip(_UISM_CHANNEL_WEIGHTS, rgb, strict=True)
    )
    block_terms = _UISM_WEIGHT * sharpness + _UICONM_WEIGHT * _sum_block_contrast(rgb)
    return float(colorfulness_term + block_terms / block_count)


def uciqe(image: ImageArray) -> float:
    """Returns the Underwater Color Image Quality Evaluation. Higher is better.

    Args:
        image: (height, width, 3) RGB, which is quantized to 8 bits.
    """
    import cv2

    # The scripts keep the offset of 128 that OpenCV's 8-bit Lab adds to a and b.
    lab = cv2.cvtColor(np.ascontiguousarray(_convert_to_uint8(image)), cv2.COLOR_RGB2LAB)
    lightness, a, b = lab.reshape(-1, 3).T / 255
    chroma = np.sqrt(a * a + b * b)
    chroma_deviation = math.sqrt(np.abs(1 - (chroma.mean() / chroma) ** 2).mean())
    saturation = (chroma / np.sqrt(chroma**2 + lightness**2)).mean()
    histogram, _ = np.histogram(lightness, _LIGHTNESS_BIN_COUNT)
    cdf = histogram.cumsum() / lightness.size
    dark_bin, bright_bin = np.argmax(cdf > _DARK_QUANTILE), np.argmax(cdf >= _BRIGHT_QUANTILE)
    contrast = (bright_bin - dark_bin) / (_LIGHTNESS_BIN_COUNT - 1)
    return float(
        _UCIQE_CHROMA_WEIGHT * chroma_deviation
        + _UCIQE_CONTRAST_WEIGHT * contrast
        + _UCIQE_SATURATION_WEIGHT * saturation
    )
