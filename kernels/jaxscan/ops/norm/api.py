"""The public function `layer_norm`, and `apply_norm`, its form for other ops."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.backends import dispatch
from jaxscan.backends.op import Implementation, Op
from jaxscan.ops.arguments import check_arrays, get_compute_dtype
from jaxscan.ops.norm import reference
from jaxscan.ops.norm.cpu import CpuNorm
from jaxscan.ops.norm.gpu import GpuNorm
from jaxscan.ops.norm.reference import Operands


def _insert_residual(operands: Operands, result: Any) -> Any:
    if operands.has_residual and operands.addend is None:
        return operands.x, result[1]
    return result


NORM = Op[Operands](
    name="layer norm",
    xla_implementations={"reference": reference.layer_norm_ref},
    kernels=(GpuNorm(), CpuNorm()),
    make_abstract_result=lambda operands: reference.make_result(operands, operands.x),
    insert_inputs=_insert_residual,
)


@functools.partial(
    jax.jit, static_argnames=("epsilon", "dtype", "x_is_aligned", "implementation", "interpret")
)
def layer_norm(
    x: Float[Array, "*pixels channels"],
    weight: Float[Array, " channels"],
    bias: Float[Array, " channels"] | None,
    gate: Float[Array, "*pixels channels"] | None = None,
    *,
    epsilon: float = 1e-5,
    dtype: Any = None,
    x_is_aligned: bool = False,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> Float[Array, "*pixels channels"]:
    """Normalises the last axis of x in at least float32, and optionally multiplies by SiLU(gate).

    Args:
        x: The input, of shape (*pixels, channels).
        weight: The scale, of shape (channels,).
        bias: The offset, of shape (channels,). If it is None, the mean is not subtracted from x,
            although the variance is still taken about the mean. No kernel supports that form.
        gate: An optional array with the shape of x.
        epsilon: The value added to the variance.
        dtype: The dtype of the result. The default is that of x.
        x_is_aligned: Asserts that x is not a slice of another array, other than one that `lax.scan`
            takes. The GPU kernels then read such a slice in place, without a copy.
        implementation: "auto", "pallas", "cpu" or "reference"; see `selective_scan`.
        interpret: As for `selective_scan`.

    Returns:
        An array with the shape of x.

    Raises:
        ValueError: If a shape, `implementation` or `interpret` is invalid.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    check_arrays(
        x=(x, "... channels"),
        weight=(weight, "channels"),
        bias=(bias, "channels"),
        gate=(gate, "... channels"),
    )
    if gate is not None and gate.shape != x.shape:
        raise ValueError(f"gate must have shape {x.shape}, got {gate.shape}")
    if x.size == 0:
        return x.astype(dtype or x.dtype)
    options = NormOptions(epsilon, dtype, x_is_aligned)
    return apply_norm(x, weight, bias, gate, options, implementation, interpret)


class NormOptions(NamedTuple):
    """The static arguments of `apply_norm`. The first three are those of `layer_norm`."""

    epsilon: float
    dtype: Any
    x_is_aligned: bool = False
    has_residual: bool = False
    """Whether the result is (x, y), so that a kernel can add up both gradients of x."""


def apply_norm(
    x: Float[Array, "*pixels channels"],
    weight: Float[Array, " channels"],
    bias: Float[Array, " channels"] | None,
    gate: Float[Array, "*pixels channels"] | None,
    options: NormOptions,
    implementation: Implementation,
    interpret: bool = False,
    addend: Float[Array, "*pixels channels"] | None = None,
) -> Any:
    """Computes `layer_norm` of x, or of x + `addend`, without validating the arguments.

    Returns:
        The normalised array y, or (x + addend, y) if `options.has_residual`.
    """
    epsilon, dtype, x_is_aligned, has_residual = options
    dtype, compute_dtype = jnp.dtype(dtype or x.dtype), get_compute_dtype(x)
    if bias is None:
        x = x if addend is None else (x + addend).astype(x.dtype)
        x_promoted = x.astype(compute_dtype)
        y = x_promoted * jax.lax.rsqrt(x_promoted.var(-1, keepdims=True) + epsilon) * weight
        y = (y if gate is None else y * jax.nn.silu(gate.astype(y.dtype))).astype(dtype)
        return (x, y) if has_residual else y
    row_shape = -1, x.shape[-1]
    affine = jnp.stack([weight, bias]).astype(compute_dtype)
    if gate is not None:
        gate_dtype = compute_dtype if gate.dtype == jnp.float64 else gate.dtype
        gate = gate.reshape(row_shape).astype(gate_dtype)
    dtype_name = None if dtype == x.dtype else dtype.name
    operands = Operands(
        x.reshape(row_shape),
        affine,
        gate,
        epsilon,
        x_is_aligned,
        dtype_name,
        has_residual,
        None if addend is None else addend.reshape(row_shape),
    )
    result = dispatch.apply_op(NORM, operands, implementation, interpret)
    return jax.tree.map(lambda y: y.reshape(x.shape), result)
