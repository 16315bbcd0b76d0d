"""Tests of the training step against the authors' code, and across partitions of a batch."""

import functools

import jax
import numpy as np
import pytest

from jaxrestore.architectures import Compute
from jaxrestore.config import Config, Optimizer, Schedule
from jaxrestore.models.state_dict import to_state_dict
from jaxrestore.training.step import create_train_state
from tests.errors import compute_relative_error
from tests.reference_data import (
    load_reference_network,
    load_reference_tensors,
    read_reference_json,
    to_channels_last,
)
from tests.training.steps import IMAGES, TINY_EAMAMBA, TINY_PIXMAMBA, concatenate_leaves, run_step

pytestmark = pytest.mark.slow

get_initial_state = functools.cache(create_train_state)


def compute_change(final, initial):
    return concatenate_leaves({key: final[key] - initial[key] for key in initial})


@pytest.mark.parametrize("case_name", ["published", "exaggerated"])
def test_step_matches_five_reference_steps(case_name):
    case = read_reference_json("training/cases.json")[case_name]
    network, variables = load_reference_network(
        read_reference_json("eamamba/cases.json")[case["start"]]
    )
    config = Config(model=network.config, compute=Compute(remat=False))
    if case_name == "exaggerated":
        optimizer = Optimizer(lr=2e-3, weight_decay=0.5, ema=0.7)
        config = config.changed(
            {"steps": 5, "optimizer": optimizer, "schedule": Schedule(hold=0.2, final_lr=1e-5)}
        )
    tensors, state = load_reference_tensors(case["file"]), create_train_state(config, variables)
    for index in range(5):
        images, targets = (to_channels_last(tensors[key][index]) for key in ("input", "target"))
        state, metrics = run_step(config, state, images, targets)
        assert metrics.lr == pytest.approx(case["lr"][index], rel=1e-6)
        assert metrics.loss == pytest.approx(case["loss"][index], rel=1e-5)
        assert metrics.grad_norm == pytest.approx(case["grad_norm_before_clip"][index], rel=1e-4)
    initial = to_state_dict(variables)
    for params, prefix, error_key in (
        (state.params, "final/", "weight_change"),
        (state.average, "ema/", "ema_change"),
    ):
        error = compute_relative_error(
            compute_change(to_state_dict({"params": params}), initial),
            compute_change(load_reference_tensors(case["file"], prefix), initial),
        )
        # float32_error is the error of the authors' own code when it runs in float32.
        assert error <= max(1e-4, 3 * case["float32_error"][error_key])


@pytest.mark.parametrize(
    ("config", "partitions"),
    [(TINY_EAMAMBA, [(4, 1), (3, 2), (1, 4)]), (TINY_PIXMAMBA, [(4, 1)])],
    ids=["eamamba", "batch norm and drop path"],
)
def test_step_is_independent_of_batch_partition(config, partitions):
    initial = get_initial_state(config)

    def compute_results(device_count, microbatch_count):
        state, metrics = run_step(
            config, initial, device_count=device_count, microbatch_count=microbatch_count
        )
        update = jax.tree.map(np.subtract, state.params, initial.params)
        stats = [np.zeros(1), state.stats]  # Never empty.
        return map(concatenate_leaves, (metrics.loss, state.optimizer[1].mu, stats, update))

    *expected, expected_update = compute_results(1, 1)
    for partition in partitions:
        *actual, update = compute_results(*partition)
        assert max(map(compute_relative_error, actual, expected)) < 1e-5
        assert compute_relative_error(update, expected_update) < 2e-3


def test_step_has_same_dtypes_and_values_with_x64():
    config = TINY_PIXMAMBA.changed({"optimizer.name": "muon"})
    with jax.enable_x64():
        actual = run_step(config, create_train_state(config))
    expected = run_step(config, create_train_state(config))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_step_with_nan_input_changes_only_counters():
    initial = get_initial_state(TINY_EAMAMBA)
    images = np.where(IMAGES > 0.999, np.nan, IMAGES)
    state, metrics = run_step(TINY_EAMAMBA, initial, images, device_count=4)
    assert (metrics.finite, state.step, state.skipped) == (False, 1, 1)
    jax.tree.map(np.testing.assert_array_equal, state, initial._replace(step=1, skipped=1))


def test_step_skips_update_that_would_overflow_weights():
    config = TINY_EAMAMBA.changed({"model.depths": (0, 0), "optimizer.lr": 1e30})
    initial = get_initial_state(config)
    state, metrics = run_step(config, initial, device_count=4)
    assert np.isfinite(metrics.loss)
    assert not metrics.finite
    jax.tree.map(np.testing.assert_array_equal, state.params, initial.params)
