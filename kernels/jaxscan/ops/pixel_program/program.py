"""A graph of per-pixel layers, as a pytree that can be passed to a kernel."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
from jaxtyping import Array, Float

type Operation = Literal[
    "input", "cast", "norm", "linear", "convolve", "add_bias", "add", "multiply"
]


class Step(NamedTuple):
    """One layer of a `Program`."""

    operation: Operation
    sources: tuple[int, ...]
    """The indices of the earlier steps whose results it reads."""
    arrays: tuple[int, ...]
    """The indices of its input or its weights in `Program.arrays`."""
    channels: int
    """The channel count of its result."""
    dtype: str | None = None
    """The dtype of its result. For a matmul, this selects the kernel."""
    epsilon: float = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """Steps in topological order, with the arrays that they read. The last step is the result."""

    arrays: tuple[Any, ...]
    steps: tuple[Step, ...] = dataclasses.field(metadata={"static": True})

    @property
    def inputs(self) -> list[Float[Array, "*pixels _"]]:
        """The arrays of the "input" steps."""
        return [self.arrays[step.arrays[0]] for step in self.steps if step.operation == "input"]
