"""Counts a network's parameters and FLOPs from its trace.

As in the papers, a multiply-add is one FLOP. Convolutions, linear layers, the scan and its
projections count, as do the norms for which the authors use a library's layer. Our layers follow
that convention, and in any other code every matrix product and convolution counts.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.ad_checkpoint import checkpoint_name

from jaxrestore import models
from jaxrestore.models import tracing
from jaxrestore.models.layer_flops import count_default_layer_flops
from jaxrestore.plugins import ModelConfig

_ANNOTATION_PREFIX = "flops="


def count_params(config: ModelConfig) -> int:
    """Returns the number of trainable parameters of the network of `config`."""
    parameters = models.build(config).get_variable_shapes()["params"]
    return sum(parameter.size for parameter in jax.tree.leaves(parameters))


def _count_equation_flops(equation: Any) -> float:
    primitive, params = equation.primitive.name, equation.params
    if primitive == "name" and params["name"].startswith(_ANNOTATION_PREFIX):
        return float(params["name"].removeprefix(_ANNOTATION_PREFIX))
    if primitive == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        term_count = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
        return equation.outvars[0].aval.size * term_count
    if primitive == "conv_general_dilated":
        kernel = equation.invars[1].aval
        out_channels = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        term_count = kernel.size / out_channels
        # A transposed convolution does not multiply the zeros that dilate its input.
        return equation.outvars[0].aval.size * term_count / math.prod(params["lhs_dilation"])
    return 0


def count_flops(config: ModelConfig, batch: int, height: int, width: int) -> int:
    """Returns the multiply-adds of one forward pass on `batch` images of `height` x `width`.

    Raises:
        InputError: If `height` or `width` is not a multiple of `config.multiple`.
    """
    call_indices = itertools.count()
    skipped_scopes = {tracing.NO_FLOPS_SCOPE}

    def annotate_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Records a layer's count in the jaxpr, so that enclosing loops multiply it."""
        layer = context.module
        # A fused op takes a norm's parameters without calling it. The op's products are counted
        # from their equations.
        is_fused_norm = (
            isinstance(layer, models.LayerNorm) and context.method_name == "get_parameters"
        )
        if context.method_name != "__call__" and not is_fused_norm:
            return call(*args, **kwargs)
        scope = f"layer{next(call_indices)}"
        with jax.named_scope(scope):
            y = call(*args, **kwargs)
        x = args[0] if args else None
        flops = config.layer_flops(layer, x, x if is_fused_norm else y)
        if flops is None:
            flops = count_default_layer_flops(layer, x, y)
        if flops is not None:
            skipped_scopes.add(scope)
            checkpoint_name(jax.tree.leaves(y)[0], f"{_ANNOTATION_PREFIX}{flops}")
        return y

    variable_shapes = models.build(config).get_variable_shapes()
    with nn.intercept_methods(annotate_layer):
        jaxpr = tracing.trace_network(config, variable_shapes, batch, height, width)
    equations = tracing.iterate_equations(jaxpr, skipped_scopes)
    return round(sum(count * _count_equation_flops(equation) for equation, count in equations))
