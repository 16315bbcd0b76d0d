"""Hot pixels and JPEG compression."""

import cv2
import numpy as np

from jaxrestore.degradations.random_fields import Rng
from jaxrestore.errors import require
from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.types import FloatImage

JPEG_CHANNEL_COUNTS = 1, 3

_HOT_PIXEL_LOG10_DENSITY_RANGE = -3.5, -2.3
_ALL_CHANNELS_PROBABILITY = 0.4
_HOT_PIXEL_MAGNITUDE_RANGE = 0.4, 1.4
_HOT_AND_DEAD_PROBABILITIES = 0.85, 0.15


def apply_jpeg_compression(
    image: FloatImage, quality: int, full_chroma: bool = False
) -> FloatImage:
    """Returns `image` encoded and decoded as a JPEG.

    Args:
        image: A gray or RGB image.
        quality: From 1 to 100.
        full_chroma: Whether to use 4:4:4 chroma sampling instead of 4:2:0.

    Raises:
        InputError: If `image` has neither 1 nor 3 channels.
    """
    channels = image.shape[2]
    require(
        channels in JPEG_CHANNEL_COUNTS,
        f"JPEG compression needs a gray or RGB image, got {channels} channels",
    )
    sampling = (
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
        if full_chroma
        else cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420
    )
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
    # OpenCV's channel order is BGR.
    _, encoded = cv2.imencode(".jpg", from_float(image[..., ::-1], np.uint8), options)
    decoded = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)).reshape(image.shape)
    return to_float(decoded[..., ::-1])


def add_hot_pixels(image: FloatImage, rng: Rng) -> FloatImage:
    """Returns a copy of `image` with isolated hot or dead pixels, in one channel or in all."""
    height, width, channels = image.shape
    count = 1 + int(height * width * 10 ** rng.uniform(*_HOT_PIXEL_LOG10_DENSITY_RANGE))
    rows, columns = (rng.integers(size, size=count) for size in (height, width))
    channel_mask = np.eye(channels)[rng.integers(channels, size=count)]
    channel_mask[rng.random(count) < _ALL_CHANNELS_PROBABILITY] = 1
    magnitudes = rng.uniform(*_HOT_PIXEL_MAGNITUDE_RANGE, (count, 1))
    offsets = magnitudes * rng.choice([1, -1], (count, 1), p=_HOT_AND_DEAD_PROBABILITIES)
    image = image.copy()
    image[rows, columns] = (image[rows, columns] + channel_mask * offsets).clip(0, 1)
    return image
