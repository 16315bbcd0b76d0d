"""Tests that a diverged run stops."""

import jax
import numpy as np
import pytest

from jaxrestore.config import load_config
from jaxrestore.errors import InputError
from jaxrestore.training.initialization import initialize_variables
from jaxrestore.weights.serialization import Weights
from tests.helpers import make_random_image, read_metric_rows, save_image
from tests.training.runs import CONFIG_PATH, WITHOUT_BLOCKS, load_weight_vector, train_in_process

pytestmark = pytest.mark.slow


def test_run_steps_raises_after_consecutive_skips_and_preserves_weights(tmp_path):
    config = load_config(CONFIG_PATH).changed({"model.depths": (0, 0), "zero_output": False})
    variables = jax.tree.map(lambda x: x * 1e30, initialize_variables(config))
    source, workdir = tmp_path / "overflowing.safetensors", tmp_path / "run"
    Weights(config.model, variables).save(source)
    flags = "--init-from", source, "--checkpoint-every", 10
    with pytest.raises(InputError, match="output is not finite"):  # From validation at step 0.
        train_in_process(workdir, *flags)
    workdir = tmp_path / "unvalidated_run"
    root = save_image(tmp_path / "data/a.png", make_random_image(32, 32)).parent
    with pytest.raises(InputError, match="not finite for 20 consecutive steps"):
        train_in_process(workdir, *flags, "--data.root", root)
    assert [row["skipped"] for row in read_metric_rows(workdir)] == list(range(1, 21))
    np.testing.assert_array_equal(load_weight_vector(workdir), load_weight_vector(source))


def test_check_skipped_steps_raises_again_after_restart(tmp_path):
    flags = *WITHOUT_BLOCKS, "--optimizer.lr", 1e30, "--steps", 20, "--checkpoint-every", 2
    for _ in range(2):
        with pytest.raises(InputError, match="not finite in 3 of the run's 20 steps"):
            train_in_process(tmp_path, *flags)
