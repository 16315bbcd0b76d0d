"""The selective state-space layer of both networks. Each head scans the pixels in its own order."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrestore.config.compute import Compute
from jaxrestore.errors import require
from jaxrestore.hyperparameters import HeadMerge
from jaxrestore.imaging.padding import ceil_div
from jaxrestore.models.layers import make_uniform_initializer, ones
from jaxrestore.models.precision import in_compute_dtype
from jaxrestore.models.scan_orders import ScanOrders, make_first_directions
from jaxrestore.models.types import Features
from jaxscan import multi_head_scan

type Heads = Float[Array, "b l heads d"]

_DT_MIN, _DT_MAX = 1e-3, 0.1
_CHANNELS_PER_DT_RANK = 16


def _initialize_dt_bias(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Returns the inverse softplus of steps that are log-uniform on [_DT_MIN, _DT_MAX]."""
    log_dt = jax.random.uniform(key, shape, jnp.float32, math.log(_DT_MIN), math.log(_DT_MAX))
    return jnp.log(jnp.expm1(jnp.exp(log_dt)))


def _initialize_a_log(_: PRNGKeyArray, shape: tuple[int, int]) -> Array:
    """Returns log(-A) for the S4D-Real initialization, A[:, n] = -(n + 1)."""
    return jnp.broadcast_to(jnp.log(jnp.arange(1, shape[1] + 1, dtype=jnp.float32)), shape)


class MultiHeadScan(nn.Module):
    """Applies `jaxscan.multi_head_scan` to tokens, with Mamba's parameters and initialization.

    Attributes:
        block_width: The channel count of the enclosing block. The rank of the projection to the
            step size is ceil(block_width / 16).
        states: The state size for each channel.
        compute: Its `scan` selects the implementation.
    """

    block_width: int
    states: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Float[Array, "b l #heads d"], orders: ScanOrders) -> Heads:
        """Scans `x` in `orders`. If `x` has one head, every head reads it.

        The tokens of `x` and of the result are in row-major order.
        """
        heads, d, n = len(orders.permutation), x.shape[-1], self.states
        rank = ceil_div(self.block_width, _CHANNELS_PER_DT_RANK)
        x_proj = self.param("x_proj_weight", make_uniform_initializer(d), (heads, rank + 2 * n, d))
        dt_proj = self.param("dt_projs_weight", make_uniform_initializer(rank), (heads, d, rank))
        dt_bias = self.param("dt_projs_bias", _initialize_dt_bias, (heads, d))
        A_log = self.param("A_logs", _initialize_a_log, (heads * d, n))
        D = self.param("Ds", ones, (heads * d,))

        A, D = -jnp.exp(A_log).reshape(heads, d, n), D.reshape(heads, d)
        y: Heads = multi_head_scan(
            x, *orders, x_proj, dt_proj, dt_bias, A, D, implementation=self.compute.scan
        )
        return y


def scan_feature_map(
    scan: MultiHeadScan, x: Features, orders: ScanOrders, merge: HeadMerge
) -> Features:
    """Applies `scan` to the pixels of `x`, with one head for each of `orders`.

    With `merge="concat"` the heads partition the channels. With "add" each head scans all
    channels, and their outputs are summed.

    Raises:
        InputError: If `merge` is "concat" and there are more heads than channels.
    """
    require(merge in ("concat", "add"), f"merge must be 'concat' or 'add', got {merge!r}")
    batch, height, width, channels = x.shape
    head_count, length = len(orders.permutation), height * width
    tokens = x.reshape(batch, length, channels)
    if merge == "add":
        return scan(tokens[:, :, None], orders).sum(2).reshape(x.shape)
    if channels % head_count == 0:
        return scan(tokens.reshape(batch, length, head_count, -1), orders).reshape(x.shape)

    require(
        channels > head_count,
        f"the scan's channel count must be at least its head count, {head_count}, got {channels}",
    )
    # The first heads get one channel more than the others, which are padded with a zero channel.
    padded_shape = head_count, ceil_div(channels, head_count)
    is_used = channels > np.arange(math.prod(padded_shape)).reshape(-1, head_count).T
    out_of_range_index = channels
    source_indices = np.where(is_used.ravel(), np.cumsum(is_used) - 1, out_of_range_index)
    padded = jnp.take(tokens, source_indices, -1, fill_value=0)
    y = scan(padded.reshape(batch, length, *padded_shape), orders).reshape(batch, length, -1)
    return y[..., np.flatnonzero(is_used)].reshape(x.shape)


class MultiHeadScan2D(nn.Module):
    """Applies the multi-head selective scan to a feature map, without MHSSM's other layers.

    Attributes:
        curves: The names of the scan orders.
        directions: The number of heads for each curve: 1, 2 or 4.
        merge: "concat" partitions the channels among the heads. With "add" each head scans all
            channels, and the outputs are summed.
        states: The state size for each channel.
        compute: The precision and the scan's implementation.
    """

    curves: tuple[str, ...] = ("diagonal", "2d")
    directions: int = 4
    merge: HeadMerge = "concat"
    states: int = 16
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, x: Features) -> Features:
        """Returns an array with the shape and dtype of `x`, (batch, height, width, channels).

        Raises:
            InputError: If a curve is unknown, or `x` has fewer channels than there are heads.
        """
        _, height, width, channels = x.shape
        orders = make_first_directions(self.curves, self.directions, height, width)
        scan = MultiHeadScan(channels, self.states, self.compute, name="~")
        y = scan_feature_map(scan, in_compute_dtype(x, self.compute), orders, self.merge)
        return y.astype(x.dtype)
