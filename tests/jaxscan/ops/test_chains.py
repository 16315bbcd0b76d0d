"""Tests of `norm_linear` and `gated_linear`: their GPU kernels in each precision, and options."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxscan
from jaxscan.ops.chains.api import GATED_LINEAR, NORM_LINEAR
from tests.jaxscan.assertions import (
    assert_vjp_close,
    find_gpu_kernel_violation,
    run_vjp,
    run_vjp_in_float64,
)
from tests.jaxscan.cases import CASES, layer_norm_ref
from tests.jaxscan.problems import make_gated_linear_specs, make_norm_linear_specs

pytestmark = pytest.mark.slow

precisions = st.sampled_from(["bfloat16", "tf32", "float32"])
channel_counts = st.sampled_from([16, 48, 64, 128])


@settings(max_examples=8)
@given(
    precisions,
    st.integers(30, 300),
    channel_counts,
    st.lists(st.integers(1, 250), min_size=1, max_size=2),
    st.booleans(),
)
def test_norm_linear_kernel_matches_reference(precision, rows, channels, outputs, has_residual):
    specs = make_norm_linear_specs(precision, rows, channels, outputs, has_residual)
    assert find_gpu_kernel_violation(NORM_LINEAR, specs) is None


@settings(max_examples=10)
@given(
    precisions,
    st.integers(100, 300),
    st.tuples(channel_counts, channel_counts, st.sampled_from([0, 16, 80])),
    st.sampled_from(["array", "recomputed", None]),
    st.booleans(),
)
def test_gated_linear_kernel_matches_reference(precision, rows, sizes, gate, has_x):
    channels, inner, hidden = sizes
    has_x = has_x or gate == "recomputed" or hidden > 0
    specs = make_gated_linear_specs(precision, rows, channels, inner, hidden, gate, has_x)
    assert find_gpu_kernel_violation(GATED_LINEAR, specs) is None


def test_gated_linear_applies_mixer_biases_and_bias_free_norms():
    """No kernel supports these options."""

    def apply_op(y, weight, projection, x, in_weight, out_weight, in_bias, out_bias):
        mixer_norm = jaxscan.Norm(weight[:16], None)
        mixer = jaxscan.ChannelMixer(mixer_norm, in_weight, out_weight, in_bias, out_bias)
        return jaxscan.gated_linear(y, jaxscan.Norm(weight, weight), projection, x, mixer=mixer)

    def apply_reference(y, weight, projection, x, in_weight, out_weight, in_bias, out_bias):
        x = x + layer_norm_ref(y, weight, weight) @ projection.T
        normed = x / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight[:16]
        first, second = jnp.split(normed @ in_weight.T + in_bias, 2, -1)
        return x + (first * second) @ out_weight.T + out_bias

    rng = np.random.default_rng(0)
    shapes = (9, 32), (32,), (16, 32), (9, 16), (12, 16), (16, 6), (12,), (16,), (9, 16)
    *arrays, cotangent = (rng.standard_normal(shape, np.float32) for shape in shapes)
    expected = run_vjp_in_float64(apply_reference, arrays, cotangent)
    assert_vjp_close(run_vjp(apply_op, arrays, cotangent), expected)


@pytest.mark.usefixtures("unchecked_annotations")
def test_gated_linear_rejects_inconsistent_arguments():
    (y, weight, bias, projection, x, gate, *_), _ = CASES["gated linear"].sample_arguments()
    norm = jaxscan.Norm(weight, bias)
    apply_op = functools.partial(jaxscan.gated_linear, y, norm, projection)
    with pytest.raises(ValueError, match=r"x must have shape \(2, 5, 3, 16\), got \(1, 5, 3, 16\)"):
        apply_op(x[:1])
    with pytest.raises(ValueError, match=r"gate must have shape \(2, 5, 3, 32\)"):
        apply_op(x, gate=gate[:1])
    with pytest.raises(ValueError, match="x must be an array"):
        apply_op(gate=jaxscan.NormLinear(jaxscan.Norm(weight[:16], bias[:16]), projection.T))
    with pytest.raises(jaxscan.CannotRunError, match="multiple of 16 up to 128, got 20"):
        jaxscan.gated_linear(y, norm, np.ones((20, 32), np.float32), implementation="pallas")
