"""Starts or resumes a training run."""

import contextlib
import json
import logging
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxrestore.config import Config
from jaxrestore.data.splits import Splits, prepare_splits
from jaxrestore.errors import InputError, require
from jaxrestore.io.files import to_json
from jaxrestore.models import Variables
from jaxrestore.plugins import ModelConfig
from jaxrestore.training import cluster, migrations
from jaxrestore.training.callbacks import TrainingCallbacks
from jaxrestore.training.checkpoints import CheckpointSaver, CheckpointStore
from jaxrestore.training.freezing import find_frozen_variables
from jaxrestore.training.initialization import load_matching_variables
from jaxrestore.training.loop import check_skipped_steps, run_steps
from jaxrestore.training.metrics_logger import MetricsLogger, RowCallback
from jaxrestore.training.partition import choose_pixels_per_pass
from jaxrestore.training.run_config import read_run_config, write_run_config
from jaxrestore.training.signals import SIGNAL_EXIT_CODE_BASE, catch_stop_signals
from jaxrestore.training.step import (
    TrainState,
    create_train_state,
    get_state_shapes,
    make_abstract_arguments,
    make_mesh,
    make_step,
)
from jaxrestore.training.workdir import (
    COMPARISON_FILE,
    check_inputs_are_preserved,
    lock_workdir,
    write_validation_lists,
)
from jaxrestore.weights.locate import WEIGHTS_FILE, load_weights

logger = logging.getLogger(__name__)


def train(config: Config, on_row: RowCallback | None = None) -> int:
    """Trains in `config.workdir`, or resumes the run that it contains.

    Args:
        on_row: Called in process 0 with each row of metrics.jsonl after it is written.

    Returns:
        The exit code: 0 if the run is finished, or 128 plus the signal that stopped it.

    Raises:
        InputError: If the config, the dataset or the workdir cannot be used, or the run diverges.
    """
    if config.workdir is None:
        raise InputError("config.workdir must be the run's output directory, got None")
    workdir, checkpoints = config.workdir, CheckpointStore(config.workdir)
    cluster.initialize_distributed(config.cluster)
    if not cluster.is_main_process():
        for name in ("jaxrestore", "jaxscan"):
            logging.getLogger(name).setLevel(logging.WARNING)
    with contextlib.ExitStack() as stack:
        with cluster.synchronize_errors():
            if cluster.is_main_process():
                check_inputs_are_preserved(workdir, config, bool(checkpoints.list_steps()))
                stack.enter_context(lock_workdir(workdir))
                checkpoints.remove_incomplete()
        memory_limit = cluster.get_min_device_memory()
        with cluster.synchronize_errors():
            is_resuming = bool(checkpoints.list_steps())
            config, variables = _load_pretrained(config, workdir, is_resuming)
            splits = _prepare_run(config, workdir, memory_limit, is_resuming)
        config, mesh = splits.config, make_mesh(jax.devices())
        train_step = make_step(config, mesh, memory_limit)
        if is_resuming:
            state = checkpoints.load_latest(get_state_shapes(config))
        else:
            state = _create_state_while_lowering(config, variables, train_step, mesh)
        check_skipped_steps(int(state.skipped), config.steps)
        start_step = int(state.step)
        if start_step == config.steps:
            if cluster.is_main_process():  # The run may have been killed before the export.
                TrainingCallbacks(workdir, splits, None).export_weights(state)
            logger.info("%s is already finished, at step %s", workdir, start_step)
            return 0
        if is_resuming:
            logger.info("Resuming from step %s", start_step)
        metrics_logger = None
        if cluster.is_main_process():
            metrics_logger = MetricsLogger(workdir, config, start_step, on_row)
            stack.callback(metrics_logger.close)
        saver = CheckpointSaver(checkpoints, config.keep_last, config.keep_every)
        stack.callback(saver.close)
        with catch_stop_signals() as get_stop_signal, _wrap_out_of_memory_errors(config):
            callbacks = TrainingCallbacks(workdir, splits, metrics_logger)
            if config.init_from is not None and not is_resuming:
                callbacks.validate_initial_weights(state)
            end_step = run_steps(
                splits, mesh, train_step, state, callbacks, saver, metrics_logger, get_stop_signal
            )
    if end_step < config.steps:
        logger.info("Stopped and saved at step %s. The same command resumes.", end_step)
        # The signal may have been sent to another process.
        return SIGNAL_EXIT_CODE_BASE + (get_stop_signal() or signal.SIGTERM)
    callbacks.log_psnr_gain()
    logger.info(
        "Finished. The weights are in %s, and %s shows an example of their output.",
        workdir / WEIGHTS_FILE,
        workdir / COMPARISON_FILE,
    )
    return 0


