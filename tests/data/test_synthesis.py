"""Synthetic degradations and augmentations."""

import numpy as np
import pytest

from jaxrestore.config import Degradation
from jaxrestore.data.synthesis import apply_degradations
from jaxrestore.degradations.blur import apply_motion_blur, sample_motion_kernel
from jaxrestore.imaging.conversion import to_float
from jaxrestore.io.image_reader import read_image
from jaxrestore.metrics import psnr
from tests.helpers import PHOTO_PATH

SIGMA_50_PSNR = 14.15


@pytest.fixture(scope="module")
def patch():
    return to_float(read_image(PHOTO_PATH).pixels[60:188, 120:248])


def test_apply_degradations_adds_unclipped_noise_of_given_sigma(patch):
    rng = np.random.default_rng(0)
    noisy, target = apply_degradations(patch, Degradation(noise=(50, 50)), 1, rng)
    assert (noisy - target).std() * 255 == pytest.approx(50, rel=0.01)
    assert noisy.min() < 0


@pytest.mark.parametrize(
    "options",
    [
        {"blur": (1, 2)},
        {"jpeg": (10, 30)},
        {"downscale": (2, 4)},
        {"haze": (0.2, 0.4)},
        {"haze": (0.2, 0.3), "depth": 1},
        {"shake": (8, 15)},
        {"noise": (10, 20), "camera": 1},
        {"noise": (20, 30), "uneven": 1, "hot": 1},
    ],
    ids=str,
)
def test_apply_degradations_lowers_psnr_and_keeps_alignment(patch, options):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        image, target = apply_degradations(patch, Degradation(**options), 1, rng)
        assert image.dtype == target.dtype == np.float32
        assert max(10, psnr(image, target[::-1])) < psnr(image, target) < 38


def test_sample_motion_kernel_is_normalized_centered_and_of_given_length():
    lengths = []
    for seed in range(20):
        kernel = sample_motion_kernel(20, angle=seed, rng=np.random.default_rng(seed))
        offsets = np.indices(kernel.shape) - len(kernel) // 2
        assert kernel.sum() == pytest.approx(1)
        np.testing.assert_allclose((kernel * offsets).sum((1, 2)), 0, atol=1e-4)
        # The variance of a uniform segment is length**2 / 12.
        lengths.append(np.sqrt(12 * (kernel * offsets**2).sum()))
    assert np.median(lengths) == pytest.approx(20, rel=0.05)


def test_apply_motion_blur_boosts_only_saturated_pixels():
    def compute_max_energy_gain(level):
        image = np.zeros((41, 41, 1), np.float32)
        image[20, 20] = level
        streaks = (apply_motion_blur(image, 20, np.random.default_rng(seed)) for seed in range(30))
        return max((streak**2.2).sum() for streak in streaks) / level**2.2

    assert compute_max_energy_gain(0.9) == pytest.approx(compute_max_energy_gain(0.5), rel=1e-3)
    assert compute_max_energy_gain(1) > 2 * compute_max_energy_gain(0.9)


@pytest.mark.parametrize("scale", [1, 4])
def test_apply_degradations_adds_same_noise_free_flat_region_to_input_and_target(patch, scale):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        image, target = apply_degradations(patch, Degradation(noise=(20, 20), flat=1), scale, rng)
        mask = (target != patch).any(2)[::scale, ::scale]
        assert mask.any()
        assert len(np.unique(image[mask], axis=0)) == 1
        np.testing.assert_array_equal(image[mask], target[::scale, ::scale][mask])


def test_apply_degradations_adds_stars_but_not_hot_pixels_to_target(patch):
    rng = np.random.default_rng(0)
    image, target = apply_degradations(patch, Degradation(stars=1), 1, rng)
    assert np.median(target) < 0.3 < target.max()
    np.testing.assert_array_equal(image, target)
    image, target = apply_degradations(patch, Degradation(hot=1), 1, rng)
    np.testing.assert_array_equal(target, patch)
    assert 0 < (image != patch).any(2).mean() < 0.01


def test_apply_degradations_dims_target_and_airlight_equally(patch):
    rng = np.random.default_rng(0)
    airlight, target = apply_degradations(patch, Degradation(haze=(1, 1), dim=1), 1, rng)
    exposure = target.mean() / patch.mean()
    assert 0.5 <= exposure < 1
    np.testing.assert_allclose(target, exposure * patch, atol=1e-5)
    assert 0.7 <= airlight.mean() / exposure <= 1


def test_apply_degradations_replaces_noise_by_jpeg_with_given_probability(patch):
    config = Degradation(noise=(50, 50), jpeg=(90, 90), jpeg_instead=0.25)
    rngs = map(np.random.default_rng, range(100))
    scores = [psnr(*apply_degradations(patch, config, 1, rng)) for rng in rngs]
    assert all(score > 30 or abs(score - SIGMA_50_PSNR) < 0.1 for score in scores)
    assert np.mean(np.array(scores) > 30) == pytest.approx(0.25, abs=0.1)


def test_auto_exposure_keeps_a_hazy_input_near_its_targets_brightness(patch):
    config = Degradation(haze=(0.4, 0.4), auto_exposure=1)
    for rng in map(np.random.default_rng, range(5)):
        hazy, target = apply_degradations(patch, config, 1, rng)
        assert 0.999 <= hazy.mean() / target.mean() <= 1.201
        assert hazy.std() < 0.6 * target.std()


def test_faded_patch_equals_its_target_and_has_lifted_blacks(patch):
    config, full_range = Degradation(haze=(0.5, 0.5), faded=1), patch - patch.min()
    examples = [
        apply_degradations(full_range, config, 1, np.random.default_rng(i)) for i in range(9)
    ]
    for image, target in examples:
        np.testing.assert_array_equal(image, target)
    assert 0.12 < max(target.min() for _, target in examples) < 0.25
