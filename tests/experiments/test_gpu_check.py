import argparse
import json
import os
import pkgutil
from inspect import signature
from pathlib import Path

import pytest

from experiments import gpu_check
from experiments.benchmarks.gpu.jobs import list_jobs
from experiments.benchmarks.gpu.scheduler import Job
from tests.helpers import run_module

MINIMAL_ENVIRONMENT_DIRECTORY = Path(__file__).parent / "minimal_environment"


def run_smoke_check(tmp_path, *flags, **options):
    """Returns the JSON report's jobs and the printed output."""
    report_path = tmp_path / "check.json"
    output = run_module(
        "experiments.gpu_check", "--smoke", "--json", report_path, *flags, **options
    )
    return json.loads(report_path.read_text())["jobs"], output


@pytest.mark.slow
def test_main_runs_or_skips_each_job_without_optional_modules(tmp_path):
    user_cache_directory = tmp_path / "user_cache"
    environment = {
        "PYTHONPATH": str(MINIMAL_ENVIRONMENT_DIRECTORY),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "XDG_CACHE_HOME": str(user_cache_directory),
    }
    expected_statuses = {
        "training": "skipped",
        "restore/dehaze": "skipped",
        "kernels/0": "passed",
        "timing/eamamba/step/tf32": "passed",
        "tuned/eamamba/step/bfloat16": "skipped",
        "scan/jaxscan/0": "passed",
        "scan/mamba-ssm": "skipped",
        "layers/eamamba/256x256/bfloat16": "passed",
        "sweep/0": "passed",
        "tests": "passed",
    }
    jobs, output = run_smoke_check(tmp_path, "--only", *expected_statuses, env=environment)
    assert {name: job["status"] for name, job in jobs.items()} == expected_statuses
    assert "mamba_ssm" in jobs["scan/mamba-ssm"]["output"]
    count_row, *kernel_rows = jobs["kernels/0"]["rows"]
    assert f"kernels: {count_row['case_count']} passed, 0 failed" in output
    assert {row["kernel"] for row in kernel_rows} >= {"GpuFusedMultiHeadScan", "GpuScan"}
    assert {"bfloat16" in row["operands"] for row in kernel_rows} == {False, True}
    timing, profile = jobs["timing/eamamba/step/tf32"]["rows"]
    assert min(timing["median"], timing["lower"], timing["compile"]) > 0
    assert {"forward", "backward"} <= {row["phase"] for row in profile["device_time"]["by_layer"]}
    assert not user_cache_directory.exists()


@pytest.mark.slow
def test_main_passes_training_and_restore_jobs(tmp_path):
    shared_cache = os.environ["JAX_COMPILATION_CACHE_DIR"]
    flags = "--only", "training", "restore/denoise-small", "--cache", shared_cache
    jobs, _ = run_smoke_check(tmp_path, *flags)
    (training,) = jobs["training"]["rows"]
    assert [row["step"] for row in training["metrics"]] == list(range(1, 13))
    assert training["last_loss"] < training["first_loss"]
    assert training["images_per_second"] > 0
    assert 0 < training["input_wait_fraction"] < 1
    default_row, float32_row = jobs["restore/denoise-small"]["rows"]
    assert (default_row["passed"], float32_row["max_difference"]) == (True, 0)
    assert default_row["program_count"] > 0


def test_main_reports_unfinished_jobs_after_timeout(tmp_path):
    flags = "--only", "sweep", "kernels", "--minutes", 0.001, "--processes", 1
    jobs, _ = run_smoke_check(tmp_path, *flags, exit_code=1)
    assert [job["status"] for job in jobs.values()] == ["timeout", "not run"]


def test_list_jobs_matches_the_signature_of_every_target(tmp_path):
    """Covers the jobs that the smoke tests skip."""
    options = argparse.Namespace(smoke=False, data=None, authors=tmp_path, cache=None)
    for job in list_jobs(options, tmp_path):
        bound = signature(pkgutil.resolve_name(job.target)).bind(**job.arguments)
        assert bound.arguments == job.arguments


@pytest.mark.parametrize(
    ("only", "skip", "expected_names"),
    [
        ([], [], "timing/a/step timing/b/step tuned/a/step"),
        (["timing"], ["*/b"], "timing/a/step"),
        (["*/a/step"], [], "timing/a/step tuned/a/step"),
        (["sweep"], [], "sweep/0"),
    ],
)
def test_select_jobs_matches_patterns(only, skip, expected_names):
    jobs = [Job(name, "") for name in ("timing/a/step", "timing/b/step", "sweep/0", "tuned/a/step")]
    assert [job.name for job in gpu_check.select_jobs(jobs, only, skip)] == expected_names.split()
    with pytest.raises(ValueError, match="'tim' matches no job"):
        gpu_check.select_jobs(jobs, ["tim"], skip)
