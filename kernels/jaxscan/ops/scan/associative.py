"""The XLA fallback for any platform: `lax.associative_scan` on one chunk of tokens at a time."""

import math

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.scan.operands import RecurrenceOperands, ScanResult, State
from jaxscan.ops.scan.reference import get_initial_state

type AffineMap = tuple[Float[Array, "t b g d n"], Float[Array, "t b g d n"]]
"""(log_decay, offset), for h -> exp(log_decay) h + offset. Logarithms keep slow decays accurate."""

# A chunk's temporaries are about eight times the size of its states. With this many chunks per
# state, they are therefore about twice the size of u.
_CHUNKS_PER_STATE = 4


def _compose_maps(first: AffineMap, second: AffineMap) -> AffineMap:
    return first[0] + second[0], jnp.exp(second[0]) * first[1] + second[1]


def scan_associatively(operands: RecurrenceOperands) -> ScanResult:
    """Computes the recurrence with a parallel scan inside each rematerialised chunk."""
    length, d_state = operands.sizes.length, operands.sizes.d_state
    # In a short sequence, the states saved between chunks would exceed the temporaries.
    chunk_count = min(_CHUNKS_PER_STATE * d_state, math.isqrt(length))
    chunk_length = ceil_div(length, chunk_count)

    def split_chunks(x: Float[Array, "b l g x"]) -> Float[Array, "chunks t b g x"]:
        x = jnp.pad(x, ((0, 0), (0, chunk_count * chunk_length - length), (0, 0), (0, 0)))
        return rearrange(x, "b (chunks t) g x -> chunks t b g x", t=chunk_length)

    @jax.checkpoint
    def scan_chunk(state: State, chunk: tuple[Array, ...]) -> tuple[State, Float[Array, "t b g d"]]:
        u, dt, B, C = chunk
        maps = dt[..., None] * operands.A, (dt * u)[..., None] * B[..., None, :]
        log_decay, offset = jax.lax.associative_scan(_compose_maps, maps)
        h = jnp.exp(log_decay) * state + offset
        return h[-1], (h * C[..., None, :]).sum(-1)

    chunks = tuple(split_chunks(x) for x in (operands.u, operands.dt, operands.B, operands.C))
    last_state, y = jax.lax.scan(scan_chunk, get_initial_state(operands), chunks)
    y = rearrange(y, "chunks t b g d -> b (chunks t) g d")[:, :length]
    return ScanResult(y, None if operands.state is None else last_state)
