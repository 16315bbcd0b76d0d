"""The disk cache of decoded images."""

import os
import shutil

import numpy as np
import pytest

from jaxrestore.data.sources import FileImage
from jaxrestore.data.splits import prepare_splits
from jaxrestore.errors import InputError
from jaxrestore.io import image_reader
from tests.data.helpers import write_random_pairs
from tests.helpers import make_random_image, save_image


def list_entries(directory):
    paths = (directory / "cache").glob("*/*")
    return sorted(path for path in paths if not path.name.startswith("."))


def test_image_cache_decodes_once_and_does_not_write_to_dataset(tmp_path, monkeypatch):
    config = write_random_pairs(tmp_path)
    dataset_files = sorted((tmp_path / "data").rglob("*"))
    prepare_splits(config)
    for name in "read_image", "read_header":
        monkeypatch.setattr(image_reader, name, None)
    splits = prepare_splits(config)
    expected = make_random_image(20, 26, seed=1)
    np.testing.assert_array_equal(splits.read(splits.training[1].target), expected)
    assert sorted((tmp_path / "data").rglob("*")) == dataset_files


def test_image_cache_shares_entries_between_equivalent_paths(tmp_path):
    config = write_random_pairs(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "data")
    for root in "data", "link", "data/input/..":
        prepare_splits(config.changed({"data.root": tmp_path / root}))
    assert len(list_entries(tmp_path)) == 6


def test_image_cache_replaces_stale_and_truncated_entries(tmp_path):
    config = write_random_pairs(tmp_path)
    prepare_splits(config)
    save_image(tmp_path / "data/input/0.png", make_random_image(20, 26, seed=9))
    for entry in list_entries(tmp_path)[:3]:
        os.truncate(entry, 100)
    splits = prepare_splits(config)
    for pair in splits.training:
        for image in pair.images:
            np.testing.assert_array_equal(splits.read(image), FileImage(image.name).read())
    assert len(list_entries(tmp_path)) == 6


def test_image_cache_raises_before_writing_if_disk_is_full(tmp_path, monkeypatch):
    config, usage = write_random_pairs(tmp_path), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match=r"--data\.cache"):
        prepare_splits(config)
    assert not list_entries(tmp_path)
    assert len(prepare_splits(config.changed({"data.use_cache": False})).training) == 3


def test_prepare_splits_rejects_cache_inside_dataset(tmp_path):
    config = write_random_pairs(tmp_path).changed({"data.cache": tmp_path / "data/cache"})
    with pytest.raises(InputError, match="inside the dataset"):
        prepare_splits(config)
