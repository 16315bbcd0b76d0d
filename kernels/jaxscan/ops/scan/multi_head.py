"""The public function `multi_head_scan`: the scan with its projections and per-head orders."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxscan.backends import dispatch
from jaxscan.backends.op import Implementation, Op
from jaxscan.ops.arguments import check_arrays, get_compute_dtype
from jaxscan.ops.scan.cpu.kernels import CpuNarrowMultiHeadScan, CpuWideMultiHeadScan
from jaxscan.ops.scan.gpu.kernels import GpuFusedMultiHeadScan, GpuUnfusedMultiHeadScan
from jaxscan.ops.scan.layers import apply_multi_head_layer
from jaxscan.ops.scan.operands import MAX_KERNEL_D_STATE, MultiHeadOperands, sample_scan_operands
from jaxscan.ops.scan.selective import SELECTIVE_SCAN, check_d_state, dispatch_scan

MULTI_HEAD_SCAN = Op[MultiHeadOperands](
    name="selective scan",
    xla_implementations={
        name: functools.partial(apply_multi_head_layer, run_scan)
        for name, run_scan in SELECTIVE_SCAN.xla_implementations.items()
    },
    kernels=(
        GpuFusedMultiHeadScan(),
        GpuUnfusedMultiHeadScan(),
        CpuWideMultiHeadScan(),
        CpuNarrowMultiHeadScan(),
    ),
    make_abstract_result=lambda operands: jnp.broadcast_to(operands.u, operands.sizes[:4]),
    sample_operands=sample_scan_operands,
    logs_selection=True,
)


@functools.partial(jax.jit, static_argnames=("implementation", "interpret"))
def multi_head_scan(
    x: Float[Array, "batch length #heads channels"],
    order: Int[Array, "heads length"],
    inverse: Int[Array, "heads length"],
    x_proj: Float[Array, "heads features channels"],
    dt_proj: Float[Array, "heads channels rank"],
    dt_bias: Float[Array, "heads channels"],
    A: Float[Array, "heads channels states"],
    D: Float[Array, "heads channels"],
    *,
    implementation: Implementation = "auto",
    interpret: bool = False,
) -> Float[Array, "batch length heads channels"]:
    """Runs a selective scan for each head, over the tokens in that head's order.

    Head k scans u = x[:, order[k], k], with

        dt_low_rank, B, C = split(x_proj[k] @ u)
        dt = softplus(dt_proj[k] @ dt_low_rank + dt_bias[k])

    Args:
        x: Tokens of shape (batch, length, heads, channels), or with one head that all heads read.
        order: One permutation of the token indices per head, of shape (heads, length).
        inverse: The inverse of each permutation, with the shape of `order`.
        x_proj: The input projection, of shape (heads, rank + 2 * states, channels).
        dt_proj: The projection to the step size, of shape (heads, channels, rank).
        dt_bias: The bias of the step size, of shape (heads, channels).
        A: The negative diagonal state matrix, of shape (heads, channels, states).
        D: The weight of the skip connection, of shape (heads, channels).
        implementation: As for `selective_scan`.
        interpret: As for `selective_scan`.

    Returns:
        An array of shape (batch, length, heads, channels), in the token order and dtype of x.

    Raises:
        ValueError: If a shape, `implementation` or `interpret` is invalid.
        TypeError: If x or a weight does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    check_arrays(
        A=(A, "heads channels states"),
        x=(x, "batch length 1 channels" if x.shape[2:3] == (1,) else "batch length heads channels"),
        x_proj=(x_proj, "heads features channels"),
        dt_proj=(dt_proj, "heads channels rank"),
        dt_bias=(dt_bias, "heads channels"),
        D=(D, "heads channels"),
    )
    heads, _, d_state = A.shape
    dt_rank = dt_proj.shape[-1]
    check_d_state(d_state)
    if x_proj.shape[1] != dt_rank + 2 * d_state:
        raise ValueError(
            f"x_proj.shape[1] must be rank + 2 * states = {dt_rank + 2 * d_state}, got"
            f" {x_proj.shape[1]}"
        )
    if not order.shape == inverse.shape == (heads, x.shape[1]):
        raise ValueError(
            f"order and inverse must have shape {(heads, x.shape[1])}, got {order.shape} and"
            f" {inverse.shape}"
        )
    x_proj, dt_proj, dt_bias, A, D = (
        weight.astype(get_compute_dtype(x)) for weight in (x_proj, dt_proj, dt_bias, A, D)
    )
    dt_down_weight, B_weight, C_weight = jnp.split(x_proj.mT, [dt_rank, dt_rank + d_state], -1)
    operands = MultiHeadOperands(
        u=x,
        A=A,
        D=D,
        delta_bias=dt_bias,
        B_weight=B_weight,
        C_weight=C_weight,
        dt_down_weight=dt_down_weight,
        dt_up_weight=dt_proj,
        order=order.astype(jnp.int32),
        inverse=inverse.astype(jnp.int32),
    )
    if x.size == 0:
        return jnp.zeros(operands.sizes[:4], x.dtype)
    if d_state <= MAX_KERNEL_D_STATE:
        return dispatch.apply_op(MULTI_HEAD_SCAN, operands, implementation, interpret)
    run_scan = functools.partial(dispatch_scan, implementation=implementation, interpret=interpret)
    return apply_multi_head_layer(run_scan, operands)
