"""A small call of each op (`apply_*`), and a reference that does not use jaxscan (`*_ref`)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxscan
from jaxscan.ops.attention.api import ATTENTION
from jaxscan.ops.chains.api import GATED_LINEAR, NORM_LINEAR
from jaxscan.ops.convolution import CONVOLUTION
from jaxscan.ops.depthwise.api import DEPTHWISE
from jaxscan.ops.linear import LINEAR
from jaxscan.ops.norm.api import NORM
from jaxscan.ops.per_pixel.api import PER_PIXEL
from jaxscan.ops.scan.multi_head import MULTI_HEAD_SCAN
from jaxscan.ops.scan.selective import SELECTIVE_SCAN
from tests.jaxscan.assertions import ON_GPU, run_vjp_in_float64

BATCH = "batch"
"""The placeholder for the batch size in `Case.shapes`."""


def make_options(implementation):
    """Returns keyword arguments that interpret the Pallas kernels unless there is a GPU."""
    interpret = {"interpret": True} if implementation == "pallas" and not ON_GPU else {}
    return {"implementation": implementation} | interpret


def list_implementations(op):
    """Returns the implementations of `op` that can run on the default device."""
    return [name for name in op.implementations if not (ON_GPU and name == "cpu")]


def apply_scan_with_state(u, delta, A, B, C, D, delta_bias, state, **options):
    return jaxscan.selective_scan_with_state(
        u,
        delta,
        A,
        B,
        C,
        D,
        delta_bias=delta_bias,
        delta_softplus=True,
        initial_state=state,
        **options,
    )


def scan_with_state_ref(u, delta, A, B, C, D, delta_bias, state):
    def scan_token(h, token):
        u, dt, B, C = token
        B, C = (jnp.repeat(x, len(A) // x.shape[1], 1) for x in (B, C))
        h = jnp.exp(dt[..., None] * A) * h + (dt * u)[..., None] * B
        return h, (h * C).sum(-1) + D * u

    tokens = [x.swapaxes(0, 1) for x in (u, jax.nn.softplus(delta + delta_bias), B, C)]
    last_state, y = jax.lax.scan(scan_token, state, tokens)
    return y.swapaxes(0, 1), last_state


def apply_scan(u, delta, A, B, C, D, delta_bias, **options):
    return jaxscan.selective_scan(
        u, delta, A, B, C, D, delta_bias=delta_bias, delta_softplus=True, **options
    )


def scan_ref(u, delta, A, *other_arrays):
    zeros = jnp.zeros_like(u[:, 0, :, None] * A)
    return scan_with_state_ref(u, delta, A, *other_arrays, zeros)[0]


def _make_orders(heads, length):
    order = np.argsort(np.random.default_rng(0).random((heads, length)))
    return order, np.argsort(order)


def apply_multi_head_scan(x, x_proj, *weights, **options):
    orders = _make_orders(len(x_proj), x.shape[1])
    return jaxscan.multi_head_scan(x, *orders, x_proj, *weights, **options)


def multi_head_scan_ref(x, *weights):
    def scan_head(x, order, inverse, x_proj, dt_proj, dt_bias, A, D):
        u, dt_rank = x[:, order], dt_proj.shape[1]
        dt_low_rank, B, C = jnp.split(u @ x_proj.T, [dt_rank, dt_rank + A.shape[1]], -1)
        y = scan_ref(u, dt_low_rank @ dt_proj.T, A, B[:, :, None], C[:, :, None], D, dt_bias)
        return y[:, inverse]

    batch, length, _, channels = x.shape
    heads = len(weights[0])
    x_by_head = jnp.moveaxis(jnp.broadcast_to(x, (batch, length, heads, channels)), 2, 0)
    return jax.vmap(scan_head, out_axes=2)(x_by_head, *_make_orders(heads, length), *weights)


def layer_norm_ref(x, weight, bias, gate=None, epsilon=1e-5):
    y = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + epsilon)
    return (y * weight + bias) * (1 if gate is None else gate / (1 + jnp.exp(-gate)))


def linear_ref(x, weight):
    return x @ weight.T


def conv3x3_ref(x, weight):
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return sum(x[:, i : i + height, j : j + width] @ weight[i, j] for i, j in np.ndindex(3, 3))


def depthwise_ref(x, weight, bias=0, silu=False):
    y = conv3x3_ref(x, weight[..., None] * jnp.eye(x.shape[3], dtype=x.dtype)) + bias
    return y / (1 + jnp.exp(-y)) if silu else y


def apply_per_pixel(x, y, in_weight, out_weight, norm_weight, bias, dtype=None, **options):
    x = jaxscan.PerPixel.of(x)
    gate = x.astype(dtype or x.dtype).linear(in_weight)
    y = jaxscan.PerPixel.of(y).layer_norm(norm_weight, bias, gate, epsilon=0.01) + bias
    return (x + (y * gate).astype(gate.dtype).linear(out_weight)).evaluate(**options)


def per_pixel_ref(x, y, in_weight, out_weight, norm_weight, bias):
    gate = x @ in_weight.T
    return x + ((layer_norm_ref(y, norm_weight, bias, gate, 0.01) + bias) * gate) @ out_weight.T


def apply_norm_linear(x, weight, bias, first, second, **options):
    norm = jaxscan.Norm(weight, bias)
    x, outputs = jaxscan.norm_linear(x, norm, first, second, has_residual=True, **options)
    return *outputs, x


def norm_linear_ref(x, weight, bias, first, second):
    normed = layer_norm_ref(x, weight, bias)
    return normed @ first.T, normed @ second.T, x


def apply_gated_linear(y, weight, bias, projection, x, gate, *mixer, **options):
    mixer = jaxscan.ChannelMixer(jaxscan.Norm(*mixer[:2]), *mixer[2:])
    norm = jaxscan.Norm(weight, bias)
    return jaxscan.gated_linear(y, norm, projection, x, gate=gate, mixer=mixer, **options)


def gated_linear_ref(y, weight, bias, projection, x, gate, *mixer):
    x = x + layer_norm_ref(y, weight, bias, gate) @ projection.T
    first, second = jnp.split(layer_norm_ref(x, *mixer[:2]) @ mixer[2].T, 2, -1)
    return x + (first * second) @ mixer[3].T


def apply_recomputed_gate(y, weight, bias, projection, x, *gate, **options):
    gate = jaxscan.NormLinear(jaxscan.Norm(*gate[:2]), gate[2])
    return jaxscan.gated_linear(y, jaxscan.Norm(weight, bias), projection, x, gate=gate, **options)


def recomputed_gate_ref(y, weight, bias, projection, x, *gate):
    gate_values = layer_norm_ref(x, *gate[:2]) @ gate[2].T
    return x + layer_norm_ref(y, weight, bias, gate_values) @ projection.T


def apply_attention(y, weight, bias, *dense, **options):
    layers = map(jaxscan.Dense, dense[::2], dense[1::2])
    parameters = jaxscan.AttentionParameters(jaxscan.Norm(weight, bias), *layers)
    return jaxscan.head_attention(y, parameters, **options)


def attention_ref(y, weight, bias, *dense):
    def apply_dense(index, x):
        return x @ dense[2 * index].T + dense[2 * index + 1]

    normed = layer_norm_ref(y, weight, bias)
    pooled = jax.nn.gelu(apply_dense(0, normed.mean(1, keepdims=True)), approximate=False)
    local = jax.nn.gelu(apply_dense(1, normed), approximate=False)
    concatenated = jnp.concatenate([local, jnp.broadcast_to(pooled, local.shape)], -1)
    channel = jax.nn.sigmoid(apply_dense(2, pooled))
    spatial = jax.nn.sigmoid(apply_dense(3, concatenated))
    return (y * channel * spatial).sum(2)


class Case(NamedTuple):
    op: object
    function: Callable
    reference: Callable
    shapes: list
    A_index: int | None = None
    """The position of a scan's A among the arguments."""

    def sample_arguments(self, batch=2, seed=0):
        """Returns random arrays for `function`, and a cotangent of its outputs."""
        rng = np.random.default_rng(seed)
        shapes = [[batch if size == BATCH else size for size in shape] for shape in self.shapes]
        arrays = [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]
        if self.A_index is not None:
            arrays[self.A_index] = -np.exp(arrays[self.A_index]) / 8
        specs = jax.eval_shape(self.reference, *arrays)
        return arrays, jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), specs)

    def bind_implementation(self, implementation):
        return functools.partial(self.function, **make_options(implementation))

    def compute_expected(self, arrays, cotangent):
        """Returns the reference's outputs and gradients in float64."""
        return run_vjp_in_float64(self.reference, arrays, cotangent)


