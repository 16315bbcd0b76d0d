"""The public functions `selective_scan`, `selective_scan_with_state` and `scans_saveable`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.backends import dispatch, unstable
from jaxscan.backends.op import Implementation, Op
from jaxscan.ops.arguments import cast_parameters, check_arrays
from jaxscan.ops.scan.associative import scan_associatively
from jaxscan.ops.scan.cpu.kernels import CpuScan
from jaxscan.ops.scan.gpu.kernels import GpuScan
from jaxscan.ops.scan.layers import apply_scan_layer
from jaxscan.ops.scan.operands import (
    MAX_KERNEL_D_STATE,
    ScanOperands,
    ScanResult,
    sample_scan_operands,
)
from jaxscan.ops.scan.reference import scan_sequentially

MAX_D_STATE = 256

SELECTIVE_SCAN = Op[ScanOperands](
    name="selective scan",
    xla_implementations={
        "associative": functools.partial(apply_scan_layer, scan_associatively),
        "reference": functools.partial(apply_scan_layer, scan_sequentially),
    },
    kernels=(GpuScan(), CpuScan()),
    make_abstract_result=lambda operands: ScanResult(operands.u, operands.state),
    sample_operands=sample_scan_operands,
    logs_selection=True,
)

_STATIC_ARGUMENTS = ("delta_softplus", "implementation", "interpret")


@functools.partial(jax.jit, static_argnames=_STATIC_ARGUMENTS)
def selective_scan(
    u: Float[Array, "batch length channels"],
    delta: Float[Array, "batch length channels"],
    A: Float[Array, "channels states"],
    B: Float[Array, "batch length groups states"],
    C: Float[Array, "batch length groups states"],
    D: Float[Array, " channels"] | None = None,
    *,
    delta_bias: Float[Array, " channels"] | None = None,
    delta_softplus: bool = False,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> Float[Array, "batch length channels"]:
    """Computes Mamba's selective scan from a zero state.

        dt[t] = delta[t] + delta_bias, through a softplus if delta_softplus
        h[t] = exp(dt[t] A) h[t-1] + dt[t] B[t] u[t]
        y[t] = C[t] . h[t] + D u[t]

    The state h is float32, or float64 if u is.

    Args:
        u: The input, of shape (batch, length, channels).
        delta: The step size before its bias and softplus, with the shape of u.
        A: The diagonal state matrix, of shape (channels, states), with 1 to 256 states. It is used
            as given, so pass negative values, not their logarithms.
        B: The input matrix, of shape (batch, length, groups, states). Each group applies to
            channels / groups consecutive channels.
        C: The output matrix, with the shape of B.
        D: The optional weight of the skip connection, of shape (channels,).
        delta_bias: An optional array of shape (channels,).
        delta_softplus: Whether to apply a softplus to `delta + delta_bias`.
        implementation: "auto" selects the fastest implementation for the platform that the program
            is compiled for. "pallas", "cpu", "associative" and "reference" never fall back.
        interpret: Whether to run the "pallas" kernels in an interpreter, which needs no GPU.

    Returns:
        y, with the shape and dtype of u.

    Raises:
        ValueError: If a shape, `implementation` or `interpret` is invalid.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    operands = _make_operands(u, delta, A, B, C, D, delta_bias, delta_softplus, None)
    return dispatch_scan(operands, implementation, interpret).y.reshape(u.shape).astype(u.dtype)


