import jax
import numpy as np
import pytest

from jaxrestore.models.pixmamba.drop_path import sample_branch_scale
from tests.models.helpers import make_training


def test_sample_branch_scale_zeroes_samples_and_preserves_the_mean():
    sample_scales = jax.jit(lambda t: [sample_branch_scale(0.2, t, name) for name in ("a", "b")])
    first, second = jax.device_get(sample_scales(make_training(4000)))
    assert set(np.unique(first)) == {0, 1.25}
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert first.shape == (4000, 1, 1, 1)
    assert (first != second).any()
