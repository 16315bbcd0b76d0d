"""Finds a benchmark's test cases, and reads the input and the target of each."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from jaxrestore.config import Source
from jaxrestore.data.cache import ChannelCounts
from jaxrestore.data.conversions import resize_to_square
from jaxrestore.data.datasets import TEST_SPLITS, TRAIN_SPLITS, Dataset
from jaxrestore.data.discovery import filter_by_subset, find_images
from jaxrestore.data.known_datasets import get_known_dataset
from jaxrestore.data.lists import read_file_list
from jaxrestore.data.naming import parse_directory_path
from jaxrestore.data.sources import (
    ALPHA_CHANNEL_COUNTS,
    ImagePair,
    ImageSource,
    check_alpha_channels,
)
from jaxrestore.errors import InputError, require
from jaxrestore.evaluation.protocols import Protocol
from jaxrestore.imaging.conversion import check_channels, check_float_range, convert_channels
from jaxrestore.imaging.padding import crop_to_multiple
from jaxrestore.imaging.resizing import downscale_bicubic
from jaxrestore.imaging.types import ImageArray

_REALSR_INPUT_SUFFIX = re.compile(r"lr(\d)\.\w+$")


def _find_inputs_without_targets(source: Source) -> list[ImagePair]:
    path = (source.root or Path()) / source.inputs if source.inputs else source.root
    if path is None:
        raise InputError("this benchmark has no targets; pass its images with --data or --inputs")
    if path.is_file():
        require(
            not source.subset,
            f"--subset {source.subset} names a directory, so it cannot be combined with the list"
            f" {path}",
        )
        root = source.root if source.inputs else None
        return [ImagePair(name, (image,), None) for name, image in read_file_list(path, root)]
    records = [record for record in find_images(path) if record.directory.role != "target"]
    if source.subset:
        records = filter_by_subset(records, source.subset, path)
    else:
        # UIEB stores its 60 images without targets beside the paired ones.
        test_records = [
            record
            for record in records
            if record.directory.split == "test" or record.path.lower().startswith("challenging")
        ]
        records = test_records or records
    return [ImagePair(record.path, (record.image,), None) for record in records]


def _resize_pair(pair: ImagePair, size: int) -> ImagePair:
    """PixMamba's scripts resize inputs with OpenCV, and targets with Pillow."""
    inputs = tuple(resize_to_square(image, size, "opencv") for image in pair.inputs)
    target = pair.target and resize_to_square(pair.target, size, "pillow")
    return ImagePair(pair.name, inputs, target)


def find_cases(
    protocol: Protocol,
    source: Source,
    scale: int | None,
    dual_pixel: bool,
    for_outputs: bool = False,
) -> list[ImagePair]:
    """Returns the test pairs of `source`, resized if the protocol requires it.

    Args:
        protocol: The benchmark's protocol.
        source: The dataset. A subset that it names is scored even if it is in the training split.
        scale: The scale factor to select, in a dataset that has several.
        dual_pixel: Whether an input consists of a left and a right view.
        for_outputs: Whether precomputed outputs are scored, in which case inputs are optional.

    Raises:
        InputError: If there are no test images, or they cannot be paired.
    """
    require(
        source.is_specified, "no images are specified; pass --data DIR, or --inputs and --targets"
    )
    require(
        not (protocol.noise and source.inputs),
        f"the gaussian benchmark generates its inputs, got --inputs {source.inputs}; to score"
        " precomputed outputs, pass them with --outputs",
    )
    are_inputs_optional = protocol.shave or for_outputs
    has_only_targets = source.targets and not source.inputs
    layout = "clean" if are_inputs_optional and has_only_targets else protocol.layout
    dataset = Dataset(source, layout, scale, dual_pixel)

    def find_pairs(dataset: Dataset) -> list[ImagePair]:
        if source.subset:
            splits = (*TEST_SPLITS, *TRAIN_SPLITS)
            return dataset.find_pairs(splits, source.subset, require_subset=True)
        return dataset.find_pairs(TEST_SPLITS, protocol.subset)

    pairs = find_pairs(dataset) if protocol.has_targets else _find_inputs_without_targets(source)
    if not pairs and protocol.shave:  # The inputs are then downscaled from the targets.
        pairs = find_pairs(dataclasses.replace(dataset, layout="clean"))
    require(
        pairs,
        f"found no test images in {source.root or source.targets or source.inputs} for this"
        " benchmark; name the two directories with --inputs and --targets",
    )
    return [_resize_pair(pair, protocol.resize) for pair in pairs] if protocol.resize else pairs


