"""The protocols with which each benchmark's published scores were computed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxrestore import metrics
from jaxrestore.config import Layout
from jaxrestore.data.layouts import LAYOUTS
from jaxrestore.errors import require
from jaxrestore.evaluation.options import Benchmark
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.types import ImageArray
from jaxrestore.plugins import Metric

_SSIM_FUNCTIONS: dict[str, Callable[[ImageArray, ImageArray], float]] = {
    "eamamba": metrics.ssim_eamamba,
    "gaussian": metrics.ssim_gaussian,
    "matlab": metrics.ssim_matlab,
    "uniform": metrics.ssim_uniform,
}


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How a benchmark reads, restores and scores images. The field names are keys in the JSON."""

    layout: Layout = "paired"
    subset: str | None = None
    """The subset that is selected by default, if the dataset has it."""
    ssim: str | None = "eamamba"
    """The SSIM variant, or None for a benchmark without targets."""
    rounded: bool = False
    """Whether the output is rounded to 8 bits. It is always clipped."""
    luma: bool = False
    """Whether only the Y channel is scored."""
    shave: bool = False
    """Whether a border as wide as the scale factor is excluded, as in super-resolution."""
    noise: bool = False
    """Whether the input is the target plus the authors' Gaussian noise."""
    quadrants: bool = False
    """Whether the image is restored as four overlapping quadrants."""
    resize: int | None = None
    """The size of the square that every image is resized to."""
    underwater: bool = False
    """Whether UIQM and UCIQE are computed."""
    averaged: bool = True
    """Whether the EMA weights of an authors' checkpoint are used, rather than the raw ones."""

    @property
    def has_targets(self) -> bool:
        return self.ssim is not None

    @property
    def allows_upscaling(self) -> bool:
        return LAYOUTS[self.layout].allows_upscaling

    def compute_scores(
        self,
        output: ImageArray,
        target: ImageArray | None,
        scale: int,
        extra_metrics: Sequence[Metric] = (),
    ) -> dict[str, float]:
        """Returns the scores of one (height, width, channels) `output`, keyed by metric name.

        Args:
            output: The restored image, already clipped and rounded.
            target: The clean image of the same shape, or None.
            scale: The scale factor, which is the width of the excluded border.
            extra_metrics: They get the uncropped color image, as perceptual metrics expect.

        Raises:
            InputError: If the underwater metrics are requested for an image that is not RGB.
        """
        scores = {}
        if target is not None and self.ssim:
            images = [metrics.luma(image) if self.luma else image for image in (output, target)]
            if self.shave:
                images = [image[scale:-scale, scale:-scale] for image in images]
            actual, expected = images
            scores = {
                "psnr": metrics.psnr(actual, expected),
                "ssim": _SSIM_FUNCTIONS[self.ssim](actual, expected),
                "mse": metrics.mse(actual, expected),
            }
        if self.underwater:
            channels = output.shape[2]
            require(channels == 3, f"UIQM and UCIQE need an RGB image, got {channels} channels")
            scores |= {"uiqm": metrics.uiqm(output), "uciqe": metrics.uciqe(output)}
        for metric in extra_metrics:
            float_target: Any = None if target is None else to_float(target)
            scores[metric.kind] = float(metric(to_float(output), float_target))
        return scores


PROTOCOLS: dict[Benchmark, Protocol] = {
    "gaussian": Protocol("clean", noise=True),
    "sidd": Protocol(ssim="matlab", averaged=False),
    "gopro": Protocol(subset="gopro", ssim="matlab", rounded=True),
    "hide": Protocol("hide", subset="hide", ssim="matlab", rounded=True),
    "sots": Protocol("reside"),
    "realsr": Protocol("realsr", luma=True, quadrants=True),
    "sr": Protocol(luma=True, shave=True),
    "derain": Protocol(luma=True),
    "dpdd": Protocol("dpdd"),
    "uieb": Protocol(ssim="uniform", rounded=True, resize=256, underwater=True),
    "no-reference": Protocol("clean", ssim=None, rounded=True, resize=256, underwater=True),
    "paired": Protocol(),
}
