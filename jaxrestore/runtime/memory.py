"""The host memory that this process can use."""

import sys

import psutil


def get_host_memory_limit() -> int:
    """Returns an upper bound on the bytes that this process can still allocate."""
    limit: int = psutil.virtual_memory().total + psutil.swap_memory().total
    if sys.platform == "linux":
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            limit = min(limit, address_space - process.memory_info().vms)
    return limit
