"""Runs jobs as parallel processes, and grants the GPU lock to one of them at a time."""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from experiments import REPOSITORY_ROOT
from experiments.benchmarks import Row
from experiments.benchmarks.gpu import protocol
from experiments.benchmarks.gpu.protocol import LOCK_PREFIX, ROW_PREFIX

type Status = Literal["not run", "running", "passed", "failed", "timeout", "skipped"]

_POLL_SECONDS = 0.1
_DRAIN_SECONDS = 0.15
"""The delay before an exclusive grant, for GPU work that suspended jobs have already queued."""
_MAX_OUTPUT_LENGTH = 4000
_MAX_ATTEMPTS = 2
_SELF_CHECK_FAILURE_MARKER = "FAILED ITS SELF-CHECK"
"""jaxscan logs this and falls back to XLA, so the job's own rows would still pass."""


@dataclasses.dataclass(frozen=True)
class Job:
    """A generator of rows that runs in its own process."""

    name: str
    target: str
    """The generator, as module:function."""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Its keyword arguments, which must be serializable as JSON."""
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    skip_reason: str | None = None


@dataclasses.dataclass
class JobResult:
    """A job's state and output. The field names are keys of the JSON report."""

    status: Status = "not run"
    rows: list[Row] = dataclasses.field(default_factory=list)
    output: str = ""
    """The end of the process's other output, or the reason for a skip."""
    attempts: int = 0
    exit_code: int | None = None
    start_seconds: float = 0
    seconds: float = 0
    suspended_seconds: float = 0
    exclusive_seconds: float = 0


