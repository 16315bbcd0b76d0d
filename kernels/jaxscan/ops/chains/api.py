"""The public functions `norm_linear` and `gated_linear`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.backends import dispatch
from jaxscan.backends.gpu import backend as gpu_backend
from jaxscan.backends.gpu.tensor_cores import Precision
from jaxscan.backends.op import Implementation, Op, sample_fan_in_scaled
from jaxscan.backends.unstable import unify_varying_axes
from jaxscan.ops.arguments import cast_parameters, check_arrays
from jaxscan.ops.chains.cpu import CpuGatedLinear, CpuNormLinear
from jaxscan.ops.chains.definition import SeparateOps, apply_gated_linear, apply_norm_linear
from jaxscan.ops.chains.gpu.gated_linear import GpuGatedLinear, GpuGatedLinearInference
from jaxscan.ops.chains.gpu.norm_linear import GpuNormLinear
from jaxscan.ops.chains.operands import (
    ChannelMixer,
    GatedLinearOperands,
    Norm,
    NormLinear,
    NormLinearOperands,
    Options,
    Projections,
)

# The values of `jax.default_matmul_precision` under which XLA uses tf32 on a GPU.
_TF32_PRECISIONS = (None, "default", "high", "bfloat16", "tensorfloat32")


def _make_xla_implementations(definition: Callable[..., Any]) -> dict[str, Callable[[Any], Any]]:
    return {
        "layers": lambda operands: definition(SeparateOps(operands.options, "auto"), operands),
        "reference": lambda operands: definition(
            SeparateOps(operands.options, "reference"), operands
        ),
    }


def _make_abstract_projections(operands: NormLinearOperands) -> Projections:
    outputs = (
        jnp.zeros((*operands.x.shape[:-1], len(weight)), operands.options.output_dtype)
        for weight in operands.weights
    )
    return Projections(
        operands.x if operands.options.has_residual else None,
        unify_varying_axes((tuple(outputs), operands))[0],
    )


def _make_abstract_gated_result(operands: GatedLinearOperands) -> Array:
    if operands.x is not None:
        return operands.x
    return unify_varying_axes(
        (
            jnp.zeros((*operands.y.shape[:-1], len(operands.weight)), operands.options.dtype),
            operands,
        )
    )[0]


NORM_LINEAR = Op[NormLinearOperands](
    name="norm and linear map",
    xla_implementations=_make_xla_implementations(apply_norm_linear),
    kernels=(GpuNormLinear(), CpuNormLinear()),
    make_abstract_result=_make_abstract_projections,
    sample_operands=sample_fan_in_scaled,
    insert_inputs=lambda operands, result: result._replace(
        residual=_make_abstract_projections(operands).residual
    ),
)

GATED_LINEAR = Op[GatedLinearOperands](
    name="gated linear map",
    xla_implementations=_make_xla_implementations(apply_gated_linear),
    kernels=(GpuGatedLinearInference(), GpuGatedLinear(), CpuGatedLinear()),
    make_abstract_result=_make_abstract_gated_result,
    sample_operands=sample_fan_in_scaled,
)


def _make_options(dtype: Any, epsilon: float, x_is_aligned: bool, has_residual: bool) -> Options:
    allows_tf32 = jax.config.jax_default_matmul_precision in _TF32_PRECISIONS
    precision: Precision = "tf32" if allows_tf32 else "float32"
    precision = "bfloat16" if dtype == jnp.bfloat16 else precision
    return Options(jnp.dtype(dtype).name, precision, epsilon, x_is_aligned, has_residual)


def _get_norm_layouts(name: str, norm: Norm, axis: str) -> dict[str, Any]:
    return {f"{name}.weight": (norm.weight, axis), f"{name}.bias": (norm.bias, axis)}


_STATIC_ARGUMENTS = ("dtype", "epsilon", "x_is_aligned", "implementation", "interpret")


@functools.partial(
    jax.jit, static_argnames=(*_STATIC_ARGUMENTS, "has_residual", "allow_float32_outputs")
)
def norm_linear(
    x: Float[Array, "*pixels channels"],
    norm: Norm,
    *weights: Float[Array, "_ channels"],
    dtype: Any = None,
    epsilon: float = 1e-5,
    has_residual: bool = False,
    allow_float32_outputs: bool = False,
    x_is_aligned: bool = False,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> Projections:
    """Computes `layer_norm(x) @ weight.T` for each of `weights`, in one pass over x.

    Args:
        x: The input, of shape (*pixels, channels).
        norm: The layer norm's parameters.
        weights: Matrices of shape (outputs, channels). Their output counts may differ.
        dtype: The dtype of the matmuls' operands and of the outputs. The default is that of x.
        epsilon: The value added to the variance.
        has_residual: Whether to return x too. Using the returned x for a residual connection lets
            the backward kernel add up both gradients of x.
        allow_float32_outputs: Whether to return bfloat16 outputs as float32 if the process has no
            GPU. The CPU kernels read and write only float32, so this saves a conversion.
        x_is_aligned: As for `layer_norm`.
        implementation: "auto", "pallas", "cpu", "layers" or "reference"; see `selective_scan`.
        interpret: As for `selective_scan`.

    Returns:
        `residual`, which is x or None, and `outputs`, with one (*pixels, outputs) array per weight.

    Raises:
        ValueError: If a shape, `implementation` or `interpret` is invalid.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    check_arrays(
        x=(x, "... channels"),
        **_get_norm_layouts("norm", norm, "channels"),
        **{f"weights[{i}]": (weight, f"outputs{i} channels") for i, weight in enumerate(weights)},
    )
    options = _make_options(dtype or x.dtype, epsilon, x_is_aligned, has_residual)
    if allow_float32_outputs and options.dtype == "bfloat16" and not gpu_backend.is_present():
        options = dataclasses.replace(options, has_float32_outputs=True)
    operands = NormLinearOperands(x, *cast_parameters((norm, weights), x), options)
    if x.size == 0:
        return _make_abstract_projections(operands)
    result: Projections = dispatch.apply_op(NORM_LINEAR, operands, implementation, interpret)
    return result


