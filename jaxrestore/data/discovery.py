"""Lists the images under a directory, with the properties that their paths imply."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxrestore.data.containers import LMDB_DATA_FILE, list_lmdb_images, list_mat_images
from jaxrestore.data.naming import (
    DirectoryInfo,
    Role,
    infer_file_role,
    normalize_name,
    parse_directory_path,
)
from jaxrestore.data.sources import FileImage, ImageSource
from jaxrestore.errors import InputError, format_suggestion, require
from jaxrestore.io import formats
from jaxrestore.io.files import walk_directories

_MIN_ARRAY_IMAGE_SIZE = 8
_SIDD_BLOCKS_FILE = re.compile(r"(?P<set>validation|benchmark)(?P<role>noisy|gt)blockssrgb\.mat")


@dataclasses.dataclass(frozen=True, slots=True)
class ImageRecord:
    """An image under a dataset's root."""

    path: str
    """Relative to the root, with "/" as the separator."""
    stem: str
    """The file name without its suffix, in lower case and NFC."""
    directory: DirectoryInfo
    image: ImageSource

    @property
    def role(self) -> Role | None:
        """The role of the directory, or else the role that the file name implies."""
        return self.directory.role or infer_file_role(self.stem)

    @property
    def parent_path(self) -> str:
        """The directory of `path`, which is "" in the root."""
        return self.path.rpartition("/")[0]


def _is_comparison_image(directory: Path, name: str) -> bool:
    """Detects the comparison images that `train`, `evaluate` and `restore` write."""
    is_in_workdir = name == "comparison.png" and (directory / "metrics.jsonl").exists()
    return is_in_workdir or name.endswith((".sheet.png", ".comparison.png"))


def _has_image_shape(array_path: Path) -> bool:
    """Distinguishes images from the labels and statistics that datasets store as arrays."""
    try:
        shape = np.load(array_path, mmap_mode="r").shape
    except (ValueError, EOFError):  # The file contains Python objects, or is empty.
        return False
    return len(shape) in (2, 3) and sorted(shape)[-2] >= _MIN_ARRAY_IMAGE_SIZE


def _list_image_files(directory: Path, names: list[str]) -> dict[str, ImageSource]:
    names = formats.filter_image_names(names)
    names = [name for name in names if not _is_comparison_image(directory, name)]
    has_arrays = names and formats.is_array_file(names[0])
    if has_arrays and not any(_has_image_shape(directory / name) for name in names):
        return {}
    return {name: FileImage(os.path.join(directory, name)) for name in names}


def _iterate_image_groups(
    root: Path, benchmark_blocks: bool
) -> Iterator[tuple[str, dict[str, ImageSource]]]:
    """Yields the relative path of each directory or container, with its images by file name."""
    sidd_set = "benchmark" if benchmark_blocks else "validation"
    for directory, names in walk_directories(root):
        relative_path = "/".join(directory.relative_to(root).parts)
        if LMDB_DATA_FILE in names:
            yield relative_path, list_lmdb_images(directory)
            continue
        yield relative_path, _list_image_files(directory, names)
        for name in names:
            match = name.endswith((".mat", ".MAT")) and _SIDD_BLOCKS_FILE.fullmatch(name.lower())
            if match and match["set"] == sidd_set:
                yield f"validation/{match['role']}", list_mat_images(directory / name)


def find_images(
    root: Path, bare_scales: bool = False, benchmark_blocks: bool = False
) -> list[ImageRecord]:
    """Returns the images under `root`, including those in LMDB databases and SIDD's .mat files.

    Args:
        root: The directory to search recursively.
        bare_scales: Whether a directory named 2, 3 or 4 is a scale factor.
        benchmark_blocks: Whether to list SIDD's benchmark blocks instead of its validation blocks.

    Raises:
        InputError: If `root` is not a directory or contains no images.
    """
    require(root.exists(), f"{root} does not exist; expected a directory of images")
    require(root.is_dir(), f"{root} is a file; expected a directory of images")
    records = []
    for relative_path, images in _iterate_image_groups(root, benchmark_blocks):
        directory = parse_directory_path(relative_path, bare_scales)
        for name, image in images.items():
            path = f"{relative_path}/{name}" if relative_path else name
            stem = normalize_name(name.rpartition(".")[0])
            records.append(ImageRecord(path, stem, directory, image))
    require(records, f"there are no images in {root}; unpack the dataset there, or check the path")
    return records


def _list_subset_names(directory: str) -> set[str]:
    """Returns the known datasets in a path, and its subpaths such as "test" and "test/indoor"."""
    parts = normalize_name(directory).split("/")
    bounds = itertools.combinations(range(len(parts) + 1), 2)
    subpaths = ("/".join(parts[start:stop]) for start, stop in bounds)
    return {*filter(None, subpaths), *parse_directory_path(directory).subsets}


def filter_by_subset(records: list[ImageRecord], subset: str, root: Path) -> list[ImageRecord]:
    """Returns the `records` under any directory named `subset`, which may be `root` itself.

    Raises:
        InputError: If no directory has that name.
    """
    requested = normalize_name(Path(subset).as_posix())
    directories = {record.parent_path for record in records}
    names_by_directory = {directory: _list_subset_names(directory) for directory in directories}
    selected = [record for record in records if requested in names_by_directory[record.parent_path]]
    if selected:
        return selected
    root_parts = root.resolve().parts[-2:]
    root_subsets = parse_directory_path("/".join(root_parts)).subsets
    if requested in _list_subset_names(root_parts[-1]) | root_subsets:
        return records
    available = sorted(set[str]().union(*names_by_directory.values()))
    raise InputError(f"{root} has no subset {subset}; {format_suggestion(requested, available)}")
