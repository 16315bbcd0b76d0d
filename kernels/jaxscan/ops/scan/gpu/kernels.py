"""The JAX side of the scan's GPU kernels: it packs the weights and runs each pass's launches."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from einops import rearrange, reduce
from jaxtyping import Array, Float

from jaxscan.backends.gpu import launcher
from jaxscan.backends.gpu.backend import GPU, get_size_limit_reason
from jaxscan.backends.op import Kernel, Op, Residuals, copy_dtypes
from jaxscan.ops.rounding import round_cotangent
from jaxscan.ops.scan.gpu.backward import make_backward_launch
from jaxscan.ops.scan.gpu.carry import make_carry_launch
from jaxscan.ops.scan.gpu.forward import make_forward_launch
from jaxscan.ops.scan.gpu.program import TiledScan
from jaxscan.ops.scan.gpu.projections import (
    backpropagate_projections,
    compute_rounded_reference,
    project_heads,
)
from jaxscan.ops.scan.gpu.summary import make_summary_launch
from jaxscan.ops.scan.gpu.tiling import Tiling
from jaxscan.ops.scan.gpu.weight_table import Weights, pack_tables
from jaxscan.ops.scan.operands import (
    MultiHeadOperands,
    ScanOperands,
    ScanResult,
    State,
    Tokens,
    make_specs_like,
)


@dataclasses.dataclass(frozen=True)
class _GpuKernel[T: (ScanOperands, MultiHeadOperands)](Kernel[T]):
    backend = GPU
    fused: ClassVar[bool] = False

    fixed_tiling: Tiling | None = None
    """Overrides `Tiling.from_sizes`."""

    def _get_tiling(self, operands: T) -> Tiling:
        return self.fixed_tiling or Tiling.from_sizes(operands.sizes, self.fused)

    def get_unsupported_reason(self, operands: T) -> str | None:
        return get_size_limit_reason(self._get_tiling(operands).max_array_size)

    def get_residual_size(self, operands: T) -> int:
        return math.prod(self._get_tiling(operands).residual_shape)

    def make_test_problem(self, operands: T) -> tuple[Kernel[T], T]:
        tiling = self._get_tiling(operands).make_test_tiling()
        return type(self)(tiling), copy_dtypes(operands, make_specs_like(operands, tiling.sizes))


@dataclasses.dataclass(frozen=True)
class GpuScan(_GpuKernel[ScanOperands]):
    """`selective_scan` on a GPU."""

    def is_faster_than_xla(self, operands: ScanOperands) -> bool:
        # One token needs only a few elementwise operations, which XLA fuses.
        return operands.sizes.length > 1

    def forward(
        self, operands: ScanOperands, save_residuals: bool
    ) -> tuple[ScanResult, Residuals | None]:
        scan = self._make_scan(operands, _concatenate_weights(operands))
        return _run_forward(scan, operands.state, save_residuals)

    def backward(
        self, operands: ScanOperands, residuals: Residuals | None, cotangent: ScanResult
    ) -> ScanOperands:
        weights, pullback = jax.vjp(_concatenate_weights, operands)
        scan = self._make_scan(operands, weights)
        outputs, dweights, dstate = _run_backward(scan, residuals, cotangent)
        return dataclasses.replace(
            pullback(dweights)[0],
            u=outputs["du"],
            delta=outputs["ddelta"],
            B=outputs["dB"].sum(0),
            C=outputs["dC"].sum(0),
            state=dstate,
        )

    def _make_scan(self, operands: ScanOperands, weights: Weights) -> TiledScan:
        tiling = self._get_tiling(operands)
        inputs = {"u": operands.u, "delta": operands.delta, "B": operands.B, "C": operands.C}
        inputs["tables"] = pack_tables(tiling, weights)
        return TiledScan(tiling, inputs, operands.delta_softplus)


@dataclasses.dataclass(frozen=True)
class GpuFusedMultiHeadScan(_GpuKernel[MultiHeadOperands]):
    """`multi_head_scan` with the projections inside the kernels, for heads of one channel block."""

    fused = True

    def get_unsupported_reason(self, operands: MultiHeadOperands) -> str | None:
        # In a wider head, B and C are small relative to u, and each thread's projection work grows.
        tiling = self._get_tiling(operands)
        if tiling.channel_block_count > 1:
            return (
                f"a fused head must have at most {tiling.block_channels} channels, got"
                f" {operands.sizes.channels}"
            )
        return super().get_unsupported_reason(operands)

    def forward(
        self, operands: MultiHeadOperands, save_residuals: bool
    ) -> tuple[Tokens, Residuals | None]:
        weights = self._build_weights(operands)
        scan = _make_multi_head_scan(self._get_tiling(operands), operands, weights)
        result, residuals = _run_forward(scan, None, save_residuals)
        return result.y, residuals

    def backward(
        self, operands: MultiHeadOperands, residuals: Residuals | None, dy: Tokens
    ) -> MultiHeadOperands:
        weights, pullback = jax.vjp(self._build_weights, operands)
        scan = _make_multi_head_scan(self._get_tiling(operands), operands, weights)
        outputs, dweights, _ = _run_backward(scan, residuals, ScanResult(dy, None))
        (gradients,) = pullback(dweights)
        return dataclasses.replace(gradients, u=_sum_shared_input(operands, outputs["du"]))

    def _build_weights(self, operands: MultiHeadOperands) -> Weights:
        # This is a reduction, not a matmul, so that XLA fuses it and its gradient with other ops.
        delta_weight = (operands.dt_down_weight[:, :, None] * operands.dt_up_weight[:, None]).sum(
            -1
        )
        padding = self._get_tiling(operands).channel_padding
        delta_weight = jnp.pad(delta_weight, ((0, 0), (0, 0), (0, padding)))
        return _concatenate_weights(operands, operands.B_weight, operands.C_weight, delta_weight)

    def get_reference(
        self, op: Op[MultiHeadOperands], specs: MultiHeadOperands
    ) -> Callable[..., Tokens]:
        """The kernel stores, and so rounds, each head's gradient of a shared u before their sum."""

        def scan_rounded(operands: MultiHeadOperands) -> Tokens:
            u = round_cotangent(
                jnp.broadcast_to(operands.u, operands.sizes[:4]), specs.u.dtype.name
            )
            return op.xla_implementations[op.fallback](dataclasses.replace(operands, u=u))

        return scan_rounded


