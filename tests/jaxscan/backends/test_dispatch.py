"""Tests of kernel selection, and of the self-checks that it runs and caches."""

import dataclasses
import logging

import jax
import numpy as np
import pytest

import jaxscan
from jaxscan.backends import dispatch, selfcheck
from jaxscan.backends.gpu import launcher
from jaxscan.backends.gpu.backend import GPU
from jaxscan.backends.op import make_float32_spec
from jaxscan.ops.scan.gpu.kernels import GpuFusedMultiHeadScan, GpuUnfusedMultiHeadScan
from jaxscan.ops.scan.multi_head import MULTI_HEAD_SCAN
from jaxscan.ops.scan.operands import Sizes, make_multi_head_specs, make_scan_specs
from jaxscan.ops.scan.selective import SELECTIVE_SCAN
from tests.jaxscan.assertions import (
    ON_GPU,
    OUTPUT_TOLERANCE,
    assert_trees_close,
    assert_vjp_close,
    run_vjp,
)
from tests.jaxscan.cases import CASES

pytestmark = pytest.mark.skipif(ON_GPU, reason="requires the CPU as the default device")

_trace_context = jax.make_user_context()


def clear_self_check_caches():
    selfcheck._passes_on_device.cache_clear()
    selfcheck._warn_before_first_launch.cache_clear()


@pytest.fixture(autouse=True)
def _isolate_process_state(tmp_path, caplog):
    """Hides other tests' log messages, self-check results and traces."""
    dispatch._log_once.cache_clear()
    clear_self_check_caches()
    cache_directory = jax.config.jax_compilation_cache_dir
    # JAX keeps the directory of its first compilation, so only the self-check cache moves.
    jax.block_until_ready(jax.jit(lambda: 1)())
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    with _trace_context(str(tmp_path)), caplog.at_level("INFO", "jaxscan"):
        yield
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    clear_self_check_caches()


@pytest.fixture
def verified_kernels(monkeypatch):
    """Simulates a new kind of GPU with the interpreter, and lists the kernels verified on it."""
    backend = dataclasses.replace(
        GPU, get_devices=lambda: jax.devices()[:1], get_fingerprint=lambda _: "simulated GPU"
    )
    for kernel_class in GpuFusedMultiHeadScan, GpuUnfusedMultiHeadScan:
        monkeypatch.setattr(kernel_class, "backend", backend)
    kernels, verify_kernel = [], selfcheck.verify_kernel

    def verify_interpreted(op, kernel, *args):
        kernels.append(kernel)
        with launcher.interpret_mode():
            return verify_kernel(op, kernel, *args)

    monkeypatch.setattr(selfcheck, "verify_kernel", verify_interpreted)
    return kernels


def inject_fault(monkeypatch, kernel_class, fault):
    forward, backward = kernel_class.forward, kernel_class.backward

    def corrupt_values(values):
        assert fault != "exception"
        return jax.tree.map(lambda x: x * 1.001 if x.dtype == np.float32 else x, values)

    if fault == "wrong result" and not kernel_class.gradient_only:
        monkeypatch.setattr(kernel_class, "forward", lambda *args: corrupt_values(forward(*args)))
    else:
        monkeypatch.setattr(kernel_class, "backward", lambda *args: corrupt_values(backward(*args)))


def select_gpu_kernel(op, specs):
    candidates = dispatch.select_candidates(op, specs, "auto")
    call = dispatch.OpCall(op, candidates, "auto", interpret=False, matmul_precision=None)
    return call.select_kernel("cuda", specs, with_gradients=False)


@pytest.mark.parametrize("fault", ["wrong result", "wrong gradient", "exception"])
@pytest.mark.parametrize(
    "name", ["scan with state", "heads", "gated norm", "depthwise", "linear", "widening conv"]
)
@pytest.mark.slow
def test_auto_logs_error_and_falls_back_if_self_check_fails(monkeypatch, caplog, name, fault):
    case = CASES[name]
    inject_fault(monkeypatch, type(case.op.kernels[-1]), fault)
    arrays, cotangent = case.sample_arguments()
    expected = case.compute_expected(arrays, cotangent)
    assert_vjp_close(run_vjp(case.function, arrays, cotangent), expected)
    assert_trees_close(case.function(*arrays), expected[0], OUTPUT_TOLERANCE)
    assert f"THE {case.op.name.upper()} KERNEL FAILED ITS SELF-CHECK" in caplog.text
    assert ("AssertionError" if fault == "exception" else "relative error 1.0e-03") in caplog.text
    caplog.clear()


