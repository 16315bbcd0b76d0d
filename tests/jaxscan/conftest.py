"""Fixtures that several of jaxscan's test modules use."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import pytest

from jaxscan.offline import compile_only_devices


def _configure_worker():
    os.environ["XLA_FLAGS"] = ""  # Compile as users do, with optimisations.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


def _call_with_devices(target, device_count, function, *args):
    with compile_only_devices(target, device_count) as gpus:
        return function(gpus, *args)


@pytest.fixture(scope="module")
def run_for_target():
    """Provides a function that calls `function(gpus, *args)` in a process for one GPU target.

    Mosaic supports one target per process. Consecutive calls for a target share that process.
    """
    if sys.platform != "linux":
        pytest.skip("JAX has CUDA plugins only for Linux")
    executors = {}

    def stop_workers():
        while executors:
            executors.popitem()[1].shutdown()

    def run_in_worker(target, function, *args, device_count=1):
        if target not in executors:
            stop_workers()
            context = multiprocessing.get_context("spawn")
            executors[target] = ProcessPoolExecutor(1, context, _configure_worker)
        future = executors[target].submit(_call_with_devices, target, device_count, function, *args)
        return future.result()

    yield run_in_worker
    stop_workers()
