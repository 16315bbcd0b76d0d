"""Executes the Flax NNX example of docs/models.md."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

from tests.helpers import REPOSITORY_ROOT


def copy_parameters(model):
    leaves = jax.tree.leaves_with_path(nnx.state(model, nnx.Param))
    return {jax.tree_util.keystr(path): np.array(value) for path, value in leaves}


@pytest.mark.slow
def test_nnx_train_step_updates_every_parameter_and_lowers_the_loss():
    _, _, section = (REPOSITORY_ROOT / "docs/models.md").read_text().partition("## Flax NNX")
    namespace = {}
    exec(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], namespace)
    model = namespace["model"]
    arguments = model, namespace["optimizer"], namespace["noisy"], namespace["clean"]

    before = copy_parameters(model)
    second_loss = namespace["train_step"](*arguments)
    after = copy_parameters(model)
    assert second_loss < namespace["loss"]
    assert any("A_logs" in key and "block" in key for key in before)
    assert any("A_log" in key and "scan" in key for key in before)
    assert [key for key in before if np.array_equal(before[key], after[key])] == []
