import json
import math

import numpy as np
import pytest
import scipy.ndimage

from jaxrestore import metrics
from jaxrestore.io.files import to_json
from tests.metrics.cases import CASES, read_case_image


@pytest.mark.parametrize("name", CASES)
def test_psnr_mse_and_ssim_match_the_authors_scripts(name):
    a, b = read_case_image(name, "degraded"), read_case_image(name, "clean")
    luma_pair = metrics.luma(a), metrics.luma(b)
    scores_by_script = {
        "eamamba": {
            "psnr_rgb": metrics.psnr(a, b),
            "psnr_y": metrics.psnr(*luma_pair),
            "ssim_rgb": metrics.ssim_eamamba(a, b),
            "ssim_y": metrics.ssim_eamamba(*luma_pair),
        },
        "pixmamba_published": {"ssim": metrics.ssim_uniform(a, b), "mse": metrics.mse(a, b)},
        "pixmamba_validation": {"ssim": metrics.ssim_gaussian(a, b)},
    }
    for script, scores in scores_by_script.items():
        expected = {key: CASES[name][script][key] for key in scores}
        assert scores == pytest.approx(expected, abs=1e-6)


def test_ssim_matlab_uses_a_three_dimensional_window():
    a, b = (read_case_image("coffee_blur", role) / 255 for role in ("degraded", "clean"))
    mean_a, mean_b, mean_aa, mean_bb, mean_ab = (
        scipy.ndimage.gaussian_filter(x, 1.5, mode="nearest", radius=5)
        for x in (a, b, a * a, b * b, a * b)
    )
    covariance = mean_ab - mean_a * mean_b
    variance_sum = mean_aa - mean_a**2 + mean_bb - mean_b**2
    numerator = (2 * mean_a * mean_b + 1e-4) * (2 * covariance + 9e-4)
    denominator = (mean_a**2 + mean_b**2 + 1e-4) * (variance_sum + 9e-4)
    assert metrics.ssim_matlab(a, b) == pytest.approx((numerator / denominator).mean(), abs=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 9, 32])
@pytest.mark.parametrize("value", [0, 128, 255])
def test_ssim_matlab_and_psnr_are_maximal_for_equal_constant_images(size, value):
    image = np.full((size, size, 3), value, np.uint8)
    assert metrics.ssim_matlab(image, image) == pytest.approx(1)
    serialized_psnr = to_json(metrics.psnr(image, image))
    assert float(json.loads(serialized_psnr, parse_constant=pytest.fail)) == math.inf
