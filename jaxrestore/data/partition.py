"""Assigns a config's image pairs to training and validation."""

import collections
import logging
from pathlib import Path
from typing import NamedTuple

from jaxrestore.config import Config, Data, Degradation, Source
from jaxrestore.data import leakage
from jaxrestore.data.cache import compute_digest
from jaxrestore.data.datasets import TEST_SPLITS, TRAIN_SPLITS, VALIDATION_SPLITS, Dataset
from jaxrestore.data.sources import ImagePair
from jaxrestore.errors import require

logger = logging.getLogger(__name__)


class Partition(NamedTuple):
    """Training and validation pairs that have no image in common."""

    training: list[ImagePair]
    validation: list[ImagePair]
    validates_on_test: bool = False
    """Whether `validation` contains test images."""


class _PairsBySplit(NamedTuple):
    training: list[ImagePair]
    """Includes the pairs that are in no split."""
    validation: list[ImagePair]
    test: list[ImagePair]


def digest_names(pairs: list[ImagePair]) -> str:
    """Returns a digest of the file names and file sizes of `pairs`, in order."""

    def list_file_sizes(pair: ImagePair) -> list[int]:
        return [image.get_signature()[0] for image in pair.images]

    return compute_digest([(Path(pair.name).name, list_file_sizes(pair)) for pair in pairs])


def hold_out(pairs: list[ImagePair], amount: float, by_scene: bool = True) -> Partition:
    """Moves some targets and their pairs to validation, in the order of their names' digests.

    Args:
        pairs: The pairs to divide.
        amount: The fraction (below 1) or the number of targets to hold out.
        by_scene: Whether to hold out whole scenes, until `amount` is reached or one scene is left.

    Raises:
        InputError: If `amount` leaves no target for training.
    """
    digest_by_target: dict[str, str] = {}
    for pair in pairs:
        digest_by_target.setdefault(pair.images[-1].name, compute_digest(pair.name))
    target_count = len(digest_by_target)
    if amount >= 1:
        holdout_count = int(amount)
    else:
        holdout_count = min(max(1, round(amount * target_count)), target_count - 1)
    require(
        holdout_count < target_count,
        f"--validation.holdout must be less than the number of targets, {target_count},"
        f" got {holdout_count}",
    )
    scene_keys = leakage.group_by_scene(pairs) if by_scene else {}
    targets_by_scene = collections.defaultdict(list)
    for name in digest_by_target:
        targets_by_scene[scene_keys.get(name, name)].append(name)
    scenes = sorted(targets_by_scene.values(), key=lambda names: digest_by_target[names[0]])
    held_out = set[str]()
    for names in scenes[:-1]:
        if len(held_out) < holdout_count:
            held_out.update(names)
    return Partition(
        [pair for pair in pairs if pair.images[-1].name not in held_out],
        [pair for pair in pairs if pair.images[-1].name in held_out],
    )


def migrate_holdout(
    partition: Partition, amount: float, recorded_digest: object
) -> Partition | None:
    """Returns the partition of a run that was started under an earlier holdout rule, or None.

    Earlier versions preferred the test split to a holdout, and held out single images instead of
    scenes. Such a run can resume only with the training set that it recorded.

    Args:
        partition: All training pairs, with the test split as validation if there is one.
        amount: The config's `validation.holdout`.
        recorded_digest: The `digest_names` of the training pairs, from the run's config.json.
    """
    if partition.validation and recorded_digest == digest_names(partition.training):
        return partition
    by_image = hold_out(partition.training, amount, by_scene=False)
    return by_image if recorded_digest == digest_names(by_image.training) else None


def _apply_holdout(partition: Partition, amount: float, recorded_digest: object) -> Partition:
    """A holdout takes precedence over the test split, unless it rounds to no images."""
    if not amount or (partition.validation and round(amount * len(partition.training)) == 0):
        return partition
    if recorded_digest and (migrated := migrate_holdout(partition, amount, recorded_digest)):
        return migrated
    return hold_out(partition.training, amount)


def _exclude_pairs(pairs: list[ImagePair], excluded: list[ImagePair]) -> list[ImagePair]:
    return leakage.exclude_images(pairs, (image for pair in excluded for image in pair.images))


