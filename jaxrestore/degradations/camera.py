"""Sensor noise as it appears after a camera's image signal processor."""

import dataclasses
from typing import Self

import cv2
import numpy as np
from jaxtyping import Float32

from jaxrestore.degradations.blur import apply_gaussian_blur, apply_unsharp_mask
from jaxrestore.degradations.noise import JPEG_CHANNEL_COUNTS, apply_jpeg_compression
from jaxrestore.degradations.random_fields import Rng
from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.types import FloatImage

type Mosaic = Float32[np.ndarray, "h w"]

_GAMMA_RANGE = 1.6, 2.6
_TONE_CURVE_OFFSET_RANGE = 0.002, 0.03
_WHITE_BALANCE_GAIN_RANGE = (0.7, 1, 0.7), (2.2, 1, 2.2)
_MAX_COLOR_MIXING = (0, 0.9, 0.15), (0.35, 0, 0.35), (0.15, 0.9, 0)
"""How much of each sensor color (column) the color matrix subtracts from each output (row)."""
_LOG10_READ_NOISE_LEVEL_RANGE = -2.5, -0.5
_BLACK_CLIPPING_PROBABILITY = 0.5
_BILINEAR_DEMOSAIC_PROBABILITY = 0.5
_GREEN_CORRECTION_RANGE = 0, 1.2
_SMOOTHING_PROBABILITY = 0.5
_LUMA_SMOOTHING_SIGMA_RANGE = 0.3, 1.1
_LOG2_CHROMA_SMOOTHING_SIGMA_RANGE = 0, 2.3
_COARSE_NOISE_SIGMA = 3
_MAX_COARSE_NOISE_WEIGHT = 1.5
_SHARPENING_AMOUNT_RANGE = 0, 1
_SHARPENING_SIGMA_RANGE = 0.7, 1.5
_JPEG_PROBABILITY = 0.4
_JPEG_QUALITY_RANGE = 75, 100
_FULL_CHROMA_PROBABILITY = 0.5
_PROBE_GAIN = np.float32(1e-3)
"""A noise gain at which the pipeline is approximately linear."""
_EPSILON = np.float32(1e-12)

_GREEN_KERNEL = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]], np.float32) / 4
_RED_BLUE_KERNEL = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 4
_LAPLACIAN_KERNEL = np.zeros((5, 5), np.float32)
"""The Laplacian among the sensor pixels of one color, which are two pixels apart."""
_LAPLACIAN_KERNEL[::2, ::2] = np.array([[0, -1, 0], [-1, 4, -1], [0, -1, 0]]) / 8


def _sample_bayer_mask(height: int, width: int, rng: Rng) -> FloatImage:
    """Returns the one-hot color of each sensor pixel, for a random phase of the pattern."""
    rows, columns = np.indices((height, width)) + rng.integers(2, size=(2, 1, 1))
    return np.eye(3, dtype=np.float32)[rows % 2 + columns % 2]


