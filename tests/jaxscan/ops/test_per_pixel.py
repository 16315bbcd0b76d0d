"""Tests of `PerPixel` beyond those of every op: shapes, rounding, convolutions and aliasing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxscan import PerPixel
from tests.errors import compute_relative_error
from tests.jaxscan.assertions import ON_GPU, sample_bfloat16_exact
from tests.jaxscan.cases import apply_per_pixel, conv3x3_ref, per_pixel_ref

pytestmark = pytest.mark.skipif(ON_GPU, reason="requires the CPU as the default device")


@settings(max_examples=10)
@given(st.integers(1, 150), st.integers(1, 130), st.sampled_from([16, 48, 80]))
def test_evaluate_matches_reference_for_any_shape(pixel_count, channels, inner):
    inputs = (pixel_count, channels), (pixel_count, inner)
    arrays = sample_bfloat16_exact(
        *inputs, (inner, channels), (channels, inner), (inner,), (inner,)
    )
    expected = jax.jit(per_pixel_ref)(*arrays)
    assert compute_relative_error(apply_per_pixel(*arrays, implementation="cpu"), expected) < 1e-5
    rounded = apply_per_pixel(*arrays, dtype=jnp.bfloat16, implementation="cpu")
    assert compute_relative_error(rounded, expected) < 1e-2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("pixel_shape", [(1, 1, 1), (3, 1, 20), (2, 30, 1), (2, 5, 11)])
def test_conv3x3_zero_pads_each_image(pixel_shape, dtype):
    x, weight = sample_bfloat16_exact((*pixel_shape, 32), (3, 3, 32, 19))
    y = PerPixel.of(x).astype(dtype).conv3x3(weight).astype(jnp.float32).evaluate("cpu")
    # Rounding changes none of these values, so the result is the same without AVX-512 BF16.
    assert compute_relative_error(y, jax.jit(conv3x3_ref)(x, weight)) < 1e-5


def test_evaluate_preserves_input_that_is_used_again():
    x, *others = sample_bfloat16_exact((64, 16), (64, 16), (16, 16), (16, 16), (16,), (16,))
    actual = jax.jit(lambda x: apply_per_pixel(2 * x, *others, implementation="cpu") - 2 * x)(x)
    assert compute_relative_error(actual, per_pixel_ref(2 * x, *others) - 2 * x) < 1e-5


@pytest.mark.parametrize(
    "add_layer",
    [
        lambda x: x.linear(np.zeros((16, 8))),
        lambda x: x + np.zeros((1, 16)),
        lambda x: x.layer_norm(np.zeros(8), np.zeros(8)),
        lambda x: x.conv3x3(np.zeros((3, 3, 16, 16))),
    ],
    ids=["linear", "add", "layer_norm", "conv3x3"],
)
@pytest.mark.usefixtures("unchecked_annotations")
def test_per_pixel_rejects_mismatched_shapes(add_layer):
    with pytest.raises(ValueError, match="must have shape"):
        add_layer(PerPixel.of(np.zeros((4, 16), np.float32)))
