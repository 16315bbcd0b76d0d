"""The fused numba kernels of the multi-head scan, vectorised over the channels.

The equations are those of `narrow` and `window`. The features of a token are its low-rank dt, its B
and its C, in that order, and x_proj maps u to them.

Thread layout: a call processes the heads `begin` to `end` of one sample, 16 tokens at a time.
Memory layout: a vector holds a block of 16 channels of one token, as they are stored in x. Tokens
are therefore never transposed, and the work is proportional to d_state.
"""

from typing import NamedTuple

import numba
import numpy as np
from jaxtyping import Float32

from jaxscan.backends.cpu.activations import LOG2_E, softplus
from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import (
    Rows,
    allocate_aligned,
    compile_kernel,
    exp2,
    fma,
    inline_function,
    load,
    load_splat,
    reduce_row_sums,
    splat,
    store,
    transpose_block,
)
from jaxscan.ops.scan.cpu.projections import Orders, accumulate_matmul, prefetch_window
from jaxscan.ops.scan.cpu.window import Order, Tokens, copy_array, fill_zeros

type Blocks = Float32[np.ndarray, "blocks rows 16"]
"""Rows for each block of 16 channels."""
type HeadBlocks = Float32[np.ndarray, "heads blocks rows 16"]
type HeadPanels = Float32[np.ndarray, "heads panels blocks 16 16"]
"""x_proj, with a vector for each channel in each panel of 16 features."""
type WindowStates = Float32[np.ndarray, "heads windows blocks n 16"]

_BLOCK_SIZE = LANES * LANES  # 16 tokens of 16 channels.


class _Workspace(NamedTuple):
    """One window's buffers. Except for the features, each has a row per token."""

    u: Blocks
    dt: Blocks
    delta: Blocks
    """dt before its softplus. The backward pass overwrites it with its gradient."""
    y: Blocks
    """y in the forward pass, and dy in the backward pass."""
    delta_u: Blocks
    du: Blocks
    ddt: Blocks
    features: Rows
    """A row of 16 tokens for each feature."""
    dfeatures: Rows
    decay: Rows
    previous_h: Rows
    terms: Rows
    """The terms of dB, or of the low-rank dt's gradient, before their sum over the lanes."""
    dC_terms: Rows


@numba.njit
def _allocate_workspace(block_count: int, panel_count: int) -> _Workspace:
    blocks = allocate_aligned(7 * block_count * LANES).reshape(7, block_count, LANES, LANES)
    u, dt, delta, y, delta_u, du, ddt = blocks
    features = allocate_aligned(panel_count * LANES)
    dfeatures = allocate_aligned(panel_count * LANES)
    decay, previous_h, terms, dC_terms = allocate_aligned(4 * LANES).reshape(4, LANES, LANES)
    return _Workspace(
        u, dt, delta, y, delta_u, du, ddt, features, dfeatures, decay, previous_h, terms, dC_terms
    )


@inline_function
def _gather_window(x: Tokens, order: Order, start: int, head: int, target: Blocks) -> None:
    """Tokens past the end of the sequence are zeros."""
    _, heads, channels = x.shape
    token_count = min(LANES, len(order) - start)
    if token_count < LANES:
        fill_zeros(target)
    for t in range(token_count):
        token_offset = (order[start + t] * heads + head) * channels
        for d in range(0, channels, LANES):
            store(target, (d + t) * LANES, load(x, token_offset + d))


@inline_function
def _scatter_window(source: Blocks, order: Order, start: int, head: int, x: Tokens) -> None:
    _, heads, channels = x.shape
    for t in range(min(LANES, len(order) - start)):
        token_offset = (order[start + t] * heads + head) * channels
        for d in range(0, channels, LANES):
            store(x, token_offset + d, load(source, (d + t) * LANES))


@inline_function
def _project_window(
    work: _Workspace,
    x_proj_panels: Float32[np.ndarray, "panels blocks 16 16"],
    dt_up_weight: Blocks,
    bias_and_D: Blocks,
) -> None:
    """Computes the features, delta, dt and delta_u in `work`, from `work.u`."""
    fill_zeros(work.features)
    for panel in range(len(x_proj_panels)):
        features = work.features[panel * LANES : (panel + 1) * LANES]
        for block in range(len(work.u)):
            accumulate_matmul(features, work.u[block], False, x_proj_panels[panel, block])
        transpose_block(features, 0)
    for block in range(len(work.u)):
        delta_bias = load(bias_and_D, 2 * block * LANES)
        for t in range(LANES):
            store(work.delta, block * _BLOCK_SIZE + t * LANES, delta_bias)
        accumulate_matmul(work.delta[block], work.features, True, dt_up_weight[block])
    for i in range(0, work.u.size, LANES):
        dt = softplus(load(work.delta, i))
        store(work.dt, i, dt)
        store(work.delta_u, i, dt * load(work.u, i))


