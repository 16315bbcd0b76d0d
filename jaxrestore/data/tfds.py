"""Reads pairs from a tensorflow-datasets builder that is prepared as ArrayRecord files."""

import functools
import threading
from pathlib import Path
from typing import Any

import numpy as np

from jaxrestore.data.sources import ContainerImage, ImagePair
from jaxrestore.errors import require
from jaxrestore.imaging.types import ImageArray

_INFO_FILE = "dataset_info.json"


def is_builder_directory(directory: Path) -> bool:
    """Returns whether `directory` contains a prepared builder."""
    return (directory / _INFO_FILE).is_file()


def list_builder_pairs(directory: Path, split: str, features: tuple[str, ...]) -> list[ImagePair]:
    """Returns the pairs of `split`, or an empty list if the builder has no such split.

    Args:
        directory: The directory of the prepared builder.
        split: The name of a split, such as "train".
        features: The names of the input features, followed by the target's. If there is only a
            target and the builder has a single image feature, that feature is used.

    Raises:
        InputError: If the files are not ArrayRecords, or a feature is not an image.
    """
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(directory)
    if split not in builder.info.splits:
        return []
    require(
        builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD,
        f"{directory} has the file format {builder.info.file_format}, expected ArrayRecord;"
        " build it with --file_format array_record",
    )
    image_features = [
        name
        for name, feature in builder.info.features.items()
        if len(getattr(feature, "shape", ())) == 3
    ]
    if len(features) == len(image_features) == 1:
        features = tuple(image_features)
    require(
        set(features) <= set(image_features),
        f"{directory} has the image features {image_features}, expected {list(features)};"
        " set --data.features",
    )
    records, lock = builder.as_data_source(split=split), threading.Lock()

    @functools.lru_cache(maxsize=4)
    def read_record(index: int) -> Any:
        with lock:
            return records[index]

    def fetch_feature(index: int, feature: str) -> ImageArray:
        return np.asarray(read_record(index)[feature])

    pairs = []
    for index in range(len(records)):
        *inputs, target = (
            ContainerImage(
                directory / _INFO_FILE,
                f"{split}/{index}/{feature}",
                functools.partial(fetch_feature, index, feature),
            )
            for feature in features
        )
        pairs.append(ImagePair(f"{split}/{index:06}.png", tuple(inputs), target))
    return pairs
