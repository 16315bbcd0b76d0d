"""The job's side of the scheduler's protocol, and the entry point of a job's process.

    python -m experiments.benchmarks.gpu.protocol MODULE:FUNCTION JSON_KEYWORD_ARGUMENTS

The function yields result rows. Rows and GPU lock requests are prefixed lines on standard output,
and the scheduler grants each request with a line on standard input.
"""

import contextlib
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from typing import Literal

from experiments.benchmarks import Row
from jaxrestore.io.files import to_json

type LockMode = Literal["unlocked", "memory", "exclusive"]
"""At most one job holds the GPU lock. In "memory" mode it may allocate most of the GPU's memory
while the other jobs run. In "exclusive" mode the other jobs are also suspended."""

ROW_PREFIX, LOCK_PREFIX = "@row ", "@lock "
SCHEDULED_VARIABLE = "GPU_CHECK_SCHEDULED"
"""The scheduler sets this environment variable. Without it, lock requests return immediately."""

_MAX_ERROR_LENGTH, _MAX_TRACEBACK_LENGTH = 600, 6000
_OUT_OF_MEMORY_MARKERS = ("resource_exhausted", "out of memory", "alloc_failed")


def _send_message(prefix: str, payload: str) -> None:
    # The leading newline ends any partial line, such as a progress bar's.
    sys.stdout.write(f"\n{prefix}{payload}\n")
    sys.stdout.flush()


def set_gpu_lock(mode: LockMode) -> None:
    """Blocks until the scheduler grants `mode`. Process exit releases the lock."""
    if SCHEDULED_VARIABLE in os.environ:
        _send_message(LOCK_PREFIX, mode)
        if not sys.stdin.readline():
            raise SystemExit("the scheduler closed standard input")


@contextlib.contextmanager
def hold_gpu_lock(mode: LockMode, mode_after: LockMode = "unlocked") -> Iterator[None]:
    """Holds the GPU lock in `mode` during the block, and in `mode_after` afterwards.

    Use `mode_after="memory"` if the allocator keeps its memory until the process exits.
    """
    set_gpu_lock(mode)
    try:
        yield
    finally:
        set_gpu_lock(mode_after)


def describe_exception() -> Row:
    """Returns a failed row for the exception that is being handled."""
    return {
        "passed": False,
        "error": repr(sys.exception())[:_MAX_ERROR_LENGTH],
        "traceback": traceback.format_exc()[-_MAX_TRACEBACK_LENGTH:],
    }


def is_out_of_memory(row: Row) -> bool:
    """Returns whether `row` describes an allocation failure of JAX or PyTorch."""
    text = f"{row.get('error')} {row.get('traceback')}".lower()
    return any(marker in text for marker in _OUT_OF_MEMORY_MARKERS)


def main() -> int:
    """Runs the job that `sys.argv` names. Returns 1 if it raises an exception, else 0."""
    target, arguments = sys.argv[1:]
    try:
        for row in pkgutil.resolve_name(target)(**json.loads(arguments)):
            _send_message(ROW_PREFIX, to_json(row))
    except Exception:
        _send_message(ROW_PREFIX, to_json(describe_exception()))
        return 1
    return 0


if __name__ == "__main__":
    exit_code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)  # Interpreter shutdown would hold the GPU lock for seconds.
