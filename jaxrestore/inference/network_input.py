"""What each model of a chain does around its network: gain, gray images and strength."""

import dataclasses
from typing import Self

import numpy as np

from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.resizing import repeat_pixels, resize_bicubic
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.inference.interface import CallOptions, ColorImage
from jaxrestore.inference.value_range import apply_gain, compute_gain, remove_gain
from jaxrestore.weights.serialization import Weights

GRAY_TOLERANCE = 1e-4
"""The difference between float channels that a conversion from YUV can leave."""
MIN_COLORIZATION = 0.03
"""The mean chroma above which a model of no recorded task is taken to colourise on purpose."""


def _is_gray(image: ImageArray) -> bool:
    if image.shape[2] != 3:
        return False
    tolerance = GRAY_TOLERANCE if image.dtype.kind == "f" else 0
    # The sparse sample rejects nearly every colour image without a pass over all of it.
    return all(np.ptp(pixels, axis=2).max() <= tolerance for pixels in (image[::32, ::32], image))


@dataclasses.dataclass(frozen=True)
class NetworkInput:
    """An image with exactly a network's channels and range."""

    pixels: ImageArray
    source: ColorImage
    gain: float
    task: str

    @classmethod
    def create(cls, source: ColorImage, weights: Weights, is_video: bool) -> Self:
        """Amplifies `source` to the range of `weights`, and repeats a gray channel if needed."""
        gain = float(compute_gain(source.pixels, weights, source.white_level, is_video))
        pixels = source.pixels if gain == 1 else apply_gain(source.pixels, gain)
        shape = *pixels.shape[:2], weights.config.in_channels
        return cls(np.broadcast_to(pixels, shape), source, gain, weights.task)

    def convert_output(self, output: FloatImage, options: CallOptions) -> ColorImage:
        """Returns the network's `output` with the source's range and channels."""
        source = self.source.pixels
        if options.strength != 1:
            baseline = to_float(self.pixels)
            if baseline.shape != output.shape:
                baseline = resize_bicubic(baseline, *output.shape[:2])
            output = output.clip(0, 1) if options.clip else output
            output = baseline + np.float32(options.strength) * (output - baseline)
        if source.shape[2] != self.pixels.shape[2]:
            output = output.mean(2, keepdims=True)
        elif output.shape[2] == 3 and _is_gray(source):
            gray = output.mean(2, keepdims=True)
            if self.task != "other" or abs(output - gray).mean() < MIN_COLORIZATION:
                output = np.broadcast_to(gray, output.shape)
        if self.gain != 1:
            output = remove_gain(output, source, self.gain, options.clip)
        return ColorImage(output, self.source.white_level)


def clamp_to_neighbors(upscaled: FloatImage, source: FloatImage) -> FloatImage:
    """Limits each pixel of a one-channel image to the range of its 3x3 neighbours in `source`.

    This keeps constant regions exactly constant, and removes ringing.
    """
    import cv2

    scale, kernel = len(upscaled) // len(source), np.ones((3, 3), np.uint8)
    plane = np.ascontiguousarray(source[..., 0])
    low, high = (repeat_pixels(f(plane, kernel)[..., None], scale) for f in (cv2.erode, cv2.dilate))
    return upscaled.clip(low, high)
