"""NAFNet (Chen, Chu, Zhang and Sun, ECCV 2022): the convolutional baseline, and an example plugin.

The network is the paper's, with 36 blocks of width 32. The config follows its ablations on SIDD,
except that our psnr loss saturates at 42 dB. To load the trained weights in another command, pass
--plugin nafnet, or --plugin with the path of your copy of this file.
"""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from jaxrestore import models
from jaxrestore.config import Config, Optimizer, Schedule, Stage
from jaxrestore.config.constraints import NonNegativeInt, PositiveInt
from jaxrestore.errors import require
from jaxrestore.models import Compute, Conv, Features, Training
from jaxrestore.plugins import BlockConfig, ModelConfig, register


def apply_simple_gate(x: Features) -> Float[Array, "b h w c//2"]:
    """Multiplies the two downsamples of the channels. It replaces the activation function."""
    first, second = jnp.split(x, 2, -1)
    return first * second


class NAFBlock(nn.Module):
    """Applies a gated depthwise convolution with channel attention, and then a gated MLP."""

    expand: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Features) -> Features:
        width, hidden = x.shape[-1], self.expand * x.shape[-1]

        def apply_norm(name: str, x: Features) -> Features:
            return models.in_compute_dtype(models.LayerNorm(name=name)(x), self.compute)

        def apply_pointwise(name: str, features: int, x: Features) -> Features:
            return Conv(features, 1, bias=True, name=name)(x)

        def make_branch_scale(name: str) -> Float[Array, " c"]:
            """Initialized to zero, so that the block is initially the identity."""
            return self.param(name, nn.initializers.zeros, (width,), jnp.float32)

        y = apply_pointwise("spatial_in", hidden, apply_norm("spatial_norm", x))
        y = apply_simple_gate(models.DepthwiseConv(name="depthwise")(y))
        y *= apply_pointwise("attention", hidden // 2, y.mean((1, 2), keepdims=True))
        x += make_branch_scale("spatial_scale") * apply_pointwise("spatial_out", width, y)

        y = apply_simple_gate(apply_pointwise("channel_in", hidden, apply_norm("channel_norm", x)))
        return x + make_branch_scale("channel_scale") * apply_pointwise("channel_out", width, y)


@register("naf")
class NAFBlockConfig(BlockConfig):
    """NAFNet's block. `--model.block naf` also selects it in EAMamba."""

    expand: PositiveInt = 2
    """The width before each gate, as a multiple of the block's."""

    def build(self, compute: Compute) -> nn.Module:
        return NAFBlock(self.expand, compute)


class NAFNet(nn.Module):
    """Restores (batch, height, width, channels) images with a U-Net of `config.block`."""

    config: "NAFNetConfig"
    compute: Compute

    @nn.compact
    def __call__(self, image: Features, training: Training | None = None) -> Features:
        config = self.config

        def apply_blocks(name: str, depth: int, x: Features) -> Features:
            return models.run_blocks(name, depth, config.block, self.compute, x, training)

        x, skips = Conv(config.width, bias=True, name="input")(image), []
        for level, depth in enumerate(config.encoder):
            skips.append(apply_blocks(f"encoder{level}", depth, x))
            downsample = Conv(2 * x.shape[-1], 2, bias=True, patches=True, name=f"down{level}")
            x = downsample(skips[-1])
        x = apply_blocks("middle", config.middle, x)
        for level, depth in reversed(list(enumerate(config.decoder))):
            x = models.shuffle(Conv(2 * x.shape[-1], 1, name=f"up{level}")(x), 2)
            x = apply_blocks(f"decoder{level}", depth, x + skips[level])
        return image + Conv(config.in_channels, bias=True, name="output")(x)


@register("nafnet")
class NAFNetConfig(ModelConfig):
    """A U-Net without activation functions."""

    width: Annotated[PositiveInt, Field(multiple_of=2)] = 32
    """The number of channels at the finest level."""
    encoder: tuple[NonNegativeInt, ...] = (2, 2, 4, 8)
    """The number of blocks at each encoder level, finest first."""
    middle: NonNegativeInt = 12
    """The number of blocks in the bottleneck."""
    decoder: tuple[NonNegativeInt, ...] = (2, 2, 2, 2)
    """The number of blocks at each decoder level, finest first."""
    block: BlockConfig = NAFBlockConfig()
    in_channels: PositiveInt = 3

    output_layer = "output"

    def check(self) -> None:
        require(
            len(self.encoder) == len(self.decoder),
            f"encoder and decoder must have equal lengths, got {self.encoder} and {self.decoder}",
        )

    def build(self, compute: Compute) -> nn.Module:
        return NAFNet(self, compute)

    @property
    def multiple(self) -> int:
        return 2 ** len(self.encoder)


config = Config(
    task="denoise",
    model=NAFNetConfig(),
    loss="psnr",
    steps=200_000,
    stages=(Stage(1, crop=256, batch=32),),
    optimizer=Optimizer(lr=1e-3, betas=(0.9, 0.9), weight_decay=0, ema=None),
    schedule=Schedule(hold=0, final_lr=1e-6),
)
