"""Queries the NVIDIA driver before JAX is imported."""

import ctypes
import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxrestore.errors import InputError

_CUDA_ERROR_NO_DEVICE = 100
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # From CUdevice_attribute.
_VERSION_UNITS_PER_MAJOR = 1000  # cuDriverGetVersion returns 1000 * major + 10 * minor.
_CAUSE_BY_ERROR_CODE = {
    34: "only a stub library is on the library path",
    35: "it is too old",
    46: "the GPUs are busy or unavailable",
    802: "the system is not ready; check that the fabric manager is running",
    803: "its library and its kernel module differ in version; a reboot usually fixes that",
    804: "its compatibility package does not support this GPU",
}


class _Requirements(NamedTuple):
    min_driver: int
    min_compute_capability: tuple[int, int]


_REQUIREMENTS_BY_CUDA_VERSION = {12: _Requirements(525, (5, 2)), 13: _Requirements(580, (7, 5))}


class DriverError(InputError):
    """The driver or a GPU is unusable. `problem` is the message without the CPU workaround."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. To run on the CPU instead, set JAX_PLATFORMS=cpu")
        self.problem = problem


def _load_driver() -> Any:
    """Returns the initialized driver library, or None if there is no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if os.path.exists("/dev/nvidiactl"):
            raise DriverError(f"there is an NVIDIA GPU, but no driver library ({error})") from None
        return None
    error_code = driver.cuInit(0)
    if error_code == _CUDA_ERROR_NO_DEVICE:
        return None
    if error_code:
        cause = _CAUSE_BY_ERROR_CODE.get(error_code, "check the output of nvidia-smi")
        raise DriverError(f"NVIDIA's driver failed to start (CUDA error {error_code}: {cause})")
    return driver


def _query_int(driver_function: Any, *arguments: int) -> int:
    """Calls a driver function whose first parameter is an `int *` for the result."""
    result = ctypes.c_int()
    if error_code := driver_function(ctypes.pointer(result), *arguments):
        raise DriverError(
            f"NVIDIA's driver failed (CUDA error {error_code}); check the output of nvidia-smi"
        )
    return result.value


def get_gpu_count() -> int:
    """Returns the number of GPUs visible to this process. Raises `DriverError` if that fails."""
    driver = _load_driver()
    return _query_int(driver.cuDeviceGetCount) if driver else 0


def get_cuda_major_version() -> int | None:
    """Returns the CUDA major version of the installed JAX plugin, or None without a plugin."""
    spec = importlib.util.find_spec("jax_plugins")
    directories = (spec and spec.submodule_search_locations) or ()
    versions = [
        int(path.name.removeprefix("xla_cuda"))
        for directory in directories
        for path in Path(directory).glob("xla_cuda[0-9][0-9]")
    ]
    return min(versions, default=None)


def check_cuda_support(cuda_version: int) -> None:
    """Raises `DriverError` if the driver or a GPU is too old for the major `cuda_version`.

    JAX reports these conditions late, and does not say what to install.
    """
    requirements = _REQUIREMENTS_BY_CUDA_VERSION.get(cuda_version)
    if requirements is None:
        return
    driver = _load_driver()
    alternative = ", or install the cuda12 extra in place of cuda13" if cuda_version == 13 else ""
    if _query_int(driver.cuDriverGetVersion) < _VERSION_UNITS_PER_MAJOR * cuda_version:
        raise DriverError(
            f"CUDA {cuda_version} needs NVIDIA's driver {requirements.min_driver} or later;"
            f" upgrade it{alternative}"
        )
    for index in range(get_gpu_count()):
        device = _query_int(driver.cuDeviceGet, index)
        major = _query_int(driver.cuDeviceGetAttribute, _COMPUTE_CAPABILITY_MAJOR, device)
        minor = _query_int(driver.cuDeviceGetAttribute, _COMPUTE_CAPABILITY_MINOR, device)
        if (major, minor) < requirements.min_compute_capability:
            raise DriverError(
                f"GPU {index} has compute capability {major}.{minor}, too old for CUDA"
                f" {cuda_version}; hide it with CUDA_VISIBLE_DEVICES{alternative}"
            )