def _bind_keywords(function, reference, **keywords):
    return functools.partial(function, **keywords), functools.partial(reference, **keywords)


def make_multi_head_case(length, input_heads, heads, channels, d_state, dt_rank):
    shapes = [
        (BATCH, length, input_heads, channels),
        (heads, dt_rank + 2 * d_state, channels),
        (heads, channels, dt_rank),
        (heads, channels),
        (heads, channels, d_state),
        (heads, channels),
    ]
    return Case(MULTI_HEAD_SCAN, apply_multi_head_scan, multi_head_scan_ref, shapes, A_index=4)


def _make_attention_case(channels, hidden):
    norm = [(channels,), (channels,)]
    reductions = [(hidden, channels), (hidden,)] * 2
    selections = [(channels, hidden), (channels,), (1, 2 * hidden), (1,)]
    shapes = [(BATCH, 7, 2, channels), *norm, *reductions, *selections]
    return Case(ATTENTION, apply_attention, attention_ref, shapes)


_SCAN_SHAPES = [*[(BATCH, 21, 6)] * 2, (6, 3), *[(BATCH, 21, 2, 3)] * 2, (6,), (6,)]
_IMAGES, _WIDE_IMAGES = (BATCH, 5, 3, 16), (BATCH, 5, 3, 32)
_NORM_SHAPES = [_IMAGES, (16,), (16,)]
_GATED_SHAPES = [_WIDE_IMAGES, (32,), (32,), (16, 32), _IMAGES]

