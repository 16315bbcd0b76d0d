"""Conversion rules for primitives that create, rearrange or select elements."""

import itertools

import numpy as np
from jax.lax import GatherScatterMode

from jaxrestore.exporting.onnx_converter.elementwise import select_case
from jaxrestore.exporting.onnx_converter.equation import Equation, Rule
from jaxrestore.exporting.onnx_converter.graph import Dimension, Graph, Node, Shape


def _broadcast(graph: Graph, x: Node, sizes: dict[int, Dimension], shape: Shape) -> Node:
    """Broadcasts `x` to `shape`. `sizes` maps an axis of `shape` to its size in `x`."""
    aligned_shape = [sizes.get(axis, 1) for axis in range(len(shape))]
    x = graph.reshape(x, aligned_shape)
    return x if aligned_shape == list(shape) else graph.add("Expand", x, shape)


def _add_iota(graph: Graph, shape: Shape, axis: int, dtype: np.dtype | None) -> Node:
    return _broadcast(graph, graph.add_range(shape[axis], dtype), {axis: shape[axis]}, shape)


def _slice_axis(graph: Graph, x: Node, axis: int, start: Dimension, end: Dimension) -> Node:
    return graph.add("Slice", x, [start], [end], [axis], [1])


def _clamp_index(graph: Graph, index: Node, maximum: Dimension) -> Node:
    bounds = (graph.add_scalar(bound, np.int64) for bound in (0, maximum))
    return graph.add("Clip", graph.cast(index, np.int64), *bounds)


def _convert_broadcast(equation: Equation, x: Node) -> Node:
    axes = equation.params["broadcast_dimensions"]
    sizes = dict(zip(axes, equation.operands[0].shape, strict=True))
    return _broadcast(equation.graph, x, sizes, equation.shape)


def _convert_reshape(equation: Equation, x: Node) -> Node:
    if permutation := equation.params["dimensions"]:
        x = equation.graph.transpose(x, permutation)
    return equation.graph.reshape(x, equation.shape)


def _convert_slice(equation: Equation, x: Node) -> Node:
    params, axes = equation.params, range(len(equation.shape))
    strides = params["strides"] or [1] * len(axes)
    starts, ends = params["start_indices"], params["limit_indices"]
    return equation.graph.add("Slice", x, starts, ends, axes, strides)


def _slice_window(equation: Equation, x: Node, starts: dict[int, Node], sizes: Shape) -> Node:
    """Slices the first operand `x` from `starts`, which is keyed by axis and clamped to fit."""
    graph, operand_shape = equation.graph, equation.operands[0].shape
    for axis, size in enumerate(sizes):
        if size != operand_shape[axis]:
            start = starts.get(axis, graph.add_vector([0]))
            start = graph.reshape(_clamp_index(graph, start, operand_shape[axis] - size), [1])
            x = _slice_axis(graph, x, axis, start, graph.add("Add", start, [size]))
    return x


def _convert_dynamic_slice(equation: Equation, x: Node, *starts: Node) -> Node:
    return _slice_window(equation, x, dict(enumerate(starts)), equation.shape)


def _convert_concatenate(equation: Equation, *operands: Node) -> Node:
    nonempty = [x for x in operands if x.shape and 0 not in x.shape] or operands[:1]
    if len(nonempty) == 1:
        return nonempty[0]
    return equation.graph.add("Concat", *nonempty, axis=int(equation.params["dimension"]))


def _convert_split(equation: Equation, x: Node) -> list[Node]:
    offsets = itertools.accumulate(equation.params["sizes"], initial=0)
    axis = int(equation.params["axis"])
    return [_slice_axis(equation.graph, x, axis, *ends) for ends in itertools.pairwise(offsets)]


def _convert_stack(equation: Equation, *operands: Node) -> Node:
    graph, axis = equation.graph, equation.params["axis"]
    shape = [1 if index == axis else size for index, size in enumerate(equation.shape)]
    return graph.add("Concat", *(graph.reshape(x, shape) for x in operands), axis=axis)


def _convert_unstack(equation: Equation, x: Node) -> list[Node]:
    graph, axis = equation.graph, equation.params["axis"]
    indices = (graph.add_scalar(index, np.int64) for index in range(len(equation.results)))
    return [graph.add("Gather", x, index, axis=axis) for index in indices]


def _convert_reverse(equation: Equation, x: Node) -> Node:
    axes = equation.params["dimensions"]
    last, before_first = [-1] * len(axes), [np.iinfo(np.int64).min] * len(axes)
    return equation.graph.add("Slice", x, last, before_first, axes, last)


def _convert_pad(equation: Equation, x: Node, fill_value: Node) -> Node:
    before, after, interior = zip(*equation.params["padding_config"], strict=True)
    equation.reject_if(any(interior), "interior padding")
    return equation.graph.add("Pad", x, before + after, fill_value)


