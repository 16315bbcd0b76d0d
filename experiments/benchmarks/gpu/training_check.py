"""A job that runs the trainer, and measures its throughput and its input wait."""

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax

from experiments import PHOTO_DIRECTORY
from experiments.benchmarks import Row
from experiments.benchmarks.gpu.protocol import set_gpu_lock
from experiments.benchmarks.gpu.timings import count_kernel_calls
from jaxrestore import cli
from jaxrestore.analysis import measure
from jaxrestore.data.splits import Splits
from jaxrestore.training import input_pipeline, loop, step, trainer
from jaxrestore.training.validation import Validator
from jaxrestore.weights.serialization import Weights

_WARMUP_STEP_COUNT = 3


class _TrainingProbe:
    """Wraps the trainer's loop and its batch iterator. The first steps are not timed."""

    def __init__(self, step_count: int) -> None:
        self.rows: list[Row] = []
        self.measurements: Row = {}
        # The last step's row follows validation, and the one before it has no batch to wait for.
        self._last_timed_step = step_count - 2
        self._start_time = self._input_wait_seconds = 0.0

    def run_steps(
        self,
        splits: Splits,
        mesh: jax.sharding.Mesh,
        train_step: jax.stages.Wrapped,
        state: step.TrainState,
        *arguments: Any,
    ) -> int:
        """Compiles the step and the validation pass before it takes the GPU lock."""
        config = splits.config
        _, first_stage = config.get_stage_ranges()[0]
        abstract_arguments = step.make_abstract_arguments(config, first_stage, mesh)
        weights = Weights(config.model, state.get_inference_variables(), config.task)
        with ThreadPoolExecutor(1) as executor:
            validation = executor.submit(Validator(splits).make_comparison_image, weights)
            compiled, seconds = measure.compile_timed(lambda: train_step.lower(*abstract_arguments))
            validation.result()
        self.measurements |= {
            "compile": seconds["compile"],
            "peak_bytes": measure.get_peak_bytes(compiled),
            "pixels_per_pass": config.pixels_per_pass,
            "kernel_calls": count_kernel_calls(compiled.as_text() or ""),
        }
        set_gpu_lock("memory")
        return loop.run_steps(splits, mesh, train_step, state, *arguments)

    def iterate_batches(self, *arguments: Any) -> Generator[step.Batch, None, None]:
        """Yields the trainer's batches, and accumulates the time spent waiting for them."""
        with contextlib.closing(input_pipeline.iterate_batches(*arguments)) as batches:
            start_time = time.perf_counter()
            for batch in batches:
                self._input_wait_seconds += time.perf_counter() - start_time
                yield batch
                start_time = time.perf_counter()

    def record_row(self, row: Row) -> None:
        """Stores a metrics row, and holds the exclusive GPU lock around the timed steps."""
        self.rows.append(row)
        if row["step"] == 1:
            set_gpu_lock("exclusive")
        elif row["step"] == _WARMUP_STEP_COUNT:
            self._start_time, self._input_wait_seconds = time.perf_counter(), 0.0
        elif row["step"] == self._last_timed_step:
            seconds = time.perf_counter() - self._start_time
            self.measurements |= {
                "step_seconds": seconds / (self._last_timed_step - _WARMUP_STEP_COUNT),
                "input_wait_fraction": self._input_wait_seconds / seconds,
            }
            set_gpu_lock("memory")


def _make_arguments(data_directory: str | None, directory: str, smoke: bool) -> list[str]:
    config_flags = "demo --steps 12" if smoke else "sidd --steps 36 --batch 64 --crop 128"
    arguments = ["--config", *config_flags.split(), "--workdir", f"{directory}/run"]
    arguments += ["--data.cache", f"{directory}/images"]
    if data_directory:
        return [*arguments, "--data.root", data_directory]
    synthetic_noise = ["--data.layout", "clean", "--data.degradation.noise", "25", "25"]
    return [*arguments, "--data.root", str(PHOTO_DIRECTORY), *synthetic_noise]


def check_training(data_directory: str | None, smoke: bool) -> Iterator[Row]:
    """Trains at the first stage of the SIDD config. The loss must be finite and must decrease.

    `input_wait_fraction` is the time that the loop blocks on the next batch. It is an upper bound
    on the GPU's idle time for input, because the previous step is still running.
    """
    with tempfile.TemporaryDirectory() as directory:
        config = cli.parse_config(_make_arguments(data_directory, directory, smoke), "train", "")
        probe = _TrainingProbe(config.steps)
        _, stage = config.get_stage_ranges()[0]
        start_time = time.perf_counter()
        with (
            mock.patch.object(trainer, "run_steps", probe.run_steps),
            mock.patch.object(loop, "iterate_batches", probe.iterate_batches),
        ):
            exit_code = trainer.train(config, probe.record_row)
    losses = [row["loss"] for row in probe.rows]
    window_length = len(losses) // 4
    first_loss = statistics.fmean(losses[:window_length])
    last_loss = statistics.fmean(losses[-window_length:])
    is_finite = all(map(math.isfinite, losses)) and not probe.rows[-1]["skipped"]
    used_kernels = smoke or probe.measurements["kernel_calls"] > 0
    yield probe.measurements | {
        "shape": (stage.batch, stage.crop, stage.crop),
        "precision": config.compute.precision,
        "images_per_second": stage.batch / probe.measurements["step_seconds"],
        "total_seconds": time.perf_counter() - start_time,
        "first_loss": first_loss,
        "last_loss": last_loss,
        "metrics": probe.rows,
        "passed": exit_code == 0 and is_finite and last_loss < first_loss and used_kernels,
    }
