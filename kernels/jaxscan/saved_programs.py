"""What a process needs to run a CPU program that another process has lowered."""

import importlib

import jax

from jaxscan.backends import selfcheck, selfcheck_cache, switch
from jaxscan.backends.cpu import ffi
from jaxscan.backends.cpu.backend import CPU

_TARGET_MODULES = (
    "jaxscan.ops.depthwise.cpu_code",
    "jaxscan.ops.norm.cpu_code",
    "jaxscan.ops.pixel_program.cpu_code",
    "jaxscan.ops.scan.cpu.targets",
)
"""Importing these registers every FFI target."""


def get_cpu_fingerprint(device: jax.Device) -> str | None:
    """Returns a key for everything that selects the kernels of a program for `device`.

    The result is None if a program should not be saved or reused: `device` is not a CPU, the
    kernels are disabled or unavailable, or one has failed its self-check in this process.
    """
    if device.platform != "cpu" or switch.get_disabled_reason() or CPU.get_unsupported_reason():
        return None
    if selfcheck.has_failed.is_set():
        return None
    return repr((selfcheck_cache.compute_source_digest(), CPU.get_fingerprint(device)))


def register_cpu_targets() -> list[str]:
    """Registers the FFI targets of all CPU kernels, as lowering does, and returns their names."""
    for name in _TARGET_MODULES:
        importlib.import_module(name)
    return ffi.get_target_names()
