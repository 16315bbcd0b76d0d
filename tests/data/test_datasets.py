"""Finding the pairs of datasets in their original layouts, and rejecting ambiguous ones."""

import functools
import unicodedata

import pytest

from jaxrestore.config import Source
from jaxrestore.data.datasets import TEST_SPLITS, TRAIN_SPLITS, VALIDATION_SPLITS, Dataset
from jaxrestore.errors import InputError
from jaxrestore.evaluation.outputs import match_outputs
from tests import synthetic_datasets
from tests.data.helpers import (
    assert_pairs_match,
    create_empty_files,
    get_relative_names,
    save_images,
)
from tests.synthetic_datasets import write_image_pair

write_realsr_v3 = functools.partial(synthetic_datasets.write_realsr, downscaled_inputs=True)


@pytest.mark.parametrize(
    ("write_dataset", "options", "subset", "counts", "scale"),
    [
        (synthetic_datasets.write_sidd, {}, None, (4, 6), 1),
        (synthetic_datasets.write_gopro, {}, "gopro", (2, 1), 1),
        (synthetic_datasets.write_hide, {"layout": "hide"}, "hide", (1, 2), 1),
        (synthetic_datasets.write_reside, {"layout": "reside"}, None, (5, 2), 1),
        (synthetic_datasets.write_realsr, {"layout": "realsr", "scale": 3}, None, (2, 2), 1),
        (write_realsr_v3, {"layout": "realsr", "scale": 4}, None, (2, 2), 1),
        (synthetic_datasets.write_div2k, {"scale": 3}, None, (2, 1), 3),
        (synthetic_datasets.write_dfwb, {"layout": "clean"}, None, (5, 2), 1),
        (synthetic_datasets.write_uieb, {}, None, (2, 1), 1),
        (synthetic_datasets.write_rain, {}, None, (1, 2), 1),
        (synthetic_datasets.write_dpdd, {"layout": "dpdd"}, None, (2, 1), 1),
        (synthetic_datasets.write_dpdd, {"layout": "dpdd", "dual_pixel": True}, None, (2, 1), 1),
        (synthetic_datasets.write_restormer_layout, {}, "gopro", (2, 1), 1),
        (synthetic_datasets.write_basicsr_layout, {"scale": 4}, None, (1, 1), 4),
        (synthetic_datasets.write_nafnet_layout, {}, None, (1, 3), 1),
    ],
)
def test_find_pairs_matches_each_layout(tmp_path, write_dataset, options, subset, counts, scale):
    write_dataset(tmp_path)
    for directory in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        for name in "Thumbs.db", ".DS_Store", "._0001.png":
            (directory / name).write_bytes(b"not an image")
    dataset = Dataset(Source(tmp_path), **options)
    for splits, count in zip((TRAIN_SPLITS, TEST_SPLITS), counts, strict=True):
        assert_pairs_match(dataset.find_pairs(splits, subset), count, scale)


def test_find_pairs_ignores_letter_case_and_suffixes(tmp_path):
    write_image_pair(tmp_path, "INPUT/Été 1.PNG", "Target/été 1.tif")
    write_image_pair(tmp_path, "INPUT/train station/b.Bmp", "Target/TRAIN STATION/B.png")
    for source in Source(tmp_path), Source(None, tmp_path / "INPUT", tmp_path / "Target"):
        assert_pairs_match(Dataset(source).find_pairs(TRAIN_SPLITS), 2)


def test_find_pairs_and_match_outputs_ignore_unicode_normalization(tmp_path):
    nfc, nfd = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    expected = [f"input/{nfd}/{nfd}.png", f"target/{nfc}/{nfc}.png"]
    create_empty_files(tmp_path, *expected)
    for source in Source(tmp_path), Source(tmp_path, "input", "target"):
        assert get_relative_names(tmp_path, Dataset(source).find_pairs(TEST_SPLITS)) == [expected]
    pairs = Dataset(Source(targets=tmp_path / "target"), "clean").find_pairs(TEST_SPLITS)
    (output,) = match_outputs(pairs, tmp_path / "input").values()
    assert output.name == f"{tmp_path}/{expected[0]}"


def test_find_pairs_does_not_follow_symlink_cycle(tmp_path):
    write_image_pair(tmp_path, "input/a.png", "target/a.png")
    (tmp_path / "input/loop").symlink_to(tmp_path)
    assert_pairs_match(Dataset(Source(tmp_path)).find_pairs(TRAIN_SPLITS), 1)


def test_find_pairs_raises_for_split_without_targets(tmp_path):
    synthetic_datasets.write_sidd(tmp_path)
    (tmp_path / "ValidationGtBlocksSrgb.mat").unlink()
    with pytest.raises(InputError, match=r"ValidationNoisyBlocksSrgb.mat.* has no target"):
        Dataset(Source(tmp_path)).find_pairs(VALIDATION_SPLITS)


def test_find_pairs_raises_for_several_scales_without_selection(tmp_path):
    synthetic_datasets.write_div2k(tmp_path)
    with pytest.raises(InputError, match=r"scale factors \[2, 3, 4\]"):
        Dataset(Source(tmp_path)).find_pairs(TRAIN_SPLITS)


def test_find_pairs_raises_for_distant_dpdd_exposures(tmp_path):
    synthetic_datasets.write_dpdd(tmp_path)
    directory = tmp_path / "dd_dp_dataset_png/train_c/target"
    (directory / "1P0A0916.png").rename(directory / "1P0A0950.png")
    with pytest.raises(InputError, match="would pair with"):
        Dataset(Source(tmp_path), "dpdd").find_pairs(TRAIN_SPLITS)


@pytest.mark.parametrize("layout", ["paired", "clean"])
@pytest.mark.parametrize("other", ["compressed", "noisy"])
def test_find_pairs_raises_for_source_directory_without_targets(tmp_path, layout, other):
    create_empty_files(tmp_path, "source/1.png", f"{other}/1.png")
    with pytest.raises(InputError, match=r"source contains degraded or clean .* --inputs"):
        Dataset(Source(tmp_path), layout).find_pairs(TEST_SPLITS)
    pairs = Dataset(Source(tmp_path, other, "source")).find_pairs(TEST_SPLITS)
    assert get_relative_names(tmp_path, pairs) == [[f"{other}/1.png", "source/1.png"]]


def test_find_pairs_selects_any_directory_as_subset_or_raises(tmp_path):
    save_images(tmp_path / "cats/a.png", tmp_path / "dogs/b.png")
    dataset = Dataset(Source(tmp_path), "clean")
    assert [pair.name for pair in dataset.find_pairs(TRAIN_SPLITS, "Dogs")] == ["dogs/b.png"]
    with pytest.raises(InputError, match="no subset dgos; did you mean dogs"):
        dataset.find_pairs(TRAIN_SPLITS, "dgos")


def test_find_pairs_skips_comparison_images_of_commands(tmp_path):
    generated = "run/comparison.png", "a.png.sheet.png", "out/a.png.comparison.png"
    save_images(*(tmp_path / name for name in ("a.png", "comparison.png", *generated)))
    (tmp_path / "run/metrics.jsonl").touch()
    pairs = Dataset(Source(tmp_path), "clean").find_pairs(TRAIN_SPLITS)
    assert [pair.name for pair in pairs] == ["a.png", "comparison.png"]
