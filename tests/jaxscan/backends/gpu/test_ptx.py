"""Tests that execute the PTX that the kernels compile to."""

import pytest

from tests.jaxscan.problems import PROBLEMS
from tests.jaxscan.programs import gpu_builds


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow
def test_translate_launch_emits_ptx_that_passes_self_check(run_for_target, name):
    """If it failed, every GPU would use the XLA fallback."""
    failure, launch_count = run_for_target("sm_86", gpu_builds.verify_compiled_problem, name)
    assert failure is None
    assert launch_count == PROBLEMS[name].launch_count
