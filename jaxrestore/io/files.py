"""Directory traversal and atomic file writes."""

import contextlib
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxrestore.errors import InputError


def get_cache_directory(name: str) -> Path:
    """Returns the subdirectory `name` of jaxrestore's directory in the user's cache."""
    import platformdirs  # gpu_check imports this module on machines that lack platformdirs.

    return platformdirs.user_cache_path("jaxrestore") / name


def _raise_input_error(message: str) -> None:
    raise InputError(message)


def walk_directories(
    root: Path, skip: Path | None = None, on_error: Callable[[str], None] = _raise_input_error
) -> Iterator[tuple[Path, list[str]]]:
    """Yields each directory under `root` once, with the sorted names of its files.

    Symbolic links are followed. Hidden entries and the directory `skip` are left out. `on_error`
    gets a message for each directory that cannot be listed; by default, it raises InputError.
    """

    def report_error(error: OSError) -> None:
        on_error(f"cannot list {error.filename}: {error.strerror}")

    def filter_visible(names: list[str]) -> list[str]:
        return sorted(n for n in names if not n.startswith(".") and n != "__MACOSX")

    visited = {skip.resolve()} if skip and skip.resolve() != root.resolve() else set()
    for directory, subdirectories, names in root.walk(on_error=report_error, follow_symlinks=True):
        resolved = directory.resolve()
        subdirectories[:] = [] if resolved in visited else filter_visible(subdirectories)
        if resolved not in visited:
            visited.add(resolved)
            yield directory, filter_visible(names)


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a hidden temporary path, which is renamed to `path` if the block succeeds.

    With `durable`, the file is flushed to disk first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Deletes what `atomic_write` left in `directory` when its process was killed.

    No other process may be writing there.
    """
    for path in directory.glob(".partial-*"):
        path.unlink()


def _stringify_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stringify_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stringify_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns `value` as strict JSON, in which infinity and NaN become strings."""
    return json.dumps(_stringify_non_finite(value), indent=indent, default=str)


def write_json(path: Path, value: Any) -> None:
    """Writes `value` to `path` atomically, as `to_json` formats it."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(to_json(value, indent=2) + "\n")


def save_figure(figure: Any, path: Path) -> None:
    """Writes a Matplotlib `figure` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)
