"""The scores of each benchmark's protocol."""

import cv2
import numpy as np
import PIL.Image
import pytest

from jaxrestore import load, metrics
from jaxrestore.errors import InputError
from jaxrestore.evaluation.noise import generate_unit_noise
from jaxrestore.imaging.resizing import downscale_bicubic, resize_bicubic
from jaxrestore.io.image_reader import read_image
from tests import synthetic_datasets as datasets
from tests.evaluation.helpers import ONE_LEVEL_LUMA_PSNR, ONE_LEVEL_PSNR, PHOTO, read_csv
from tests.helpers import REPOSITORY_ROOT, STORED_DIRECTORY, make_random_image, save_image
from tests.reference_data import REFERENCE_DIRECTORY

SAMPLE_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"


@pytest.mark.parametrize(
    ("benchmark", "write_dataset", "flags", "image_counts", "expected_psnr"),
    [
        ("sidd", datasets.write_sidd, [], {"sidd": 6}, ONE_LEVEL_PSNR),
        ("gopro", datasets.write_restormer_layout, [], {"gopro": 1}, ONE_LEVEL_PSNR),
        ("hide", datasets.write_restormer_layout, [], {"hide": 1}, ONE_LEVEL_PSNR),
        ("hide", datasets.write_hide, [], {"hide": 2}, ONE_LEVEL_PSNR),
        ("sots", datasets.write_reside, [], {"indoor": 1, "outdoor": 1}, ONE_LEVEL_PSNR),
        ("realsr", datasets.write_realsr, ["--scale", 3], {"x3": 2}, ONE_LEVEL_LUMA_PSNR),
        ("sr", datasets.write_basicsr_layout, ["--scale", 4], {"set5 x4": 1}, ONE_LEVEL_LUMA_PSNR),
        ("derain", datasets.write_rain, [], {"rain100h": 1, "rain100l": 1}, ONE_LEVEL_LUMA_PSNR),
        ("dpdd", datasets.write_dpdd, [], {"dpdd": 1}, ONE_LEVEL_PSNR),
        ("uieb", datasets.write_uieb, [], {"uieb": 1}, ONE_LEVEL_PSNR),
        ("paired", datasets.write_nafnet_layout, [], {"paired": 3}, ONE_LEVEL_PSNR),
    ],
)
def test_evaluate_scores_test_split_of_each_benchmark(
    tmp_path, score, benchmark, write_dataset, flags, image_counts, expected_psnr
):
    write_dataset(tmp_path / "data")
    summary = score(benchmark, *flags)
    assert {entry["set"]: entry["images"] for entry in summary["sets"]} == image_counts
    assert summary["psnr"] == pytest.approx(expected_psnr, abs=1e-4)


@pytest.mark.skipif(not SAMPLE_DIRECTORY.exists(), reason="these datasets cannot be redistributed")
@pytest.mark.parametrize(
    ("benchmark", "directory", "expected_psnr"),
    [
        ("paired", "sidd_crops", 22.58),
        ("gopro", "gopro", 24.58),
        ("sots", "sots/indoor", 12.81),
        ("sots", "sots/outdoor", 18.25),
        ("paired", "city100", 26.11),
        ("paired", "euvp", 17.23),
    ],
)
def test_evaluate_identity_gives_known_input_psnr(score, benchmark, directory, expected_psnr):
    summary = score(benchmark, data=SAMPLE_DIRECTORY / directory)
    assert summary["psnr"] == pytest.approx(expected_psnr, abs=0.005)


def test_evaluate_gaussian_pads_before_adding_noise_and_prints_paper_score(tmp_path, score, capsys):
    clean = make_random_image(27, 38)
    save_image(tmp_path / "data/CBSD68/a.png", clean)
    noisy = (clean / 255 + 25 / 255 * generate_unit_noise(32, 40)[:27, :38]).clip(0, 1)
    summary = score("gaussian", "--sigma", 25)
    assert summary["psnr"] == pytest.approx(metrics.psnr(noisy, clean), abs=1e-5)
    assert "31.81" in capsys.readouterr().out
    with pytest.raises(InputError, match="--sigma"):
        score("gaussian")