@functools.partial(jax.jit, static_argnames=_STATIC_ARGUMENTS)
def gated_linear(
    y: Float[Array, "*pixels inner"],
    norm: Norm,
    weight: Float[Array, "channels inner"],
    x: Float[Array, "*pixels channels"] | None = None,
    *,
    gate: Float[Array, "*pixels inner"] | NormLinear | None = None,
    mixer: ChannelMixer | None = None,
    dtype: Any = None,
    epsilon: float = 1e-5,
    x_is_aligned: bool = False,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> Float[Array, "*pixels channels"]:
    """Computes `x + (layer_norm(y) * silu(gate)) @ weight.T`, then the mixer, in one pass.

    Args:
        y: The input, of shape (*pixels, inner).
        norm: The layer norm's parameters.
        weight: A matrix of shape (channels, inner).
        x: The optional residual stream, of shape (*pixels, channels).
        gate: An array with the shape of y, or the parameters that compute it from x, or None.
            Passing parameters saves memory traffic in inference, but the gradient then runs as
            separate ops.
        mixer: An optional channel mixer with its own residual connection. It requires x.
        dtype: The dtype of the matmuls' operands. The default is that of y.
        epsilon: The value added to the variance in every norm.
        x_is_aligned: As for `layer_norm`.
        implementation: "auto", "pallas", "cpu", "layers" or "reference"; see `selective_scan`.
        interpret: As for `selective_scan`.

    Returns:
        An array of shape (*pixels, channels), in the dtype of x, or without x in `dtype`.

    Raises:
        ValueError: If a shape, `implementation` or `interpret` is invalid, or x is missing.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    arrays = {"y": (y, "... inner"), "weight": (weight, "channels inner"), "x": (x, "... channels")}
    arrays |= _get_norm_layouts("norm", norm, "inner")
    gate_array = None if isinstance(gate, NormLinear) else gate
    arrays["gate"] = gate_array, "... inner"
    if isinstance(gate, NormLinear):
        arrays |= _get_norm_layouts("gate.norm", gate.norm, "channels")
        arrays["gate.weight"] = gate.weight, "inner channels"
        gate = cast_parameters(gate, y)
    if mixer:
        in_features = 2 * mixer.out_weight.shape[-1]
        arrays |= _get_norm_layouts("mixer.norm", mixer.norm, "channels")
        arrays["mixer.out_weight"] = mixer.out_weight, "channels hidden"
        arrays["mixer.in_weight"] = mixer.in_weight, f"{in_features} channels"
        arrays["mixer.in_bias"] = mixer.in_bias, str(in_features)
        arrays["mixer.out_bias"] = mixer.out_bias, "channels"
    check_arrays(**arrays)
    for name, array in ("x", x), ("gate", gate_array):
        if array is not None and array.shape[:-1] != y.shape[:-1]:
            expected = (*y.shape[:-1], array.shape[-1])
            raise ValueError(f"{name} must have shape {expected}, got {array.shape}")
    if x is None and (mixer or isinstance(gate, NormLinear)):
        raise ValueError("x must be an array if there is a mixer or a NormLinear gate, got None")
    norm, weight, mixer = cast_parameters((norm, weight, mixer), y)
    options = _make_options(dtype or y.dtype, epsilon, x_is_aligned, has_residual=False)
    operands = GatedLinearOperands(y, norm, weight, x, gate, mixer, options)
    if y.size == 0:
        return _make_abstract_gated_result(operands)
    return dispatch.apply_op(GATED_LINEAR, operands, implementation, interpret)
