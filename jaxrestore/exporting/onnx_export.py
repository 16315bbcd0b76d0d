"""Exports a model to ONNX. It needs the `onnx` extra."""

import functools
from typing import Any

import jax
import numpy as np
import onnx
from jaxtyping import Array, Float

from jaxrestore.errors import InputError
from jaxrestore.exporting.onnx_converter.graph import Graph
from jaxrestore.exporting.onnx_converter.interpreter import convert_jaxpr
from jaxrestore.exporting.onnx_converter.serialization import make_model
from jaxrestore.exporting.pipeline import Size, apply_network, resolve_size, restore_images
from jaxrestore.imaging.padding import round_up
from jaxrestore.weights.serialization import Weights


def _trace_model(weights: Weights, shape: tuple[Any, ...], padded_size: tuple[Any, Any]) -> Any:
    network = functools.partial(apply_network, weights, "reference")

    def restore(images: Float[Array, "b c h w"]) -> Float[Array, "b out_c out_h out_w"]:
        outputs = restore_images(weights, network, images.transpose(0, 2, 3, 1), padded_size)
        return outputs.transpose(0, 3, 1, 2)

    return jax.make_jaxpr(restore)(jax.ShapeDtypeStruct(shape, np.float32))


def _trace_fixed_size(weights: Weights, size: Size) -> Any:
    config, (batch,) = weights.config, jax.export.symbolic_shape("batch")
    padded_size = round_up(size[0], config.multiple), round_up(size[1], config.multiple)
    return _trace_model(weights, (batch, config.in_channels, *size), padded_size)


def _trace_dynamic_size(weights: Weights) -> Any:
    config, multiple = weights.config, weights.config.multiple
    # With variables of their own, JAX can prove that `multiple` divides the padded sizes.
    batch, height, width, rows, columns = jax.export.symbolic_shape(
        "batch, height, width, rows, columns",
        constraints=[f"height <= {multiple} * rows", f"width <= {multiple} * columns"],
    )
    padded_size = (multiple * rows, multiple * columns) if multiple > 1 else (height, width)
    try:
        return _trace_model(weights, (batch, config.in_channels, height, width), padded_size)
    except Exception as error:
        # Python code can reject a symbolic size with any exception. An error that does not
        # depend on the size is raised again by this trace.
        _trace_fixed_size(weights, (8 * multiple, 8 * multiple))
        reason = str(error).partition("\n")[0]
        raise InputError(
            "this model needs a fixed height and width, as the hilbert scan order does; pass --size"
            f" HEIGHT WIDTH. Tracing with a dynamic size raised {type(error).__name__}: {reason}"
        ) from error


def export_onnx(weights: Weights, size: Size | None = None) -> onnx.ModelProto:
    """Returns `restore_images` for float32 (batch, channels, height, width), with any batch size.

    Args:
        weights: The model.
        size: The height and width. None makes them dynamic, unless the model works at only one.

    Raises:
        InputError: If the model does not support `size`, or uses an operation that has no
            conversion.
    """
    size, graph = resolve_size(weights, size), Graph()
    with jax.enable_x64(False):
        jaxpr = _trace_fixed_size(weights, size) if size else _trace_dynamic_size(weights)
        images = graph.add_input(jaxpr.in_avals[0].shape, np.dtype(np.float32))
        variables, multiple = graph.dimension_variables, weights.config.multiple
        for name, axis in ("batch", 0), ("height", 2), ("width", 3):
            variables[name] = graph.add("Shape", images, start=axis, end=axis + 1)
        for name, source in ("rows", "height"), ("columns", "width"):
            rounded_up = graph.add("Add", variables[source], [multiple - 1])
            variables[name] = graph.add("Div", rounded_up, [multiple])
        (outputs,) = convert_jaxpr(graph, jaxpr, [images])
    return make_model(graph, images, outputs)


def format_signature(model: onnx.ModelProto) -> str:
    """Returns the shapes of the input and the output of `model`, for a message."""
    shapes = (
        ",".join(axis.dim_param or str(axis.dim_value) for axis in value.type.tensor_type.shape.dim)
        for value in (*model.graph.input, *model.graph.output)
    )
    return " to ".join(f"float32[{shape}]" for shape in shapes)
