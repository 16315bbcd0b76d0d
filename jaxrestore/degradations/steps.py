"""The built-in degradation steps. Each imports OpenCV when it is called, not when configs load."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from jaxrestore.config.constraints import ASCENDING, Fraction, NonNegativeFloat
from jaxrestore.imaging.types import FloatImage
from jaxrestore.plugins import DegradationStep, register

BlurSigma = Annotated[float, Field(ge=0, le=50)]
NoiseSigma = Annotated[float, Field(ge=0, le=255)]
JpegQuality = Annotated[int, Field(ge=1, le=100)]

_FULL_CHROMA_PROBABILITY = 0.3


@register("lens_blur")
class LensBlur(DegradationStep):
    """An elliptical blur of random orientation, from a sharp core with a wide halo to a disk."""

    before_downscaling: ClassVar[bool] = True

    sigma: Annotated[tuple[BlurSigma, BlurSigma], ASCENDING] = (0.5, 2.0)
    """The range of the kernel's standard deviation, in pixels of the target."""
    anisotropy: Annotated[float, Field(ge=1, le=10)] = 1.5
    """The largest ratio of the ellipse's axes."""
    probability: Fraction = 1.0

    def __call__(self, image: FloatImage, rng: np.random.Generator) -> FloatImage:
        from jaxrestore.degradations.blur import apply_lens_blur

        if rng.random() >= self.probability:
            return image
        axis_ratio = self.anisotropy ** rng.random()
        return apply_lens_blur(image, rng.uniform(*self.sigma), axis_ratio, rng)


@register("camera_noise")
class CameraNoise(DegradationStep):
    """Sensor noise, passed through the processing pipeline of a random camera."""

    sigma: Annotated[tuple[NoiseSigma, NoiseSigma], ASCENDING] = (1.0, 25.0)
    """The range of the noise's root mean square before the camera smooths it, on a scale of 255."""
    probability: Fraction = 1.0

    def __call__(self, image: FloatImage, rng: np.random.Generator) -> FloatImage:
        from jaxrestore.degradations.camera import add_camera_noise

        if rng.random() >= self.probability:
            return image
        return add_camera_noise(image, np.float32(rng.uniform(*self.sigma) / 255), rng)


@register("sharpen")
class Sharpen(DegradationStep):
    """An unsharp mask, as cameras apply it. It leaves halos along edges."""

    amount: Annotated[tuple[NonNegativeFloat, NonNegativeFloat], ASCENDING] = (0.3, 1.5)
    """The range of the factor by which the image's difference from its blurred copy is added."""
    sigma: Annotated[tuple[BlurSigma, BlurSigma], ASCENDING] = (0.6, 1.5)
    """The range of that blur's sigma, in pixels of the input."""
    probability: Fraction = 1.0

    def __call__(self, image: FloatImage, rng: np.random.Generator) -> FloatImage:
        from jaxrestore.degradations.blur import apply_unsharp_mask

        if rng.random() >= self.probability:
            return image
        amount, sigma = rng.uniform(*self.amount), rng.uniform(*self.sigma)
        return apply_unsharp_mask(image, amount, sigma).clip(0, 1)


@register("jpeg_compression")
class JpegCompression(DegradationStep):
    """JPEG compression, with 4:2:0 or 4:4:4 chroma sampling."""

    quality: Annotated[tuple[JpegQuality, JpegQuality], ASCENDING] = (60, 98)
    """The range of the quality, from 1 to 100."""
    probability: Fraction = 1.0

    def __call__(self, image: FloatImage, rng: np.random.Generator) -> FloatImage:
        from jaxrestore.degradations.noise import apply_jpeg_compression

        if rng.random() >= self.probability:
            return image
        quality = int(rng.integers(*self.quality, endpoint=True))
        return apply_jpeg_compression(image, quality, rng.random() < _FULL_CHROMA_PROBABILITY)
