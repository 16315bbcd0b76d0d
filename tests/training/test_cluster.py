"""Tests of multi-process training on one host."""

import socket

import pytest

from jaxrestore.config import Cluster
from jaxrestore.errors import InputError
from jaxrestore.training import cluster
from tests.helpers import wait_for_process
from tests.training.runs import (
    FIRST_STAGE_END,
    assert_runs_close,
    has_logged_step,
    start_trainer,
    wait_until,
)


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "{}:{}".format(*probe.getsockname())


@pytest.mark.slow
def test_two_processes_stop_together_and_resume_on_three_devices(finished_workdir, tmp_path):
    flags = "--cluster.coordinator", find_free_address(), "--cluster.processes", 2
    processes = [
        start_trainer(
            tmp_path,
            *(*flags, "--cluster.process", index),
            env={"JAX_COMPILATION_CACHE_DIR": str(tmp_path / f"host{index}")},
        )
        for index in (0, 1)
    ]
    try:
        # This is after the first validation, and early enough to stop within the first stage.
        wait_until(processes[0], lambda: has_logged_step(tmp_path, FIRST_STAGE_END - 30))
        processes[1].terminate()
        main_output, other_output = (wait_for_process(process, 143) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert "2 device(s)" in main_output
    assert "Training" not in other_output
    # At the next start, a host without process 0's cache entries would wait for a day.
    assert not list(tmp_path.glob("host*/*-cache"))
    output = wait_for_process(start_trainer(tmp_path, env={"JAX_NUM_CPU_DEVICES": "3"}))
    assert "3 device(s)" in output
    assert_runs_close(tmp_path, finished_workdir)


def test_initialize_distributed_rejects_incomplete_cluster():
    with pytest.raises(InputError, match=r"expected all of --cluster\.coordinator.*processes=2"):
        cluster.initialize_distributed(Cluster(processes=2))
