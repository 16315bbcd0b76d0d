"""The limit on a dehazer's correction."""

import numpy as np
import pytest

from jaxrestore.inference.haze_limit import limit_correction, measure_darkest_value


@pytest.mark.parametrize(
    ("darkest", "correction", "strength"),
    [(0, 0.2, 0.15), (0.2, 0.2, 0.15), (0.21, 0.2, 0.35), (0.3, 0.2, 1), (0, 0.01, 1), (0, 0, 1)],
)
def test_strength_is_limited_by_the_darkest_value(darkest, correction, strength):
    image = np.full((64, 64, 3), 0.6, np.float32)
    image[10, 20, 0] = darkest
    output = limit_correction(image, image - np.float32(correction), haze=darkest - 0.2)
    np.testing.assert_allclose(image[0] - output[0], strength * correction, atol=1e-4)


def test_darkest_value_ignores_a_dead_pixel_and_an_edge_but_not_a_small_object():
    image = np.full((300, 400, 3), 102, np.uint8)
    image[150, 200] = image[:3] = 0
    assert measure_darkest_value(image) == pytest.approx(0.4)
    image[100:105, 100:105, 2] = 51
    assert measure_darkest_value(image) == pytest.approx(0.2)
