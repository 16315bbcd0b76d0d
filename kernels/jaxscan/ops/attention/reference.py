"""The operands and the reference implementation of `head_attention`."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from jaxscan.backends.op import Implementation
from jaxscan.ops.chains.operands import Norm
from jaxscan.ops.linear import linear
from jaxscan.ops.norm.api import NormOptions, apply_norm

EPSILON = 1e-5

type Heads = Float[Array, "batch length heads channels"]
type Merged = Float[Array, "batch length channels"]


class Dense(NamedTuple):
    """The parameters of x @ weight.T + bias."""

    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"]


class AttentionParameters(NamedTuple):
    """The parameters of `head_attention`, which all heads share."""

    norm: Norm
    global_reduce: Dense
    """Maps channels to hidden."""
    local_reduce: Dense
    """Maps channels to hidden."""
    channel_select: Dense
    """Maps hidden to channels."""
    spatial_select: Dense
    """Maps the concatenated hidden values of a token and of its sequence to one logit."""


class Operands(NamedTuple):
    """The arguments of `head_attention`."""

    y: Heads
    parameters: AttentionParameters


def _gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def _project_few_rows(x: Array, weight: Float[Array, "outputs inputs"]) -> Array:
    """Returns x @ weight.T. For a GPU, XLA compiles a reduction much faster than a matmul."""
    return (x[..., None, :] * weight).sum(-1)


def compute_global_attention(
    parameters: AttentionParameters, pooled: Float[Array, "batch heads channels"]
) -> tuple[Float[Array, "batch heads channels"], Float[Array, "batch heads"]]:
    """Returns the channel attention, and the part of the spatial logit that tokens share."""
    _, reduce, _, channel, spatial = parameters
    hidden = _gelu(_project_few_rows(pooled, reduce.weight) + reduce.bias)
    logit = _project_few_rows(hidden, spatial.weight[:, hidden.shape[-1] :]) + spatial.bias
    return jax.nn.sigmoid(_project_few_rows(hidden, channel.weight) + channel.bias), logit[..., 0]


def apply_attention(operands: Operands, implementation: Implementation) -> Merged:
    """Computes `head_attention` as separate ops, passing `implementation` to each."""
    y, parameters = operands
    local, compute_dtype = parameters.local_reduce, parameters.norm.weight.dtype
    # Using the y that the norm returns lets its kernel add up both gradients of y.
    options = NormOptions(EPSILON, y.dtype, has_residual=True)
    y, normed = apply_norm(y, *parameters.norm, None, options, implementation)
    channel, logit = compute_global_attention(parameters, normed.mean(1, dtype=compute_dtype))
    hidden = _gelu(linear(normed, local.weight, implementation=implementation) + local.bias)
    local_logit = (hidden * parameters.spatial_select.weight[0, : hidden.shape[-1]]).sum(-1)
    spatial = jax.nn.sigmoid(local_logit + logit[:, None])
    return (y * channel[:, None] * spatial[..., None]).sum(2).astype(y.dtype)
