"""The division of pairs between training and validation."""

from pathlib import Path

import pytest

from jaxrestore.config import Config, Data, Validation, load_config
from jaxrestore.data.partition import digest_names, find_partition, hold_out, migrate_holdout
from jaxrestore.data.sources import FileImage, ImagePair
from jaxrestore.data.splits import Splits, prepare_splits
from tests.data.helpers import get_stems, make_denoising_config, save_images
from tests.synthetic_datasets import write_image_pair


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_find_partition_follows_split_column():
    save_images("1.png", "2.png", "3.png")
    Path("list.csv").write_text("path,split\n1.png,train\n2.png,val\n3.png,test\n")
    partition = find_partition(make_denoising_config(targets="list.csv"))
    assert (get_stems(partition.training), get_stems(partition.validation)) == (["1"], ["2"])


def test_prepare_splits_prefers_validation_split_then_holdout_then_test_split():
    def prepare(validation):
        return prepare_splits(make_denoising_config(validation, targets="data"))

    save_images(*(f"data/train/{index}.png" for index in range(4)), "data/test/test.png")
    for holdout, expected in {0: (4, True), 0.05: (4, True), 0.25: (3, False)}.items():
        splits = prepare(Validation(holdout=holdout))
        assert (len(splits.training), splits.validates_on_test) == expected
    assert prepare(Validation("data/test")).validates_on_test
    save_images("data/val/val.png")
    splits = prepare(Validation(holdout=0.25))
    assert (get_stems(splits.validation), splits.validates_on_test) == (["val"], False)


@pytest.mark.parametrize("line", ["../photos/0.png", "../link/0.png", "file.png"])
def test_find_partition_excludes_validation_file_under_any_path(line):
    save_images(*(f"photos/{index}.png" for index in range(3)))
    Path("lists").mkdir()
    Path("link").symlink_to("photos")
    Path("lists/file.png").symlink_to("../photos/0.png")
    Path("lists/validation.txt").write_text(line)
    validation = Validation(targets="lists/validation.txt")
    partition = find_partition(make_denoising_config(validation, root="photos", layout="clean"))
    assert [pair.name for pair in partition.training] == ["1.png", "2.png"]


def test_hold_out_keeps_inputs_of_one_target_together(tmp_path):
    for scene in range(10):
        inputs = [f"hazy/{scene}_{index}.png" for index in range(3)]
        write_image_pair(tmp_path, inputs, f"gt/{scene}.png")
    config = Config(data=Data(tmp_path, layout="reside"), validation=Validation(holdout=0.2))
    training, validation, _ = find_partition(config)
    assert (len(training), len(validation)) == (24, 6)
    assert {pair.target for pair in training}.isdisjoint(pair.target for pair in validation)


@pytest.mark.parametrize(
    "template",
    ["{0:04}_s00{1}.png", "target_crops/{0}-{1}.png", "GOPR{0:04}_{1}.png", "{0}/{1}.png"],
)
def test_hold_out_keeps_crops_and_frames_of_scene_together(template):
    scenes = {template.format(scene, index): scene for scene in range(20) for index in range(2)}
    save_images(*(f"data/{name}" for name in scenes))
    config = make_denoising_config(Validation(holdout=0.2), targets="data")
    training, validation, _ = find_partition(config)
    assert len({scenes[pair.name] for pair in training}) == 16
    assert len({scenes[pair.name] for pair in validation}) == 4


@pytest.mark.parametrize(("pair_count", "expected"), [(890, 90), (108, 11)])
def test_hold_out_takes_uieb_fraction(pair_count, expected):
    pairs = [ImagePair(str(index), (), FileImage(str(index))) for index in range(pair_count)]
    assert len(hold_out(pairs, load_config("uieb").validation.holdout).validation) == expected


def test_migrate_holdout_restores_recorded_training_set():
    save_images(*(f"data/{scene}_s00{index}.png" for scene in range(4) for index in range(3)))
    save_images("data/test/1.png")
    without_holdout = find_partition(make_denoising_config(targets="data"))
    by_image = hold_out(without_holdout.training, 2, by_scene=False)
    config = make_denoising_config(Validation(holdout=2), targets="data")
    by_scene = prepare_splits(config)
    assert len(by_scene.training) == 9
    assert migrate_holdout(without_holdout, 2, digest_names(by_scene.training)) is None
    for recorded in without_holdout, by_image:
        assert migrate_holdout(without_holdout, 2, digest_names(recorded.training)) == recorded
        fingerprint = Splits(config, recorded.training, [], by_scene.read).compute_fingerprint()
        assert prepare_splits(config, fingerprint).training == recorded.training
