"""Inspects a network's jaxpr, without executing the network."""

import functools
import math
from collections.abc import Iterator, Set
from typing import Any

import jax
import jax.numpy as jnp

from jaxrestore.imaging.padding import ceil_div, round_up
from jaxrestore.models.network import REFERENCE_COMPUTE, build
from jaxrestore.models.types import Variables
from jaxrestore.plugins import ModelConfig

NO_FLOPS_SCOPE = "uncounted"
"""The products within a `jax.named_scope` of this name are not counted as FLOPs."""

_MEMORY_ESTIMATE_IMAGE_SIZE = 256
_LIVE_ARRAY_COUNT = 6
"""The peak memory is estimated as this many copies of the largest intermediate array."""
_FLOAT32_BYTES = 4


def trace_network(
    config: ModelConfig, variable_shapes: Variables, batch: int, height: int, width: int
) -> Any:
    """Returns the jaxpr of inference on (batch, height, width) images, without custom kernels.

    `variable_shapes` is the result of the network's `get_variable_shapes`.
    """
    image = jax.ShapeDtypeStruct((batch, height, width, config.in_channels), jnp.float32)
    return jax.make_jaxpr(build(config, REFERENCE_COMPUTE).apply)(variable_shapes, image).jaxpr


def iterate_equations(
    jaxpr: Any, skipped_scopes: Set[str] = frozenset()
) -> Iterator[tuple[Any, int]]:
    """Yields each equation of `jaxpr` at any depth, with the number of times that it executes.

    It omits the equations within the named scopes `skipped_scopes`, and every branch of a `cond`
    but the last.
    """
    for equation in jaxpr.eqns:
        scopes = str(equation.source_info.name_stack).split("/")
        if not skipped_scopes.isdisjoint(scopes):
            continue
        yield equation, 1
        trip_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        bodies = [value for value in jax.tree.leaves(equation.params) if hasattr(value, "eqns")]
        if equation.primitive.name == "cond":
            bodies = bodies[-1:]
        for body in bodies:
            for inner_equation, execution_count in iterate_equations(body, skipped_scopes):
                yield inner_equation, trip_count * execution_count


@functools.cache
def estimate_bytes_per_pixel(config: ModelConfig) -> int:
    """Returns the activation memory for each input pixel in inference.

    It is `config.bytes_per_pixel` if the config declares that, and is otherwise estimated from the
    largest array in a trace.
    """
    if config.bytes_per_pixel:
        return config.bytes_per_pixel
    size = round_up(_MEMORY_ESTIMATE_IMAGE_SIZE, config.multiple)
    jaxpr = trace_network(config, build(config).get_variable_shapes(), 1, size, size)
    max_element_count = max(
        math.prod(getattr(output.aval, "shape", ()))
        for equation, _ in iterate_equations(jaxpr)
        for output in equation.outvars
    )
    return ceil_div(_FLOAT32_BYTES * _LIVE_ARRAY_COUNT * max_element_count, size**2)
