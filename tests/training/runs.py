"""Starts and compares training runs of the stored config."""

import time

import numpy as np
import pytest

from jaxrestore import train
from jaxrestore.weights.locate import load_weights
from tests.errors import compute_relative_error
from tests.helpers import STORED_DIRECTORY, read_metric_rows, start_module

CONFIG_PATH = STORED_DIRECTORY / "train_config.py"
STEP_COUNT, FIRST_STAGE_END = 240, 120
WITHOUT_BLOCKS = ("--model.depths", 0, 0)
"""Flags for a network of convolutions only, which compiles much faster."""

_TIMEOUT_SECONDS = 400


def make_arguments(workdir, *flags):
    return [str(argument) for argument in ("--config", CONFIG_PATH, "--workdir", workdir, *flags)]


def train_in_process(workdir, *flags):
    """Runs the command on the test process's four devices, and returns its exit code."""
    return train.main(make_arguments(workdir, *flags))


def start_trainer(workdir, *flags, env=None):
    """Starts the command in a subprocess, which has one CPU device by default."""
    env = {"JAX_PLATFORMS": "cpu"} | (env or {})
    return start_module("jaxrestore.train", *make_arguments(workdir, *flags), env=env)


def wait_until(process, condition):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def has_logged_step(workdir, step):
    path = workdir / "metrics.jsonl"
    return path.exists() and path.read_bytes().count(b"\n") >= step


def load_weight_vector(model):
    return np.concatenate([tensor.ravel() for tensor in load_weights(model).state_dict().values()])


def assert_runs_equal(actual, expected):
    np.testing.assert_array_equal(load_weight_vector(actual), load_weight_vector(expected))
    assert read_metric_rows(actual) == read_metric_rows(expected)


def assert_runs_close(actual, expected):
    """Allows for a different order of summation, as on a different number of devices."""
    assert compute_relative_error(load_weight_vector(actual), load_weight_vector(expected)) < 1e-4
    for row, expected_row in zip(read_metric_rows(actual), read_metric_rows(expected), strict=True):
        assert row == pytest.approx(expected_row, rel=1e-3)
