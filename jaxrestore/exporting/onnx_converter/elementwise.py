"""Conversion rules for elementwise primitives."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxrestore.exporting.onnx_converter.equation import Equation, Rule
from jaxrestore.exporting.onnx_converter.fusion import fuse_layer_norm
from jaxrestore.exporting.onnx_converter.graph import Node

# Each primitive is this sequence of operators, of which the first takes all the operands.
_OPERATOR_CHAINS = {
    "abs": ["Abs"],
    "add": ["Add"],
    "add_any": ["Add"],
    "atan": ["Atan"],
    "ceil": ["Ceil"],
    "copy": [],
    "cos": ["Cos"],
    "div": ["Div"],
    "eq": ["Equal"],
    "erf": ["Erf"],
    "exp": ["Exp"],
    "floor": ["Floor"],
    "ge": ["GreaterOrEqual"],
    "gt": ["Greater"],
    "le": ["LessOrEqual"],
    "log": ["Log"],
    "logistic": ["Sigmoid"],
    "lt": ["Less"],
    "max": ["Max"],
    "min": ["Min"],
    "mul": ["Mul"],
    "name": [],
    "ne": ["Equal", "Not"],
    "neg": ["Neg"],
    "pow": ["Pow"],
    "rsqrt": ["Sqrt", "Reciprocal"],
    "sign": ["Sign"],
    "sin": ["Sin"],
    "sqrt": ["Sqrt"],
    "stop_gradient": [],
    "sub": ["Sub"],
    "tanh": ["Tanh"],
}
_AWAY_FROM_ZERO = 0  # jax.lax.RoundingMethod


def _wrap_unsigned(equation: Equation, x: Node) -> Node:
    """Reduces `x` to the range of the result's dtype, if that is unsigned."""
    dtype = equation.results[0].dtype
    if dtype.kind != "u":
        return x
    return equation.graph.add("BitwiseAnd", x, equation.add_literal(np.iinfo(dtype).max))


def _convert_chain(ops: Sequence[str], equation: Equation, *operands: Node) -> Node:
    for op in ops:
        operands = (equation.graph.add(op, *operands),)
    return _wrap_unsigned(equation, fuse_layer_norm(equation.graph, operands[0]))


def _convert_logical(op: str, equation: Equation, *operands: Node) -> Node:
    op = op if equation.dtype == np.bool_ else f"Bitwise{op}"
    return _wrap_unsigned(equation, equation.graph.add(op, *operands))


def _convert_shift(direction: str, equation: Equation, x: Node, bit_count: Node) -> Node:
    graph, dtype = equation.graph, equation.results[0].dtype
    is_arithmetic = equation.primitive == "shift_right_arithmetic"
    equation.reject_if(is_arithmetic and dtype.kind == "u", f"dtype {dtype}")
    # BitShift takes only unsigned integers. Sign extension to 64 bits makes it arithmetic.
    bits = graph.cast(graph.cast(x, np.int64), np.uint64)
    equation.reject_if(dtype.itemsize > 4, f"dtype {dtype}")
    if not is_arithmetic:
        bits = graph.add("BitwiseAnd", bits, graph.add_constant(2**32 - 1, np.uint64))
    shifted = graph.add("BitShift", bits, graph.cast(bit_count, np.uint64), direction=direction)
    return _wrap_unsigned(equation, graph.cast(shifted, equation.dtype))


def _convert_element_type(equation: Equation, x: Node) -> Node:
    return _wrap_unsigned(equation, equation.graph.cast(x, equation.dtype))


def _convert_integer_pow(equation: Equation, x: Node) -> Node:
    exponent = equation.params.get("y", 2)  # The primitive `square` has no parameters.
    if exponent == 2:
        return _wrap_unsigned(equation, equation.graph.add("Mul", x, x))
    return _wrap_unsigned(equation, equation.graph.add("Pow", x, equation.add_literal(exponent)))


def _convert_round(equation: Equation, x: Node) -> Node:
    equation.reject_if(equation.params["rounding_method"] == _AWAY_FROM_ZERO, "AWAY_FROM_ZERO")
    return equation.graph.add("Round", x)


def select_case(equation: Equation, index: Node, *cases: Node) -> Node:
    """Returns `cases[index]` for each element. `index` is boolean or an integer."""
    graph, selected = equation.graph, cases[0]
    for number, case in enumerate(cases[1:], 1):
        is_selected = index
        if index.dtype != np.bool_:
            is_selected = graph.add("Equal", index, graph.add_constant(number, index.dtype))
        if case.dtype == np.bool_:  # ONNX Runtime's Where has no boolean kernel.
            otherwise = graph.add("And", graph.add("Not", is_selected), selected)
            selected = graph.add("Or", graph.add("And", is_selected, case), otherwise)
        else:
            selected = graph.add("Where", is_selected, case, selected)
    return selected


RULES: dict[str, Rule] = {
    **{name: functools.partial(_convert_chain, ops) for name, ops in _OPERATOR_CHAINS.items()},
    **{op.lower(): functools.partial(_convert_logical, op) for op in ("And", "Or", "Xor", "Not")},
    "clamp": lambda e, low, x, high: e.graph.add("Min", e.graph.add("Max", x, low), high),
    "convert_element_type": _convert_element_type,
    "erfc": lambda e, x: e.graph.add("Sub", e.add_literal(1), e.graph.add("Erf", x)),
    "expm1": lambda e, x: e.graph.add("Sub", e.graph.add("Exp", x), e.add_literal(1)),
    "integer_pow": _convert_integer_pow,
    "log1p": lambda e, x: e.graph.add("Log", e.graph.add("Add", x, e.add_literal(1))),
    "optimization_barrier": lambda _, *operands: operands,
    "rem": lambda e, x, y: e.graph.add("Mod", x, y, fmod=1),
    "round": _convert_round,
    "select_n": select_case,
    "shift_left": functools.partial(_convert_shift, "LEFT"),
    "shift_right_arithmetic": functools.partial(_convert_shift, "RIGHT"),
    "shift_right_logical": functools.partial(_convert_shift, "RIGHT"),
    "square": _convert_integer_pow,
}
