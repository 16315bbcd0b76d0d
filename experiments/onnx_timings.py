"""Compares exported models in ONNX Runtime with our float32 CPU path. It needs Linux.

Run `python -m experiments.onnx_timings`. It prints one JSON object for each result. Both sides
run on one core and are timed in CPU time, so that other processes affect the ratio less.
"""

import json
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import tyro

from experiments.benchmarks import Row
from experiments.benchmarks.cpu.common import make_noisy_image
from jaxrestore.exporting.onnx_export import export_onnx
from jaxrestore.exporting.pipeline import resolve_size
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.types import FloatImage
from jaxrestore.inference.restorer import DEFAULT_MODEL, load
from jaxrestore.weights.locate import load_weights

_MODELS = ("denoise-small", "deblur", "upscale-x2", "upscale-x4", "dehaze", "underwater")


def _make_onnx_call(model: bytes, image: FloatImage) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs = {"input": np.ascontiguousarray(image.transpose(2, 0, 1)[None])}
    return lambda: session.run(None, inputs)[0][0].transpose(1, 2, 0)


def _measure_cpu_seconds(call: Callable[[], Any]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def compare_runtimes(name: str, size: tuple[int, int], repeats: int) -> Row:
    """Returns the largest difference and the median CPU seconds of alternating calls of `name`.

    A model that works at only one size runs at that size instead of `size`.
    """
    restorer = load(name, precision="float32")
    size = resolve_size(restorer.weights, None) or size
    image = to_float(make_noisy_image(*size))
    run_onnx = _make_onnx_call(export_onnx(restorer.weights).SerializeToString(), image)
    max_error = float(abs(run_onnx() - restorer(image)).max())  # This also warms up both.
    pairs = [
        (_measure_cpu_seconds(run_onnx), _measure_cpu_seconds(lambda: restorer(image)))
        for _ in range(repeats)
    ]
    onnx_seconds, our_seconds = map(statistics.median, zip(*pairs, strict=True))
    return {
        "model": name,
        "size": size,
        "max_error": max_error,
        "onnx_seconds": onnx_seconds,
        "our_seconds": our_seconds,
        "ratio": onnx_seconds / our_seconds,
    }


def _read_memory_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def measure_memory(model: bytes, size: int) -> Row:
    """Returns the growth of resident memory in one `size` x `size` run, in a new process."""
    run_onnx = _make_onnx_call(model, to_float(make_noisy_image(size, size)))
    baseline = _read_memory_bytes("VmRSS")
    run_onnx()
    peak = _read_memory_bytes("VmHWM") - baseline
    return {"size": (size, size), "peak_megabytes": peak / 1e6, "bytes_per_pixel": peak / size**2}


def main(
    models: tuple[str, ...] = _MODELS,
    size: tuple[int, int] = (255, 257),
    repeats: int = 5,
    memory_sizes: tuple[int, ...] = (256, 512, 768),
) -> None:
    """Prints the error and the time of each model, and then the denoiser's memory.

    Args:
        models: Any models that `restore` accepts.
        size: The height and width of the timed image.
        repeats: The number of timed calls of each side.
        memory_sizes: The heights of the square images on which memory is measured.
    """
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    jax.config.update("jax_platforms", "cpu")
    for name in models:
        print(json.dumps(compare_runtimes(name, size, repeats)), flush=True)
    model = export_onnx(load_weights(DEFAULT_MODEL)).SerializeToString()
    for memory_size in memory_sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(measure_memory, model, memory_size).result()
        print(json.dumps({"model": DEFAULT_MODEL} | row), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
