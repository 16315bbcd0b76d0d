"""The view of a jaxpr equation that a conversion rule receives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrestore.errors import InputError
from jaxrestore.exporting.onnx_converter.graph import Graph, Node

type Rule = Callable[..., Node | Sequence[Node]]
"""Maps an `Equation` and the nodes of its operands to the nodes of its results."""

_NATIVE_DTYPES = ("bool", "int32", "int64", "float32")
# ONNX Runtime has few kernels for unsigned integers, so they are held in int64.
_WIDENED_DTYPES = ("uint8", "uint16", "uint32")


class UnsupportedOperationError(InputError):
    """The program has an operation for which there is no conversion rule."""

    def __init__(self, operation: str) -> None:
        super().__init__(
            f"ONNX export does not support {operation}; express it with other operations, or"
            " export to a .jax file"
        )


def get_storage_dtype(dtype: Any) -> np.dtype:
    """Returns the dtype in which the graph holds values of the JAX dtype `dtype`.

    Raises:
        UnsupportedOperationError: If there is none.
    """
    if str(dtype) not in _NATIVE_DTYPES + _WIDENED_DTYPES:
        raise UnsupportedOperationError(f"arrays of dtype {dtype}")
    return np.dtype(np.int64 if str(dtype) in _WIDENED_DTYPES else dtype)


@dataclasses.dataclass(frozen=True)
class Equation:
    """One application of a primitive. `operands` and `results` have a shape and a dtype each."""

    graph: Graph
    primitive: str
    params: dict[str, Any]
    operands: Sequence[Any]
    results: Sequence[Any]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the first result."""
        return tuple(self.results[0].shape)

    @property
    def dtype(self) -> np.dtype:
        """The storage dtype of the first result."""
        return get_storage_dtype(self.results[0].dtype)

    def add_literal(self, value: Any) -> Node:
        """Returns `value` as a constant with the dtype of the first result."""
        return self.graph.add_constant(value, self.dtype)

    def reject_if(self, condition: object, variant: str) -> None:
        """Raises `UnsupportedOperationError`, naming the primitive's `variant`, if `condition`."""
        if condition:
            raise UnsupportedOperationError(f"the JAX operation {self.primitive} with {variant}")
