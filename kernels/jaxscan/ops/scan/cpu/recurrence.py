"""The numba kernels of the bare recurrence, for given dt, B and C. `window` has the equations.

Thread layout: a call processes the groups `begin` to `end` of one sample, one window at a time.
Memory layout: the state axis of A, B, C and the states is zero-padded to one vector.
"""

import numpy as np
from jaxtyping import Float32

from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import compile_kernel, inline_function, load, splat, store
from jaxscan.ops.scan.cpu.window import (
    Order,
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

type PerToken = Float32[np.ndarray, "l g 16"]
type PerChannel = Float32[np.ndarray, "g d 16"]
type WindowStates = Float32[np.ndarray, "g windows d 16"]


@inline_function
def _load_window(
    work: Workspace,
    order: Order,
    start: int,
    group: int,
    u: Tokens,
    dt: Tokens,
    B: PerToken,
    C: PerToken,
) -> None:
    gather_window(u, order, start, group, work.u)
    gather_window(dt, order, start, group, work.dt)
    for t in range(LANES):
        in_bounds = start + t < len(u)
        offset = ((start + t) * u.shape[1] + group) * LANES
        store(work.B, t * LANES, load(B, offset) if in_bounds else splat(0))
        store(work.C, t * LANES, load(C, offset) if in_bounds else splat(0))


@compile_kernel
def forward(
    begin: int,
    end: int,
    A: PerChannel,
    u: Tokens,
    dt: Tokens,
    B: PerToken,
    C: PerToken,
    initial_state: PerChannel,
    y: Tokens,
    state: PerChannel,
    residuals: WindowStates,
) -> None:
    """Writes y, the last `state` and, unless `residuals` is empty, each window's start state."""
    work = allocate_workspace(u.shape[2])
    copy_array(initial_state[begin:end], state[begin:end])
    order = np.arange(len(u), dtype=np.int32)
    for start in range(0, len(u), LANES):
        for group in range(begin, end):
            if residuals.size:
                copy_array(state[group], residuals[group, start // LANES])
            _load_window(work, order, start, group, u, dt, B, C)
            scan_window_forward(work, A[group], state[group])
            scatter_window(work.y, order, start, group, y)


@compile_kernel
def backward(
    begin: int,
    end: int,
    A: PerChannel,
    u: Tokens,
    dt: Tokens,
    B: PerToken,
    C: PerToken,
    residuals: WindowStates,
    dy: Tokens,
    dlast_state: PerChannel,
    du: Tokens,
    ddt: Tokens,
    dA: PerChannel,
    dB: PerToken,
    dC: PerToken,
    dstate: PerChannel,
) -> None:
    """Writes the gradients from `du` on. `dstate` ends as the gradient of the initial state."""
    work = allocate_workspace(u.shape[2])
    copy_array(dlast_state[begin:end], dstate[begin:end])
    order = np.arange(len(u), dtype=np.int32)
    fill_zeros(dA[begin:end])
    for window in range(residuals.shape[1] - 1, -1, -1):
        start = window * LANES
        for group in range(begin, end):
            _load_window(work, order, start, group, u, dt, B, C)
            gather_window(dy, order, start, group, work.y)
            scan_window_backward(work, A[group], residuals[group, window], dstate[group], dA[group])
            scatter_window(work.du, order, start, group, du)
            scatter_window(work.ddt, order, start, group, ddt)
            for t in range(min(LANES, len(u) - start)):
                offset = ((start + t) * u.shape[1] + group) * LANES
                store(dB, offset, load(work.dB, t * LANES))
                store(dC, offset, load(work.dC, t * LANES))
