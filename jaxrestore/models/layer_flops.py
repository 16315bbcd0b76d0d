"""The multiply-adds of our layers, by the conventions of the EAMamba and PixMamba papers.

Each function takes a bound `layer`, the first argument `x` of one call and its result `y`.
"""

import math
from typing import Any

import flax.linen as nn
import jax

from jaxrestore.models.layers import BatchNorm, LayerNorm, UpConv, WeightLayer
from jaxrestore.models.pixmamba.efficient_mamba import HeadAttention
from jaxrestore.models.ssm import MultiHeadScan

# For each element of the input.
_LAYER_NORM_FLOPS = 5
_BATCH_NORM_FLOPS = 2


def _count_scan_flops(
    layer: MultiHeadScan, y: Any, flops_per_state: float, flops_per_output: float
) -> float:
    parameters = layer.variables["params"]
    projection_size = parameters["x_proj_weight"].size + parameters["dt_projs_weight"].size
    token_count = math.prod(y.shape[:2])
    recurrence_flops = y.size * (flops_per_state * layer.states + flops_per_output)
    return token_count * projection_size + recurrence_flops


def _count_head_attention_flops(layer: HeadAttention, x: Any) -> int:
    """Follows the authors' layers, which concatenate the pooled features to every token."""
    batch, length, heads, width = x.shape
    hidden = layer.variables["params"]["local_reduce"]["bias"].size
    token_flops = _LAYER_NORM_FLOPS * width + (width + 2) * hidden
    pooled_flops = 2 * width * hidden
    return batch * heads * (length * token_flops + pooled_flops)


def count_default_layer_flops(layer: nn.Module, x: Any, y: Any) -> float | None:
    """Returns the count by EAMamba's convention, or None if `layer` is not one of our layers."""
    if isinstance(layer, MultiHeadScan):
        return _count_scan_flops(layer, y, flops_per_state=9, flops_per_output=1)
    if isinstance(layer, LayerNorm):
        # The authors' other norms are not library layers, so their counter misses them.
        return _LAYER_NORM_FLOPS * x.size if layer.name == "out_norm" else 0
    if isinstance(layer, BatchNorm):
        return _BATCH_NORM_FLOPS * x.size
    if isinstance(layer, WeightLayer):
        # The weight is applied once for each input pixel of UpConv, and output pixel of the rest.
        pixels = x if isinstance(layer, UpConv) else jax.tree.leaves(y)[0]
        return math.prod(pixels.shape[:-1]) * layer.variables["params"]["weight"].size
    return None


def count_pixmamba_layer_flops(layer: nn.Module, x: Any, y: Any) -> float | None:
    """Returns the count by PixMamba's convention, or None where that is the default.

    It counts every layer norm, and fewer FLOPs for the scan.
    """
    if isinstance(layer, HeadAttention):
        return _count_head_attention_flops(layer, x)
    if isinstance(layer, MultiHeadScan):
        return _count_scan_flops(layer, y, flops_per_state=3.5, flops_per_output=2)
    if isinstance(layer, LayerNorm):
        return _LAYER_NORM_FLOPS * x.size
    return None
