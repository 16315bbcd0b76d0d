"""Orbax checkpoints of the training state, in one directory for each step.

Each holds `state`, a flat dictionary of arrays, with a format version and a checksum as metadata.
"""

import contextlib
import dataclasses
import logging
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxrestore.errors import InputError
from jaxrestore.training import cluster
from jaxrestore.training.step import TrainState
from jaxrestore.weights.serialization import check_format_version

FORMAT_VERSION = 1

_MAX_ERROR_LENGTH = 200

logger = logging.getLogger(__name__)


def _flatten_state(state: TrainState) -> dict[str, Any]:
    # Orbax reserves dots and slashes in keys.
    return {
        jax.tree_util.keystr(path, simple=True, separator=":").replace(".", ":"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _compute_checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for key in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[key]), checksum)
    return checksum


@contextlib.contextmanager
def _suppress_orbax_logs() -> Iterator[None]:
    """Suppresses the long tracebacks that Orbax logs for an error that it also raises."""
    absl_logger, asyncio_logger = logging.getLogger("absl"), logging.getLogger("asyncio")
    was_disabled, previous_hook = absl_logger.disabled, sys.unraisablehook

    def ignore_closed_event_loop(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    def should_log(record: logging.LogRecord) -> bool:
        return "exception was never retrieved" not in record.getMessage()

    absl_logger.disabled, sys.unraisablehook = True, ignore_closed_event_loop
    asyncio_logger.addFilter(should_log)
    yield
    # After an exception the filters stay installed, because pending transfers will also fail.
    absl_logger.disabled, sys.unraisablehook = was_disabled, previous_hook
    asyncio_logger.removeFilter(should_log)


def _summarize_error(error: Exception) -> str:
    match = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(match[1])) if match else str(error)[:_MAX_ERROR_LENGTH]


class CheckpointStore:
    """Lists and loads the checkpoints of the run in `workdir`."""

    def __init__(self, workdir: Path) -> None:
        self.directory = workdir.resolve() / "checkpoints"

    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, in ascending order."""
        # Orbax renames a directory to the step number after it has written every file.
        return sorted(int(path.name) for path in self.directory.glob("*") if path.name.isdecimal())

    def remove_incomplete(self) -> None:
        """Deletes the temporary directories of interrupted saves."""
        for directory in self.directory.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(directory, ignore_errors=True)

    def load(self, step: int, shapes: TrainState) -> TrainState:
        """Returns the state at `step` as NumPy arrays, with the structure of `shapes`.

        Raises:
            InputError: If the checkpoint has a newer format version.
            Exception: Of any other type, if the checkpoint is corrupt.
        """
        path = self.directory / str(step)
        metadata: Any = ocp.checkpointables_metadata(path).custom_metadata
        check_format_version(metadata["format_version"], FORMAT_VERSION, path)
        targets = {key: np.empty(x.shape, x.dtype) for key, x in _flatten_state(shapes).items()}
        with _suppress_orbax_logs():
            arrays = ocp.load_checkpointables(path, {"state": targets})["state"]
        if (checksum := _compute_checksum(arrays)) != metadata["checksum"]:
            raise ValueError(f"expected the checksum {metadata['checksum']}, got {checksum}")
        state: TrainState = jax.tree.unflatten(
            jax.tree.structure(shapes), [arrays[key] for key in targets]
        )
        return state

    def load_latest(self, shapes: TrainState) -> TrainState:
        """Returns the latest readable state, and renames any corrupt checkpoints after it.

        Raises:
            InputError: If no checkpoint is readable, or one has a newer format version.
        """
        corrupt_steps: list[int] = []
        for step in reversed(self.list_steps()):
            try:
                state = self.load(step, shapes)
                break
            except InputError:
                raise
            except Exception as error:  # JSON, TensorStore and Orbax raise different types.
                path, reason = self.directory / str(step), str(error)[:_MAX_ERROR_LENGTH]
                logger.error("CHECKPOINT %s IS CORRUPT: %s", path, reason)
                corrupt_steps.append(step)
        else:
            raise InputError(
                f"no checkpoint in {self.directory} can be read;"
                " restore one from a backup, or choose a new --workdir"
            )
        if corrupt_steps:
            logger.error("FALLING BACK to step %s", int(state.step))
        with cluster.synchronize_errors():
            if cluster.is_main_process():
                for step in corrupt_steps:
                    path = self.directory / str(step)
                    path.rename(path.with_name(f"{step}.damaged-{time.time_ns()}"))
        return state


@dataclasses.dataclass
class _PreserveStepsPolicy:
    """An Orbax preservation policy whose `steps` change during the run."""

    steps: Collection[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        return [checkpoint.step in self.steps for checkpoint in checkpoints]


class CheckpointSaver:
    """Writes checkpoints asynchronously, and deletes old ones after each successful save.

    It keeps the latest `keep_last` checkpoints, the multiples of `keep_every`, and the best ones.
    Every process must make each call.
    """

    def __init__(self, store: CheckpointStore, keep_last: int, keep_every: int | None) -> None:
        self._store = store
        self._best_policy = _PreserveStepsPolicy()
        orbax_policies = ocp.training.preservation_policies
        policies = [orbax_policies.LatestN(keep_last), self._best_policy]
        if keep_every:
            policies.append(orbax_policies.EveryNSteps(keep_every))
        self._checkpointer = ocp.training.Checkpointer(
            store.directory,
            preservation_policy=orbax_policies.AnyPreservationPolicy(policies),
            lightweight_initialize=True,  # A corrupt old checkpoint must not stop the run.
        )
        self._executor = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None

    def save(
        self, state: TrainState, best_steps: Collection[int], on_saved: Callable[[], None]
    ) -> None:
        """Waits for the previous save, and starts to save `state`.

        Args:
            state: NumPy arrays, which must not change until the save is complete.
            best_steps: Steps whose checkpoints must not be deleted.
            on_saved: Called in a background thread when the checkpoint is complete.
        """
        self.wait()
        self._best_policy.steps = best_steps
        arrays, step = _flatten_state(state), int(state.step)
        metadata = {"format_version": FORMAT_VERSION, "checksum": _compute_checksum(arrays)}
        with self._wrap_write_errors(step):
            response = self._checkpointer.save_checkpointables_async(
                step, {"state": arrays}, force=True, custom_metadata=metadata
            )

        def finish_save() -> None:
            with self._wrap_write_errors(step):
                response.result()
            on_saved()

        self._pending_save = self._executor.submit(finish_save)

    def wait(self) -> None:
        """Waits for the pending save, and raises `InputError` if it failed."""
        pending_save, self._pending_save = self._pending_save, None
        with cluster.synchronize_errors():
            if pending_save:
                pending_save.result()

    def close(self) -> None:
        """Lets the pending save finish, so that an unrelated exception does not discard it."""
        self._executor.shutdown()
        # `wait` has raised any failure, unless another exception is propagating.
        with contextlib.suppress(Exception):
            self._checkpointer.close()

    @contextlib.contextmanager
    def _wrap_write_errors(self, step: int) -> Iterator[None]:
        try:
            with _suppress_orbax_logs():
                yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            self._store.remove_incomplete()
            raise InputError(
                f"could not write {self._store.directory / str(step)} ({_summarize_error(error)})."
                " Earlier checkpoints are intact; free some disk space and run the same command"
                " again"
            ) from error
