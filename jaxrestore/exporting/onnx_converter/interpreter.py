"""Walks a jaxpr and applies a rule to each equation. It also converts calls, loops and branches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrestore.exporting.onnx_converter import elementwise, indexing, reductions
from jaxrestore.exporting.onnx_converter.chunked_scan import apply_chunked_scan
from jaxrestore.exporting.onnx_converter.equation import (
    Equation,
    Rule,
    UnsupportedOperationError,
    get_storage_dtype,
)
from jaxrestore.exporting.onnx_converter.graph import Graph, Node, is_static
from jaxrestore.models.tracing import iterate_equations

_MAX_UNROLLED_LENGTH = 64


def _add_array(graph: Graph, value: Any, aval: Any) -> Node:
    return graph.add_constant(value, get_storage_dtype(aval.dtype))


def convert_jaxpr(graph: Graph, jaxpr: Any, arguments: Sequence[Node]) -> list[Node]:
    """Adds the equations of the closed `jaxpr` to `graph`, and returns the nodes of its results.

    Raises:
        UnsupportedOperationError: If a primitive or a dtype has no conversion.
    """
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    nodes = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        nodes[variable] = _add_array(graph, value, variable.aval)

    def get_node(atom: Any) -> Node:
        return _add_array(graph, atom.val, atom.aval) if hasattr(atom, "val") else nodes[atom]

    for source in jaxpr.eqns:
        name = source.primitive.name
        if name not in _RULES:
            raise UnsupportedOperationError(f"the JAX operation {name}")
        operands, results = ([x.aval for x in atoms] for atoms in (source.invars, source.outvars))
        equation = Equation(graph, name, source.params, operands, results)
        outputs = _RULES[name](equation, *map(get_node, source.invars))
        outputs = [outputs] if isinstance(outputs, Node) else outputs
        for variable, node in zip(source.outvars, outputs, strict=True):
            nodes[variable] = _annotate_node(node, variable.aval)
    return [get_node(atom) for atom in jaxpr.outvars]


def _annotate_node(node: Node, aval: Any) -> Node:
    node.shape, node.dtype = tuple(aval.shape), get_storage_dtype(aval.dtype)
    return node


def _make_depthwise_convolution(equation: Equation) -> Callable[..., jax.Array]:
    """Returns `jaxscan.depthwise_conv3x3` as one grouped convolution instead of nine products."""
    # `silu` is a static argument, so only the function's body shows it.
    body = iterate_equations(equation.params["jaxpr"])
    has_silu = any(inner.primitive.name == "logistic" for inner, _ in body)

    def convolve(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        y = jax.lax.conv_general_dilated(
            x,
            weight[:, :, None],
            window_strides=(1, 1),
            padding=((1, 1), (1, 1)),
            dimension_numbers=("NHWC", "HWIO", "NCHW"),
            feature_group_count=x.shape[-1],
        )
        # With channels first, a runtime can fuse the bias into the convolution.
        y = (y if bias is None else y + bias[:, None, None]).transpose(0, 2, 3, 1)
        return jax.nn.silu(y) if has_silu else y

    return convolve


def _find_substitute(equation: Equation) -> Callable[..., jax.Array] | None:
    """Returns a faster equivalent if `equation` calls one of two jitted functions of jaxscan.

    The ranks exclude a call that `jax.vmap` has batched.
    """
    match equation.params.get("name"), [operand.ndim for operand in equation.operands]:
        case "multi_head_scan", [4, 2, 2, 3, 3, 2, 3, 2]:
            return apply_chunked_scan
        case "depthwise_conv3x3", [4, 3] | [4, 3, 1]:
            return _make_depthwise_convolution(equation)
    return None


def _convert_call(equation: Equation, *operands: Node) -> list[Node]:
    jaxpr = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    if substitute := _find_substitute(equation):
        specs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in equation.operands)
        jaxpr = jax.make_jaxpr(substitute)(*specs)
    return convert_jaxpr(equation.graph, jaxpr, operands)


def _convert_platform_index(equation: Equation) -> Node:
    """Selects the CPU's branch of `jax.lax.platform_dependent`, or else the default branch."""
    platforms = equation.params["platforms"]
    indices = [index for index, names in enumerate(platforms) if names is None or "cpu" in names]
    equation.reject_if(not indices, "neither a cpu nor a default branch")
    return equation.add_literal(indices[0])


def _convert_cond(equation: Equation, index: Node, *operands: Node) -> list[Node]:
    graph, branches = equation.graph, equation.params["branches"]
    if index.value is not None:
        return convert_jaxpr(graph, branches[int(index.value)], operands)
    # The branches have no side effects, so all can be computed.
    results = [convert_jaxpr(graph, branch, operands) for branch in branches]
    return [elementwise.select_case(equation, index, *xs) for xs in zip(*results, strict=True)]


def _count_scan_operands(params: dict[str, Any]) -> tuple[int, int]:
    """Returns the numbers of constants and of carried values. JAX has two forms of `params`."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def _convert_scan(equation: Equation, *operands: Node) -> list[Node]:
    graph, params = equation.graph, equation.params
    body, length, is_reversed = params["jaxpr"], params["length"], params["reverse"]
    carry_start, carry_count = _count_scan_operands(params)
    sequence_start = carry_start + carry_count
    constants, carry = operands[:carry_start], operands[carry_start:sequence_start]
    sequences = operands[sequence_start:]

    # A stack of blocks is unrolled, so that each block's weights are constants.
    is_stack = len(equation.results) == carry_count and all(x.value is not None for x in sequences)
    if is_stack and is_static(length) and length <= _MAX_UNROLLED_LENGTH:
        for step in reversed(range(length)) if is_reversed else range(length):
            index = graph.add_scalar(step, np.int64)
            items = [graph.add("Gather", x, index, axis=0) for x in sequences]
            carry = tuple(convert_jaxpr(graph, body, [*constants, *carry, *items]))
        return list(carry)

    scope = graph.allocate_scope()
    inputs = [
        graph.add_input(aval.shape, get_storage_dtype(aval.dtype), scope)
        for aval in body.in_avals[carry_start:]
    ]
    outputs = convert_jaxpr(graph, body, [*constants, *inputs])
    if not sequences:  # Scan takes its trip count from a sequence.
        sequences = (graph.add_range(length, np.int64),)
        inputs.append(graph.add_input((), np.dtype(np.int64), scope))
    directions = {"scan_input_directions": (int(is_reversed),) * len(sequences)}
    if len(outputs) > carry_count:
        directions["scan_output_directions"] = (int(is_reversed),) * (len(outputs) - carry_count)
    subgraph = graph.add_subgraph(scope, inputs, outputs)
    loop = graph.add(
        "Scan", *carry, *sequences, body=subgraph, num_scan_inputs=len(sequences), **directions
    )
    return graph.split_outputs(loop, len(outputs))


_CALL_PRIMITIVES = (
    "checkpoint",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "jit",
    "remat2",
)

_RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **dict.fromkeys(_CALL_PRIMITIVES, _convert_call),
    "cond": _convert_cond,
    "platform_index": _convert_platform_index,
    "scan": _convert_scan,
}