@dataclasses.dataclass(frozen=True)
class GpuUnfusedMultiHeadScan(_GpuKernel[MultiHeadOperands]):
    """`multi_head_scan` with XLA's projections. The kernels gather and scatter the tokens."""

    def forward(
        self, operands: MultiHeadOperands, save_residuals: bool
    ) -> tuple[Tokens, Residuals | None]:
        inputs = project_heads(operands).get_scan_inputs()
        weights = _concatenate_weights(operands)
        scan = _make_multi_head_scan(self._get_tiling(operands), operands, weights, **inputs)
        result, residuals = _run_forward(scan, None, save_residuals)
        return result.y, residuals

    def backward(
        self, operands: MultiHeadOperands, residuals: Residuals | None, dy: Tokens
    ) -> MultiHeadOperands:
        projections = project_heads(operands)
        weights, pullback = jax.vjp(_concatenate_weights, operands)
        inputs = projections.get_scan_inputs()
        scan = _make_multi_head_scan(self._get_tiling(operands), operands, weights, **inputs)
        outputs, dweights, _ = _run_backward(scan, residuals, ScanResult(dy, None))
        dB, dC = outputs["dB"].sum(0), outputs["dC"].sum(0)
        gradients = backpropagate_projections(operands, projections, outputs["ddelta"], dB, dC)
        gradients["u"] += _sum_shared_input(operands, outputs["du"])
        return dataclasses.replace(pullback(dweights)[0], **gradients)

    def get_reference(
        self, op: Op[MultiHeadOperands], specs: MultiHeadOperands
    ) -> Callable[..., Tokens]:
        return functools.partial(compute_rounded_reference, dtype=specs.u.dtype.name)


