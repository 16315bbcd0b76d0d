"""Restores and scores a benchmark's images."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxrestore.data.conversions import resize_to_square
from jaxrestore.data.sources import ImagePair, ImageSource
from jaxrestore.errors import require
from jaxrestore.evaluation.cases import read_case
from jaxrestore.evaluation.noise import generate_unit_noise
from jaxrestore.evaluation.protocols import Protocol
from jaxrestore.imaging.conversion import from_float, to_float, to_rgb
from jaxrestore.imaging.padding import crop_to_multiple, pad_to_size, round_down, round_up
from jaxrestore.imaging.resizing import resize_bicubic
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.plugins import Metric
from jaxrestore.runtime.prefetch import prefetch_map

if TYPE_CHECKING:
    from jaxrestore.inference.restorer import Restorer

# These follow the EAMamba authors' test script.
_SIZE_MULTIPLE = 8
_QUADRANT_OVERLAP = 16
_MIN_RECURSIVE_SPLIT_PIXELS = 2048**2


@dataclasses.dataclass(frozen=True)
class ImageResult:
    """The (height, width, channels) images and the scores of one test case."""

    pair: ImagePair
    input: ImageArray
    output: ImageArray
    target: ImageArray | None
    mode: str
    """Either "identity", "outputs", or the inference modes that were used, joined by "+"."""
    scores: dict[str, float]


@dataclasses.dataclass
class Runner:
    """Applies a protocol to one model, to precomputed outputs, or to the inputs themselves."""

    protocol: Protocol
    restorer: "Restorer | None"
    """With None, the output is the input, upscaled by `scale` with bicubic interpolation."""
    scale: int = 1
    sigma: float | None = None
    """The standard deviation of the noise that is added to the input, on a scale of 255."""
    ensemble: bool = False
    metrics: Sequence[Metric] = ()
    outputs: Mapping[str, ImageSource] | None = None
    """Precomputed outputs by pair name, which are scored instead of a model's."""

    def iterate_results(self, pairs: list[ImagePair]) -> Iterator[ImageResult]:
        """Yields the result of each pair. Reading and scoring overlap with inference."""
        channels = self.restorer.weights.config.image_channels if self.restorer else None

        def read_pair(pair: ImagePair) -> tuple[ImagePair, ImageArray, ImageArray | None]:
            # A gray image stays gray so that it gets one channel of noise.
            return pair, *read_case(pair, self.scale, channels, keep_gray=self.protocol.noise)

        results = (self._restore_case(*case) for case in prefetch_map(read_pair, pairs))
        return prefetch_map(self._add_scores, results)

    def _restore_case(
        self, pair: ImagePair, image: ImageArray, target: ImageArray | None
    ) -> ImageResult:
        height, width = image.shape[:2]
        padded = image
        if self.protocol.noise or self.protocol.quadrants:
            padded_size = round_up(height, _SIZE_MULTIPLE), round_up(width, _SIZE_MULTIPLE)
            padded = pad_to_size(image, *padded_size)
        if self.sigma is not None:
            noise = generate_unit_noise(*padded.shape)
            padded = to_float(padded) + np.float32(self.sigma / 255) * noise
        modes: set[str] = set()
        if self.outputs is not None:
            modes.add("outputs")
            output = self._read_output(self.outputs[pair.name], image if target is None else target)
        elif self.protocol.quadrants:
            output = self._restore_quadrants(padded, modes)
        else:
            output = self._restore_image(padded, modes)
        output = output[: height * self.scale, : width * self.scale]
        clipped = from_float(output, np.uint8 if self.protocol.rounded else output.dtype)
        mode = "+".join(sorted(modes))
        return ImageResult(pair, padded[:height, :width], clipped, target, mode, scores={})

    def _read_output(self, source: ImageSource, reference: ImageArray) -> FloatImage:
        """Reads a precomputed output, which must have the shape of `reference`."""
        size = self.protocol.resize
        resized = resize_to_square(source, size) if size else source
        output = crop_to_multiple(resized.read(reference.shape[2]), self.scale)
        require(
            output.shape == reference.shape,
            f"{source.name} is {output.shape[1]}x{output.shape[0]}, but its target is"
            f" {reference.shape[1]}x{reference.shape[0]}; expected the same size",
        )
        return to_float(output, np.float64)

    def _add_scores(self, result: ImageResult) -> ImageResult:
        scores = self.protocol.compute_scores(
            result.output, result.target, self.scale, self.metrics
        )
        return dataclasses.replace(result, scores=scores)

    def _restore_image(self, image: ImageArray, modes: set[str]) -> FloatImage:
        """Also adds the inference mode to `modes`."""
        height, width, channels = image.shape
        if self.restorer is None:
            modes.add("identity")
            if self.scale > 1:
                image = resize_bicubic(image, height * self.scale, width * self.scale)
            return to_float(image, np.float64)
        modes.add(self.restorer.plan_inference(height, width).mode)
        if channels == 1 and self.restorer.weights.config.in_channels == 3:
            return self.restorer.run_network(to_rgb(image), self.ensemble).mean(2, keepdims=True)
        return self.restorer.run_network(image, self.ensemble)

    def _restore_quadrants(self, image: ImageArray, modes: set[str]) -> FloatImage:
        """Restores four overlapping quadrants, each of which supplies a quarter of the output.

        The image's height and width must be multiples of 8. So are those of the quadrants.
        """
        height, width = image.shape[:2]
        is_large = height * width >= _MIN_RECURSIVE_SPLIT_PIXELS
        restore = self._restore_quadrants if is_large else self._restore_image
        quadrant_height, quadrant_width = (
            min(size, round_down(size // 2, _SIZE_MULTIPLE) + _QUADRANT_OVERLAP)
            for size in (height, width)
        )
        top_left, top_right, bottom_left, bottom_right = (
            restore(image[rows, columns], modes)
            for rows in (slice(quadrant_height), slice(-quadrant_height, None))
            for columns in (slice(quadrant_width), slice(-quadrant_width, None))
        )
        half_height, half_width = height // 2 * self.scale, width // 2 * self.scale
        top = top_left[:half_height, :half_width], top_right[:half_height, -half_width:]
        bottom = bottom_left[-half_height:, :half_width], bottom_right[-half_height:, -half_width:]
        return np.vstack([np.hstack(top), np.hstack(bottom)])
