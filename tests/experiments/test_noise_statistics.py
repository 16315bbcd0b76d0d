"""The comparison of simulated noise with real noise."""

import numpy as np
import pytest

from experiments import noise_statistics
from tests.helpers import save_image


def test_statistics_of_white_noise_have_their_analytic_values():
    noise = np.random.default_rng(0).standard_normal((256, 256, 3))
    ratio, balance, *correlations = noise_statistics.compute_noise_statistics(noise).values()
    assert (ratio, balance) == pytest.approx((np.sqrt(2), 1), abs=0.02)
    np.testing.assert_allclose(correlations, 0, atol=0.02)


def test_main_prints_real_and_simulated_percentiles(tmp_path, capsys):
    noisy = np.random.default_rng(0).integers(100, 156, (128, 128, 3), np.uint8)
    save_image(tmp_path / "noisy/a.png", noisy)
    save_image(tmp_path / "clean/a.png", np.full_like(noisy, 128))
    noise_statistics.main([str(tmp_path / "noisy"), str(tmp_path / "clean")])
    (row,) = (
        line for line in capsys.readouterr().out.splitlines() if "luma correlation at 1" in line
    )
    _, real, _, _, simulated, _ = map(float, row.split()[-6:])
    assert abs(real) < 0.03 < 0.2 < simulated
