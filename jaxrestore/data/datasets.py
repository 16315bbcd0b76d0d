"""Finds the pairs of one split of a dataset, in the layout in which it is distributed."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrestore.config import Layout, Source
from jaxrestore.data import tfds
from jaxrestore.data.discovery import ImageRecord, filter_by_subset, find_images
from jaxrestore.data.known_datasets import Split, get_known_dataset
from jaxrestore.data.layouts import LAYOUTS, LayoutSpec
from jaxrestore.data.lists import iterate_listed_paths, read_image_list, read_pair_list
from jaxrestore.data.matching import match_pairs
from jaxrestore.data.naming import DirectoryInfo, Role, strip_role_tokens
from jaxrestore.data.sources import ContainerImage, ImagePair, ImageSource
from jaxrestore.errors import InputError, require

logger = logging.getLogger(__name__)

# Splits in order of preference. None stands for the images that are in no split.
TRAIN_SPLITS: tuple[Split | None, ...] = ("train", None)
VALIDATION_SPLITS: tuple[Split | None, ...] = ("validation", "test")
TEST_SPLITS: tuple[Split | None, ...] = ("test", "validation", None)


def _check_source_directories(records: list[ImageRecord]) -> None:
    """A directory named "source" contains inputs only if another one is named as the targets."""
    if any(record.role == "target" for record in records):
        return
    for record in records:
        path_parts = record.path.lower().split("/")
        if record.directory.role == "input" and {"source", "sources"}.intersection(path_parts):
            raise InputError(
                f"cannot determine whether {Path(record.image.name).parent} contains degraded or"
                " clean images; name the directories with --inputs and --targets (in training,"
                " --data.inputs and --data.targets), or rename them to input and target"
            )


def iterate_source_files(source: Source, is_paired: bool = False) -> Iterator[str | Path]:
    """Yields the lists, images and containers that `source` names, of every split.

    With `is_paired`, it skips the images of a root that have neither a role nor a split.
    """
    base = source.root or Path()
    explicit_paths = [base / path for path in (source.inputs, source.targets) if path]
    for path in explicit_paths or filter(None, [source.root]):
        if path.is_file():
            yield path
            yield from iterate_listed_paths(path, source.root if explicit_paths else None)
        elif tfds.is_builder_directory(path):
            yield from path.iterdir()
        else:
            records = find_images(path)
            has_inputs = any(record.role == "input" for record in records)
            if is_paired and has_inputs and not explicit_paths:
                records = [record for record in records if record.role or record.directory.split]
            yield from {
                image.container if isinstance(image, ContainerImage) else image.name
                for image in (record.image for record in records)
            }
            yield from path.rglob("Benchmark*.mat", case_sensitive=False)


def _list_clean_images(records: list[ImageRecord], split: Split | None) -> list[ImagePair]:
    """Returns the clean images of `split`, as pairs without inputs."""
    # A mixture such as DFWB has DIV2K_train_HR beside directories that name no split.
    splits = (split, None) if split == "train" else (split,)
    records = [record for record in records if record.directory.split in splits]
    _check_source_directories(records)
    clean = [record for record in records if record.directory.role in (None, "target")]
    if split != "train" and any(record.directory.role for record in clean):
        clean = [record for record in clean if record.directory.role]

    def get_key(record: ImageRecord) -> tuple[DirectoryInfo, str]:
        return record.directory, strip_role_tokens(record.stem)

    target_keys = {get_key(record) for record in clean if record.role == "target"}
    clean = [item for item in clean if item.role != "input" or get_key(item) not in target_keys]
    if clean and (skipped_count := len(records) - len(clean)):
        logger.info("Skipped %s images that are not named as clean images", skipped_count)
    return [ImagePair(record.path, (), record.image) for record in clean]


def _pair_lists_by_line(inputs: Path, targets: Path, root: Path | None) -> list[ImagePair]:
    input_rows, target_rows = read_image_list(inputs, root), read_image_list(targets, root)
    require(
        len(input_rows) == len(target_rows),
        f"{inputs} lists {len(input_rows)} files but {targets} lists {len(target_rows)};"
        " expected equal counts, since they are paired by line",
    )
    return [
        ImagePair(row.name, row.images, target_row.target, row.split or target_row.split)
        for row, target_row in zip(input_rows, target_rows, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A dataset on disk. Its root directory is scanned once, on first use."""

    source: Source
    layout: Layout = "paired"
    scale: int | None = None
    """The scale factor to select, in a dataset that has several."""
    dual_pixel: bool = False
    """Whether an input consists of a left and a right view."""
    features: tuple[str, str] = ("lr", "hr")
    """The input and target features of a tensorflow-datasets builder."""

    def find_pairs(
        self,
        splits: Sequence[Split | None],
        subset: str | None = None,
        require_subset: bool = False,
    ) -> list[ImagePair]:
        """Returns the pairs of the first of `splits` that has any, or else an empty list.

        If the source has `inputs` or `targets`, all their pairs are returned, of every split.

        Args:
            splits: The splits in order of preference.
            subset: The name of a directory under the root, to which the search is limited.
            require_subset: Whether `subset` must exist even if it is the default of a shipped
                config or a protocol, such as "gopro". Any other subset always must.

        Raises:
            InputError: If a path or the subset does not exist, or a file cannot be matched.
        """
        required_subset = None
        if subset and (require_subset or not get_known_dataset(subset.lower()).is_default_subset):
            required_subset = subset
        has_explicit_paths = self.source.inputs or self.source.targets
        is_builder = not has_explicit_paths and tfds.is_builder_directory(self._root)
        require(
            not (required_subset and (has_explicit_paths or is_builder)),
            f"the subset {subset} names a directory under a dataset's root, so it cannot be"
            " combined with inputs, targets or a tensorflow-datasets builder; omit it",
        )
        if has_explicit_paths:
            return self._convert_pairs(self._find_explicit_pairs())
        if is_builder:
            features = self.features if self._spec.has_inputs else self.features[1:]
            root = self._root.absolute()
            candidates = (tfds.list_builder_pairs(root, str(split), features) for split in splits)
        else:
            if required_subset:
                records = filter_by_subset(self._records, required_subset, self._root)
            else:
                records = self._select_default_subset(splits, subset)
            list_pairs = self._match_split if self._spec.has_inputs else _list_clean_images
            candidates = (list_pairs(records, split) for split in splits)
        return self._convert_pairs(next(filter(None, candidates), []))

    def list_test_images(self) -> list[ImageSource]:
        """Returns the images in the test split of the root directory, paired or not."""
        if self.source.inputs or self.source.targets or tfds.is_builder_directory(self._root):
            return []
        return [record.image for record in self._records if record.directory.split == "test"]

    @property
    def _spec(self) -> LayoutSpec:
        return LAYOUTS[self.layout]

    @property
    def _root(self) -> Path:
        if self.source.root is None:
            raise InputError("a dataset needs a root, inputs or targets, got none of them")
        return self.source.root

    @functools.cached_property
    def _records(self) -> list[ImageRecord]:
        return find_images(self._root.absolute(), bare_scales=self._spec.bare_scales)

    def _select_default_subset(
        self, splits: Sequence[Split | None], subset: str | None
    ) -> list[ImageRecord]:
        if not subset:
            return self._records
        records = [item for item in self._records if subset.lower() in item.directory.subsets]
        if any(record.directory.split in splits for record in records):
            return records
        # If the root is the subset itself, the relative paths do not contain its name.
        return [record for record in self._records if not record.directory.subsets]

    def _match_split(self, records: list[ImageRecord], split: Split | None) -> list[ImagePair]:
        records = [record for record in records if record.directory.split == split]
        by_role = self._group_by_role(self._select_scale(records))
        inputs, targets, unclassified = by_role["input"], by_role["target"], by_role[None]
        if self._spec.has_shared_targets and not targets:
            # HIDE has the targets of all splits in GT/, and its inputs directly in train/.
            targets = [record for record in self._records if record.role == "target"]
            inputs, unclassified = inputs + unclassified, []
        views = [by_role["left"], by_role["right"]] if self.dual_pixel else [inputs]
        if not views[0]:
            return []
        _check_source_directories([*views[0], *targets])
        paired_directories = {record.directory for record in (*views[0], *targets)}
        for record in unclassified:
            require(
                record.directory not in paired_directories,
                f"{record.image.name} is among paired files but is named like neither an input nor"
                " a target; rename or remove it",
            )
        pairs, rule = match_pairs(views, targets, self._spec.match_rules)
        location = f"the {split} split of {self._root}" if split else self._root
        logger.info("%s pairs in %s, matched by %s", len(pairs), location, rule)
        if unclassified:
            logger.info(
                "Skipped %s images that are neither inputs nor targets, such as %s",
                len(unclassified),
                unclassified[0].path,
            )
        return pairs

    def _group_by_role(self, records: list[ImageRecord]) -> dict[Role | None, list[ImageRecord]]:
        by_role: dict[Role | None, list[ImageRecord]] = collections.defaultdict(list)
        for record in records:
            pair_key = record.directory.pair_key
            if not (self._spec.has_view_directories and pair_key.endswith(("_l", "_r"))):
                by_role[record.role].append(record)
            elif record.role == "input":
                # DPDD's views in test_l and test_r are paired with the targets in test_c.
                directory = dataclasses.replace(record.directory, pair_key=f"{pair_key[:-1]}c")
                view: Role = "left" if pair_key.endswith("_l") else "right"
                by_role[view].append(dataclasses.replace(record, directory=directory))
        return by_role

    def _select_scale(self, records: list[ImageRecord]) -> list[ImageRecord]:
        scales = sorted({record.directory.scale for record in records if record.directory.scale})
        require(
            self.scale in scales if self.scale and scales else len(scales) <= 1,
            f"{self.source.root or self.source.inputs} has the scale factors {scales}; choose one"
            f" with --scale (in training, --data.scale), got {self.scale}",
        )
        if not self.scale:
            return records
        return [record for record in records if record.directory.scale in (None, self.scale)]

    def _find_explicit_pairs(self) -> list[ImagePair]:
        """Returns the pairs of the source's `inputs` and `targets`."""
        root = self.source.root
        inputs, targets = (
            path and ((root or Path()) / path).absolute()
            for path in (self.source.inputs, self.source.targets)
        )
        if inputs and inputs.is_file() and not targets and self._spec.has_inputs:
            return read_pair_list(inputs, root)
        if targets is None:
            raise InputError(
                f"the inputs {inputs} need targets; also pass the directory or list of clean images"
            )
        if not self._spec.has_inputs:
            require(
                not inputs,
                f"the layout {self.layout} has no inputs, got {inputs}; use --data.layout paired",
            )
            if targets.is_file():
                return read_image_list(targets, root)
            return [ImagePair(record.path, (), record.image) for record in find_images(targets)]
        if inputs is None:
            raise InputError(
                f"the targets {targets} need inputs; also pass the directory or list of degraded"
                " images"
            )
        if inputs.is_file() and targets.exists() and inputs.samefile(targets):
            return read_pair_list(inputs, root)
        require(
            inputs.resolve() != targets.resolve(),
            f"inputs and targets are both {inputs}; expected two different directories",
        )
        if inputs.is_file() and targets.is_file():
            return _pair_lists_by_line(inputs, targets, root)
        views = [self._select_scale(find_images(inputs))]
        pairs, rule = match_pairs(views, find_images(targets), self._spec.match_rules)
        logger.info("%s pairs in %s and %s, matched by %s", len(pairs), inputs, targets, rule)
        return pairs

    def _convert_pairs(self, pairs: list[ImagePair]) -> list[ImagePair]:
        convert_pair = self._spec.convert_pair
        if self.dual_pixel or convert_pair is None:
            return pairs
        return [convert_pair(pair) for pair in pairs]
