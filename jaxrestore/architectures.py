"""The registered configs of the built-in networks, blocks and mixers, with their model properties.

`jaxrestore.hyperparameters` documents the networks' fields. Each config imports its Flax module in
`build`, so that loading a config does not import JAX.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from jaxrestore.config.compute import Compute
from jaxrestore.config.constraints import NON_EMPTY, PositiveFloat, PositiveInt
from jaxrestore.errors import require
from jaxrestore.hyperparameters import (
    EAMambaHyperparameters,
    EAMambaSRHyperparameters,
    HeadMerge,
    PixMambaHyperparameters,
    StateCount,
)
from jaxrestore.plugins import BlockConfig, Mixer, Tiling, TokenMixer, register

if TYPE_CHECKING:
    import flax.linen as nn

__all__ = ["Block", "Compute", "EAMambaConfig", "EAMambaSRConfig", "PixMambaConfig"]

_FLOAT32_BYTES = 4

# The terms of the memory estimates, in float32 values for each token.
_FLOATS_PER_SCANNED_CHANNEL = 4
_FLOATS_PER_HEAD = 8
_GDFN_FLOATS_PER_HIDDEN_CHANNEL = 4
_EAMAMBA_FLOATS_PER_CHANNEL = 5
_EAMAMBA_FLOATS_PER_PATCH_PIXEL = 6
_EAMAMBA_FIXED_FLOATS = 32
_PIXMAMBA_FLOATS_PER_CHANNEL = 8
_PIXMAMBA_FLOATS_PER_PIXEL_STATE = 12
_PIXMAMBA_FIXED_FLOATS = 64


class _BuiltinMixer(Mixer):
    def build(self, hidden: int, bias: bool) -> "nn.Module | None":
        from jaxrestore.models.eamamba.mixers import MIXERS

        return MIXERS[self.kind](hidden, bias)

    def estimate_activation_floats(self, hidden: int) -> float:
        return 0


@register("simple")
class SimpleMixer(_BuiltinMixer):
    """The product of two projections."""


@register("ffn")
class FeedForward(_BuiltinMixer):
    """Two projections with a GELU between them."""


@register("gdfn")
class GatedFeedForward(_BuiltinMixer):
    """Restormer's gated depthwise feed-forward network."""

    def estimate_activation_floats(self, hidden: int) -> float:
        return _GDFN_FLOATS_PER_HIDDEN_CHANNEL * hidden


@register("cca")
class ChannelAttention(_BuiltinMixer):
    """Convolutions with channel attention."""


@register("none")
class NoMixer(_BuiltinMixer):
    """Omits the channel mixer and its norm."""

    def build(self, hidden: int, bias: bool) -> None:
        return None


@register("mhssm")
class ScanTokenMixer(TokenMixer):
    """The multi-head selective scan module, which the block's fields configure."""

    def build(self, compute: Compute) -> None:
        return None


@register("mambaformer")
class Block(BlockConfig):
    """A MambaFormer block."""

    curves: Annotated[tuple[str, ...], NON_EMPTY] = ("diagonal", "2d")
    """Scan orders: 2d, diagonal, zigzag, zorder, zorder_colliding, hilbert, or a registered one."""
    directions: Literal[1, 2, 4] = 4
    """The number of heads for each curve."""
    merge: HeadMerge = "concat"
    """concat splits the channels among the heads (MHSSM); add gives each head all (2DSS)."""
    states: StateCount = 16
    """The scan's state size for each channel."""
    expand: PositiveInt = 1
    """The number of scanned channels, as a multiple of the block's width."""
    mixer: str | Mixer = "simple"
    mixer_expand: PositiveFloat = 2.0
    """The channel mixer's hidden width, as a multiple of the block's width."""
    token_mixer: TokenMixer = ScanTokenMixer()

    def as_dict(self) -> dict[str, Any]:
        """Omits the default `token_mixer`, so that releases without that field read the config."""
        fields = super().as_dict()
        if self._uses_mhssm:
            del fields["token_mixer"]
        return fields

    def build(self, compute: Compute) -> "nn.Module":
        from jaxrestore.models.eamamba.mambaformer import MambaFormer

        return MambaFormer(**vars(self), compute=compute)

    def make_shared_inputs(self, height: int, width: int) -> tuple[Any, ...]:
        from jaxrestore.models.scan_orders import make_first_directions

        if not self._uses_mhssm:
            return ()
        return (make_first_directions(self.curves, self.directions, height, width),)

    @property
    def _uses_mhssm(self) -> bool:
        return isinstance(self.token_mixer, ScanTokenMixer)

    @property
    def head_count(self) -> int:
        """The number of scan heads, over all curves."""
        return len(self.curves) * self.directions

    @property
    def expansion_factor(self) -> int:
        return self.expand * (self.head_count if self.merge == "add" else 1)

    def estimate_activation_floats(self, width: int) -> float | None:
        hidden = int(self.mixer_expand * width)
        mixer_floats = Mixer.parse(self.mixer).estimate_activation_floats(hidden)
        if mixer_floats is None or not self._uses_mhssm:
            return None
        scan_floats = _FLOATS_PER_SCANNED_CHANNEL * self.expansion_factor * width
        return scan_floats + _FLOATS_PER_HEAD * self.head_count + mixer_floats


