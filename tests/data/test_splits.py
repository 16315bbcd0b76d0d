"""The pairs that `prepare_splits` selects for the shipped configs, and its checks of the files."""

import pytest

from jaxrestore.config import Config, Data, load_config
from jaxrestore.data.splits import prepare_splits
from jaxrestore.errors import InputError
from tests import synthetic_datasets
from tests.helpers import make_random_image, save_image
from tests.synthetic_datasets import make_constant_image, write_image_pair


def prepare_shipped_config(name, root):
    return prepare_splits(load_config(name).changed({"data.root": root}))


def get_top_directories(pairs):
    return {pair.name.partition("/")[0] for pair in pairs}


def make_image_writer(name, size=(24, 32)):
    return lambda root: save_image(root / name, make_constant_image(1, size))


def truncate_input(root):
    path = save_image(root / "input/a.png", make_random_image(24, 32))
    path.write_bytes(path.read_bytes()[:900])


def rename_role_directories(root):
    for name in "input", "target":
        (root / name).rename(root / name[::-1])


@pytest.mark.parametrize(
    ("corrupt_dataset", "message"),
    [
        (make_image_writer("input/c.png"), r"input/c.png has no target"),
        (make_image_writer("target/c.png"), r"target/c.png has no input"),
        (lambda root: (root / "target/a.png").unlink(), r"input/a.png has no target"),
        (make_image_writer("target/a.jpg"), r"a.jpg and .*a.png could be the same"),
        (make_image_writer("input/a.png", (9, 9)), r"a.png is 9x9 but .* is 32x24"),
        (lambda root: (root / "input/a.png").write_text("html"), r"cannot read .*input/a.png"),
        (truncate_input, r"cannot read .*input/a.png"),
        (rename_role_directories, "found no training pairs"),
        (lambda root: root.rename(root.with_name("moved")), "does not exist"),
    ],
)
def test_prepare_splits_names_invalid_file(tmp_path, corrupt_dataset, message):
    root = tmp_path / "data"
    write_image_pair(root, "input/a.png", "target/a.png")
    corrupt_dataset(root)
    with pytest.raises(InputError, match=message):
        prepare_splits(Config(data=Data(root)))


def test_prepare_splits_selects_config_subset_of_shared_root(tmp_path):
    synthetic_datasets.write_reside(tmp_path)
    splits = prepare_shipped_config("reside_ots", tmp_path)
    assert get_top_directories(splits.training) == {"OTS"}
    assert [pair.name for pair in splits.validation] == ["SOTS/outdoor/hazy/0001_0.8_0.2.jpg"]


def test_prepare_splits_for_gaussian_validates_on_mcmaster_and_excludes_test_sets(tmp_path):
    synthetic_datasets.write_dfwb(tmp_path)
    splits = prepare_shipped_config("gaussian", tmp_path)
    expected = {"BSD400", "DIV2K_train_HR", "Flickr2K_HR", "WED"}
    assert get_top_directories(splits.training) == expected
    assert [pair.name for pair in splits.validation] == ["McMaster/1.tif"]


@pytest.mark.parametrize(
    ("config_name", "training", "validation"),
    [
        ("gopro", "GoproTrain", "GoproTest"),
        ("reside_its", "RESIDE-standard-ITS/train", "RESIDE-standard-ITS/test"),
    ],
)
def test_prepare_splits_reads_eamamba_directory_names(tmp_path, config_name, training, validation):
    for directory in training, validation, "HideTest":
        write_image_pair(tmp_path / directory, "input/1.png", "gt/1.png")
    splits = prepare_shipped_config(config_name, tmp_path)
    assert [pair.name for pair in (*splits.training, *splits.validation)] == [
        f"{directory}/input/1.png" for directory in (training, validation)
    ]
