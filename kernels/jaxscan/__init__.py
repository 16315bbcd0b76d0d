"""Mamba's selective scan for JAX, and the layers around it, with GPU and CPU kernels."""

from jaxscan.backends.cpu.backend import bfloat16_is_faster
from jaxscan.backends.op import CannotRunError, Implementation
from jaxscan.backends.switch import kernels_off
from jaxscan.ops.attention.api import head_attention
from jaxscan.ops.attention.reference import AttentionParameters, Dense
from jaxscan.ops.chains.api import gated_linear, norm_linear
from jaxscan.ops.chains.operands import ChannelMixer, Norm, NormLinear
from jaxscan.ops.convolution import conv3x3
from jaxscan.ops.depthwise.api import depthwise_conv3x3
from jaxscan.ops.linear import linear
from jaxscan.ops.norm.api import layer_norm
from jaxscan.ops.per_pixel.api import PerPixel
from jaxscan.ops.scan.multi_head import multi_head_scan
from jaxscan.ops.scan.selective import (
    scans_saveable,
    selective_scan,
    selective_scan_with_state,
)

__all__ = [
    "AttentionParameters",
    "CannotRunError",
    "ChannelMixer",
    "Dense",
    "Implementation",
    "Norm",
    "NormLinear",
    "PerPixel",
    "bfloat16_is_faster",
    "conv3x3",
    "depthwise_conv3x3",
    "gated_linear",
    "head_attention",
    "kernels_off",
    "layer_norm",
    "linear",
    "multi_head_scan",
    "norm_linear",
    "scans_saveable",
    "selective_scan",
    "selective_scan_with_state",
]
