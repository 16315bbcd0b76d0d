import math

import numpy as np
import pytest

from jaxrestore import metrics
from tests.metrics.cases import CASES, read_case_image


@pytest.mark.parametrize("role", ["degraded", "clean"])
@pytest.mark.parametrize("name", CASES)
def test_uiqm_and_uciqe_match_the_authors_scripts(name, role):
    image, expected = read_case_image(name, role), CASES[name]["no_reference"][role]
    assert metrics.uiqm(image) == pytest.approx(expected["uiqm"], abs=1e-4)
    assert metrics.uciqe(image) == pytest.approx(expected["uciqe"], abs=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 9, 32])
@pytest.mark.parametrize("value", [0, 128, 255])
def test_uiqm_and_uciqe_are_finite_for_constant_images(size, value):
    image = np.full((size, size, 3), value, np.uint8)
    assert math.isfinite(metrics.uiqm(image) + metrics.uciqe(image))
