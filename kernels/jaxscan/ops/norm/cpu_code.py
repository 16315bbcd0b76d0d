"""The numba kernels of the layer norm. Importing this module imports numba.

    x_hat = (x - mean(x)) * rstd, with rstd = 1 / sqrt(var(x) + epsilon)
    y = (x_hat * weight + bias) * SiLU(gate)
    dx = (dx_hat - mean(dx_hat) - x_hat * mean(dx_hat * x_hat)) * rstd

Thread layout: a call processes the rows `begin` to `end`.
Memory layout: arrays are row-major, and a vector holds 16 channels of one row.
"""

import functools

import numpy as np
from jaxtyping import Float32

from jaxscan.backends.cpu import ffi, pool
from jaxscan.backends.cpu.activations import compute_silu_derivative, sigmoid
from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.cpu.vector import (
    Vector,
    compile_kernel,
    inline_function,
    load,
    reduce_sum,
    splat,
    store,
)

type Pixels = Float32[np.ndarray, "rows c"]
type Affine = Float32[np.ndarray, "2 c"]
"""The weight and the bias."""
type Scalar = Float32[np.ndarray, "1"]


@inline_function
def _compute_mean_and_rstd(x: Pixels, row: int, epsilon: np.float32) -> tuple[Vector, Vector]:
    channels = x.shape[1]
    inverse_count = np.float32(1) / np.float32(channels)
    sums = squares = splat(0)
    for offset in range(row * channels, (row + 1) * channels, LANES):
        sums = sums + load(x, offset)
    mean = splat(reduce_sum(sums) * inverse_count)
    for offset in range(row * channels, (row + 1) * channels, LANES):
        centred = load(x, offset) - mean
        squares = squares + centred * centred
    variance = reduce_sum(squares) * inverse_count
    return mean, splat(np.float32(1) / np.sqrt(variance + epsilon))


@compile_kernel
def _forward(
    begin: int,
    end: int,
    has_gate: bool,
    x: Pixels,
    affine: Affine,
    epsilon: Scalar,
    gate: Pixels,
    y: Pixels,
) -> None:
    channels = x.shape[1]
    for row in range(begin, end):
        mean, rstd = _compute_mean_and_rstd(x, row, epsilon[0])
        for channel in range(0, channels, LANES):
            offset = row * channels + channel
            x_hat = (load(x, offset) - mean) * rstd
            value = x_hat * load(affine, channel) + load(affine, channels + channel)
            if has_gate:
                z = load(gate, offset)
                value = value * z * sigmoid(z)
            store(y, offset, value)


@compile_kernel
def _backward(
    begin: int,
    end: int,
    daffine: Affine,
    has_gate: bool,
    x: Pixels,
    affine: Affine,
    epsilon: Scalar,
    gate: Pixels,
    dy: Pixels,
    dx: Pixels,
    dgate: Pixels,
) -> None:
    """Writes `dx` and `dgate`, and adds to `daffine`."""
    channels = x.shape[1]
    inverse_count = np.float32(1) / np.float32(channels)
    for row in range(begin, end):
        mean, rstd = _compute_mean_and_rstd(x, row, epsilon[0])
        dx_hat_sum = dx_hat_dot_x_hat = splat(0)
        for channel in range(0, channels, LANES):
            offset, bias_offset = row * channels + channel, channels + channel
            x_hat = (load(x, offset) - mean) * rstd
            dnormed = load(dy, offset)
            if has_gate:
                z = load(gate, offset)
                normed = x_hat * load(affine, channel) + load(affine, bias_offset)
                sigmoid_z = sigmoid(z)
                store(dgate, offset, dnormed * normed * compute_silu_derivative(z, sigmoid_z))
                dnormed = dnormed * z * sigmoid_z
            store(daffine, channel, load(daffine, channel) + dnormed * x_hat)
            store(daffine, bias_offset, load(daffine, bias_offset) + dnormed)
            dx_hat = dnormed * load(affine, channel)
            store(dx, offset, dx_hat)  # Held there until the row's sums are complete.
            dx_hat_sum = dx_hat_sum + dx_hat
            dx_hat_dot_x_hat = dx_hat_dot_x_hat + dx_hat * x_hat
        mean_term = splat(reduce_sum(dx_hat_sum) * inverse_count)
        variance_term = splat(reduce_sum(dx_hat_dot_x_hat) * inverse_count) * rstd
        for offset in range(row * channels, (row + 1) * channels, LANES):
            centred = load(x, offset) - mean
            store(dx, offset, (load(dx, offset) - mean_term - centred * variance_term) * rstd)


def _run_forward(
    has_gate: bool, x: Pixels, affine: Affine, epsilon: Scalar, gate: Pixels, y: Pixels
) -> None:
    def process_rows(begin: int, end: int) -> None:
        _forward(begin, end, has_gate, x, affine, epsilon, gate, y)

    pool.parallel_for(process_rows, len(x), x.size)


def _run_backward(
    has_gate: bool,
    x: Pixels,
    affine: Affine,
    epsilon: Scalar,
    gate: Pixels,
    dy: Pixels,
    partial_daffine: np.ndarray,
    dx: Pixels,
    dgate: Pixels,
) -> None:
    def process_rows(begin: int, end: int, daffine: Affine) -> None:
        _backward(begin, end, daffine, has_gate, x, affine, epsilon, gate, dy, dx, dgate)

    pool.parallel_sum(process_rows, len(x), x.size, partial_daffine)


# Without a gate, x and dx are passed as the unused gate and dgate, so numba compiles one variant.
def _run_ungated_forward(x: Pixels, affine: Affine, epsilon: Scalar, y: Pixels) -> None:
    _run_forward(False, x, affine, epsilon, x, y)


def _run_ungated_backward(
    x: Pixels, affine: Affine, epsilon: Scalar, dy: Pixels, partial_daffine: np.ndarray, dx: Pixels
) -> None:
    _run_backward(False, x, affine, epsilon, x, dy, partial_daffine, dx, dx)


FORWARD = ffi.register_target("jaxscan_norm", _run_ungated_forward)
BACKWARD = ffi.register_target("jaxscan_norm_gradient", _run_ungated_backward)
GATED_FORWARD = ffi.register_target("jaxscan_gated_norm", functools.partial(_run_forward, True))
GATED_BACKWARD = ffi.register_target(
    "jaxscan_gated_norm_gradient", functools.partial(_run_backward, True)
)
