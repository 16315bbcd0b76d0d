"""The fused numba kernels of the multi-head scan, vectorised over the states.

    B = u @ B_weight, C = u @ C_weight, dt_low_rank = u @ dt_down_weight
    delta = dt_low_rank @ dt_up_weight.T + delta_bias, dt = softplus(delta)
    y = scan(u, dt, A, B, C) + D u

Thread layout: a call processes the heads `begin` to `end` of one sample, one window at a time.
Memory layout: that of `window`. Tokens are gathered from x and scattered to y, and dt, B and C
exist only in the cache. Any channel count is supported.
"""

import numpy as np
from jaxtyping import Float32

from jaxscan.backends.cpu.activations import LOG2_E, softplus
from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import (
    Rows,
    allocate_aligned,
    compile_kernel,
    exp2,
    inline_function,
    load,
    load_splat,
    prefetch,
    splat,
    store,
    transpose_block,
)
from jaxscan.ops.scan.cpu.projections import Orders, accumulate_matmul, prefetch_window
from jaxscan.ops.scan.cpu.window import (
    Tokens,
    Workspace,
    allocate_workspace,
    copy_array,
    fill_zeros,
    gather_window,
    scan_window_backward,
    scan_window_forward,
    scatter_window,
)

type StateWeights = Float32[np.ndarray, "heads 3 d 16"]
"""B_weight, C_weight and A."""
type RankWeights = Float32[np.ndarray, "heads 2 d r"]
"""dt_down_weight and dt_up_weight."""
type ChannelWeights = Float32[np.ndarray, "heads 2 d"]
"""delta_bias and D."""
type WindowStates = Float32[np.ndarray, "heads windows d 16"]


@inline_function
def _project_window(
    work: Workspace,
    state_weights: Float32[np.ndarray, "3 d 16"],
    rank_weights: Float32[np.ndarray, "2 d r"],
    delta_bias: Float32[np.ndarray, " d"],
    dt_low_rank: Rows,
    delta: Rows,
) -> None:
    """Computes `dt_low_rank`, `delta`, and dt, B and C in `work`, from `work.u`."""
    fill_zeros(work.B)
    fill_zeros(work.C)
    fill_zeros(dt_low_rank)
    accumulate_matmul(work.B, work.u, True, state_weights[0])
    accumulate_matmul(work.C, work.u, True, state_weights[1])
    accumulate_matmul(dt_low_rank, rank_weights[0], True, work.u)
    for d in range(len(delta)):
        store(delta, d * LANES, load_splat(delta_bias, d))
    accumulate_matmul(delta, rank_weights[1], False, dt_low_rank)
    for row in range(0, delta.size, LANES):
        store(work.dt, row, softplus(load(delta, row)))


