"""Inputs and variables for model tests, made without compiling anything."""

import zlib

import jax
import numpy as np

from jaxrestore import models


def make_random_features(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def make_training(batch_size, spare_bytes=0):
    keys = jax.random.split(jax.random.key(0), batch_size)
    return models.Training(keys, np.ones(batch_size, np.float32), spare_bytes=spare_bytes)


def make_random_variables(module, *inputs):
    """Returns NumPy variables for `module`, because its initializers take seconds to compile.

    Each variable depends only on its path and shape. The scan's skip weights are 1.
    """

    def sample_variable(path, spec):
        if path[-1].key == "Ds":
            return np.ones(spec.shape, spec.dtype)
        rng = np.random.default_rng(zlib.crc32(jax.tree_util.keystr(path).encode()))
        return rng.uniform(-0.5, 0.5, spec.shape).astype(spec.dtype)

    return jax.tree.map_with_path(
        sample_variable, jax.eval_shape(module.init, jax.random.key(0), *inputs)
    )
