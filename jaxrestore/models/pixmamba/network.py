"""PixMamba: EMNet, a U-Net on patches, plus PixNet, a narrow branch on single pixels."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

import jaxscan
from jaxrestore.hyperparameters import PixMambaHyperparameters
from jaxrestore.models.layers import NORM_EPSILON, Conv, LayerNorm, Linear, UpConv
from jaxrestore.models.network import Network
from jaxrestore.models.pixmamba.conv_blocks import DoubleConv, ResBlock
from jaxrestore.models.pixmamba.drop_path import BranchScale, sample_branch_scale
from jaxrestore.models.pixmamba.efficient_mamba import (
    EXPANSION_FACTOR,
    EfficientMambaBlock,
    NormalLinear,
)
from jaxrestore.models.precision import get_compute_dtype, in_compute_dtype
from jaxrestore.models.remat import ACTIVATION_BARRIERS, select_remat_policy
from jaxrestore.models.tracing import NO_FLOPS_SCOPE
from jaxrestore.models.types import FeatureMap, Features, Training

_RGB_CHANNELS = 3
_PIXEL_BRANCH_REDUCTION = 8
_POSITION_TABLE_SIZE = 64
_MAX_CHUNK_PIXELS = 4 * 256**2
"""A block that saves no residuals processes the batch in chunks of at most this many pixels."""


def _apply_norm_linear(
    norm: LayerNorm, linear: Linear | Conv, x: Features, dtype: Any
) -> FeatureMap:
    """Applies both layers as one op, with products in `dtype`. `linear` has no bias."""
    weight, _ = linear.get_parameters(x.shape[-1])
    _, (y,) = jaxscan.norm_linear(
        x,
        norm.get_parameters(x),
        weight,
        dtype=dtype,
        epsilon=NORM_EPSILON,
        allow_float32_outputs=True,
    )
    return y


def _choose_chunk_size(batch: int, pixels_per_sample: int) -> int:
    """Returns the largest divisor of `batch` that respects `_MAX_CHUNK_PIXELS`, or 1."""
    max_size = min(batch, max(1, _MAX_CHUNK_PIXELS // pixels_per_sample))
    return max(size for size in range(1, max_size + 1) if batch % size == 0)


class PixMamba(Network):
    """PixMamba. `config` is a `PixMambaConfig`, by default the published one."""

    config: PixMambaHyperparameters = dataclasses.field(
        default_factory=lambda: PixMambaHyperparameters.parse("pixmamba")
    )

    def restore(self, image: Features, training: Training | None) -> Features:
        output = self._apply_patch_branch(image, training)
        if self.config.input_skip:
            output += image
        if self.config.pixel_branch:
            output += self._apply_pixel_branch(image, training)
        elif self.is_initializing():
            # The authors' checkpoints and parameter counts include the first and last layers of
            # the pixel branch even if it is disabled.
            self._apply_pixel_branch(image, training)
        return output

    def _apply_patch_branch(self, image: Features, training: Training | None) -> Features:
        config, last_level = self.config, len(self.config.depths) - 1
        embed = Conv(config.width, config.patch, bias=True, patches=True, name="patch_embed.proj")
        x = LayerNorm(name="patch_embed.norm")(embed(image))
        if config.position:
            x += self._make_position_embedding("pos_embed", x)

        skips = []
        for level in range(last_level + 1):
            skips.append(x)
            x = self._apply_stage(f"layers.{level}", level, x, training)
            if level < last_level:
                x = rearrange(x, "b (h i) (w j) c -> b h w (j i c)", i=2, j=2)
                x = LayerNorm(name=f"layers.{level}.downsample.norm")(x)
                x = self._apply_linear(f"layers.{level}.downsample.reduction", x, x.shape[-1] // 2)

        x = self._upsample("layers_up.0", LayerNorm(name="norm")(x), training)
        for index, level in enumerate(reversed(range(last_level)), 1):
            concatenated = jnp.concatenate([x, skips[level]], -1)
            x = self._apply_linear(f"concat_back_dim.{index}", concatenated, x.shape[-1], bias=True)
            x = self._apply_stage(f"layers_up.{index}", level, x, training)
            if level > 0:
                x = self._upsample(f"layers_up.{index}.upsample", x, training)

        expand = NormalLinear(config.patch**2 * config.width, name="up.expand")
        dtype = get_compute_dtype(self.compute)
        x = _apply_norm_linear(LayerNorm(name="norm_up"), expand, x, dtype)
        # The pixels of each patch are transposed last, when they have only three channels.
        x = rearrange(x, "b h w (p c) -> b h (w p) c", c=config.width)
        to_rgb = Conv(_RGB_CHANNELS, 1, name="output")
        x = _apply_norm_linear(LayerNorm(name="up.norm"), to_rgb, x, jnp.float32)
        return rearrange(x, "b h (w i j) c -> b (h i) (w j) c", i=config.patch, j=config.patch)

    def _apply_pixel_branch(self, image: Features, training: Training | None) -> Features:
        config = self.config
        embed = Conv(config.width // _PIXEL_BRANCH_REDUCTION, 1, bias=True, name="pre_pixel.proj")
        x = LayerNorm(name="pre_pixel.norm")(embed(image))
        position_embedding = self._make_position_embedding("pixel_pos_embed", x)
        if config.pixel_position:
            x += position_embedding
        for level in range(config.pixel_stages if config.pixel_branch else 0):
            x = self._apply_stage(f"pixel_layers.{level}", level, x, training, is_pixel_branch=True)
        return DoubleConv(_RGB_CHANNELS, name="post_pixel.1")(x, training)

    def _apply_stage(
        self,
        name: str,
        level: int,
        x: Features,
        training: Training | None,
        is_pixel_branch: bool = False,
    ) -> Features:
        config = self.config
        first_block_index = sum(config.depths[:level])
        drop_rates = np.linspace(0, config.drop_path, sum(config.depths))[first_block_index:]
        directions = config.pixel_directions if is_pixel_branch else config.directions
        states = config.pixel_states if is_pixel_branch else config.states
        for index in range(config.depths[level]):
            block_name = f"{name}.blocks.{index}"
            branch_scale = sample_branch_scale(float(drop_rates[index]), training, block_name)
            if config.block == "resblock" and not is_pixel_branch:
                branch = ResBlock(self.compute, name=block_name)(x)
                x += branch if branch_scale is None else branch_scale * branch
                continue
            # The pixel branch's blocks share one memory budget, and later blocks have priority.
            later_block_count = 0
            if is_pixel_branch:
                later_block_count = sum(config.depths[level : config.pixel_stages]) - index - 1
            block = EfficientMambaBlock(
                directions, states, config.gate, config.attention, self.compute, name=block_name
            )
            x = self._apply_block(block, x, branch_scale, training, later_block_count)
        return x

    def _apply_block(
        self,
        block: EfficientMambaBlock,
        x: Features,
        branch_scale: BranchScale | None,
        training: Training | None,
        later_block_count: int = 0,
    ) -> Features:
        """Applies `block`, saving the residuals that fit beside those of the later blocks."""
        if not self.compute.remat:
            return block(x, branch_scale, training)

        def apply_to_chunk(
            block: EfficientMambaBlock, _: None, inputs: tuple[Features, BranchScale | None]
        ) -> tuple[None, Features]:
            return None, block(*inputs, training)

        # PixMamba has few blocks, so each is budgeted as a stage with the encoder's depth.
        scan_output_size = EXPANSION_FACTOR * block.directions * x.size * sum(self.config.depths)
        batch, height, width, _ = x.shape
        chunk_size = _choose_chunk_size(batch, height * width)
        if chunk_size == batch or select_remat_policy(scan_output_size, training):
            policy = select_remat_policy(scan_output_size * (1 + later_block_count), training)
            apply = nn.remat(apply_to_chunk, prevent_cse=ACTIVATION_BARRIERS, policy=policy)
            _, output = apply(block, None, (x, branch_scale))
            return output
        # A block treats samples independently, so a large batch can be processed in chunks.
        loop = nn.scan(
            nn.remat(apply_to_chunk, prevent_cse=False),
            variable_broadcast="params",
            split_rngs={"params": False},
        )
        chunks = jax.tree.map(
            lambda array: array.reshape(-1, chunk_size, *array.shape[1:]), (x, branch_scale)
        )
        _, outputs = loop(block, None, chunks)
        return outputs.reshape(x.shape)

    def _upsample(
        self, name: str, x: Features, training: Training | None
    ) -> Float[Array, "b 2*h 2*w c//2"]:
        features = x.shape[-1] // 2
        up_conv = UpConv(features, name=f"{name}.up")
        if self.config.upsampler == "conv":
            x = up_conv(in_compute_dtype(x, self.compute))
            return DoubleConv(features, name=f"{name}.conv")(x, training)
        # The Mamba Upsampling Block (MUB) does not depend on the config of the other blocks.
        block = EfficientMambaBlock(
            directions=2,
            states=16,
            gate=True,
            attention=True,
            compute=self.compute,
            name=f"{name}.mu_layer.blocks.0",
        )
        x = self._apply_block(block, x, None, training)
        return LayerNorm(name=f"{name}.norm")(up_conv(in_compute_dtype(x, self.compute)))

    def _apply_linear(
        self, name: str, x: Features, features: int, bias: bool = False
    ) -> FeatureMap:
        y = NormalLinear(features, bias, name=name)(in_compute_dtype(x, self.compute))
        return y.astype(jnp.float32)

    def _make_position_embedding(self, name: str, x: Features) -> Float[Array, "1 h w c"]:
        """Returns the learned table `name`, resized to the size of `x`."""
        shape = 1, x.shape[-1], _POSITION_TABLE_SIZE, _POSITION_TABLE_SIZE
        table = self.param(
            name, lambda key: jax.random.truncated_normal(key, -2, 2, shape, jnp.float32)
        )
        table = rearrange(table, "1 c h w -> 1 h w c")
        with jax.named_scope(NO_FLOPS_SCOPE):
            return jax.image.resize(table, (1, *x.shape[1:]), "bilinear", antialias=False)
