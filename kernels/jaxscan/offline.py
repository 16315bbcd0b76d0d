"""Compilation for NVIDIA GPUs that are not installed in this machine.

This needs JAX's CUDA plugin and `ptxas`, but no driver. Mosaic caches the first target that it
sees, so use one process per target.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jaxscan.backends import unstable
from jaxscan.backends.gpu import backend as gpu_backend


class GpuSpec(NamedTuple):
    """The resources of a representative GPU of one architecture."""

    sm_count: int
    smem_kib: int
    """Shared memory per multiprocessor."""
    memory_gb: int


TARGETS = {
    "sm_75": GpuSpec(40, 64, 16),
    "sm_80": GpuSpec(108, 163, 80),
    "sm_86": GpuSpec(84, 99, 48),
    "sm_89": GpuSpec(128, 99, 24),
    "sm_90": GpuSpec(132, 227, 80),
    "sm_100": GpuSpec(148, 227, 180),
    "sm_120": GpuSpec(170, 99, 32),
}

_KIB = 1024
_HOPPER_MAJOR_VERSION = 9


def _format_target_config(target: str, major: int, minor: int) -> str:
    """Returns XLA's GpuTargetConfigProto in text format.

    The clock rate and bandwidth are an H100's for every target. They only affect XLA's fusion.
    """
    spec = TARGETS[target]
    fields = {
        "core_count": spec.sm_count,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "device_memory_size": spec.memory_gb * 10**9,
        "memory_bandwidth": 3350 * 10**9,
        "l2_cache_size": 50 * _KIB * _KIB,
        "shared_memory_per_block": 48 * _KIB,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block_optin": spec.smem_kib * _KIB,
        "shared_memory_per_core": spec.smem_kib * _KIB,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "thread_dim_limit_x": 1024,
        "block_dim_limit_y": 65535,
        "thread_dim_limit_y": 1024,
        "block_dim_limit_z": 65535,
        "thread_dim_limit_z": 64,
    }
    extension = "ACCELERATED_FEATURES" if major >= _HOPPER_MAJOR_VERSION else "NONE"
    capability = f"major: {major} minor: {minor} feature_extension: {extension}"
    device_info = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{target}"'
        " dnn_version_info { major: 9 minor: 10 }"
        f" gpu_device_info {{ {device_info} cuda_compute_capability {{ {capability} }} }}"
    )


@contextlib.contextmanager
def compile_only_devices(target: str, count: int = 1) -> Iterator[list[jax.Device]]:
    """Provides GPU devices that programs can be lowered and compiled for, but not run on.

    Args:
        target: A key of `TARGETS`, such as "sm_90".
        count: The number of devices.

    Yields:
        The devices. Inside the block, kernels are selected for them instead of the local GPUs.

    Raises:
        KeyError: If `target` is not in `TARGETS`.
    """
    major, minor = divmod(int(target.removeprefix("sm_")), 10)
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=_format_target_config(target, major, minor),
        topology=f"1x1x{count}",
    )
    devices = list(topology.devices)
    with (
        unstable.override_mosaic_target((major, minor)),
        gpu_backend.use_compile_only_devices(devices),
    ):
        yield devices


absent_gpus = compile_only_devices
"""The earlier documented name, which remains supported."""
