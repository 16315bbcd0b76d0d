"""The benchmark's `scan`, `models` and `peak` parts, which time compiled programs."""

import functools
import itertools
from collections.abc import Iterator

import jax.numpy as jnp

from experiments.benchmarks import Row
from experiments.benchmarks.cpu.common import measure_time_ratio
from experiments.benchmarks.workloads import (
    MODEL_SCANS,
    SMOKE_SCAN,
    SMOKE_STEP,
    ModelWorkload,
    compute_scan_vjp,
)
from jaxrestore.analysis import measure
from jaxrestore.config import Stage, load_config

_EAMAMBA_MATMUL_FLOPS = 242e9
"""In its matrix products and convolutions at 256x256. A multiply-add counts as two."""

_RATIO_REPEATS = 7
_SINGLE_IMAGE_WORKLOADS = [ModelWorkload(name, (1, 256, 256)) for name in ("sidd", "uieb")]
_PATCH_WORKLOADS = [ModelWorkload("sidd", (batch, 128, 128)) for batch in (8, 1)]


def time_scans(smoke: bool) -> Iterator[Row]:
    """Yields the time of the scan, forward and backward, for every layer shape at batch 1."""
    function = functools.partial(compute_scan_vjp, implementation="auto")
    for scan in [SMOKE_SCAN] if smoke else [scan for scan in MODEL_SCANS if scan.batch == 1]:
        timing = measure.prepare_benchmark(function, scan.make_inputs()).measure_time()
        nanoseconds = timing["median"] / scan.element_count * 1e9
        yield {"scan": str(scan), **timing, "ns_per_element": nanoseconds}


def time_models(smoke: bool) -> Iterator[Row]:
    """Yields the float32 time of a forward pass, then of a training step, for each workload."""
    for config_name, shape in [SMOKE_STEP] if smoke else _SINGLE_IMAGE_WORKLOADS + _PATCH_WORKLOADS:
        config = load_config(config_name).changed({"compute.precision": "float32"})
        batch, height, width = shape
        row: Row = {"model": config.model.kind, "shape": shape, "precision": "float32"}
        forward = measure.prepare_inference(config, batch, height, width)
        yield row | {"work": "forward"} | forward.measure_time()
        step = measure.prepare_step(config, Stage(1, crop=height, batch=batch))
        row |= {"work": "step"} | step.measure_time()
        yield row | {"over_forward": measure_time_ratio(step.call, forward.call, _RATIO_REPEATS)}


def compare_with_matmul_peak(smoke: bool) -> Iterator[Row]:
    """Yields the float32 rate of a large matrix product, then the time of each forward pass.

    `over_peak` divides that time by the time that EAMamba's FLOPs would take at that rate.
    """
    matrix_size = 64 if smoke else 2048
    matrix = jnp.ones((matrix_size, matrix_size))
    matmul = measure.prepare_benchmark(jnp.matmul, matrix, matrix)
    matmul_flops = 2 * matrix_size**3
    yield {"matmul_gflops": matmul_flops / matmul.measure_time()["median"] / 1e9}
    equivalent_matmul_count = _EAMAMBA_MATMUL_FLOPS / matmul_flops
    workloads = [SMOKE_STEP] if smoke else _SINGLE_IMAGE_WORKLOADS
    for (config_name, shape), precision in itertools.product(workloads, ("float32", "bfloat16")):
        config = load_config(config_name).changed({"compute.precision": precision})
        forward = measure.prepare_inference(config, *shape)
        row = {"model": config.model.kind, "precision": precision} | forward.measure_time()
        ratios = measure_time_ratio(forward.call, matmul.call, _RATIO_REPEATS)
        over_peak = {key: ratio / equivalent_matmul_count for key, ratio in ratios.items()}
        yield row | {"over_peak": over_peak}
