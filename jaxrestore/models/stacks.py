"""Runs a stack of identical blocks as one compiled loop."""

from typing import Any

import flax.linen as nn

from jaxrestore.config.compute import Compute
from jaxrestore.errors import require
from jaxrestore.models.remat import ACTIVATION_BARRIERS, select_remat_policy
from jaxrestore.models.types import Features, Training, call_with_training
from jaxrestore.plugins import BlockConfig

_MIN_UNROLLED_ELEMENTS = 2**21


class _BlockScope(nn.Module):
    """Owns every module that `block.build` creates, so that all of them are stacked."""

    block: BlockConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, x: Features, training: Training | None, shared_inputs: tuple[Any, ...]
    ) -> Features:
        module = self.block.build(self.compute)
        nn.share_scope(self, module)
        y = call_with_training(module, x, training, *shared_inputs)
        require(
            y.shape == x.shape,
            f"the block {self.block.kind} must return its input's shape {x.shape}, got {y.shape}",
        )
        return y.astype(x.dtype)


def run_blocks(
    name: str,
    depth: int,
    block: BlockConfig,
    compute: Compute,
    x: Features,
    training: Training | None = None,
    shared: tuple[Any, ...] | None = None,
) -> Features:
    """Applies `depth` blocks in sequence. Call it inside a compact Flax module.

    Args:
        name: The parameters are stacked along a leading axis, in the submodule "<name>.*".
        depth: The number of blocks, which can be 0.
        block: The config of each block.
        compute: With `remat`, the backward pass recomputes each block.
        x: (batch, height, width, channels).
        training: None for inference.
        shared: The result of `block.make_shared_inputs`, if several stacks reuse it.

    Returns:
        An array with the shape and dtype of `x`.

    Raises:
        InputError: If the block changes the shape of its input.
    """
    if depth == 0:
        return x
    shared_inputs = block.make_shared_inputs(*x.shape[1:3]) if shared is None else shared

    def apply_block(scope: _BlockScope, x: Features, _: None) -> tuple[Features, None]:
        return scope(x, training, shared_inputs), None

    scan_output_size = depth * x.size * block.expansion_factor
    policy = select_remat_policy(scan_output_size, training) if training else None
    # A loop compiles faster, but it copies the saved residuals, which is slow if they are large.
    unroll = depth if policy and x.size >= _MIN_UNROLLED_ELEMENTS else 1
    # XLA removes a loop of one iteration, and could then merge the recomputation with the forward
    # pass unless there are barriers.
    barriers = ACTIVATION_BARRIERS if depth == unroll else False
    rematerialized = nn.remat(apply_block, prevent_cse=barriers, policy=policy)
    loop = nn.scan(
        rematerialized if compute.remat else apply_block,
        variable_axes={"params": 0, "batch_stats": 0},
        split_rngs={"params": True, "dropout": True},
        length=depth,
        unroll=unroll,
        check_constancy_invariants=False,  # The check would trace each block twice.
    )
    x, _ = loop(_BlockScope(block, compute, name=f"{name}.*"), x, None)
    return x
