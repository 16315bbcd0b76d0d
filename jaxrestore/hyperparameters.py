"""The fields of the built-in networks' configs. The defaults are those of the published models.

The Flax modules in `jaxrestore.models` read these fields. `jaxrestore.architectures` derives the
registered configs from them and builds those modules, so the imports run in one direction.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from jaxrestore.config.constraints import NON_EMPTY, FractionBelowOne, NonNegativeInt, PositiveInt
from jaxrestore.plugins import BlockConfig, ModelConfig

StateCount = Annotated[int, Field(ge=1, le=256)]
HeadMerge = Literal["concat", "add"]

_UNET_LEVEL_COUNT = Field(min_length=2, max_length=12)


@dataclass(frozen=True)
class EAMambaHyperparameters(ModelConfig):
    """The fields of `EAMambaConfig`, which also gives `block` its default."""

    width: Annotated[PositiveInt, Field(multiple_of=2)] = 64
    """The number of channels at the finest level."""
    depths: Annotated[tuple[NonNegativeInt, ...], _UNET_LEVEL_COUNT] = (4, 6, 6, 7)
    """The number of blocks at each level, finest first. The last level is the bottleneck."""
    refinement: NonNegativeInt = 2
    """The number of blocks after the decoder."""
    block: BlockConfig = BlockConfig()
    in_channels: PositiveInt = 3
    out_channels: NonNegativeInt = 0
    """By default, the channel count of one input image."""
    patch: PositiveInt = 1
    """Pixel-unshuffle the input by this factor, and pixel-shuffle the output."""
    dual_pixel: bool = False
    """Take a left and a right view (6 channels), and omit the skip from the input image."""


@dataclass(frozen=True)
class EAMambaSRHyperparameters(ModelConfig):
    """The fields of `EAMambaSRConfig`, which also gives `block` its default."""

    scale: Literal[2, 3, 4] = 2
    """The upscaling factor."""
    width: PositiveInt = 64
    """The number of channels in every block."""
    depths: Annotated[tuple[PositiveInt, ...], NON_EMPTY] = (4, 4, 4, 4)
    """The number of blocks in each residual group."""
    block: BlockConfig = BlockConfig()
    upsampler: Literal["staged", "direct"] = "staged"
    """direct is far cheaper: one convolution, which predicts the residual of bicubic upscaling."""
    in_channels: PositiveInt = 3
    out_channels: NonNegativeInt = 0
    """By default, the channel count of one input image."""


@dataclass(frozen=True)
class PixMambaHyperparameters(ModelConfig):
    """The fields of `PixMambaConfig`."""

    width: Annotated[int, Field(ge=8)] = 128
    """The number of channels at the finest level. The pixel branch has width // 8."""
    depths: Annotated[tuple[PositiveInt, ...], _UNET_LEVEL_COUNT] = (1, 1, 1)
    """The number of blocks at each level, finest first."""
    patch: PositiveInt = 4
    """The height and width of a patch, in pixels."""
    states: StateCount = 16
    """The scan's state size in the patch branch."""
    drop_path: FractionBelowOne = 0.1
    """The drop rate of the deepest block. It increases linearly with depth, from zero."""
    block: Literal["mamba", "resblock"] = "mamba"
    """resblock is the convolutional U-Net baseline."""
    directions: Literal[2, 4] = 2
    """The number of scan directions in the patch branch."""
    attention: bool = True
    """Reweight each direction by spatial and channel attention before they are summed."""
    gate: bool = False
    """Multiply each scan's output by a SiLU gate."""
    upsampler: Literal["mamba", "conv"] = "mamba"
    """mamba is the Mamba Upsampling Block (MUB)."""
    position: bool = True
    """Add a learned position embedding to the patches."""
    input_skip: bool = False
    """Add the input image to the output."""
    pixel_branch: bool = True
    """Add the output of PixNet, the branch on single pixels."""
    pixel_stages: NonNegativeInt = 2
    """The number of levels in `depths` that the pixel branch repeats."""
    pixel_states: StateCount = 12
    """The scan's state size in the pixel branch."""
    pixel_directions: Literal[2, 4] = 4
    """The number of scan directions in the pixel branch."""
    pixel_position: bool = True
    """Add the block-wise positional embedding (BPE) to the pixels."""
    haze_threshold: FractionBelowOne | None = None
    """For dehazing: an image whose darkest value is below this may be clear, so a restorer limits
    its correction to a root mean square of 0.03. The limit rises above this value."""
