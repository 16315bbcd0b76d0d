"""Platform-dependent compilation options, so that the models need not query the backend."""

from collections.abc import Callable
from typing import Any

import jax


def jit_unoptimized(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Returns `jax.jit(function, **jit_options)`, without backend optimization on a CPU.

    It suits a program that runs once. Optimizing the hundreds of random samplers in a network's
    initialization takes a CPU about a minute.
    """
    is_cpu = jax.default_backend() == "cpu"  # noqa: TID251
    compiler_options = {"xla_backend_optimization_level": 0} if is_cpu else None
    return jax.jit(function, compiler_options=compiler_options, **jit_options)
