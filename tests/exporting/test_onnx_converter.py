"""Each conversion rule agrees with JAX, for an input whose first three sizes are symbolic."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscan
from jaxrestore.errors import InputError
from jaxrestore.exporting.onnx_converter.graph import Graph
from jaxrestore.exporting.onnx_converter.interpreter import convert_jaxpr
from jaxrestore.exporting.onnx_converter.serialization import make_model
from jaxrestore.models.scan_orders import make_scan_orders
from tests.exporting.helpers import make_session


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def convert_function(function):
    graph = Graph()
    shape = jax.export.symbolic_shape("b, h, w, 4", constraints=["h >= 4", "w >= 4"])
    x = graph.add_input(shape, np.dtype(np.float32))
    for axis, name in enumerate("bhw"):
        graph.dimension_variables[name] = graph.add("Shape", x, start=axis, end=axis + 1)
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, np.float32))
    return make_model(graph, x, *convert_jaxpr(graph, jaxpr, [x]))


def quantize(x):
    return (x * 1000).astype(jnp.int32)


def mix_bits(x):
    signed, unsigned = quantize(x), quantize(x).astype(jnp.uint32)
    hashed = (unsigned * np.uint32(2654435761) ^ ~unsigned << 7) >> 20
    return hashed.astype(jnp.int32) + (signed >> 2) + (signed << 3 | signed & 5)


def scan_rows(x, reverse):
    def advance(state, row):
        return 0.5 * state + row, state

    last, states = jax.lax.scan(advance, x[:, 0], x.swapaxes(0, 1), reverse=reverse)
    return states + last


def scan_heads(x, input_heads):
    batch, height, width, _ = x.shape
    orders = make_scan_orders(["diagonal"], [0, 3], height, width)
    tokens, d = x.reshape(batch, height * width, input_heads, -1), 4 // input_heads
    projections = 0.3 * sample_normal(2, 7, d), sample_normal(2, d, 1)
    dt_bias = np.linspace(-8, 30, 2 * d, dtype=np.float32).reshape(2, d)
    A, D = -np.exp(sample_normal(2, d, 3)), sample_normal(2, d)
    y = jaxscan.multi_head_scan(
        tokens, *orders, *projections, dt_bias, A, D, implementation="reference"
    )
    return y / 100


def convolve(x, **options):
    weight = sample_normal(3, 2, 2, 6)
    numbers = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, weight, dimension_numbers=numbers, feature_group_count=2, **options
    )


FUNCTIONS = {
    "identity": lambda x: x,
    "activations": lambda x: (
        nn.gelu(x) + nn.gelu(x, False) + nn.elu(x) + nn.softplus(x) + nn.relu6(x) + nn.softmax(x)
    ),
    "arithmetic": lambda x: (
        jnp.sin(x) ** 3 + jnp.cos(x) * jnp.arctan(x) + abs(x) ** 0.7 + jax.lax.clamp(0.0, x, 1.0)
    ),
    "rounding": lambda x: jnp.round(x) + jnp.floor(x) * jnp.ceil(x) + x % 0.75,
    "integer_division": lambda x: quantize(x) // 7 + quantize(x) % 7,
    "bitwise": mix_bits,
    "boolean": lambda x: jnp.where(x > 0, (x > 1).any(1, keepdims=True), (x > -1).all()) * 1.0,
    "reductions": lambda x: x.prod(3) + x.min(3) + x.max(3) + x.var((1, 2, 3), keepdims=True)[0],
    "cumsum": lambda x: jax.lax.cumsum(x, 1, reverse=True) + x.cumsum(2),
    "stable_sort": lambda x: jnp.argsort(jnp.round(x), 2),
    "einsum": lambda x: jnp.einsum("bhwc,bvwc->vbh", x, x),
    "slices": lambda x: jnp.tile(x[:, 1:][:, :, ::-1][..., ::2], (1, 1, 1, 2)),
    "stack": lambda x: jnp.stack(jnp.unstack(x, axis=3)[::-1], 1),
    "pad": lambda x: jnp.pad(jnp.pad(x, ((0, 0), (1, 2), (0, 1), (0, 0)), "edge"), 1),
    "dynamic_slice": lambda x: jax.lax.dynamic_slice_in_dim(x, quantize(abs(x).max()), 2, 1),
    "take_with_fill": lambda x: jnp.take(x, np.array([[3, 9], [-1, 0]]), 3, fill_value=5),
    "take_along_axis": lambda x: jnp.take_along_axis(x, jnp.argsort(-x, 2), 2),
    "separated_indices": lambda x: x[:, np.array([2, 0]), :, np.array([1, 3])],
    "strided_convolution": lambda x: convolve(x, window_strides=(2, 2), padding="SAME"),
    "dilated_convolution": lambda x: convolve(
        x, window_strides=(1, 1), padding="SAME", rhs_dilation=(2, 1)
    ),
    "pooling": lambda x: nn.avg_pool(x, (2, 2), (2, 2)) + nn.max_pool(x, (2, 2), (2, 2)),
    "resize": lambda x: jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 9, 4), "bilinear"),
    "cond": lambda x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "platform": lambda x: jax.lax.platform_dependent(x, cuda=jnp.sin, default=jnp.cos),
    "scan": lambda x: scan_rows(x, reverse=False),
    "reversed_scan": lambda x: scan_rows(x, reverse=True),
    "counted_loop": lambda x: jax.lax.fori_loop(0, 100, lambda _, y: jnp.cos(y) + x / 9, x),
    "remat": jax.checkpoint(jnp.tanh),
    "depthwise": lambda x: jaxscan.depthwise_conv3x3(x, sample_normal(3, 3, 4)),
    "layer_norm": lambda x: jaxscan.layer_norm(x, sample_normal(4), sample_normal(4)) * 2 + 1,
    "bias_free_norm": lambda x: jaxscan.layer_norm(x, sample_normal(4), None),
    "split_heads": lambda x: scan_heads(x, input_heads=2),
    "shared_head": lambda x: scan_heads(x, input_heads=1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_converted_function_agrees_with_jax(name):
    function, x = FUNCTIONS[name], sample_normal(2, 5, 7, 4)
    with jaxscan.kernels_off():
        expected = jax.jit(function)(x)
        actual = make_session(convert_function(function))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax.lax.lgamma, "the JAX operation lgamma"),
        (lambda x: jax.lax.while_loop(lambda y: y.max() > 1, jnp.sin, x), "operation while"),
        (lambda x: x.astype(jnp.bfloat16), "dtype bfloat16"),
        (lambda x: jax.lax.pad(x, 0.0, [(0, 0, 1)] * 4), "pad with interior padding"),
        (lambda x: x.at[np.array([0])].set(1), "scatter with mode=FILL_OR_DROP"),
    ],
)
def test_unsupported_operation_is_named(function, message):
    with pytest.raises(InputError, match=message):
        convert_function(function)
