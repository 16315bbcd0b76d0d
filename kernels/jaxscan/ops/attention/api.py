"""The public function `head_attention`."""

import functools

import jax
from jaxtyping import Array, Float

from jaxscan.backends import dispatch
from jaxscan.backends.op import Implementation, Op, sample_fan_in_scaled
from jaxscan.ops.arguments import cast_parameters, check_arrays
from jaxscan.ops.attention.gpu.narrow import GpuNarrowAttention
from jaxscan.ops.attention.gpu.wide import GpuWideAttention
from jaxscan.ops.attention.reference import AttentionParameters, Operands, apply_attention

ATTENTION = Op[Operands](
    name="head attention",
    xla_implementations={
        "layers": functools.partial(apply_attention, implementation="auto"),
        "reference": functools.partial(apply_attention, implementation="reference"),
    },
    kernels=(GpuNarrowAttention(), GpuWideAttention()),
    make_abstract_result=lambda operands: operands.y.sum(2),
    sample_operands=sample_fan_in_scaled,
)


@functools.partial(jax.jit, static_argnames=("implementation", "interpret"))
def head_attention(
    y: Float[Array, "batch length heads channels"],
    parameters: AttentionParameters,
    *,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> Float[Array, "batch length channels"]:
    """Weights each head by PixMamba's channel and spatial attention, and sums over the heads.

    With z = layer_norm(y), g = gelu(global_reduce(mean of z over the length)) and
    t = gelu(local_reduce(z)), the weight is sigmoid(channel_select(g)) times
    sigmoid(spatial_select([t, g])).

    Args:
        y: The heads' outputs, of shape (batch, length, heads, channels).
        parameters: The layers' weights. Their norm must have a bias.
        implementation: "auto", "pallas", "layers" or "reference"; see `selective_scan`.
        interpret: As for `selective_scan`.

    Returns:
        An array of shape (batch, length, channels), in the dtype of y.

    Raises:
        ValueError: If a shape, `implementation` or `interpret` is invalid.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    layouts = {
        "norm": ("channels", "channels"),
        "global_reduce": ("hidden channels", "hidden"),
        "local_reduce": ("hidden channels", "hidden"),
        "channel_select": ("channels hidden", "channels"),
        "spatial_select": (f"1 {2 * parameters.local_reduce.bias.size}", "1"),
    }
    check_arrays(
        y=(y, "batch length heads channels"),
        **{
            f"{name}.{field}": (getattr(getattr(parameters, name), field), layout)
            for name, pair in layouts.items()
            for field, layout in zip(("weight", "bias"), pair, strict=True)
        },
    )
    if parameters.norm.bias is None:
        raise ValueError("norm.bias must be an array, got None")
    operands = Operands(y, cast_parameters(parameters, y))
    if y.size == 0:
        return y.sum(2)
    return dispatch.apply_op(ATTENTION, operands, implementation, interpret)
