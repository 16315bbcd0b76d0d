"""Assigns the visible GPUs to the tasks of a SLURM job step."""

import re
from collections.abc import Mapping

from jaxrestore.errors import require


def _count_node_tasks(environment: Mapping[str, str]) -> int:
    """Returns this node's entry in a run-length encoded list, such as "4(x2),3"."""
    encoded = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment["SLURM_TASKS_PER_NODE"]
    task_counts = []
    for task_count, node_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", encoded):
        task_counts += [int(task_count)] * int(node_count or 1)
    return task_counts[int(environment.get("SLURM_NODEID", 0))]


def _get_requested_gpus_per_task(environment: Mapping[str, str]) -> int | None:
    """Parses --gpus-per-task, with or without a GPU type, or the equivalent --tres-per-task."""
    if requests := environment.get("SLURM_GPUS_PER_TASK"):
        return sum(int(request.rpartition(":")[2]) for request in requests.split(","))
    resources = environment.get("SLURM_TRES_PER_TASK", "")
    match = re.search(r"gres[/:]gpu(?::[^,=]+)?[:=](\d+)", resources)
    return int(match[1]) if match else None


def get_local_device_ids(environment: Mapping[str, str], visible_count: int) -> list[int]:
    """Returns the indices of this task's GPUs among the `visible_count` visible ones.

    JAX's default is the GPU with the index SLURM_LOCALID, which is wrong for most layouts.

    Raises:
        InputError: If the node's GPUs cannot be divided equally among its tasks.
    """
    node_gpu_count = environment.get("SLURM_GPUS_ON_NODE")
    # SLURM makes visible either the GPUs that are bound to a task, or all GPUs of the node.
    are_bound = (
        visible_count == _get_requested_gpus_per_task(environment)
        or (node_gpu_count is not None and visible_count < int(node_gpu_count))
        or (visible_count == 1 and (node_gpu_count is None or "SLURM_GPU_BIND" in environment))
    )
    if are_bound:
        return list(range(visible_count))
    task_count = _count_node_tasks(environment)
    require(
        visible_count % task_count == 0,
        f"the {task_count} tasks on this node cannot share its {visible_count} GPU(s) equally;"
        " start one task for each GPU, or one for each node",
    )
    gpus_per_task, task_index = visible_count // task_count, int(environment["SLURM_LOCALID"])
    return list(range(task_index * gpus_per_task, (task_index + 1) * gpus_per_task))
