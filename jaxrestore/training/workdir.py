"""The names of a workdir's files, and the checks that protect them and the user's own files."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxrestore.config import Config
from jaxrestore.data.datasets import iterate_source_files
from jaxrestore.data.sources import FileImage, ImagePair
from jaxrestore.errors import InputError, require
from jaxrestore.io.files import remove_partial_files
from jaxrestore.io.path_checks import check_output_paths
from jaxrestore.weights.locate import WEIGHTS_FILE, resolve_weights_path

CONFIG_FILE = "config.json"
METRICS_FILE = "metrics.jsonl"
COMPARISON_FILE = "comparison.png"

_LOCK_FILE = ".lock"
_INPUT_LIST_FILE = "validation_inputs.txt"
_TARGET_LIST_FILE = "validation_targets.txt"
_REPORT_FILES = (METRICS_FILE, COMPARISON_FILE, _INPUT_LIST_FILE, _TARGET_LIST_FILE)
_OUTPUT_FILE_PATTERN = re.compile("|".join([r".*\.safetensors", *map(re.escape, _REPORT_FILES)]))


def get_best_weights_path(workdir: Path, metric: str) -> Path:
    """Returns the path of the weights with the best validation score on `metric`."""
    return workdir / f"best_{metric}.safetensors"


@contextlib.contextmanager
def lock_workdir(workdir: Path) -> Iterator[None]:
    """Creates and locks `workdir`, and deletes any partial files in it.

    The operating system releases the lock if the process is killed.

    Raises:
        InputError: If another trainer holds the lock.
    """
    workdir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(workdir / _LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another trainer is running in {workdir}; stop it or choose another --workdir"
        ) from None
    try:
        remove_partial_files(workdir)
        yield
    finally:
        lock.release()


def check_inputs_are_preserved(workdir: Path, config: Config, is_resuming: bool) -> None:
    """Raises `InputError` if training would replace or delete one of its own inputs."""

    def iterate_inputs() -> Iterator[str | Path]:
        if config.init_from and not is_resuming:
            yield resolve_weights_path(config.init_from)
        for source in (config.data, config.validation):
            yield from iterate_source_files(source)

    output_paths = [
        *(workdir / name for name in (CONFIG_FILE, WEIGHTS_FILE, _LOCK_FILE, *_REPORT_FILES)),
        *(get_best_weights_path(workdir, metric) for metric in config.validation.best),
        *workdir.glob("checkpoints/[0-9]*/**/*"),
    ]
    check_output_paths(output_paths, iterate_inputs())


def check_no_foreign_files(workdir: Path) -> None:
    """Raises `InputError` if `workdir`, which holds no run, has files that a run could replace."""
    names = [
        path.name for path in workdir.iterdir() if _OUTPUT_FILE_PATTERN.fullmatch(path.name.lower())
    ]
    require(
        not names,
        f"{workdir} holds no run but already contains {', '.join(names)}; choose another --workdir",
    )


def write_validation_lists(workdir: Path, pairs: list[ImagePair]) -> None:
    """Writes the paths of `pairs` as file lists for `evaluate --inputs` and `--targets`.

    A holdout has no directory that `evaluate` could read. Images in containers are not listed.
    """
    images_by_list_name = {
        _INPUT_LIST_FILE: [pair.inputs[0].origin for pair in pairs if pair.inputs],
        _TARGET_LIST_FILE: [pair.images[-1].origin for pair in pairs],
    }
    for list_name, images in images_by_list_name.items():
        if images and all(isinstance(image, FileImage) for image in images):
            lines = [os.fsencode(image.name) + b"\n" for image in images]
            (workdir / list_name).write_bytes(b"".join(lines))
