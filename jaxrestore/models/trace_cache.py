"""Stores what a command has learned by tracing a network, so that the next process need not trace.

JAX's compilation cache is keyed by the lowered program, so it saves only the compilation.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

from jaxrestore.config.loader import has_loaded_python_file
from jaxrestore.io.files import atomic_write, get_cache_directory
from jaxrestore.runtime import process

_TRACED_LIBRARIES = ("jax", "jaxlib", "flax", "einops", "numpy")
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def is_enabled() -> bool:
    """Returns whether this is a command without a plugin or a config file.

    No key could cover what other Python code changes.
    """
    return process.is_configured.is_set() and not has_loaded_python_file()


@functools.cache
def _compute_environment_digest() -> str:
    """Hashes this package's source, the versions of the traced libraries, and JAX's variables."""
    source_paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in _TRACED_LIBRARIES]
    variables = sorted(item for item in os.environ.items() if item[0].startswith("JAX_"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in source_paths))
    digest.update(repr((versions, variables)).encode())
    return digest.hexdigest()


def _get_entry_path(key: object) -> Path:
    full_key = repr((key, _compute_environment_digest()))
    return get_cache_directory("traced") / hashlib.sha256(full_key.encode()).hexdigest()


def read_entry(key: object) -> bytes | None:
    """Returns the content stored under `repr(key)`, or None if it is missing or corrupt."""
    if is_enabled():
        with contextlib.suppress(OSError):
            entry = _get_entry_path(key).read_bytes()
            checksum, content = entry[:_CHECKSUM_SIZE], entry[_CHECKSUM_SIZE:]
            return content if checksum == hashlib.sha256(content).digest() else None
    return None


def write_entry(key: object, content: bytes) -> None:
    """Stores `content` under `repr(key)`, if the cache is enabled and writable."""
    if is_enabled():
        with contextlib.suppress(OSError), atomic_write(_get_entry_path(key), False) as path:
            path.write_bytes(hashlib.sha256(content).digest() + content)
