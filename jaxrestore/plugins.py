"""The base classes of plugins. Subclass one, and decorate it with `@register("name")`.

A subclass's annotated attributes are its config fields. This module does not import JAX.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from jaxrestore.config.loader import load_python_file
from jaxrestore.config.registry import Component, register
from jaxrestore.errors import require

if TYPE_CHECKING:
    import flax.linen as nn
    import numpy as np
    from jaxtyping import Array, Float

    from jaxrestore.config.compute import Compute
    from jaxrestore.imaging.types import FloatImage

__all__ = [
    "BlockConfig",
    "DegradationStep",
    "Loss",
    "Metric",
    "Mixer",
    "ModelConfig",
    "TokenMixer",
    "load",
    "register",
]

type Tiling = Literal["tiles", "whole", "colour transfer"]

# Scores are stored by metric name, in the same mappings as these keys.
_BUILTIN_SCORE_KEYS = ("psnr", "ssim", "mse", "uiqm", "uciqe", "input_psnr")
_REPORT_KEYS = ("image", "images", "method", "run", "mode", "set", "sets")
_REPORT_SECTION_KEYS = ("protocol", "weights", "inference")
_WEIGHTS_NOTE_KEYS = ("step", "averaged", "side", "white", "training", "model", "architecture")


def load(file: str | Path) -> None:
    """Executes a plugin file, which registers its components, as `--plugin` does.

    Args:
        file: The path of a Python file, or the name of a bundled config.

    Raises:
        InputError: If `file` does not exist, or raises an exception.
    """
    load_python_file(file)


@dataclass(frozen=True)
class ModelConfig(Component):
    """The config of a network.

    A subclass can override each model property with a constant, a property or a field.
    """

    registry_name = "network"

    def build(self, compute: "Compute") -> "nn.Module":
        """Returns a Flax module that maps images to images.

        Images have the shape (batch, height, width, channels), and values in [0, 1].
        """
        raise NotImplementedError

    @property
    def multiple(self) -> int:
        """The number that must divide the input's height and width."""
        return 1

    @property
    def scale(self) -> int:
        """The ratio of the output's height and width to the input's."""
        return 1

    @property
    def in_channels(self) -> int:
        """The channel count of the input, over all views."""
        return 3

    @property
    def out_channels(self) -> int:
        """The channel count of the output."""
        return self.in_channels // self.views

    @property
    def views(self) -> int:
        """The number of images that are concatenated along the input's channel axis."""
        return 1

    @property
    def image_channels(self) -> tuple[int, int]:
        """The channel counts of one input image and of a target, from the properties above."""
        return self.in_channels // self.views, self.out_channels

    @property
    def tiling(self) -> Tiling:
        """The strategy for an image that exceeds the memory budget or has no compiled program."""
        return "tiles"

    @property
    def bytes_per_pixel(self) -> int | None:
        """The activation memory for each input pixel. None estimates it from a trace."""
        return None

    @property
    def output_layer(self) -> str | None:
        """The name of the layer that `zero_output` initializes to zero."""
        return None

    @property
    def auxiliary_loss_weight(self) -> float:
        """The loss weight of each output after the first, if the module returns a tuple."""
        return 1.0

    @property
    def min_tensor_count(self) -> int:
        """A lower bound on the number of stored tensors.

        A file with fewer is rejected before the network is traced, which can take very long.
        """
        return 0

    def layer_flops(self, layer: "nn.Module", x: Any, y: Any) -> float | None:
        """Returns the multiply-adds of the call `y = layer(x)`, or None for the default count."""
        return None


