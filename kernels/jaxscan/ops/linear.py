"""`linear`, with a gradient in a form that XLA compiles well for a CPU."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.backends import dispatch
from jaxscan.backends.cpu.backend import XLA_CPU
from jaxscan.backends.cpu.layout import LANES
from jaxscan.backends.op import Implementation, Kernel, Op, Residuals, make_float32_spec
from jaxscan.ops.arguments import check_arrays

_MAX_STRIP_ROWS = 512
_MIN_STRIP_ROWS = 128  # Exclusive.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """The arguments of `linear`."""

    x: Float[Array, "... i"]
    weight: Float[Array, "o i"]
    x_is_shared: bool = dataclasses.field(default=False, metadata={"static": True})


def linear_ref(operands: Operands) -> Float[Array, "... o"]:
    """Returns x @ weight.T."""
    return operands.x @ operands.weight.T


def _materialize_rhs(matrix: Float[Array, "i o"]) -> Float[Array, "i o"]:
    """Stops XLA from folding a transpose into the right-hand side of a bfloat16 matmul on a CPU.

    XLA would then not use the CPU's bfloat16 instructions.
    """
    if matrix.dtype != jnp.bfloat16:
        return matrix
    return jax.lax.platform_dependent(matrix, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def sum_outer_products(
    a: Float[Array, "*rows i"], b: Float[Array, "*rows o"]
) -> Float[Array, "i o"]:
    """Returns a.T @ b in float32, over cache-sized strips if the rows divide into equal ones."""
    row_count = math.prod(a.shape[:-1])
    strip_count, strip_rows = min(row_count, 1), row_count
    for candidate in range(_MAX_STRIP_ROWS, _MIN_STRIP_ROWS, -LANES):
        if row_count and row_count % candidate == 0:
            strip_count, strip_rows = row_count // candidate, candidate
            break
    strips = (x.reshape(strip_count, strip_rows, x.shape[-1]) for x in (a, b))
    products = jnp.einsum("kni,kno->kio", *strips, preferred_element_type=jnp.float32)
    total: Array = jax.lax.optimization_barrier(products.sum(0))
    return total


@dataclasses.dataclass(frozen=True)
class CpuLinearGradient(Kernel[Operands]):
    """Replaces autodiff's matmuls, for which XLA copies dy and converts bfloat16 to float32."""

    backend = XLA_CPU
    gradient_only = True

    def is_faster_than_xla(self, operands: Operands) -> bool:
        output_channels, input_channels = operands.weight.shape
        is_bfloat16 = operands.x.dtype == jnp.bfloat16
        return operands.x_is_shared or output_channels > input_channels or is_bfloat16

    def backward(
        self, operands: Operands, residuals: Residuals | None, dy: Float[Array, "... o"]
    ) -> Operands:
        dweight = sum_outer_products(operands.x, dy).T
        dx = dy @ _materialize_rhs(operands.weight)
        return dataclasses.replace(operands, x=dx, weight=dweight)

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        return self, Operands(make_float32_spec(2, 5, 3), make_float32_spec(7, 3))


LINEAR = Op(
    name="linear map",
    xla_implementations={"reference": linear_ref},
    kernels=(CpuLinearGradient(),),
    make_abstract_result=linear_ref,
)


@functools.partial(jax.jit, static_argnames=("x_is_shared", "implementation"))
def linear(
    x: Float[Array, "*rows inputs"],
    weight: Float[Array, "outputs inputs"],
    *,
    x_is_shared: bool = False,
    implementation: Implementation = "auto",
) -> Float[Array, "*rows outputs"]:
    """Computes x @ weight.T.

    Args:
        x: The input, of shape (*rows, inputs).
        weight: A matrix of shape (outputs, inputs), which is cast to the dtype of x.
        x_is_shared: A hint that another linear map has the same input, so that both weight
            gradients can use one copy of x.
        implementation: "auto", "cpu" or "reference"; see `selective_scan`.

    Returns:
        An array of shape (*rows, outputs), in the dtype of x.

    Raises:
        ValueError: If a shape or `implementation` is invalid.
        TypeError: If an array does not have a floating-point dtype.
        CannotRunError: If an explicit `implementation` cannot run.
    """
    check_arrays(x=(x, "... inputs"), weight=(weight, "outputs inputs"))
    weight = _materialize_rhs(weight.astype(x.dtype).T).T
    return dispatch.apply_op(LINEAR, Operands(x, weight, x_is_shared), implementation)
