"""The fused norm and input projection with which the Mamba blocks of both networks begin."""

from typing import NamedTuple

from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

import jaxscan
from jaxrestore.config.compute import Compute
from jaxrestore.models.layers import NORM_EPSILON
from jaxrestore.models.precision import get_compute_dtype
from jaxrestore.models.remat import PROJECTION_CHECKPOINT_NAME
from jaxrestore.models.types import FeatureMap, Features, Training


class BlockInput(NamedTuple):
    """The result of `project_block_input`."""

    residual: Features
    """The input, for the residual connection."""
    values: FeatureMap
    """The values to scan."""
    gate: FeatureMap | jaxscan.NormLinear | None
    """The argument `gate` of `jaxscan.gated_linear`."""


def project_block_input(
    x: Features,
    norm: jaxscan.Norm,
    value_weight: Float[Array, "inner c"],
    gate_weight: Float[Array, "inner c"] | None,
    compute: Compute,
    training: Training | None,
) -> BlockInput:
    """Projects `norm(x)` by `value_weight`, and by `gate_weight` unless that is None.

    In inference the gate is returned as parameters, from which `gated_linear` computes it without
    writing it to memory.
    """
    materializes_gate = gate_weight is not None and training is not None
    weights = [value_weight, gate_weight] if materializes_gate else [value_weight]
    residual, outputs = jaxscan.norm_linear(
        x,
        norm,
        *weights,
        dtype=get_compute_dtype(compute),
        epsilon=NORM_EPSILON,
        has_residual=True,
        allow_float32_outputs=training is None,
        x_is_aligned=True,
    )
    values, *gates = (checkpoint_name(output, PROJECTION_CHECKPOINT_NAME) for output in outputs)
    if gate_weight is None:
        return BlockInput(residual, values, None)
    gate = gates[0] if materializes_gate else jaxscan.NormLinear(norm, gate_weight)
    return BlockInput(residual, values, gate)