def _has_alpha(image: ImageSource, pixels: ImageArray) -> bool:
    return pixels.shape[2] in ALPHA_CHANNEL_COUNTS and image.read_header().has_alpha


def _select_channels(
    color_counts: list[int], model_channels: ChannelCounts | None, keep_gray: bool
) -> ChannelCounts:
    """`color_counts` has the number of channels of each image in a pair, excluding alpha."""
    if model_channels is None:
        channels = max(3 if count == 1 and not keep_gray else count for count in color_counts)
        return channels, channels
    if keep_gray and color_counts == [1] and model_channels == (3, 3):
        return 1, 1
    return model_channels


def read_case(
    pair: ImagePair, scale: int, channels: ChannelCounts | None = None, keep_gray: bool = False
) -> tuple[ImageArray, ImageArray | None]:
    """Returns the (height, width, channels) input of `pair`, and its target or None.

    Args:
        pair: If it has no input, the target downscaled by `scale` is returned as the input.
        scale: The ratio of the target's size to the input's. The target is cropped to a multiple.
        channels: The model's channel counts, or None to derive them from the images.
        keep_gray: Whether a gray image keeps one channel instead of being converted to RGB.

    Raises:
        InputError: If an image is corrupt, or its size or channels do not match.
    """
    decoded = [image.decode() for image in pair.images]
    alpha_flags = list(map(_has_alpha, pair.images, decoded))
    color_counts = [
        pixels.shape[2] - has_alpha for pixels, has_alpha in zip(decoded, alpha_flags, strict=True)
    ]
    input_channels, target_channels = channels = _select_channels(color_counts, channels, keep_gray)
    if pair.inputs and pair.target and set(channels).isdisjoint(ALPHA_CHANNEL_COUNTS):
        check_alpha_channels(pair, decoded)
    converted = []
    for index, (image, pixels) in enumerate(zip(pair.images, decoded, strict=True)):
        expected_channels = input_channels if index < len(pair.inputs) else target_channels
        check_float_range(pixels, image.name)
        check_channels(pixels.shape[2], alpha_flags[index], expected_channels, image.name)
        converted.append(convert_channels(pixels, expected_channels, image.name))
    pair.check_sizes([pixels.shape for pixels in converted], scale)
    if pair.target is None:
        return np.concatenate(converted, 2), None
    *views, target = converted
    target = crop_to_multiple(target, scale)
    if views:
        return np.concatenate(views, 2), target
    return (downscale_bicubic(target, scale) if scale > 1 else target), target


def infer_subset(pair: ImagePair, root: Path | None) -> str:
    """Returns the innermost known test set in the path of `pair`, such as "cbsd68", or else ""."""
    root_parts = root.resolve().parts[-2:] if root else ()
    for directory in reversed([*root_parts, *Path(pair.name).parts[:-1]]):
        name = max(parse_directory_path(directory).subsets, default=directory.lower())
        if (dataset := get_known_dataset(name)).match:
            return dataset.alias_of or name
    return ""


def infer_scale(pairs: list[ImagePair]) -> int | None:
    """Returns the one scale factor in file names such as RealSR's Canon_001_LR4.png, or None."""
    matches = (_REALSR_INPUT_SUFFIX.search(pair.name.lower()) for pair in pairs)
    scales = {int(match[1]) for match in matches if match}
    return scales.pop() if len(scales) == 1 else None
