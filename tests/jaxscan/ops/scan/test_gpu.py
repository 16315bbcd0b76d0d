"""Tests of the GPU scan's tilings."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxscan.backends import selfcheck
from jaxscan.ops.scan.gpu.backward import make_backward_launch
from jaxscan.ops.scan.gpu.kernels import GpuFusedMultiHeadScan, GpuScan
from jaxscan.ops.scan.gpu.program import TiledScan
from jaxscan.ops.scan.gpu.tiling import Tiling
from jaxscan.ops.scan.multi_head import MULTI_HEAD_SCAN
from jaxscan.ops.scan.operands import Sizes, make_multi_head_specs, make_scan_specs
from jaxscan.ops.scan.selective import SELECTIVE_SCAN
from tests.jaxscan.assertions import run_gpu_kernel

TILINGS = {
    "blocks span samples": Tiling(Sizes(3, 715, 2, 16, 16), 16, 2, fused=True),
    "idle threads": Tiling(Sizes(2, 91, 2, 30, 12), 24, 2, fused=True),
    "three channel blocks": Tiling(Sizes(2, 91, 1, 136, 7), 24, 4),
    "long carry segments": Tiling(Sizes(1, 9001, 1, 3, 2), 8, 1),
}


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
@pytest.mark.slow
def test_gpu_scan_with_fixed_tiling_is_correct_and_deterministic(tiling):
    if tiling.fused:
        op, kernel = MULTI_HEAD_SCAN, GpuFusedMultiHeadScan(tiling)
        specs = make_multi_head_specs(tiling.sizes)
    else:
        op, kernel = SELECTIVE_SCAN, GpuScan(tiling)
        specs = make_scan_specs(tiling.sizes, has_state=True)
    operands, cotangent = selfcheck.sample_arguments(op, specs)
    arguments = dataclasses.replace(operands, A=operands.A / 50), cotangent  # Slow decays.
    actual = run_gpu_kernel(kernel, arguments)
    reference = op.xla_implementations["reference"]
    expected = selfcheck.compute_reference_results(reference, arguments, jax.devices()[0])
    assert actual.keys() == expected.keys()
    errors = selfcheck.compute_relative_errors(actual, expected)
    assert selfcheck.find_tolerance_violation(kernel, specs, errors) is None


@given(
    st.builds(Sizes, *(st.integers(1, limit) for limit in (16, 70_000, 8, 600, 16))),
    st.sampled_from([1, 256]),
)
def test_make_test_tiling_preserves_kernel_variant(sizes, length_factor):
    def get_variant(tiling):
        return (
            tiling.thread_channels,
            tiling.thread_group_size,
            tiling.sizes.d_state,
            tiling.channel_block_count > 1,
            tiling.windows_per_chunk > 1,
            tiling.chunk_count % tiling.chunks_per_block > 0,
            tiling.sizes.length % tiling.chunk_length > 0,
            tiling.sizes.channels % tiling.block_channels > 0,
        )

    tiling = Tiling.from_sizes(sizes._replace(length=sizes.length * length_factor))
    test_tiling = tiling.make_test_tiling()
    assert get_variant(test_tiling) == get_variant(tiling)
    assert math.prod(test_tiling.sizes) < 10**7


@settings(max_examples=300)
@given(st.integers(1, 70), st.integers(1, 16), st.booleans())
def test_make_backward_launch_fits_smallest_shared_memory(channels, d_state, fused):
    """sm_86 and sm_89 have 99 KiB, of which alignment may take 1 KiB."""
    tiling = Tiling.from_sizes(Sizes(1, 64, 1, channels, d_state), fused)
    tokens = np.empty(tiling.sizes[:4])
    scan = TiledScan(tiling, {"u": tokens, "delta": tokens}, delta_softplus=True)
    smem_bytes = [4 * n for n in make_backward_launch(scan, None, tokens, None).smem_sizes.values()]
    assert sum(smem_bytes) <= 98 * 1024
    assert all(size % 16 == 0 for size in smem_bytes)
