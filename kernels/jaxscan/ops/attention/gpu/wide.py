"""Attention over wide heads, whose matmul with local_weight is left to XLA.

x_hat is never written to memory. It has zero mean, so if W is local_weight minus its row means,

    local_weight @ x_hat = rstd * (W @ y)

The other equations are in the package's docstring, and the thread and memory layouts in `common`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.backends.gpu import backend as gpu_backend
from jaxscan.backends.gpu.rows import (
    LANE_COLUMNS,
    Values,
    add_values,
    get_max_group_size,
    multiply_values,
)
from jaxscan.backends.gpu.threads import THREADS_PER_BLOCK, make_output_spec
from jaxscan.backends.op import Op, Residuals
from jaxscan.ops.attention.gpu.common import (
    AttentionThread,
    GpuAttention,
    Row,
    Weights,
    compute_statistics,
    fold_weights,
    run_row_kernel,
)
from jaxscan.ops.attention.reference import EPSILON, AttentionParameters, Heads, Merged, Operands
from jaxscan.ops.rounding import round_cotangent, round_value

type PerRow = Float[Array, "batch length heads"]
type Hidden = Float[Array, "batch length heads hidden"]

_MAX_LANE_CHANNELS = 32


def _fold_centred_weights(parameters: AttentionParameters, mean: Array) -> Weights:
    weights = fold_weights(parameters, mean)
    centred = weights.local_weight - weights.local_weight.mean(1, keepdims=True)
    return weights._replace(local_weight=centred)


def _contract(pattern: str, dtype: Any, a: Array, b: Array) -> Array:
    return jnp.einsum(pattern, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _project(y: Heads, weights: Weights) -> Hidden:
    return _contract("blhd,kd->blhk", y.dtype, y, weights.local_weight)


def _compute_spatial(product: Hidden, rstd: PerRow, weights: Weights) -> PerRow:
    hidden = jax.nn.gelu(product * rstd[..., None] + weights.local_bias, approximate=False)
    return jax.nn.sigmoid((hidden * weights.spatial_weight).sum(-1) + weights.shared_logit[:, None])


def _merge_heads(y: Heads, spatial: PerRow, weights: Weights) -> Merged:
    heads = (
        y[:, :, i] * weights.channel[:, None, i] * spatial[..., i, None] for i in range(y.shape[2])
    )
    return functools.reduce(jnp.add, heads)


def _reduce(thread: AttentionThread) -> None:
    """Stores the gradient of each row's spatial attention, and sums that of channel."""
    channel = thread.load_row("channel", thread.sequence)

    def process_row(row: Row, sums: Values) -> Values:
        spatial, product = thread.load_scalar("spatial", row), multiply_values(row.dresult, row.y)
        thread.store_scalar("dspatial", row, thread.group.reduce_dot(product, channel))
        return add_values([x * spatial for x in product], sums)

    thread.store_sums(thread.scan_rows(process_row, thread.make_zeros()))


def _backpropagate(thread: AttentionThread) -> None:
    """Adds the gradients of y through the merge, the mean of x_hat, rstd and XLA's matmul."""
    channel, dpooled = (thread.load_row(name, thread.sequence) for name in ("channel", "dpooled"))

    def process_row(row: Row, _: None) -> None:
        _group, x_hat, rstd = row.standardized
        spatial, drstd = (thread.load_scalar(name, row) for name in ("spatial", "drstd"))
        dy = thread.load_row("dy_product", row.row_index, row.mask)
        dy = add_values([x * spatial for x in multiply_values(row.dresult, channel)], dy)
        rstd_term = drstd * rstd * rstd * (-1 / thread.partition.channels)
        dy = add_values([x * rstd_term for x in x_hat], dy)
        dy = add_values(row.standardized.backpropagate(dpooled), dy)
        thread.group.store_row(thread.memory["dy"], row.row_index, dy, row.mask)

    thread.scan_rows(process_row, None)


