"""Convolutions, linear layers and norms, with PyTorch's parameter layouts and initializers.

A layer's `get_parameters` creates its parameters without applying them, for a fused jaxscan op.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, PRNGKeyArray

import jaxscan
from jaxrestore.errors import require
from jaxrestore.models.types import FeatureMap, Features, Training

NORM_EPSILON = 1e-5
"""Added to the variance in every norm."""

_BATCH_NORM_DECAY = 0.9
_BATCH_NORM_MOMENTUM = 0.1

# Every initializer names its dtype, because JAX_ENABLE_X64 makes the default float64.
ones = nn.initializers.constant(1, jnp.float32)
zeros = nn.initializers.constant(0, jnp.float32)


def make_uniform_initializer(fan_in: int) -> jax.nn.initializers.Initializer:
    """Returns PyTorch's default initializer, which is uniform within ±1 / sqrt(fan_in)."""
    bound = fan_in**-0.5

    def initialize(key: PRNGKeyArray, shape: tuple[int, ...], *_: object) -> Array:
        return jax.random.uniform(key, shape, jnp.float32, -bound, bound)

    return initialize  # type: ignore[return-value]


def gelu(x: Array) -> Array:
    """Computes the exact GELU, which is PyTorch's default."""
    return jax.nn.gelu(x, approximate=False)


def shuffle(x: Float[Array, "b h w c"], s: int) -> Float[Array, "b h*{s} w*{s} c//{s}**2"]:
    """Moves channels into s x s blocks of pixels, in the order of PyTorch's PixelShuffle."""
    return rearrange(x, "b h w (c i j) -> b (h i) (w j) c", i=s, j=s)


def unshuffle(x: Float[Array, "b h w c"], s: int) -> Float[Array, "b h//{s} w//{s} c*{s}**2"]:
    """Moves s x s blocks of pixels into channels. It is the inverse of `shuffle`."""
    return rearrange(x, "b (h i) (w j) c -> b h w (c i j)", i=s, j=s)


class WeightLayer(nn.Module):
    """The base class of layers with a parameter `weight` and an optional parameter `bias`.

    As in PyTorch, the fan-in is the product of all the weight's axes but the first.
    """

    @nn.nowrap
    def make_weight(self, *shape: int) -> Array:
        """Declares and returns the parameter `weight`, of `shape`."""
        return self.param("weight", make_uniform_initializer(math.prod(shape[1:])), shape)

    @nn.nowrap
    def make_bias(self, weight: Array, features: int) -> Array:
        """Declares and returns the parameter `bias`, of shape (features,), for `weight`."""
        fan_in = math.prod(weight.shape[1:])
        return self.param("bias", make_uniform_initializer(fan_in), (features,))


class Linear(WeightLayer):
    """Applies a linear map to the last axis.

    Attributes:
        features: The number of output channels.
        bias: Whether to add a bias.
        std: If given, the weight is initialized from a normal distribution with this standard
            deviation, and the bias to zero.
    """

    features: int
    bias: bool = False
    std: float | None = None

    @nn.compact
    def get_parameters(self, in_features: int) -> tuple[Array, Array | None]:
        """Returns the (features, in_features) weight, and the bias or None."""
        weight_init = bias_init = make_uniform_initializer(in_features)
        if self.std:
            weight_init, bias_init = nn.initializers.normal(self.std, jnp.float32), zeros
        weight = self.param("weight", weight_init, (self.features, in_features))
        bias = self.param("bias", bias_init, (self.features,)) if self.bias else None
        return weight, bias

    def __call__(self, x: Float[Array, "... in_features"]) -> Float[Array, "... features"]:
        weight, bias = self.get_parameters(x.shape[-1])
        y: Array = jaxscan.linear(x, weight)
        return y if bias is None else y + bias.astype(y.dtype)


class Conv(WeightLayer):
    """Applies a 1x1 convolution, a zero-padded 3x3 convolution, or a patch embedding.

    Attributes:
        features: The number of output channels.
        size: The kernel's height and width. Without `patches`, a call raises `InputError` unless
            it is 1 or 3.
        bias: Whether to add a bias.
        patches: Use a stride of `size` and no padding.
        dtype: The dtype of the product's operands, by default the input's. The result always has
            the input's dtype.
    """

    features: int
    size: int = 3
    bias: bool = False
    patches: bool = False
    dtype: Any = None

    @nn.compact
    def get_parameters(self, in_features: int) -> tuple[Array, Array | None]:
        """Returns the (features, in_features * size**2) weight, and the bias or None."""
        weight = self.make_weight(self.features, in_features, self.size, self.size)
        weight = weight.reshape(self.features, -1)
        return weight, self.make_bias(weight, self.features) if self.bias else None

    def __call__(self, x: Features) -> FeatureMap:
        require(
            self.patches or self.size in (1, 3),
            f"Conv.size must be 1 or 3 unless patches is set, got {self.size}",
        )
        weight, bias = self.get_parameters(x.shape[-1])
        inputs: Any = unshuffle(x, self.size) if self.patches else x
        ops: Any = jaxscan
        if self.dtype is not None:
            # One lazy expression, so that neither cast is a separate pass over memory.
            ops, inputs = jaxscan.PerPixel, jaxscan.PerPixel.of(inputs).astype(self.dtype)
        if self.size == 1 or self.patches:
            y = ops.linear(inputs, weight)
        else:
            y = ops.conv3x3(inputs, rearrange(weight, "o (i h w) -> h w i o", h=3, w=3))
        if bias is not None:
            y = y + bias.astype(y.dtype)
        return y if self.dtype is None else y.astype(x.dtype).evaluate()


