"""Jobs that check the GPU kernels, at every shape that the two training steps give them.

Each kernel is compared with the XLA implementation in float64 and with its own second run, and its
self-checks are run. Without a GPU the kernels are interpreted, which needs `smoke`.
"""

import collections
import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import jaxscan
from experiments.benchmarks import Row
from experiments.benchmarks.gpu.protocol import describe_exception, is_out_of_memory, set_gpu_lock
from experiments.benchmarks.workloads import (
    LANGUAGE_MODEL_SCAN,
    SMOKE_SCAN,
    SMOKE_STEP,
    TRAINING_STEPS,
    ModelWorkload,
    ScanShape,
)
from jaxrestore import models
from jaxrestore.config import load_config
from jaxscan.backends import dispatch, selfcheck
from jaxscan.backends.gpu import launcher
from jaxscan.backends.gpu.backend import GPU
from jaxscan.backends.op import Kernel, Op, make_float32_spec

_MAX_ATTEMPTS = 3
_RETRY_DELAY_SECONDS = 10


class KernelCase(NamedTuple):
    """A kernel of `op`, and its operands as a tree of `jax.ShapeDtypeStruct`."""

    op: Op[Any]
    kernel: Kernel[Any]
    specs: Any


def _trace_step(workload: ModelWorkload, precision: str) -> None:
    config = load_config(workload.config_name).changed({"compute.precision": precision})
    network = models.build(config.model, config.compute)
    batch, height, width = workload.shape
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), batch))
    image = make_float32_spec(batch, height, width, config.model.in_channels)
    training = models.Training(keys, make_float32_spec(batch))
    apply = functools.partial(network.apply, mutable="batch_stats")
    jax.eval_shape(apply, network.get_variable_shapes(), image, training)


def _trace_scan_with_state(scan: ScanShape) -> None:
    function = functools.partial(jaxscan.selective_scan_with_state, delta_softplus=True)
    shapes = scan.get_input_shapes()
    specs = [make_float32_spec(*shapes[name]) for name in ("u", "delta", "A", "B", "C", "D")]
    jax.eval_shape(function, *specs)


def find_cases(smoke: bool) -> list[KernelCase]:
    """Returns the distinct cases of both precisions. Gradient-only kernels come last."""
    cases: dict[KernelCase, None] = {}

    def record_case(
        op: Op[Any], operands: Any, implementation: str, interpret: bool = False
    ) -> Any:
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        eligible_kernels = (
            kernel
            for kernel in op.kernels
            if kernel.backend is GPU
            and not kernel.get_unsupported_reason(specs)
            and (smoke or kernel.is_faster_than_xla(specs))
        )
        kernel = next(eligible_kernels, None)
        if kernel and dispatch.select_candidates(op, specs, implementation):
            cases[KernelCase(op, kernel, specs)] = None
            if not (kernel.gradient_only or kernel.forward_only):
                return op.make_abstract_result(operands)
        # The XLA implementation runs in at least one pass, and it may call other ops.
        fallback = op.xla_implementations[op.fallback]
        return op.xla_implementations.get(implementation, fallback)(operands)

    with mock.patch.object(dispatch, "apply_op", record_case):
        for precision in ("bfloat16", "tf32"):
            for workload in [SMOKE_STEP] if smoke else TRAINING_STEPS:
                _trace_step(workload, precision)
        _trace_scan_with_state(SMOKE_SCAN if smoke else LANGUAGE_MODEL_SCAN._replace(batch=1))
    jax.clear_caches()  # They hold traces in which record_case replaced the ops.
    return sorted(cases, key=lambda case: case.kernel.gradient_only)


@contextlib.contextmanager
def _lock_memory_after_compilation() -> Iterator[None]:
    """Takes the lock between a jitted call's compilation, which is slow, and its execution."""

    def handle_event(event: str, duration_secs: float, **metadata: str | int) -> None:
        if event.endswith("/backend_compile_duration"):
            set_gpu_lock("memory")

    jax.monitoring.register_event_duration_secs_listener(handle_event)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(handle_event)
        set_gpu_lock("unlocked")