CASES = {
    "scan": Case(SELECTIVE_SCAN, apply_scan, scan_ref, _SCAN_SHAPES, A_index=2),
    "scan with state": Case(
        SELECTIVE_SCAN,
        apply_scan_with_state,
        scan_with_state_ref,
        [*_SCAN_SHAPES, (BATCH, 6, 3)],
        A_index=2,
    ),
    "heads": make_multi_head_case(21, input_heads=2, heads=2, channels=3, d_state=2, dt_rank=2),
    "wide heads": make_multi_head_case(
        9, input_heads=1, heads=2, channels=17, d_state=2, dt_rank=1
    ),
    "few states": make_multi_head_case(
        21, input_heads=2, heads=2, channels=16, d_state=3, dt_rank=2
    ),
    "norm": Case(
        NORM, *_bind_keywords(jaxscan.layer_norm, layer_norm_ref, epsilon=0.01), _NORM_SHAPES
    ),
    "gated norm": Case(NORM, jaxscan.layer_norm, layer_norm_ref, [*_NORM_SHAPES, _IMAGES]),
    "depthwise": Case(DEPTHWISE, jaxscan.depthwise_conv3x3, depthwise_ref, [_IMAGES, (3, 3, 16)]),
    "depthwise silu": Case(
        DEPTHWISE,
        *_bind_keywords(jaxscan.depthwise_conv3x3, depthwise_ref, silu=True),
        [_IMAGES, (3, 3, 16), (16,)],
    ),
    "linear": Case(LINEAR, jaxscan.linear, linear_ref, [_IMAGES, (20, 16)]),
    "per pixel": Case(
        PER_PIXEL,
        apply_per_pixel,
        per_pixel_ref,
        [(BATCH, 7, 5, 5), (BATCH, 7, 5, 16), (16, 5), (5, 16), (16,), (16,)],
    ),
    "norm linear": Case(
        NORM_LINEAR, apply_norm_linear, norm_linear_ref, [*_NORM_SHAPES, (32, 16), (3, 16)]
    ),
    "gated linear": Case(
        GATED_LINEAR,
        apply_gated_linear,
        gated_linear_ref,
        [*_GATED_SHAPES, _WIDE_IMAGES, (16,), (16,), (96, 16), (16, 48)],
    ),
    "recomputed gate": Case(
        GATED_LINEAR,
        apply_recomputed_gate,
        recomputed_gate_ref,
        [*_GATED_SHAPES, (16,), (16,), (32, 16)],
    ),
    "attention": _make_attention_case(channels=16, hidden=5),
    "wide attention": _make_attention_case(channels=48, hidden=9),
    "widening conv": Case(CONVOLUTION, jaxscan.conv3x3, conv3x3_ref, [_IMAGES, (3, 3, 16, 20)]),
    "narrowing conv": Case(CONVOLUTION, jaxscan.conv3x3, conv3x3_ref, [_IMAGES, (3, 3, 16, 3)]),
}
