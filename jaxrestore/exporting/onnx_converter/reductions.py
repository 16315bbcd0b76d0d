"""Conversion rules for products, convolutions, reductions and sorting."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxrestore.exporting.onnx_converter.equation import Equation, Rule
from jaxrestore.exporting.onnx_converter.graph import Node, is_static


def _convert_dot_general(equation: Equation, left: Node, right: Node) -> Node:
    graph = equation.graph
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]

    def arrange_axes(x: Node, batch: Sequence[int], summed: Sequence[int], is_left: bool) -> Node:
        """Returns `x` as (*batch, free, summed) if `is_left`, else as (*batch, summed, free)."""
        shape = equation.operands[0 if is_left else 1].shape
        free = [axis for axis in range(len(shape)) if axis not in (*batch, *summed)]
        rows, columns = (free, summed) if is_left else (summed, free)
        groups = [*([axis] for axis in batch), rows, columns]
        x = graph.transpose(graph.cast(x, equation.dtype), [*batch, *rows, *columns])
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        return x if len(free) == len(summed) == 1 else graph.reshape(x, sizes)

    left = arrange_axes(left, left_batch, left_summed, is_left=True)
    right = arrange_axes(right, right_batch, right_summed, is_left=False)
    product = graph.add("MatMul", left, right)
    is_matrix_product = {x.ndim for x in (*equation.operands, *equation.results)} == {
        len(left_batch) + 2
    }
    return product if is_matrix_product else graph.reshape(product, equation.shape)


def _convert_convolution(equation: Equation, x: Node, weight: Node) -> Node:
    graph, params = equation.graph, equation.params
    equation.reject_if(set(params["lhs_dilation"]) != {1}, "lhs_dilation (transposed convolution)")
    equation.reject_if(params["batch_group_count"] != 1, "batch_group_count")
    input_axes, weight_axes, output_axes = params["dimension_numbers"]
    x = graph.transpose(x, input_axes)
    before, after = zip(*params["padding"], strict=True)
    pads = before + after
    if not all(is_static(size) and size >= 0 for size in pads):
        x, pads = graph.add("Pad", x, (0, 0, *before, 0, 0, *after)), (0,) * len(pads)
    y = graph.add(
        "Conv",
        x,
        graph.transpose(weight, weight_axes),
        dilations=tuple(params["rhs_dilation"]),
        group=params["feature_group_count"],
        pads=tuple(map(int, pads)),
        strides=tuple(params["window_strides"]),
    )
    return graph.transpose(y, np.argsort(output_axes).tolist())


def _convert_pooling(equation: Equation, x: Node) -> Node:
    """Supports windows over the height and width of (batch, height, width, channels)."""
    graph, params = equation.graph, equation.params
    window, strides = params["window_dimensions"], params["window_strides"]
    equation.reject_if(
        len(window) != 4 or {*window[::3], *strides[::3]} != {1}, f"window_dimensions={window}"
    )
    equation.reject_if({*params["base_dilation"], *params["window_dilation"]} != {1}, "dilation")
    is_sum = equation.primitive == "reduce_window_sum"
    before, after = zip(*params["padding"], strict=True)
    identity = equation.add_literal(0 if is_sum else np.finfo(np.float32).min)
    x = graph.transpose(graph.add("Pad", x, before + after, identity), (0, 3, 1, 2))
    op = "AveragePool" if is_sum else "MaxPool"
    y = graph.add(op, x, kernel_shape=tuple(window[1:3]), strides=tuple(strides[1:3]))
    y = graph.transpose(y, (0, 2, 3, 1))
    return graph.add("Mul", y, equation.add_literal(math.prod(window))) if is_sum else y


def _convert_reduction(op: str, equation: Equation, x: Node) -> Node:
    graph, axes = equation.graph, equation.params["axes"]
    is_bitwise = equation.primitive in ("reduce_and", "reduce_or") and equation.dtype != np.bool_
    equation.reject_if(is_bitwise, f"dtype {equation.dtype}")
    if not axes:
        return x
    if equation.dtype == np.bool_:
        return graph.cast(graph.add(op, graph.cast(x, np.int32), axes, keepdims=0), np.bool_)
    return graph.add(op, x, axes, keepdims=0)


def _convert_cumsum(equation: Equation, x: Node) -> Node:
    axis = equation.graph.add_scalar(equation.params["axis"], np.int64)
    return equation.graph.add("CumSum", x, axis, reverse=int(equation.params["reverse"]))


def _convert_sort(equation: Equation, key: Node, *others: Node) -> list[Node]:
    """TopK orders equal elements by index, so the sort is stable."""
    graph, axis = equation.graph, equation.params["dimension"]
    equation.reject_if(equation.params["num_keys"] != 1, "several keys")
    top_k = graph.add("TopK", key, [equation.shape[axis]], axis=axis, largest=0)
    sorted_key, indices = graph.split_outputs(top_k, 2)
    return [sorted_key, *(graph.add("GatherElements", x, indices, axis=axis) for x in others)]


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convert_convolution,
    "cumsum": _convert_cumsum,
    "dot_general": _convert_dot_general,
    "reduce_and": functools.partial(_convert_reduction, "ReduceMin"),
    "reduce_max": functools.partial(_convert_reduction, "ReduceMax"),
    "reduce_min": functools.partial(_convert_reduction, "ReduceMin"),
    "reduce_or": functools.partial(_convert_reduction, "ReduceMax"),
    "reduce_prod": functools.partial(_convert_reduction, "ReduceProd"),
    "reduce_sum": functools.partial(_convert_reduction, "ReduceSum"),
    "reduce_window_max": _convert_pooling,
    "reduce_window_sum": _convert_pooling,
    "sort": _convert_sort,
}
