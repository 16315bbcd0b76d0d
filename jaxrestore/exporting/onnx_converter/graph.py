"""A dataflow graph of ONNX operators, with constant folding and common subexpression elimination.

A node belongs to the innermost loop on whose inputs it depends, so loop invariants are hoisted.
"""

import ast
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

type Dimension = Any
"""An int, or a symbolic expression in the variables of `jax.export.symbolic_shape`."""
type Shape = Sequence[Dimension]

MAIN_SCOPE = 0
PSEUDO_OPERATORS = "Constant", "Input", "Result"

_DIMENSION_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_DIMENSION_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


def _fold_slice(x: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(*bounds, strict=True):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


# The operators that rearrange or select parameters. The runtime folds the other constants.
_FOLDERS: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, to: x.astype(to),
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Gather": lambda x, indices, axis: np.take(x, indices, axis),
    "Reshape": lambda x, shape, **_: x.reshape(shape),
    "Slice": _fold_slice,
    "Transpose": lambda x, perm: x.transpose(perm),
}


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An ONNX operator, or one of `PSEUDO_OPERATORS`.

    A "Result" selects the output `attributes["index"]` of an operator that has several.
    """

    op: str
    inputs: tuple["Node", ...] = ()
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    scopes: frozenset[int] = frozenset()
    """The loop bodies on whose inputs the node depends. An inner body has a larger number."""
    value: np.ndarray | None = None
    """The array of a constant."""
    shape: tuple[Dimension, ...] | None = None
    dtype: np.dtype | None = None
    output_count: int = 1

    @property
    def scope(self) -> int:
        """The number of the graph that computes the node."""
        return max(self.scopes, default=MAIN_SCOPE)


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """The main graph or a loop body. Its inputs and outputs have a shape and a dtype."""

    scope: int
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


class Graph:
    """Creates nodes, and lists them in `nodes` in a topological order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.dimension_variables: dict[str, Node] = {}
        """The int64 value, of shape (1,), of each variable in a symbolic dimension."""
        self._nodes_by_key: dict[Hashable, Node] = {}
        self._scope_numbers = itertools.count(MAIN_SCOPE + 1)

    def _intern_node(self, key: Hashable, node: Node) -> Node:
        if key not in self._nodes_by_key:
            self._nodes_by_key[key] = node
            self.nodes.append(node)
        return self._nodes_by_key[key]

    def allocate_scope(self) -> int:
        """Returns the number of a new loop body."""
        return next(self._scope_numbers)

    def add_input(self, shape: Shape, dtype: np.dtype, scope: int = MAIN_SCOPE) -> Node:
        """Returns a new input of the graph `scope`."""
        node = Node("Input", scopes=frozenset([scope]), shape=tuple(shape), dtype=dtype)
        return self._intern_node(node, node)

    def add_constant(self, value: Any, dtype: Any = None) -> Node:
        """Returns the node of the array `value`, converted to `dtype` if that is given."""
        array = np.asarray(value, dtype)
        node = Node("Constant", value=array, shape=array.shape, dtype=array.dtype)
        return self._intern_node((array.dtype, array.shape, array.tobytes()), node)

    def add(self, op: str, *inputs: Node | Shape, **attributes: Hashable) -> Node:
        """Returns the output of the operator `op`. A sequence in `inputs` is an int64 vector."""
        nodes = tuple(x if isinstance(x, Node) else self.add_vector(x) for x in inputs)
        if op in _FOLDERS and all(node.value is not None for node in nodes):
            return self.add_constant(_FOLDERS[op](*(node.value for node in nodes), **attributes))
        scopes = frozenset[int]().union(*(node.scopes for node in nodes))
        for body in attributes.values():
            if isinstance(body, Subgraph):
                scopes = scopes.union(*(node.scopes for node in body.outputs)) - {body.scope}
        key = op, nodes, tuple(attributes.items())
        return self._intern_node(key, Node(op, nodes, attributes, scopes))

    def split_outputs(self, node: Node, output_count: int) -> list[Node]:
        """Returns a node for each of the `output_count` outputs of `node`."""
        node.output_count = output_count
        return [self.add("Result", node, index=index) for index in range(output_count)]

    def add_subgraph(self, scope: int, inputs: Sequence[Node], outputs: Sequence[Node]) -> Subgraph:
        """Returns the graph `scope`. An output that is not a distinct operator in it is copied."""
        distinct_outputs: list[Node] = []
        for node in outputs:
            if node.scope != scope or node.op in PSEUDO_OPERATORS or node in distinct_outputs:
                scopes = node.scopes | {scope}
                copy = Node("Identity", (node,), {}, scopes, shape=node.shape, dtype=node.dtype)
                node = self._intern_node(copy, copy)
            distinct_outputs.append(node)
        return Subgraph(scope, tuple(inputs), tuple(distinct_outputs))

    def add_vector(self, dimensions: Shape) -> Node:
        """Returns the int64 vector of `dimensions`, whose items can also be nodes of shape (1,)."""
        if all(is_static(size) for size in dimensions):
            return self.add_constant(dimensions, np.int64)
        items = [
            size
            if isinstance(size, Node)
            else self._add_expression(ast.parse(str(size).replace("^", "**"), mode="eval").body)
            for size in dimensions
        ]
        return items[0] if len(items) == 1 else self.add("Concat", *items, axis=0)

    def _add_expression(self, expression: ast.expr) -> Node:
        """Evaluates a dimension in the syntax that `jax.export.symbolic_shape` documents."""
        match expression:
            case ast.Constant(value):
                return self.add_vector([value])
            case ast.Name(name):
                return self.dimension_variables[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self.add("Neg", self._add_expression(operand))
            case ast.BinOp(left, operator, right):
                op = _DIMENSION_OPERATORS[type(operator)]
                return self.add(op, self._add_expression(left), self._add_expression(right))
            case ast.Call(ast.Name("floordiv"), arguments):
                # Div truncates, whereas Mod has the sign of the divisor, as in Python.
                numerator, divisor = map(self._add_expression, arguments)
                multiple = self.add("Sub", numerator, self.add("Mod", numerator, divisor))
                return self.add("Div", multiple, divisor)
            case ast.Call(ast.Name(name), arguments):
                return self.add(_DIMENSION_FUNCTIONS[name], *map(self._add_expression, arguments))
        raise ValueError(f"cannot evaluate the symbolic dimension {ast.unparse(expression)}")

    def add_scalar(self, dimension: Dimension, dtype: Any) -> Node:
        """Returns `dimension` as a scalar of `dtype`."""
        return self.cast(self.reshape(self.add_vector([dimension]), ()), dtype)

    def add_range(self, size: Dimension, dtype: Any) -> Node:
        """Returns the vector 0, 1, ..., size - 1 of `dtype`."""
        bounds = (self.add_scalar(bound, np.int64) for bound in (0, size, 1))
        return self.cast(self.add("Range", *bounds), dtype)

    def cast(self, x: Node, dtype: Any) -> Node:
        """Returns `x` converted to `dtype`."""
        is_unchanged = x.dtype is not None and x.dtype == dtype
        return x if is_unchanged else self.add("Cast", x, to=np.dtype(dtype))

    def reshape(self, x: Node, shape: Shape) -> Node:
        """Returns `x` with `shape`. Consecutive reshapes are merged."""
        if x.shape == tuple(shape):
            return x
        source = x.inputs[0] if x.op == "Reshape" else x
        if source.shape == tuple(shape):
            return source
        if 0 in shape:  # By default, a 0 copies the size of the input's axis.
            return self.add("Reshape", source, shape, allowzero=1)
        if sum(not is_static(size) for size in shape) == 1:
            shape = [size if is_static(size) else -1 for size in shape]
        return self.add("Reshape", source, shape)

    def transpose(self, x: Node, permutation: Sequence[int]) -> Node:
        """Returns `x` with its axes in the order `permutation`. Consecutive ones are merged."""
        if x.op == "Transpose":
            x, permutation = x.inputs[0], [x.attributes["perm"][axis] for axis in permutation]
        if list(permutation) == sorted(permutation):
            return x
        return self.add("Transpose", x, perm=tuple(map(int, permutation)))


def is_static(dimension: Dimension) -> bool:
    """Returns whether `dimension` is known at export."""
    return isinstance(dimension, int | np.integer)
