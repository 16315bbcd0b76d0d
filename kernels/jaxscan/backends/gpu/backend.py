"""The NVIDIA GPU backend: device detection and the size limits of its kernels."""

import contextlib
from collections.abc import Iterator

import jax

from jaxscan.backends.op import Backend, get_local_devices

MIN_KERNEL_ELEMENTS = 2**19
"""A smaller array stays in the cache between XLA's own kernels, so a custom kernel is no faster."""

_MIN_COMPUTE_CAPABILITY = (8, 0)  # Older GPUs lack `max.NaN` and 98 KiB of shared memory.
_MAX_ELEMENTS = 2**31 - 1  # Offsets are 32-bit.

_compile_only_devices: list[jax.Device] = []
# This is part of jit's cache key, because `is_present` affects tracing.
_is_compile_only = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def use_compile_only_devices(devices: list[jax.Device]) -> Iterator[None]:
    """Selects kernels for `devices` instead of the local GPUs, inside the block."""
    _compile_only_devices[:] = devices
    try:
        with _is_compile_only(True):
            yield
    finally:
        _compile_only_devices.clear()


def _get_runnable_devices() -> list[jax.Device]:
    return [] if _compile_only_devices else get_local_devices("cuda")


def _get_target_devices() -> list[jax.Device]:
    return _compile_only_devices or get_local_devices("cuda")


def is_present() -> bool:
    """Returns whether this process has a GPU that the kernels support, or is compiling for one."""
    return bool(_get_target_devices()) and not _get_unsupported_reason()


def _get_unsupported_reason() -> str | None:
    for device in _get_target_devices():
        if tuple(map(int, device.compute_capability.split("."))) < _MIN_COMPUTE_CAPABILITY:
            return (
                "the GPU kernels require compute capability 8.0 (Ampere) or later, but"
                f" {device.device_kind} has {device.compute_capability}"
            )
    return None


def _get_fingerprint(device: jax.Device) -> str:
    return repr((device.device_kind, device.compute_capability, device.client.platform_version))


GPU = Backend(
    platform="cuda",
    implementation="pallas",
    requirement="an NVIDIA GPU or interpret=True",
    get_devices=_get_runnable_devices,
    get_unsupported_reason=_get_unsupported_reason,
    get_fingerprint=_get_fingerprint,
    may_abort=True,
)


def should_fuse_layers(element_count: int) -> bool:
    """Returns whether a kernel should replace several layers on `element_count` values.

    A candidate kernel hides those layers from checkpoint policies on every platform, so this is
    false unless the process has a supported GPU or is compiling for one.
    """
    return element_count >= MIN_KERNEL_ELEMENTS and is_present()


def get_size_limit_reason(element_count: int) -> str | None:
    """Returns why a kernel cannot address an array of `element_count` values, or None."""
    if element_count <= _MAX_ELEMENTS:
        return None
    return (
        f"the kernel's largest array must have fewer than 2**31 elements, got {element_count:,};"
        " split the batch"
    )
