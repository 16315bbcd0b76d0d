"""The types that all networks share.

Axis letters: b batch, h height, w width, c channels, l tokens, d channels of one scan head.
"""

import dataclasses
import inspect
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

type Features = Float[Array, "b h w c"]
type FeatureMap = Float[Array, "b out_h out_w out_c"]
"""A result whose size or channel count can differ from that of the `Features` argument."""
type Variables = dict[str, Any]
"""Flax's collections: "params", and "batch_stats" if the network has a batch norm."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Training:
    """The argument that selects training mode, with drop path and batch statistics."""

    keys: Shaped[PRNGKeyArray, " b"]
    """One key for each sample, so that drop path does not depend on how a batch is partitioned."""
    sample_mask: Float[Array, " b"]
    """0 for a sample that only pads the batch, and 1 for every other."""
    axis: str | None = dataclasses.field(default=None, metadata={"static": True})
    """The shard_map axis over which batch statistics are reduced."""
    spare_bytes: int = dataclasses.field(default=0, metadata={"static": True})
    """The memory in which each stage of blocks can save residuals instead of recomputing them."""


def call_with_training(
    module: nn.Module, x: Features, training: Training | None, *arguments: Any
) -> Any:
    """Returns `module(x, *arguments)`, passing `training` only if it has such a parameter."""
    if "training" in inspect.signature(module.__call__).parameters:
        return module(x, *arguments, training=training)
    return module(x, *arguments)
