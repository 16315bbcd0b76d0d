"""Attention over heads whose local_weight fits in a lane group's registers.

The equations are in the package's docstring, and the thread and memory layouts in `common`. The
forward launches are "pool" and "merge", and the backward launches "reduce" and "backpropagate".
"""

import dataclasses

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array

from jaxscan.backends.gpu import backend as gpu_backend
from jaxscan.backends.gpu.activations import compute_gelu, compute_sigmoid
from jaxscan.backends.gpu.rows import LANE_COLUMNS, Values, add_values, multiply_values, sum_values
from jaxscan.backends.gpu.threads import WARP_SIZE, Vector, and_masks, make_output_spec
from jaxscan.backends.op import Residuals
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.attention.gpu.common import (
    AttentionThread,
    GpuAttention,
    Partition,
    Row,
    Weights,
    compute_statistics,
    fold_weights,
    run_row_kernel,
)
from jaxscan.ops.attention.reference import Merged, Operands

_MAX_LANE_WEIGHTS = 48  # Their gradients need the same number of registers.


class _Attention:
    """A thread's `Weights` in registers, and the layers that use them."""

    def __init__(self, thread: AttentionThread, hidden: int) -> None:
        self._thread, memory = thread, thread.memory
        self.local_weight = [thread.load_row("local_weight", i) for i in range(hidden)]
        self._local_bias = memory["local_bias"].load(hidden)
        self._spatial_weight = memory["spatial_weight"].load(hidden)
        self.channel = thread.load_row("channel", thread.sequence)
        (self._shared_logit,) = (memory["shared_logit"] + thread.sequence).load(1)

    def compute_spatial(self, row: Row) -> tuple[Vector, Values, Values]:
        """Returns the spatial attention, the hidden values and their GELU's derivatives."""
        threads, group = self._thread.threads, self._thread.group
        products = [group.reduce_dot(row.standardized.x_hat, w) for w in self.local_weight]
        activations = [compute_gelu(threads, x) for x in add_values(products, self._local_bias)]
        hidden, derivatives = map(list, zip(*activations, strict=True))
        logit = sum_values([self._shared_logit, *multiply_values(hidden, self._spatial_weight)])
        return compute_sigmoid(threads, logit), hidden, derivatives

    def backpropagate_spatial(self, row: Row) -> tuple[Vector, Values, Vector, Values]:
        """Returns the spatial attention, the hidden values, and the gradients of the logit and of
        the GELU's inputs.
        """
        spatial, hidden, derivatives = self.compute_spatial(row)
        dspatial = self._thread.group.reduce_dot(multiply_values(row.dresult, row.y), self.channel)
        dlogit = dspatial * spatial * (1 - spatial)
        dlocal = [x * dlogit for x in multiply_values(self._spatial_weight, derivatives)]
        return spatial, hidden, dlogit, dlocal


def _merge_heads(partition: Partition, hidden: int, inputs: dict[str, Array]) -> Merged:
    def merge(thread: AttentionThread) -> None:
        attention = _Attention(thread, hidden)

        def process_row(row: Row, _: None) -> None:
            spatial = attention.compute_spatial(row)[0]
            result = [x * spatial for x in multiply_values(row.y, attention.channel)]
            for bit in range(partition.heads.bit_length() - 1):
                result = [
                    x + thread.threads.shuffle_xor(x, thread.group.size << bit) for x in result
                ]
            mask = and_masks(thread.head < 1, row.mask)
            thread.group.store_row(thread.memory["result"], row.token, result, mask)

        thread.scan_rows(process_row, None)

    shape = partition.batch, partition.length, partition.channels
    result_type = make_output_spec(shape, inputs["y"].dtype)
    return run_row_kernel(merge, partition, inputs, result=result_type)["result"]


