"""Augmentations that change the target too, to cover content that photo datasets lack."""

import cv2
import numpy as np

from jaxrestore.degradations.blur import apply_gaussian_blur
from jaxrestore.degradations.random_fields import Rng
from jaxrestore.imaging.types import FloatImage

_SQRT_CONTRAST_RANGE = 0, 1.6
_MEAN_COLOR_RANGE = -0.4, 1.4

_EPSILON = 1e-6
_FADED_BLACK_RANGE = 0, 0.2
_FADED_BLACK_TINT_SIGMA = 0.015
_FADED_WHITE_RANGE = 0.7, 1.1

_ZOOM_PROBABILITY = 0.75
_LOG2_ZOOM_RANGE = 0, 2
_EXPOSURE_RANGE = 0.3, 1.5
"""A draw above 1 leaves the exposure unchanged."""

_STAR_LOG10_DENSITY_RANGE = -3, -1.8
_STAR_SIGMA_RANGE = 0.6, 1.4
_STAR_COLOR_RANGE = 0.75, 1
_STAR_LOG10_BRIGHTNESS_RANGE = -1.4, 0.1
_SKY_BLUR_SIGMA = 4
_MAX_SKY_BRIGHTNESS = 0.3

_REGION_BOUND_RANGE = -0.5, 1.5
"""Relative to the patch. Bounds often fall outside it, so that the region reaches its edge."""
_FRAME_PROBABILITY = 0.25
_MIN_FRAME_INTERIOR_FRACTION = 0.15


def randomize_colors(clean: FloatImage, rng: Rng) -> FloatImage:
    """Returns `clean` with a random contrast and mean color, which often saturate it."""
    contrast = rng.uniform(*_SQRT_CONTRAST_RANGE) ** 2
    mean_color = rng.uniform(*_MEAN_COLOR_RANGE, clean.shape[2])
    return np.clip((clean - clean.mean((0, 1))) * contrast + mean_color, 0, 1).astype(np.float32)


def fade_colors(clean: FloatImage, rng: Rng) -> FloatImage:
    """Returns `clean` with a lifted, slightly tinted black and a random white, like a film scan."""
    tint = rng.normal(0, _FADED_BLACK_TINT_SIGMA, clean.shape[2])
    darkest = np.maximum(rng.uniform(*_FADED_BLACK_RANGE), clean.min()) + tint
    normalized = (clean - clean.min()) / max(1 - clean.min(), _EPSILON)
    faded = darkest + normalized * (rng.uniform(*_FADED_WHITE_RANGE) - darkest)
    return np.asarray(faded.clip(0, 1), np.float32)


def simulate_camera_softness(clean: FloatImage, rng: Rng) -> FloatImage:
    """Returns a randomly upscaled and darkened crop of `clean`, of the same shape.

    At a sensor's full resolution photos are softer than web images, and noisy ones are darker.
    """
    zoom = 2 ** rng.uniform(*_LOG2_ZOOM_RANGE) if rng.random() < _ZOOM_PROBABILITY else 1
    height, width = clean.shape[:2]
    crop = clean[: round(height / zoom), : round(width / zoom)]
    upscaled = cv2.resize(crop, (width, height), interpolation=cv2.INTER_CUBIC).reshape(clean.shape)
    exposure = np.float32(min(1, rng.uniform(*_EXPOSURE_RANGE)))
    return np.clip(upscaled, 0, 1) * exposure


def synthesize_night_sky(clean: FloatImage, rng: Rng) -> FloatImage:
    """Returns stars, most of them faint, over a dark and blurred copy of `clean`.

    Unlike a hot pixel, a star covers several pixels.
    """
    height, width, channels = clean.shape
    count = 1 + int(height * width * 10 ** rng.uniform(*_STAR_LOG10_DENSITY_RANGE))
    sigma = rng.uniform(*_STAR_SIGMA_RANGE)
    rows, columns = (rng.integers(size, size=count) for size in (height, width))
    colors = rng.uniform(*_STAR_COLOR_RANGE, (count, channels))
    points = np.zeros_like(clean)
    points[rows, columns] = colors * 10 ** rng.uniform(*_STAR_LOG10_BRIGHTNESS_RANGE, (count, 1))
    sky = apply_gaussian_blur(clean, _SKY_BLUR_SIGMA) * rng.uniform(0, _MAX_SKY_BRIGHTNESS)
    # The factor restores the peak value that the blur lowers.
    stars = apply_gaussian_blur(points, sigma) * (2 * np.pi * sigma**2)
    return (sky + stars).clip(0, 1)


def _sample_interval(size: int, rng: Rng) -> slice:
    """Returns a slice of `range(size)` that is not empty."""
    start, stop = np.sort(rng.uniform(*_REGION_BOUND_RANGE, 2)).clip(0, 1) * size
    return slice(min(int(start), size - 1), max(int(stop), int(start) + 1))


def add_flat_region(
    image: FloatImage, target: FloatImage, rng: Rng
) -> tuple[FloatImage, FloatImage]:
    """Fills the same rectangle or frame of `image` and `target` with one color, and returns both.

    This imitates letterboxes and clipped highlights. `target` may be larger by an integer factor.
    """
    height, width, channels = image.shape
    mask = np.zeros((height, width), bool)
    mask[_sample_interval(height, rng), _sample_interval(width, rng)] = True
    if rng.random() < _FRAME_PROBABILITY and mask.mean() > _MIN_FRAME_INTERIOR_FRACTION:
        mask = ~mask
    # Black and white are each twice as likely as a random gray or a random color.
    colors = 0, 0, 1, 1, rng.random(), rng.random(channels)
    color = np.float32(colors[rng.integers(len(colors))])
    scale = len(target) // height
    target_mask = mask.repeat(scale, 0).repeat(scale, 1)
    return np.where(mask[..., None], color, image), np.where(target_mask[..., None], color, target)
