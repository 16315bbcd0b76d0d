"""Selects the residuals that a training step saves instead of recomputing them."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrestore.models.types import Training
from jaxscan import scans_saveable

type Policy = Callable[..., bool]

PROJECTION_CHECKPOINT_NAME = "projection"
"""Marks the result of a fused product, which `dots_saveable` does not recognize."""

ACTIVATION_BARRIERS: Any = (False, False, True, True)
"""`nn.remat`'s `prevent_cse` for (variables, RNGs, first argument, second argument).

A barrier on the variables would make each layer's slice of them a separate kernel.
"""

_FLOAT32_BYTES = 4

_policies = jax.checkpoint_policies
_PRODUCTS_SAVEABLE = _policies.save_from_both_policies(
    _policies.dots_saveable, _policies.save_only_these_names(PROJECTION_CHECKPOINT_NAME)
)
_REMAT_POLICIES = (
    (_policies.save_from_both_policies(scans_saveable, _PRODUCTS_SAVEABLE), 7),
    (scans_saveable, 2),
)
"""Each policy, with the approximate number of residuals for each element of a scan's output."""


def select_remat_policy(scan_output_size: int, training: Training | None) -> Policy | None:
    """Returns the policy that saves the most residuals within `training.spare_bytes`.

    `scan_output_size` is the element count of all scan outputs in the stage. The result is None,
    which recomputes everything, if no policy fits.
    """
    budget_bytes = training.spare_bytes if training else 0
    for policy, residuals_per_element in _REMAT_POLICIES:
        if _FLOAT32_BYTES * residuals_per_element * scan_output_size <= budget_bytes:
            return policy
    return None
