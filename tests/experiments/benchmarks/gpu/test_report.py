from experiments.benchmarks.gpu import report
from experiments.benchmarks.gpu.scheduler import JobResult

SCAN_ROW = {"scan": "s", "y_sample": [3, 4], "passed": True, "is_model_shape": True}
ROW_BY_JOB = {
    "timing/m/step/bfloat16": {"median": 2.0, "peak_bytes": 0},
    "tuned/m/step/bfloat16": {"median": 6.0, "peak_bytes": 0},
    "authors/m/step/tf32": {"median": 9.0, "peak_bytes": 0},
    "scan/jaxscan/0": SCAN_ROW | {"microseconds": 10},
    "scan/mamba-ssm": SCAN_ROW | {"microseconds": 25, "y_sample": [0, 4]},
}
RESULTS = {name: JobResult("passed", [row]) for name, row in ROW_BY_JOB.items()}


def test_compute_model_speedups_compares_only_equal_workloads():
    assert report.compute_model_speedups(RESULTS) == {"m/step/bfloat16": {"tuned": 3}}


def test_compare_scans_returns_speedup_and_relative_difference():
    comparison = report.compare_scans(RESULTS)["s"]
    assert (comparison["speedup"], comparison["y_difference"]) == (2.5, 0.75)


def test_format_summary_includes_speedups():
    assert "3.00x tuned" in report.format_summary(RESULTS)
