"""Tests of the CPU backend's detection of the hardware, numba and the FFI."""

import re

import jax
import pytest

import jaxscan
from tests.jaxscan.assertions import ON_GPU
from tests.jaxscan.programs import run_program


@pytest.mark.parametrize(
    ("cpu_name", "has_bfloat16", "expected"),
    [
        ("znver5", True, True),
        ("znver5", False, False),  # A hypervisor or NUMBA_CPU_NAME can disable the instructions.
        ("znver4", True, False),
        ("cooperlake", True, False),
        ("sapphirerapids", True, False),
        ("emeraldrapids", True, False),
    ],
)
def test_bfloat16_is_faster_only_on_zen5(monkeypatch, cpu_name, has_bfloat16, expected):
    matmul = pytest.importorskip("jaxscan.backends.cpu.matmul")
    monkeypatch.setattr(matmul, "HAS_BFLOAT16", has_bfloat16)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: cpu_name)
    assert jaxscan.bfloat16_is_faster(jax.devices("cpu")[0]) is expected


@pytest.mark.skipif(ON_GPU, reason="requires the CPU as the default device")
@pytest.mark.parametrize(
    ("defect", "reason"),
    [
        ("missing numba", "require numba"),
        ("unsupported version", "is incompatible with jaxscan"),
        ("resized CallFrame", r"XLA_FFI_CallFrame has \d+ bytes"),
        ("resized Api", r"XLA_FFI_Api has \d+ bytes"),
    ],
)
def test_auto_falls_back_with_one_warning_if_backend_is_unsupported(defect, reason):
    process = run_program("run_layer_norm", defect)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("1.627 ")
    assert re.search(f"Using the slower XLA.*{reason}", process.stderr.splitlines()[-1])
    assert "Traceback" not in process.stderr
