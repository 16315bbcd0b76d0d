"""Runs an op through one of its kernels, which is selected when the program is lowered.

During tracing the platform is unknown, and the operands' shapes only narrow the kernels down to a
list of candidates. Each candidate has its own residual array. Those of the candidates that are not
selected are zeros, which the compiler removes.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxscan.backends import selfcheck, switch
from jaxscan.backends.gpu import launcher
from jaxscan.backends.op import CannotRunError, Kernel, Op, Residuals, cast_like
from jaxscan.backends.unstable import defer_to_lowering, unify_varying_axes

type ResidualsByKernel = list[Residuals | None]

logger = logging.getLogger("jaxscan")


def check_options(op: Op[Any], implementation: str, interpret: bool) -> None:
    """Raises ValueError if `op` has no such `implementation`, or it cannot be interpreted."""
    if implementation not in op.implementations:
        raise ValueError(
            f"implementation must be one of {op.implementations}, got {implementation!r}"
        )
    if interpret and implementation != "pallas":
        raise ValueError(f"interpret=True requires implementation='pallas', got {implementation!r}")


def apply_op[T](op: Op[T], operands: T, implementation: str, interpret: bool = False) -> Any:
    """Returns the differentiable result of `op` on `operands`.

    Args:
        op: The op to apply.
        operands: A tree of validated arrays.
        implementation: One of `op.implementations`.
        interpret: Whether GPU kernels run in the interpreter.

    Raises:
        ValueError: If `implementation` or `interpret` is invalid.
        CannotRunError: If an explicit `implementation` does not support the operands or platform.
    """
    check_options(op, implementation, interpret)
    operands = unify_varying_axes(operands)
    kernels = select_candidates(op, operands, implementation)
    if not kernels:
        name = implementation if implementation in op.xla_implementations else op.fallback
        return op.xla_implementations[name](operands)
    call = OpCall(op, kernels, implementation, interpret, jax.config.jax_default_matmul_precision)
    function = jax.custom_vjp(call.compute_result)
    if all(kernel.forward_only for kernel in kernels):
        # Differentiating during tracing lets a checkpoint policy see the intermediate values.
        function.defvjp(
            functools.partial(jax.vjp, call.run_fallback), lambda pullback, dy: pullback(dy)
        )
    else:
        # With optimize_remat, a pass that will be recomputed saves no residuals.
        function.defvjp(call.forward, call.backward, optimize_remat=call.has_residuals(operands))
    return function(operands)


def select_candidates[T](op: Op[T], operands: T, implementation: str) -> tuple[Kernel[T], ...]:
    """Returns the kernels of `op` that `implementation` may use for `operands`, on any platform.

    Raises:
        CannotRunError: If `implementation` names a backend with no kernel for these operands.
    """
    if implementation in op.xla_implementations:
        return ()
    common_reason = switch.get_disabled_reason()
    if not common_reason and any(x.dtype == jnp.float64 for x in jax.tree.leaves(operands)):
        common_reason = "the kernels do not support float64 operands"

    def get_reason(kernel: Kernel[T]) -> str | None:
        return common_reason or kernel.get_unsupported_reason(operands)

    if implementation == "auto":
        supported = (kernel for kernel in op.kernels if not get_reason(kernel))
        return tuple(kernel for kernel in supported if kernel.is_faster_than_xla(operands))
    requested = [kernel for kernel in op.kernels if kernel.backend.implementation == implementation]
    for kernel in requested:
        if not get_reason(kernel):
            return (kernel,)
    reason = get_reason(requested[-1])  # The last kernel is the most general.
    raise CannotRunError(f"implementation={implementation!r} cannot run: {reason}")


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)


def _drop_integer_leaves[T](tree: T) -> T:
    result: T = jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)
    return result


@dataclasses.dataclass(frozen=True)
class OpCall[T]:
    """One call of an op, with the functions that make up its `jax.custom_vjp`."""

    op: Op[T]
    kernels: tuple[Kernel[T], ...]
    """The result of `select_candidates`."""
    implementation: str
    interpret: bool
    matmul_precision: str | None
    """Recorded during tracing, because the caller's context has exited by the time of lowering."""

    def has_residuals(self, operands: T) -> bool:
        """Returns whether any candidate saves residuals for `operands`."""
        return any(kernel.get_residual_size(operands) for kernel in self.kernels)

    def compute_result(self, operands: T) -> Any:
        """Returns the op's result without saving residuals."""
        if self.implementation == "auto" and all(kernel.gradient_only for kernel in self.kernels):
            return self.run_fallback(operands)

        def lower_primal(platform: str, operands: T) -> Any:
            return self._lower_forward(platform, operands, save_residuals=False)[0]

        result = defer_to_lowering(lower_primal, self.op.make_abstract_result, operands)
        return self.op.insert_inputs(operands, result)

    def forward(self, operands: T) -> tuple[Any, tuple[T, ResidualsByKernel]]:
        """Returns the op's result and the values that `backward` needs."""
        if not self.has_residuals(operands):
            return self.compute_result(operands), (operands, self._make_zero_residuals(operands))
        result, residuals_by_kernel = defer_to_lowering(
            functools.partial(self._lower_forward, save_residuals=True),
            lambda x: (self.op.make_abstract_result(x), self._make_zero_residuals(x)),
            operands,
        )
        return result, (operands, residuals_by_kernel)

    def backward(self, saved: tuple[T, ResidualsByKernel], cotangent: Any) -> tuple[T]:
        """Returns the operands' gradients, given `forward`'s second result and the `cotangent`."""
        gradients = defer_to_lowering(
            self._lower_backward, lambda x, *_: _drop_integer_leaves(x), *saved, cotangent
        )
        return (gradients,)

    def run_fallback(self, operands: T) -> Any:
        """Returns the result of the op's fastest XLA implementation."""
        return self.op.xla_implementations[self.op.fallback](operands)

    def select_kernel(self, platform: str, operands: T, with_gradients: bool) -> Kernel[T] | None:
        """Returns the kernel to use on `platform`, or None for the XLA implementation.

        For "auto", this runs any self-check that is due, and logs the selection.

        Raises:
            CannotRunError: If an explicit implementation cannot run on `platform`.
        """
        if self.implementation != "auto":
            return self._get_requested_kernel(platform)
        for kernel in self.kernels:
            lacks_pass = kernel.forward_only if with_gradients else kernel.gradient_only
            if kernel.backend.platform != platform or lacks_pass:
                continue
            if reason := kernel.backend.get_unsupported_reason():
                _log_once(logging.WARNING, f"Using the slower XLA implementation: {reason}")
                return None
            if not kernel.needs_self_check or selfcheck.passes_self_check(
                self.op, kernel, operands, with_gradients
            ):
                self._log_selection(platform, kernel.backend.implementation)
                return kernel
        reasons = [
            kernel.get_unsupported_reason(operands)
            for kernel in self.op.kernels
            if kernel.backend.platform == platform
        ]
        self._log_selection(platform, self.op.fallback, reasons[-1] if reasons else None)
        return None

    def _get_requested_kernel(self, platform: str) -> Kernel[T]:
        (kernel,) = self.kernels
        if self.interpret:
            return kernel
        argument = f"implementation={self.implementation!r}"
        if platform != kernel.backend.platform:
            raise CannotRunError(
                f"{argument} requires {kernel.backend.requirement}, but is being compiled for"
                f" {platform}"
            )
        if reason := kernel.backend.get_unsupported_reason():
            raise CannotRunError(f"{argument} cannot run: {reason}")
        return kernel

    def _log_selection(
        self, platform: str, implementation: str, unsupported_reason: str | None = None
    ) -> None:
        message = f"{self.op.name.capitalize()} on {platform}: implementation {implementation!r}"
        if not self.op.logs_selection:
            _log_once(logging.DEBUG, message)
        elif unsupported_reason:
            message += f", because the kernel cannot run: {unsupported_reason}"
            _log_once(logging.WARNING, message)
        else:
            _log_once(logging.INFO, message)

    def _make_zero_residuals(self, operands: T) -> ResidualsByKernel:
        sizes = (kernel.get_residual_size(operands) for kernel in self.kernels)
        zeros = [jnp.zeros(size, jnp.float32) if size else None for size in sizes]
        return unify_varying_axes((zeros, operands))[0]

    @contextlib.contextmanager
    def _enter_kernel_context(self) -> Iterator[None]:
        with (
            jax.default_matmul_precision(self.matmul_precision),
            jax.enable_x64(False),  # The kernels' constants and indices are 32-bit.
            launcher.interpret_mode(self.interpret),
        ):
            yield

    def _lower_forward(
        self, platform: str, operands: T, save_residuals: bool
    ) -> tuple[Any, ResidualsByKernel]:
        kernel = self.select_kernel(platform, operands, with_gradients=save_residuals)
        residuals_by_kernel = self._make_zero_residuals(operands) if save_residuals else []
        with self._enter_kernel_context():
            if kernel is None or kernel.gradient_only:
                return self.run_fallback(operands), residuals_by_kernel
            result, residuals = kernel.forward(operands, save_residuals)
        if save_residuals:
            residuals_by_kernel[self.kernels.index(kernel)] = residuals
        # A kernel may return float32 instead of a narrower dtype.
        return cast_like(result, self.op.make_abstract_result(operands)), residuals_by_kernel

    def _lower_backward(
        self, platform: str, operands: T, residuals_by_kernel: ResidualsByKernel, cotangent: Any
    ) -> T:
        kernel = self.select_kernel(platform, operands, with_gradients=True)
        with self._enter_kernel_context():
            if kernel is None or kernel.forward_only:
                _, pullback = jax.vjp(self.run_fallback, operands)
                (gradients,) = pullback(cotangent)
            else:
                residuals = residuals_by_kernel[self.kernels.index(kernel)]
                gradients = kernel.backward(operands, residuals, cotangent)
        return cast_like(_drop_integer_leaves(gradients), _drop_integer_leaves(operands))
