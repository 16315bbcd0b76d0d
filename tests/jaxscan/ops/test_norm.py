"""Tests of the layer norm's kernels, at sizes that leave partial blocks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxscan
from jaxscan.backends.op import make_float32_spec
from jaxscan.ops.norm.api import NORM
from jaxscan.ops.norm.reference import Operands
from tests.jaxscan.assertions import assert_kernels_match_reference


@settings(max_examples=10)
@given(st.integers(1, 3000), st.sampled_from([4, 12, 16, 48, 128, 384, 512]), st.booleans())
@pytest.mark.slow
def test_layer_norm_kernels_match_reference(row_count, channels, has_gate):
    x = make_float32_spec(row_count, channels)
    specs = Operands(x, make_float32_spec(2, channels), x if has_gate else None)
    assert_kernels_match_reference(NORM, specs)


@pytest.mark.parametrize(
    ("implementation", "reason"),
    [("cpu", "multiple of 16, got 20"), ("pallas", r"k \* 2\*\*n .* got 20")],
)
def test_layer_norm_reports_unsupported_channel_count(implementation, reason):
    x = np.ones((3, 20), np.float32)
    with pytest.raises(jaxscan.CannotRunError, match=reason):
        jaxscan.layer_norm(x, x[0], x[0], implementation=implementation)
    np.testing.assert_array_equal(jaxscan.layer_norm(x, x[0], x[0]), x)
