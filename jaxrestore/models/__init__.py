"""The networks and their building blocks, as Flax Linen modules.

Images and feature maps have the shape (batch, height, width, channels), and images are in [0, 1].
Parameters have the names and layouts of the authors' checkpoints.
"""

from jaxrestore.architectures import Block, Compute, EAMambaConfig, EAMambaSRConfig, PixMambaConfig
from jaxrestore.models.eamamba.mambaformer import MHSSM, MambaFormer
from jaxrestore.models.eamamba.networks import EAMamba, EAMambaSR
from jaxrestore.models.layers import (
    BatchNorm,
    Conv,
    DepthwiseConv,
    LayerNorm,
    Linear,
    SplitLinear,
    shuffle,
    unshuffle,
)
from jaxrestore.models.network import Network, build
from jaxrestore.models.pixmamba.efficient_mamba import EfficientMambaBlock
from jaxrestore.models.pixmamba.network import PixMamba
from jaxrestore.models.precision import in_compute_dtype
from jaxrestore.models.scan_orders import curve
from jaxrestore.models.ssm import MultiHeadScan2D
from jaxrestore.models.stacks import run_blocks
from jaxrestore.models.types import Features, Training, Variables
from jaxrestore.plugins import ModelConfig

__all__ = [
    "MHSSM",
    "BatchNorm",
    "Block",
    "Compute",
    "Conv",
    "DepthwiseConv",
    "EAMamba",
    "EAMambaConfig",
    "EAMambaSR",
    "EAMambaSRConfig",
    "EfficientMambaBlock",
    "Features",
    "LayerNorm",
    "Linear",
    "MambaFormer",
    "ModelConfig",
    "MultiHeadScan2D",
    "Network",
    "PixMamba",
    "PixMambaConfig",
    "SplitLinear",
    "Training",
    "Variables",
    "build",
    "curve",
    "in_compute_dtype",
    "run_blocks",
    "shuffle",
    "unshuffle",
]
