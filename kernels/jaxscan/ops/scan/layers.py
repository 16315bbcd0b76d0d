"""Each level of the scan in terms of the level below, for implementations that do not fuse them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from einops import einsum
from jaxtyping import Array

from jaxscan.ops.scan.operands import (
    MultiHeadOperands,
    Order,
    RecurrenceOperands,
    ScanOperands,
    ScanResult,
    Tokens,
)


def apply_scan_layer(
    run_recurrence: Callable[[RecurrenceOperands], ScanResult], operands: ScanOperands
) -> ScanResult:
    """Computes dt, calls `run_recurrence`, and adds the skip connection D u.

    The arithmetic is in the dtype of A, and y has the dtype of u.
    """
    sequences = operands.u, operands.delta, operands.B, operands.C
    u, delta, B, C = (x.astype(operands.A.dtype) for x in sequences)
    dt = delta + operands.delta_bias
    if operands.delta_softplus:
        dt = jax.nn.softplus(dt)
    y, last_state = run_recurrence(RecurrenceOperands(u, dt, operands.A, B, C, operands.state))
    return ScanResult((y + operands.D * u).astype(operands.u.dtype), last_state)


def apply_multi_head_layer(
    run_scan: Callable[[ScanOperands], ScanResult], operands: MultiHeadOperands
) -> Tokens:
    """Permutes the tokens, projects them to delta, B and C, calls `run_scan`, and permutes y back.

    The projections are in the dtype of u, and the scan is in the dtype of A.
    """

    def project_heads(x: Array, weight: Array) -> Array:
        return einsum(x, weight.astype(x.dtype), "b l g i, g i o -> b l g o")

    u = jnp.broadcast_to(operands.u, operands.sizes[:4])
    u = permute_tokens(u, operands.order, operands.inverse)
    delta = project_heads(project_heads(u, operands.dt_down_weight), operands.dt_up_weight.mT)
    B = project_heads(u, operands.B_weight)
    C = project_heads(u, operands.C_weight)
    u, delta, B, C = (x.astype(operands.A.dtype) for x in (u, delta, B, C))
    y, _ = run_scan(
        ScanOperands(
            u, operands.A, operands.D, operands.delta_bias, delta, B, C, delta_softplus=True
        )
    )
    return permute_tokens(y.astype(operands.u.dtype), operands.inverse, operands.order)


def _gather_tokens(x: Tokens, order: Order) -> Tokens:
    batch, length, heads, channels = x.shape
    head_indices = jnp.arange(heads, dtype=order.dtype)
    rows = x.reshape(batch, length * heads, channels).at[:, order.T * heads + head_indices]
    return rows.get(mode="clip", wrap_negative_indices=False)


def permute_tokens(x: Tokens, order: Order, inverse: Order) -> Tokens:
    """Returns y with y[:, t, g] = x[:, order[g, t], g]. `inverse` must invert `order`."""
    # The autodiff transpose of a gather is a scatter, which is several times slower. A linear solve
    # lets it be a gather too and, unlike a custom_vjp, supports forward mode.
    y: Tokens = jax.lax.custom_linear_solve(
        lambda y: _gather_tokens(y, inverse),
        x,
        solve=lambda _, x: _gather_tokens(x, order),
        transpose_solve=lambda _, dy: _gather_tokens(dy, inverse),
    )
    return y
