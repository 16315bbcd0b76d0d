"""Applies model.jax to input.npy and writes output.npy, in a process that can import only JAX."""

import sys
from pathlib import Path

import jax
import numpy as np

if __name__ == "__main__":
    # A None entry makes the import of that module fail.
    sys.modules.update(dict.fromkeys(["jaxrestore", "jaxscan", "flax", "numba"]))
    model = jax.export.deserialize(bytearray(Path("model.jax").read_bytes()))
    assert model.platforms == ("cpu", "cuda", "tpu")
    images = np.load("input.npy")
    np.save("output.npy", np.concatenate([model.call(images[:1]), model.call(images[1:])]))