@dataclasses.dataclass(frozen=True)
class GpuWideAttention(GpuAttention):
    """Leaves the spatial attention to XLA. The residuals are the mean of x_hat, and rstd."""

    def get_group_size(self, operands: Operands) -> int:
        return get_max_group_size(operands.y.shape[-1])

    def get_unsupported_reason(self, operands: Operands) -> str | None:
        *_, heads, channels = operands.y.shape
        size = self.get_group_size(operands)
        if (
            THREADS_PER_BLOCK % (size * heads)
            or channels % LANE_COLUMNS
            or channels > _MAX_LANE_CHANNELS * size
        ):
            return (
                f"heads must divide {THREADS_PER_BLOCK // size}, and channels must be a multiple of"
                f" {LANE_COLUMNS} up to {_MAX_LANE_CHANNELS * size}, got {heads} and {channels}"
            )
        return gpu_backend.get_size_limit_reason(2 * operands.y.size)

    def get_residual_size(self, operands: Operands) -> int:
        batch, length, heads, channels = operands.y.shape
        return batch * heads * (channels + length)

    def forward(self, operands: Operands, save_residuals: bool) -> tuple[Merged, Residuals | None]:
        rstd_type = make_output_spec(operands.y.shape[:-1])
        results = compute_statistics(self.get_partition(operands), operands.y, rstd=rstd_type)
        mean, rstd = results["mean"], results["rstd"]
        weights = _fold_centred_weights(operands.parameters, mean)
        spatial = _compute_spatial(_project(operands.y, weights), rstd, weights)
        result = _merge_heads(operands.y, spatial, weights).astype(operands.y.dtype)
        return result, jnp.concatenate([mean.ravel(), rstd.ravel()]) if save_residuals else None

    def backward(
        self, operands: Operands, residuals: Residuals | None, dresult: Merged
    ) -> Operands:
        assert residuals is not None
        partition, y = self.get_partition(operands), operands.y
        mean, rstd = jnp.split(residuals, [y.size // partition.length])
        mean, rstd = mean.reshape(partition.batch, partition.heads, -1), rstd.reshape(y.shape[:-1])
        weights, fold_pullback = jax.vjp(_fold_centred_weights, operands.parameters, mean)
        spatial, spatial_pullback = jax.vjp(_compute_spatial, _project(y, weights), rstd, weights)
        inputs = {"y": y, "dresult": dresult, "channel": weights.channel, "spatial": spatial}
        dspatial_type = make_output_spec(spatial.shape)
        results = run_row_kernel(
            _reduce, partition, inputs, partition.channels, dspatial=dspatial_type
        )
        dproduct, drstd, dweights = spatial_pullback(results["dspatial"])
        dlocal_weight = _contract("blhk,blhd->kd", y.dtype, dproduct, y)
        dweights = dweights._replace(local_weight=dlocal_weight, channel=results["sums"])
        dparameters, dmean = fold_pullback(dweights)
        dy_product = _contract("blhk,kd->blhd", y.dtype, dproduct, weights.local_weight)
        inputs |= {"dy_product": dy_product.astype(y.dtype), "drstd": drstd}
        inputs["dpooled"] = dmean / partition.length
        dy = run_row_kernel(
            _backpropagate, partition, inputs, dy=make_output_spec(y.shape, y.dtype)
        )["dy"]
        return Operands(dy, dparameters)

    def get_reference(self, op: Op[Operands], specs: Operands) -> Callable[[Operands], Merged]:
        dtype = specs.y.dtype.name

        def attend_rounded(operands: Operands) -> Merged:
            centred = operands.y - operands.y.mean(-1, keepdims=True)
            rstd = jax.lax.rsqrt(jnp.square(centred).mean(-1) + EPSILON)
            weights = _fold_centred_weights(
                operands.parameters, (centred * rstd[..., None]).mean(1)
            )
            product = (
                round_cotangent(operands.y, dtype) @ round_value(weights.local_weight, dtype).T
            )
            spatial = _compute_spatial(round_cotangent(product, dtype), rstd, weights)
            return _merge_heads(operands.y, spatial, weights)

        return attend_rounded if dtype == "bfloat16" else op.xla_implementations["reference"]
