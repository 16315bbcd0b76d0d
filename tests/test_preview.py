"""The `preview` command."""

import numpy as np
import pytest

import jaxrestore
from jaxrestore import preview
from jaxrestore.errors import InputError
from jaxrestore.imaging.conversion import to_float
from jaxrestore.inference.preview_sheet import render_crop
from jaxrestore.io.image_reader import read_image
from jaxrestore.metrics import psnr
from tests.helpers import PHOTO_PATH, STORED_DIRECTORY, add_noise, save_image

PHOTO = read_image(PHOTO_PATH).pixels


@pytest.mark.parametrize("center", [(10, 20), (300, 150), (450, 299)])
@pytest.mark.parametrize("model", [STORED_DIRECTORY / "v1", "underwater"], ids=["local", "global"])
def test_render_crop_matches_the_restored_image(model, center):
    image = add_noise(PHOTO).clip(0, 1)
    image[:, :128] /= 8
    restorer = jaxrestore.load(model, exact=False)
    baseline, restored = render_crop(restorer, image, center, 64)
    left, top = np.clip(np.subtract(center, 32), 0, (451 - 64, 300 - 64))
    window = np.s_[top : top + 64, left : left + 64]
    np.testing.assert_array_equal(baseline, image[window])
    assert psnr(restored, restorer(image)[window]) > 45


def test_preview_has_a_row_per_model_and_a_column_per_strength(
    identity_model_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = save_image(tmp_path / "a.png", PHOTO[:64, :64].astype(np.uint16) * 16)
    models = ["--model", identity_model_path, "--model", STORED_DIRECTORY / "v1"]
    preview.main([*map(str, [source, *models, "--size", 64, "--strength", 0.25, 0.5, 1])])
    sheet = to_float(read_image(tmp_path / "a.png.preview.png").pixels)
    assert sheet.shape == (2 * 86, 4 * 68 - 4, 3)
    assert sheet[:22].min() < 0.5  # The labels.
    identity, denoised = ([sheet[y : y + 64, x : x + 64] for x in (0, 136, 204)] for y in (22, 108))
    assert all(psnr(panel, PHOTO[:64, :64]) > 50 for panel in (*identity, denoised[0]))
    assert (denoised[2] != denoised[0]).any()
    np.testing.assert_allclose(denoised[1], (denoised[0] + denoised[2]) / 2, atol=1.01 / 255)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output a.png --overwrite", "would replace the input"),
        ("--output b.png", "--overwrite"),
        ("--center 8 0", "is outside"),
    ],
)
def test_preview_rejects_invalid_arguments(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    for name in "a.png", "b.png":
        save_image(name, PHOTO[:8, :8])
    with pytest.raises(InputError, match=message):
        preview.main(["a.png", *flags.split()])
