"""Matching and scoring precomputed outputs."""

import numpy as np
import pytest

import jaxrestore
from jaxrestore.errors import InputError
from tests.evaluation.helpers import CLEAN, ONE_LEVEL_LUMA_PSNR, ONE_LEVEL_PSNR
from tests.helpers import save_image


def score_outputs(directory, targets, outputs, benchmark="paired", **options):
    """`outputs` maps each name to the index of the target from which it differs by one level."""
    for index, name in enumerate(targets):
        save_image(directory / "clean" / name, np.roll(CLEAN, 9 * index, 1))
    for name, index in outputs.items():
        save_image(directory / "outputs" / name, np.roll(CLEAN, 9 * index, 1) + 1)
    paths = {"targets": directory / "clean", "outputs": directory / "outputs"}
    return jaxrestore.score(None, benchmark, **paths, **options)


@pytest.mark.parametrize(
    ("targets", "outputs"),
    [
        (["baby.png", "bird.png"], {"baby_SwinIR.png": 0, "Birdx2-HAT.bmp": 1, "other.png": 0}),
        (["a.tif", "b.png"], {"a.tif.png": 0, "restored b.png": 1}),
        (["3.png", "15.png"], {"3_sigma_15.png": 0, "15_sigma_15.png": 1}),
        (["img.png", "img_2.png"], {"img_ours.png": 0, "img_2_ours.png": 1}),
        (["car/001.png", "bus/001.png"], {"v1/car/001.png": 0, "v1/bus/001_x.png": 1}),
        (["写真.png", "é.png"], {"写真_new.png": 0, "é_new.png": 1}),
    ],
)
def test_match_outputs_accepts_names_with_extra_words(tmp_path, targets, outputs):
    summary = score_outputs(tmp_path, targets, outputs)
    assert (summary["images"], summary["psnr"]) == (2, pytest.approx(ONE_LEVEL_PSNR))


@pytest.mark.parametrize(
    ("targets", "outputs", "message"),
    [
        (["a.png", "b.png"], {"a.png": 0}, "no output for 1 of the 2 images, such as b.png"),
        (["a.png"], {"a_one.png": 0, "a_two.png": 0}, "could both be the output for a.png"),
        (["x/a.png", "y/a.png"], {"a.png": 0}, "could be the output for x/a.png or y/a.png"),
    ],
)
def test_match_outputs_names_missing_or_ambiguous_output(tmp_path, targets, outputs, message):
    with pytest.raises(InputError, match=message):
        score_outputs(tmp_path, targets, outputs)


@pytest.mark.parametrize(
    ("benchmark", "options", "expected_psnr"),
    [
        ("gaussian", {}, ONE_LEVEL_PSNR),
        ("gaussian", {"sigma": 25}, ONE_LEVEL_PSNR),
        ("gopro", {}, ONE_LEVEL_PSNR),
        ("sots", {}, ONE_LEVEL_PSNR),
        ("sr", {"scale": 3}, ONE_LEVEL_LUMA_PSNR),
        ("realsr", {}, ONE_LEVEL_LUMA_PSNR),
    ],
)
def test_score_applies_each_protocol_to_outputs(tmp_path, benchmark, options, expected_psnr):
    summary = score_outputs(tmp_path, ["a.png"], {"a_x.png": 0}, benchmark, **options)
    assert summary["psnr"] == pytest.approx(expected_psnr, abs=1e-4)


def test_score_no_reference_needs_only_outputs(tmp_path):
    save_image(tmp_path / "UCCS/a.png", CLEAN)
    (entry,) = jaxrestore.score(None, "no-reference", outputs=tmp_path / "UCCS")["sets"]
    assert entry["uiqm"] == jaxrestore.score("identity", "no-reference", data=tmp_path)["uiqm"]
    assert (entry["paper_uiqm"], entry["paper_uciqe"]) == (3.053, 0.561)


def test_score_rejects_output_of_wrong_size(tmp_path):
    save_image(tmp_path / "outputs/a.png", CLEAN[:30])
    with pytest.raises(InputError, match="is 80x30, but its target is 80x60"):
        score_outputs(tmp_path, ["a.png"], {})