def _load_pretrained(
    config: Config, workdir: Path, is_resuming: bool
) -> tuple[Config, Variables | None]:
    """Applies `init_from`. Returns the updated config, and the initial variables of a new run."""
    if config.init_from is None:
        require(
            is_resuming or not config.init_partial,
            "init_partial requires a model to load, got init_from=None; pass --init-from MODEL",
        )
        return config, None
    # A resumed run reads its own export, because the original model may have been deleted.
    has_export = is_resuming and (workdir / WEIGHTS_FILE).exists()
    weights = load_weights(workdir if has_export else config.init_from)
    if config.task == "other":
        config = config.changed({"task": weights.task})
    if not config.init_partial:
        config = config.changed({"model": weights.config})
    if is_resuming:
        return config, None
    if config.init_partial:
        return config, load_matching_variables(config, weights.variables)
    logger.info("Using the architecture of %s: %s", config.init_from, weights.config)
    return config, weights.variables


def _prepare_run(config: Config, workdir: Path, memory_limit: int, is_resuming: bool) -> Splits:
    """Resolves, checks and records `config`. Returns the dataset, with the resolved config."""
    record = read_run_config(workdir) if is_resuming else None
    if record:
        config = migrations.restore_recorded_ema_decay(config, record)
    _check_model(config)
    if config.freeze:
        logger.info("Frozen: %s", find_frozen_variables(config).summary)
    config = config.changed({"pixels_per_pass": choose_pixels_per_pass(config, memory_limit)})
    splits = prepare_splits(config, record["dataset"] if record else None)
    if cluster.is_main_process():
        write_run_config(workdir, config, splits.compute_fingerprint(), is_resuming)
        write_validation_lists(workdir, splits.validation)
    return splits


def _check_model(config: Config) -> None:
    serialized_model = json.loads(to_json(config.model.as_dict()))
    require(
        ModelConfig.parse(serialized_model) == config.model,
        f"{config.model} could not be read back from a weights file; its fields must be numbers,"
        " strings, None, or tuples of them",
    )
    multiple = config.model.multiple
    for _, stage in config.get_stage_ranges():
        require(
            stage.crop % multiple == 0,
            f"crop must be a multiple of {multiple} for this model, got {stage.crop}",
        )


def _create_state_while_lowering(
    config: Config, variables: Variables | None, train_step: jax.stages.Wrapped, mesh: Mesh
) -> TrainState:
    """Lowering builds and checks the kernels, and the first step reuses its result."""
    _, first_stage = config.get_stage_ranges()[0]
    abstract_arguments = make_abstract_arguments(config, first_stage, mesh)
    with ThreadPoolExecutor(1) as executor:
        state_future = executor.submit(create_train_state, config, variables)
        train_step.lower(*abstract_arguments)
    return state_future.result()


@contextlib.contextmanager
def _wrap_out_of_memory_errors(config: Config) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise InputError(
            f"the device ran out of memory. Lower --pixels-per-pass (now {config.pixels_per_pass}),"
            " which preserves the batch size; if one patch does not fit, try --compute.precision"
            " bfloat16 or a smaller --crop"
        ) from error