def test_evaluate_gaussian_adds_one_noise_channel_to_gray_image(tmp_path, score):
    # CLEAN is padded to this size too, so test_comparison.py reuses the compiled network.
    gray, model_path = PHOTO[:64, :80, 1:2], STORED_DIRECTORY / "v1"
    save_image(tmp_path / "data/a.png", gray)
    noisy = np.float32(gray / 255 + 25 / 255 * generate_unit_noise(64, 80)[..., :1])
    flags = "--sigma", 25, "--sheets", tmp_path / "data/sheets"
    restored = load(model_path, precision="float32")(noisy)
    for model, output in ("identity", noisy.clip(0, 1)), (model_path, restored):
        summary = score("gaussian", *flags, model=model)
        assert summary["psnr"] == pytest.approx(metrics.psnr(output, gray), abs=1e-4)
        assert summary["images"] == 1  # The first run's sheet is not scored.


def test_evaluate_sr_generates_missing_inputs_and_excludes_border(tmp_path, score):
    save_image(tmp_path / "data/a.png", PHOTO[:61, :80])
    output, target = resize_bicubic(downscale_bicubic(PHOTO[:61, :80], 3), 60, 78), PHOTO[:60, :78]
    expected = metrics.psnr(*(metrics.luma(image)[3:-3, 3:-3] for image in (output, target)))
    assert score("sr", "--scale", 3)["psnr"] == pytest.approx(expected)


def test_evaluate_uieb_resizes_inputs_with_opencv_and_targets_with_pillow(tmp_path, score):
    for directory in "raw-890", "reference-890":
        save_image(tmp_path / f"data/{directory}/a.png", PHOTO)
    unpaired = PHOTO[::-1, :300].copy()
    save_image(tmp_path / "data/challenging-60/b.png", unpaired)
    output = cv2.resize(PHOTO, (256, 256))
    target = np.asarray(PIL.Image.fromarray(PHOTO).resize((256, 256)))
    summary = score("uieb")
    assert summary["ssim"] == pytest.approx(metrics.ssim_uniform(output, target))
    assert summary["uiqm"] == pytest.approx(metrics.uiqm(output))
    expected_uciqe = metrics.uciqe(cv2.resize(unpaired, (256, 256)))
    assert score("no-reference")["uciqe"] == pytest.approx(expected_uciqe)


def test_evaluate_scores_clipped_unrounded_output_and_writes_files(tmp_path, score):
    checkpoints, name = REFERENCE_DIRECTORY / "checkpoints", "=SUM(1,2).png"
    model = checkpoints / "eamamba.pth"
    image = read_image(checkpoints / "eamamba_input.png").pixels
    for role in "input", "target":
        save_image(tmp_path / "data" / role / name, image)
    directory_flags = "--inputs", "input", "--targets", "target"
    summary = score("paired", *directory_flags, "--sheets", tmp_path / "sheets", model=model)
    expected_output = np.load(checkpoints / "eamamba_output.npy").clip(0, 1)
    assert summary["psnr"] == pytest.approx(metrics.psnr(expected_output, image), abs=1e-4)
    assert summary["inference"]["modes"] == {"whole": 1}
    assert summary["weights"]["averaged"]
    assert not score("sidd", "--csv", tmp_path / "other.csv", model=model)["weights"]["averaged"]
    assert read_image(tmp_path / "sheets" / f"{name}.sheet.png").pixels.shape == (54, 3 * 38 + 8, 3)
    score("paired", *directory_flags)
    (row,) = read_csv(tmp_path / "scores.csv")
    assert (row["image"], row["psnr"]) == (f"./{name}", "inf")
