"""Masks the padding of an image inside the network, so that many sizes share one program.

Our convolutions see zeros beyond the image, and scans visit the padding last. That is exact for the
published networks. Other layers, and scan orders that depend on the size, see reflected pixels.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrestore.models.layers import Conv, DepthwiseConv
from jaxrestore.models.scan_orders import ScanOrders
from jaxrestore.models.ssm import MultiHeadScan


def _move_padding_last(orders: ScanOrders, is_valid: Bool[Array, " l"]) -> ScanOrders:
    is_valid_step = is_valid[orders.permutation]
    valid_count = jnp.cumsum(is_valid_step, 1, jnp.int32)
    steps = jnp.arange(len(is_valid), dtype=jnp.int32)
    new_step = jnp.where(is_valid_step, valid_count - 1, valid_count[:, -1:] + steps - valid_count)
    permutation = jax.vmap(lambda old, new: old.at[new].set(old, unique_indices=True))(
        orders.permutation, new_step
    )
    return ScanOrders(permutation, jnp.take_along_axis(new_step, orders.inverse_permutation, 1))


@contextlib.contextmanager
def mask_padding(valid_size: Int[Array, "2"], padded_size: tuple[int, ...]) -> Iterator[None]:
    """Masks all but the top left `valid_size` of `padded_size` in a network traced in the block."""

    def make_valid_mask(height: int, width: int) -> Bool[Array, "h w"]:
        """Returns the valid pixels of a feature map of `height` x `width`."""
        rows = jnp.arange(height) * padded_size[0] < valid_size[0] * height
        return rows[:, None] & (jnp.arange(width) * padded_size[1] < valid_size[1] * width)

    def intercept_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module if context.method_name == "__call__" else None
        reads_neighbors = isinstance(layer, Conv) and layer.size == 3 and not layer.patches
        if reads_neighbors or isinstance(layer, DepthwiseConv):
            (x,) = args
            mask = make_valid_mask(*x.shape[1:3])[..., None]
            return call(jnp.where(mask, x, 0), **kwargs)
        if isinstance(layer, MultiHeadScan):
            x, orders = args
            height = math.isqrt(x.shape[1] * padded_size[0] // padded_size[1])
            if height and x.shape[1] % height == 0:
                return call(
                    x,
                    _move_padding_last(
                        orders, make_valid_mask(height, x.shape[1] // height).ravel()
                    ),
                )
        return call(*args, **kwargs)

    with nn.intercept_methods(intercept_layer):
        yield
