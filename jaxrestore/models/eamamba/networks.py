"""EAMamba's U-Net and its super-resolution network."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrestore.hyperparameters import EAMambaHyperparameters, EAMambaSRHyperparameters
from jaxrestore.models.layers import Conv, LayerNorm, shuffle, unshuffle
from jaxrestore.models.network import Network
from jaxrestore.models.precision import get_compute_dtype
from jaxrestore.models.stacks import run_blocks
from jaxrestore.models.types import FeatureMap, Features, Training

_CUBIC_RADIUS = 2
# The polynomial coefficients of Keys' cubic filter (a = -0.5), below and above a distance of 1.
_CUBIC_INNER_COEFFICIENTS = (1.5, -2.5, 0, 1)
_CUBIC_OUTER_COEFFICIENTS = (-0.5, 2.5, -4, 2)
_LEAKY_RELU_SLOPE = 0.01


class EAMamba(Network):
    """EAMamba's U-Net. `config` is an `EAMambaConfig`, by default the published one."""

    config: EAMambaHyperparameters = dataclasses.field(
        default_factory=lambda: EAMambaHyperparameters.parse("eamamba")
    )

    def restore(self, image: Features, training: Training | None) -> FeatureMap:
        config, block, bias = self.config, self.config.block, self.config.block.bias

        def apply_blocks(name: str, depth: int, x: Features, shared: tuple[Any, ...]) -> Features:
            return run_blocks(name, depth, block, self.compute, x, training, shared)

        def apply_conv(
            name: str, x: Features, features: int, size: int = 3, bias: bool = False
        ) -> FeatureMap:
            return Conv(features, size, bias, dtype=get_compute_dtype(self.compute), name=name)(x)

        x = embedded = Conv(config.width, name="patch_embed.proj")(unshuffle(image, config.patch))
        encoder_levels = []
        for level, depth in enumerate(config.depths[:-1], 1):
            shared = block.make_shared_inputs(*x.shape[1:3])
            x = apply_blocks(f"encoder_level{level}", depth, x, shared)
            encoder_levels.append((level, depth, x, shared))
            x = unshuffle(apply_conv(f"down{level}_{level + 1}.body.0", x, x.shape[-1] // 2), 2)
        x = apply_blocks("latent", config.depths[-1], x, block.make_shared_inputs(*x.shape[1:3]))
        for level, depth, skip, shared in reversed(encoder_levels):
            x = shuffle(apply_conv(f"up{level + 1}_{level}.body.0", x, 2 * x.shape[-1]), 2)
            x = jnp.concatenate([x, skip], -1)
            if level > 1:
                x = apply_conv(f"reduce_chan_level{level}", x, skip.shape[-1], 1, bias)
            x = apply_blocks(f"decoder_level{level}", depth, x, shared)
        x = apply_blocks("refinement", config.refinement, x, shared)
        if config.dual_pixel:
            x += Conv(2 * config.width, 1, bias, name="skip_conv")(embedded)
        x = Conv(config.out_channels * config.patch**2, 3, bias, name="output")(x)
        x = shuffle(x, config.patch)
        return x if config.dual_pixel else x + image


def _compute_bicubic_phases(image: Features, scale: int) -> FeatureMap:
    """Returns the (b, h, w, c * scale**2) array whose `shuffle` is `image`, upscaled bicubically.

    The edge pixels are replicated.
    """
    phase_offsets = (np.arange(scale) + 0.5) / scale - 0.5
    tap_offsets = np.arange(-_CUBIC_RADIUS, _CUBIC_RADIUS + 1)
    distance = np.abs(phase_offsets - tap_offsets[:, None])
    inner = np.polyval(_CUBIC_INNER_COEFFICIENTS, distance)
    outer = np.polyval(_CUBIC_OUTER_COEFFICIENTS, distance) * (distance < _CUBIC_RADIUS)
    taps = np.where(distance < 1, inner, outer).astype(np.float32)
    batch, height, width, _ = image.shape
    padding = _CUBIC_RADIUS, _CUBIC_RADIUS
    padded = jnp.pad(image, ((0, 0), padding, padding, (0, 0)), "edge")
    vertical: Any = sum(padded[:, i : i + height, ..., None] * tap for i, tap in enumerate(taps))
    phases: Any = sum(vertical[:, :, i : i + width, ..., None] * tap for i, tap in enumerate(taps))
    return phases.reshape(batch, height, width, -1)


class EAMambaSR(Network):
    """EAMamba's super-resolution network. `config` is an `EAMambaSRConfig`, by default for x2."""

    config: EAMambaSRHyperparameters = dataclasses.field(
        default_factory=lambda: EAMambaSRHyperparameters.parse("eamamba_sr")
    )

    def restore(self, image: Features, training: Training | None) -> FeatureMap:
        config, block, width = self.config, self.config.block, self.config.width

        def apply_conv(
            name: str, x: Features, features: int = width, bias: bool = True
        ) -> FeatureMap:
            return Conv(features, 3, bias, dtype=get_compute_dtype(self.compute), name=name)(x)

        x = shallow_features = Conv(width, 3, block.bias, name="conv_first")(image)
        shared = block.make_shared_inputs(*x.shape[1:3])
        for index, depth in enumerate(config.depths):
            group = f"layers.{index}"
            branch = run_blocks(f"{group}.blocks", depth, block, self.compute, x, training, shared)
            x += apply_conv(f"{group}.conv", branch)
        x = LayerNorm(block.norm_bias, name="norm.body")(x)
        x = apply_conv("conv_after_body", x, bias=block.bias) + shallow_features
        if config.upsampler == "direct":
            residual = Conv(config.out_channels * config.scale**2, name="upsample.0")(x)
            return shuffle(residual + _compute_bicubic_phases(image, config.scale), config.scale)
        x = jax.nn.leaky_relu(apply_conv("conv_before_upsample.0", x), _LEAKY_RELU_SLOPE)
        factors = (2, 2) if config.scale == 4 else (config.scale,)
        for stage, factor in enumerate(factors):
            x = shuffle(apply_conv(f"upsample.{2 * stage}", x, factor**2 * width), factor)
        return Conv(config.out_channels, 3, block.bias, name="conv_last")(x)
