"""Jobs that time our models and our scan."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from experiments.benchmarks import Row, workloads
from experiments.benchmarks.gpu.protocol import describe_exception, hold_gpu_lock
from jaxrestore.analysis import device_time, measure, traffic
from jaxrestore.config import Stage, load_config
from jaxscan.backends import selfcheck
from jaxscan.backends.gpu import launcher
from jaxscan.ops.scan.gpu.kernels import GpuFusedMultiHeadScan, GpuUnfusedMultiHeadScan
from jaxscan.ops.scan.gpu.tiling import WINDOW_LENGTH, Tiling
from jaxscan.ops.scan.multi_head import MULTI_HEAD_SCAN
from jaxscan.ops.scan.operands import make_multi_head_specs

_MODEL_PROFILE_REPEATS = 2

_SWEPT_SCANS = [
    workloads.ScanShape(1, 65536, 128, 8, 16),
    workloads.ScanShape(1, 65536, 128, 4, 12),
    workloads.ScanShape(8, 16384, 128, 8, 16),
    workloads.ScanShape(8, 1024, 256, 8, 16),
    workloads.ScanShape(16, 4096, 512, 2, 16),
]
"""A sample of `workloads.MODEL_SCANS`, from both models."""


def count_kernel_calls(hlo_text: str) -> int:
    """Returns the number of Mosaic GPU kernel calls in a compiled program's HLO."""
    return hlo_text.count('custom_call_target="mosaic_gpu')


def time_model(
    config_name: str,
    shape: list[int],
    precision: str,
    train: bool,
    smoke: bool,
    command_buffers: bool = True,
) -> Iterator[Row]:
    """Yields a program's wall-clock time, then its device time and its bytes moved by kernel.

    Args:
        config_name: The shipped config whose model is timed.
        shape: The input's (batch, height, width).
        precision: The value of `compute.precision`.
        train: Whether to time a training step instead of a forward pass.
        smoke: Whether to substitute a small model, which need not call GPU kernels.
        command_buffers: Whether to allow CUDA graphs, which hide each kernel's layer.
    """
    config = load_config(workloads.SMOKE_STEP.config_name if smoke else config_name)
    config = config.changed({"compute.precision": precision})
    batch, height, width = shape
    if train:
        benchmark = measure.prepare_step(
            config, Stage(1, crop=height, batch=batch), command_buffers
        )
    else:
        benchmark = measure.prepare_inference(config, batch, height, width, command_buffers)
    hlo_text = benchmark.compiled.as_text() or ""
    row: Row = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "shape": shape}
    row["kernel_calls"] = count_kernel_calls(hlo_text)
    with hold_gpu_lock("memory", mode_after="memory"):
        # The first call loads the kernels, which does not need exclusive use of the GPU.
        output = jax.device_get(benchmark.call())
    finite = bool(output.finite if train else abs(output).max() < float("inf"))
    row |= {"finite": finite, "passed": finite and (smoke or row["kernel_calls"] > 0)}
    with hold_gpu_lock("exclusive", mode_after="memory"):
        yield row | benchmark.measure_time()
        profile = device_time.record_profile(benchmark.call, _MODEL_PROFILE_REPEATS)
    kernel_times = device_time.attribute_profile(
        profile, benchmark.compiled, _MODEL_PROFILE_REPEATS
    )
    yield {
        "device_time": device_time.summarize_kernel_times(kernel_times),
        "kernel_columns": device_time.KernelTime._fields,
        "kernel_times": kernel_times,
        "passed": bool(kernel_times),
    }
    if not smoke:
        yield {"kernel_bytes": dict(traffic.kernel_bytes(hlo_text))}


def _measure_device_time(benchmark: measure.CompiledBenchmark) -> Row:
    repeats = workloads.SCAN_PROFILE_REPEATS
    jax.block_until_ready(benchmark.call())
    with hold_gpu_lock("exclusive"):
        jax.block_until_ready(benchmark.call())
        profile = device_time.record_profile(benchmark.call, repeats)
    kernel_times = device_time.attribute_profile(profile, benchmark.compiled, repeats)
    summary = device_time.summarize_kernel_times(kernel_times)
    del summary["by_layer"]
    return summary | benchmark.build_seconds | {"passed": bool(kernel_times)}


def time_scans(shard_index: int, shard_count: int, smoke: bool) -> Iterator[Row]:
    """Yields the device time of `selective_scan`, forward and backward, for each shape."""
    # An explicit implementation raises instead of falling back, and needs no self-check.
    implementation: Any = "auto" if smoke else "pallas"
    function = functools.partial(workloads.compute_scan_vjp, implementation=implementation)
    for scan in workloads.list_timed_scans(smoke)[shard_index::shard_count]:
        row: Row = {"scan": str(scan), "is_model_shape": scan != workloads.LANGUAGE_MODEL_SCAN}
        try:
            benchmark = measure.prepare_benchmark(
                function, scan.make_inputs(), command_buffers=False
            )
            row |= _measure_device_time(benchmark)
            row["y_sample"] = workloads.sample_scan_output(benchmark.call()[0])
            del benchmark  # Frees its inputs before the next shape's are allocated.
        except Exception:
            row |= describe_exception()
        yield row


def _list_tilings(default_tiling: Tiling) -> list[Tiling]:
    """Returns `default_tiling`, its valid neighbors, and the default unfused tiling."""
    changes: list[dict[str, Any]] = [
        {},
        {"chunk_length": 2 * default_tiling.chunk_length},
        {"chunk_length": max(1, default_tiling.windows_per_chunk // 2) * WINDOW_LENGTH},
        {"thread_channels": max(1, default_tiling.thread_channels // 2)},
    ]
    tilings = [dataclasses.replace(default_tiling, **change) for change in changes]
    tilings = [tiling for tiling in tilings if tiling.channel_block_count == 1 or not tiling.fused]
    return list(dict.fromkeys([*tilings, Tiling.from_sizes(default_tiling.sizes)]))


def sweep_tilings(shard_index: int, shard_count: int, smoke: bool) -> Iterator[Row]:
    """Yields the multi-head scan's device time under alternative tilings, and unfused."""
    for scan in [workloads.SMOKE_SCAN] if smoke else _SWEPT_SCANS[shard_index::shard_count]:
        default_tiling = Tiling.from_sizes(scan.sizes, scan.is_fusable)
        inputs = jax.device_put(
            selfcheck.sample_arguments(MULTI_HEAD_SCAN, make_multi_head_specs(scan.sizes))
        )
        for tiling in _list_tilings(default_tiling):
            kernel = (
                GpuFusedMultiHeadScan(tiling) if tiling.fused else GpuUnfusedMultiHeadScan(tiling)
            )
            function = functools.partial(selfcheck.compute_kernel_results, kernel)
            with launcher.interpret_mode(smoke):
                benchmark = measure.prepare_benchmark(function, *inputs)
            row = dataclasses.asdict(tiling) | {"chosen": tiling == default_tiling}
            yield row | _measure_device_time(benchmark)
