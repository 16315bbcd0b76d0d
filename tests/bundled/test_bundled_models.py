"""The bundled models' behaviour on photographs that none of them was trained on."""

import numpy as np
import pytest

import jaxrestore
from jaxrestore import bundled, list_models
from jaxrestore.config import load_config
from jaxrestore.degradations.blur import apply_motion_blur
from jaxrestore.degradations.noise import apply_jpeg_compression
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.resizing import downscale_bicubic, resize_bicubic
from jaxrestore.io import image_reader
from jaxrestore.metrics import psnr
from jaxrestore.weights.locate import load_weights
from tests.helpers import PHOTO_PATH, REPOSITORY_ROOT, run_module

pytestmark = pytest.mark.slow

WEIGHTS_PATHS = sorted(bundled.WEIGHTS_DIRECTORY.glob("*.safetensors"))
UPSCALERS = ["upscale-x2", "upscale-x4"]
CAT = to_float(image_reader.read_image(PHOTO_PATH).pixels)[20:276, 100:356]
COFFEE = to_float(
    image_reader.read_image(REPOSITORY_ROOT / "configs/photos/train/coffee.webp").pixels
)[:240, 60:316]


def add_clipped_noise(image, sigma):
    noise = np.random.default_rng(0).normal(0, sigma / 255, image.shape)
    return (image + noise).clip(0, 1).astype(np.float32)


@pytest.fixture(scope="module")
def denoiser():
    return jaxrestore.load("denoise-small")


def test_each_bundled_model_is_listed_documented_and_matches_its_config(capsys):
    list_models.main([])
    listing, page = capsys.readouterr().out, (REPOSITORY_ROOT / "docs/bundled.md").read_text()
    assert run_module("jaxrestore", "models") == listing
    assert listing.count(" MB)") == len(WEIGHTS_PATHS)
    assert sum(file.stat().st_size for file in WEIGHTS_PATHS) < 20e6
    for file in WEIGHTS_PATHS:
        weights, config = load_weights(file.stem), load_config(file.stem.replace("-", "_"))
        assert (weights.config, weights.task) == (config.model, config.task)
        assert f"{file.stem} (" in listing
        assert f"`{file.stem}`" in page


@pytest.mark.parametrize("level", [0, 0.5, 1])
@pytest.mark.parametrize("name", ["denoise-small", *UPSCALERS])
def test_constant_border_does_not_lower_psnr_elsewhere(name, level):
    restorer = jaxrestore.load(name)
    scale = restorer.scale
    degraded = add_clipped_noise(CAT, 20) if scale == 1 else downscale_bicubic(CAT, scale)
    framed = degraded.copy()
    framed[: 52 // scale] = framed[:, : 16 // scale] = level
    interior = np.s_[60:, 24:]
    baseline_psnr, framed_psnr = (
        psnr(restorer(x)[interior], CAT[interior]) for x in (degraded, framed)
    )
    assert framed_psnr > baseline_psnr - 0.3


def test_denoiser_preserves_a_black_image(denoiser):
    assert not denoiser(np.zeros((256, 256, 3), np.uint8)).any()


def test_denoiser_preserves_thin_lines_on_black(denoiser):
    image = np.zeros((256, 256, 3), np.uint8)
    image[100, 100:130] = image[90:110, 110] = 200
    np.testing.assert_allclose(denoiser(image), image, atol=2)


def test_denoiser_reduces_jpeg_artifacts(denoiser):
    degraded = apply_jpeg_compression(CAT, 20)
    assert psnr(denoiser(degraded), CAT) > psnr(degraded, CAT) + 0.7


@pytest.fixture(scope="module")
def night_sky(denoiser):
    rows, columns = np.indices((256, 256)) % 32 - 16
    stars = np.exp(-(rows**2 + columns**2) / 2, dtype=np.float32)[..., None]
    sky = 0.08 + 0.1 * stars * np.ones(3, np.float32)
    sky[:32, :32] += 0.7 * stars[:32, :32]
    degraded = add_clipped_noise(sky, 4)
    degraded[::32, ::32, 0] = 1
    return denoiser(degraded)


def test_denoiser_preserves_faint_stars(night_sky):
    assert (night_sky[16::32, 16::32] - 0.08)[1:].mean() > 0.07


def test_denoiser_removes_hot_pixels(night_sky):
    assert night_sky[32::32, 32::32, 0].mean() < 0.15


@pytest.mark.parametrize("name", UPSCALERS)
def test_upscaler_exceeds_bicubic_psnr_with_and_without_jpeg(name):
    restorer = jaxrestore.load(name)
    downscaled = downscale_bicubic(COFFEE, restorer.scale)
    for degraded, gain in (downscaled, 1), (apply_jpeg_compression(downscaled, 75), 0.2):
        assert (
            psnr(restorer(degraded), COFFEE)
            > psnr(resize_bicubic(degraded, 240, 256), COFFEE) + gain
        )


def test_deblurrer_reduces_motion_blur_and_preserves_a_sharp_image():
    restorer, interior = jaxrestore.load("deblur"), np.s_[60:]
    degraded = apply_motion_blur(COFFEE, 10, np.random.default_rng(0))
    baseline_psnr = psnr(restorer(degraded)[interior], COFFEE[interior])
    assert baseline_psnr > psnr(degraded[interior], COFFEE[interior]) + 1
    for level in 0, 1:
        degraded[:52] = level
        assert psnr(restorer(degraded)[interior], COFFEE[interior]) > baseline_psnr - 0.3
    assert psnr(restorer(COFFEE), COFFEE) > 35


def test_dehazer_removes_haze_and_preserves_a_clear_image():
    restorer = jaxrestore.load("dehaze")
    hazy = 0.6 * COFFEE + 0.4 * 0.9
    assert psnr(restorer(hazy), COFFEE) > psnr(hazy, COFFEE) + 5
    assert psnr(restorer(COFFEE), COFFEE) > 28


def test_dehazer_limits_its_correction_if_a_small_detail_is_black():
    image = 0.6 * COFFEE + 0.4 * 0.9
    image[101:104, 101:104] = 0
    assert psnr(jaxrestore.load("dehaze")(image), image) == pytest.approx(30.5, abs=0.3)
    assert psnr(jaxrestore.load("dehaze", haze_limit=False)(image), image) < 20


def test_underwater_model_reduces_a_green_cast():
    green = COFFEE * np.float32([0.25, 0.6, 0.45]) + np.float32([0.05, 0.35, 0.2])
    output = jaxrestore.load("underwater")(green)
    assert np.ptp(output.mean((0, 1))) < np.ptp(green.mean((0, 1))) / 2
    assert output.std((0, 1)).sum() > green.std((0, 1)).sum()
