"""The JSON report and the text summary of experiments.gpu_check."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from experiments.benchmarks import Row
from experiments.benchmarks.gpu.scheduler import JobResult

type Results = Mapping[str, JobResult]
"""By job name."""

_MAX_ERROR_LINES = 12
_MAX_ERROR_LINE_LENGTH, _MAX_STATUS_LINE_LENGTH, _OUTPUT_TAIL_LENGTH = 240, 600, 200


def _get_rows(results: Results, prefix: str, key: str) -> list[Row]:
    """Returns the rows that have `key`, of the jobs at or below the name `prefix`."""
    matching = (result for name, result in results.items() if f"{name}/".startswith(f"{prefix}/"))
    return [row for result in matching for row in result.rows if key in row]


def compute_model_speedups(results: Results) -> dict[str, dict[str, float]]:
    """Returns each baseline's median time divided by ours, by MODEL/WORK/PRECISION."""
    speedups = {}
    for name in results:
        group, _, workload = name.partition("/")
        if group == "timing" and (our_rows := _get_rows(results, name, "median")):
            speedups[workload] = {
                baseline: row["median"] / our_rows[0]["median"]
                for baseline in ("authors", "tuned")
                for row in _get_rows(results, f"{baseline}/{workload}", "median")
            }
    return speedups


def compare_scans(results: Results) -> dict[str, Row]:
    """Returns our device time by scan shape, with mamba-ssm's and the speedup if it ran."""
    reference_rows = {row["scan"]: row for row in _get_rows(results, "scan/mamba-ssm", "y_sample")}
    comparisons = {}
    for row in _get_rows(results, "scan/jaxscan", "y_sample"):
        comparison = comparisons[row["scan"]] = {"microseconds": row["microseconds"]}
        reference = reference_rows.get(row["scan"])
        if reference and row["passed"] and reference["passed"]:
            difference = math.dist(row["y_sample"], reference["y_sample"])
            comparison |= {
                "peer_microseconds": reference["microseconds"],
                "speedup": reference["microseconds"] / row["microseconds"],
                "y_difference": difference / math.hypot(*reference["y_sample"]),
                "is_model_shape": row["is_model_shape"],
            }
    return comparisons


def write_report(path: Path, results: Results) -> None:
    """Atomically replaces `path` with the results and their comparisons, as JSON."""
    report = {
        "jobs": {name: vars(result) for name, result in results.items()},
        "model_speedups": compute_model_speedups(results),
        "scans": compare_scans(results),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not indented: the per-kernel rows are megabytes, and this runs after every row.
    temporary_path = path.with_name(f"{path.name}.tmp")
    temporary_path.write_text(json.dumps(report, separators=(",", ":")))
    temporary_path.replace(path)


def _format_fields(row: Row, *keys: str) -> str:
    def format_value(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return " ".join(f"{key}={format_value(row[key])}" for key in keys if key in row)


def _format_checks(results: Results) -> Iterator[str]:
    for row in _get_rows(results, "training", "images_per_second"):
        keys = "images_per_second input_wait_fraction first_loss last_loss lower compile passed"
        yield f"training: {_format_fields(row, *keys.split())}"
    for row in _get_rows(results, "restore", "psnr"):
        fields = _format_fields(row, "psnr", "max_difference", "kernel_calls", "passed")
        yield f"restore {row['model']} {row['precision']}: {fields}"
    if count_rows := _get_rows(results, "kernels", "case_count"):
        rows = _get_rows(results, "kernels", "kernel")
        passed_count, case_count = sum(row["passed"] for row in rows), count_rows[0]["case_count"]
        yield f"kernels: {passed_count} passed, {len(rows) - passed_count} failed, of {case_count}"


def _format_timings(results: Results) -> Iterator[str]:
    speedups = compute_model_speedups(results)
    # Sorting by workload first puts each baseline beside our job.
    for name in sorted(results, key=lambda name: name.partition("/")[::-1]):
        group, _, workload = name.partition("/")
        for row in _get_rows(results, name, "median"):
            line = f"{name:36} {row['median'] * 1e3:8.2f} ms {row['peak_bytes'] / 2**30:5.1f} GiB"
            for profile in _get_rows(results, name, "device_time"):
                line += f" device={profile['device_time']['microseconds'] / 1e3:.2f} ms"
            if "lower" in row:
                line += f" lower={row['lower']:.0f} s compile={row['compile']:.0f} s"
            if group == "timing":
                for baseline, speedup in speedups[workload].items():
                    line += f" {speedup:.2f}x {baseline}"
            yield f"{line} {_format_fields(row, 'torch_compile')}".rstrip()


def _format_scans(results: Results) -> Iterator[str]:
    scans = compare_scans(results)
    for shape, row in sorted(scans.items()):
        line = f"scan {shape:22} {row['microseconds']:7.0f} us"
        if "speedup" in row:
            line += f" {row['speedup']:.2f}x mamba-ssm, y differs by {row['y_difference']:.0e}"
        yield line
    if speedups := [row["speedup"] for row in scans.values() if row.get("is_model_shape")]:
        mean = statistics.geometric_mean(speedups)
        yield f"scan speedup at model shapes: geometric mean {mean:.2f}, min {min(speedups):.2f}"


def _format_errors(results: Results) -> Iterator[str]:
    for name, result in results.items():
        failed_rows = [row for row in result.rows if row.get("passed") is False]
        for row in failed_rows:
            fields = _format_fields(row, "kernel", "scan", "error", "operands")
            yield f"{name}: {fields}"[:_MAX_ERROR_LINE_LENGTH]
        if result.status == "failed" and not failed_rows:
            yield f"{name}: exit code {result.exit_code}: {result.output[-_OUTPUT_TAIL_LENGTH:]!r}"


def _format_statuses(results: Results) -> Iterator[str]:
    names_by_status: dict[str, list[str]] = {}
    for name, result in results.items():
        reason = f" ({result.output})" if result.status == "skipped" else ""
        names_by_status.setdefault(result.status + reason, []).append(name)
    for status, names in names_by_status.items():
        listing = "" if status == "passed" else f": {' '.join(names)}"
        yield f"{len(names)} {status}{listing}"[:_MAX_STATUS_LINE_LENGTH]


def format_summary(results: Results) -> str:
    """Returns the timings, the checks, the first errors and the jobs' statuses, as text."""
    lines = [*_format_scans(results), *_format_timings(results), *_format_checks(results)]
    lines += list(_format_errors(results))[:_MAX_ERROR_LINES]
    return "\n".join(["", *lines, *_format_statuses(results)])
