"""Initialization and host-side collectives for multi-process training."""

import contextlib
import os
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Float

from jaxrestore.config import Cluster
from jaxrestore.errors import InputError, require
from jaxrestore.runtime import nvidia
from jaxrestore.training import slurm
from jaxrestore.training.partition import get_memory_limit

_LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")
_MEBIBYTE = 2**20


def initialize_distributed(cluster: Cluster) -> None:
    """Connects to the other processes that `cluster` or SLURM specifies, if there are any.

    Raises:
        InputError: If only some fields of `cluster` are set, or SLURM's GPUs cannot be divided.
    """
    if jax.distributed.is_initialized():  # By an earlier run, or by the user's own program.
        return
    # The service would handle SIGTERM. The training step all-reduces stop requests instead.
    jax.config.update("jax_enable_preemption_service", False)
    if cluster != Cluster():
        if cluster.coordinator is None or cluster.processes is None or cluster.process is None:
            raise InputError(
                "expected all of --cluster.coordinator, --cluster.processes and --cluster.process,"
                f" got {cluster}"
            )
        # By default the coordinator listens on every interface.
        is_loopback = cluster.coordinator.startswith(_LOOPBACK_PREFIXES)
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=cluster.coordinator if is_loopback else None,
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        jax.distributed.initialize(
            local_device_ids=_get_slurm_device_ids(), cluster_detection_method="slurm"
        )
    else:
        return
    # Only process 0 writes this cache. If it later has a cache hit and another host has a miss,
    # that host waits for process 0's shard of the autotuning results, with a timeout of one day.
    jax.config.update("jax_enable_compilation_cache", False)


def _get_slurm_device_ids() -> list[int] | None:
    """Returns None to leave the choice to JAX, which reads JAX_LOCAL_DEVICE_IDS."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu_count = len(visible_devices.split(","))
    else:
        gpu_count = 0 if jax.config.jax_platforms == "cpu" else nvidia.get_gpu_count()
    return slurm.get_local_device_ids(os.environ, gpu_count) if gpu_count else None


def is_main_process() -> bool:
    """Returns whether this is process 0, which writes the logs and the weights."""
    return jax.process_index() == 0


def all_reduce_sum(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns the elementwise sum of `values` over all processes."""
    if jax.process_count() == 1:
        return values
    return np.asarray(multihost_utils.process_allgather(values)).sum(0)


def get_min_device_memory() -> int:
    """Returns the smallest memory limit of any process's device in bytes, or 0 if it is unknown.

    Every process gets the same value, and therefore partitions a batch in the same way.
    """
    local_limit = min(map(get_memory_limit, jax.local_devices()))
    mebibytes = np.array(local_limit // _MEBIBYTE)  # A byte count would overflow int32.
    if jax.process_count() > 1:
        mebibytes = np.asarray(multihost_utils.process_allgather(mebibytes))
    return int(mebibytes.min()) * _MEBIBYTE


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Ends the block with a barrier, at which every process raises if any process has failed.

    It handles `InputError` and `OSError`, after which the other processes would otherwise hang.
    """
    try:
        yield
    except (InputError, OSError):
        all_reduce_sum(np.ones(1))
        raise
    (failure_count,) = all_reduce_sum(np.zeros(1))
    require(failure_count == 0, "another process stopped with an error; see its output")
