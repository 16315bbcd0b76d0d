"""Samples aligned input and target patches from a pair of images."""

import dataclasses
import math
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float32

from jaxrestore.config import Data, Degradation
from jaxrestore.data.cache import ImageReader
from jaxrestore.data.sources import ImagePair
from jaxrestore.data.synthesis import apply_degradations
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.padding import pad_to_size
from jaxrestore.imaging.resizing import resize_area
from jaxrestore.imaging.transforms import apply_dihedral
from jaxrestore.imaging.types import FloatImage, ImageArray

_VARIANT_COUNTS = {"dihedral": 8, "flip": 2, "none": 1}
_FLIP_BITS = 0b011
_TRANSPOSE_BIT = 0b100
_OPENCV_FLIP_CODES = {0b01: 1, 0b10: 0, 0b11: -1}  # Horizontal, vertical, and both.


class Example(NamedTuple):
    """An input and its target, or a batch of them, with a nominal range of [0, 1]."""

    input: Float32[np.ndarray, "*batch h w c"]
    target: Float32[np.ndarray, "*batch h*scale w*scale o"]


@dataclasses.dataclass(frozen=True)
class PatchSampler:
    """Crops, augments and degrades one training example on each call."""

    read: ImageReader
    data: Data
    scale: int
    crop: int | None
    """The size of the square input patch, or None for the whole image."""
    largest_crop: int = 0
    """The crop size of the last stage. The authors crop each patch from a patch of that size."""

    def __call__(self, pair: ImagePair, rng: np.random.Generator) -> Example:
        """Returns an input of (crop, crop, channels), and its target, `scale` times as large.

        `pair` must have a target. An image that is smaller than the crop is mirrored.
        """
        target_image = self.read(pair.images[-1])
        # Sizes and offsets are in input pixels.
        image_size = target_image.shape[0] // self.scale, target_image.shape[1] // self.scale
        region_size = patch_size = image_size
        top = left = margin = 0
        if self.crop:
            # Motion blur reads the pixels around a patch.
            _, max_blur_length = self.data.degradation.shake or (0, 0)
            margin = math.ceil(max_blur_length / 2)
            padded_crop = self.crop + 2 * margin
            patch_size = padded_crop, padded_crop
            region_size = self._sample_region_size(padded_crop, image_size, rng)
            top, left = self._sample_position(target_image, region_size, rng)
        variant = int(rng.random() * _VARIANT_COUNTS[self.data.augment])

        def crop_patch(image: ImageArray, scale: int) -> FloatImage:
            bottom, right = (top + region_size[0]) * scale, (left + region_size[1]) * scale
            image = image[: image_size[0] * scale, : image_size[1] * scale]
            image = pad_to_size(image, bottom, right, repeat_edge=True)
            region = image[top * scale : bottom, left * scale : right]
            if region_size != patch_size:
                region = resize_area(region, patch_size[0] * scale, patch_size[1] * scale)
            return to_float(_apply_dihedral_contiguous(region, variant))

        target, degradation = crop_patch(target_image, self.scale), self.data.degradation
        if pair.inputs:
            views = [crop_patch(self.read(view), 1) for view in pair.inputs]
            degraded = views[0] if len(views) == 1 else np.concatenate(views, 2)
            if degradation != Degradation():
                # These would have to change the target too.
                input_only = dataclasses.replace(
                    degradation, camera=0, flat=0, faded=0, vivid=0, stars=0
                )
                degraded, _ = apply_degradations(degraded, input_only, 1, rng)
        else:
            degraded, target = apply_degradations(target, degradation, self.scale, rng)
        return Example(
            _remove_margin(degraded, margin), _remove_margin(target, margin * self.scale)
        )

    def _sample_position(
        self, target_image: ImageArray, region_size: tuple[int, int], rng: np.random.Generator
    ) -> tuple[int, int]:
        """Returns the top and left, in input pixels, of the most detailed candidate region."""
        scale, (height, width) = self.scale, region_size
        candidates = [
            (
                _sample_offset(target_image.shape[0] // scale, height, self.largest_crop, rng),
                _sample_offset(target_image.shape[1] // scale, width, self.largest_crop, rng),
            )
            for _ in range(self.data.crop_candidates)
        ]

        def measure_detail(position: tuple[int, int]) -> float:
            top, left = position
            region = target_image[top * scale :, left * scale :][: height * scale, : width * scale]
            return float(np.abs(cv2.Laplacian(to_float(region), -1)).mean())

        return max(candidates, key=measure_detail) if len(candidates) > 1 else candidates[0]

    def _sample_region_size(
        self, patch_size: int, image_size: tuple[int, int], rng: np.random.Generator
    ) -> tuple[int, int]:
        """Returns the height and width of the region that is downscaled to one patch."""
        if not self.data.zoom_out:
            return patch_size, patch_size
        requested_size = round(patch_size * rng.uniform(*self.data.zoom_out))
        height, width = (max(patch_size, min(requested_size, size)) for size in image_size)
        return height, width


def _sample_offset(
    image_size: int, region_size: int, largest_crop: int, rng: np.random.Generator
) -> int:
    """Samples an outer crop of `largest_crop` along one axis, and then the region within it."""
    outer_size = max(region_size, largest_crop)
    outer_offset = int(rng.random() * (max(image_size - outer_size, 0) + 1))
    inner_offset = int(rng.random() * (outer_size - region_size))
    return outer_offset + inner_offset


def _remove_margin(patch: FloatImage, margin: int) -> FloatImage:
    return patch[margin:-margin, margin:-margin] if margin else patch


def _apply_dihedral_contiguous(patch: ImageArray, variant: int) -> ImageArray:
    """Equals `apply_dihedral`. OpenCV is several times faster than NumPy's copy of that view."""
    if patch.shape[2] != 3:  # OpenCV drops an axis of one channel, and cannot transpose many.
        return np.ascontiguousarray(apply_dihedral(patch, variant))
    if flips := variant & _FLIP_BITS:
        patch = cv2.flip(patch, _OPENCV_FLIP_CODES[flips])
    return cv2.transpose(patch) if variant & _TRANSPOSE_BIT else patch
