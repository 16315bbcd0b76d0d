"""Gaussian, lens and camera-shake blur, and sharpening."""

import math

import cv2
import numpy as np
from jaxtyping import Float32

from jaxrestore.degradations.random_fields import Rng, sample_smooth_field
from jaxrestore.imaging.types import FloatImage

_LOG2_FALLOFF_EXPONENT_RANGE = 0, 2
_LENS_KERNEL_RADIUS_IN_SIGMAS = 3.5
_TRAJECTORY_POINT_COUNT = 128
_MAX_TRAJECTORY_ROUGHNESS = 3
_GAMMAS = 1, 2.2
_HIGHLIGHT_PROBABILITY = 0.3
_MAX_HIGHLIGHT_BOOST = 3
_PARALLAX_PROBABILITY = 0.3


def apply_gaussian_blur(image: FloatImage, sigma: float) -> FloatImage:
    """Returns `image` blurred with a standard deviation of `sigma` pixels, which may be 0."""
    return cv2.GaussianBlur(image, (0, 0), sigma).reshape(image.shape) if sigma > 0 else image


def apply_unsharp_mask(image: FloatImage, amount: float, sigma: float) -> FloatImage:
    """Adds `amount` times the detail that a Gaussian blur of `sigma` pixels would remove."""
    return image + amount * (image - apply_gaussian_blur(image, sigma))


def sample_lens_kernel(sigma: float, axis_ratio: float, rng: Rng) -> Float32[np.ndarray, "k k"]:
    """Returns an elliptical kernel of random orientation and falloff, with a sum of 1.

    It is exp(-r ** p). The exponent p is 1 for a sharp core with a wide halo, 2 for a Gaussian,
    and 4 for nearly a disk.

    Args:
        sigma: The geometric mean of the standard deviations along the two axes, in pixels.
        axis_ratio: The ratio of the major axis to the minor one.
        rng: The random generator.
    """
    exponent, angle = 2 ** rng.uniform(*_LOG2_FALLOFF_EXPONENT_RANGE), rng.uniform(0, np.pi)
    stretch = math.sqrt(axis_ratio)
    radius = math.ceil(_LENS_KERNEL_RADIUS_IN_SIGMAS * sigma * stretch)
    grid = np.arange(-radius, radius + 1)
    positions = (grid + 1j * grid[:, None]) * np.exp(1j * angle)
    distances = np.hypot(positions.real / stretch, positions.imag * stretch)
    unit_sigma = math.sqrt(math.gamma(4 / exponent) / math.gamma(2 / exponent) / 2)
    kernel = np.exp(-((distances * unit_sigma / sigma) ** exponent))
    return np.asarray(kernel / kernel.sum(), np.float32)


def apply_lens_blur(image: FloatImage, sigma: float, axis_ratio: float, rng: Rng) -> FloatImage:
    """Returns `image` convolved with `sample_lens_kernel`, for a gamma of either 1 or 2.2."""
    if sigma == 0:
        return image
    kernel, gamma = sample_lens_kernel(sigma, axis_ratio, rng), np.float32(rng.choice(_GAMMAS))
    blurred = cv2.filter2D(image.clip(0) ** gamma, -1, kernel).reshape(image.shape)
    return blurred.clip(0) ** (1 / gamma)


def sample_motion_kernel(length: float, angle: float, rng: Rng) -> Float32[np.ndarray, "k k"]:
    """Returns the kernel of a random camera trajectory, with a sum of 1 and a central centroid.

    Args:
        length: The length of the trajectory, in pixels.
        angle: Its mean direction, in radians. Its direction and log speed follow random walks.
        rng: The random generator.
    """
    increments = rng.standard_normal((2, _TRAJECTORY_POINT_COUNT))
    walks = increments.cumsum(1) / _TRAJECTORY_POINT_COUNT**0.5
    centered_walks = walks - walks.mean(1, keepdims=True)
    angle_offset, log_speed = centered_walks * _MAX_TRAJECTORY_ROUGHNESS * rng.random() ** 3
    # Positions are complex numbers: x + iy.
    steps = np.exp(log_speed / 2 + 1j * (angle + angle_offset))
    trajectory = (steps * length / np.abs(steps).sum()).cumsum()
    trajectory -= trajectory.mean()
    radius = int(np.abs(trajectory).max()) + 1
    grid = np.arange(-radius, radius + 1)[:, None]
    # Each point is distributed over its four nearest pixels with bilinear weights.
    row_weights = np.maximum(0, 1 - np.abs(grid - trajectory.imag))
    column_weights = np.maximum(0, 1 - np.abs(grid - trajectory.real))
    return np.asarray(row_weights @ column_weights.T / _TRAJECTORY_POINT_COUNT, np.float32)


def apply_motion_blur(image: FloatImage, length: float, rng: Rng) -> FloatImage:
    """Returns `image` blurred along a random trajectory of `length` pixels, clipped to [0, 1].

    The blur is applied in linear light, for a gamma of either 1 or 2.2.
    """
    gamma, angle = np.float32(rng.choice(_GAMMAS)), rng.uniform(0, 2 * np.pi)
    linear = image.clip(0) ** gamma
    if rng.random() < _HIGHLIGHT_PROBABILITY:
        # Saturated pixels were brighter than white in the scene, and so leave streaks.
        saturation = (25 * image - 24).clip(0, 1)  # Rises from 0 at 0.96 to 1 at white.
        linear *= 1 + rng.uniform(0, _MAX_HIGHLIGHT_BOOST) * saturation

    def convolve(trajectory_length: float) -> FloatImage:
        kernel = sample_motion_kernel(trajectory_length, angle, rng)
        return cv2.filter2D(linear, -1, kernel).reshape(image.shape)

    blurred = convolve(length)
    if rng.random() < _PARALLAX_PROBABILITY:
        # Objects at another depth move less. The mask is a soft threshold at 0.5.
        mask = (8 * sample_smooth_field(image.shape, rng) - 4).clip(0, 1)
        blurred += mask * (convolve(length * rng.random()) - blurred)
    return blurred.clip(0, 1) ** (1 / gamma)
