"""Measures the time and memory of compiled programs, such as inference and the training step."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrestore import models
from jaxrestore.config import Config, Stage
from jaxrestore.training import step
from jaxrestore.training.partition import BatchPartition


@dataclasses.dataclass(frozen=True)
class Timing:
    """The wall-clock times of repeated calls, in seconds."""

    median: float
    low: float
    high: float
    first: float
    """The first warmup call, including any compilation."""


def summarize_timings(values: Sequence[float]) -> dict[str, float]:
    """Returns the "median", the minimum ("low") and the maximum ("high") of `values`."""
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def time_calls(call: Callable[[], Any], repeats: int = 7, warmup_calls: int = 2) -> Timing:
    """Times `repeats` calls of `call` after `warmup_calls`, each until its result is ready."""
    seconds = []
    for _ in range(warmup_calls + repeats):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return Timing(**summarize_timings(seconds[warmup_calls:]), first=seconds[0])


def get_peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the peak memory of `compiled` on each device, from XLA's buffer assignment."""
    memory: Any = compiled.memory_analysis()
    return int(
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
    )


def _lower_step(config: Config, stage: Stage, devices: Sequence[jax.Device]) -> jax.stages.Lowered:
    mesh = step.make_mesh(devices)
    return step.make_step(config, mesh).lower(*step.make_abstract_arguments(config, stage, mesh))


def compile_step(
    config: Config, stage: Stage, devices: Sequence[jax.Device]
) -> jax.stages.Compiled:
    """Compiles the training step of `stage` for `devices`, without allocating its arguments."""
    return _lower_step(config, stage, devices).compile()


def compile_timed(
    lower: Callable[[], jax.stages.Lowered], command_buffers: bool = True
) -> tuple[jax.stages.Compiled, dict[str, float]]:
    """Returns the program, and the seconds of lowering, of compiling, and of CPU time for both.

    Lowering includes tracing and the kernels' self-checks. `command_buffers=False` disables CUDA
    graphs, so that the profiler reports the HLO instruction of every kernel.
    """
    options = None if command_buffers else {"xla_gpu_enable_command_buffer": ""}
    start, cpu_start = time.perf_counter(), time.process_time()
    lowered = lower()
    lowered_at = time.perf_counter()
    compiled = lowered.compile(options)
    return compiled, {
        "lower": lowered_at - start,
        "compile": time.perf_counter() - lowered_at,
        "lower_and_compile_cpu": time.process_time() - cpu_start,
    }


def _make_random_images(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


class CompiledBenchmark(NamedTuple):
    """A compiled program, with its inputs on the device."""

    call: Callable[[], Any]
    compiled: jax.stages.Compiled
    build_seconds: dict[str, float]
    """The times that `compile_timed` returns."""

    def measure_time(self) -> dict[str, Any]:
        """Returns the fields of a `Timing` of `call`, `build_seconds` and "peak_bytes"."""
        costs = self.build_seconds | {"peak_bytes": get_peak_bytes(self.compiled)}
        return dataclasses.asdict(time_calls(self.call)) | costs


def prepare_benchmark(
    function: Callable[..., Any], *arguments: Any, command_buffers: bool = True
) -> CompiledBenchmark:
    """Compiles `function(*arguments)`. See `compile_timed` for `command_buffers`."""
    compiled, seconds = compile_timed(lambda: jax.jit(function).lower(*arguments), command_buffers)
    return CompiledBenchmark(lambda: compiled(*arguments), compiled, seconds)


def _make_random_variables(config: Config) -> models.Variables:
    """Skips the initializers, which are slow to compile. The values do not affect the timings."""
    rng, shapes = np.random.default_rng(0), models.build(config.model).get_variable_shapes()
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    variables["params"] = jax.tree.map(
        lambda x: rng.uniform(-0.1, 0.1, x.shape).astype(x.dtype), shapes["params"]
    )
    return dict(variables)


def prepare_inference(
    config: Config, batch: int, height: int, width: int, command_buffers: bool = True
) -> CompiledBenchmark:
    """Compiles a forward pass on `batch` random images of `height` x `width`."""
    network = models.build(config.model, config.compute)
    variables = jax.device_put(_make_random_variables(config))
    image = jnp.asarray(_make_random_images((batch, height, width, config.model.in_channels)))
    return prepare_benchmark(network.apply, variables, image, command_buffers=command_buffers)


def prepare_step(config: Config, stage: Stage, command_buffers: bool = True) -> CompiledBenchmark:
    """Compiles the training step of `stage` on random images, for the first local device."""
    devices = jax.local_devices()[:1]
    mesh = step.make_mesh(devices)
    compiled, seconds = compile_timed(lambda: _lower_step(config, stage, devices), command_buffers)
    _, batch_shapes, _ = step.make_abstract_arguments(config, stage, mesh)
    sample_indices = BatchPartition.from_pixel_budget(
        stage.batch, stage.crop, 1, config.pixels_per_pass
    ).get_sample_indices()
    batch = step.Batch(
        _make_random_images(batch_shapes.input.shape),
        1 - _make_random_images(batch_shapes.target.shape),
        sample_indices,
    )
    stop_requests = np.zeros((1, 1), bool)
    step_inputs = jax.device_put((batch, stop_requests), step.get_batch_sharding(mesh))
    state = jax.device_put(
        step.create_train_state(config, _make_random_variables(config)),
        step.get_replicated_sharding(mesh),
    )

    def run_step() -> step.StepMetrics:
        nonlocal state
        state, metrics = compiled(state, *step_inputs)
        return metrics

    return CompiledBenchmark(run_step, compiled, seconds)
