"""The range, no-data, gray and alpha handling, through `restore` and the Python interface."""

import dataclasses
import functools

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.IptcImagePlugin
import pytest
import tifffile

import jaxrestore
from jaxrestore import restore
from jaxrestore.errors import InputError
from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.resizing import resize_area, resize_bicubic
from jaxrestore.inference.restorer import Restorer
from jaxrestore.inference.value_range import (
    estimate_float_range,
    estimate_integer_range,
    estimate_video_range,
)
from jaxrestore.io import image_reader
from jaxrestore.metrics import psnr
from jaxrestore.models.tracing import estimate_bytes_per_pixel
from jaxrestore.weights.locate import load_weights
from tests.helpers import (
    PHOTO_PATH,
    STORED_DIRECTORY,
    add_noise,
    make_random_image,
    read_fixture_image,
    save_image,
)

ASTRONAUT = read_fixture_image("truth.png")
PHOTO_PIXELS = image_reader.read_image(PHOTO_PATH).pixels
SCENE = PHOTO_PIXELS[100:164, 180:244]
UNIT_SCENE = to_float(SCENE)
load_model = functools.cache(functools.partial(jaxrestore.load, precision="float32", exact=False))


@pytest.fixture
def restore_tiff(tmp_path):
    def restore_array(pixels, *flags, model="denoise-small", **options):
        photometric = "rgb" if pixels.ndim == 3 else "minisblack"
        tifffile.imwrite(tmp_path / "in.tif", pixels, photometric=photometric, **options)
        arguments = [tmp_path / "in.tif", "--output", tmp_path / "out.tif", "--model", model]
        assert restore.main([*map(str, arguments), "--overwrite", *flags]) == 0
        return tifffile.imread(tmp_path / "out.tif")

    return restore_array


def replace_region(image, region, value):
    result = image.copy()
    result[region] = value
    return result


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (UNIT_SCENE, (0, 1)),
        (UNIT_SCENE / 100, (0, 1)),
        (replace_region(UNIT_SCENE, np.s_[:2, :2], 1000), (0, 1)),
        (replace_region(UNIT_SCENE, np.s_[:48], 200), (0, 1)),
        (replace_region(UNIT_SCENE, np.s_[:32], -9999), (0, 1)),
        (replace_region(UNIT_SCENE, np.s_[:32], np.nan), (0, 1)),
        (UNIT_SCENE * 255, (0, 256)),
        (replace_region(UNIT_SCENE * 255, np.s_[:2, :2], 1e6), (0, 256)),
        (replace_region(UNIT_SCENE * 255, np.s_[:32], -3.4e38), (0, 256)),
        (replace_region(UNIT_SCENE * 255, np.s_[:60], 0), (0, 256)),
        (UNIT_SCENE * 2 - 1, (-1, 1)),
        (np.random.default_rng(0).normal(0.05, 0.2, (64, 64, 1)), (0, 1)),
        (np.zeros((4, 4, 1)), (0, 1)),
        (np.full((4, 1, 1), np.nan), (0, 1)),
    ],
)
def test_estimate_float_range_ignores_outliers(image, expected):
    assert estimate_float_range(image) == expected


@pytest.mark.parametrize(
    ("peak", "task", "expected_white"),
    [
        (4000, "underwater", 4095),
        (1000, "deblur", 1023),
        (13000, "deblur", 16383),
        (13000, "underwater", 65535),
        (16383, "underwater", 16383),
        (4000, "other", 65535),
        (40000, "deblur", 65535),
    ],
)
def test_estimate_integer_range_tells_sensor_bits_from_darkness(peak, task, expected_white):
    image = np.rint(UNIT_SCENE / UNIT_SCENE.max() * peak).astype(np.uint16)
    assert estimate_integer_range(image, [task]) == (0, expected_white)


