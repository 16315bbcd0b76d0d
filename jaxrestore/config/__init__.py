"""The training config's schema, its validation, the component registry and flag parsing.

No module in this package imports JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "Cluster",
    "Config",
    "Data",
    "Degradation",
    "Layout",
    "Optimizer",
    "Schedule",
    "Source",
    "Stage",
    "Task",
    "Validation",
    "get_max_ema_decay",
    "load_config",
]

if TYPE_CHECKING:
    from jaxrestore.config.schema import (
        Cluster,
        Config,
        Data,
        Degradation,
        Layout,
        Optimizer,
        Schedule,
        Source,
        Stage,
        Task,
        Validation,
        get_max_ema_decay,
        load_config,
    )
else:

    def __getattr__(name: str) -> Any:
        # The schema imports jaxrestore.plugins, which imports this package's registry, so an
        # eager import of the schema would be circular.
        if name in __all__:
            return getattr(importlib.import_module("jaxrestore.config.schema"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
