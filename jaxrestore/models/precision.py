"""Maps `Compute.precision` to dtypes."""

from typing import Any

import jax.numpy as jnp

from jaxrestore.config.compute import Compute
from jaxrestore.models.types import Features


def get_compute_dtype(compute: Compute) -> Any:
    """Returns the dtype of matrix products and of the arrays between a block's layers."""
    return jnp.bfloat16 if compute.precision == "bfloat16" else jnp.float32


def in_compute_dtype(x: Features, compute: Compute) -> Features:
    """Casts `x` to bfloat16 if that is `compute.precision`, and otherwise to float32.

    Layers compute in the dtype of their input, so the cast applies to the layers that follow.
    """
    return x.astype(get_compute_dtype(compute))
