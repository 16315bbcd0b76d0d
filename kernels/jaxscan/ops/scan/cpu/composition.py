"""Wraps a kernel for the bare recurrence in the XLA code for dt and the skip connection."""

import jax

from jaxscan.backends.op import Kernel, Residuals
from jaxscan.ops.scan.layers import apply_scan_layer
from jaxscan.ops.scan.operands import RecurrenceOperands, ScanOperands, ScanResult


def run_layer_forward(
    kernel: Kernel[RecurrenceOperands], operands: ScanOperands, save_residuals: bool
) -> tuple[ScanResult, Residuals | None]:
    """Returns the result of `apply_scan_layer` around `kernel`, and the kernel's residuals."""
    residuals = None

    def run_recurrence(recurrence: RecurrenceOperands) -> ScanResult:
        nonlocal residuals
        result, residuals = kernel.forward(recurrence, save_residuals)
        return result

    result = apply_scan_layer(run_recurrence, operands)
    return result, residuals


def run_layer_backward(
    kernel: Kernel[RecurrenceOperands],
    operands: ScanOperands,
    residuals: Residuals | None,
    cotangent: ScanResult,
) -> ScanOperands:
    """Returns the gradients of `operands`, without running the kernel's forward pass again."""

    def make_abstract_result(recurrence: RecurrenceOperands) -> ScanResult:
        """The layer is linear in the recurrence's result, so its values are never used."""
        return ScanResult(recurrence.u, recurrence.state)

    run_recurrence = jax.custom_vjp(make_abstract_result)
    run_recurrence.defvjp(
        lambda recurrence: (make_abstract_result(recurrence), recurrence),
        lambda recurrence, dresult: (kernel.backward(recurrence, residuals, dresult),),
    )
    _, pullback = jax.vjp(lambda x: apply_scan_layer(run_recurrence, x), operands)
    gradients: ScanOperands = pullback(cotangent)[0]
    return gradients
