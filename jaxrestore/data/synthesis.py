"""Synthesizes an input from a clean patch, as a `Degradation` config specifies."""

import numpy as np

from jaxrestore.config import Degradation
from jaxrestore.degradations import augmentation, blur, camera, haze, noise
from jaxrestore.degradations.random_fields import Rng, sample_smooth_field
from jaxrestore.errors import require
from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.resizing import resample, resize_bicubic
from jaxrestore.imaging.types import FloatImage
from jaxrestore.plugins import DegradationStep

_DIM_EXPOSURE_RANGE = 0.5, 1
_MIN_CAMERA_NOISE_FRACTION = 0.03
_NOISE_MASK_SLOPES = 1, 2, 50
"""From a gentle variation of the noise level to a sharp boundary."""
_NOISE_MASK_MIDPOINT = 0.7


def _sample_bernoulli(probability: float, rng: Rng) -> bool:
    """Does not advance `rng` when `probability` is 0, so later samples are unchanged."""
    return probability > 0 and rng.random() < probability


def _apply_haze_and_blur(image: FloatImage, config: Degradation, rng: Rng) -> FloatImage:
    if config.haze:
        has_depth = _sample_bernoulli(config.depth, rng)
        apply_haze = haze.apply_depth_haze if has_depth else haze.apply_uniform_haze
        hazy = apply_haze(image, rng.uniform(*config.haze), rng)
        is_metered = _sample_bernoulli(config.auto_exposure, rng)
        image = haze.apply_auto_exposure(hazy, image, rng) if is_metered else hazy
    if config.shake:
        image = blur.apply_motion_blur(image, rng.uniform(*config.shake), rng)
    if config.blur:
        image = blur.apply_gaussian_blur(image, rng.uniform(*config.blur))
    if config.downscale:
        factor, sizes = rng.uniform(*config.downscale), image.shape[:2]
        downscaled = resize_bicubic(image, *(max(1, round(size / factor)) for size in sizes))
        image = resize_bicubic(downscaled, *sizes)
    return image


def _add_noise(
    image: FloatImage,
    sigma_range: tuple[float, float],
    uneven_probability: float,
    is_camera: bool,
    rng: Rng,
) -> FloatImage:
    """`sigma_range` is on a scale of 255."""
    fraction = rng.random()
    if is_camera:  # Weak noise is far more common in photos.
        fraction = _MIN_CAMERA_NOISE_FRACTION + (1 - _MIN_CAMERA_NOISE_FRACTION) * fraction**2
    low, high = sigma_range
    sigma: FloatImage | np.float32 = np.float32((low + (high - low) * fraction) / 255)
    is_uneven = _sample_bernoulli(uneven_probability, rng)
    if is_uneven:
        slope = rng.choice(_NOISE_MASK_SLOPES).item()
        mask = slope * (sample_smooth_field(image.shape, rng) - 0.5) + _NOISE_MASK_MIDPOINT
        sigma = sigma * mask.clip(0, 1)
    if is_camera:
        return camera.add_camera_noise(image, sigma, rng)
    noisy = image + sigma * rng.standard_normal(image.shape, np.float32)
    return noisy.clip(0, 1) if is_uneven else noisy


def _downscale(image: FloatImage, config: Degradation, scale: int, rng: Rng) -> FloatImage:
    filter_count = len(config.resampling)
    filter_name = config.resampling[rng.integers(filter_count) if filter_count > 1 else 0]
    height, width = (size // scale for size in image.shape[:2])
    return to_float(resample(from_float(image, np.uint8), height, width, filter_name))


def _apply_steps(
    image: FloatImage, config: Degradation, rng: Rng, *, before_downscaling: bool
) -> FloatImage:
    for step in DegradationStep.parse_list(config.extra):
        if step.before_downscaling != before_downscaling:
            continue
        # The step gets a copy, since it may work in place and `image` may be the target.
        result = np.asarray(step(image.copy(), rng), np.float32)
        require(
            result.shape == image.shape,
            f"the degradation {step.kind} must keep the shape {image.shape}, got {result.shape}",
        )
        image = result
    return image


def apply_degradations(
    clean: FloatImage, config: Degradation, scale: int, rng: Rng
) -> tuple[FloatImage, FloatImage]:
    """Returns a degraded input and its target, which is `clean` after any augmentation.

    Args:
        clean: A patch of (height * scale, width * scale, channels). It is not modified.
        config: The degradations, with their ranges and probabilities.
        scale: The input is downscaled by this factor, to (height, width, channels).
        rng: The random generator.

    Raises:
        InputError: If a plugin's step changes the shape, or JPEG cannot encode the channels.
    """
    # vivid, untouched and camera advance `rng` even with a probability of 0.
    if rng.random() < config.vivid:
        clean = augmentation.randomize_colors(clean, rng)
    if _sample_bernoulli(config.stars, rng):
        clean = augmentation.synthesize_night_sky(clean, rng)
    is_faded = _sample_bernoulli(config.faded, rng)
    if is_faded:
        clean = augmentation.fade_colors(clean, rng)
    if rng.random() < config.untouched or is_faded:
        config = Degradation(dim=config.dim, flat=config.flat, hot=config.hot)
    jpeg_replaces_noise = _sample_bernoulli(config.jpeg_instead, rng)
    is_camera = rng.random() < config.camera and not jpeg_replaces_noise
    if is_camera:
        clean = augmentation.simulate_camera_softness(clean, rng)
    image = _apply_haze_and_blur(clean, config, rng)
    image = _apply_steps(image, config, rng, before_downscaling=True)
    if _sample_bernoulli(config.dim, rng):
        exposure = np.float32(rng.uniform(*_DIM_EXPOSURE_RANGE))
        image, clean = image * exposure, clean * exposure
    if scale > 1:
        image = _downscale(image, config, scale, rng)
    if config.noise and not jpeg_replaces_noise:
        image = _add_noise(image, config.noise, config.uneven, is_camera, rng)
    if _sample_bernoulli(config.hot, rng):
        image = noise.add_hot_pixels(image, rng)
    if _sample_bernoulli(config.flat, rng):
        image, clean = augmentation.add_flat_region(image, clean, rng)
    if config.jpeg and (jpeg_replaces_noise or not config.jpeg_instead):
        quality = int(rng.integers(*config.jpeg, endpoint=True))
        image = noise.apply_jpeg_compression(image, quality)
    return _apply_steps(image, config, rng, before_downscaling=False), clean
