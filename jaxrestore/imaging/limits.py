"""Limits on the pixel count of input and output images."""

from jaxrestore.errors import require

MAX_PIXELS = 110_000_000
"""This admits the 100-megapixel class of sensors, which have up to 108 million pixels."""
MAX_OUTPUT_PIXELS = 440_000_000
"""The largest input upscaled by 2, or 27 megapixels upscaled by 4."""


def check_image_size(width: int, height: int, name: object) -> None:
    """Raises InputError if the image `name`, of `width` x `height`, exceeds MAX_PIXELS."""
    require(
        width * height <= MAX_PIXELS,
        f"{name} is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels; crop it",
    )


def check_output_size(width: int, height: int, scale: int, name: object) -> None:
    """Raises InputError if upscaling `name` by `scale` would exceed MAX_OUTPUT_PIXELS."""
    require(
        width * height * scale**2 <= MAX_OUTPUT_PIXELS,
        f"{name} is {width}x{height}, so upscaling by {scale} would give {width * scale}x"
        f"{height * scale} pixels, over the output limit of {MAX_OUTPUT_PIXELS // 10**6}"
        " megapixels; crop it or use a smaller scale",
    )
