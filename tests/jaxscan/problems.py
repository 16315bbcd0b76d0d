"""Operand specs that select each variant of the GPU kernels."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxscan import AttentionParameters, ChannelMixer, Dense, Norm, NormLinear
from jaxscan.backends.op import make_float32_spec
from jaxscan.ops.attention import api as attention
from jaxscan.ops.chains.api import GATED_LINEAR, NORM_LINEAR
from jaxscan.ops.chains.operands import GatedLinearOperands, NormLinearOperands, Options
from jaxscan.ops.depthwise import api as depthwise
from jaxscan.ops.norm import api as norm
from jaxscan.ops.scan.multi_head import MULTI_HEAD_SCAN
from jaxscan.ops.scan.operands import Sizes, make_multi_head_specs, make_scan_specs
from jaxscan.ops.scan.selective import SELECTIVE_SCAN


class Problem(NamedTuple):
    op: object
    specs: object
    launch_count: int
    """The number of launches in its forward and backward passes."""


def make_spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def cast_to_bfloat16(specs, *names):
    changes = {name: make_spec("bfloat16", *getattr(specs, name).shape) for name in names}
    return dataclasses.replace(specs, **changes)


def make_chain_options(precision, has_residual=False):
    dtype = "bfloat16" if precision == "bfloat16" else "float32"
    return Options(dtype, precision, has_residual=has_residual)


def make_norm_specs(channels):
    return Norm(make_float32_spec(channels), make_float32_spec(channels))


def make_norm_linear_specs(precision, rows, channels, outputs, has_residual=True):
    weights = tuple(make_float32_spec(count, channels) for count in outputs)
    options = make_chain_options(precision, has_residual)
    return NormLinearOperands(
        make_float32_spec(rows, channels), make_norm_specs(channels), weights, options
    )


def make_gated_linear_specs(precision, rows, channels, inner, hidden, gate="array", has_x=True):
    """`gate` is "array", "recomputed" or None, and a `hidden` of 0 omits the mixer."""
    options = make_chain_options(precision)
    y = make_spec(options.dtype, rows, inner)
    gates = {
        "array": y,
        "recomputed": NormLinear(make_norm_specs(channels), make_float32_spec(inner, channels)),
    }
    mixer = ChannelMixer(
        make_norm_specs(channels),
        make_float32_spec(2 * hidden, channels),
        make_float32_spec(channels, hidden),
    )
    x, weight = (
        make_float32_spec(rows, channels) if has_x else None,
        make_float32_spec(channels, inner),
    )
    return GatedLinearOperands(
        y, make_norm_specs(inner), weight, x, gates.get(gate), mixer if hidden else None, options
    )


def make_attention_specs(dtype, batch, length, heads, channels):
    hidden = channels // 5
    shapes = (hidden, channels), (hidden, channels), (channels, hidden), (1, 2 * hidden)
    layers = (Dense(make_float32_spec(*shape), make_float32_spec(shape[0])) for shape in shapes)
    parameters = AttentionParameters(make_norm_specs(channels), *layers)
    return attention.Operands(make_spec(dtype, batch, length, heads, channels), parameters)


_NORM = norm.Operands(
    make_float32_spec(9999, 48), make_float32_spec(2, 48), make_float32_spec(9999, 48)
)
_RESIDUAL_NORM = dataclasses.replace(
    _NORM, gate=None, dtype="bfloat16", has_residual=True, addend=make_spec("bfloat16", 9999, 48)
)
_DEPTHWISE = depthwise.Operands(make_float32_spec(1, 9, 9, 8), make_float32_spec(10, 8), True)
_RAGGED_HEADS = make_multi_head_specs(Sizes(1, 201 * 157, 4, 32, 12), is_input_shared=True)

PROBLEMS = {
    "narrow heads": Problem(MULTI_HEAD_SCAN, make_multi_head_specs(Sizes(8, 128**2, 8, 8, 16)), 6),
    "ragged heads": Problem(MULTI_HEAD_SCAN, _RAGGED_HEADS, 6),
    "wide heads": Problem(MULTI_HEAD_SCAN, make_multi_head_specs(Sizes(8, 16**2, 8, 64, 16)), 6),
    "state": Problem(
        SELECTIVE_SCAN,
        make_scan_specs(Sizes(3, 91, 1, 18, 7), delta_softplus=False, has_state=True),
        6,
    ),
    "norm": Problem(norm.NORM, _NORM, 2),
    "depthwise": Problem(depthwise.DEPTHWISE, _DEPTHWISE, 3),
    "bfloat16 odd heads": Problem(
        MULTI_HEAD_SCAN,
        cast_to_bfloat16(make_multi_head_specs(Sizes(1, 99, 2, 3, 2), is_input_shared=True), "u"),
        6,
    ),
    "bfloat16 wide heads": Problem(
        MULTI_HEAD_SCAN,
        cast_to_bfloat16(make_multi_head_specs(Sizes(2, 64, 2, 128, 4), is_input_shared=True), "u"),
        6,
    ),
    "bfloat16 scan": Problem(
        SELECTIVE_SCAN,
        cast_to_bfloat16(make_scan_specs(Sizes(2, 64, 2, 8, 4)), "u", "delta", "B", "C"),
        6,
    ),
    "bfloat16 norm": Problem(norm.NORM, cast_to_bfloat16(_NORM, "x", "gate"), 2),
    "residual norm": Problem(norm.NORM, _RESIDUAL_NORM, 2),
    "bfloat16 depthwise": Problem(depthwise.DEPTHWISE, cast_to_bfloat16(_DEPTHWISE, "x"), 3),
    "bfloat16 norm linear": Problem(
        NORM_LINEAR, make_norm_linear_specs("bfloat16", 999, 128, (128, 128)), 2
    ),
    "float32 norm linear": Problem(
        NORM_LINEAR, make_norm_linear_specs("float32", 64, 32, (3,), has_residual=False), 2
    ),
    "bfloat16 gated linear": Problem(
        GATED_LINEAR, make_gated_linear_specs("bfloat16", 64, 128, 128, 128), 2
    ),
    "tf32 gated linear": Problem(GATED_LINEAR, make_gated_linear_specs("tf32", 99, 64, 64, 64), 2),
    "recomputed gate": Problem(
        GATED_LINEAR, make_gated_linear_specs("bfloat16", 99, 64, 64, 64, gate="recomputed"), 1
    ),
    "attention": Problem(attention.ATTENTION, make_attention_specs("bfloat16", 2, 99, 4, 32), 4),
    "wide attention": Problem(
        attention.ATTENTION, make_attention_specs("bfloat16", 2, 99, 2, 256), 3
    ),
}
