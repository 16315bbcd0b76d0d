"""The scan of one group over a window of 16 tokens, which `recurrence` and `narrow` share.

    h[t] = decay[t] h[t-1] + delta_u[t] B[t], with decay[t] = exp(dt[t] A) and delta_u = dt u
    y[t] = C[t] . h[t]
    dh[t] = decay[t+1] dh[t+1] + dy[t] C[t]

Memory layout: in A, B, C and h a vector holds the states, zero-padded to 16. In all other arrays it
holds the 16 tokens of one channel. Tokens past the end of the sequence are zeros.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from jaxtyping import Float32, Int32

from jaxscan.backends.cpu.activations import LOG2_E
from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import (
    Rows,
    allocate_aligned,
    copy_scalar,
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

type Tokens = Float32[np.ndarray, "l g d"]
type Order = Int32[np.ndarray, " l"]


class Workspace(NamedTuple):
    """One window's buffers. The first six have a row per channel, and the rest a row per token."""

    u: Rows
    dt: Rows
    y: Rows
    """y in the forward pass, and dy in the backward pass."""
    delta_u: Rows
    du: Rows
    ddt: Rows
    B: Rows
    C: Rows
    dB: Rows
    dC: Rows
    decay: Rows
    previous_h: Rows
    terms: Rows
    """The terms of y, or of the gradient of delta_u, before their sum over the states."""
    ddt_terms: Rows


@numba.njit
def allocate_workspace(channels: int) -> Workspace:
    """Returns a zeroed workspace for a group of `channels` channels."""
    u, dt, y, delta_u, du, ddt = allocate_aligned(6 * channels).reshape(6, channels, LANES)
    token_buffers = allocate_aligned(8 * LANES).reshape(8, LANES, LANES)
    B, C, dB, dC, decay, previous_h, terms, ddt_terms = token_buffers
    return Workspace(u, dt, y, delta_u, du, ddt, B, C, dB, dC, decay, previous_h, terms, ddt_terms)


@inline_function
def fill_zeros(array: Any) -> None:
    """Zeroes a contiguous `array` of whole vectors."""
    for offset in range(0, array.size, LANES):
        store(array, offset, splat(0))


@inline_function
def copy_array(source: Any, target: Any) -> None:
    """Copies a contiguous `source` of whole vectors to `target`."""
    for offset in range(0, source.size, LANES):
        store(target, offset, load(source, offset))


@inline_function
def gather_window(x: Tokens, order: Order, start: int, group: int, target: Rows) -> None:
    """Copies x[order[start : start + 16], group] to `target`, transposed and zero-padded."""
    _, groups, channels = x.shape
    token_count = min(LANES, len(order) - start)
    vectorized_channels = channels // LANES * LANES
    if token_count < LANES:
        fill_zeros(target)
    for t in range(token_count):
        token_offset = (order[start + t] * groups + group) * channels
        for d in range(0, vectorized_channels, LANES):
            store(target, (d + t) * LANES, load(x, token_offset + d))
        for d in range(vectorized_channels, channels):
            copy_scalar(x, token_offset + d, target, d * LANES + t)
    for d in range(0, vectorized_channels, LANES):
        transpose_block(target, d * LANES)


@inline_function
def scatter_window(source: Rows, order: Order, start: int, group: int, x: Tokens) -> None:
    """Copies `source` to x, as the inverse of `gather_window`. This overwrites `source`."""
    _, groups, channels = x.shape
    vectorized_channels = channels // LANES * LANES
    for d in range(0, vectorized_channels, LANES):
        transpose_block(source, d * LANES)
    for t in range(min(LANES, len(order) - start)):
        token_offset = (order[start + t] * groups + group) * channels
        for d in range(0, vectorized_channels, LANES):
            store(x, token_offset + d, load(source, (d + t) * LANES))
        for d in range(vectorized_channels, channels):
            copy_scalar(source, d * LANES + t, x, token_offset + d)


@inline_function
def scan_window_forward(work: Workspace, A: Rows, state: Rows) -> None:
    """Computes `work.y` from u, dt, B and C, and advances `state` to the end of the window."""
    for row in range(0, A.size, LANES):
        store(work.delta_u, row, load(work.dt, row) * load(work.u, row))
    for row in range(0, A.size, LANES):
        A_base2 = load(A, row) * splat(LOG2_E)
        h = load(state, row)
        for t in range(LANES):
            decay = exp2(load_splat(work.dt, row + t) * A_base2)
            h = fma(decay, h, load_splat(work.delta_u, row + t) * load(work.B, t * LANES))
            store(work.terms, t * LANES, h * load(work.C, t * LANES))
        store(state, row, h)
        store(work.y, row, reduce_row_sums(work.terms))


@inline_function
def scan_window_backward(
    work: Workspace, A: Rows, start_state: Rows, dstate: Rows, dA: Rows
) -> None:
    """Recomputes the window's states from `start_state`, and backpropagates through them.

    This writes du, ddt, dB and dC in `work`, and adds to `dA`. `dstate` is updated from the
    gradient of the state at the end of the window to that of `start_state`.
    """
    fill_zeros(work.dB)
    fill_zeros(work.dC)
    for row in range(0, A.size, LANES):
        store(work.delta_u, row, load(work.dt, row) * load(work.u, row))
    for row in range(0, A.size, LANES):
        A_row, h = load(A, row), load(start_state, row)
        A_base2 = A_row * splat(LOG2_E)
        for t in range(LANES):
            token = t * LANES
            decay = exp2(load_splat(work.dt, row + t) * A_base2)
            store(work.decay, token, decay)
            store(work.previous_h, token, h)
            h = fma(decay, h, load_splat(work.delta_u, row + t) * load(work.B, token))
            store(work.dC, token, load(work.dC, token) + load_splat(work.y, row + t) * h)
        dh, decay, dA_row = load(dstate, row), splat(1), splat(0)
        for t in range(LANES - 1, -1, -1):
            token = t * LANES
            dh = fma(dh, decay, load_splat(work.y, row + t) * load(work.C, token))
            decay = load(work.decay, token)
            dexponent = dh * decay * load(work.previous_h, token)
            dA_row = dA_row + dexponent * load_splat(work.dt, row + t)
            store(work.dB, token, load(work.dB, token) + dh * load_splat(work.delta_u, row + t))
            store(work.terms, token, dh * load(work.B, token))
            store(work.ddt_terms, token, dexponent * A_row)
        store(dstate, row, dh * decay)
        store(dA, row, load(dA, row) + dA_row)
        ddelta_u = reduce_row_sums(work.terms)
        store(work.du, row, ddelta_u * load(work.dt, row))
        store(work.ddt, row, ddelta_u * load(work.u, row) + reduce_row_sums(work.ddt_terms))
