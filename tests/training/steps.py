"""Runs single training steps on small networks."""

import functools

import jax
import numpy as np

from jaxrestore.architectures import Block, Compute, EAMambaConfig, PixMambaConfig
from jaxrestore.config import Config, Optimizer
from jaxrestore.training import step
from jaxrestore.training.partition import BatchPartition

TINY_EAMAMBA = Config(
    model=EAMambaConfig(width=8, depths=(0, 1), refinement=0, block=Block(directions=1, states=2)),
    compute=Compute(remat=False),
    # Adam's first update is the gradient's sign, but its first moment shows the magnitude.
    optimizer=Optimizer(clip=None),
)
TINY_PIXMAMBA = TINY_EAMAMBA.changed(
    {
        "model": PixMambaConfig(
            width=8,
            depths=(1, 1),
            block="resblock",
            upsampler="conv",
            pixel_stages=0,
            drop_path=0.5,
        )
    }
)
IMAGES, TARGETS = np.random.default_rng(0).random((2, 6, 8, 8, 3), np.float32)


@functools.cache
def _make_step(config, device_count):
    return step.make_step(config, step.make_mesh(jax.devices("cpu")[:device_count]))


def run_step(config, state, images=IMAGES, targets=TARGETS, device_count=1, microbatch_count=1):
    """Returns the next state and the step's metrics, as NumPy arrays."""
    indices = BatchPartition(len(images), device_count, microbatch_count).get_sample_indices()
    batch = step.Batch(images[indices], targets[indices], indices)
    stop_flags = np.zeros((1, device_count), bool)
    return jax.device_get(_make_step(config, device_count)(state, batch, stop_flags))


def concatenate_leaves(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
