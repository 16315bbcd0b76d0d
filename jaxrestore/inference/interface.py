"""The call interface that one model and a chain of models share."""

import abc
import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from jaxrestore.config.base import convert_value
from jaxrestore.errors import require
from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.resizing import repeat_pixels
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.inference.preprocessing import (
    Image,
    PreprocessedImage,
    postprocess,
    preprocess,
)
from jaxrestore.inference.value_range import ValueRange
from jaxrestore.weights.serialization import Weights


class ColorImage(NamedTuple):
    """What passes from one model to the next."""

    pixels: ImageArray
    white_level: float
    """The fraction of the range of the dtype that is white."""


class CallOptions(NamedTuple):
    """The arguments of `BaseRestorer.map` that each model needs."""

    clip: bool
    ensemble: bool
    strength: float
    is_video: bool


class BaseRestorer(abc.ABC):
    """Restores images of any supported dtype, channels and size."""

    @property
    @abc.abstractmethod
    def all_weights(self) -> Sequence[Weights]:
        """The weights of the models, in the order in which they run."""

    @property
    @abc.abstractmethod
    def device_count(self) -> int:
        """The number of devices that share the work."""

    @abc.abstractmethod
    def restore_colors(
        self, images: Iterable[ColorImage], options: CallOptions
    ) -> Iterator[ColorImage]:
        """Yields each preprocessed image, restored, as floats."""

    @abc.abstractmethod
    def upscale_alpha(self, alpha: FloatImage, options: CallOptions) -> FloatImage:
        """Returns an alpha channel at `scale` times its size, as sharp as the colour."""

    @property
    def scale(self) -> int:
        """The output's width divided by the input's."""
        return math.prod(weights.config.scale for weights in self.all_weights)

    @property
    def channel_counts(self) -> tuple[int, int]:
        """The channels that the first model takes, and that the last one returns."""
        return self.all_weights[0].config.in_channels, self.all_weights[-1].config.out_channels

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        image: np.ndarray,
        *,
        clip: bool = ...,
        ensemble: bool = ...,
        strength: float = ...,
        value_range: ValueRange | None = ...,
    ) -> np.ndarray: ...

    @overload
    def __call__(
        self,
        image: Iterable[Image],
        *,
        clip: bool = ...,
        ensemble: bool = ...,
        strength: float = ...,
        value_range: ValueRange | None = ...,
    ) -> list[Image]: ...

    def __call__(
        self,
        image: Any,
        *,
        clip: bool = True,
        ensemble: bool = False,
        strength: float = 1,
        value_range: ValueRange | None = None,
    ) -> Any:
        """Restores an image of shape (height, width[, channels]), and returns the same kind.

        An array of (batch, height, width, channels) gives another, and any other iterable a list.
        The masked pixels of a masked array are returned unchanged, and do not affect the others.

        Args:
            clip: False leaves a float result unclipped.
            ensemble: Averages the results for the image's eight flips and rotations.
            strength: From 0, which returns the input (upscaled, if the model has a scale), to 1.
            value_range: The values of black and white, if they are not the dtype's.

        Raises:
            InputError: If the image's dtype, shape, size or values are not supported.
        """
        restore = functools.partial(
            self.map, clip=clip, ensemble=ensemble, strength=strength, value_range=value_range
        )
        is_array = hasattr(image, "__array__") or hasattr(image, "__array_interface__")
        if isinstance(image, Iterable) and not is_array and not isinstance(image, str):
            return list(restore(image))
        image = _as_array(image)
        if image.ndim == 4 and len(image):
            stack: Any = np.ma.stack if np.ma.isMaskedArray(image) else np.stack
            return stack(list(restore(image)))
        return next(restore([image]))

    def map(
        self,
        images: Iterable[Image],
        *,
        clip: bool = True,
        ensemble: bool = False,
        strength: float = 1,
        value_range: ValueRange | None = None,
        steady: bool = False,
    ) -> Iterator[Image]:
        """Yields each of `images` restored, in order. Small ones of one size are batched.

        Args:
            steady: The images are a video's frames. They share one range and gain, and their
                colour correction changes smoothly. The other arguments are those of `__call__`.
        """
        strength = convert_value(strength, float, "strength")
        require(0 <= strength <= 1, f"strength must be from 0 to 1, got {strength}")
        if value_range is not None:
            value_range = convert_value(value_range, tuple[float, float], "value_range")
            require(
                value_range[0] < value_range[1],
                f"value_range must be (black, white) with black < white, got {value_range}",
            )
        # Not `itertools.tee`, which would keep dozens of finished images alive.
        pending: collections.deque[PreprocessedImage] = collections.deque()

        def iterate_colors(group: Iterable[Image]) -> Iterator[ColorImage]:
            for image in group:
                pending.append(preprocess(image, self.all_weights, value_range, steady))
                yield ColorImage(pending[-1].color, pending[-1].white_level)

        arrays = (_as_array(image) for image in images)
        for is_float, group in itertools.groupby(arrays, lambda image: image.dtype.kind == "f"):
            options = CallOptions(clip or not is_float, ensemble, strength, steady)
            for output in self.restore_colors(iterate_colors(group), options):
                image = pending.popleft()
                alpha = None if image.alpha is None else self._resize_alpha(image.alpha, options)
                yield postprocess(image, output.pixels, alpha, clip)

    def _resize_alpha(self, alpha: ImageArray, options: CallOptions) -> ImageArray:
        if self.scale == 1 or alpha.min() == alpha.max():
            return repeat_pixels(alpha, self.scale)
        # A float alpha channel has the colour's range, which need not be [0, 1].
        opaque = max(float(alpha.max()), 1) if alpha.dtype.kind == "f" else 1
        upscaled = self.upscale_alpha(to_float(alpha) / opaque, options)
        return from_float(upscaled, alpha.dtype) * alpha.dtype.type(opaque)


def _as_array(image: Any) -> Image:
    return image if np.ma.isMaskedArray(image) else np.asarray(image)


class RestorerChain(BaseRestorer):
    """Several models that run in order, with floats between them."""

    def __init__(self, restorers: Sequence[BaseRestorer]) -> None:
        """Raises InputError if a model cannot take the channels that the previous one returns."""
        require(restorers, "expected at least one model, got none")
        for index, (previous, restorer) in enumerate(itertools.pairwise(restorers), start=1):
            returned, expected = previous.channel_counts[1], restorer.channel_counts[0]
            require(
                returned == expected,
                f"model {index} returns {returned} channels, but the next one takes {expected}",
            )
        self.restorers = list(restorers)

    @property
    def all_weights(self) -> Sequence[Weights]:
        return [weights for restorer in self.restorers for weights in restorer.all_weights]

    @property
    def device_count(self) -> int:
        return self.restorers[0].device_count

    def restore_colors(
        self, images: Iterable[ColorImage], options: CallOptions
    ) -> Iterator[ColorImage]:
        for restorer in self.restorers:
            images = restorer.restore_colors(images, options)
        return iter(images)

    def upscale_alpha(self, alpha: FloatImage, options: CallOptions) -> FloatImage:
        for restorer in self.restorers:
            alpha = restorer.upscale_alpha(alpha, options)
        return alpha
