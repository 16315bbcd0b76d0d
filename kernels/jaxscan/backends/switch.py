"""The context manager and the environment variable that disable all kernels."""

import contextlib
import os

import jax

from jaxscan.backends.op import CannotRunError

ENVIRONMENT_VARIABLE = "JAXSCAN_KERNELS"

# This is part of jit's cache key, so a function that was traced with kernels is traced again.
_is_disabled = jax.make_user_context(default_value=False)


def kernels_off(off: bool = True) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which ops are traced with their XLA implementations.

    Args:
        off: If False, the context has no effect; it does not undo an enclosing one.
    """
    return _is_disabled(True) if off else contextlib.nullcontext()


def get_disabled_reason() -> str | None:
    """Returns what has disabled the kernels, or None if they are enabled.

    Raises:
        CannotRunError: If JAXSCAN_KERNELS is neither "on" nor "off".
    """
    if _is_disabled.value:
        return "the kernels are turned off"
    value = os.environ.get(ENVIRONMENT_VARIABLE) or "on"
    if value.lower() not in ("on", "off"):
        raise CannotRunError(f"{ENVIRONMENT_VARIABLE} must be on or off, got {value!r}")
    return f"{ENVIRONMENT_VARIABLE} is off" if value.lower() == "off" else None
