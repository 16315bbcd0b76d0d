"""Limits a dehazer's correction by a measured estimate of the haze.

Haze adds light to every pixel, so the darkest value of an image bounds the amount of haze in it.
A network alone can mistake a faded or low-contrast scene for haze, and darken it. It also sees only
a downscaled copy, in which small dark details are averaged away.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrestore.hyperparameters import PixMambaHyperparameters
from jaxrestore.imaging.conversion import subsample_pixels, to_float
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.plugins import ModelConfig

_MAX_CORRECTION_WITHOUT_HAZE = 0.03
"""A root mean square, which equals a PSNR of 30.5 dB."""
_CORRECTION_PER_HAZE = 4
"""The slope of the limit above the threshold. It is finite so that a video does not flicker."""
_OUTLIER_FRACTION = 1e-4
_SIZE_PER_MARGIN = 50
"""The outermost pixels are ignored, because scans often have a dark edge."""
_EPSILON = 1e-12


def get_haze_threshold(config: ModelConfig) -> float | None:
    """Returns the darkest value up to which an image may be clear, if `config` has one."""
    return config.haze_threshold if isinstance(config, PixMambaHyperparameters) else None


def measure_darkest_value(image: ImageArray) -> float:
    """Returns the lowest channel value in a sample of `image`, ignoring isolated outliers."""
    top, left = (size // _SIZE_PER_MARGIN for size in image.shape[:2])
    interior = image[top : len(image) - top, left : image.shape[1] - left]
    values = to_float(subsample_pixels(interior)).min(2)
    return float(np.quantile(values, _OUTLIER_FRACTION, method="lower"))


def compute_allowed_strength(correction: Float[Any, "h w c"], haze: Any) -> Any:
    """Returns the fraction of `correction`, up to 1, that `haze` justifies.

    Args:
        correction: The output minus the input, of one image. It may be a traced JAX array.
        haze: A NumPy or JAX scalar: the input's darkest value minus the threshold.
    """
    limit = _MAX_CORRECTION_WITHOUT_HAZE + _CORRECTION_PER_HAZE * haze.clip(0)
    return (limit / ((correction * correction).mean() + _EPSILON) ** 0.5).clip(0, 1)


def limit_correction(image: ImageArray, output: FloatImage, haze: float) -> FloatImage:
    """Blends `output` toward `image`, whose darkest value is `haze` above the threshold."""
    correction = subsample_pixels(output).clip(0, 1) - to_float(subsample_pixels(image))
    strength = np.float32(compute_allowed_strength(correction, np.float32(haze)))
    if strength == 1:
        return output
    original = to_float(image)
    return original + strength * (output.clip(0, 1) - original)
