"""Functions that run an op or a kernel, and compare its results with a float64 reference."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxscan.backends import selfcheck
from jaxscan.backends.gpu import launcher
from jaxscan.backends.gpu.backend import GPU
from tests.errors import compute_relative_error

ON_GPU = jax.default_backend() == "gpu"  # noqa: TID251
OUTPUT_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4


def compute_vjp(function, arrays, cotangent):
    """Returns the outputs of `function(*arrays)`, and the gradients of `arrays`."""
    with jax.default_matmul_precision("highest"):
        outputs, pullback = jax.vjp(function, *arrays)
        return outputs, pullback(cotangent)


def run_vjp(function, arrays, cotangent):
    """Runs `compute_vjp` as one compiled program."""
    return jax.jit(functools.partial(compute_vjp, function))(arrays, cotangent)


_compute_vjp_jitted = jax.jit(compute_vjp, static_argnums=0)


def run_vjp_in_float64(function, arrays, cotangent):
    """Runs `compute_vjp` in float64. Calls with the same `function` and shapes share a program."""
    arguments = jax.tree.map(lambda x: np.asarray(x, np.float64), (tuple(arrays), cotangent))
    with jax.enable_x64():
        return jax.device_get(_compute_vjp_jitted(function, *arguments))


def assert_trees_close(actual, expected, tolerance):
    """Asserts that each array is within `tolerance` in relative norm, and bounds each element.

    An element's error may be ten times the root-mean-square error that the norm allows.
    """
    chex.assert_trees_all_equal_shapes(actual, expected)
    for x, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        x, reference = np.asarray(x, np.float64), np.asarray(reference, np.float64)
        assert compute_relative_error(x, reference) <= tolerance
        bound = 10 * tolerance
        rms = np.sqrt(np.mean(reference**2))
        np.testing.assert_allclose(x, reference, rtol=bound, atol=bound * rms)


def assert_vjp_close(actual, expected):
    """Compares two (outputs, gradients) pairs at the float32 tolerances."""
    tolerances = OUTPUT_TOLERANCE, GRADIENT_TOLERANCE
    for tree, reference, tolerance in zip(actual, expected, tolerances, strict=True):
        assert_trees_close(tree, reference, tolerance)


def sample_bfloat16_exact(*shapes):
    """Returns seeded float32 arrays whose values are exact in bfloat16."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(s).astype(jnp.bfloat16).astype(np.float32) for s in shapes]


def get_gpu_kernel(op, specs):
    """Returns the first GPU kernel of `op` that supports `specs`."""
    kernels = (kernel for kernel in op.kernels if kernel.backend is GPU)
    return next(kernel for kernel in kernels if not kernel.get_unsupported_reason(specs))


def run_gpu_kernel(kernel, arguments):
    """Runs `kernel` twice, asserts that the results are bit-identical, and returns them."""
    run_kernel = jax.jit(functools.partial(selfcheck.compute_kernel_results, kernel))
    with launcher.interpret_mode(not ON_GPU), jax.default_matmul_precision("highest"):
        first, second = (jax.device_get(run_kernel(*arguments)) for _ in range(2))
    chex.assert_trees_all_equal(first, second)
    return first


def find_gpu_kernel_violation(op, specs, reference=None):
    """Returns how the GPU kernel for `specs` differs from `reference` or from its own, or None."""
    kernel = get_gpu_kernel(op, specs)
    arguments = selfcheck.sample_arguments(op, specs, with_gradients=not kernel.forward_only)
    actual = run_gpu_kernel(kernel, arguments)
    reference = reference or kernel.get_reference(op, specs)
    expected = selfcheck.compute_reference_results(reference, arguments, jax.devices()[0])
    errors = selfcheck.compute_relative_errors(actual, expected)
    return selfcheck.find_tolerance_violation(kernel, specs, errors)


def assert_kernels_match_reference(op, specs):
    """Verifies the GPU kernel of `op` on `specs`, and its CPU kernel if that supports them."""
    gpu_kernel, cpu_kernel = op.kernels
    assert gpu_kernel.get_unsupported_reason(specs) is None
    with launcher.interpret_mode(not ON_GPU):
        assert selfcheck.verify_kernel(op, gpu_kernel, specs, jax.devices()[0]) is None
    if not (
        cpu_kernel.get_unsupported_reason(specs) or cpu_kernel.backend.get_unsupported_reason()
    ):
        assert selfcheck.verify_kernel(op, cpu_kernel, specs, jax.devices("cpu")[0]) is None
