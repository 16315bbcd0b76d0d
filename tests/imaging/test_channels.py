"""Gray, Bayer and multispectral images, through training, evaluation and `restore`."""

import numpy as np
import pytest
import tifffile

import jaxrestore
from jaxrestore import cli, restore
from jaxrestore.config import Degradation
from jaxrestore.data.synthesis import apply_degradations
from jaxrestore.errors import InputError
from jaxrestore.imaging.conversion import from_float
from jaxrestore.io import image_reader
from jaxrestore.metrics import psnr
from tests.helpers import STORED_DIRECTORY, make_random_image, save_image

WRITERS = {"png": save_image, "tif": tifffile.imwrite, "npy": np.save}


def write_pairs(root, channels, suffix, dtype):
    """Writes pairs that differ only in the last channel, and returns the inputs' PSNR."""
    scores = []
    for i in range(3):
        target = from_float(make_random_image(24, 20, i, channels) / 255, dtype)
        image = target.copy()
        image[..., -1] = image[::-1, :, -1]
        scores.append(psnr(image, target))
        for directory, pixels in ("input", image), ("target", target):
            (root / directory).mkdir(exist_ok=True, parents=True)
            WRITERS[suffix](root / directory / f"{i}.{suffix}", pixels)
    return np.mean(scores)


def make_config(tmp_path, *flags):
    arguments = [
        "--config",
        STORED_DIRECTORY / "train_config.py",
        "--workdir",
        tmp_path / "run",
        *flags,
    ]
    arguments += ["--data.root", tmp_path / "data", "--data.layout", "paired", "--steps", 1]
    arguments += ["--validation.holdout", 1, "--batch", 4, "--crop", 16]
    return cli.parse_config([*map(str, arguments), "--data.degradation.noise", "None"], "train", "")


@pytest.mark.parametrize(
    ("channels", "suffix", "dtype"),
    [(1, "png", "uint8"), (4, "png", "uint16"), (8, "tif", "float32"), (2, "npy", "float32")],
)
@pytest.mark.slow
def test_fit_score_and_restore_use_every_channel(tmp_path, channels, suffix, dtype):
    data = tmp_path / "data"
    input_psnr = write_pairs(data, channels, suffix, dtype)
    config = make_config(tmp_path, "--model.in-channels", channels, "--optimizer.lr", 1e-9)
    rows = []
    model = jaxrestore.fit(config, rows.append)
    assert rows[0]["loss"] == pytest.approx(10 ** (-input_psnr / 10), rel=0.3)
    scores = jaxrestore.score(model, "paired", data=data, sheets=tmp_path / "sheets")
    assert scores["psnr"] == pytest.approx(input_psnr, abs=1e-3)
    noisy = jaxrestore.score(model, "gaussian", targets=data / "target", sigma=5)
    assert noisy["psnr"] == pytest.approx(20 * np.log10(255 / 5), abs=0.5)
    arguments = [data / "input", "--model", config.workdir, "--output", tmp_path / "out"]
    assert restore.main([*map(str, arguments)]) == 0
    before, after = (
        image_reader.read_image(f / f"0.{suffix}").pixels
        for f in (data / "input", tmp_path / "out")
    )
    np.testing.assert_allclose(after, before, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("channels", "suffix", "message"),
    [(4, "png", "fourth channel"), (4, "npy", "channel"), (8, "npy", "in-channels 8")],
)
def test_fit_and_score_reject_channels_that_an_rgb_model_would_drop(
    tmp_path, channels, suffix, message
):
    write_pairs(tmp_path / "data", channels, suffix, "uint16")
    with pytest.raises(InputError, match=message):
        jaxrestore.fit(make_config(tmp_path))
    with pytest.raises(InputError, match=message):
        jaxrestore.score(STORED_DIRECTORY / "v1", "paired", data=tmp_path / "data")


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_apply_degradations_preserves_the_channel_count(channels):
    ranges = {"haze": (0, 1), "blur": (1, 2), "downscale": (1, 2), "noise": (1, 9)}
    degradation = Degradation(
        **ranges, camera=0.5, vivid=0.5, jpeg=(50, 90) if channels == 1 else None
    )
    clean = make_random_image(16, 16, channels=channels) / np.float32(255)
    for seed in range(20):
        image, target = apply_degradations(clean, degradation, 2, np.random.default_rng(seed))
        assert (image.shape, target.shape) == ((8, 8, channels), clean.shape)