@compile_kernel
def forward(
    begin: int,
    end: int,
    orders: Orders,
    state_weights: StateWeights,
    rank_weights: RankWeights,
    channel_weights: ChannelWeights,
    x: Tokens,
    y: Tokens,
    residuals: WindowStates,
) -> None:
    """Writes y and, unless `residuals` is empty, each window's start state."""
    channels, dt_rank = rank_weights.shape[2:]
    work, state = allocate_workspace(channels), allocate_aligned(channels)
    dt_low_rank, delta = allocate_aligned(dt_rank), allocate_aligned(channels)
    for head in range(begin, end):
        order, input_head = orders[head], head % x.shape[1]
        head_state_weights, head_rank_weights = state_weights[head], rank_weights[head]
        A = state_weights[head, 2]
        delta_bias, D = channel_weights[head, 0], channel_weights[head, 1]
        fill_zeros(state)
        for start in range(0, len(order), LANES):
            if residuals.size:
                copy_array(state, residuals[head, start // LANES])
            gather_window(x, order, start, input_head, work.u)
            prefetch_window(x, order, start + LANES, input_head)
            _project_window(
                work, head_state_weights, head_rank_weights, delta_bias, dt_low_rank, delta
            )
            prefetch_window(y, order, start, head)
            scan_window_forward(work, A, state)
            for d in range(channels):
                row = d * LANES
                store(work.y, row, load(work.y, row) + load_splat(D, d) * load(work.u, row))
            scatter_window(work.y, order, start, head, y)


@inline_function
def _accumulate_outer_product(sums: Rows, a: Rows, b: Rows) -> None:
    """Adds a[i] * b[j] to row i * len(b) + j of `sums`, separately in each lane."""
    for i in range(len(a)):
        for j in range(len(b)):
            offset = (i * len(b) + j) * LANES
            store(sums, offset, load(sums, offset) + load(a, i * LANES) * load(b, j * LANES))


@compile_kernel
def backward(
    begin: int,
    end: int,
    orders: Orders,
    state_weights: StateWeights,
    rank_weights: RankWeights,
    channel_weights: ChannelWeights,
    x: Tokens,
    residuals: WindowStates,
    dy: Tokens,
    dx: Tokens,
    dstate_weights: StateWeights,
    drank_weights: Float32[np.ndarray, "heads 2 d*r 16"],
    dchannel_weights: Float32[np.ndarray, "heads 2 d 16"],
) -> None:
    """Writes the gradients from `dx` on. The caller must sum the last two over their lanes."""
    channels, dt_rank = rank_weights.shape[2:]
    window_count = residuals.shape[1]
    work, dstate = allocate_workspace(channels), allocate_aligned(channels)
    dt_low_rank, ddt_low_rank = allocate_aligned(dt_rank), allocate_aligned(dt_rank)
    delta = ddelta = allocate_aligned(channels)  # The gradient overwrites the value.
    for head in range(begin, end):
        order, input_head = orders[head], head % x.shape[1]
        head_state_weights, head_rank_weights = state_weights[head], rank_weights[head]
        B_weight, dB_weight = state_weights[head, 0], dstate_weights[head, 0]
        C_weight, dC_weight = state_weights[head, 1], dstate_weights[head, 1]
        A, dA = state_weights[head, 2], dstate_weights[head, 2]
        down_weight, ddown_weight = rank_weights[head, 0], drank_weights[head, 0]
        up_weight, dup_weight = rank_weights[head, 1], drank_weights[head, 1]
        delta_bias, dbias = channel_weights[head, 0], dchannel_weights[head, 0]
        D, dD = channel_weights[head, 1], dchannel_weights[head, 1]
        fill_zeros(dstate)
        fill_zeros(dstate_weights[head])
        fill_zeros(drank_weights[head])
        fill_zeros(dchannel_weights[head])
        for window in range(window_count - 1, -1, -1):
            start = window * LANES
            gather_window(x, order, start, input_head, work.u)
            prefetch_window(x, order, start - LANES, input_head)
            _project_window(
                work, head_state_weights, head_rank_weights, delta_bias, dt_low_rank, delta
            )
            gather_window(dy, order, start, head, work.y)
            prefetch_window(dy, order, start - LANES, head)
            scan_window_backward(work, A, residuals[head, window], dstate, dA)
            prefetch_window(dx, order, start, head)
            for d in range(channels if window else 0):
                prefetch(residuals, ((head * window_count + window - 1) * channels + d) * LANES)
            for d in range(channels):
                row = d * LANES
                # The derivative of softplus is exp(delta - softplus(delta)).
                derivative = exp2((load(delta, row) - load(work.dt, row)) * splat(LOG2_E))
                store(ddelta, row, load(work.ddt, row) * derivative)
                store(dbias, row, load(dbias, row) + load(ddelta, row))
                store(dD, row, load(dD, row) + load(work.y, row) * load(work.u, row))
                store(work.du, row, load(work.du, row) + load_splat(D, d) * load(work.y, row))
            fill_zeros(ddt_low_rank)
            accumulate_matmul(ddt_low_rank, up_weight, True, ddelta)
            accumulate_matmul(work.du, down_weight, False, ddt_low_rank)
            accumulate_matmul(dB_weight, work.u, False, work.dB)
            accumulate_matmul(dC_weight, work.u, False, work.dC)
            transpose_block(work.dB, 0)
            transpose_block(work.dC, 0)
            accumulate_matmul(work.du, B_weight, False, work.dB)
            accumulate_matmul(work.du, C_weight, False, work.dC)
            _accumulate_outer_product(ddown_weight, work.u, ddt_low_rank)
            _accumulate_outer_product(dup_weight, ddelta, dt_low_rank)
            scatter_window(work.du, order, start, head, dx)
