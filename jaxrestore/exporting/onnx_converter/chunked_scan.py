"""`jaxscan.multi_head_scan`, arranged for a runtime that executes one operator at a time.

A loop over single tokens would spend its time on dispatch. The sequence is therefore split into
chunks that advance together, in three loops:

1. Over the tokens of a chunk, from a zero state, for the state that each chunk adds.
2. Over the chunks, for the state with which each one starts.
3. Over the tokens again, from that state, with the readout.

Axis letters: n states, d channels, g heads, k chunks of all samples, t tokens of a chunk. The
state is (n, d, g, k), so that every broadcast is over a long contiguous run.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrestore.exporting.onnx_converter.graph import is_static

type _State = Float[Array, "n d g k"]
type _Tokens = Float[Array, "d g k"]

_STATE_ELEMENTS = 2**15
"""The size of one sample's state over all chunks. A few such arrays fit in an L2 cache."""
_MIN_CHUNK_COUNT = 16
_SOFTPLUS_LINEAR_THRESHOLD = 20.0


def _apply_softplus(x: Array) -> Array:
    """In ONNX Runtime these operators are several times faster than Softplus."""
    bounded = jnp.minimum(x, _SOFTPLUS_LINEAR_THRESHOLD)
    return jnp.log(1 + jnp.exp(bounded)) + (x - bounded)


def _take_rows(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _project_heads(
    weight: Float[Array, "g o i"], x: Float[Array, "i g k"]
) -> Float[Array, "o g k"]:
    return (weight @ x.swapaxes(0, 1)).swapaxes(0, 1)


def apply_chunked_scan(
    x: Float[Array, "b l #g d"],
    order: Int[Array, "g l"],
    inverse: Int[Array, "g l"],
    x_proj: Float[Array, "g features d"],
    dt_proj: Float[Array, "g d rank"],
    dt_bias: Float[Array, "g d"],
    A: Float[Array, "g d n"],
    D: Float[Array, "g d"],
) -> Float[Array, "b l g d"]:
    """Returns `jaxscan.multi_head_scan` of the same arguments. b and l can be symbolic."""
    batch, length, input_heads, _ = x.shape
    (heads, channels, states), rank = A.shape, dt_proj.shape[-1]
    chunk_count = max(_MIN_CHUNK_COUNT, _STATE_ELEMENTS // A.size)
    if is_static(length):
        chunk_count = min(chunk_count, math.isqrt(length))
    chunk_length = (length + chunk_count - 1) // chunk_count
    lane_count = batch * chunk_count
    token_shape = channels, heads, lane_count
    state_shape = states, *token_shape
    low_rank_proj, B_proj, C_proj = jnp.split(x_proj, [rank, rank + states], 1)
    A = jnp.broadcast_to(A.T[..., None], state_shape)
    D, dt_bias = (jnp.broadcast_to(p.T[..., None], token_shape) for p in (D, dt_bias))
    head_indices, sample_indices = jnp.arange(heads), jnp.arange(batch)

    # Steps past the end repeat the last token. They follow every real step, so they affect none.
    steps = jnp.arange(chunk_length)[:, None] + chunk_length * jnp.arange(chunk_count)
    pixels = _take_rows(order.T, jnp.minimum(steps, length - 1)).mT
    rows = pixels * input_heads + (head_indices % input_heads)[:, None]
    rows = rows[:, :, None] + (sample_indices * (length * input_heads))[:, None]
    x_rows = x.reshape(-1, channels)

    def advance_state(state: _State, u: _Tokens, dt: _Tokens) -> _State:
        return jnp.exp(dt * A) * state + dt * u * _project_heads(B_proj, u)[:, None]

    def accumulate_token(
        carry: tuple[_State, _Tokens], rows: Int[Array, " g*k"]
    ) -> tuple[tuple[_State, _Tokens], tuple[_Tokens, _Tokens]]:
        state, dt_sum = carry
        u = _take_rows(x_rows, rows).T.reshape(token_shape)
        dt = _apply_softplus(_project_heads(dt_proj, _project_heads(low_rank_proj, u)) + dt_bias)
        return (advance_state(state, u, dt), dt_sum + dt), (u, dt)

    def accumulate_chunk(state: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, increment = chunk
        return decay * state + increment, state

    def read_token(state: _State, token: tuple[_Tokens, _Tokens]) -> tuple[_State, Array]:
        u, dt = token
        state = advance_state(state, u, dt)
        terms = state * _project_heads(C_proj, u)[:, None]
        # ONNX Runtime's MatMul sums over the first axis faster than its ReduceSum does.
        y = jnp.tensordot(jnp.ones(states, x.dtype), terms, 1) + D * u
        return state, y.reshape(channels, -1).T

    zeros = jnp.zeros(state_shape, x.dtype), jnp.zeros(token_shape, x.dtype)
    (increments, dt_sums), tokens = jax.lax.scan(
        accumulate_token, zeros, rows.reshape(chunk_length, -1)
    )
    decays = jnp.exp(dt_sums * A)
    chunks = decays.reshape(-1, chunk_count).T, increments.reshape(-1, chunk_count).T
    _, initial_states = jax.lax.scan(
        accumulate_chunk, jnp.zeros(chunks[0].shape[1:], x.dtype), chunks
    )
    _, y = jax.lax.scan(read_token, initial_states.T.reshape(state_shape), tokens)

    # The rows of y are in the order (t, g, sample, chunk).
    chunk_indices = jax.lax.div(inverse.T, jnp.asarray(chunk_length, inverse.dtype))
    token_indices = inverse.T - chunk_indices * chunk_length
    rows = (token_indices * heads + head_indices) * lane_count + chunk_indices
    rows = rows + (sample_indices * chunk_count)[:, None, None]
    return _take_rows(y.reshape(-1, channels), rows)
