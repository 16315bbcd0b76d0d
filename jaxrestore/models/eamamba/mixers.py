"""The channel mixers of EAMamba's ablation. Each preserves the shape of its input."""

import flax.linen as nn
import jax

import jaxscan
from jaxrestore.errors import require
from jaxrestore.models.layers import Conv, DepthwiseConv, SplitLinear, gelu
from jaxrestore.models.types import FeatureMap, Features


class _ChannelMixer(nn.Module):
    hidden: int
    bias: bool

    @nn.nowrap
    def _apply_pointwise(self, name: str, x: Features, features: int) -> FeatureMap:
        return Conv(features, 1, self.bias, name=name)(x)


class Simple(_ChannelMixer):
    """Projects to `hidden` channels, multiplies their two halves, and projects back."""

    @nn.nowrap
    def _make_layers(self, channels: int) -> tuple[SplitLinear, Conv]:
        require(
            self.hidden % 2 == 0,
            f"mixer_expand * width must be even for the simple mixer, got {self.hidden}",
        )
        project_in = SplitLinear(self.hidden, self.bias, as_conv=True, name="project_in")
        return project_in, Conv(channels, 1, self.bias, name="project_out")

    @nn.compact
    def get_parameters(self, norm: jaxscan.Norm) -> jaxscan.ChannelMixer:
        """Returns the parameters with which `jaxscan.gated_linear` applies it after `norm`."""
        channels = norm.weight.size
        project_in, project_out = self._make_layers(channels)
        in_weight, in_bias = project_in.get_parameters(channels)
        out_weight, out_bias = project_out.get_parameters(self.hidden // 2)
        return jaxscan.ChannelMixer(norm, in_weight, out_weight, in_bias, out_bias)

    @nn.compact
    def __call__(self, x: Features) -> Features:
        project_in, project_out = self._make_layers(x.shape[-1])
        first, second = project_in(x)
        return project_out(first * second)


class FeedForward(_ChannelMixer):
    """Projects to `hidden` channels, applies GELU, and projects back."""

    @nn.compact
    def __call__(self, x: Features) -> Features:
        hidden = gelu(self._apply_pointwise("project_in", x, self.hidden))
        return self._apply_pointwise("project_out", hidden, x.shape[-1])


class GatedFeedForward(_ChannelMixer):
    """Applies Restormer's gated depthwise feed-forward network (GDFN)."""

    @nn.compact
    def __call__(self, x: Features) -> Features:
        projected = self._apply_pointwise("project_in", x, 2 * self.hidden)
        projected = DepthwiseConv(self.bias, name="dwconv")(projected)
        gated = gelu(projected[..., : self.hidden]) * projected[..., self.hidden :]
        return self._apply_pointwise("project_out", gated, x.shape[-1])


class ChannelAttention(_ChannelMixer):
    """Applies convolutions with squeeze-and-excitation attention. It ignores `hidden`."""

    @nn.compact
    def __call__(self, x: Features) -> Features:
        channels = x.shape[-1]
        x = DepthwiseConv(self.bias, name="conv2")(self._apply_pointwise("conv1", x, channels))
        pooled = x.mean((1, 2), keepdims=True)
        squeezed = jax.nn.relu(self._apply_pointwise("ca.1", pooled, channels))
        attention = jax.nn.sigmoid(self._apply_pointwise("ca.3", squeezed, channels))
        return self._apply_pointwise("conv3", x * attention, channels)


MIXERS: dict[str, type[_ChannelMixer]] = {
    "simple": Simple,
    "ffn": FeedForward,
    "gdfn": GatedFeedForward,
    "cca": ChannelAttention,
}