def check_case(op: Op[Any], kernel: Kernel[Any], specs: Any) -> Row:
    """Runs `kernel` twice on random operands of `specs`, and compares it with float64 XLA.

    Returns:
        A row with the relative `errors` by result, whether the second run `repeats` the first
        exactly, whether the `self_checks` pass, and `passed`. A failed row also has `error`.
    """
    device = jax.devices()[0]
    arguments = selfcheck.sample_arguments(op, specs, not kernel.forward_only)
    gradient_flags = [] if kernel.gradient_only else [False]
    gradient_flags += [] if kernel.forward_only else [True]
    passes_self_checks = all(
        selfcheck.passes_self_check(op, kernel, specs, gradient) for gradient in gradient_flags
    )
    run_kernel = jax.jit(functools.partial(selfcheck.compute_kernel_results, kernel))
    with launcher.interpret_mode(device.platform != "gpu"), jax.default_matmul_precision("highest"):
        first, second = (jax.device_get(run_kernel(*arguments)) for _ in range(2))
    # A scan's float64 reference can allocate half of the GPU's memory.
    with _lock_memory_after_compilation():
        expected = selfcheck.compute_reference_results(
            _get_reference(op, kernel, specs), arguments, device
        )
    errors = selfcheck.compute_relative_errors(first, expected)
    is_deterministic = all(np.array_equal(first[name], second[name]) for name in first)
    violation = selfcheck.find_tolerance_violation(kernel, specs, errors)
    failures = [violation] if violation else []
    if not is_deterministic:
        failures.append("the second run's results differ")
    if not passes_self_checks:
        failures.append("a self-check failed")
    row: Row = {"errors": errors, "repeats": is_deterministic, "passed": not failures}
    row["self_checks"] = passes_self_checks if device.platform == "gpu" else None
    if failures:
        row["error"] = "; ".join(failures)
    return row


def _get_reference(op: Op[Any], kernel: Kernel[Any], specs: Any) -> Callable[[Any], Any]:
    """Substitutes the op's fastest XLA implementation for its definition, which may be serial."""
    reference = kernel.get_reference(op, specs)
    return (
        op.xla_implementations[op.fallback]
        if reference is op.xla_implementations["reference"]
        else reference
    )


def check_kernels(shard_index: int, shard_count: int, smoke: bool) -> Iterator[Row]:
    """Yields the number of cases in all shards, then a row for each case of this shard.

    A case that runs out of memory is retried after the others.

    Raises:
        RuntimeError: If the GPU backend is unavailable.
    """
    if reason := GPU.get_unsupported_reason():
        raise RuntimeError(reason)
    cases = find_cases(smoke)
    yield {"case_count": len(cases)}
    pending = collections.deque((case, 1) for case in cases[shard_index::shard_count])
    while pending:
        case, attempt = pending.popleft()
        start_time = time.perf_counter()
        operands = " ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(case.specs))
        row: Row = {"kernel": type(case.kernel).__name__, "operands": operands}
        try:
            row |= check_case(*case)
        except Exception:
            row |= describe_exception()
        if is_out_of_memory(row) and attempt < _MAX_ATTEMPTS:
            time.sleep(0 if pending else _RETRY_DELAY_SECONDS)
            pending.append((case, attempt + 1))
        else:
            yield row | {"attempts": attempt, "seconds": time.perf_counter() - start_time}


def run_op_tests(smoke: bool) -> Iterator[Row]:
    """Runs pytest on the ops' tests, with the job's standard output, and yields its exit code."""
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "-p", "no:cacheprovider"]
    command += ["tests/jaxscan/test_ops.py", "-k", "sliced and norm" if smoke else "pallas or auto"]
    exit_code = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    yield {"exit_code": exit_code, "passed": exit_code == 0}
