"""A config's training and validation pairs, checked, cached and ready to sample."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxrestore.config import Config, Data, Degradation
from jaxrestore.data import cache, conversions
from jaxrestore.data.partition import Partition, digest_names, find_partition
from jaxrestore.data.patches import Example, PatchSampler
from jaxrestore.data.sources import ImagePair
from jaxrestore.errors import require
from jaxrestore.imaging.conversion import estimate_white_level
from jaxrestore.io.files import get_cache_directory

logger = logging.getLogger(__name__)

_WHITE_LEVEL_SAMPLE_COUNT = 16
_NAME_DIGEST_KEY = "digest of file names and sizes"


@dataclasses.dataclass(frozen=True)
class Splits:
    """The training and validation pairs of a run, with the reader of their images."""

    config: Config
    training: list[ImagePair]
    validation: list[ImagePair]
    read: cache.ImageReader
    validates_on_test: bool = False
    """Whether `validation` contains test images, whose scores must not select weights."""

    def make_patch_sampler(self, crop: int) -> PatchSampler:
        """Returns a sampler of training examples whose inputs are `crop` pixels square."""
        config = self.config
        largest_crop = config.crop or max(stage.crop for stage in config.stages)
        return PatchSampler(self.read, config.data, config.model.scale, crop, largest_crop)

    def get_validation_example(self, index: int) -> Example:
        """Returns the example of `validation[index]`, with the same crop and noise on each call."""
        options = self.config.validation
        data = dataclasses.replace(self.config.data, augment="none")
        if options.noise is not None:
            degradation = Degradation(noise=(options.noise, options.noise))
            data = dataclasses.replace(data, degradation=degradation)
        sampler = PatchSampler(self.read, data, self.config.model.scale, options.crop)
        return sampler(self.validation[index], np.random.default_rng(index))

    def estimate_white_level(self) -> float:
        """Returns the fraction of the dtype's range that a sample of the training inputs uses."""
        stride = max(1, len(self.training) // _WHITE_LEVEL_SAMPLE_COUNT)
        images = (self.read(pair.images[0]) for pair in self.training[::stride])
        return float(max(map(estimate_white_level, images)))

    def compute_fingerprint(self) -> dict[str, object]:
        """Returns the `dataset` entry of config.json.

        It depends on the names, order and content of the training files, but not on their location.
        """
        digest_directory = _get_cache_root(self.config.data) / "digests"
        return {
            "pairs": len(self.training),
            _NAME_DIGEST_KEY: digest_names(self.training),
            "digest of their content": cache.digest_content(self.training, digest_directory),
        }

    def digest_validation(self) -> str:
        """Returns a digest that changes when validation scores stop being comparable."""
        options = self.config.validation
        return cache.compute_digest((digest_names(self.validation), options.crop, options.noise))


def _get_cache_root(data: Data) -> Path:
    return data.cache or get_cache_directory("images")


def _get_dataset_cache_directory(data: Data, channels: cache.ChannelCounts) -> Path:
    dataset_paths = [path.resolve() for path in (data.root, data.inputs, data.targets) if path]
    cache_root = _get_cache_root(data).resolve()
    for path in dataset_paths:
        require(
            not cache_root.is_relative_to(path),
            f"the cache {cache_root} would be inside the dataset {path}; set --data.cache to a"
            " directory outside it",
        )
    is_rgb = channels == (3, 3)
    return cache_root / cache.compute_digest(dataset_paths if is_rgb else (dataset_paths, channels))


def _log_partition(partition: Partition) -> None:
    training_count, validation_count = len(partition.training), len(partition.validation)
    if partition.validates_on_test:
        logger.info(
            "Training on %s images, scoring %s test images. Test scores do not select best"
            " weights; for those, pass --validation.root DIR or --validation.holdout 0.1",
            training_count,
            validation_count,
        )
    elif validation_count:
        logger.info("Training on %s images, validating on %s", training_count, validation_count)
    else:
        logger.info(
            "Training on %s images, with no validation files. For scores, pass --validation.root"
            " DIR or --validation.holdout 0.1",
            training_count,
        )


def prepare_splits(config: Config, fingerprint: Mapping[str, object] | None = None) -> Splits:
    """Finds and checks the pairs of `config`, and decodes them into the cache if it is enabled.

    Args:
        config: The training config.
        fingerprint: For a resumed run, the recorded result of `Splits.compute_fingerprint`.

    Raises:
        InputError: If an image is missing, unmatched or corrupt, or does not suit the model.
    """
    data, model = config.data, config.model
    partition = find_partition(config, (fingerprint or {}).get(_NAME_DIGEST_KEY))
    training, validation = partition.training, partition.validation
    if data.resize:
        require(
            model.scale == 1,
            f"data.resize needs a model with scale 1, got a model with scale {model.scale}",
        )
        resize = functools.partial(conversions.resize_to_square, size=data.resize)
        training = [pair.map_images(resize) for pair in training]
        validation = [pair.map_images(resize) for pair in validation]
    pairs, channels = training + validation, model.image_channels
    read: cache.ImageReader
    if data.use_cache:
        directory = _get_dataset_cache_directory(data, channels)
        read = cache.ImageCache(directory, pairs, model.scale, channels)
    else:
        read = cache.make_uncached_reader(pairs, model.scale, channels)
    _log_partition(partition)
    return Splits(config, training, validation, read, partition.validates_on_test)