def _group_by_split(pairs: list[ImagePair], source: Source) -> _PairsBySplit:
    is_test_pair = leakage.make_test_predicate(source)
    path = source.inputs or source.targets
    is_directory = path and ((source.root or Path()) / path).is_dir()
    groups = _PairsBySplit([], [], [])
    for pair in pairs:
        split = leakage.get_declared_split(pair) if is_directory else pair.split
        if is_test_pair(pair):
            groups.test.append(pair)
        elif split == "validation":
            groups.validation.append(pair)
        else:
            groups.training.append(pair)
    return groups


def _find_training_pairs(dataset: Dataset, data: Data) -> _PairsBySplit:
    """Returns the training pairs, and any validation and test pairs that are listed with them."""
    pairs = dataset.find_pairs(TRAIN_SPLITS, data.subset)
    location = data.root or data.targets or data.inputs
    require(
        pairs,
        f"found no training pairs in {location}; expected directories such as input/ and target/,"
        " or names such as NOISY and GT, outside the validation and test splits."
        " Name any two directories with --data.inputs and --data.targets",
    )
    if data.allow_test_images:
        return _PairsBySplit(pairs, [], [])
    training, validation, test = _group_by_split(pairs, data)
    if not training:
        training, validation = validation, []
    training = leakage.exclude_images(_exclude_pairs(training, test), dataset.list_test_images())
    example = (test or pairs)[0].images[0].origin.name
    require(
        training,
        f"{location} contains only test images, such as {example}; use the training split, or"
        " pass --data.allow-test-images if they are not test images",
    )
    if excluded_count := len(pairs) - len(training) - len(validation):
        suffix = f", such as {example}" if test else ""
        logger.info("Excluded %s test images from training%s", excluded_count, suffix)
    return _PairsBySplit(training, validation, test)


def _check_data_config(config: Config) -> None:
    data, model = config.data, config.model
    require(
        data.is_specified,
        "no training images are specified; pass --data.root DIR, or --data.inputs and"
        " --data.targets",
    )
    if not data.has_synthetic_inputs:
        return
    require(
        model.scale > 1 or data.degradation != Degradation(),
        "training on clean images needs a degradation, got none; pass one such as"
        " --data.degradation.noise 0 50",
    )
    require(
        model.in_channels == model.out_channels,
        f"the model has {model.in_channels} input and {model.out_channels} output channels, so it"
        " needs pairs rather than clean images",
    )


def _make_dataset(config: Config, source: Source) -> Dataset:
    data, model = config.data, config.model
    layout = "clean" if data.has_synthetic_inputs and not source.inputs else data.layout
    scale = data.scale or (model.scale if model.scale > 1 else None)
    return Dataset(source, layout, scale, dual_pixel=model.views == 2, features=data.features)


def find_partition(config: Config, recorded_digest: object = None) -> Partition:
    """Returns the training and validation pairs of `config`.

    Validation uses the first that exists of: the source in `config.validation`, the dataset's
    validation split, the holdout, and the dataset's test split.

    Args:
        config: The training config.
        recorded_digest: For a resumed run, the `digest_names` of its training pairs.

    Raises:
        InputError: If the images cannot be paired, or none is left for training.
    """
    _check_data_config(config)
    data, options = config.data, config.validation
    dataset = _make_dataset(config, data)
    training, validation, test = _find_training_pairs(dataset, data)
    if options.is_specified:
        splits = ("validation", *TEST_SPLITS)
        pairs = _make_dataset(config, options).find_pairs(splits, options.subset)
        require(pairs, f"found no validation pairs in {options.root or options.targets}")
        unassigned, validation, test = _group_by_split(pairs, options)
        validation = validation or unassigned
    elif not (data.targets or data.inputs):
        pairs = dataset.find_pairs(VALIDATION_SPLITS, options.subset)
        # Under a root, only test pairs are told apart, so the first group is the validation split.
        validation, _, test = _group_by_split(pairs, data)
    training = _exclude_pairs(training, validation + test)
    require(training, "every training image is also a validation image; expected separate images")
    partition = Partition(training, validation or test, bool(test and not validation))
    if not (validation or options.is_specified):
        partition = _apply_holdout(partition, options.holdout, recorded_digest)
    validation, limit = partition.validation, options.limit
    if limit and len(validation) > limit:
        validation = [validation[index * len(validation) // limit] for index in range(limit)]
    return partition._replace(validation=validation)
