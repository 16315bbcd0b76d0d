"""Lazy conversions that align a dataset's inputs with its targets."""

import dataclasses
import functools
from typing import Literal

import numpy as np
import PIL.Image

from jaxrestore.data.sources import ConvertedImage, ImagePair, ImageSource
from jaxrestore.imaging.resizing import resize_bicubic
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io.image_reader import ImageHeader

_SOTS_INPUT_SIZE = 460, 620
_SOTS_TARGET_SIZE = 480, 640
_SOTS_BORDER = 10
_REALSR_SCALES = 2, 3, 4


def _replace_size(header: ImageHeader, height: int, width: int) -> ImageHeader:
    return header._replace(height=height, width=width)


def convert_to_uint8(image: ImageSource) -> ImageSource:
    """Returns `image` with 16-bit values truncated to their high byte, as the papers read them."""

    def convert_pixels(pixels: ImageArray) -> ImageArray:
        return (pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else pixels

    def convert_header(header: ImageHeader) -> ImageHeader:
        return header._replace(dtype=np.dtype(np.uint8)) if header.dtype == np.uint16 else header

    return ConvertedImage(image, "8-bit", convert_pixels, convert_header)


def resize_to_square(
    image: ImageSource, size: int, method: Literal["opencv", "pillow"] = "opencv"
) -> ImageSource:
    """Returns `image` resized to (`size`, `size`).

    The `method` "opencv" is bilinear without antialiasing. "pillow" is bicubic with antialiasing,
    and converts 16-bit images to 8 bits first.
    """

    def resize_pixels(pixels: ImageArray) -> ImageArray:
        if method == "pillow":
            planes = (PIL.Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
            resized = (plane.resize((size, size), PIL.Image.Resampling.BICUBIC) for plane in planes)
            return np.dstack([np.asarray(plane) for plane in resized])
        import cv2

        return np.atleast_3d(cv2.resize(pixels, (size, size), interpolation=cv2.INTER_LINEAR))

    source = convert_to_uint8(image) if method == "pillow" else image
    return ConvertedImage(
        source, f"{method} {size}", resize_pixels, lambda header: _replace_size(header, size, size)
    )


def crop_sots_border(pair: ImagePair) -> ImagePair:
    """Removes the white border of a 640x480 target whose input is 620x460, as in SOTS-indoor."""

    def has_border(size: tuple[int, ...]) -> bool:
        return size == _SOTS_TARGET_SIZE and pair.inputs[0].read_header()[:2] == _SOTS_INPUT_SIZE

    def crop_pixels(pixels: ImageArray) -> ImageArray:
        interior = slice(_SOTS_BORDER, -_SOTS_BORDER)
        return pixels[interior, interior] if has_border(pixels.shape[:2]) else pixels

    def crop_header(header: ImageHeader) -> ImageHeader:
        return _replace_size(header, *_SOTS_INPUT_SIZE) if has_border(header[:2]) else header

    target = ConvertedImage(pair.images[-1], "unframed", crop_pixels, crop_header)
    return dataclasses.replace(pair, target=target)


def upscale_realsr_input(pair: ImagePair) -> ImagePair:
    """Upscales an input that is 2, 3 or 4 times smaller than its target to the target's size.

    Version 3 of RealSR stores such inputs, whereas the U-Net's output has the size of its input.
    """
    read_target_header = functools.cache(pair.images[-1].read_header)

    def is_downscaled(size: tuple[int, ...]) -> bool:
        height, width = read_target_header()[:2]
        return any(size == (height // scale, width // scale) for scale in _REALSR_SCALES)

    def upscale_pixels(pixels: ImageArray) -> ImageArray:
        if not is_downscaled(pixels.shape[:2]):
            return pixels
        return resize_bicubic(pixels, *read_target_header()[:2])

    def upscale_header(header: ImageHeader) -> ImageHeader:
        if not is_downscaled(header[:2]):
            return header
        return _replace_size(header, *read_target_header()[:2])

    image = ConvertedImage(pair.inputs[0], "enlarged", upscale_pixels, upscale_header)
    return dataclasses.replace(pair, inputs=(image,))
