import pytest

from experiments.benchmarks.gpu.scheduler import Job, Scheduler
from tests.experiments.benchmarks.gpu import example_jobs

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 120


def make_job(name, function, skip_reason=None, **arguments):
    target = f"{function.__module__}:{function.__name__}"
    return Job(name, target, arguments, skip_reason=skip_reason)


def test_run_jobs_suspends_other_jobs_until_lock_holder_exits(tmp_path):
    jobs = [
        make_job("waiter", example_jobs.wait_for_release, directory=str(tmp_path)),
        make_job("observer", example_jobs.observe_other_job, directory=str(tmp_path)),
    ]
    waiter, observer = Scheduler(jobs, 2, lambda _: None).run_jobs(TIMEOUT_SECONDS).values()
    assert (observer.status, observer.exit_code) == ("failed", 3)
    assert observer.rows == [{"suspended": False}, {"suspended": True}]
    assert (waiter.status, waiter.rows) == ("passed", [{"resumed": True}])


def test_run_jobs_isolates_failures_and_retries_out_of_memory():
    jobs = [
        make_job("hanging", example_jobs.hang_with_lock),
        make_job("raising", example_jobs.raise_error, message="invalid shape"),
        make_job("skipped", example_jobs.raise_error, skip_reason="missing modules: torch"),
        make_job("out_of_memory", example_jobs.raise_error, message="RESOURCE_EXHAUSTED"),
    ]
    updates = []

    def record_update(results):
        updates.append((results["hanging"].status, len(results["hanging"].rows)))

    results = Scheduler(jobs, 1, record_update, lock_timeout=0.5).run_jobs(TIMEOUT_SECONDS)
    assert [(result.status, result.attempts) for result in results.values()] == [
        ("timeout", 1),
        ("failed", 1),
        ("skipped", 0),
        ("failed", 2),
    ]
    assert ("running", 1) in updates
    assert "RuntimeError: invalid shape" in results["raising"].rows[-1]["traceback"]
