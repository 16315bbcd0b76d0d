"""Tests of `multi_head_scan` at shapes and step sizes that select each of its kernels."""

import numpy as np
import pytest

from tests.jaxscan.assertions import assert_vjp_close, run_vjp
from tests.jaxscan.cases import make_multi_head_case

HEADS = 3
SHORT, LONG = 83, 1403  # The long sequences use several CPU threads, and several carry segments.


@pytest.mark.parametrize(
    ("length", "input_heads", "channels", "d_state", "dt_rank", "dt_bias"),
    [
        (SHORT, HEADS, 5, 12, 1, -3),
        (SHORT, 1, 9, 16, 6, -12),
        (SHORT, HEADS, 1, 3, 2, 25),
        (SHORT, HEADS, 4, 20, 1, -3),
        (LONG, 1, 34, 2, 3, -3),
        (SHORT, 1, 48, 12, 18, -12),
        (LONG, HEADS, 16, 1, 1, 25),
    ],
)
@pytest.mark.slow
def test_multi_head_scan_matches_reference(
    length, input_heads, channels, d_state, dt_rank, dt_bias
):
    case = make_multi_head_case(length, input_heads, HEADS, channels, d_state, dt_rank)
    (x, x_proj, dt_proj, bias, A, D), dy = case.sample_arguments(batch=3)
    arrays = x, x_proj, dt_proj, bias + np.float32(dt_bias), A * np.float32(8 / max(dt_bias, 1)), D
    expected = case.compute_expected(arrays, dy)
    for implementation in ("auto", "associative", "pallas"):
        assert_vjp_close(run_vjp(case.bind_implementation(implementation), arrays, dy), expected)
