"""Haze from the atmospheric scattering model, uniform or over a synthetic depth map."""

import numpy as np

from jaxrestore.degradations.blur import apply_gaussian_blur
from jaxrestore.degradations.random_fields import (
    Rng,
    ScalarField,
    normalize_range,
    sample_smooth_field,
)
from jaxrestore.imaging.types import FloatImage

_UNIFORM_AIRLIGHT_RANGE = 0.7, 1
_MAX_VERTICAL_DEPTH_WEIGHT = 1.5
_ANCHOR_COUNT = 24
_POSITION_WEIGHT_RANGE = 3, 8
_COLOR_WEIGHT_RANGE = 2, 8
_COLOR_BLUR_SIGMA = 0.7
_DEPTH_SPAN_RANGE = 0.3, 1.8
_MAX_AIRLIGHT_DIMMING = 0.4
_TINT_PROBABILITY = 0.4
_TINT_SIGMA = 0.03
_METERED_BRIGHTNESS_RANGE = 1, 1.2
_MIN_METERED_EXPOSURE = 0.55
_EPSILON = 1e-6


def apply_uniform_haze(image: FloatImage, haze_density: float, rng: Rng) -> FloatImage:
    """Blends `image` with a random gray airlight, whose weight is `haze_density` in [0, 1]."""
    airlight = rng.uniform(*_UNIFORM_AIRLIGHT_RANGE)
    return image * (1 - haze_density) + airlight * haze_density


def _synthesize_depth_map(image: FloatImage, rng: Rng) -> ScalarField:
    """Returns depths in [0, 1] that tend to increase upward and to change at the image's edges."""
    height, width = image.shape[:2]
    elevation = np.linspace(1, 0, height, dtype=np.float32)[:, None, None]
    vertical_depth = rng.uniform(0, _MAX_VERTICAL_DEPTH_WEIGHT) * elevation
    depth = vertical_depth + rng.random() * sample_smooth_field(image.shape, rng)
    # Each pixel averages the depths of the anchor pixels that are close in position and color.
    rows, columns = (rng.integers(size, size=_ANCHOR_COUNT) for size in (height, width))
    positions = np.moveaxis(np.indices((height, width), np.float32), 0, 2) / max(height, width)
    position_features = positions * rng.uniform(*_POSITION_WEIGHT_RANGE)
    colors = apply_gaussian_blur(image, _COLOR_BLUR_SIGMA)
    features = np.dstack([position_features, colors * rng.uniform(*_COLOR_WEIGHT_RANGE)])
    anchors = features[rows, columns]
    # The negative squared distance, up to a term that the softmax cancels.
    logits = 2 * features @ anchors.T - (anchors**2).sum(1)
    weights = np.exp(logits - logits.max(2, keepdims=True))
    return normalize_range(weights @ depth[rows, columns] / weights.sum(2, keepdims=True))


def apply_depth_haze(image: FloatImage, haze_density: float, rng: Rng) -> FloatImage:
    """Adds haze that thickens with a synthetic depth, and whose airlight may be slightly tinted.

    `haze_density`, in [0, 1], is the weight of the airlight at the middle of the depth range.
    """
    depth = 1 + rng.uniform(*_DEPTH_SPAN_RANGE) * (_synthesize_depth_map(image, rng) - 0.5)
    transmission = (1 - haze_density) ** depth
    tint = rng.normal(0, _TINT_SIGMA, image.shape[2]) * (rng.random() < _TINT_PROBABILITY)
    airlight = np.clip(1 - _MAX_AIRLIGHT_DIMMING * rng.random() ** 2 + tint, 0, 1)
    return np.asarray(image * transmission + airlight * (1 - transmission), np.float32)


def apply_auto_exposure(hazy: FloatImage, clear: FloatImage, rng: Rng) -> FloatImage:
    """Darkens `hazy` until its mean is a little above that of `clear`, by under one stop."""
    exposure = rng.uniform(*_METERED_BRIGHTNESS_RANGE) * clear.mean() / (hazy.mean() + _EPSILON)
    return hazy * np.float32(np.clip(exposure, _MIN_METERED_EXPOSURE, 1))
