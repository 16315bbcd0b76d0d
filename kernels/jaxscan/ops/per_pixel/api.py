"""The public class `PerPixel`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscan.backends import dispatch
from jaxscan.backends.op import Implementation, Op, sample_bfloat16_exact
from jaxscan.ops.arguments import check_arrays
from jaxscan.ops.per_pixel.reference import run_program
from jaxscan.ops.pixel_program.cpu import CpuPixelProgram
from jaxscan.ops.pixel_program.program import Operation, Program, Step

_run_reference = functools.partial(run_program, implementation="reference")

PER_PIXEL = Op[Program](
    name="per-pixel",
    xla_implementations={
        "layers": functools.partial(run_program, implementation="auto"),
        "reference": _run_reference,
    },
    kernels=(CpuPixelProgram(allow_bfloat16=True), CpuPixelProgram(allow_bfloat16=False)),
    make_abstract_result=_run_reference,
    sample_operands=sample_bfloat16_exact,
)


@functools.partial(jax.jit, static_argnames="implementation")
def _evaluate_program(program: Program, implementation: Implementation) -> Array:
    return dispatch.apply_op(PER_PIXEL, program, implementation)


@dataclasses.dataclass(frozen=True, eq=False)
class PerPixel:
    """A lazy array of shape (*pixels, channels), defined by a graph of per-pixel layers.

    Start with `PerPixel.of(x)`, add layers with the methods, `+` and `*`, and call `evaluate`. A
    CPU evaluates the whole graph in one pass over memory, and other devices run one op per layer.
    The backward pass recomputes the layers as separate ops. Every method raises ValueError if an
    argument has the wrong shape.
    """

    operation: Operation
    sources: tuple["PerPixel", ...]
    arrays: tuple[Array, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    epsilon: float = 0

    __array_priority__ = 1000  # Makes `array + self` call `__radd__`.

    @classmethod
    def of(cls, x: "Float[Array, '*pixels channels'] | PerPixel") -> "PerPixel":
        """Wraps the floating-point array x. A `PerPixel` is returned unchanged."""
        if isinstance(x, PerPixel):
            return x
        check_arrays(x=(x, "... channels"))
        return cls("input", (), (x,), x.shape, x.dtype)

    def _append_layer(self, operation: Operation, *arrays: Array, **changes: Any) -> "PerPixel":
        changes.setdefault("sources", (self,))
        return dataclasses.replace(self, operation=operation, arrays=arrays, **changes)

    def _wrap_operand(self, name: str, operand: Any) -> "PerPixel":
        if operand.shape != self.shape:
            raise ValueError(f"{name} must have shape {self.shape}, got {operand.shape}")
        return PerPixel.of(operand)

    def astype(self, dtype: Any) -> "PerPixel":
        """Casts to `dtype`. The CPU kernel rounds only the operands of matmuls."""
        return self if dtype == self.dtype else self._append_layer("cast", dtype=np.dtype(dtype))

    def layer_norm(
        self, weight: Array, bias: Array, gate: Any = None, *, epsilon: float = 1e-5
    ) -> "PerPixel":
        """Applies `jaxscan.layer_norm`.

        Args:
            weight: The scale, of shape (channels,).
            bias: The offset, of shape (channels,).
            gate: An optional array or `PerPixel` of this shape, whose SiLU multiplies the result.
            epsilon: The value added to the variance.
        """
        sources = (self,) if gate is None else (self, self._wrap_operand("gate", gate))
        if not weight.shape == bias.shape == self.shape[-1:]:
            raise ValueError(
                f"weight and bias must have shape {self.shape[-1:]}, got {weight.shape} and"
                f" {bias.shape}"
            )
        return self._append_layer("norm", weight, bias, sources=sources, epsilon=epsilon)

    def linear(self, weight: Float[Array, "outputs inputs"]) -> "PerPixel":
        """Applies `jaxscan.linear`, with a `weight` of shape (outputs, channels)."""
        if weight.shape[1:] != self.shape[-1:]:
            raise ValueError(
                f"weight must have shape (outputs, {self.shape[-1]}), got {weight.shape}"
            )
        return self._append_layer("linear", weight, shape=(*self.shape[:-1], weight.shape[0]))

    def conv3x3(self, weight: Float[Array, "3 3 inputs outputs"]) -> "PerPixel":
        """Applies `jaxscan.conv3x3`, with a `weight` of shape (3, 3, channels, outputs).

        The convolution reads neighbouring pixels, so the preceding layers are evaluated first.
        """
        if len(self.shape) != 4:
            raise ValueError(
                f"the input must have shape (batch, height, width, channels), got {self.shape}"
            )
        if weight.shape[:-1] != (3, 3, self.shape[-1]):
            raise ValueError(
                f"weight must have shape (3, 3, {self.shape[-1]}, outputs), got {weight.shape}"
            )
        before_cast = self.sources[0] if self.operation == "cast" else self
        x = PerPixel.of(before_cast.evaluate()).astype(self.dtype)
        return x._append_layer("convolve", weight, shape=(*self.shape[:-1], weight.shape[-1]))

    def __add__(self, other: Any) -> "PerPixel":
        """Adds an array or `PerPixel` of the same shape, or an array of shape (channels,)."""
        dtype = jnp.result_type(self.dtype, other.dtype)
        if other.shape == self.shape[-1:] and not isinstance(other, PerPixel):
            return self._append_layer("add_bias", other, dtype=dtype)
        sources = self, self._wrap_operand("the other operand", other)
        return self._append_layer("add", sources=sources, dtype=dtype)

    __radd__ = __add__

    def __mul__(self, other: Any) -> "PerPixel":
        """Multiplies by an array or `PerPixel` of the same shape."""
        dtype = jnp.result_type(self.dtype, other.dtype)
        sources = self, self._wrap_operand("the other operand", other)
        return self._append_layer("multiply", sources=sources, dtype=dtype)

    def evaluate(self, implementation: Implementation = "auto") -> Float[Array, "*pixels channels"]:
        """Computes the array.

        Args:
            implementation: "auto", "cpu", "layers" or "reference"; see `selective_scan`.

        Raises:
            CannotRunError: If an explicit `implementation` cannot run.
        """
        if self.operation == "input":
            return self.arrays[0]
        arrays: list[Array] = []
        steps: list[Step] = []

        @functools.cache
        def add_step(node: PerPixel) -> int:
            """Appends `node` after its sources, and returns its index in `steps`."""
            sources = tuple(map(add_step, node.sources))
            array_indices = tuple(range(len(arrays), len(arrays) + len(node.arrays)))
            arrays.extend(node.arrays)
            channels, dtype = node.shape[-1], node.dtype.name
            steps.append(
                Step(node.operation, sources, array_indices, channels, dtype, node.epsilon)
            )
            return len(steps) - 1

        add_step(self)
        return _evaluate_program(Program(tuple(arrays), tuple(steps)), implementation)
