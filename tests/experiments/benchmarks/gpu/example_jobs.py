"""Job targets for the scheduler's tests. Each runs in its own process."""

import os
import time
from pathlib import Path

import psutil

from experiments.benchmarks.gpu.protocol import hold_gpu_lock, set_gpu_lock


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def wait_for_release(directory):
    """Publishes its process ID, and takes the lock once `observe_other_job` has finished."""
    Path(directory, "pid.tmp").write_text(str(os.getpid()))
    Path(directory, "pid.tmp").rename(Path(directory, "pid"))
    wait_until(Path(directory, "released").exists)
    with hold_gpu_lock("memory"):
        yield {"resumed": True}


def observe_other_job(directory):
    """Reports whether each lock mode suspends the other job, and exits with the lock held."""
    wait_until(Path(directory, "pid").exists)
    other_process = psutil.Process(int(Path(directory, "pid").read_text()))
    set_gpu_lock("memory")
    yield {"suspended": other_process.status() == psutil.STATUS_STOPPED}
    set_gpu_lock("exclusive")
    wait_until(lambda: other_process.status() == psutil.STATUS_STOPPED)
    yield {"suspended": True}
    Path(directory, "released").touch()
    os._exit(3)


def raise_error(message):
    yield {"value": 1}
    raise RuntimeError(message)


def hang_with_lock():
    yield {"value": 1}
    set_gpu_lock("exclusive")
    time.sleep(1000)
