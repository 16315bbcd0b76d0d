"""Tests that a training step leaves frozen variables unchanged."""

import jax
import numpy as np
import pytest

from jaxrestore import models
from jaxrestore.config import Optimizer
from jaxrestore.errors import InputError
from jaxrestore.models.state_dict import to_state_dict
from jaxrestore.training.freezing import find_frozen_variables
from jaxrestore.training.step import create_train_state, get_state_shapes
from tests.training.steps import (
    IMAGES,
    TARGETS,
    TINY_EAMAMBA,
    TINY_PIXMAMBA,
    concatenate_leaves,
    run_step,
)

pytestmark = pytest.mark.slow

CLIP_NORM = 1e-2
FROZEN_PREFIXES = ("patch_embed.", "latent.1.", "latent.0.mamba.A_logs")
PARTLY_FROZEN = TINY_EAMAMBA.changed(
    {
        "model.depths": (0, 2),
        "optimizer": Optimizer("muon", lr=1e-2, weight_decay=0.5, clip=CLIP_NORM, ema=0.7),
        "freeze": ("patch_embed", "latent.1", "*.A_logs"),
    }
)


def list_unchanged_keys(before, after, collection="params"):
    before, after = to_state_dict({collection: before}), to_state_dict({collection: after})
    return {key for key in before if before[key].tobytes() == after[key].tobytes()}


def test_step_keeps_frozen_parameters_bit_identical_under_muon_decay_and_ema():
    initial = create_train_state(PARTLY_FROZEN)
    # Adding a zero update would change the sign bit of these.
    initial = jax.tree.map(lambda x: np.where(x == 0, -np.zeros_like(x), x), initial)
    state = initial
    for _ in range(3):
        state, metrics = run_step(PARTLY_FROZEN, state)
        assert metrics.finite
    keys = to_state_dict({"params": initial.params})
    expected_keys = {key for key in keys if key.startswith(FROZEN_PREFIXES)}
    assert list_unchanged_keys(initial.params, state.params) == expected_keys
    assert list_unchanged_keys(initial.average, state.average) == expected_keys


def test_step_excludes_frozen_parameters_from_gradient_norm_and_clipping():
    config = TINY_EAMAMBA.changed({"freeze": ("*", "!output"), "optimizer.clip": CLIP_NORM})
    initial = create_train_state(TINY_EAMAMBA)
    unfrozen_state, unfrozen_metrics = run_step(TINY_EAMAMBA, initial)
    state, metrics = run_step(config, initial)
    # After one step, Adam's first moment is (1 - beta1) times the clipped gradient.
    moment_factor = 1 - config.optimizer.betas[0]
    output_gradient = concatenate_leaves(unfrozen_state.optimizer[1].mu["output"]) / moment_factor
    assert metrics.grad_norm == pytest.approx(np.linalg.norm(output_gradient), rel=1e-5)
    assert CLIP_NORM < metrics.grad_norm < 0.99 * unfrozen_metrics.grad_norm
    clipped_gradient = concatenate_leaves(state.optimizer[1].mu) / moment_factor
    assert np.linalg.norm(clipped_gradient) == pytest.approx(CLIP_NORM, rel=1e-4)


def test_step_normalizes_with_frozen_running_statistics():
    config = TINY_PIXMAMBA.changed({"model.drop_path": 0, "freeze": ("*.running_mean",)})
    initial = create_train_state(config)
    state, metrics = run_step(config, initial)
    jax.tree.map(np.testing.assert_array_equal, state.stats, initial.stats)
    assert not any(
        "double_conv" in key for key in list_unchanged_keys(initial.params, state.params)
    )
    network = models.build(config.model, config.compute)
    inference_output = jax.jit(network.apply)(initial.get_inference_variables(), IMAGES)
    assert metrics.loss == pytest.approx(np.abs(inference_output - TARGETS).mean(), rel=1e-5)


def test_find_frozen_variables_freezes_statistics_only_with_all_parameters_of_layer():
    def list_frozen_statistics(*patterns):
        masks = find_frozen_variables(TINY_PIXMAMBA.changed({"freeze": patterns})).masks
        return sorted(path[-2:] for path in masks if path[0] == "batch_stats")

    assert list_frozen_statistics("*.double_conv.1.weight") == []
    assert set(list_frozen_statistics("*.double_conv.1.weight", "*.double_conv.1.bias")) == {
        ("double_conv.1", name) for name in ("num_batches_tracked", "running_mean", "running_var")
    }


def test_get_state_shapes_does_not_depend_on_freeze():
    assert get_state_shapes(PARTLY_FROZEN) == get_state_shapes(
        PARTLY_FROZEN.changed({"freeze": ()})
    )


def test_find_frozen_variables_rejects_freezing_every_parameter():
    with pytest.raises(InputError, match="leaves none to train"):
        find_frozen_variables(TINY_EAMAMBA.changed({"freeze": ("*",)}))