def test_estimate_video_range_covers_the_brightest_frame():
    denoiser, frames = load_weights("denoise-small"), [SCENE // 16, SCENE // 4, SCENE * 0]
    assert estimate_video_range(frames, [denoiser]) == (0, 255 / 4)
    assert estimate_video_range([*frames, SCENE], [denoiser]) is None
    assert estimate_video_range(frames, [dataclasses.replace(denoiser, task="dehaze")]) is None


@pytest.mark.slow
@pytest.mark.parametrize("divisor", [5, 20])
def test_dark_image_gets_the_same_correction_at_8_and_16_bits(divisor):
    dark, restorer = SCENE // divisor, load_model("underwater")
    np.testing.assert_allclose(restorer(dark.astype(np.uint16) * 257) / 257, restorer(dark), atol=1)


def test_declared_bit_depth_overrides_the_estimate(restore_tiff):
    dark = SCENE.astype(np.uint16) * 2
    output = restore_tiff(dark, model="deblur", extratags=[(281, "H", 3, (4095,) * 3)])
    expected = load_model("deblur")(dark / np.float32(4096))
    np.testing.assert_allclose(output, expected * 4096, atol=1)


def test_map_with_steady_applies_one_gain_to_all_frames():
    restorer, frames = load_model("denoise-small"), [SCENE // 16, SCENE // 4]
    outputs = restorer.map(frames, steady=True, value_range=(0, 255 / 4))
    for frame, output in zip(frames, outputs, strict=True):
        expected = restorer.run_network(to_float(frame) * 4).clip(0, 1) / 4
        np.testing.assert_array_equal(output, from_float(expected, np.uint8))


@pytest.mark.parametrize("value", [3, 1000, -9999, np.inf, np.nan])
@pytest.mark.parametrize("region", [np.s_[4:6, 4:6], np.s_[:12]], ids=["highlight", "sky"])
def test_restore_returns_out_of_range_floats_unchanged(restore_tiff, region, value):
    expected = restore_tiff(UNIT_SCENE, model="deblur")
    output = restore_tiff(replace_region(UNIT_SCENE, region, value), model="deblur")
    np.testing.assert_array_equal(output[region], np.full_like(output[region], value))
    assert psnr(output[32:], expected[32:]) > 40


def test_denoiser_removes_noise_that_overshoots_the_range():
    noisy = UNIT_SCENE + np.random.default_rng(0).normal(0, 0.2, SCENE.shape).astype(np.float32)
    restorer = load_model("denoise-small")
    np.testing.assert_array_equal(restorer(noisy, clip=False), restorer.run_network(noisy))


def test_map_with_steady_preserves_superwhite():
    frame = replace_region(UNIT_SCENE, np.s_[:32], 1.09)
    (output,) = load_model("deblur").map([frame], steady=True, clip=False)
    assert output[:24].mean() == pytest.approx(1.09, abs=0.01)


@pytest.mark.parametrize(
    ("dtype", "nodata_values"), [("float32", (-9999, 500.5)), ("uint16", (0, 65535))]
)
@pytest.mark.parametrize(("model", "scale"), [("denoise-small", 1), ("upscale-x2", 2)])
def test_restore_isolates_nodata_pixels(restore_tiff, dtype, nodata_values, model, scale):
    elevation, outputs = (SCENE[..., 1].astype(dtype) * 2 + 100), []
    for nodata in nodata_values:
        pixels = replace_region(elevation, np.s_[:, :6], nodata)
        output = restore_tiff(pixels, model=model, extratags=[(42113, "s", 0, str(nodata))])
        assert (
            (output == nodata).sum() == (output[:, : 6 * scale] == nodata).sum() == 384 * scale**2
        )
        outputs.append(output[:, 6 * scale :])
    np.testing.assert_array_equal(*outputs)
    assert abs(outputs[0][::scale, ::scale].astype(float) - elevation[:, 6:]).mean() < 10


def test_restore_never_turns_a_valid_sample_into_nodata(restore_tiff):
    pixels = SCENE[..., 1] | 1
    assert (restore_tiff(pixels) == 100).any()
    assert not (restore_tiff(pixels, extratags=[(42113, "s", 0, "100")]) == 100).any()


def test_call_returns_a_masked_array_for_one():
    image = np.ma.masked_equal(replace_region(UNIT_SCENE * 900, np.s_[:8], -1), -1)
    output = load_model("denoise-small")(image, value_range=(0, 900))
    np.testing.assert_array_equal(output.mask, image.mask)
    assert (output.data[:8] == -1).all()
    assert psnr(output.data[8:] / 900, UNIT_SCENE[8:]) > 35


@pytest.mark.parametrize("model", ["denoise-small", "deblur", "upscale-x2"])
def test_gray_image_stored_as_rgb_stays_gray(model):
    gray, restorer = SCENE[..., 1:2], load_model(model)
    np.testing.assert_array_equal(restorer(gray.repeat(3, 2)), restorer(gray).repeat(3, 2))


def test_alpha_is_upscaled_more_sharply_than_by_bicubic():
    canvas = PIL.Image.new("L", (512, 512))
    PIL.ImageDraw.Draw(canvas).ellipse((60, 90, 430, 400), outline=255, width=70)
    expected = resize_area(np.asarray(canvas)[..., None], 128, 128)
    alpha = resize_bicubic(expected, 64, 64)
    output = load_model("upscale-x2")(np.dstack([SCENE, alpha]))[..., 3:]
    assert psnr(output, expected) > psnr(resize_bicubic(alpha, 128, 128), expected) + 2
    assert (output[:12] == 0).all()
    assert (output[58:64, 22:26] == 255).all()


def test_repeated_model_flag_runs_the_models_in_order_in_floats(tmp_path):
    flags = ["--model", "denoise-small", "--model", "upscale-x2", "--precision", "float32"]
    source = save_image(tmp_path / "in.png", SCENE)
    assert restore.main([str(source), "--output", str(tmp_path / "out.png"), *flags]) == 0
    expected = load_model("upscale-x2").run_network(
        load_model("denoise-small").run_network(UNIT_SCENE)
    )
    output = image_reader.read_image(tmp_path / "out.png").pixels
    np.testing.assert_array_equal(output, from_float(expected, np.uint8))


def test_model_without_a_task_is_tiled_only_if_its_tiles_agree():
    weights = dataclasses.replace(load_weights(STORED_DIRECTORY / "v1"), task="other")
    restorer = Restorer(weights, memory=64**2 * estimate_bytes_per_pixel(weights.config))
    image = to_float(PHOTO_PIXELS[:150, :200])
    assert restorer.plan_inference(150, 200).mode == "tiled"
    assert psnr(restorer(image), Restorer(weights)(image)) > 40
    restorer._pool.run_batches = lambda batches, *_: (
        batch - batch.mean() + 0.5 for batch in batches
    )
    with pytest.raises(InputError, match="depends on the whole scene"):
        restorer(image)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_denoiser_result_is_independent_of_the_bit_depth(denoiser, bits):
    image, peak = ASTRONAUT[32:160, 32:160] / 255, 2**bits - 1
    output = denoiser(np.rint(image * peak).astype(np.uint16))
    assert output.max() <= peak
    assert psnr(output / peak, denoiser(image)) > 58


def test_denoiser_amplifies_a_dark_image_and_preserves_highlights(denoiser):
    clean = (ASTRONAUT[32:160, 32:160] / np.float32(255)) ** 2.2
    image = add_noise(clean, 0.03).clip(0, 1) / 64
    image[4:7, 4:7] = 0.9
    output = denoiser(image)
    assert output[5, 5] == pytest.approx(0.9, abs=0.02)
    assert psnr(output[8:] * 64, clean[8:]) > psnr(image[8:] * 64, clean[8:]) + 4


def test_transparent_pixels_are_preserved_and_have_no_effect(denoiser):
    inner = from_float(add_noise(ASTRONAUT[:96, :96], 0.05), np.uint8)
    images = np.zeros((2, 128, 128, 4), np.uint8)
    images[1, ..., :3] = make_random_image(128, 128)
    images[:, 16:112, 16:112] = np.dstack([inner, np.full((96, 96), 255)])
    on_black, on_noise = denoiser(images)
    visible = on_black[16:112, 16:112]
    np.testing.assert_array_equal(visible, on_noise[16:112, 16:112])
    np.testing.assert_array_equal(on_noise[:16], images[1, :16])
    assert (
        psnr(visible[..., :3], ASTRONAUT[:96, :96])
        > psnr(denoiser(inner), ASTRONAUT[:96, :96]) - 0.1
    )
    np.testing.assert_array_equal(denoiser(images[1, :8]), images[1, :8])
