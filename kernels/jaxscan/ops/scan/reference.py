"""The reference implementation of the recurrence, which processes one token at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.ops.scan.operands import RecurrenceOperands, ScanResult, State


def get_initial_state(operands: RecurrenceOperands) -> State:
    """Returns `operands.state`, or zeros if that is None."""
    if operands.state is not None:
        return operands.state
    # Inside shard_map, zeros_like keeps the varying axes that a loop's carry needs.
    return jnp.zeros_like(operands.u[:, 0, ..., None] * operands.A)


def scan_sequentially(operands: RecurrenceOperands) -> ScanResult:
    """Computes the recurrence with `lax.scan` over the tokens."""

    def scan_token(h: State, token: tuple[Array, ...]) -> tuple[State, Float[Array, "b g d"]]:
        u, dt, B, C = token
        h = jnp.exp(dt[..., None] * operands.A) * h + (dt * u)[..., None] * B[:, :, None]
        return h, (h * C[:, :, None]).sum(-1)

    tokens = tuple(x.swapaxes(0, 1) for x in (operands.u, operands.dt, operands.B, operands.C))
    last_state, y = jax.lax.scan(scan_token, get_initial_state(operands), tokens)
    return ScanResult(y.swapaxes(0, 1), None if operands.state is None else last_state)