def _estimate_eamamba_bytes(block: BlockConfig, width: int, extra_floats: int) -> int | None:
    """Returns the activation bytes for one token, or None if `block` gives no estimate."""
    block_floats = block.estimate_activation_floats(width)
    if block_floats is None:
        return None
    network_floats = _EAMAMBA_FLOATS_PER_CHANNEL * width + _EAMAMBA_FIXED_FLOATS
    return int(_FLOAT32_BYTES * (network_floats + block_floats + extra_floats))


@register("eamamba")
class EAMambaConfig(EAMambaHyperparameters):
    """EAMamba's U-Net."""

    output_layer = "output"

    block: BlockConfig = Block()

    def check(self) -> None:
        self._set_frozen_field("out_channels", self.out_channels or self.in_channels // self.views)
        require(
            self.dual_pixel or self.in_channels == self.out_channels,
            "in_channels must equal out_channels unless dual_pixel is set, got"
            f" {self.in_channels} and {self.out_channels}",
        )

    def get_derived_overrides(self, changes: Mapping[str, Any]) -> dict[str, object]:
        return {"out_channels": 0} if "in_channels" in changes else {}

    def build(self, compute: Compute) -> "nn.Module":
        from jaxrestore.models.eamamba.networks import EAMamba

        return EAMamba(self, compute)

    @property
    def multiple(self) -> int:
        return self.patch * 2 ** (len(self.depths) - 1)

    @property
    def views(self) -> int:
        view_channels, remainder = divmod(self.in_channels, 2)
        has_two_views = remainder == 0 and self.out_channels in (0, view_channels)
        return 2 if self.dual_pixel and has_two_views else 1

    @property
    def bytes_per_pixel(self) -> int | None:
        patch_pixels = self.patch**2
        image_floats = _EAMAMBA_FLOATS_PER_PATCH_PIXEL * (patch_pixels - 1)
        # The finest decoder level has twice the width, because it concatenates the skip.
        patch_bytes = _estimate_eamamba_bytes(self.block, 2 * self.width, image_floats)
        return None if patch_bytes is None else math.ceil(patch_bytes / patch_pixels)

    @property
    def min_tensor_count(self) -> int:
        return sum(self.depths) + self.refinement


@register("eamamba_sr")
class EAMambaSRConfig(EAMambaSRHyperparameters):
    """EAMamba's lightweight super-resolution network."""

    block: BlockConfig = Block(states=10, mixer_expand=1.0)

    def check(self) -> None:
        self._set_frozen_field("out_channels", self.out_channels or self.in_channels)
        require(
            self.upsampler == "staged" or self.in_channels == self.out_channels,
            "in_channels must equal out_channels for the direct upsampler, got"
            f" {self.in_channels} and {self.out_channels}",
        )

    def get_derived_overrides(self, changes: Mapping[str, Any]) -> dict[str, object]:
        resets_output = "in_channels" in changes and self.out_channels == self.in_channels
        return {"out_channels": 0} if resets_output else {}

    def build(self, compute: Compute) -> "nn.Module":
        from jaxrestore.models.eamamba.networks import EAMambaSR

        return EAMambaSR(self, compute)

    @property
    def bytes_per_pixel(self) -> int | None:
        upscaled_channels = self.width if self.upsampler == "staged" else 2 * self.out_channels
        upsampler_floats = 2 * self.scale**2 * upscaled_channels
        return _estimate_eamamba_bytes(self.block, self.width, upsampler_floats)

    @property
    def output_layer(self) -> str | None:
        return "upsample.0" if self.upsampler == "direct" else None

    @property
    def min_tensor_count(self) -> int:
        return sum(self.depths)


@register("pixmamba")
class PixMambaConfig(PixMambaHyperparameters):
    """PixMamba: EMNet on patches, plus PixNet on pixels."""

    output_layer = "output"

    def check(self) -> None:
        require(
            self.pixel_stages <= len(self.depths),
            f"pixel_stages must be at most len(depths) = {len(self.depths)},"
            f" got {self.pixel_stages}",
        )

    def build(self, compute: Compute) -> "nn.Module":
        from jaxrestore.models.pixmamba.network import PixMamba

        return PixMamba(self, compute)

    @property
    def multiple(self) -> int:
        return self.patch * 2 ** (len(self.depths) - 1)

    @property
    def tiling(self) -> Tiling:
        """Colour transfer, because the position embeddings fit only the training resolution."""
        return "colour transfer"

    @property
    def bytes_per_pixel(self) -> int:
        return _FLOAT32_BYTES * (
            _PIXMAMBA_FLOATS_PER_CHANNEL * self.width
            + _PIXMAMBA_FLOATS_PER_PIXEL_STATE * self.pixel_states
            + _PIXMAMBA_FIXED_FLOATS
        )

    @property
    def min_tensor_count(self) -> int:
        return sum(self.depths)

    def layer_flops(self, layer: "nn.Module", x: Any, y: Any) -> float | None:
        from jaxrestore.models.layer_flops import count_pixmamba_layer_flops

        return count_pixmamba_layer_flops(layer, x, y)
