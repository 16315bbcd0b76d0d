"""Tests of the depthwise convolution's kernels, at sizes that leave partial strips."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxscan.backends.op import make_float32_spec
from jaxscan.ops.depthwise.api import DEPTHWISE
from jaxscan.ops.depthwise.reference import TAP_ROWS, Operands
from tests.jaxscan.assertions import assert_kernels_match_reference


@settings(max_examples=10)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 9)),
    st.sampled_from([4, 12, 16, 64]),
    st.booleans(),
)
def test_depthwise_kernels_match_reference(pixel_shape, channels, silu):
    x, taps = make_float32_spec(*pixel_shape, channels), make_float32_spec(TAP_ROWS, channels)
    assert_kernels_match_reference(DEPTHWISE, Operands(x, taps, silu))
