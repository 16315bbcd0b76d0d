"""Replaces the elementwise form of a layer norm with the operator LayerNormalization."""

from typing import Any

import numpy as np

from jaxrestore.exporting.onnx_converter.graph import Graph, Node

type Pattern = str | tuple[Any, ...]
"""A variable, which matches one node, or an operator followed by the patterns of its inputs."""


def _make_mean_pattern(operand: Pattern) -> Pattern:
    return "Div", ("Reshape", ("ReduceSum", operand, "axes"), "reduced_shape"), "count"


_CENTERED = "Sub", "x", _make_mean_pattern("x")
_VARIANCE = _make_mean_pattern(("Mul", _CENTERED, _CENTERED))
_NORMALIZED = "Mul", _CENTERED, ("Reciprocal", ("Sqrt", ("Add", _VARIANCE, "epsilon")))


def _match_pattern(pattern: Pattern, node: Node, bindings: dict[str, Node]) -> bool:
    if isinstance(pattern, str):
        return bindings.setdefault(pattern, node) is node
    op, *inputs = pattern
    return (node.op, len(node.inputs)) == (op, len(inputs)) and all(
        _match_pattern(item, x, bindings) for item, x in zip(inputs, node.inputs, strict=True)
    )


def _fuse_normalization(graph: Graph, node: Node) -> Node:
    bindings: dict[str, Node] = {}
    if not _match_pattern(_NORMALIZED, node, bindings):
        return node
    x, epsilon = bindings["x"], bindings["epsilon"].value
    axes, count = bindings["axes"].value, bindings["count"].value
    if not x.shape or axes is None or count is None or epsilon is None:
        return node
    mean_shape = node.inputs[0].inputs[1].shape
    is_last_axis = axes.tolist() == [len(x.shape) - 1] and mean_shape == (*x.shape[:-1], 1)
    if not is_last_axis or count.size != 1 or epsilon.size != 1 or count.item() != x.shape[-1]:
        return node
    scale = graph.add_constant(np.ones(x.shape[-1], np.float32))
    return graph.add("LayerNormalization", x, scale, epsilon=epsilon.item())


def _fuse_affine(graph: Graph, node: Node) -> Node:
    norm, operand = node.inputs
    if norm.op != "LayerNormalization" or len(norm.inputs) > 2 or operand.value is None:
        return node
    x, scale = norm.inputs
    assert scale.value is not None
    if not operand.value.shape[-1:] == scale.value.shape == (operand.value.size,):
        return node
    vector = operand.value.ravel()
    if node.op == "Mul":
        return graph.add(norm.op, x, graph.add_constant(scale.value * vector), **norm.attributes)
    return graph.add(norm.op, x, scale, graph.add_constant(vector), **norm.attributes)


def fuse_layer_norm(graph: Graph, node: Node) -> Node:
    """Returns a LayerNormalization if `node` ends one, or scales or shifts one. Else `node`."""
    if node.op not in ("Mul", "Add"):
        return node
    fused = _fuse_normalization(graph, node)
    return _fuse_affine(graph, node) if fused is node else fused
