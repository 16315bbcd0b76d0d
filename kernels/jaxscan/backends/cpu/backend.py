"""The CPU backends. numba is imported only when a program is lowered for a CPU."""

import dataclasses
import functools
import importlib
import platform

import jax

from jaxscan.backends import switch
from jaxscan.backends.cpu import ffi
from jaxscan.backends.op import Backend, get_local_devices


@functools.cache
def _get_unsupported_reason() -> str | None:
    try:
        importlib.import_module("numba")
    except ImportError as error:
        return f"the CPU kernels require numba ({error})"
    return ffi.get_unsupported_reason()


@functools.cache
def _get_fingerprint(_: jax.Device) -> str:
    import numba
    from llvmlite import binding

    # numba's configuration can select a target other than the host CPU.
    config = vars(numba.config)
    requested_target = config["CPU_NAME"], config["CPU_FEATURES"]
    return repr((numba.__version__, binding.get_host_cpu_name(), requested_target))


CPU = Backend(
    platform="cpu",
    implementation="cpu",
    requirement="a CPU",
    get_devices=lambda: get_local_devices("cpu"),
    get_unsupported_reason=_get_unsupported_reason,
    get_fingerprint=_get_fingerprint,
)
"""The backend of kernels that numba compiles."""

XLA_CPU = dataclasses.replace(
    CPU, get_unsupported_reason=lambda: None, get_fingerprint=lambda _: platform.machine()
)
"""The backend of kernels that are written in JAX, in a form that XLA compiles well for a CPU."""


def bfloat16_is_faster(device: jax.Device) -> bool:
    """Returns whether `PerPixel`'s matmuls were measured to be faster in bfloat16 on `device`.

    That holds for AMD's Zen 5. AVX-512 BF16 alone does not imply it: on Intel's server CPUs the
    bfloat16 dot product is reported to be slower than float32.
    """
    if device.platform != "cpu" or switch.get_disabled_reason() or _get_unsupported_reason():
        return False
    from llvmlite import binding

    from jaxscan.backends.cpu.matmul import HAS_BFLOAT16

    return HAS_BFLOAT16 and binding.get_host_cpu_name() == "znver5"
