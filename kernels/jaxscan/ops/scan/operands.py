"""The operands of the scan at three levels: the recurrence, the layer and the multi-head layer.

Axes: b batch, l length, g groups (heads), d channels per group, n states (d_state), r dt_rank.
`delta` is the input before its bias and softplus, and `dt` is the step size after them.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscan.backends.op import make_float32_spec, sample_normal

MAX_KERNEL_D_STATE = 16
"""The largest d_state that a kernel supports in one call."""

_TEST_DT_RANK = 3

type Tokens = Float[Array, "b l g d"]
type Order = Int[Array, "g l"]
type State = Float[Array, "b g d n"]


class ScanResult(NamedTuple):
    """The output of a scan."""

    y: Tokens
    state: State | None
    """The state after the last token, if the scan was given an initial state."""


class Sizes(NamedTuple):
    """The axis sizes of a scan. The first four are the shape of y."""

    batch: int
    length: int
    groups: int
    channels: int
    """Per group."""
    d_state: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrenceOperands:
    """The inputs of h[t] = exp(dt[t] A) h[t-1] + dt[t] B[t] u[t] and y[t] = C[t] . h[t]."""

    u: Tokens
    dt: Tokens
    A: Float[Array, "g d n"]
    B: Float[Array, "b l g n"]
    C: Float[Array, "b l g n"]
    state: State | None = None
    """The initial state. None means zeros."""

    @property
    def sizes(self) -> Sizes:
        return Sizes(*self.u.shape[:2], *self.A.shape)


@dataclasses.dataclass(frozen=True)
class _LayerOperands:
    u: Float[Array, "b l #g d"]
    A: Float[Array, "g d n"]
    D: Float[Array, "g d"]
    delta_bias: Float[Array, "g d"]

    @property
    def sizes(self) -> Sizes:
        return Sizes(*self.u.shape[:2], *self.A.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScanOperands(_LayerOperands):
    """The arguments of `selective_scan`, with the channels split into groups."""

    delta: Tokens
    B: Float[Array, "b l g n"]
    C: Float[Array, "b l g n"]
    delta_softplus: bool = dataclasses.field(metadata={"static": True})
    state: State | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MultiHeadOperands(_LayerOperands):
    """The arguments of `multi_head_scan`, with x as u, and x_proj split by its outputs."""

    B_weight: Float[Array, "g d n"]
    C_weight: Float[Array, "g d n"]
    dt_down_weight: Float[Array, "g d r"]
    dt_up_weight: Float[Array, "g d r"]
    order: Order
    inverse: Order

    def concatenate_x_proj(self) -> Float[Array, "g d features"]:
        """Returns the projection from u to its features: the low-rank dt, B and C."""
        return jnp.concatenate([self.dt_down_weight, self.B_weight, self.C_weight], -1)

    def split_features(self, features: Float[Array, "... features"]) -> list[Array]:
        """Splits the last axis of `features` into the low-rank dt, B and C."""
        dt_rank = self.dt_up_weight.shape[-1]
        return jnp.split(features, [dt_rank, dt_rank + self.sizes.d_state], -1)


def make_scan_specs(
    sizes: Sizes, delta_softplus: bool = True, has_state: bool = False
) -> ScanOperands:
    """Returns float32 specs of a scan with `sizes`, with an initial state if `has_state`."""
    batch, length, groups, channels, d_state = sizes
    tokens = make_float32_spec(batch, length, groups, channels)
    per_channel = make_float32_spec(groups, channels)
    B = make_float32_spec(batch, length, groups, d_state)
    return ScanOperands(
        u=tokens,
        A=make_float32_spec(groups, channels, d_state),
        D=per_channel,
        delta_bias=per_channel,
        delta=tokens,
        B=B,
        C=B,
        delta_softplus=delta_softplus,
        state=make_float32_spec(batch, groups, channels, d_state) if has_state else None,
    )


def make_multi_head_specs(sizes: Sizes, is_input_shared: bool = False) -> MultiHeadOperands:
    """Returns specs of a multi-head scan with `sizes`. If `is_input_shared`, u has one head."""
    batch, length, heads, channels, d_state = sizes
    per_channel = make_float32_spec(heads, channels)
    per_state = make_float32_spec(heads, channels, d_state)
    per_rank = make_float32_spec(heads, channels, _TEST_DT_RANK)
    order: Any = jax.ShapeDtypeStruct((heads, length), "int32")
    return MultiHeadOperands(
        u=make_float32_spec(batch, length, 1 if is_input_shared else heads, channels),
        A=per_state,
        D=per_channel,
        delta_bias=per_channel,
        B_weight=per_state,
        C_weight=per_state,
        dt_down_weight=per_rank,
        dt_up_weight=per_rank,
        order=order,
        inverse=order,
    )


def make_specs_like(operands: ScanOperands | MultiHeadOperands, sizes: Sizes) -> Any:
    """Returns float32 specs that have `sizes`, and the type and options of `operands`."""
    if isinstance(operands, MultiHeadOperands):
        is_input_shared = operands.u.shape[2] < operands.sizes.groups
        return make_multi_head_specs(sizes, is_input_shared)
    return make_scan_specs(sizes, operands.delta_softplus, has_state=operands.state is not None)


def sample_scan_operands(specs: ScanOperands | MultiHeadOperands, rng: np.random.Generator) -> Any:
    """Samples operands for `specs`, with a negative A and a small positive dt, as in a network."""
    operands = sample_normal(specs, rng)
    A: Any = -np.exp(operands.A)
    operands = dataclasses.replace(operands, A=A, delta_bias=operands.delta_bias - 4)
    if isinstance(operands, MultiHeadOperands):
        order: Any = np.argsort(operands.order).astype(np.int32)
        inverse: Any = np.argsort(order).astype(np.int32)
        scale = operands.sizes.channels**-0.5
        names = "B_weight", "C_weight", "dt_down_weight", "dt_up_weight"
        weights = {name: getattr(operands, name) * scale for name in names}
        return dataclasses.replace(operands, order=order, inverse=inverse, **weights)
    if operands.delta_softplus:
        return operands
    delta, delta_bias = abs(operands.delta) / 20, abs(operands.delta_bias) / 200
    return dataclasses.replace(operands, delta=delta, delta_bias=delta_bias)