def _compute_weight_gradients(
    partition: Partition, hidden: int, inputs: dict[str, Array]
) -> Weights:
    # A group's sums: local_weight's rows and channel, then each lane's copy of the scalars.
    vector_width = (hidden + 1) * partition.channels
    scalar_count = ceil_div(2 * hidden + 1, LANE_COLUMNS) * LANE_COLUMNS
    width = vector_width + scalar_count * partition.group_size

    def reduce(thread: AttentionThread) -> None:
        attention = _Attention(thread, hidden)

        def process_row(row: Row, sums: Values) -> Values:
            spatial, activations, dlogit, dlocal = attention.backpropagate_spatial(row)
            terms = [x * gradient for gradient in dlocal for x in row.standardized.x_hat]
            terms += [x * spatial for x in multiply_values(row.dresult, row.y)]
            terms += [*dlocal, *(x * dlogit for x in activations), dlogit]
            return add_values(terms, sums[: len(terms)]) + sums[len(terms) :]

        zeros = [thread.threads.zero] * (width // partition.group_size)
        thread.store_sums(thread.scan_rows(process_row, zeros))

    sums = run_row_kernel(reduce, partition, inputs, width)["sums"]
    dlocal_weight, dchannel, scalars = jnp.split(
        sums, [hidden * partition.channels, vector_width], -1
    )
    pattern = "b h (block lane i) -> lane b h (block i)"
    scalars = rearrange(scalars, pattern, lane=partition.group_size, i=LANE_COLUMNS)[0]
    return Weights(
        dlocal_weight.sum((0, 1)).reshape(hidden, -1),
        scalars[..., :hidden].sum((0, 1)),
        scalars[..., hidden : 2 * hidden].sum((0, 1)),
        dchannel,
        scalars[..., 2 * hidden],
    )


def _compute_input_gradient(partition: Partition, hidden: int, inputs: dict[str, Array]) -> Array:
    def backpropagate(thread: AttentionThread) -> None:
        attention, dpooled = _Attention(thread, hidden), thread.load_row("dpooled", thread.sequence)

        def process_row(row: Row, _: None) -> None:
            spatial, _activations, _dlogit, dlocal = attention.backpropagate_spatial(row)
            dx_hat = dpooled
            for weight, gradient in zip(attention.local_weight, dlocal, strict=True):
                dx_hat = add_values([x * gradient for x in weight], dx_hat)
            direct = [x * spatial for x in multiply_values(row.dresult, attention.channel)]
            dy = add_values(direct, row.standardized.backpropagate(dx_hat))
            thread.group.store_row(thread.memory["dy"], row.row_index, dy, row.mask)

        thread.scan_rows(process_row, None)

    dy_type = make_output_spec(inputs["y"].shape, inputs["y"].dtype)
    return run_row_kernel(backpropagate, partition, inputs, dy=dy_type)["dy"]


@dataclasses.dataclass(frozen=True)
class GpuNarrowAttention(GpuAttention):
    """Computes the spatial attention inside the kernels. The residual is the mean of x_hat."""

    def get_group_size(self, operands: Operands) -> int:
        lane_count = ceil_div(operands.parameters.local_reduce.weight.size, _MAX_LANE_WEIGHTS)
        return 1 << (lane_count - 1).bit_length()  # The next power of two.

    def get_unsupported_reason(self, operands: Operands) -> str | None:
        *_, heads, channels = operands.y.shape
        size = self.get_group_size(operands)
        if WARP_SIZE % (size * heads) or channels % (LANE_COLUMNS * size):
            return (
                f"with {size} lanes per row, heads must divide {WARP_SIZE // size} and channels"
                f" must be a multiple of {LANE_COLUMNS * size}, got {heads} and {channels}"
            )
        return gpu_backend.get_size_limit_reason(2 * operands.y.size)

    def get_residual_size(self, operands: Operands) -> int:
        return operands.y.size // operands.y.shape[1]

    def forward(self, operands: Operands, save_residuals: bool) -> tuple[Merged, Residuals | None]:
        partition = self.get_partition(operands)
        mean = compute_statistics(partition, operands.y)["mean"]
        weights = fold_weights(operands.parameters, mean)
        result = _merge_heads(
            partition, len(weights.local_bias), {"y": operands.y} | weights._asdict()
        )
        return result, mean.ravel() if save_residuals else None

    def backward(
        self, operands: Operands, residuals: Residuals | None, dresult: Merged
    ) -> Operands:
        assert residuals is not None
        partition, hidden = self.get_partition(operands), operands.parameters.local_reduce.bias.size
        mean = residuals.reshape(partition.batch, partition.heads, partition.channels)
        weights, pullback = jax.vjp(fold_weights, operands.parameters, mean)
        inputs = {"y": operands.y, "dresult": dresult} | weights._asdict()
        dparameters, dmean = pullback(_compute_weight_gradients(partition, hidden, inputs))
        inputs["dpooled"] = dmean / partition.length
        return Operands(_compute_input_gradient(partition, hidden, inputs), dparameters)