@pytest.mark.usefixtures("verified_kernels")
def test_select_kernel_returns_unfused_scan_if_fused_scan_fails(monkeypatch, caplog):
    inject_fault(monkeypatch, GpuFusedMultiHeadScan, "wrong result")
    specs = make_multi_head_specs(Sizes(1, 64, 2, 4, 2))
    assert select_gpu_kernel(MULTI_HEAD_SCAN, specs) == GpuUnfusedMultiHeadScan()
    warning, error, selection = (record.message for record in caplog.records)
    assert "If the process crashes now, set JAXSCAN_KERNELS=off" in warning
    assert "FAILED ITS SELF-CHECK" in error
    assert selection == "Selective scan on cuda: implementation 'pallas'"
    caplog.clear()


def test_select_kernel_checks_each_variant_once_across_processes(verified_kernels, caplog):
    def count_self_checks(length, channels):
        verified_kernels.clear()
        specs = make_multi_head_specs(Sizes(8, length, 2, channels, 2))
        assert select_gpu_kernel(MULTI_HEAD_SCAN, specs) == GpuFusedMultiHeadScan()
        return len(verified_kernels)

    sizes = (4096, 8), (8192, 8), (4099, 8), (4096, 16)
    assert [count_self_checks(*size) for size in sizes] == [1, 0, 1, 1]
    clear_self_check_caches()  # As in a new process.
    caplog.clear()
    assert count_self_checks(4096, 8) == 0
    assert not caplog.records


def test_verify_kernel_is_unaffected_by_biased_float32_exp(monkeypatch):
    exp = jax.numpy.exp
    monkeypatch.setattr(jax.numpy, "exp", lambda x: exp(x) * (1 + 100 * np.finfo(x.dtype).eps))
    cpu_kernel = SELECTIVE_SCAN.kernels[-1]
    kernel, specs = cpu_kernel.make_test_problem(make_scan_specs(Sizes(1, 2, 1, 1, 1)))
    assert kernel.backend.get_unsupported_reason() is None
    device = jax.devices()[0]
    assert (
        selfcheck.verify_kernel(SELECTIVE_SCAN, kernel, specs, device, with_gradients=False) is None
    )


def test_select_candidates_rejects_arrays_beyond_32_bit_offsets(caplog):
    sizes = Sizes(1, 2**24, 8, 16, 16)
    for op, make_specs in (
        (SELECTIVE_SCAN, make_scan_specs),
        (MULTI_HEAD_SCAN, make_multi_head_specs),
    ):
        with pytest.raises(jaxscan.CannotRunError, match=r"fewer than 2\*\*31 elements"):
            dispatch.select_candidates(op, make_specs(sizes), "pallas")
        assert select_gpu_kernel(op, make_specs(sizes)) is None
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "'associative', because the kernel cannot run" in caplog.text


def test_apply_op_lowers_one_trace_for_every_platform():
    case = CASES["heads"]
    traced = jax.jit(case.function).trace(*case.sample_arguments()[0])

    def detect_kernels(platform):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return "jaxscan_narrow" in text, "mosaic_gpu" in text

    actual = {platform: detect_kernels(platform) for platform in ("cpu", "cuda", "tpu")}
    assert actual == {"cpu": (True, False), "cuda": (False, True), "tpu": (False, False)}


def test_apply_op_preserves_matmul_precision_until_lowering():
    def compute_loss(x, weight):
        with jax.default_matmul_precision("highest"):
            return jaxscan.linear(x, weight).sum()

    specs = make_float32_spec(4, 3), make_float32_spec(5, 3)
    traced = jax.jit(jax.grad(compute_loss, (0, 1))).trace(*specs)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}


def test_apply_op_allocates_no_residuals_for_unselected_kernels():
    def get_temporary_bytes(implementation):
        def compute_loss(u, A, B):
            def apply_layer(u, _):
                return jaxscan.selective_scan(u, u, A, B, B, implementation=implementation), None

            return jax.lax.scan(apply_layer, u, length=8)[0].sum()

        specs = [make_float32_spec(*shape) for shape in ((1, 4096, 16), (16, 16), (1, 4096, 1, 16))]
        compiled = jax.jit(jax.grad(compute_loss)).lower(*specs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert get_temporary_bytes("auto") <= get_temporary_bytes("cpu")
