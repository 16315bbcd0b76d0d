"""The simulated camera pipeline."""

import numpy as np
import pytest

from jaxrestore.degradations import camera

GRAY = np.full((96, 96, 3), 0.5, np.float32)


@pytest.fixture
def unprocessed(monkeypatch):
    """Disables the stages that change the noise level."""
    monkeypatch.setattr(camera, "_SMOOTHING_PROBABILITY", 0)
    monkeypatch.setattr(camera, "_JPEG_PROBABILITY", 0)


@pytest.mark.usefixtures("unprocessed")
@pytest.mark.parametrize("sigma", [2, 5, 10])
def test_weak_noise_has_the_given_sigma_and_little_bias(sigma):
    for seed in range(8):
        noisy = camera.add_camera_noise(GRAY, np.float32(sigma / 255), np.random.default_rng(seed))
        noise = 255 * (noisy - GRAY)
        assert noise.std() == pytest.approx(sigma, rel=0.1)
        assert abs(noise.mean()) < 0.15 * sigma


@pytest.mark.usefixtures("unprocessed")
def test_zero_sigma_returns_the_image():
    image = np.random.default_rng(0).integers(0, 256, (17, 23, 3)).astype(np.float32) / 255
    for seed in range(8):
        result = camera.add_camera_noise(image, np.float32(0), np.random.default_rng(seed))
        np.testing.assert_allclose(result, image, atol=1e-6)


@pytest.mark.usefixtures("unprocessed")
def test_sigma_map_confines_the_noise():
    sigma = np.zeros((96, 96, 1), np.float32)
    sigma[48:] = 0.05
    noisy = camera.add_camera_noise(GRAY, sigma, np.random.default_rng(0))
    assert np.ptp(noisy[:44]) <= 1.01 / 255 < 0.04 < noisy[52:].std()


def test_demosaicing_reproduces_a_constant_color():
    color = np.float32([0.2, 0.5, 0.7])
    for rng in map(np.random.default_rng, range(8)):
        mask = camera._sample_bayer_mask(9, 12, rng)
        result = camera._Camera.sample(rng).demosaic(mask @ color, mask)
        np.testing.assert_allclose(result, np.broadcast_to(color, mask.shape), atol=1e-6)


@pytest.mark.parametrize("level", [0, 1, 1.5])
@pytest.mark.parametrize("shape", [(1, 1, 3), (8, 5, 1), (8, 5, 3), (8, 5, 4)], ids=str)
def test_result_is_in_range_for_any_shape_and_level(shape, level):
    image = np.full(shape, level, np.float32)
    for rng in map(np.random.default_rng, range(6)):
        noisy = camera.add_camera_noise(image, np.float32(0.04), rng)
        assert (noisy.shape, noisy.dtype) == (shape, np.float32)
        assert 0 <= noisy.min() <= noisy.max() <= 1
        assert abs(noisy.mean() - min(level, 1)) < 0.2
