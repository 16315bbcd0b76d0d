"""The base class of networks: shape checks, matrix precision and initialization."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxrestore.config.compute import Compute
from jaxrestore.errors import require
from jaxrestore.imaging.padding import round_up
from jaxrestore.models.types import FeatureMap, Features, Training, Variables, call_with_training
from jaxrestore.plugins import ModelConfig
from jaxrestore.runtime.platforms import jit_unoptimized
from jaxscan import kernels_off

REFERENCE_COMPUTE = Compute(scan="reference", remat=False, kernels=False)
"""The options that are fastest to trace, for a network that is not executed."""

AUXILIARY_OUTPUTS = "auxiliary_outputs"
"""The Flax collection that receives, in training, a module's outputs after the first."""

_MIN_INITIALIZATION_SIZE = 8


class Network(nn.Module):
    """A restoration network. A subclass implements `restore`.

    Attributes:
        config: The architecture.
        compute: The precision and the implementations of the ops.
    """

    config: ModelConfig
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, image: Features, training: Training | None = None) -> FeatureMap:
        """Restores a batch of images.

        Args:
            image: (batch, height, width, in_channels), in [0, 1].
            training: None for inference.

        Returns:
            (batch, scale * height, scale * width, out_channels) in float32, not clipped.

        Raises:
            InputError: If the shape of `image` or of the result does not match `config`.
        """
        config = self.config
        require(
            image.ndim == 4 and image.shape[3] == config.in_channels,
            f"image must have shape (batch, height, width, {config.in_channels}),"
            f" got {image.shape}",
        )
        batch, height, width, _ = image.shape
        require(
            height % config.multiple == 0 and width % config.multiple == 0,
            f"height and width must be multiples of {config.multiple}, got {(height, width)}",
        )
        # By default a GPU rounds the operands of float32 products to tf32.
        matmul_precision = "highest" if self.compute.precision == "float32" else "default"
        with jax.default_matmul_precision(matmul_precision), kernels_off(not self.compute.kernels):
            output = self.restore(image.astype(jnp.float32), training)
        expected_shape = batch, height * config.scale, width * config.scale, config.out_channels
        require(
            output.shape == expected_shape,
            f"the network {config.kind} must return shape {expected_shape} for an input of shape"
            f" {image.shape}, according to its scale and out_channels, got {output.shape}",
        )
        return output.astype(jnp.float32)

    def restore(self, image: Features, training: Training | None) -> FeatureMap:
        """Computes the forward pass for a float32 `image` whose shape has been checked."""
        raise NotImplementedError

    @nn.nowrap
    def initial_variables(self, key: PRNGKeyArray) -> Variables:
        """Returns the variables that `key` seeds. It compiles faster than `init`."""
        return dict(jit_unoptimized(_initialize_variables, static_argnums=0)(self, key))

    @nn.nowrap
    def get_variable_shapes(self) -> Variables:
        """Returns the variables as `jax.ShapeDtypeStruct`s, without computing them."""
        key = jax.eval_shape(jax.random.key, 0)
        return dict(jax.jit(_initialize_variables, static_argnums=0).eval_shape(self, key))


class _PluginNetwork(Network):
    """Wraps a Flax module that is not a `Network`, and collects its auxiliary outputs."""

    def restore(self, image: Features, training: Training | None) -> FeatureMap:
        config = self.config
        module = config.build(self.compute).clone(parent=self, name="~")
        result = call_with_training(module, image, training)
        outputs = result if isinstance(result, tuple | list) else [result]
        received = [getattr(output, "shape", type(output).__name__) for output in outputs]
        require(
            outputs and all(getattr(output, "ndim", None) == 4 for output in outputs),
            f"the network {config.kind} must return an array of shape (batch, height, width,"
            f" channels), or a tuple of such arrays with the restored image first, got {received}",
        )
        restored, *auxiliary_outputs = outputs
        if training is not None:
            for auxiliary in auxiliary_outputs:
                require(
                    auxiliary.shape[3] == config.out_channels,
                    f"each output of the network {config.kind} must have out_channels ="
                    f" {config.out_channels} channels, got the shape {auxiliary.shape}",
                )
                self.sow(AUXILIARY_OUTPUTS, "images", auxiliary.astype(jnp.float32))
        return restored


def build(config: ModelConfig, compute: Compute = Compute()) -> Network:
    """Returns the network of a built-in or registered `config`, computed as `compute` says."""
    module = config.build(compute)
    return module if isinstance(module, Network) else _PluginNetwork(config, compute)


def _initialize_variables(network: Network, key: PRNGKeyArray) -> Any:
    # The variables depend on neither the compute options nor the image size.
    size = round_up(_MIN_INITIALIZATION_SIZE, network.config.multiple)
    image = jnp.zeros((1, size, size, network.config.in_channels))
    return network.clone(compute=REFERENCE_COMPUTE).init(key, image)
