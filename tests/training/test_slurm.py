"""Tests of the GPUs that a SLURM task selects, with simulated environment variables."""

import os

import jax
import pytest

from jaxrestore.config import Cluster
from jaxrestore.errors import InputError
from jaxrestore.training import cluster

EIGHT_GPUS = "0,1,2,3,4,5,6,7"
LAYOUTS = {
    "one task per GPU": (EIGHT_GPUS, "8(x2)", 5, {"GPUS_ON_NODE": 8}, [5]),
    "one task per node": (EIGHT_GPUS, "1(x2)", 0, {"GPUS_ON_NODE": 8}, list(range(8))),
    "two tasks per node": (EIGHT_GPUS, "2(x2)", 1, {}, [4, 5, 6, 7]),
    "unequal nodes": ("4,5,6", "4,3", 2, {}, [2]),
    "gpus-per-task=1": ("0", "8(x2)", 5, {"GPUS_PER_TASK": 1, "GPUS_ON_NODE": 1}, [0]),
    "bound without cgroups": ("5", "8(x2)", 5, {"GPUS_ON_NODE": 8}, [0]),
    "bound without GPU variables": ("5", "8(x2)", 5, {}, [0]),
    "gpus-per-task=a100:2": ("2,3", "2(x2)", 1, {"GPUS_PER_TASK": "a100:2"}, [0, 1]),
    "tres-per-task": ("0,1", "2(x2)", 1, {"TRES_PER_TASK": "cpu=4,gres/gpu:h100=2"}, [0, 1]),
    "gpu-bind=none": (EIGHT_GPUS, "8(x2)", 5, {"GPUS_PER_TASK": 1, "GPUS_ON_NODE": 8}, [5]),
    "gpu-bind=single:1": ("0", "4(x2)", 3, {"GPU_BIND": "single:1", "GPUS_ON_NODE": 1}, [0]),
}


def select_device_ids(monkeypatch, visible_devices, tasks_per_node, task_index, variables):
    """Returns the `local_device_ids` that a task on the second node passes to JAX."""
    variables = variables | {
        "STEP_NUM_TASKS": 16,
        "STEP_TASKS_PER_NODE": tasks_per_node,
        "NODEID": 1,
        "LOCALID": task_index,
    }
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    monkeypatch.setattr(os, "environ", environment | {"CUDA_VISIBLE_DEVICES": visible_devices})
    options, jax_settings = {}, {}
    monkeypatch.setattr(jax.distributed, "initialize", options.update)
    monkeypatch.setattr(jax.config, "update", jax_settings.__setitem__)
    cluster.initialize_distributed(Cluster())
    assert jax_settings["jax_enable_compilation_cache"] is False
    return options["local_device_ids"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_initialize_distributed_selects_gpus_of_task(monkeypatch, layout):
    *arguments, expected_ids = LAYOUTS[layout]
    assert select_device_ids(monkeypatch, *arguments) == expected_ids


@pytest.mark.parametrize(("visible_devices", "gpu_count"), [(EIGHT_GPUS, 8), ("0", 1)])
def test_initialize_distributed_rejects_indivisible_gpus(monkeypatch, visible_devices, gpu_count):
    with pytest.raises(InputError, match=f"3 tasks on this node cannot share its {gpu_count} GPU"):
        select_device_ids(monkeypatch, visible_devices, "3(x2)", 0, {"GPUS_ON_NODE": gpu_count})
