"""The operands and the reference implementation of the layer norm."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type Pixels = Float[Array, "rows c"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """The arguments of `apply_norm`, with the pixel axes flattened to rows."""

    x: Pixels
    affine: Float[Array, "2 c"]
    """The weight and the bias."""
    gate: Pixels | None
    epsilon: float = dataclasses.field(default=1e-5, metadata={"static": True})
    x_is_aligned: bool = dataclasses.field(default=False, metadata={"static": True})
    dtype: str | None = dataclasses.field(default=None, metadata={"static": True})
    """The dtype of y. None means the dtype of x."""
    has_residual: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the result is (x, y), so that a kernel can add up both gradients of x."""
    addend: Pixels | None = None
    """An array that is added to x before the norm. The sum replaces x, in the dtype of x."""


def fold_addend(operands: Operands) -> Operands:
    """Returns equivalent operands without an addend."""
    if operands.addend is None:
        return operands
    return dataclasses.replace(
        operands, x=(operands.x + operands.addend).astype(operands.x.dtype), addend=None
    )


def make_result(operands: Operands, y: Pixels) -> Any:
    """Casts y to the result's dtype, and pairs it with x if `operands.has_residual`."""
    y = y.astype(operands.dtype or operands.x.dtype)
    return (operands.x, y) if operands.has_residual else y


def split_cotangent(operands: Operands, cotangent: Any) -> tuple[Pixels | None, Pixels]:
    """Returns the cotangents of the residual, or None, and of y."""
    return cotangent if operands.has_residual else (None, cotangent)


def layer_norm_ref(operands: Operands) -> Any:
    """Returns the gated layer norm, computed in the dtype of `operands.affine`."""
    operands = fold_addend(operands)
    x = operands.x.astype(operands.affine.dtype)
    centred = x - x.mean(-1, keepdims=True)
    rstd = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + operands.epsilon)
    y = centred * rstd * operands.affine[0] + operands.affine[1]
    if operands.gate is not None:
        y *= jax.nn.silu(operands.gate.astype(y.dtype))
    return make_result(operands, y)
