"""Writes a run's metrics to metrics.jsonl, TensorBoard and the progress bar."""

import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter
from tqdm import tqdm

from jaxrestore.config import Config
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io.files import to_json
from jaxrestore.training.workdir import METRICS_FILE

type RowCallback = Callable[[dict[str, Any]], object]

_UPDATE_METRICS = ("loss", "grad_norm", "lr")
_PROGRESS_BAR_METRICS = ("loss", "val_psnr")
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_FILE_REFRESH_SECONDS = 20  # A log file retains every redraw of the progress bar.


def _truncate_rows(path: Path, first_new_step: int) -> None:
    """Deletes the rows from `first_new_step` on, and any incomplete row."""
    with path.open("a+b") as file:
        file.seek(0)
        retained_lines = itertools.takewhile(
            lambda line: line.endswith(b"}\n") and json.loads(line)["step"] < first_new_step, file
        )
        file.truncate(sum(map(len, retained_lines)))


def read_initial_psnr(workdir: Path, validation_digest: str) -> float | None:
    """Returns the PSNR at step 0, or None unless it was measured on the same validation images."""
    path = workdir / METRICS_FILE
    if not path.exists():
        return None
    with path.open() as file:
        first_row = json.loads(file.readline() or "{}")
    is_comparable = first_row.get("validation_digest") == validation_digest
    return first_row.get("val_psnr") if is_comparable else None


def _add_score_prefix(scores: Mapping[str, float]) -> dict[str, float]:
    return {f"val_{name}": score for name, score in scores.items()}


class MetricsLogger:
    """Logs the steps after `start_step`, and discards any earlier records of those steps.

    `on_row` is called with each row of metrics.jsonl after it is written.
    """

    def __init__(
        self, workdir: Path, config: Config, start_step: int, on_row: RowCallback | None = None
    ) -> None:
        self._config = config
        self._on_row = on_row
        # A run that starts again from the beginning also repeats its validation at step 0.
        first_new_step = start_step + 1 if start_step else 0
        _truncate_rows(workdir / METRICS_FILE, first_new_step)
        self._file = (workdir / METRICS_FILE).open("a", buffering=1)
        self._tensorboard = SummaryWriter(
            str(workdir / "tensorboard"),
            purge_step=first_new_step,
            filename_suffix=f".{os.getpid()}",
        )
        is_terminal = sys.stderr.isatty()
        self._progress_bar = tqdm(
            desc="Training",
            total=config.steps,
            initial=start_step,
            unit="step",
            dynamic_ncols=True,
            smoothing=0.05,
            miniters=1,
            mininterval=_TERMINAL_REFRESH_SECONDS if is_terminal else _LOG_FILE_REFRESH_SECONDS,
        )
        self._postfix: dict[str, str] = {}

    def log_step(
        self, step: int, metrics: Mapping[str, float], scores: Mapping[str, float]
    ) -> None:
        """Logs the training `metrics` of `step`, and its validation `scores` as val_<name>."""
        prefixed_scores = _add_score_prefix(scores)
        row = {"step": step, **metrics, **prefixed_scores}
        self._file.write(to_json(row) + "\n")
        if step % self._config.log_every == 0 or step in (1, self._config.steps):
            self._add_scalars(step, metrics)
        self._add_scalars(step, prefixed_scores)
        self._postfix |= {name: f"{row[name]:.4g}" for name in _PROGRESS_BAR_METRICS if name in row}
        self._progress_bar.set_postfix(self._postfix, refresh=False)
        self._progress_bar.update()
        if self._on_row:
            self._on_row(row)

    def log_initial_scores(self, scores: Mapping[str, float], validation_digest: str) -> None:
        """Logs the `scores` of the initial weights as step 0, with the images' digest.

        The row has the keys of every other row. Those of the update are null in the file, and NaN
        for `on_row`.
        """
        prefixed_scores = _add_score_prefix(scores)
        undefined_metrics = dict.fromkeys(_UPDATE_METRICS)
        row = {"step": 0, **undefined_metrics, "skipped": 0, **prefixed_scores}
        row["validation_digest"] = validation_digest
        self._file.write(to_json(row) + "\n")
        self._add_scalars(0, prefixed_scores)
        if self._on_row:
            self._on_row(row | dict.fromkeys(_UPDATE_METRICS, math.nan))

    def log_image(self, step: int, image: ImageArray) -> None:
        """Adds the (height, width, channels) comparison `image` of `step` to TensorBoard."""
        self._tensorboard.add_image("input_output_target", image, step, dataformats="HWC")

    def flush(self) -> None:
        """Writes all records to disk."""
        os.fsync(self._file.fileno())
        self._tensorboard.flush()

    def close(self) -> None:
        """Closes the files and the progress bar."""
        self._progress_bar.close()
        self._tensorboard.close()
        self._file.close()

    def _add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if math.isfinite(value):
                self._tensorboard.add_scalar(name, value, step)
