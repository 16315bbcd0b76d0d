"""Tests of the attention's GPU kernels, in each dtype."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxscan.ops.attention.api import ATTENTION
from tests.jaxscan.assertions import find_gpu_kernel_violation
from tests.jaxscan.problems import make_attention_specs


@settings(max_examples=10)
@given(
    st.sampled_from(["bfloat16", "float32"]),
    st.tuples(st.integers(1, 3), st.integers(1, 900), st.sampled_from([1, 2, 4])),
    st.sampled_from([8, 16, 32, 64, 96, 256]),
)
@pytest.mark.slow
def test_head_attention_kernels_match_reference(dtype, shape, channels):
    specs = make_attention_specs(dtype, *shape, channels)
    assert find_gpu_kernel_violation(ATTENTION, specs) is None