@dataclasses.dataclass(frozen=True)
class _Camera:
    """The randomly drawn properties of one camera."""

    gamma: float
    tone_curve_offset: float
    """Added before the power law, which limits the curve's slope at black."""
    color_matrix: Float32[np.ndarray, "3 3"]
    """The white balance, followed by the conversion from the sensor's colors to RGB."""
    read_noise_level: float
    """The sensor value at which shot noise and read noise are equal."""
    clips_black: bool
    """Whether sensor values below black are clipped, which tints the shadows."""
    green_correction: float | None
    """How much red and blue contribute to the interpolated green. None demosaics bilinearly."""
    smoothing_sigmas: tuple[float, float]
    """The standard deviations, in pixels, of the noise reduction in luma and in chroma."""
    coarse_noise_weight: float
    """The weight of the lowest frequencies, which noise reduction removes least."""
    sharpening: tuple[float, float]
    """The amount and the sigma of the unsharp mask."""

    @classmethod
    def sample(cls, rng: Rng) -> Self:
        mixing = rng.uniform(0, _MAX_COLOR_MIXING)
        saturation_matrix = np.diag(1 + mixing.sum(1)) - mixing  # Each row sums to 1.
        color_matrix = saturation_matrix * rng.uniform(*_WHITE_BALANCE_GAIN_RANGE)
        is_bilinear = rng.random() < _BILINEAR_DEMOSAIC_PROBABILITY
        is_smoothed = rng.random() < _SMOOTHING_PROBABILITY
        luma_sigma = rng.uniform(*_LUMA_SMOOTHING_SIGMA_RANGE)
        chroma_sigma = 2 ** rng.uniform(*_LOG2_CHROMA_SMOOTHING_SIGMA_RANGE)
        sharpening_amount = rng.uniform(*_SHARPENING_AMOUNT_RANGE) * is_smoothed
        return cls(
            gamma=rng.uniform(*_GAMMA_RANGE),
            tone_curve_offset=rng.uniform(*_TONE_CURVE_OFFSET_RANGE),
            color_matrix=color_matrix.astype(np.float32),
            read_noise_level=10 ** rng.uniform(*_LOG10_READ_NOISE_LEVEL_RANGE),
            clips_black=rng.random() < _BLACK_CLIPPING_PROBABILITY,
            green_correction=None if is_bilinear else rng.uniform(*_GREEN_CORRECTION_RANGE),
            smoothing_sigmas=(luma_sigma * is_smoothed, chroma_sigma * is_smoothed),
            coarse_noise_weight=rng.uniform(0, _MAX_COARSE_NOISE_WEIGHT) * is_smoothed,
            sharpening=(sharpening_amount, rng.uniform(*_SHARPENING_SIGMA_RANGE)),
        )

    def apply_tone_curve(self, linear: FloatImage) -> FloatImage:
        offset, exponent = self.tone_curve_offset, 1 / self.gamma
        black, white = offset**exponent, (1 + offset) ** exponent
        return ((linear.clip(0, 1) + offset) ** exponent - black) / (white - black)

    def invert_tone_curve(self, image: FloatImage) -> FloatImage:
        offset, exponent = self.tone_curve_offset, 1 / self.gamma
        black, white = offset**exponent, (1 + offset) ** exponent
        return (image * (white - black) + black) ** self.gamma - offset

    def demosaic(self, mosaic: Mosaic, mask: FloatImage) -> FloatImage:
        """Interpolates green, and then the differences of red and of blue from it."""
        is_green = mask[..., 1]
        green = cv2.filter2D(mosaic * is_green, -1, _GREEN_KERNEL)
        guide = np.zeros_like(green)
        if self.green_correction is not None:
            laplacian = cv2.filter2D(mosaic, -1, _LAPLACIAN_KERNEL)
            guide = green = green + self.green_correction * (1 - is_green) * laplacian
        red, blue = (
            guide + cv2.filter2D((mosaic - guide) * mask[..., channel], -1, _RED_BLUE_KERNEL)
            for channel in (0, 2)
        )
        return np.dstack([red, green, blue])

    def filter_noise(self, noise: FloatImage) -> FloatImage:
        """Applies the camera's noise reduction and sharpening, both of which are linear."""
        luma = noise.mean(2, keepdims=True)
        luma_sigma, chroma_sigma = self.smoothing_sigmas
        filtered_luma = apply_unsharp_mask(apply_gaussian_blur(luma, luma_sigma), *self.sharpening)
        filtered = filtered_luma + apply_gaussian_blur(noise - luma, chroma_sigma)
        coarse = apply_gaussian_blur(filtered, _COARSE_NOISE_SIGMA)
        # The mean is the bias of clipping, which a filter does not amplify.
        return filtered + self.coarse_noise_weight * (coarse - coarse.mean((0, 1)))


def _synthesize_rgb_noise(
    image: FloatImage, sigma: FloatImage | np.float32, rng: Rng
) -> FloatImage:
    camera, mask = _Camera.sample(rng), _sample_bayer_mask(len(image), image.shape[1], rng)
    linear = camera.invert_tone_curve(image)
    mosaic = (linear @ np.linalg.inv(camera.color_matrix).T * mask).sum(2).clip(0)
    unit_noise = np.sqrt(mosaic + camera.read_noise_level)
    unit_noise *= rng.standard_normal(mosaic.shape, np.float32)

    def develop_noise(sensor_noise: Mosaic) -> FloatImage:
        if camera.clips_black:
            sensor_noise = np.maximum(sensor_noise, -mosaic)
        linear_noise = camera.demosaic(sensor_noise, mask) @ camera.color_matrix.T
        return camera.apply_tone_curve(linear + linear_noise) - image

    response = np.sqrt(np.square(develop_noise(_PROBE_GAIN * unit_noise)).mean() + _EPSILON)
    gain = sigma * _PROBE_GAIN / response
    return camera.filter_noise(develop_noise((gain * unit_noise[..., None])[..., 0]))


def add_camera_noise(image: FloatImage, sigma: FloatImage | np.float32, rng: Rng) -> FloatImage:
    """Adds a random camera's noise, and then rounds to 8 bits or compresses as a JPEG.

    Shot and read noise are drawn for a Bayer mosaic in linear light. They pass through
    demosaicing, white balance, a color matrix, a tone curve, smoothing and sharpening. Those stages
    apply to the noise alone, so `image` remains the target of a denoiser.

    Args:
        image: It is clipped to [0, 1]. Unless it is RGB, each channel gets a gray image's noise.
        sigma: The noise's root mean square before smoothing and compression, or a map of it,
            (h, w, 1). Strong noise deviates from it, since the tone curve is not linear.
        rng: The random generator.
    """
    image, channel_count = image.clip(0, 1), image.shape[2]
    if channel_count == 3:
        noise = _synthesize_rgb_noise(image, sigma, rng)
    else:
        gray_images = (plane.repeat(3, 2) for plane in np.split(image, channel_count, 2))
        noise = np.dstack([_synthesize_rgb_noise(gray, sigma, rng)[..., 1] for gray in gray_images])
    if rng.random() < _JPEG_PROBABILITY and channel_count in JPEG_CHANNEL_COUNTS:
        quality = int(rng.integers(*_JPEG_QUALITY_RANGE, endpoint=True))
        full_chroma = rng.random() < _FULL_CHROMA_PROBABILITY
        return apply_jpeg_compression(image + noise, quality, full_chroma)
    return to_float(from_float(image + noise, np.uint8))
