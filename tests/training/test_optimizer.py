"""Tests of the learning-rate schedule, the stages and the gradient norm."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrestore.config import load_config
from jaxrestore.training.optimizer import compute_global_norm, compute_learning_rate
from tests.reference_data import read_reference_json


@pytest.mark.parametrize(
    ("schedule_name", "config_name", "changes"),
    [
        ("eamamba", "sidd", {}),
        ("eamamba_realsr", "realsr_x4", {}),
        ("eamamba_sr_light", "sr_x3", {}),
        ("pixmamba_batch16", "uieb", {}),
        ("pixmamba_batch8", "uieb", {"steps": 80_000}),
    ],
)
def test_compute_learning_rate_matches_reference(schedule_name, config_name, changes):
    expected = read_reference_json("training/lr_schedules.json")[schedule_name]["lr_at_step"]
    step_indices = jnp.array([int(step) - 1 for step in expected])
    actual = compute_learning_rate(load_config(config_name).changed(changes), step_indices)
    np.testing.assert_allclose(actual, list(expected.values()), rtol=1e-5)


def test_get_stage_ranges_matches_paper_and_scales_with_steps():
    def list_stages(config):
        return [(steps.stop, stage.crop, stage.batch) for steps, stage in config.get_stage_ranges()]

    sidd = load_config("sidd")
    assert list_stages(sidd) == [
        (138_000, 128, 64),
        (234_000, 160, 40),
        (306_000, 192, 32),
        (450_000, 256, 16),
    ]
    assert list_stages(load_config("gopro"))[3:] == [
        (360_000, 256, 16),
        (414_000, 320, 8),
        (450_000, 384, 8),
    ]
    assert [end for end, *_ in list_stages(sidd.changed({"steps": 450}))] == [138, 234, 306, 450]
    assert list_stages(sidd.changed({"batch": 2, "crop": 32, "steps": 7})) == [(7, 32, 2)]


def test_compute_global_norm_covers_small_and_large_leaves():
    tree = {"small": np.full((3, 3), 2, np.float32), "large": np.full(2**16, 0.5, np.float32)}
    assert compute_global_norm(tree) == pytest.approx(np.sqrt(36 + 2**14))
