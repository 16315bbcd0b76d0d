"""The public function `depthwise_conv3x3`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.backends import dispatch
from jaxscan.backends.op import Implementation, Op
from jaxscan.ops.arguments import check_arrays, get_compute_dtype
from jaxscan.ops.depthwise.cpu import CpuDepthwise
from jaxscan.ops.depthwise.gpu import GpuDepthwise
from jaxscan.ops.depthwise.reference import TAP_COUNT, Operands, depthwise_ref

DEPTHWISE = Op[Operands](
    name="depthwise convolution",
    xla_implementations={"reference": depthwise_ref},
    kernels=(GpuDepthwise(), CpuDepthwise()),
    make_abstract_result=lambda operands: operands.x,
)


@functools.partial(jax.jit, static_argnames=("silu", "implementation", "interpret"))
def depthwise_conv3x3(
    x: Float[Array, "batch height width channels"],
    weight: Float[Array, "3 3 channels"],
    bias: Float[Array, " channels"] | None = None,
    *,
    silu: bool = False,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> Float[Array, "batch height width channels"]:
    """Computes a depthwise 3x3 convolution with stride 1 and zero padding, in at least float32.

    Args:
        x: Images of shape (batch, height, width, channels).
        weight: One filter per channel, of shape (3, 3, channels).
        bias: An optional array of shape (channels,).
        silu: Whether to apply SiLU to the result.
        implementation: "auto", "pallas", "cpu" or "reference"; see `selective_scan`.
        interpret: As for `selective_scan`.

    Returns:
        Images with the shape and dtype of x.

    Raises:
        ValueError: If a shape, `implementation` or `interpret` is invalid.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    check_arrays(
        x=(x, "batch height width channels"),
        weight=(weight, "3 3 channels"),
        bias=(bias, "channels"),
    )
    if x.size == 0:
        return x
    bias = jnp.zeros_like(weight[0, 0]) if bias is None else bias
    taps = jnp.concatenate([weight.reshape(TAP_COUNT, -1), bias[None]]).astype(get_compute_dtype(x))
    return dispatch.apply_op(DEPTHWISE, Operands(x, taps, silu), implementation, interpret)
