"""The built-in degradation steps, and the kernels and filters that they use."""

import numpy as np
import pytest
from PIL import Image

from jaxrestore.config import Degradation
from jaxrestore.data.synthesis import apply_degradations
from jaxrestore.degradations.blur import sample_lens_kernel
from jaxrestore.degradations.steps import LensBlur, Sharpen
from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.resizing import downscale_bicubic, resample
from jaxrestore.io.image_reader import read_image
from jaxrestore.metrics import psnr
from jaxrestore.plugins import DegradationStep
from tests.helpers import PHOTO_PATH

STEP_NAMES = ["lens_blur", "camera_noise", "sharpen", "jpeg_compression"]
PATCH = to_float(read_image(PHOTO_PATH).pixels[60:188, 120:248])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", STEP_NAMES)
def test_step_is_selected_by_name_and_is_reproducible(name, channels):
    patch, config = PATCH[..., :channels], Degradation(extra=(name,))
    (first, target), (second, _) = (
        apply_degradations(patch, config, 1, np.random.default_rng(0)) for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(target, patch)
    assert 18 < psnr(first, patch) < 50


@pytest.mark.parametrize("name", STEP_NAMES)
def test_step_is_applied_with_its_probability(name):
    step, rng = DegradationStep.parse({"kind": name, "probability": 0.3}), np.random.default_rng(0)
    patch = PATCH[:16, :16]
    is_changed = [(step(patch, rng) != patch).any() for _ in range(200)]
    assert np.mean(is_changed) == pytest.approx(0.3, abs=0.1)


def test_lens_kernel_has_the_given_sigma_and_axis_ratio():
    for rng in map(np.random.default_rng, range(10)):
        kernel = sample_lens_kernel(3, 2, rng)
        offsets = (np.indices(kernel.shape) - len(kernel) // 2).reshape(2, -1)
        minor, major = np.sqrt(np.linalg.eigvalsh(offsets * kernel.ravel() @ offsets.T))
        assert kernel.sum() == pytest.approx(1)
        np.testing.assert_allclose(offsets @ kernel.ravel(), 0, atol=1e-5)
        assert (np.sqrt(minor * major), major / minor) == pytest.approx((3, 2), rel=0.06)


def test_lens_blur_precedes_downscaling_and_sharpening_follows_it():
    blur, sharpen = LensBlur(), Sharpen()
    config = Degradation(extra=(sharpen, blur))
    actual, _ = apply_degradations(PATCH, config, 4, np.random.default_rng(0))
    rng = np.random.default_rng(0)
    rng.random(3)  # The draws for vivid, untouched and camera.
    downscaled = to_float(downscale_bicubic(from_float(blur(PATCH, rng), np.uint8), 4))
    np.testing.assert_array_equal(actual, sharpen(downscaled, rng))


@pytest.mark.parametrize("name", ["bicubic", "bilinear", "box", "lanczos"])
def test_resample_matches_pillow_in_the_interior(name):
    plane = Image.fromarray(PATCH[..., 0])
    expected = np.asarray(plane.resize((32, 32), Image.Resampling[name.upper()]))
    actual = resample(PATCH, 32, 32, name)[..., 0]
    np.testing.assert_allclose(actual[3:-3, 3:-3], expected[3:-3, 3:-3], atol=1e-5)


def test_each_resampling_filter_is_drawn():
    config, rng = Degradation(resampling=("box", "lanczos")), np.random.default_rng(0)
    actual = {apply_degradations(PATCH, config, 4, rng)[0].tobytes() for _ in range(12)}
    pixels = from_float(PATCH, np.uint8)
    assert actual == {to_float(resample(pixels, 32, 32, n)).tobytes() for n in config.resampling}