class DepthwiseConv(WeightLayer):
    """Applies a zero-padded 3x3 convolution to each channel separately.

    Attributes:
        bias: Whether to add a bias.
        silu: Whether to apply SiLU to the result, in the same kernel.
    """

    bias: bool = True
    silu: bool = False

    @nn.compact
    def __call__(self, x: Features) -> Features:
        channels = x.shape[-1]
        weight = self.make_weight(channels, 1, 3, 3)
        bias = self.make_bias(weight, channels) if self.bias else None
        taps = rearrange(weight, "c 1 h w -> h w c")
        y: Features = jaxscan.depthwise_conv3x3(x, taps, bias, silu=self.silu)
        return y


class SplitLinear(WeightLayer):
    """Applies a linear map, and returns the two halves of its output channels.

    Each half is a separate product, which avoids the copy that a split would make.

    Attributes:
        features: The number of output channels of both halves together.
        bias: Whether to add a bias.
        as_conv: Store the weight with the shape of a 1x1 convolution's.
        std: If given, the weight is initialized from a normal distribution with this standard
            deviation.
    """

    features: int
    bias: bool = False
    as_conv: bool = False
    std: float | None = None

    @nn.compact
    def get_parameters(self, in_features: int) -> tuple[Array, Array | None]:
        """Returns the (features, in_features) weight, and the bias or None."""
        matrix_shape = self.features, in_features
        stored_shape = (*matrix_shape, 1, 1) if self.as_conv else matrix_shape
        if self.std:
            normal = nn.initializers.normal(self.std, jnp.float32)
            weight = self.param("weight", normal, stored_shape)
        else:
            weight = self.make_weight(*stored_shape)
        matrix = weight.reshape(matrix_shape)
        return matrix, self.make_bias(weight, self.features) if self.bias else None

    def __call__(self, x: Features) -> tuple[FeatureMap, FeatureMap]:
        weight, bias = self.get_parameters(x.shape[-1])
        first, second = (jaxscan.linear(x, half, x_is_shared=True) for half in jnp.split(weight, 2))
        if bias is None:
            return first, second
        first_bias, second_bias = jnp.split(bias.astype(x.dtype), 2)
        return first + first_bias, second + second_bias


class UpConv(WeightLayer):
    """Applies a 2x2 transposed convolution with stride 2, a bias and `features` outputs."""

    features: int

    @nn.compact
    def __call__(self, x: Features) -> Float[Array, "b 2*h 2*w features"]:
        in_features = x.shape[-1]
        weight = self.make_weight(in_features, self.features, 2, 2)
        y = shuffle(jaxscan.linear(x, weight.reshape(in_features, -1).T), 2)
        return y + self.make_bias(weight, self.features).astype(y.dtype)


class LayerNorm(nn.Module):
    """Normalizes the last axis in float32, and multiplies by SiLU(gate) if `gate` is given.

    Attributes:
        bias: False selects Restormer's bias-free norm. It does not subtract the mean, but still
            divides by the standard deviation about the mean.
        on_stream: Whether the input is the residual stream of `run_blocks`. It is passed to
            `jaxscan.layer_norm` as `x_is_aligned`.
    """

    bias: bool = True
    on_stream: bool = False

    @nn.compact
    def get_parameters(self, x: Float[Array, "*pixels c"]) -> jaxscan.Norm:
        """Returns the (c,) weight and bias that normalize `x`."""
        weight = self.param("weight", ones, x.shape[-1:])
        bias = self.param("bias", zeros, weight.shape) if self.bias else None
        return jaxscan.Norm(weight, bias)

    def __call__(
        self, x: Float[Array, "*pixels c"], gate: Float[Array, "*pixels c"] | None = None
    ) -> Float[Array, "*pixels c"]:
        weight, bias = self.get_parameters(x)
        y: Array = jaxscan.layer_norm(
            x,
            weight,
            bias,
            gate,
            epsilon=NORM_EPSILON,
            dtype=jnp.float32,
            x_is_aligned=self.on_stream,
        )
        return y


class BatchNorm(nn.Module):
    """Normalizes each channel in float32, as PyTorch's BatchNorm2d does.

    With `training`, the statistics cover the samples of all devices, except padding samples, and
    update the collection "batch_stats". With None, the running statistics are used.
    """

    @nn.compact
    def __call__(self, x: Features, training: Training | None) -> Features:
        x = x.astype(jnp.float32)
        batch, height, width, channels = x.shape
        shape = (channels,)
        running_mean = self.variable("batch_stats", "running_mean", jnp.zeros, shape, x.dtype)
        running_var = self.variable("batch_stats", "running_var", jnp.ones, shape, x.dtype)
        batch_count = self.variable("batch_stats", "num_batches_tracked", jnp.zeros, (), jnp.int32)
        mean, variance = running_mean.value, running_var.value
        if training is not None:

            def sum_samples(values: Float[Array, "b c"]) -> Float[Array, " c"]:
                local_sum = (training.sample_mask[:, None].astype(x.dtype) * values).sum(0)
                return jax.lax.psum(local_sum, training.axis) if training.axis else local_sum

            pixel_count = sum_samples(jnp.full((batch, 1), height * width, jnp.float32))
            mean = sum_samples(x.sum((1, 2))) / pixel_count
            variance = sum_samples(jnp.square(x - mean).sum((1, 2))) / pixel_count
            if not self.is_initializing():
                unbiased_variance = variance * pixel_count / jnp.maximum(pixel_count - 1, 1)
                for running, value in (running_mean, mean), (running_var, unbiased_variance):
                    running.value = _BATCH_NORM_DECAY * running.value + _BATCH_NORM_MOMENTUM * value
                batch_count.value += 1
        weight = self.param("weight", ones, shape)
        bias: Array = self.param("bias", zeros, shape)
        return (x - mean) * (jax.lax.rsqrt(variance + NORM_EPSILON) * weight) + bias
