"""Records passed self-checks in the directory of JAX's persistent compilation cache.

Failures are not recorded: their cause may be transient, and every process should report them.
"""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import jax
import jaxlib.version

_DIGEST_LENGTH = 16


@functools.cache
def compute_source_digest() -> str:
    """Returns a hexadecimal hash of all of jaxscan's source files."""
    paths = sorted(Path(__file__).parent.parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _get_marker_path(key: str) -> Path | None:
    """Returns None unless the compilation cache is a local directory."""
    directory = jax.config.jax_compilation_cache_dir
    if not directory or "://" in str(directory):
        return None
    full_key = repr((key, compute_source_digest(), jax.__version__, jaxlib.version.__version__))
    return Path(directory, "jaxscan-passed", hashlib.sha256(full_key.encode()).hexdigest())


def has_passed(key: str) -> bool:
    """Returns whether the self-check `key` has passed with this jaxscan source and JAX version."""
    path = _get_marker_path(key)
    return path is not None and os.path.exists(path)


def record_pass(key: str) -> None:
    """Records that the self-check `key` has passed, if there is a writable cache directory."""
    if path := _get_marker_path(key):
        with contextlib.suppress(OSError):  # The next process repeats the check.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
