"""A plugin file that registers one component of each kind, and is also a training config."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from jaxrestore import models
from jaxrestore.config import Degradation, Optimizer, Stage, Validation, load_config
from jaxrestore.plugins import (
    BlockConfig,
    DegradationStep,
    Loss,
    Metric,
    Mixer,
    ModelConfig,
    register,
)


class SmallConvNet(nn.Module):
    width: int

    @nn.compact
    def __call__(self, image, training=None):
        x = nn.Conv(self.width, (3, 3))(image)
        x = nn.BatchNorm(training is None, axis_name=training and training.axis, momentum=0.5)(x)
        x = nn.Dropout(0.1, deterministic=training is None)(nn.relu(x))
        x = nn.Conv(self.width, (1, 1))(x)
        return image + nn.Conv(image.shape[-1], (3, 3), name="last")(x)


@register("small_conv_net")
class SmallConvNetConfig(ModelConfig):
    width: int = 8
    in_channels: int = 3
    output_layer = "last"

    def build(self, compute):
        return SmallConvNet(self.width)


@register("dense")
class DenseBlock(BlockConfig):
    hidden: int = 4

    def build(self, compute):
        return nn.Sequential([nn.Dense(self.hidden), nn.tanh, nn.Dense(16)])


class SwiGLU(nn.Module):
    hidden: int
    sharpness: float

    @nn.compact
    def __call__(self, x):
        gate, value = jnp.split(nn.Dense(2 * self.hidden)(x), 2, -1)
        return nn.Dense(x.shape[-1])(nn.silu(self.sharpness * gate) * value)


@register("gated")
class SwiGLUConfig(Mixer):
    sharpness: float = 1.0

    def build(self, hidden, bias):
        return SwiGLU(hidden, self.sharpness)


@models.curve
def serpent(rows, columns):
    return rows * columns.shape[1] + jnp.where(rows % 2, columns[:, ::-1], columns)


@register("cosine")
class Cosine(Loss):
    """It is NaN for the all-zero samples that pad a batch."""

    power: float = 1.0

    def __call__(self, output, target):
        cosine = jnp.vdot(output, target) / jnp.linalg.norm(output) / jnp.linalg.norm(target)
        return 1 - cosine**self.power


@register("stripes")
class Stripes(DegradationStep):
    strength: float = 0.1

    def __call__(self, image, rng):
        image += rng.normal(0, self.strength, (len(image), 1, 1))
        return image


@register("worst")
class WorstRowError(Metric):
    scale: float = 1.0
    higher_is_better = False

    def __call__(self, output, target):
        return self.scale * np.abs(output - target).mean((1, 2)).max()


config = load_config("demo").changed(
    {
        "model": SmallConvNetConfig(),
        "loss": ("l1", Cosine(weight=0.5)),
        "data.degradation": Degradation(extra=("stripes",)),
        "optimizer": Optimizer("muon", lr=1e-2, ema=None),
        "steps": 30,
        "stages": (Stage(1, crop=16, batch=5),),
        "validation": Validation(every=10, crop=32, metrics=("worst",), best=("worst",)),
        "checkpoint_every": 10,
    }
)
