"""Process-wide set-up for the commands and for `load`. Importing it has no side effects."""

import ctypes
import gc
import importlib.util
import logging
import os
import platform
import sys
import threading

from jaxrestore.io.files import get_cache_directory
from jaxrestore.runtime import nvidia

logger = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_AMD_GPU_DEVICE = "/dev/kfd"
_GC_THRESHOLD = 100_000
"""Importing and tracing allocate millions of objects, and create few reference cycles."""

is_configured = threading.Event()
"""Set by `configure_process`, so it tells a command from a program that imports the package."""


def select_platform() -> None:
    """Sets JAX_PLATFORMS on Linux, unless it is set already.

    By default JAX falls back to the CPU when a GPU fails, and prints errors when there is no GPU.

    Raises:
        DriverError: If JAX's CUDA plugin is installed, and the driver or a GPU cannot run it.
    """
    if sys.platform != "linux" or os.environ.get("JAX_PLATFORMS"):
        return
    has_other_accelerator = importlib.util.find_spec("libtpu") or os.path.exists(_AMD_GPU_DEVICE)
    cuda_version = nvidia.get_cuda_major_version()
    try:
        gpu_count = nvidia.get_gpu_count()
    except nvidia.DriverError as error:
        if cuda_version:
            raise
        logger.warning("JAX has no CUDA plugin, and also %s", error.problem)
        gpu_count = 0
    if gpu_count and cuda_version:
        nvidia.check_cuda_support(cuda_version)
        os.environ["JAX_PLATFORMS"] = "cuda,cpu"  # JAX raises if a listed platform fails.
    elif not (gpu_count or has_other_accelerator):  # JAX itself reports a GPU without a plugin.
        os.environ["JAX_PLATFORMS"] = "cpu"


def disable_malloc_trim() -> None:
    """Makes glibc retain freed memory when JAX runs on a CPU, unless the user has tuned malloc.

    XLA allocates a CPU program's workspace on each call, and glibc would unmap it each time.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    is_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not nvidia.get_cuda_major_version()
    if is_cpu and not is_tuned and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            mallopt(option, value)


def configure_process() -> None:
    """Configures the platform, malloc, the garbage collector and JAX's compilation cache.

    Call it before JAX is imported. It raises `DriverError` as `select_platform` does.
    """
    select_platform()
    disable_malloc_trim()
    gc.set_threshold(_GC_THRESHOLD)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(get_cache_directory("compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    is_configured.set()
