"""Checks and times everything that needs a GPU, offline, in one run.

Jobs are separate processes that compile in parallel. Each measurement has exclusive use of the GPU.

  training                      The trainer on real images: throughput, input wait and loss
  restore/MODEL                 A bundled model through `restore`, against its CPU output
  kernels/N                     Every kernel shape of both training steps, against float64
  timing/MODEL/WORK/PRECISION   WORK is step, 256x256 or 1280x720; PRECISION is tf32 or bfloat16
  tuned/MODEL/WORK/bfloat16     The authors' code with torch.compile and other optimizations
  authors/MODEL/WORK/PRECISION  The authors' code, unmodified
  scan/jaxscan/N, scan/mamba-ssm  The scan's device time at every model shape
  layers/MODEL/WORK/PRECISION   As timing, without CUDA graphs, to attribute kernels to layers
  sweep/N, tests                Other scan tilings, and the ops' tests; these need --only

The tuned, authors and scan/mamba-ssm jobs are skipped unless PyTorch and mamba-ssm are installed.
"""

import argparse
import fnmatch
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from experiments.benchmarks.gpu import report
from experiments.benchmarks.gpu.jobs import list_jobs
from experiments.benchmarks.gpu.scheduler import Job, JobResult, Scheduler
from jaxrestore.runtime import nvidia

_OPTIONAL_JOB_GROUPS = ("sweep", "tests")
_SIGNAL_EXIT_CODE_BASE = 128


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(f"{name}/", f"{pattern}/*") for pattern in patterns)


def select_jobs(jobs: Sequence[Job], only: Sequence[str], skip: Sequence[str]) -> list[Job]:
    """Returns the jobs that match a pattern of `only` and no pattern of `skip`.

    A pattern is a glob for a job's name or for its leading components. If `only` is empty, it
    selects all jobs except the optional ones.

    Raises:
        ValueError: If a pattern matches no job.
    """
    for pattern in (*only, *skip):
        if not any(_matches_any(job.name, [pattern]) for job in jobs):
            raise ValueError(f"the pattern {pattern!r} matches no job; see --list")
    excluded = skip if only else (*skip, *_OPTIONAL_JOB_GROUPS)
    return [
        job
        for job in jobs
        if _matches_any(job.name, only or ["*"]) and not _matches_any(job.name, excluded)
    ]


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--json", type=Path, default=Path("gpu_check.json"), help="rewritten after every row")
    add("--data", type=Path, help="image pairs to train on; by default, noise on configs/photos")
    add("--authors", type=Path, help="a directory with checkouts named EAMamba and pixmamba")
    add("--only", nargs="+", default=[], metavar="PATTERN", help="such as 'timing/*/step'")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="jobs to exclude")
    add("--list", action="store_true", help="print the selected jobs' names, and exit")
    add("--minutes", type=float, default=9.5, help="the timeout of the whole run")
    add("--processes", type=int, default=len(os.sched_getaffinity(0)), help="concurrent jobs")
    add("--cache", type=Path, help="keep compiled programs in this directory, for a later run")
    add("--smoke", action="store_true", help="use workloads that are small enough for a CPU")
    return parser


def _run_jobs(jobs: Sequence[Job], options: argparse.Namespace) -> dict[str, JobResult]:
    """Runs `jobs`, keeping the JSON report current and printing a line as each job ends."""
    reported_names: set[str] = set()

    def report_progress(results: dict[str, JobResult]) -> None:
        report.write_report(options.json, results)
        for name, result in results.items():
            if result.status in ("passed", "failed") and name not in reported_names:
                reported_names.add(name)
                print(f"{name}: {result.status} in {result.seconds:.0f} s", flush=True)

    # SystemExit lets the scheduler kill its process groups, which may be suspended.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(_SIGNAL_EXIT_CODE_BASE + number))
    return Scheduler(jobs, options.processes, report_progress).run_jobs(60 * options.minutes)


def main() -> int:
    """Returns 0 if every selected job passed or was skipped for a missing requirement, else 1."""
    parser = _make_parser()
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        try:
            jobs = select_jobs(list_jobs(options, Path(directory)), options.only, options.skip)
            if not (options.smoke or options.list or nvidia.get_gpu_count()):
                parser.error("found no NVIDIA GPU; pass --smoke to run on a CPU")
        except nvidia.DriverError as error:
            parser.error(error.problem)
        except ValueError as error:
            parser.error(str(error))
        if options.processes < 1:
            parser.error(f"--processes must be positive, got {options.processes}")
        if options.list:
            print("\n".join(job.name for job in jobs))
            return 0
        results = _run_jobs(jobs, options)
    print(report.format_summary(results))
    return int(any(result.status not in ("passed", "skipped") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
