import logging
import os
import shutil

import filelock
import numpy as np
import pytest

from jaxrestore.training import trainer
from jaxrestore.training.step import StepMetrics
from tests.helpers import STORED_DIRECTORY, wait_for_process

pytest.register_assert_rewrite("tests.training.runs")

from tests.training.runs import start_trainer  # noqa: E402


@pytest.fixture(scope="session")
def finished_workdir(tmp_path_factory):
    """An uninterrupted run of the stored config, which all xdist workers share. Read-only."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    workdir, marker = directory / "finished_run", directory / "finished_run.done"
    with filelock.FileLock(directory / "finished_run.lock"):
        if not marker.exists():
            wait_for_process(start_trainer(workdir))
            marker.touch()
    return workdir


@pytest.fixture
def workdir_copy(finished_workdir, tmp_path):
    return shutil.copytree(finished_workdir, tmp_path / "copy")


@pytest.fixture
def format_1_workdir(tmp_path):
    """A copy of the finished run that an early release wrote."""
    return shutil.copytree(STORED_DIRECTORY / "v1", tmp_path / "format_1")


@pytest.fixture
def replace_step(monkeypatch):
    """Returns a function that makes the trainer call its argument instead of compiling a step."""

    def replace(function):
        function.lower = lambda *_: None
        monkeypatch.setattr(trainer, "make_step", lambda *_: function)

    return replace


@pytest.fixture
def stub_step(replace_step):
    """Makes each step only increment the step count, for tests that need no gradients."""

    def increment_step(state, batch, stop_flags):
        one = np.float32(1)
        metrics = StepMetrics(one, one, one, np.True_, state.skipped, np.False_)
        return state._replace(step=state.step + 1), metrics

    replace_step(increment_step)


@pytest.fixture
def info_log(caplog, monkeypatch):
    """`caplog` with the INFO records, even if an earlier command has disabled propagation."""
    monkeypatch.setattr(logging.getLogger("jaxrestore"), "propagate", True)
    caplog.set_level(logging.INFO, "jaxrestore")
    return caplog
