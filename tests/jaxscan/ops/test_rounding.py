"""Tests that the bfloat16 GPU kernels round at the same points as their references."""

import pytest

from jaxscan.ops.chains.api import GATED_LINEAR
from tests.jaxscan.assertions import find_gpu_kernel_violation, get_gpu_kernel
from tests.jaxscan.problems import PROBLEMS, make_gated_linear_specs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [name for name in PROBLEMS if "bfloat16" in name])
def test_bfloat16_kernel_matches_rounded_reference(name):
    op, specs, _ = PROBLEMS[name]
    assert find_gpu_kernel_violation(op, specs) is None


def test_reduced_precision_tolerance_rejects_unrounded_reference():
    specs = make_gated_linear_specs("bfloat16", 200, 64, 64, 64)
    float32_specs = make_gated_linear_specs("float32", 1, 16, 16, 16)
    unrounded = get_gpu_kernel(GATED_LINEAR, specs).get_reference(GATED_LINEAR, float32_specs)
    assert "relative error" in find_gpu_kernel_violation(GATED_LINEAR, specs, unrounded)
