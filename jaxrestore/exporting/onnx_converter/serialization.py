"""Converts a `Graph` to ONNX's protocol buffers, omitting the nodes that no output needs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxrestore.exporting.onnx_converter.graph import MAIN_SCOPE, Graph, Node, Subgraph, is_static

OPSET_VERSION = 18


def _find_live_nodes(main: Subgraph) -> set[Node]:
    live_nodes: set[Node] = set()
    pending = [*main.inputs, *main.outputs]
    while pending:
        node = pending.pop()
        if node not in live_nodes:
            live_nodes.add(node)
            pending += node.inputs
            for body in node.attributes.values():
                if isinstance(body, Subgraph):
                    pending += body.inputs + body.outputs
    return live_nodes


class _Serializer:
    def __init__(self, graph: Graph, main: Subgraph, names: Mapping[Node, str]) -> None:
        live_nodes = _find_live_nodes(main)
        self._nodes_by_scope: dict[int, list[Node]] = defaultdict(list)
        self._names: dict[Node, str] = {}
        for index, node in enumerate(node for node in graph.nodes if node in live_nodes):
            self._nodes_by_scope[node.scope].append(node)
            if node.op == "Result":
                self._names[node] = self._list_outputs(node.inputs[0])[node.attributes["index"]]
            else:
                self._names[node] = names.get(node, f"{node.op}_{index}")

    def _list_outputs(self, node: Node) -> list[str]:
        name = self._names[node]
        return [name, *(f"{name}_{index}" for index in range(1, node.output_count))]

    def _make_value_info(self, node: Node) -> onnx.ValueInfoProto:
        assert node.shape is not None and node.dtype is not None
        shape = [int(size) if is_static(size) else str(size) for size in node.shape]
        element_type = helper.np_dtype_to_tensor_dtype(node.dtype)
        return helper.make_tensor_value_info(self._names[node], element_type, shape)

    def _convert_attribute(self, value: Any) -> Any:
        if isinstance(value, Subgraph):
            return self.make_graph(value)
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    def make_graph(self, subgraph: Subgraph) -> onnx.GraphProto:
        operators, initializers, value_infos = [], [], []
        for node in self._nodes_by_scope[subgraph.scope]:
            name = self._names[node]
            if node.value is not None:
                initializers.append(numpy_helper.from_array(node.value, name))
                continue
            if node.op not in ("Input", "Result"):
                inputs = [self._names[x] for x in node.inputs]
                attributes = {k: self._convert_attribute(v) for k, v in node.attributes.items()}
                outputs = self._list_outputs(node)
                operators.append(helper.make_node(node.op, inputs, outputs, name, **attributes))
            if node.shape is not None and node not in subgraph.inputs + subgraph.outputs:
                value_infos.append(self._make_value_info(node))
        return helper.make_graph(
            operators,
            "main" if subgraph.scope == MAIN_SCOPE else f"body_{subgraph.scope}",
            [self._make_value_info(node) for node in subgraph.inputs],
            [self._make_value_info(node) for node in subgraph.outputs],
            initializers,
            value_info=value_infos,
        )


def make_model(graph: Graph, input_node: Node, output_node: Node) -> onnx.ModelProto:
    """Returns the model that maps `input_node`, named "input", to `output_node`, named "output"."""
    main = graph.add_subgraph(MAIN_SCOPE, [input_node], [output_node])
    serializer = _Serializer(graph, main, {input_node: "input", main.outputs[0]: "output"})
    opsets = [helper.make_opsetid("", OPSET_VERSION)]
    return helper.make_model(
        serializer.make_graph(main),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="jaxrestore",
    )