class Scheduler:
    """Starts jobs, and grants their lock requests, in the order of `jobs`."""

    def __init__(
        self,
        jobs: Sequence[Job],
        process_limit: int,
        on_update: Callable[[dict[str, JobResult]], None],
        lock_timeout: float = 120,
    ) -> None:
        """Creates a scheduler, without starting a job.

        Args:
            jobs: The jobs, in priority order.
            process_limit: The maximum number of concurrent jobs.
            on_update: Called with the results by job name whenever a job starts, ends or sends
                a row.
            lock_timeout: A job that holds the GPU lock for more seconds than this is killed.
        """
        self._jobs = {job.name: job for job in jobs}
        self._process_limit, self._on_update = process_limit, on_update
        self._lock_timeout = lock_timeout
        self._results = {job.name: JobResult() for job in jobs}
        self._processes: dict[str, subprocess.Popen[str]] = {}
        self._output_lines: queue.Queue[tuple[str, str | None]] = queue.Queue()
        self._lock_requests: dict[str, str] = {}
        self._lock_holder: str | None = None
        self._locked_at = self._suspended_at = self._started_at = time.monotonic()
        self._suspended_names: list[str] | None = None

    def run_jobs(self, timeout: float) -> dict[str, JobResult]:
        """Returns the results by job name, when all jobs have ended or after `timeout` seconds.

        Jobs that are still running are killed, also if an exception is raised.
        """
        deadline = time.monotonic() + timeout
        try:
            while time.monotonic() < deadline:
                self._start_ready_jobs()
                if not self._processes:
                    break
                with contextlib.suppress(queue.Empty):
                    self._handle_line(*self._output_lines.get(timeout=_POLL_SECONDS))
                if self._lock_holder and time.monotonic() - self._locked_at > self._lock_timeout:
                    self._finish_job(self._lock_holder, timed_out=True)
                self._grant_next_request()
        finally:
            for name in self._processes:
                self._signal_job(name, signal.SIGKILL)
            for name in list(self._processes):
                self._finish_job(name, timed_out=True)
            self._on_update(self._results)
        return self._results

    def _start_ready_jobs(self) -> None:
        for name, job in self._jobs.items():
            result = self._results[name]
            if result.status != "not run":
                continue
            if job.skip_reason:
                result.status, result.output = "skipped", job.skip_reason
            elif len(self._processes) < self._process_limit and self._suspended_names is None:
                self._start_job(job)

    def _start_job(self, job: Job) -> None:
        process = self._processes[job.name] = subprocess.Popen(
            [sys.executable, "-m", protocol.__name__, job.target, json.dumps(job.arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=REPOSITORY_ROOT,
            env={**os.environ, **job.environment, protocol.SCHEDULED_VARIABLE: "1"},
            text=True,
            errors="replace",
            process_group=0,  # Signals must also reach its compiler subprocesses.
        )
        self._results[job.name] = JobResult(
            "running",
            attempts=self._results[job.name].attempts + 1,
            start_seconds=time.monotonic() - self._started_at,
        )

        def forward_lines() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    self._output_lines.put((job.name, line))
            self._output_lines.put((job.name, None))

        def kill_descendants_on_exit() -> None:
            process.wait()
            # A surviving subprocess would keep the output pipe open.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        for target in (forward_lines, kill_descendants_on_exit):
            threading.Thread(target=target, daemon=True).start()
        self._on_update(self._results)

    def _handle_line(self, name: str, line: str | None) -> None:
        """`line` is None at the end of the job's output."""
        result = self._results[name]
        if name not in self._processes:
            return
        if line is None:
            self._finish_job(name)
        elif line.startswith(LOCK_PREFIX):
            self._handle_lock_request(name, line.split()[1])
        elif line.startswith(ROW_PREFIX):
            try:
                result.rows.append(json.JSONDecoder().raw_decode(line, len(ROW_PREFIX))[0])
            except ValueError:
                result.rows.append({"passed": False, "error": f"malformed row: {line[:200]}"})
            self._on_update(self._results)
        elif line.strip():
            result.output = (result.output + line)[-_MAX_OUTPUT_LENGTH:]
            if _SELF_CHECK_FAILURE_MARKER in line:
                result.rows.append({"passed": False, "error": line.strip()})

    def _handle_lock_request(self, name: str, mode: str) -> None:
        if name == self._lock_holder:
            self._set_lock(name, mode)
            self._send_grant(name)
        elif mode == "unlocked":
            self._send_grant(name)
        else:
            self._lock_requests[name] = mode

    def _grant_next_request(self) -> None:
        if self._lock_holder is None and self._lock_requests:
            name = next(name for name in self._jobs if name in self._lock_requests)
            self._set_lock(name, self._lock_requests.pop(name))
            self._send_grant(name)

    def _set_lock(self, name: str, mode: str) -> None:
        now = self._locked_at = time.monotonic()
        self._lock_holder = None if mode == "unlocked" else name
        if mode == "exclusive" and self._suspended_names is None:
            self._suspended_names = [other for other in self._processes if other != name]
            self._suspended_at = now
            for other in self._suspended_names:
                self._signal_job(other, signal.SIGSTOP)
            time.sleep(_DRAIN_SECONDS)
        elif mode != "exclusive" and self._suspended_names is not None:
            self._results[name].exclusive_seconds += now - self._suspended_at
            for other in self._suspended_names:
                self._results[other].suspended_seconds += now - self._suspended_at
                self._signal_job(other, signal.SIGCONT)
            self._suspended_names = None

    def _send_grant(self, name: str) -> None:
        stdin = self._processes[name].stdin
        assert stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(stdin.fileno(), b"\n")

    def _signal_job(self, name: str, signal_number: int) -> None:
        if name in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._processes[name].pid, signal_number)

    def _finish_job(self, name: str, timed_out: bool = False) -> None:
        if timed_out:
            self._signal_job(name, signal.SIGKILL)
        process, result = self._processes.pop(name), self._results[name]
        result.exit_code = process.wait()
        assert process.stdin
        process.stdin.close()
        self._lock_requests.pop(name, None)
        if name == self._lock_holder:
            self._set_lock(name, "unlocked")
        result.seconds = time.monotonic() - self._started_at - result.start_seconds
        has_failed_row = any(row.get("passed") is False for row in result.rows)
        raised_out_of_memory = (
            result.exit_code == 1 and result.rows and protocol.is_out_of_memory(result.rows[-1])
        )
        if timed_out:
            result.status = "timeout"
        elif raised_out_of_memory and result.attempts < _MAX_ATTEMPTS:
            result.status = "not run"  # Retry, because other jobs may have held the memory.
        else:
            result.status = "failed" if result.exit_code or has_failed_row else "passed"
        self._on_update(self._results)