@inline_function
def _scan_window_forward(
    work: _Workspace, A: Blocks, bias_and_D: Blocks, dt_rank: int, state: Blocks
) -> None:
    """Computes `work.y`, and advances `state` to the end of the window."""
    block_count, d_state, _ = A.shape
    for block in range(block_count):
        block_offset = block * _BLOCK_SIZE
        D = load(bias_and_D, (2 * block + 1) * LANES)
        for i in range(block_offset, block_offset + _BLOCK_SIZE, LANES):
            store(work.y, i, D * load(work.u, i))
        for n in range(d_state):
            state_offset = (block * d_state + n) * LANES
            B_offset, C_offset = (dt_rank + n) * LANES, (dt_rank + d_state + n) * LANES
            A_base2 = load(A, state_offset) * splat(LOG2_E)
            h = load(state, state_offset)
            for t in range(LANES):
                i = block_offset + t * LANES
                decay = exp2(load(work.dt, i) * A_base2)
                h = fma(decay, h, load(work.delta_u, i) * load_splat(work.features, B_offset + t))
                store(work.y, i, fma(h, load_splat(work.features, C_offset + t), load(work.y, i)))
            store(state, state_offset, h)


@compile_kernel
def forward(
    begin: int,
    end: int,
    orders: Orders,
    x_proj_panels: HeadPanels,
    dt_up_weight: HeadBlocks,
    A: HeadBlocks,
    bias_and_D: HeadBlocks,
    x: Tokens,
    y: Tokens,
    residuals: WindowStates,
) -> None:
    """Writes y and, unless `residuals` is empty, each window's start state."""
    _, block_count, d_state, _ = A.shape
    dt_rank = dt_up_weight.shape[2]
    work = _allocate_workspace(block_count, x_proj_panels.shape[1])
    state = allocate_aligned(block_count * d_state).reshape(block_count, d_state, LANES)
    for head in range(begin, end):
        order, input_head = orders[head], head % x.shape[1]
        fill_zeros(state)
        for start in range(0, len(order), LANES):
            if residuals.size:
                copy_array(state, residuals[head, start // LANES])
            _gather_window(x, order, start, input_head, work.u)
            prefetch_window(x, order, start + LANES, input_head)
            prefetch_window(y, order, start, head)
            _project_window(work, x_proj_panels[head], dt_up_weight[head], bias_and_D[head])
            _scan_window_forward(work, A[head], bias_and_D[head], dt_rank, state)
            _scatter_window(work.y, order, start, head, y)


@inline_function
def _scan_window_backward(
    work: _Workspace, A: Blocks, dt_rank: int, start_state: Blocks, dstate: Blocks, dA: Blocks
) -> None:
    """Backpropagates `dstate` to the start of the window, and adds to `dA`.

    This writes dB and dC to `work.dfeatures`, the gradient of delta_u to `work.du`, and the
    gradient of dt through the decays to `work.ddt`.
    """
    block_count, d_state, _ = A.shape
    fill_zeros(work.du)
    fill_zeros(work.ddt)
    for n in range(d_state):
        B_offset, C_offset = (dt_rank + n) * LANES, (dt_rank + d_state + n) * LANES
        fill_zeros(work.terms)
        fill_zeros(work.dC_terms)
        for block in range(block_count):
            state_offset, block_offset = (block * d_state + n) * LANES, block * _BLOCK_SIZE
            A_row, h = load(A, state_offset), load(start_state, state_offset)
            A_base2 = A_row * splat(LOG2_E)
            for t in range(LANES):
                token = t * LANES
                i = block_offset + token
                decay = exp2(load(work.dt, i) * A_base2)
                store(work.decay, token, decay)
                store(work.previous_h, token, h)
                h = fma(decay, h, load(work.delta_u, i) * load_splat(work.features, B_offset + t))
                store(work.dC_terms, token, load(work.dC_terms, token) + load(work.y, i) * h)
            dh, decay, dA_row = load(dstate, state_offset), splat(1), splat(0)
            for t in range(LANES - 1, -1, -1):
                token = t * LANES
                i = block_offset + token
                dh = fma(dh, decay, load(work.y, i) * load_splat(work.features, C_offset + t))
                decay = load(work.decay, token)
                dexponent = dh * decay * load(work.previous_h, token)
                dA_row = dA_row + dexponent * load(work.dt, i)
                store(work.terms, token, load(work.terms, token) + dh * load(work.delta_u, i))
                store(work.du, i, load(work.du, i) + dh * load_splat(work.features, B_offset + t))
                store(work.ddt, i, load(work.ddt, i) + dexponent * A_row)
            store(dstate, state_offset, dh * decay)
            store(dA, state_offset, load(dA, state_offset) + dA_row)
        store(work.dfeatures, B_offset, reduce_row_sums(work.terms))
        store(work.dfeatures, C_offset, reduce_row_sums(work.dC_terms))


@inline_function
def _backpropagate_dt(
    work: _Workspace, dt_up_weight: Blocks, bias_and_D: Blocks, dbias_and_dD: Blocks
) -> None:
    """Backpropagates through delta_u, the skip connection, the softplus and `dt_up_weight`.

    Afterwards `work.du` lacks only the gradient through x_proj, and `work.dfeatures` is complete.
    """
    block_count, dt_rank, _ = dt_up_weight.shape
    for block in range(block_count):
        bias_offset, D_offset = 2 * block * LANES, (2 * block + 1) * LANES
        D = load(bias_and_D, D_offset)
        dbias = dD = splat(0)
        for i in range(block * _BLOCK_SIZE, (block + 1) * _BLOCK_SIZE, LANES):
            u, dt = load(work.u, i), load(work.dt, i)
            ddelta_u, dy = load(work.du, i), load(work.y, i)
            # The derivative of softplus is exp(delta - softplus(delta)).
            derivative = exp2((load(work.delta, i) - dt) * splat(LOG2_E))
            ddelta = (load(work.ddt, i) + ddelta_u * u) * derivative
            store(work.delta, i, ddelta)
            store(work.du, i, ddelta_u * dt + D * dy)
            dbias, dD = dbias + ddelta, dD + dy * u
        store(dbias_and_dD, bias_offset, load(dbias_and_dD, bias_offset) + dbias)
        store(dbias_and_dD, D_offset, load(dbias_and_dD, D_offset) + dD)
    for r in range(dt_rank):
        fill_zeros(work.terms)
        for block in range(block_count):
            weight = load(dt_up_weight, (block * dt_rank + r) * LANES)
            for token in range(0, _BLOCK_SIZE, LANES):
                ddelta = load(work.delta, block * _BLOCK_SIZE + token)
                store(work.terms, token, load(work.terms, token) + weight * ddelta)
        store(work.dfeatures, r * LANES, reduce_row_sums(work.terms))


@compile_kernel
def backward(
    begin: int,
    end: int,
    orders: Orders,
    x_proj_panels: HeadPanels,
    dt_up_weight: HeadBlocks,
    A: HeadBlocks,
    bias_and_D: HeadBlocks,
    x_proj: HeadBlocks,
    x: Tokens,
    residuals: WindowStates,
    dy: Tokens,
    dx: Tokens,
    dx_proj: HeadBlocks,
    dup_weight: HeadBlocks,
    dA: HeadBlocks,
    dbias_and_dD: HeadBlocks,
) -> None:
    """Writes the gradients from `dx` on. `x_proj` is `x_proj_panels` with a row per feature."""
    _, block_count, d_state, _ = A.shape
    dt_rank = dt_up_weight.shape[2]
    work = _allocate_workspace(block_count, x_proj_panels.shape[1])
    dstate = allocate_aligned(block_count * d_state).reshape(block_count, d_state, LANES)
    for head in range(begin, end):
        order, input_head = orders[head], head % x.shape[1]
        fill_zeros(dstate)
        fill_zeros(dx_proj[head])
        fill_zeros(dup_weight[head])
        fill_zeros(dA[head])
        fill_zeros(dbias_and_dD[head])
        for window in range(residuals.shape[1] - 1, -1, -1):
            start = window * LANES
            _gather_window(x, order, start, input_head, work.u)
            _gather_window(dy, order, start, head, work.y)
            prefetch_window(x, order, start - LANES, input_head)
            _project_window(work, x_proj_panels[head], dt_up_weight[head], bias_and_D[head])
            prefetch_window(dy, order, start - LANES, head)
            _scan_window_backward(work, A[head], dt_rank, residuals[head, window], dstate, dA[head])
            prefetch_window(dx, order, start, head)
            _backpropagate_dt(work, dt_up_weight[head], bias_and_D[head], dbias_and_dD[head])
            for block in range(block_count):
                accumulate_matmul(work.du[block], work.dfeatures, True, x_proj[head, block])
                accumulate_matmul(dx_proj[head, block], work.dfeatures, False, work.u[block])
                accumulate_matmul(dup_weight[head, block], work.features, False, work.delta[block])
            _scatter_window(work.du, order, start, head, dx)
