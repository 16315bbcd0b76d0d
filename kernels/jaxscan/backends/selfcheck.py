"""Compares a kernel with its op's reference implementation, on the device that it will run on."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscan.backends import selfcheck_cache, switch
from jaxscan.backends.op import Kernel, Op, cast_like, sample_bfloat16_exact

type Results = dict[str, Any]
"""The floating-point outputs and gradients of one call, keyed by a description of each."""

RESULT_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
REDUCED_PRECISION_TOLERANCE = 1e-3
"""The reference rounds at the same points, but a value near a tie may round the other way."""

_MAX_EXCEPTION_LENGTH = 500

logger = logging.getLogger("jaxscan")

has_failed = threading.Event()
"""Set once any kernel has failed its self-check in this process."""

_self_check_lock = threading.Lock()


def run_outside_trace[T](function: Callable[[], T]) -> T:
    """Calls `function` in a new thread, outside the caller's trace, mesh and JAX contexts."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def _flatten_results(result: Any, gradients: Any) -> Results:
    def flatten_tree(prefix: str, tree: Any) -> Results:
        return {
            f"{prefix} {jax.tree_util.keystr(path, simple=True, separator='.')}".strip(): x
            for path, x in jax.tree.leaves_with_path(tree)
            if jnp.issubdtype(x.dtype, jnp.floating)
        }

    return flatten_tree("the result", result) | flatten_tree("the gradient of", gradients)


def compute_kernel_results[T](kernel: Kernel[T], operands: T, cotangent: Any) -> Results:
    """Runs `kernel` on `operands`. Includes the gradients unless `cotangent` is None."""
    with_gradients = cotangent is not None
    result = residuals = gradients = None
    if not kernel.gradient_only:
        result, residuals = kernel.forward(operands, with_gradients)
    if with_gradients:
        gradients = kernel.backward(operands, residuals, cotangent)
    return _flatten_results(result, gradients)


def _compute_xla_results[T](function: Callable[[T], Any], operands: T, cotangent: Any) -> Results:
    if cotangent is None:
        return _flatten_results(function(operands), None)
    result, pullback = jax.vjp(function, operands)
    (gradients,) = pullback(cast_like(cotangent, result))
    return _flatten_results(result, gradients)


def sample_arguments[T](op: Op[T], specs: T, with_gradients: bool = True) -> tuple[T, Any]:
    """Returns seeded random operands for `specs`, and a cotangent or, without gradients, None."""
    rng = np.random.default_rng(0)
    operands = cast_like(op.sample_operands(specs, rng), specs)
    if not with_gradients:
        return operands, None
    result_specs = jax.eval_shape(op.make_abstract_result, specs)
    return operands, cast_like(sample_bfloat16_exact(result_specs, rng), result_specs)


def _run_on_device(
    function: Callable[..., Results], arguments: Any, device: jax.Device, in_float64: bool = False
) -> Results:
    def promote_leaf(x: Any) -> Any:
        return x.astype(np.float64) if in_float64 and jnp.issubdtype(x.dtype, jnp.floating) else x

    def compute_results(*arrays: Any) -> Results:
        return function(*jax.tree.map(promote_leaf, arrays))

    with jax.enable_x64(in_float64), jax.default_matmul_precision("highest"):
        results = jax.jit(compute_results)(*jax.device_put(arguments, device))
        return dict(jax.device_get(results))


def compute_reference_results[T](
    reference: Callable[[T], Any], arguments: tuple[T, Any], device: jax.Device
) -> Results:
    """Runs `reference` on `device` in float64, on the result of `sample_arguments`.

    In float32, the bias of a device's `exp` would accumulate along a scan.
    """
    function = functools.partial(_compute_xla_results, reference)
    return _run_on_device(function, arguments, device, in_float64=True)


