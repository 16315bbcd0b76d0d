"""Quadrant inference in the RealSR protocol."""

import numpy as np
import pytest

from jaxrestore.evaluation.protocols import PROTOCOLS
from jaxrestore.evaluation.runner import Runner
from tests.helpers import make_random_image


@pytest.mark.parametrize(
    ("size", "expected_sizes"), [((104, 200), [(64, 112)] * 4), ((2048, 2048), [(536, 536)] * 16)]
)
def test_restore_quadrants_splits_with_overlap_and_reassembles(size, expected_sizes, monkeypatch):
    runner, sizes = Runner(PROTOCOLS["realsr"], None), []

    def record_size(quadrant, modes):
        sizes.append(quadrant.shape[:2])
        return quadrant

    monkeypatch.setattr(runner, "_restore_image", record_size)
    image = make_random_image(*size, channels=1)
    np.testing.assert_array_equal(runner._restore_quadrants(image, set()), image)
    assert sizes == expected_sizes
