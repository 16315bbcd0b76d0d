"""PixMamba's convolutional blocks."""

import flax.linen as nn
import jax

from jaxrestore.config.compute import Compute
from jaxrestore.models.layers import BatchNorm, Conv, LayerNorm
from jaxrestore.models.precision import in_compute_dtype
from jaxrestore.models.types import FeatureMap, Features, Training


class ResBlock(nn.Module):
    """Computes the residual branch of the U-Net baseline: a norm and two 3x3 convolutions.

    The design is ours, because the authors did not release theirs.
    """

    compute: Compute

    @nn.compact
    def __call__(self, x: Features) -> Features:
        x = in_compute_dtype(LayerNorm(name="ln_1")(x), self.compute)
        x = jax.nn.relu(Conv(x.shape[-1], bias=True, name="conv1")(x))
        return Conv(x.shape[-1], bias=True, name="conv2")(x)


class DoubleConv(nn.Module):
    """Applies a 3x3 convolution to `features` channels, a batch norm and ReLU, twice."""

    features: int

    @nn.compact
    def __call__(self, x: Features, training: Training | None) -> FeatureMap:
        for index in (0, 3):  # The convolutions' indices in the authors' nn.Sequential.
            x = Conv(self.features, name=f"double_conv.{index}")(x)
            x = jax.nn.relu(BatchNorm(name=f"double_conv.{index + 1}")(x, training))
        return x