def compute_relative_errors(actual: Results, expected: Results) -> dict[str, float]:
    """Returns norm(actual - expected) / norm(expected) for each key of `actual`.

    For a bfloat16 array, the expected values are first rounded to bfloat16.
    """

    def compute_error(x: np.ndarray, reference: np.ndarray) -> float:
        if x.dtype == jnp.bfloat16:
            reference = reference.astype(x.dtype)
        reference = reference.astype(np.float64)
        difference = np.linalg.norm(x.astype(np.float64) - reference)
        return float(difference / (np.linalg.norm(reference) or 1))

    return {name: compute_error(x, expected[name]) for name, x in actual.items()}


def find_tolerance_violation[T](
    kernel: Kernel[T], specs: T, relative_errors: dict[str, float]
) -> str | None:
    """Describes the first of `relative_errors` that is too large for `kernel` on `specs`."""
    for name, error in relative_errors.items():
        tolerance = GRADIENT_TOLERANCE if "gradient" in name else RESULT_TOLERANCE
        if kernel.has_reduced_precision(specs):
            tolerance = REDUCED_PRECISION_TOLERANCE
        if not error <= tolerance:  # NaN is a violation too.
            return f"{name} has relative error {error:.1e}, expected at most {tolerance:.0e}"
    return None


def verify_kernel[T](
    op: Op[T], kernel: Kernel[T], specs: T, device: jax.Device, with_gradients: bool = True
) -> str | None:
    """Compares `kernel` with its reference on `device`, on random operands of `specs`.

    Returns:
        None if they agree, and otherwise a description of the mismatch or of the exception raised.
    """
    try:
        arguments = sample_arguments(op, specs, with_gradients)
        reference = kernel.get_reference(op, specs)
        with ThreadPoolExecutor(1) as executor:  # The two programs compile concurrently.
            expected = executor.submit(compute_reference_results, reference, arguments, device)
            function = functools.partial(compute_kernel_results, kernel)
            actual = _run_on_device(function, arguments, device)
        errors = compute_relative_errors(actual, expected.result())
        return find_tolerance_violation(kernel, specs, errors)
    except Exception as error:  # A kernel that does not compile has failed the check.
        return f"it raised {type(error).__name__}: {str(error)[:_MAX_EXCEPTION_LENGTH]}"


def passes_self_check[T](op: Op[T], kernel: Kernel[T], operands: T, with_gradients: bool) -> bool:
    """Returns whether `kernel`'s variant for `operands` is correct on each local device kind.

    Results are cached, and a failure is logged as an error.
    """
    devices = {device.device_kind: device for device in kernel.backend.get_devices()}
    test_kernel, specs = kernel.make_test_problem(operands)
    with _self_check_lock:
        return all(
            _passes_on_device(op, test_kernel, specs, device, with_gradients)
            for device in devices.values()
        )


@functools.cache
def _passes_on_device[T](
    op: Op[T], kernel: Kernel[T], specs: T, device: jax.Device, with_gradients: bool
) -> bool:
    key = repr((op.name, kernel, specs, with_gradients, kernel.backend.get_fingerprint(device)))
    if selfcheck_cache.has_passed(key):
        return True
    if kernel.backend.may_abort:
        _warn_before_first_launch(device.device_kind)
    failure = run_outside_trace(lambda: verify_kernel(op, kernel, specs, device, with_gradients))
    if failure:
        has_failed.set()
        logger.error(
            "THE %s KERNEL FAILED ITS SELF-CHECK on %s: %s. Falling back to a slower"
            " implementation, so results remain correct. Please report this.",
            op.name.upper(),
            device.device_kind,
            failure,
        )
        return False
    selfcheck_cache.record_pass(key)
    return True


@functools.cache
def _warn_before_first_launch(device_kind: str) -> None:
    # Lower levels are hidden by default, and nothing can be logged after an abort.
    logger.warning(
        "Checking kernels before their first use on %s. If the process crashes now, set %s=off and"
        " please report it.",
        device_kind,
        switch.ENVIRONMENT_VARIABLE,
    )
