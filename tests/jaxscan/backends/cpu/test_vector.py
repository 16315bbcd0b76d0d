"""Tests of the vector intrinsics' portable code paths."""

import pytest

from tests.jaxscan.assertions import ON_GPU
from tests.jaxscan.programs import run_program


@pytest.mark.skipif(ON_GPU, reason="requires the CPU as the default device")
@pytest.mark.slow
def test_cpu_kernels_match_reference_without_avx512(tmp_path):
    env = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    process = run_program("verify_generic_cpu", **env)
    assert process.returncode == 0, process.stderr
