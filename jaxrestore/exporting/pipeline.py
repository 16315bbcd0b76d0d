"""The function that both formats export: a network with a restorer's pre- and postprocessing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrestore import models
from jaxrestore.errors import require
from jaxrestore.imaging.limits import check_image_size
from jaxrestore.inference.haze_limit import compute_allowed_strength, get_haze_threshold
from jaxrestore.inference.network_input import GRAY_TOLERANCE, MIN_COLORIZATION
from jaxrestore.inference.value_range import apply_gain, compute_gain, remove_gain
from jaxrestore.weights.serialization import Weights

type Images = Float[Array, "b h w c"]
type Outputs = Float[Array, "b out_h out_w out_c"]
type Size = tuple[int, int]

_IMAGE_AXES = 1, 2, 3


def resolve_size(weights: Weights, size: Size | None) -> Size | None:
    """Returns the (height, width) to export: `size`, or the only size at which the model works.

    Raises:
        InputError: If `size` is too large, or the model works only at another size.
    """
    if size is not None:
        check_image_size(size[1], size[0], "--size")
    train_size = weights.train_image_size
    if weights.config.tiling != "colour transfer" or not train_size:
        return size
    require(
        size in (None, (train_size, train_size)),
        f"this model works only at its training size, got --size {size}; omit --size, or pass"
        f" --size {train_size} {train_size}",
    )
    return train_size, train_size


def apply_network(weights: Weights, scan: Any, images: Images) -> Outputs:
    """Applies the float32 network without custom kernels. `scan` is `Compute.scan`."""
    compute = models.Compute(scan=scan, remat=False, kernels=False)
    outputs: Any = models.build(weights.config, compute).apply(weights.variables, images)
    return outputs


def _pad_by_reflection(images: Images, axis: int, padded_size: Any) -> Array:
    """Equals NumPy's "reflect" mode for a symbolic size too, which can be below the padding."""
    size = images.shape[axis]
    if size == padded_size:
        return images
    period = jnp.maximum(2 * size - 2, 1)
    phases = jax.lax.rem(jnp.arange(padded_size), period)
    return jnp.take(images, jnp.minimum(phases, period - phases), axis, mode="clip")


def _preserve_gray(images: Images, outputs: Outputs, task: str) -> Outputs:
    """Averages the output channels of each gray RGB image, as `NetworkInput` does."""
    if not images.shape[3] == outputs.shape[3] == 3:
        return outputs
    red, green, blue = jnp.split(images, 3, 3)
    chroma = jnp.maximum(jnp.maximum(abs(red - green), abs(green - blue)), abs(blue - red))
    is_gray = chroma.max(_IMAGE_AXES, keepdims=True) <= GRAY_TOLERANCE
    gray = outputs.mean(3, keepdims=True)
    if task == "other":
        is_gray &= abs(outputs - gray).mean(_IMAGE_AXES, keepdims=True) < MIN_COLORIZATION
    return jnp.where(is_gray, gray, outputs)


def restore_images(
    weights: Weights,
    network: Callable[[Images], Outputs],
    images: Images,
    padded_size: tuple[Any, Any],
) -> Outputs:
    """Returns what a restorer gives for each of `images` when it runs untiled, clipped to [0, 1].

    Args:
        weights: The model.
        network: Applies the model's network.
        images: (batch, height, width, in_channels) floats in [0, 1]. The sizes can be symbolic.
        padded_size: The height and width, rounded up to the network's multiple.
    """

    def run_padded(inputs: Images) -> Outputs:
        for axis, size in enumerate(padded_size, 1):
            inputs = _pad_by_reflection(inputs, axis, size)
        outputs = network(inputs)
        for axis in 1, 2:
            size = images.shape[axis] * weights.config.scale
            outputs = jax.lax.slice_in_dim(outputs, 0, size, axis=axis)
        if (threshold := get_haze_threshold(weights.config)) is not None:
            # At a dehazer's training size, the minimum equals `measure_darkest_value`.
            corrections, hazes = outputs.clip(0, 1) - images, images.min(_IMAGE_AXES) - threshold
            strengths = jax.vmap(compute_allowed_strength)(corrections, hazes)
            outputs = images + strengths[:, None, None, None] * corrections
        return _preserve_gray(images, outputs, weights.task)

    if weights.task != "denoise":  # Only a denoiser's gain can exceed 1 when white is 1.
        return run_padded(images).clip(0, 1)
    gains = jax.vmap(lambda x: compute_gain(x, weights, white_level=1, is_video=False))(images)
    is_amplified = gains[:, None, None, None] > 1
    amplified = jax.vmap(lambda x, gain: apply_gain(x, gain))(images, gains)
    outputs = run_padded(jnp.where(is_amplified, amplified, images))
    attenuated = jax.vmap(lambda y, x, gain: remove_gain(y, x, gain, clip=True))(
        outputs, images, gains
    )
    return jnp.where(is_amplified, attenuated, outputs).clip(0, 1)
