"""The JAX side of the scan's CPU kernels: it packs the operands and unpacks the gradients."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from jaxscan.backends.cpu import ffi
from jaxscan.backends.cpu.backend import CPU
from jaxscan.backends.cpu.layout import LANES, get_channel_count_reason
from jaxscan.backends.op import Kernel, Residuals
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.scan.cpu.composition import run_layer_backward, run_layer_forward
from jaxscan.ops.scan.operands import (
    MultiHeadOperands,
    Order,
    RecurrenceOperands,
    ScanOperands,
    ScanResult,
    Sizes,
    State,
    Tokens,
    make_specs_like,
)

# One compiled kernel serves all shapes. These leave a partial last window, and partial vectors of
# channels and of states.
_TEST_SIZES = Sizes(batch=3, length=715, groups=2, channels=21, d_state=13)
_MAX_WIDE_D_STATE = 12  # With more states, the narrow kernel is as fast.


def _call_kernel(name: str, result_shapes: list[tuple[int, ...]], *operands: Array) -> list[Array]:
    from jaxscan.ops.scan.cpu.targets import TARGETS

    return ffi.call_target(TARGETS[name], result_shapes, *operands)


def _pad_to_lanes(x: Array) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANES)])


def _get_residual_shape(sizes: Sizes, save_residuals: bool = True) -> tuple[int, ...]:
    """The residuals are the states at the start of each window of 16 tokens."""
    window_count = ceil_div(sizes.length, LANES) if save_residuals else 0
    return (sizes.batch, sizes.groups, window_count, sizes.channels, LANES)


def _pad_state(state: State | None, sizes: Sizes) -> Array:
    shape = (sizes.batch, sizes.groups, sizes.channels, LANES)
    return jnp.zeros(shape, jnp.float32) if state is None else _pad_to_lanes(state)


def _clip_order(operands: MultiHeadOperands) -> Order:
    """The kernels do not check bounds, so an invalid order must not reach them."""
    return jnp.clip(operands.order, 0, operands.sizes.length - 1)


def _make_gradients(
    operands: MultiHeadOperands, du: Tokens, **dweights: Array
) -> MultiHeadOperands:
    """Sums `du` over the heads if they share their input."""
    if du.shape != operands.u.shape:
        du = du.sum(2, keepdims=True)
    no_gradient: Any = None
    return MultiHeadOperands(u=du, order=no_gradient, inverse=no_gradient, **dweights)


class _CpuRecurrence(Kernel[RecurrenceOperands]):
    def forward(
        self, operands: RecurrenceOperands, save_residuals: bool
    ) -> tuple[ScanResult, Residuals | None]:
        sizes = operands.sizes
        initial_state = _pad_state(operands.state, sizes)
        shapes = [operands.u.shape, initial_state.shape, _get_residual_shape(sizes, save_residuals)]
        inputs = *self._pack_inputs(operands), initial_state
        y, last_state, residuals = _call_kernel("forward", shapes, *inputs)
        result = ScanResult(y, None if operands.state is None else last_state[..., : sizes.d_state])
        return result, residuals.ravel() if save_residuals else None

    def backward(
        self, operands: RecurrenceOperands, residuals: Residuals | None, cotangent: ScanResult
    ) -> RecurrenceOperands:
        assert residuals is not None
        sizes, dy = operands.sizes, cotangent.y
        dlast_state = _pad_state(cotangent.state, sizes)
        B_shape, state_shape = (*dy.shape[:3], LANES), dlast_state.shape
        du, ddt, *padded_gradients = _call_kernel(
            "backward",
            [dy.shape, dy.shape, state_shape, B_shape, B_shape, state_shape],
            *self._pack_inputs(operands),
            residuals.reshape(_get_residual_shape(sizes)),
            dy,
            dlast_state,
        )
        dA, dB, dC, dinitial_state = (x[..., : sizes.d_state] for x in padded_gradients)
        dstate = None if operands.state is None else dinitial_state
        return RecurrenceOperands(du, ddt, dA.sum(0), dB, dC, dstate)

    def _pack_inputs(self, operands: RecurrenceOperands) -> tuple[Array, ...]:
        A, B, C = map(_pad_to_lanes, (operands.A, operands.B, operands.C))
        return A, operands.u, operands.dt, B, C


class _CpuKernel[T: (ScanOperands, MultiHeadOperands)](Kernel[T]):
    backend = CPU

    def get_residual_size(self, operands: T) -> int:
        return math.prod(_get_residual_shape(operands.sizes))

    def make_test_problem(self, operands: T) -> tuple[Kernel[T], T]:
        return self, make_specs_like(operands, _TEST_SIZES)


@dataclasses.dataclass(frozen=True)
class CpuScan(_CpuKernel[ScanOperands]):
    """`selective_scan`, with the kernels in `recurrence`, and XLA code for dt and D u."""

    def is_faster_than_xla(self, operands: ScanOperands) -> bool:
        # One token needs only a few elementwise operations, which XLA fuses.
        return operands.sizes.length > 1

    def forward(
        self, operands: ScanOperands, save_residuals: bool
    ) -> tuple[ScanResult, Residuals | None]:
        return run_layer_forward(_CpuRecurrence(), operands, save_residuals)

    def backward(
        self, operands: ScanOperands, residuals: Residuals | None, cotangent: ScanResult
    ) -> ScanOperands:
        return run_layer_backward(_CpuRecurrence(), operands, residuals, cotangent)


@dataclasses.dataclass(frozen=True)
class CpuNarrowMultiHeadScan(_CpuKernel[MultiHeadOperands]):
    """`multi_head_scan` with the kernels in `narrow`, which support any channel count."""

    def forward(
        self, operands: MultiHeadOperands, save_residuals: bool
    ) -> tuple[Tokens, Residuals | None]:
        shapes = [operands.sizes[:4], _get_residual_shape(operands.sizes, save_residuals)]
        y, residuals = _call_kernel("narrow_forward", shapes, *self._pack_inputs(operands))
        return y, residuals.ravel() if save_residuals else None

    def backward(
        self, operands: MultiHeadOperands, residuals: Residuals | None, dy: Tokens
    ) -> MultiHeadOperands:
        assert residuals is not None
        batch, _, heads, channels, d_state = operands.sizes
        dt_rank = operands.dt_up_weight.shape[-1]
        weight_shapes = [(3, channels), (2, channels * dt_rank), (2, channels)]
        du, dstate_weights, drank_weights, dchannel_weights = _call_kernel(
            "narrow_backward",
            [dy.shape, *((batch, heads, *shape, LANES) for shape in weight_shapes)],
            *self._pack_inputs(operands),
            residuals.reshape(_get_residual_shape(operands.sizes)),
            dy,
        )
        dB_weight, dC_weight, dA = jnp.unstack(dstate_weights.sum(0)[..., :d_state], axis=1)
        batch_and_lanes = (0, 4)
        drank_weights = drank_weights.sum(batch_and_lanes).reshape(heads, 2, channels, dt_rank)
        ddown_weight, dup_weight = jnp.unstack(drank_weights, axis=1)
        dbias, dD = jnp.unstack(dchannel_weights.sum(batch_and_lanes), axis=1)
        return _make_gradients(
            operands,
            du,
            A=dA,
            D=dD,
            delta_bias=dbias,
            B_weight=dB_weight,
            C_weight=dC_weight,
            dt_down_weight=ddown_weight,
            dt_up_weight=dup_weight,
        )

    def _pack_inputs(self, operands: MultiHeadOperands) -> tuple[Array, ...]:
        return (
            _clip_order(operands),
            _pad_to_lanes(jnp.stack([operands.B_weight, operands.C_weight, operands.A], 1)),
            jnp.stack([operands.dt_down_weight, operands.dt_up_weight], 1),
            jnp.stack([operands.delta_bias, operands.D], 1),
            operands.u,
        )


def _split_channel_blocks(x: Float[Array, "g d rows"]) -> Float[Array, "g blocks rows 16"]:
    return rearrange(x, "g (block lane) rows -> g block rows lane", lane=LANES)


@dataclasses.dataclass(frozen=True)
class CpuWideMultiHeadScan(_CpuKernel[MultiHeadOperands]):
    """`multi_head_scan` with the kernels in `wide`, for a multiple of 16 channels."""

    def get_unsupported_reason(self, operands: MultiHeadOperands) -> str | None:
        if operands.sizes.d_state > _MAX_WIDE_D_STATE:
            return f"A must have at most {_MAX_WIDE_D_STATE} states, got {operands.sizes.d_state}"
        return get_channel_count_reason(operands.sizes.channels)

    def get_residual_size(self, operands: MultiHeadOperands) -> int:
        return math.prod(self._get_residual_shape(operands.sizes))

    def make_test_problem(
        self, operands: MultiHeadOperands
    ) -> tuple[Kernel[MultiHeadOperands], MultiHeadOperands]:
        return self, make_specs_like(operands, _TEST_SIZES._replace(channels=2 * LANES, d_state=7))

    def forward(
        self, operands: MultiHeadOperands, save_residuals: bool
    ) -> tuple[Tokens, Residuals | None]:
        shapes = [operands.sizes[:4], self._get_residual_shape(operands.sizes, save_residuals)]
        inputs = *self._pack_weights(operands), operands.u
        y, residuals = _call_kernel("wide_forward", shapes, *inputs)
        return y, residuals.ravel() if save_residuals else None

    def backward(
        self, operands: MultiHeadOperands, residuals: Residuals | None, dy: Tokens
    ) -> MultiHeadOperands:
        assert residuals is not None
        order, x_proj_panels, *blocked_weights = self._pack_weights(operands)
        x_proj_blocks = _split_channel_blocks(operands.concatenate_x_proj())
        du, *per_sample_gradients = _call_kernel(
            "wide_backward",
            [dy.shape, *((len(dy), *x.shape) for x in (x_proj_blocks, *blocked_weights))],
            order,
            x_proj_panels,
            *blocked_weights,
            x_proj_blocks,
            operands.u,
            residuals.reshape(self._get_residual_shape(operands.sizes)),
            dy,
        )
        dx_proj, dup_weight, dA, dchannel_weights = (
            rearrange(x.sum(0), "g block rows lane -> g (block lane) rows")
            for x in per_sample_gradients
        )
        ddown_weight, dB_weight, dC_weight = operands.split_features(dx_proj)
        dbias, dD = jnp.unstack(dchannel_weights, axis=-1)
        return _make_gradients(
            operands,
            du,
            A=dA,
            D=dD,
            delta_bias=dbias,
            B_weight=dB_weight,
            C_weight=dC_weight,
            dt_down_weight=ddown_weight,
            dt_up_weight=dup_weight,
        )

    def _get_residual_shape(self, sizes: Sizes, save_residuals: bool = True) -> tuple[int, ...]:
        leading_axes = _get_residual_shape(sizes, save_residuals)[:3]
        return (*leading_axes, sizes.channels // LANES, sizes.d_state, LANES)

    def _pack_weights(self, operands: MultiHeadOperands) -> tuple[Array, ...]:
        x_proj_panels = rearrange(
            _pad_to_lanes(operands.concatenate_x_proj()),
            "g (block d) (panel lane) -> g panel block d lane",
            d=LANES,
            lane=LANES,
        )
        channel_weights = jnp.stack([operands.delta_bias, operands.D], -1)
        weights = operands.dt_up_weight, operands.A, channel_weights
        return _clip_order(operands), x_proj_panels, *map(_split_channel_blocks, weights)