@functools.partial(jax.jit, static_argnames=_STATIC_ARGUMENTS)
def selective_scan_with_state(
    u: Float[Array, "batch length channels"],
    delta: Float[Array, "batch length channels"],
    A: Float[Array, "channels states"],
    B: Float[Array, "batch length groups states"],
    C: Float[Array, "batch length groups states"],
    D: Float[Array, " channels"] | None = None,
    *,
    delta_bias: Float[Array, " channels"] | None = None,
    delta_softplus: bool = False,
    initial_state: Float[Array, "batch channels states"] | None = None,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> tuple[Float[Array, "batch length channels"], Float[Array, "batch channels states"]]:
    """Computes `selective_scan` from an initial state, and also returns the last state.

    Passing the last state to the next call continues the sequence, so a call with a length of 1 is
    a decoding step. The other arguments and the errors are those of `selective_scan`.

    Args:
        initial_state: h before the first token, of shape (batch, channels, states). The default is
            zeros.

    Returns:
        y, with the shape and dtype of u, and h after the last token, of shape (batch, channels,
        states).
    """
    operands = _make_operands(u, delta, A, B, C, D, delta_bias, delta_softplus, initial_state)
    if operands.state is None:
        zeros = jnp.zeros((len(u), *operands.A.shape), operands.A.dtype)
        operands = dataclasses.replace(operands, state=zeros)
    y, last_state = dispatch_scan(operands, implementation, interpret)
    assert last_state is not None
    return y.reshape(u.shape).astype(u.dtype), last_state.reshape(len(u), *A.shape)


def scans_saveable(primitive: Any, *_: Any, **__: Any) -> bool:
    """A `jax.checkpoint` policy that saves the outputs and residuals of the scan kernels."""
    return unstable.is_saving_forward_pass(primitive)


def check_d_state(d_state: int) -> None:
    """Raises ValueError unless `d_state`, the size of the last axis of A, is supported."""
    if not 1 <= d_state <= MAX_D_STATE:
        raise ValueError(f"A must have 1 to {MAX_D_STATE} states, got {d_state}")


def _make_operands(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None,
    delta_bias: Array | None,
    delta_softplus: bool,
    initial_state: Array | None,
) -> ScanOperands:
    """Validates the arguments, splits the channels into groups, and converts the dtypes."""
    check_arrays(
        u=(u, "batch length channels"),
        delta=(delta, "batch length channels"),
        A=(A, "channels states"),
        B=(B, "batch length groups states"),
        C=(C, "batch length groups states"),
        D=(D, "channels"),
        delta_bias=(delta_bias, "channels"),
        initial_state=(initial_state, "batch channels states"),
    )
    batch, length, groups, d_state = B.shape
    channels = len(A)
    check_d_state(d_state)
    if groups == 0 or channels % groups:
        raise ValueError(f"the group count of B must divide the {channels} channels, got {groups}")
    zeros = jnp.zeros(channels)
    grouped = groups, channels // groups
    operands = ScanOperands(
        u=u.reshape(batch, length, *grouped),
        A=A.reshape(*grouped, d_state),
        D=(zeros if D is None else D).reshape(grouped),
        delta_bias=(zeros if delta_bias is None else delta_bias).reshape(grouped),
        delta=delta.reshape(batch, length, *grouped),
        B=B,
        C=C,
        delta_softplus=delta_softplus,
        state=None if initial_state is None else initial_state.reshape(batch, *grouped, d_state),
    )
    converted = cast_parameters(operands, u)
    # With several kernel calls, their results must be summed before they are rounded.
    if d_state > MAX_KERNEL_D_STATE or converted.A.dtype != jnp.float32:
        return converted
    # The kernels read bfloat16 sequences directly.
    sequences = {name: getattr(operands, name) for name in ("u", "delta", "B", "C")}
    unconverted = {name: x for name, x in sequences.items() if x.dtype == jnp.bfloat16}
    return dataclasses.replace(converted, **unconverted)


# Under jit, the equal-sized slices of a large state are traced and lowered once.
_apply_op_jitted = jax.jit(dispatch.apply_op, static_argnums=(0, 2, 3))


def dispatch_scan(
    operands: ScanOperands, implementation: Implementation, interpret: bool
) -> ScanResult:
    """Runs the scan on validated `operands`, with one kernel call for each 16 states."""
    dispatch.check_options(SELECTIVE_SCAN, implementation, interpret)
    if operands.u.size == 0:
        return ScanResult(operands.u, operands.state)

    def slice_states(start: int) -> ScanOperands:
        A, B, C, state = jax.tree.map(
            lambda x: x[..., start : start + MAX_KERNEL_D_STATE],
            (operands.A, operands.B, operands.C, operands.state),
        )
        D = jnp.zeros_like(operands.D) if start else operands.D  # Add the skip connection once.
        return dataclasses.replace(operands, A=A, B=B, C=C, D=D, state=state)

    slices = [slice_states(i) for i in range(0, operands.sizes.d_state, MAX_KERNEL_D_STATE)]
    # The XLA implementations process all states in one call.
    if len(slices) == 1 or not dispatch.select_candidates(
        SELECTIVE_SCAN, slices[0], implementation
    ):
        return dispatch.apply_op(SELECTIVE_SCAN, operands, implementation, interpret)
    results = [_apply_op_jitted(SELECTIVE_SCAN, x, implementation, interpret) for x in slices]
    partial_ys, last_states = zip(*results, strict=True)
    last_state = None if operands.state is None else jnp.concatenate(last_states, -1)
    return ScanResult(functools.reduce(jnp.add, partial_ys), last_state)
