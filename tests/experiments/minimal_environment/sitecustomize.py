"""With this directory on PYTHONPATH, the packages that a bare CUDA image lacks fail to import."""

import sys

_HIDDEN_MODULES = [
    "beartype",
    "grain",
    "hypothesis",
    "mamba_ssm",
    "numba",
    "platformdirs",
    "pyvips",
    "safetensors",
    "tyro",
]

sys.modules.update(dict.fromkeys(_HIDDEN_MODULES))
