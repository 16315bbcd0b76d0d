"""Runs a `Launch` on the GPU or in the interpreter."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from jaxscan.backends.gpu import interpreter
from jaxscan.backends.gpu.threads import Launch
from jaxscan.backends.unstable import unify_varying_axes

_is_interpreted = contextvars.ContextVar("interpret", default=False)


@contextlib.contextmanager
def interpret_mode(interpret: bool = True) -> Iterator[None]:
    """Sets whether the launches that are traced inside the block run in the interpreter."""
    token = _is_interpreted.set(interpret)
    try:
        yield
    finally:
        _is_interpreted.reset(token)


def run_launch(launch: Launch) -> dict[str, Array]:
    """Runs `launch`, and returns its outputs by name.

    Programs read int32, float32 and bfloat16. Inputs of other dtypes are converted to float32.
    """
    if _is_interpreted.get():
        run_on_backend = interpreter.run_launch
    else:
        from jaxscan.backends.gpu import mosaic  # Slow to import.

        run_on_backend = mosaic.run_launch
    inputs = {
        name: x if x.dtype in (jnp.int32, jnp.bfloat16) else x.astype(jnp.float32)
        for name, x in launch.inputs.items()
    }
    # One launch already occupies the whole GPU, so vmap is a loop over launches.
    results = sequential_vmap(lambda arrays: run_on_backend(launch._replace(inputs=arrays)))(inputs)
    return unify_varying_axes((results, inputs))[0]
