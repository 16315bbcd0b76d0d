"""Drop path (stochastic depth), with randomness for each sample."""

import zlib

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrestore.models.types import Training

type BranchScale = Float[Array, "b 1 1 1"]


def sample_branch_scale(rate: float, training: Training | None, name: str) -> BranchScale | None:
    """Returns each sample's factor: 0 with probability `rate`, and otherwise 1 / (1 - rate).

    The block's `name` is folded into `training.keys`. The result is None in inference and if
    `rate` is 0.
    """
    if training is None or rate == 0:
        return None
    name_hash = zlib.crc32(name.encode())

    def sample_uniform(key: PRNGKeyArray) -> Float[Array, ""]:
        return jax.random.uniform(jax.random.fold_in(key, name_hash), (), jnp.float32)

    is_kept = jax.vmap(sample_uniform)(training.keys) >= rate
    return is_kept.astype(jnp.float32)[:, None, None, None] / (1 - rate)
