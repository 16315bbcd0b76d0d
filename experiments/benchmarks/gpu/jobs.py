"""The jobs of experiments.gpu_check, in priority order. Nothing here imports JAX or PyTorch."""

import argparse
import dataclasses
import importlib.util
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from experiments import REPOSITORY_ROOT
from experiments.benchmarks.gpu.scheduler import Job
from jaxrestore import bundled

_PACKAGE = "experiments.benchmarks.gpu"
_CONFIG_BY_MODEL = {"eamamba": "sidd", "pixmamba": "uieb"}
_STEP_SHAPES = {"eamamba": (8, 128, 128), "pixmamba": (16, 256, 256)}
_INFERENCE_SHAPES = {"1280x720": (1, 720, 1280), "256x256": (1, 256, 256)}
_SMOKE_SHAPE = (1, 16, 16)
_PRECISIONS = ("bfloat16", "tf32")
_KERNEL_SHARD_COUNT, _SCAN_SHARD_COUNT, _SWEEP_SHARD_COUNT = 6, 3, 5

_RESTORE_MODULES = ("tyro", "platformdirs", "pyvips", "safetensors")
_TRAINER_MODULES = (*_RESTORE_MODULES, "grain", "tensorboardX", "filelock")
_MAMBA_SSM_MODULES = ("torch", "mamba_ssm", "selective_scan_cuda")

_UNCACHED_ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
"""Frees GPU memory immediately. It adds to wall-clock time, but not to kernel durations."""


def _get_missing_modules_reason(modules: Iterable[str]) -> str | None:
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return f"missing modules: {', '.join(missing)}" if missing else None


def _resolve_path(path: Path | None, flag: str) -> str | None:
    if path and not path.exists():
        raise ValueError(f"{flag} {path} does not exist; expected a directory")
    return str(path.resolve()) if path else None


def _make_environment(options: argparse.Namespace, directory: Path) -> dict[str, str]:
    # The checkout may not be installed. PYTHONPATH comes first, to allow another jaxscan.
    python_path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(REPOSITORY_ROOT / "kernels")]
    # Not the user's default cache, which would keep autotuning results from a contended GPU.
    cache_directory = (options.cache or directory / "cache").resolve()
    return {
        "PYTHONPATH": os.pathsep.join(python_path),
        "TMPDIR": str(directory),
        # With an explicit platform, JAX raises if its CUDA plugin fails.
        "JAX_PLATFORMS": "cpu" if options.smoke else "cuda,cpu",
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TORCHINDUCTOR_CACHE_DIR": str(cache_directory / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "3",
        "OMP_NUM_THREADS": "2",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _list_model_jobs(
    group: str, target: str, precisions: Iterable[str], smoke: bool, **extra_arguments: Any
) -> list[Job]:
    """Returns a job named GROUP/MODEL/WORK/PRECISION for each combination."""
    jobs = []
    works = ("step", *_INFERENCE_SHAPES)
    for work, precision, model in itertools.product(works, precisions, _CONFIG_BY_MODEL):
        shape = _STEP_SHAPES[model] if work == "step" else _INFERENCE_SHAPES[work]
        arguments = {
            "config_name": _CONFIG_BY_MODEL[model],
            "shape": _SMOKE_SHAPE if smoke else shape,
            "precision": precision,
            "train": work == "step",
            "smoke": smoke,
        }
        jobs.append(Job(f"{group}/{model}/{work}/{precision}", target, arguments | extra_arguments))
    return jobs


def _list_authors_jobs(
    group: str, precisions: Iterable[str], options: argparse.Namespace, tuned: bool
) -> list[Job]:
    def get_skip_reason(job: Job) -> str | None:
        if not options.authors:
            return "--authors was not given"
        model_modules = ["timm"] if "/pixmamba/" in job.name else []
        return _get_missing_modules_reason([*_MAMBA_SSM_MODULES, *model_modules])

    jobs = _list_model_jobs(
        group,
        f"{_PACKAGE}.reference_timings:time_model",
        precisions,
        options.smoke,
        authors_directory=_resolve_path(options.authors, "--authors"),
        tuned=tuned,
    )
    return [dataclasses.replace(job, skip_reason=get_skip_reason(job)) for job in jobs]


def _list_sharded_jobs(group: str, target: str, shard_count: int, smoke: bool) -> list[Job]:
    shard_count = 1 if smoke else shard_count
    arguments = {"shard_count": shard_count, "smoke": smoke}
    return [
        Job(f"{group}/{index}", target, arguments | {"shard_index": index}, _UNCACHED_ALLOCATOR)
        for index in range(shard_count)
    ]


def _list_restore_jobs(smoke: bool) -> list[Job]:
    return [
        Job(
            f"restore/{path.stem}",
            f"{_PACKAGE}.restore_check:check_restore",
            {"model": path.stem, "smoke": smoke},
            _UNCACHED_ALLOCATOR,
            skip_reason=_get_missing_modules_reason(_RESTORE_MODULES),
        )
        for path in sorted(bundled.WEIGHTS_DIRECTORY.glob("*.safetensors"))
    ]


def list_jobs(options: argparse.Namespace, directory: Path) -> list[Job]:
    """Returns every job for the command line's `options`. `directory` receives temporary files.

    Raises:
        ValueError: If the path of --data or --authors does not exist.
    """
    smoke = options.smoke
    time_model = f"{_PACKAGE}.timings:time_model"
    model_timing_jobs = [
        *_list_model_jobs("timing", time_model, _PRECISIONS, smoke),
        *_list_authors_jobs("tuned", ["bfloat16"], options, tuned=True),
    ]
    jobs = [
        Job(
            "training",
            f"{_PACKAGE}.training_check:check_training",
            {"data_directory": _resolve_path(options.data, "--data"), "smoke": smoke},
            skip_reason=_get_missing_modules_reason(_TRAINER_MODULES),
        ),
        *_list_restore_jobs(smoke),
        *_list_sharded_jobs(
            "kernels", f"{_PACKAGE}.kernel_check:check_kernels", _KERNEL_SHARD_COUNT, smoke
        ),
        # Training steps take the longest to compile, so they start before the forward passes.
        *sorted(model_timing_jobs, key=lambda job: not job.arguments["train"]),
        *_list_authors_jobs("authors", _PRECISIONS, options, tuned=False),
        *_list_sharded_jobs(
            "scan/jaxscan", f"{_PACKAGE}.timings:time_scans", _SCAN_SHARD_COUNT, smoke
        ),
        Job(
            "scan/mamba-ssm",
            f"{_PACKAGE}.reference_timings:time_scans",
            {"smoke": smoke},
            _UNCACHED_ALLOCATOR,
            skip_reason=_get_missing_modules_reason(_MAMBA_SSM_MODULES),
        ),
        *_list_model_jobs("layers", time_model, _PRECISIONS, smoke, command_buffers=False),
        *_list_sharded_jobs(
            "sweep", f"{_PACKAGE}.timings:sweep_tilings", _SWEEP_SHARD_COUNT, smoke
        ),
        Job(
            "tests",
            f"{_PACKAGE}.kernel_check:run_op_tests",
            {"smoke": smoke},
            skip_reason=_get_missing_modules_reason(["pytest"]),
        ),
    ]
    environment = _make_environment(options, directory)
    return [
        dataclasses.replace(job, environment={**environment, **job.environment}) for job in jobs
    ]
