"""Rejects an output path that would replace one of the command's inputs."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator

from jaxrestore.errors import InputError

type FilePath = str | os.PathLike[str]
type FileId = tuple[int, int | str]


def get_file_id(path: FilePath) -> FileId | None:
    """Returns a key that all links to a file share, or None if `path` does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Some network file systems report inode 0 for every file.
    return status.st_dev, status.st_ino or os.path.realpath(path)


def _iterate_module_files() -> Iterator[str]:
    for module in list(sys.modules.values()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str):
            yield path


def check_output_paths(
    outputs: Iterable[FilePath | None], inputs: Iterable[FilePath | None] = ()
) -> None:
    """Raises an InputError if an output is the same file as an input. None entries are skipped.

    Every loaded Python file is an input too, which covers configs, plugins and their imports.
    `inputs` is consumed only if an output exists, so it can be a generator that lists a dataset.
    """
    # The writers create missing directories, after which "missing/../file" resolves to "file".
    existing = {
        file_id: path
        for path in outputs
        if path and (file_id := get_file_id(os.path.realpath(path)))
    }
    if not existing:
        return
    for path in itertools.chain(_iterate_module_files(), inputs):
        if path and (file_id := get_file_id(path)) and file_id in existing:
            raise InputError(
                f"the output {existing[file_id]} would replace the input {path};"
                " use a different output path"
            )
