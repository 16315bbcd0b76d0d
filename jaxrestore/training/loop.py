"""The training loop."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from jaxrestore.data.splits import Splits
from jaxrestore.errors import require
from jaxrestore.training.callbacks import TrainingCallbacks
from jaxrestore.training.checkpoints import CheckpointSaver
from jaxrestore.training.input_pipeline import iterate_batches
from jaxrestore.training.metrics_logger import MetricsLogger
from jaxrestore.training.step import (
    StepMetrics,
    TrainState,
    get_batch_sharding,
    get_replicated_sharding,
)
from jaxrestore.training.validation import Scores

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_SKIPS = 20
_MAX_SKIPPED_PERCENT = 10
_LOGGED_METRICS = ("loss", "grad_norm", "lr", "skipped")
_DIVERGENCE_ADVICE = (
    "Those steps did not change the weights. Check the images, or start again with a lower"
    " --optimizer.lr"
)


def check_skipped_steps(skipped_count: int, step_count: int) -> None:
    """Raises `InputError` if more than a tenth of the run's `step_count` steps were skipped.

    Checkpoints store `skipped_count`, so a diverged run cannot finish through restarts.
    """
    require(
        100 * skipped_count <= _MAX_SKIPPED_PERCENT * step_count,
        f"the loss or gradient was not finite in {skipped_count} of the run's {step_count} steps."
        f" {_DIVERGENCE_ADVICE}",
    )


@dataclasses.dataclass
class _StepMonitor:
    """Logs the metrics of each step, and raises `InputError` if the run has diverged."""

    metrics_logger: MetricsLogger | None
    step_count: int
    consecutive_skips: int = 0

    def record_step(self, step: int, metrics: StepMetrics, scores: Scores) -> None:
        metrics = jax.device_get(metrics)
        if self.metrics_logger:
            values = {name: getattr(metrics, name).item() for name in _LOGGED_METRICS}
            self.metrics_logger.log_step(step, values, scores)
        if metrics.finite:
            self.consecutive_skips = 0
        else:
            self.consecutive_skips += 1
            logger.warning("Skipped step %s: its loss or gradient was not finite", step)
        require(
            self.consecutive_skips < _MAX_CONSECUTIVE_SKIPS,
            f"the loss or gradient was not finite for {_MAX_CONSECUTIVE_SKIPS} consecutive steps."
            f" {_DIVERGENCE_ADVICE}",
        )
        check_skipped_steps(int(metrics.skipped), self.step_count)


def _make_stop_flags(mesh: Mesh, should_stop: bool) -> Bool[Array, "1 devices"]:
    local_flags = np.full((1, len(mesh.local_devices)), should_stop)
    return jax.make_array_from_process_local_data(get_batch_sharding(mesh), local_flags)


def run_steps(
    splits: Splits,
    mesh: Mesh,
    train_step: jax.stages.Wrapped,
    state: TrainState,
    callbacks: TrainingCallbacks,
    saver: CheckpointSaver,
    metrics_logger: MetricsLogger | None,
    get_stop_signal: Callable[[], int],
) -> int:
    """Trains from `state` until the last step, or until any process receives a stop signal.

    Args:
        train_step: The result of `make_step` for `mesh`.
        state: The initial state, as NumPy arrays.
        metrics_logger: None in every process but the main one.
        get_stop_signal: Returns a nonzero value after this process has received a stop signal.

    Returns:
        The step reached, whose checkpoint is complete.

    Raises:
        InputError: If the run diverges, or a checkpoint cannot be written.
    """
    config, step = splits.config, int(state.step)
    monitor = _StepMonitor(metrics_logger, config.steps)
    continue_flags, stop_flags = _make_stop_flags(mesh, False), _make_stop_flags(mesh, True)
    state = jax.make_array_from_process_local_data(get_replicated_sharding(mesh), state)
    pending_metrics: StepMetrics | None = None
    with contextlib.closing(iterate_batches(splits, mesh, step)) as batches:
        for batch in batches:
            # Dispatching a step before reading the previous one's metrics keeps the devices busy.
            previous_metrics = pending_metrics
            flags = stop_flags if get_stop_signal() else continue_flags
            state, pending_metrics = train_step(state, batch, flags)
            if previous_metrics is not None:
                monitor.record_step(step, previous_metrics, {})
            step += 1
            if jax.process_count() == 1:
                should_stop = bool(get_stop_signal())
            else:  # All processes must stop at the same step, so they use the all-reduced flag.
                should_stop = previous_metrics is not None and bool(previous_metrics.stop)
            if should_stop or callbacks.is_due(step):
                should_stop = should_stop or bool(pending_metrics.stop)
                saver.wait()  # A failed save ends the run before any other file is written.
                # Copied, because later steps reuse the state's buffers during the save.
                host_state = jax.tree.map(np.array, jax.device_get(state))
                monitor.record_step(step, pending_metrics, callbacks.validate(host_state))
                pending_metrics = None
                callbacks.save_checkpoint(host_state, saver, should_stop or step == config.steps)
                if should_stop:
                    break
    return step
