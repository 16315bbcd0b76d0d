"""Full-reference metrics, which compare an image with its ground truth.

The arguments `a` and `b` are (height, width, channels) arrays of uint8, uint16 or floats in [0, 1].
Every metric raises `InputError` if their shapes differ.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrestore.errors import require
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.types import FloatImage, ImageArray

_GAUSSIAN_RADIUS, _GAUSSIAN_SIGMA = 5, 1.5
_GAUSSIAN_OFFSETS = np.arange(-_GAUSSIAN_RADIUS, _GAUSSIAN_RADIUS + 1)
GAUSSIAN_TAPS = np.exp(-(_GAUSSIAN_OFFSETS**2) / (2 * _GAUSSIAN_SIGMA**2))
"""One axis of SSIM's 11x11 window."""
GAUSSIAN_TAPS /= GAUSSIAN_TAPS.sum()

_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2
_UNIFORM_WINDOW_SIZE = 7
_BT601_LUMA_WEIGHTS = np.array([[65.481], [128.553], [24.966]])
_BT601_BLACK_LEVEL = 16


def _convert_pair_to_float64(a: ImageArray, b: ImageArray) -> tuple[FloatImage, FloatImage]:
    require(a.shape == b.shape, f"the images must have one shape, got {a.shape} and {b.shape}")
    return to_float(a, np.float64), to_float(b, np.float64)


def luma(image: ImageArray) -> FloatImage:
    """Returns the (height, width, 1) Y channel of BT.601, in [16/255, 235/255] and not rounded.

    A gray `image` is treated as three equal channels.

    Raises:
        InputError: If `image` has neither 1 nor 3 channels.
    """
    height, width, channels = image.shape
    require(channels in (1, 3), f"luma requires an image with 1 or 3 channels, got {channels}")
    rgb = to_float(np.broadcast_to(image, (height, width, 3)), np.float64)
    return (rgb @ _BT601_LUMA_WEIGHTS + _BT601_BLACK_LEVEL) / 255


def mse(a: ImageArray, b: ImageArray) -> float:
    """Returns the mean squared error between `a` and `b`, on the scale [0, 1]."""
    a, b = _convert_pair_to_float64(a, b)
    return float(np.mean((a - b) ** 2))


def psnr(a: ImageArray, b: ImageArray) -> float:
    """Returns the peak signal-to-noise ratio in dB, which is infinite if `a` equals `b`."""
    error = mse(a, b)
    return -10 * math.log10(error) if error else math.inf


def compute_ssim_map(a: Any, b: Any, apply_window: Callable[[Any], Any]) -> Any:
    """Returns the SSIM at each pixel of the NumPy or JAX arrays `a` and `b`, which are in [0, 1].

    `apply_window` returns the local means of an array, and so determines the result's shape.
    """
    mean_a, mean_b = apply_window(a), apply_window(b)
    mean_product, squared_mean_sum = mean_a * mean_b, mean_a**2 + mean_b**2
    luminance_term = (2 * mean_product + _SSIM_C1) / (squared_mean_sum + _SSIM_C1)
    covariance = apply_window(a * b) - mean_product
    variance_sum = apply_window(a * a + b * b) - squared_mean_sum
    return luminance_term * ((2 * covariance + _SSIM_C2) / (variance_sum + _SSIM_C2))


def _compute_mean_ssim(
    a: ImageArray, b: ImageArray, apply_window: Callable[[FloatImage], FloatImage], border: int
) -> float:
    """Averages the SSIM map without `border` pixels at each edge. NaN if no pixel remains."""
    a, b = _convert_pair_to_float64(a, b)
    height, width = a.shape[:2]
    if min(height, width) <= 2 * border:
        return math.nan
    ssim_map = compute_ssim_map(a, b, apply_window)
    return float(ssim_map[border : height - border, border : width - border].mean())


def _apply_gaussian_window(image: FloatImage) -> FloatImage:
    import cv2

    filtered = cv2.sepFilter2D(
        image, -1, GAUSSIAN_TAPS, GAUSSIAN_TAPS, borderType=cv2.BORDER_REPLICATE
    )
    return filtered.reshape(image.shape)


def ssim_gaussian(a: ImageArray, b: ImageArray) -> float:
    """Returns the original SSIM of `a` and `b`, averaged over their channels.

    It uses every 11x11 Gaussian window that lies inside the image, and is NaN if there is none.
    """
    return _compute_mean_ssim(a, b, _apply_gaussian_window, _GAUSSIAN_RADIUS)


def ssim_eamamba(a: ImageArray, b: ImageArray) -> float:
    """Returns `ssim_gaussian` without five more pixels at each edge, as EAMamba's code does.

    It is NaN if the height or width of `a` and `b` is at most 20.
    """
    return _compute_mean_ssim(a, b, _apply_gaussian_window, 2 * _GAUSSIAN_RADIUS)


def ssim_matlab(a: ImageArray, b: ImageArray) -> float:
    """Returns MATLAB's `ssim(a, b)`, whose window also spans the channels and replicates edges."""
    from scipy.ndimage import correlate1d

    channel_filter = correlate1d(np.eye(a.shape[2]), GAUSSIAN_TAPS, mode="nearest")
    return _compute_mean_ssim(a, b, lambda image: _apply_gaussian_window(image) @ channel_filter, 0)


def ssim_uniform(a: ImageArray, b: ImageArray) -> float:
    """Returns scikit-image's default SSIM, with a 7x7 uniform window and sample variances.

    It is NaN if the height or width of `a` and `b` is less than 7.
    """
    from skimage.metrics import structural_similarity

    if min(a.shape[:2]) < _UNIFORM_WINDOW_SIZE:
        return math.nan
    a, b = _convert_pair_to_float64(a, b)
    return float(structural_similarity(a, b, data_range=1, channel_axis=2))
