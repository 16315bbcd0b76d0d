"""PixMamba's Efficient Mamba Block."""

import functools

import flax.linen as nn
from jaxtyping import Array, Float

import jaxscan
from jaxrestore.config.compute import Compute
from jaxrestore.errors import require
from jaxrestore.models.layers import NORM_EPSILON, DepthwiseConv, LayerNorm, Linear
from jaxrestore.models.pixmamba.drop_path import BranchScale
from jaxrestore.models.precision import get_compute_dtype
from jaxrestore.models.projection import project_block_input
from jaxrestore.models.scan_orders import make_scan_orders
from jaxrestore.models.ssm import Heads, MultiHeadScan
from jaxrestore.models.types import Features, Training

EXPANSION_FACTOR = 2
"""The ratio of the block's scanned channels to its input's."""

NormalLinear = functools.partial(Linear, std=0.02)
"""`Linear` with PixMamba's initialization."""

_ATTENTION_REDUCTION = 5
_DIRECTIONS = (0, 2, 1, 3)
"""Row-major order, column-major order, and then the reverse of each."""


class HeadAttention(nn.Module):
    """Weights each head by spatial and channel attention, and sums the heads.

    All heads share the parameters.
    """

    @nn.compact
    def __call__(self, y: Heads) -> Float[Array, "b l d"]:
        channels = y.shape[-1]
        hidden = max(1, channels // _ATTENTION_REDUCTION)

        def make_dense(name: str, in_features: int, features: int) -> jaxscan.Dense:
            weight, bias = NormalLinear(features, bias=True, name=name).get_parameters(in_features)
            assert bias is not None
            return jaxscan.Dense(weight, bias)

        parameters = jaxscan.AttentionParameters(
            LayerNorm(name="norm").get_parameters(y),
            make_dense("global_reduce", channels, hidden),
            make_dense("local_reduce", channels, hidden),
            make_dense("channel_select", hidden, channels),
            make_dense("spatial_select", 2 * hidden, 1),
        )
        merged: Array = jaxscan.head_attention(y, parameters)
        return merged


class EfficientMambaBlock(nn.Module):
    """Applies PixMamba's block, which adds a scan of norm(x) along rows and columns to x.

    The defaults are those of the published network's patch branch.

    Attributes:
        directions: 2 scans the rows and the columns, and 4 also scans both in reverse.
        states: The scan's state size for each channel.
        gate: Whether to multiply the scan's output by a SiLU gate.
        attention: Whether to weight the directions by attention before they are summed.
        compute: The precision and the scan's implementation.
    """

    directions: int = 2
    states: int = 16
    gate: bool = False
    attention: bool = True
    compute: Compute = Compute()

    @nn.compact
    def __call__(
        self, x: Features, branch_scale: BranchScale | None = None, training: Training | None = None
    ) -> Features:
        """Returns an array with the shape of `x`, which is (batch, height, width, channels).

        Args:
            x: The residual stream.
            branch_scale: The (batch, 1, 1, 1) factor of the residual branch, for drop path.
            training: None for inference. The result is the same either way, but the gradient is
                faster with a `Training`.

        Raises:
            InputError: If `directions` is not 2 or 4.
        """
        require(self.directions in (2, 4), f"directions must be 2 or 4, got {self.directions}")
        batch, height, width, channels = x.shape
        inner, prefix = EXPANSION_FACTOR * channels, "self_attention"
        norm = LayerNorm(name="ln_1").get_parameters(x)
        in_proj = NormalLinear(2 * inner if self.gate else inner, name=f"{prefix}.in_proj")
        in_weight, _ = in_proj.get_parameters(channels)
        gate_weight = in_weight[inner:] if self.gate else None
        residual, values, gate = project_block_input(
            x, norm, in_weight[:inner], gate_weight, self.compute, training
        )
        values = DepthwiseConv(silu=True, name=f"{prefix}.conv2d")(values)
        orders = make_scan_orders(["2d"], _DIRECTIONS[: self.directions], height, width)
        scan = MultiHeadScan(channels, self.states, self.compute, name=prefix)
        heads = scan(values.reshape(batch, -1, 1, inner), orders)
        y = HeadAttention(name=f"{prefix}.attn")(heads) if self.attention else heads.sum(2)
        y = y.reshape(values.shape)
        out_norm = LayerNorm(name=f"{prefix}.out_norm").get_parameters(y)
        out_weight, _ = NormalLinear(channels, name=f"{prefix}.out_proj").get_parameters(inner)
        output: Features = jaxscan.gated_linear(
            y,
            out_norm,
            out_weight,
            residual if branch_scale is None else None,
            gate=gate,
            dtype=get_compute_dtype(self.compute),
            epsilon=NORM_EPSILON,
        )
        return output if branch_scale is None else residual + branch_scale * output
