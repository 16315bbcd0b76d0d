"""Reads and writes lowered CPU programs in the trace cache."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrestore.models import trace_cache
from jaxscan import saved_programs


def make_key(description: object, device: jax.Device) -> object | None:
    """Returns the key of the program for `description`, or None if it must not be cached."""
    fingerprint = trace_cache.is_enabled() and saved_programs.get_cpu_fingerprint(device)
    return ("program", description, fingerprint) if fingerprint else None


def read_program(key: object) -> jax.export.Exported | None:
    """Returns the program that is stored under `key`, if there is one."""
    serialized = trace_cache.read_entry(key)
    if serialized is None:
        return None
    saved_programs.register_cpu_targets()
    return jax.export.deserialize(bytearray(serialized))


def lower_and_store_program(
    key: object, function: Callable[..., Any], arguments: tuple[Any, ...], device: jax.Device
) -> jax.export.Exported:
    """Returns `function` lowered for `arguments`, and stores it unless a self-check has failed."""
    target_names = saved_programs.register_cpu_targets()
    allowed_calls = [jax.export.DisabledSafetyCheck.custom_call(name) for name in target_names]
    export = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=allowed_calls)
    program = export(*arguments)
    if saved_programs.get_cpu_fingerprint(device):
        trace_cache.write_entry(key, bytes(program.serialize()))
    return program
