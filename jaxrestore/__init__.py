"""State-space image restoration on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrestore.api import fit, score
    from jaxrestore.inference.restorer import Restorer, load

__all__ = ["Restorer", "fit", "load", "score"]


def __getattr__(name: str) -> Any:
    # Importing JAX takes a second, which `--help` should not wait for.
    if name in __all__:
        module = "api" if name in ("fit", "score") else "inference.restorer"
        return getattr(importlib.import_module(f"jaxrestore.{module}"), name)
    raise AttributeError(f"module 'jaxrestore' has no attribute {name!r}")