def _make_multi_head_scan(
    tiling: Tiling, operands: MultiHeadOperands, weights: Weights, **projections: Array
) -> TiledScan:
    inputs = {"u": operands.u, "order": operands.order, "tables": pack_tables(tiling, weights)}
    return TiledScan(tiling, inputs | projections, delta_softplus=True)


def _sum_shared_input(operands: MultiHeadOperands, du: Tokens) -> Float[Array, "b l #g d"]:
    return du if du.shape == operands.u.shape else du.sum(2, jnp.float32, keepdims=True)


def _concatenate_weights(
    operands: ScanOperands | MultiHeadOperands, *projections: Array
) -> Weights:
    columns = [operands.A, operands.delta_bias[..., None], operands.D[..., None], *projections]
    return jnp.concatenate(columns, -1)


def _run_forward(
    scan: TiledScan, initial_state: State | None, save_residuals: bool
) -> tuple[ScanResult, Residuals | None]:
    start_states, last_state = _compute_start_states(scan, initial_state)
    outputs = launcher.run_launch(make_forward_launch(scan, start_states, save_residuals))
    residuals = outputs["residuals"].ravel() if save_residuals else None
    return ScanResult(outputs["y"], last_state), residuals


def _run_backward(
    scan: TiledScan, residuals: Residuals | None, cotangent: ScanResult
) -> tuple[dict[str, Array], Weights, State | None]:
    """Returns the last launch's outputs, and the gradients of the weights and the initial state."""
    assert residuals is not None
    start_states, dinitial_state = _compute_start_states(scan, cotangent.state, cotangent.y)
    outputs = launcher.run_launch(make_backward_launch(scan, residuals, cotangent.y, start_states))
    return outputs, _reduce_partial_sums(scan.tiling, outputs["partial_sums"]), dinitial_state


def _compute_start_states(
    scan: TiledScan, initial_state: State | None, dy: Tokens | None = None
) -> tuple[Float[Array, "chunks n channels"], State | None]:
    """Returns each chunk's start state, and the last state if there is an `initial_state`.

    With `dy` the scan runs in reverse, and all of these states are gradients.
    """
    sizes, reverse = scan.tiling.sizes, dy is not None
    end_states = launcher.run_launch(make_summary_launch(scan, dy))["end_states"]
    if initial_state is None:
        outputs = launcher.run_launch(make_carry_launch(scan, end_states, None, reverse))
        return outputs["start_states"], None
    padded = jnp.pad(initial_state, ((0, 0), (0, 0), (0, scan.tiling.channel_padding), (0, 0)))
    padded = rearrange(padded, "b g d n -> b n (g d)")
    outputs = launcher.run_launch(make_carry_launch(scan, end_states, padded, reverse))
    last_state = rearrange(outputs["last_state"], "b n (g d) -> b g d n", g=sizes.groups)
    return outputs["start_states"], last_state[:, :, : sizes.channels]


def _reduce_partial_sums(
    tiling: Tiling, partial_sums: Float[Array, "blocks rows threads thread_channels"]
) -> Weights:
    # A warp's chunks hold different features, so that axis is summed only for A, the bias and D.
    by_chunk = reduce(
        partial_sums,
        "(block_row g block) rows (warp chunk lane) d -> g (block lane d) rows chunk",
        "sum",
        g=tiling.sizes.groups,
        block=tiling.channel_block_count,
        chunk=tiling.chunks_per_warp,
        lane=tiling.thread_group_size,
    )[:, : tiling.sizes.channels]
    split = tiling.channel_weight_count
    dprojections = rearrange(by_chunk[:, :, split:], "g d rows chunk -> g d (rows chunk)")
    dchannel_weights = by_chunk[:, :, :split].sum(-1)
    return jnp.concatenate([dchannel_weights, dprojections[..., : tiling.feature_count]], -1)
