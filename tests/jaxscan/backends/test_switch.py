"""Tests of the environment variable that disables the kernels."""

import pytest

from jaxscan import CannotRunError, layer_norm
from tests.jaxscan.assertions import ON_GPU, sample_bfloat16_exact
from tests.jaxscan.programs import run_program


@pytest.mark.skipif(ON_GPU, reason="requires the CPU as the default device")
@pytest.mark.parametrize(
    ("env", "imports_numba"), [({}, True), ({"JAXSCAN_KERNELS": "off"}, False)]
)
@pytest.mark.slow
def test_environment_variable_disables_kernels_and_numba(env, imports_numba):
    assert run_program("run_layer_norm", **env).stdout == f"1.627 {imports_numba}\n"


def test_environment_variable_rejects_invalid_value(monkeypatch):
    monkeypatch.setenv("JAXSCAN_KERNELS", "of")
    arrays = sample_bfloat16_exact((2, 16), (16,), (16,))
    with pytest.raises(CannotRunError, match="JAXSCAN_KERNELS must be on or off, got 'of'"):
        layer_norm(*arrays, epsilon=0.123)  # An unusual epsilon avoids other tests' cached traces.
