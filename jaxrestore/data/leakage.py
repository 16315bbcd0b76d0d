"""Keeps test images out of training, and each scene in one split."""

import functools
import os
import re
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from jaxrestore.config import Source
from jaxrestore.data import naming
from jaxrestore.data.known_datasets import Split
from jaxrestore.data.naming import parse_directory_path
from jaxrestore.data.sources import ContainerImage, ImagePair, ImageSource
from jaxrestore.io.path_checks import get_file_id

_MIN_SEQUENCE_COUNT = 20
"""With this many directories, each is treated as one scene rather than as a collection."""
_SCENE_PATTERNS = (
    re.compile(r"(?:^|/)\d{4}_(\d{3})_[a-z0-9]{2}_\d{5}_\d{5}_\d{4}_[lnh]/"),  # SIDD's scene
    re.compile(r"(gopr\d{4})"),  # The video of a GoPro or HIDE frame
    re.compile(r"(.+)_s\d{3,}\.\w+$"),  # BasicSR's crops
    re.compile(r"(.*_crops/.+)-\d+\.\w+$"),  # Restormer's crops
)


def get_declared_split(pair: ImagePair) -> Split | None:
    """Returns the value of a list's split column, or else the split that `pair.name` is in."""
    return pair.split or parse_directory_path(pair.name.rpartition("/")[0]).split


def _get_layout_components(directory: Path) -> list[str]:
    """Returns the trailing components of `directory` that belong to a dataset's layout.

    For /home/user/data/test/GoPro/input these are test, GoPro and input.
    """
    names: list[str] = []
    for path in (directory, *directory.parents):
        # A project directory named "test" that contains the working directory is not a split.
        if naming.is_benchmark_name(path.name) or not Path.cwd().is_relative_to(path):
            names.insert(0, path.name)
        info = parse_directory_path(path.name, bare_scales=True)
        if info.split or not (info.role or info.scale or info.subsets):
            if naming.is_benchmark_name(path.parent.name):
                names.insert(0, path.parent.name)
            break
    return names


def _is_test_directory(directory: Path, base: Path) -> bool:
    """Below `base` any split name counts. Elsewhere only exact names do, unlike "test_run"."""
    if directory.is_relative_to(base):
        names = directory.relative_to(base).parts
        if parse_directory_path("/".join(names)).split == "test":
            return True
        return naming.has_test_directory([*_get_layout_components(base), *names])
    ancestor = next((path for path in directory.parents if base.is_relative_to(path)), Path())
    names = directory.parts[len(ancestor.parts) :]
    return any(map(naming.has_test_directory, (names, _get_layout_components(directory))))


def make_test_predicate(source: Source) -> Callable[[ImagePair], bool]:
    """Returns a function that detects the test pairs of `source`, also behind symbolic links."""

    def get_base_directory(path: Path | None) -> Path:
        path = source.root or path or Path()
        return path.parent if path.is_file() else path

    input_base = get_base_directory(source.inputs)
    target_base = get_base_directory(source.targets or source.inputs)

    @functools.cache
    def is_test_directory(directory: str, base: Path) -> bool:
        return any(
            _is_test_directory(Path(resolve(directory)), Path(resolve(base)))
            for resolve in (os.path.abspath, os.path.realpath)
        )

    def is_test_image(image: ImageSource, base: Path) -> bool:
        image = image.origin
        if isinstance(image, ContainerImage):
            if image.container.suffix.lower() == ".mat":  # SIDD's validation blocks.
                return False
            paths = [os.path.join(image.container.parent, image.key)]
        else:
            paths = [image.name]
            if os.path.islink(image.name):
                paths.append(os.path.realpath(image.name))
        return any(is_test_directory(os.path.dirname(path), base) for path in paths)

    def is_test_pair(pair: ImagePair) -> bool:
        return (
            pair.split == "test"
            or any(is_test_image(image, input_base) for image in pair.inputs)
            or is_test_image(pair.images[-1], target_base)
        )

    return is_test_pair


def exclude_images(pairs: list[ImagePair], images: Iterable[ImageSource]) -> list[ImagePair]:
    """Returns the pairs that use none of `images`, through any symbolic or hard link."""
    get_container_id = functools.cache(get_file_id)

    def get_image_id(image: ImageSource) -> Hashable:
        image = image.origin
        if isinstance(image, ContainerImage):
            return get_container_id(image.container), image.key
        return get_file_id(image.name) or image.name

    excluded = set(map(get_image_id, images))
    if not excluded:
        return pairs
    return [pair for pair in pairs if excluded.isdisjoint(map(get_image_id, pair.images))]


def group_by_scene(pairs: list[ImagePair]) -> dict[str, str]:
    """Maps each target's name to a key that the crops or frames of one scene share."""
    paths = {pair.images[-1].name: Path(pair.images[-1].origin.name) for pair in pairs}
    has_sequences = len({path.parent for path in paths.values()}) >= _MIN_SEQUENCE_COUNT
    scenes = {}
    for name, path in paths.items():
        path_suffix = "/".join(path.parts[-3:]).lower()
        matches = filter(None, (pattern.search(path_suffix) for pattern in _SCENE_PATTERNS))
        default_key = str(path.parent) if has_sequences else name
        scenes[name] = next((match[1] for match in matches), default_key)
    # A single scene cannot be split, so its images are held out individually.
    return scenes if len(set(scenes.values())) > 1 else {name: name for name in scenes}
