"""The operands of `norm_linear` and `gated_linear`."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from jaxscan.backends.gpu.tensor_cores import Precision


class Norm(NamedTuple):
    """The parameters of a layer norm."""

    weight: Float[Array, " channels"]
    bias: Float[Array, " channels"] | None
    """If None, the mean is not subtracted, although the variance is still taken about it."""


class NormLinear(NamedTuple):
    """The parameters of a layer norm followed by a linear map."""

    norm: Norm
    weight: Float[Array, "outputs channels"]


class ChannelMixer(NamedTuple):
    """The parameters of x + linear(first * second), with first, second = linear(norm(x))."""

    norm: Norm
    in_weight: Float[Array, "2*hidden channels"]
    out_weight: Float[Array, "channels hidden"]
    in_bias: Float[Array, " 2*hidden"] | None = None
    out_bias: Float[Array, " channels"] | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of both chains."""

    dtype: str
    """The dtype of the matmuls' operands, and of the arrays between layers."""
    precision: Precision
    """The precision to which a GPU kernel rounds those operands."""
    epsilon: float = 1e-5
    x_is_aligned: bool = False
    has_residual: bool = False
    """Whether `norm_linear` returns x too."""
    has_float32_outputs: bool = False
    """Whether `norm_linear` converts its outputs to float32."""

    @property
    def output_dtype(self) -> str:
        return "float32" if self.has_float32_outputs else self.dtype


class Projections(NamedTuple):
    """The result of `norm_linear`."""

    residual: Float[Array, "*pixels channels"] | None
    outputs: tuple[Float[Array, "*pixels _"], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormLinearOperands:
    """The arguments of `norm_linear`."""

    x: Float[Array, "*pixels channels"]
    norm: Norm
    weights: tuple[Float[Array, "_ channels"], ...]
    options: Options = dataclasses.field(metadata={"static": True})

    @property
    def norms(self) -> list[Norm]:
        return [self.norm]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatedLinearOperands:
    """The arguments of `gated_linear`."""

    y: Float[Array, "*pixels inner"]
    norm: Norm
    weight: Float[Array, "channels inner"]
    x: Any
    """The residual stream of (*pixels, channels), or None. On a CPU it becomes a `PerPixel`."""
    gate: Any
    """An array like y, a `NormLinear` of x, or None."""
    mixer: ChannelMixer | None
    options: Options = dataclasses.field(metadata={"static": True})

    @property
    def norms(self) -> list[Norm]:
        others = (x for x in (self.gate, self.mixer) if isinstance(x, NormLinear | ChannelMixer))
        return [self.norm, *(x.norm for x in others)]