@dataclass(frozen=True)
class BlockConfig(Component):
    """The config of the block that a network stacks."""

    registry_name = "block"
    default_kind = "mambaformer"

    bias: bool = field(default=False, kw_only=True)
    """Use biases in the channel mixers and in the network's projections."""
    norm_bias: bool = field(default=True, kw_only=True)
    """False selects the bias-free layer norm."""

    def build(self, compute: "Compute") -> "nn.Module":
        """Returns a Flax module that preserves the shape (batch, height, width, channels)."""
        raise NotImplementedError

    def make_shared_inputs(self, height: int, width: int) -> tuple[Any, ...]:
        """Returns the module's further positional arguments, computed once for a whole stack."""
        return ()

    @property
    def expansion_factor(self) -> int:
        """The ratio of the block's inner width to its input's, which selects the remat policy."""
        return 1

    def estimate_activation_floats(self, width: int) -> float | None:
        """Returns the floats for each pixel of a block of `width` channels.

        The residual stream is not included. None estimates the network's memory from a trace.
        """
        return None


@dataclass(frozen=True)
class Mixer(Component):
    """The config of a MambaFormer block's channel mixer, which computes x + mixer(norm(x))."""

    registry_name = "channel mixer"

    def build(self, hidden: int, bias: bool) -> "nn.Module | None":
        """Returns a Flax module that preserves its input's shape, or None to omit the mixer.

        Args:
            hidden: The block's width times its `mixer_expand`.
            bias: The block's `bias`.
        """
        raise NotImplementedError

    def estimate_activation_floats(self, hidden: int) -> float | None:
        """Returns the floats for each pixel that the mixer needs in addition to the scan's.

        None estimates the network's memory from a trace.
        """
        return None


@dataclass(frozen=True)
class TokenMixer(Component):
    """The config of a MambaFormer block's token mixer, which computes x + token_mixer(norm(x))."""

    registry_name = "token mixer"
    default_kind = "mhssm"

    def build(self, compute: "Compute") -> "nn.Module | None":
        """Returns a Flax module that preserves the shape (batch, height, width, channels).

        None selects the block's own MHSSM, which is fused with the layers around it.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Loss(Component):
    """A term of the training loss."""

    registry_name = "loss"

    weight: float = field(default=1.0, kw_only=True)
    """The factor of this term in the total loss."""

    def __call__(
        self, output: "Float[Array, 'b h w c']", target: "Float[Array, 'b h w c']"
    ) -> "Float[Array, '*b']":
        """Returns the loss of a batch of one sample, in JAX. The trainer averages the result."""
        raise NotImplementedError


@dataclass(frozen=True)
class DegradationStep(Component):
    """A degradation that synthesizes training inputs from clean patches."""

    registry_name = "degradation"

    before_downscaling: ClassVar[bool] = False
    """Whether the step precedes a super-resolution model's downscaling and the noise, as the
    effects of a lens do. By default it is applied last."""

    def __call__(self, image: "FloatImage", rng: "np.random.Generator") -> "FloatImage":
        """Returns a degraded NumPy image with the shape of `image`, (height, width, channels).

        A resumed run is exact only if `rng` is the only source of randomness.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Metric(Component):
    """An image quality metric, for validation and evaluation."""

    registry_name = "metric"
    reserved_names = _BUILTIN_SCORE_KEYS + _REPORT_KEYS + _REPORT_SECTION_KEYS + _WEIGHTS_NOTE_KEYS

    higher_is_better: ClassVar[bool] = True
    needs_target: ClassVar[bool] = True

    def __call__(self, output: "FloatImage", target: "FloatImage") -> float:
        """Returns the score of one NumPy image of shape (height, width, channels) in [0, 1].

        `target` can be None if `needs_target` is False.
        """
        raise NotImplementedError

    @classmethod
    def convert_field(cls, value: object, annotation: Any, name: str) -> Any:
        """Converts `value` to metrics, and raises `InputError` if a name is repeated."""
        metrics = super().convert_field(value, annotation, name)
        kinds = [metric.kind for metric in cls.parse_list(metrics)]
        require(
            len(set(kinds)) == len(kinds),
            f"{name} must not list a metric twice, got {', '.join(kinds)}",
        )
        return metrics
