"""Exports a model with `jax.export`, as a program that needs only JAX."""

import functools

import jax
import jax.numpy as jnp

from jaxrestore.errors import InputError
from jaxrestore.exporting.pipeline import (
    Images,
    Outputs,
    Size,
    apply_network,
    resolve_size,
    restore_images,
)
from jaxrestore.imaging.padding import round_up
from jaxrestore.weights.serialization import Weights

PLATFORMS = ("cpu", "cuda", "tpu")


def export_jax(weights: Weights, size: Size | None) -> jax.export.Exported:
    """Returns `restore_images` for float32 (batch, height, width, channels), with any batch size.

    Args:
        weights: The model.
        size: The height and width. It can be None for a model that works at only one size.

    Raises:
        InputError: If `size` is missing, or the model does not support it.
    """
    config, size = weights.config, resolve_size(weights, size)
    if size is None:
        raise InputError("a .jax file has a fixed height and width; pass --size HEIGHT WIDTH")
    padded_size = round_up(size[0], config.multiple), round_up(size[1], config.multiple)

    def apply_for_platform(images: Images) -> Outputs:
        # The sequential scan is several times faster on a CPU, and far slower elsewhere.
        return jax.lax.platform_dependent(
            images,
            cpu=functools.partial(apply_network, weights, "reference"),
            default=functools.partial(apply_network, weights, "associative"),
        )

    def restore(images: Images) -> Outputs:
        return restore_images(weights, apply_for_platform, images, padded_size)

    (batch,) = jax.export.symbolic_shape("batch")
    spec = jax.ShapeDtypeStruct((batch, *size, config.in_channels), jnp.float32)
    with jax.enable_x64(False):
        return jax.export.export(jax.jit(restore), platforms=PLATFORMS)(spec)