def _convert_gather(equation: Equation, x: Node, indices: Node) -> Node:
    """Supports a gather of one slice, or of slices with size 1 along each indexed axis."""
    graph, params = equation.graph, equation.params
    numbers, slice_sizes = params["dimension_numbers"], params["slice_sizes"]
    operand_shape, batch_shape = equation.operands[0].shape, equation.operands[1].shape[:-1]
    batch_axes = [axis for axis in range(len(equation.shape)) if axis not in numbers.offset_dims]
    is_filled = params["mode"] == GatherScatterMode.FILL_OR_DROP
    if not batch_shape and not is_filled:
        starts = {
            axis: _slice_axis(graph, indices, 0, column, column + 1)
            for column, axis in enumerate(numbers.start_index_map)
        }
        return graph.reshape(_slice_window(equation, x, starts, slice_sizes), equation.shape)

    index_by_axis, in_bounds = {}, graph.add_constant(True)
    for column, axis in enumerate(numbers.start_index_map):
        if slice_sizes[axis] == operand_shape[axis] != 1:
            continue  # The only valid start is 0.
        equation.reject_if(slice_sizes[axis] != 1, f"slice_sizes={slice_sizes}")
        index = indices
        if len(numbers.start_index_map) > 1:
            index = _slice_axis(graph, indices, len(batch_shape), column, column + 1)
        index = graph.reshape(index, batch_shape)
        if params["mode"] != GatherScatterMode.PROMISE_IN_BOUNDS:
            unclamped = graph.cast(index, np.int64)
            index = _clamp_index(graph, unclamped, operand_shape[axis] - 1)
            in_bounds = graph.add("And", in_bounds, graph.add("Equal", index, unclamped))
        index_by_axis[axis] = index
    batching_axes = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    for axis, batch_axis in zip(*batching_axes, strict=True):
        index_by_axis[axis] = _add_iota(graph, batch_shape, batch_axis, np.dtype(np.int64))
    equation.reject_if(not index_by_axis, "no indexed axis")

    window_axes = [axis for axis in range(len(operand_shape)) if axis not in index_by_axis]
    for axis in window_axes:
        if slice_sizes[axis] != operand_shape[axis]:
            x = _slice_axis(graph, x, axis, 0, slice_sizes[axis])
    if len(index_by_axis) == 1:
        ((batch_offset, index),) = index_by_axis.items()
        gathered = graph.add("Gather", x, index, axis=batch_offset)
    else:
        columns = (graph.cast(index, np.int64) for index in index_by_axis.values())
        stacked = graph.add("Concat", *(graph.add("Unsqueeze", c, [-1]) for c in columns), axis=-1)
        x = graph.transpose(x, [*index_by_axis, *window_axes])
        gathered, batch_offset = graph.add("GatherND", x, stacked), 0

    # Sort the axes by their position in the result. A collapsed axis has size 1, so any will do.
    dropped_axes = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    kept_axes = [axis for axis in range(len(operand_shape)) if axis not in dropped_axes]
    position_by_axis = dict(zip(kept_axes, numbers.offset_dims, strict=True))
    positions = [position_by_axis.get(axis, -1) for axis in window_axes]
    positions[batch_offset:batch_offset] = batch_axes
    result = graph.transpose(gathered, np.argsort(positions, stable=True).tolist())
    result = graph.reshape(result, equation.shape)
    if not is_filled:
        return result
    sizes = dict(zip(batch_axes, batch_shape, strict=True))
    in_bounds = graph.reshape(in_bounds, [sizes.get(i, 1) for i in range(len(equation.shape))])
    in_bounds.dtype = np.dtype(np.bool_)
    return select_case(equation, in_bounds, equation.add_literal(params["fill_value"]), result)


def _convert_scatter(equation: Equation, x: Node, indices: Node, updates: Node) -> Node:
    """Supports `x.at[indices].set(updates, mode="promise_in_bounds")` on the leading axes."""
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    equation.reject_if(mode != GatherScatterMode.PROMISE_IN_BOUNDS, f"mode={mode.name}")
    *batch_shape, index_count = equation.operands[1].shape
    update_shape, leading_axes = equation.operands[2].shape, tuple(range(index_count))
    is_supported = (
        numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == leading_axes
        and numbers.update_window_dims == tuple(range(len(batch_shape), len(update_shape)))
        and update_shape[len(batch_shape) :] == equation.shape[index_count:]
    )
    equation.reject_if(not is_supported, str(numbers))
    return equation.graph.add("ScatterND", x, equation.graph.cast(indices, np.int64), updates)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _convert_broadcast,
    "concatenate": _convert_concatenate,
    "dim_as_value": lambda e: e.graph.add_scalar(e.params["dim"], e.dtype),
    "dynamic_slice": _convert_dynamic_slice,
    "gather": _convert_gather,
    "iota": lambda e: _add_iota(e.graph, e.shape, e.params["dimension"], e.dtype),
    "pad": _convert_pad,
    "reshape": _convert_reshape,
    "rev": _convert_reverse,
    "scatter": _convert_scatter,
    "slice": _convert_slice,
    "split": _convert_split,
    "squeeze": lambda e, x: e.graph.reshape(x, e.shape),
    "stack": _convert_stack,
    "tile": lambda e, x: e.graph.add("Tile", x, e.params["reps"]),
    "transpose": lambda e, x: e.graph.transpose(x, e.params["permutation"]),
    "unstack": _convert_unstack,
}
