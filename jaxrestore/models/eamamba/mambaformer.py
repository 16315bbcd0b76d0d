"""EAMamba's block: the multi-head selective scan module (MHSSM), then a channel mixer."""

import flax.linen as nn
from jaxtyping import Array

import jaxscan
from jaxrestore.config.compute import Compute
from jaxrestore.errors import require
from jaxrestore.hyperparameters import HeadMerge
from jaxrestore.models.eamamba import mixers
from jaxrestore.models.layers import NORM_EPSILON, DepthwiseConv, LayerNorm, Linear, SplitLinear
from jaxrestore.models.precision import get_compute_dtype, in_compute_dtype
from jaxrestore.models.projection import project_block_input
from jaxrestore.models.scan_orders import ScanOrders, make_first_directions
from jaxrestore.models.ssm import MultiHeadScan, scan_feature_map
from jaxrestore.models.types import Features, Training, call_with_training
from jaxrestore.plugins import Mixer, TokenMixer


class MHSSM(nn.Module):
    """Applies EAMamba's token mixer, the multi-head selective scan module.

    It computes out_proj(out_norm(scan(silu(conv(values)))) * silu(gate)), where `values` and
    `gate` are the two halves of in_proj(x). The attributes are those of `MambaFormer`.
    """

    curves: tuple[str, ...] = ("diagonal", "2d")
    directions: int = 4
    merge: HeadMerge = "concat"
    states: int = 16
    expand: int = 1
    compute: Compute = Compute()

    @nn.compact
    def __call__(
        self,
        x: Features,
        orders: ScanOrders | None = None,
        training: Training | None = None,
        *,
        pre_norm: jaxscan.Norm | None = None,
        channel_mixer: jaxscan.ChannelMixer | None = None,
    ) -> Features:
        """Returns MHSSM(x), with the shape and dtype of `x`.

        Args:
            x: (batch, height, width, channels).
            orders: The scan orders for the size of `x`, if several blocks share them.
            training: None for inference. It affects only the speed, and only with `pre_norm`.
            pre_norm: If given, the result is x + MHSSM(pre_norm(x)). The norm and the residual
                connection are fused with the projections, as `MambaFormer` needs them.
            channel_mixer: A residual channel mixer to fuse with the output projection. It
                requires `pre_norm`.

        Raises:
            InputError: If a curve is unknown, `x` has fewer channels than there are heads, or
                `channel_mixer` is given without `pre_norm`.
        """
        require(
            channel_mixer is None or pre_norm is not None,
            "channel_mixer requires pre_norm, got pre_norm=None",
        )
        _, height, width, channels = x.shape
        inner = self.expand * channels
        if orders is None:
            orders = make_first_directions(self.curves, self.directions, height, width)
        in_proj = SplitLinear(2 * inner, name="in_proj")
        gate: Array | jaxscan.NormLinear | None
        if pre_norm is None:
            residual = None
            values, gate = in_proj(in_compute_dtype(x, self.compute))
        else:
            in_weight, _ = in_proj.get_parameters(channels)
            residual, values, gate = project_block_input(
                x, pre_norm, in_weight[:inner], in_weight[inner:], self.compute, training
            )
        values = DepthwiseConv(silu=True, name="conv")(values)
        scan = MultiHeadScan(channels, self.states, self.compute, name="~")
        y = scan_feature_map(scan, values, orders, self.merge)
        out_norm = LayerNorm(name="out_norm").get_parameters(y)
        out_weight, _ = Linear(channels, name="out_proj").get_parameters(inner)
        output: Features = jaxscan.gated_linear(
            y,
            out_norm,
            out_weight,
            residual,
            gate=gate,
            mixer=channel_mixer,
            dtype=get_compute_dtype(self.compute),
            epsilon=NORM_EPSILON,
        )
        return output.astype(x.dtype)


class MambaFormer(nn.Module):
    """Applies EAMamba's block: x += MHSSM(norm(x)), and then x += mixer(norm(x)).

    The defaults are those of the published block, and of `Block`, which is its validated config.

    Attributes:
        curves: The names of the scan orders.
        directions: The number of heads for each curve: 1, 2 or 4.
        merge: "concat" partitions the channels among the heads. With "add" each head scans all
            channels, and the outputs are summed.
        states: The scan's state size for each channel.
        expand: The number of scanned channels, as a multiple of the input's.
        mixer: The channel mixer's config or registered name.
        mixer_expand: The channel mixer's hidden width, as a multiple of the input's channels.
        bias: Whether the channel mixer has biases.
        norm_bias: False selects the bias-free layer norm.
        compute: The precision and the scan's implementation.
        token_mixer: A module, or the config of one, that replaces MHSSM. It receives norm(x) in
            the compute dtype, and returns the same shape. `curves`, `directions`, `merge`,
            `states` and `expand` are then unused.
    """

    curves: tuple[str, ...] = ("diagonal", "2d")
    directions: int = 4
    merge: HeadMerge = "concat"
    states: int = 16
    expand: int = 1
    mixer: str | Mixer = "simple"
    mixer_expand: float = 2.0
    bias: bool = False
    norm_bias: bool = True
    compute: Compute = Compute()
    token_mixer: nn.Module | TokenMixer | None = None

    @nn.compact
    def __call__(
        self, x: Features, orders: ScanOrders | None = None, training: Training | None = None
    ) -> Features:
        """Returns an array with the shape of `x`, which is (batch, height, width, channels).

        Args:
            x: The residual stream.
            orders: The scan orders for the size of `x`, if several blocks share them.
            training: None for inference. The result is the same either way, but the gradient is
                faster with a `Training`.

        Raises:
            InputError: If a curve or the mixer is unknown, `x` has fewer channels than there are
                heads, or the token mixer changes the shape.
        """
        norm1 = LayerNorm(self.norm_bias, on_stream=True, name="norm1.body")
        norm2 = LayerNorm(self.norm_bias, on_stream=True, name="norm2.body")
        mixer = Mixer.parse(self.mixer).build(int(self.mixer_expand * x.shape[-1]), self.bias)
        if mixer is not None:
            mixer = mixer.clone(parent=self, name="ffn")
        token_mixer = self._build_token_mixer()
        if token_mixer is None:
            scan_fields = self.curves, self.directions, self.merge, self.states, self.expand
            mamba = MHSSM(*scan_fields, self.compute, name="mamba")
            pre_norm = norm1.get_parameters(x)
            if type(mixer) is mixers.Simple:
                fused_mixer = mixer.get_parameters(norm2.get_parameters(x))
                return mamba(x, orders, training, pre_norm=pre_norm, channel_mixer=fused_mixer)
            x = mamba(x, orders, training, pre_norm=pre_norm)
        else:
            normalized = in_compute_dtype(norm1(x), self.compute)
            branch = call_with_training(token_mixer, normalized, training)
            require(
                branch.shape == x.shape,
                f"token_mixer must return its input's shape {x.shape}, got {branch.shape}",
            )
            x = x + branch
        if mixer is None:
            return x
        return x + call_with_training(mixer, in_compute_dtype(norm2(x), self.compute), training)

    @nn.nowrap
    def _build_token_mixer(self) -> nn.Module | None:
        """Returns the module that replaces MHSSM, or None."""
        if not isinstance(self.token_mixer, TokenMixer):
            return self.token_mixer
        module = self.token_mixer.build(self.compute)
        return None if module is None else module.clone(parent=self, name="token_mixer")
