"""Test images affect neither the trained weights nor the choice of the best ones."""

import types
from pathlib import Path
from unittest import mock

import lmdb
import pytest

from jaxrestore.config import Data, Validation
from jaxrestore.data.leakage import make_test_predicate
from jaxrestore.data.sources import ContainerImage, ImagePair
from jaxrestore.data.splits import prepare_splits
from jaxrestore.errors import InputError
from jaxrestore.training.callbacks import TrainingCallbacks
from jaxrestore.training.validation import Validator
from jaxrestore.weights.locate import load_weights
from tests.data.helpers import get_stems, make_denoising_config, save_images
from tests.helpers import STORED_DIRECTORY, make_random_image


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "directory",
    ["test", "CBSD68", "Testing", "Set12", "train/Kodak24", "test/ITS", "test/train station"],
)
@pytest.mark.parametrize(
    "data",
    [
        {"targets": "gt"},
        {"root": "gt", "layout": "clean"},
        {"inputs": "lq", "targets": "gt"},
        {"root": "."},
        {"targets": "gt.txt"},
        {"inputs": "lq.txt", "targets": "gt.txt"},
        {"inputs": "pairs.txt"},
    ],
    ids=str,
)
def test_prepare_splits_excludes_test_directories(directory, data):
    names = ["train/keep.png", f"{directory}/leak.png"]
    for role in "lq", "gt":
        save_images(*(f"{role}/{name}" for name in names))
        Path(f"{role}.txt").write_text("".join(f"{Path.cwd()}/{role}/{name}\n" for name in names))
    Path("pairs.txt").write_text("".join(f"lq/{name},gt/{name}\n" for name in names))
    assert get_stems(prepare_splits(make_denoising_config(**data)).training) == ["keep"]


@pytest.mark.parametrize(
    "directory", ["CBSD68", "CBSD68/images", "Set5/HR", "test/GoPro/target", "test"]
)
def test_prepare_splits_rejects_only_test_images_unless_allowed(directory):
    save_images(f"data/{directory}/1.png")
    Path("link").symlink_to(f"data/{directory}")
    for path in f"data/{directory}", "link":
        for data in {"targets": path}, {"root": path, "layout": "clean"}:
            with pytest.raises(InputError, match="only test images"):
                prepare_splits(make_denoising_config(**data))
            config = make_denoising_config(**data, allow_test_images=True)
            assert len(prepare_splits(config).training) == 1


@pytest.mark.parametrize(
    "directory", ["test/photos", "test_run", "test_run/clean", "Rain100H/train", "DIV2K_valid_HR"]
)
def test_prepare_splits_accepts_names_that_resemble_test_splits(directory):
    save_images(f"{directory}/1.png")
    assert len(prepare_splits(make_denoising_config(targets=directory)).training) == 1


@pytest.mark.parametrize("data", [{"targets": "data"}, {"root": "data", "layout": "clean"}])
def test_prepare_splits_excludes_links_to_test_images(data):
    save_images("data/keep.png", "data/test/1.png", "CBSD68/2.png", "Set5/3.png")
    Path("data/hard.png").hardlink_to("data/test/1.png")
    Path("data/soft.png").symlink_to("../CBSD68/2.png")
    Path("data/linked").symlink_to("../Set5")
    assert get_stems(prepare_splits(make_denoising_config(**data)).training) == ["keep"]


def test_validate_selects_best_weights_only_by_current_validation_images(tmp_path, monkeypatch):
    save_images("data/train/1.png", "data/test/2.png", "first/3.png", "second/4.png")
    weights = load_weights(STORED_DIRECTORY / "v1")
    metrics_logger = mock.Mock()
    monkeypatch.setattr(Validator, "make_comparison_image", lambda *_: make_random_image(8, 8))

    def validate(step, psnr, validation):
        monkeypatch.setattr(Validator, "compute_scores", lambda *_: {"psnr": psnr})
        config = make_denoising_config(Validation(validation, every=1), root="data", layout="clean")
        splits = prepare_splits(config.changed({"model": weights.config}))
        state = types.SimpleNamespace(
            step=step, average=None, get_inference_variables=lambda: weights.variables
        )
        assert TrainingCallbacks(tmp_path, splits, metrics_logger).validate(state) == {"psnr": psnr}
        path = tmp_path / "best_psnr.safetensors"
        return load_weights(path).notes["step"] if path.exists() else None

    assert validate(1, 40.0, None) is None
    assert validate(2, 30.0, "first") == 2
    assert validate(3, 29.0, "first") == 2
    assert validate(4, 20.0, "second") == 4


def test_prepare_splits_excludes_test_lmdb():
    for name in "train", "test":
        save_images(f"{name}.png")
        Path("data").mkdir(exist_ok=True)
        with lmdb.open(f"data/{name}.lmdb") as database, database.begin(write=True) as transaction:
            transaction.put(name.encode(), Path(f"{name}.png").read_bytes())
    splits = prepare_splits(make_denoising_config(targets="data"))
    assert (get_stems(splits.training), splits.validates_on_test) == (["train"], True)
    with pytest.raises(InputError, match="only test images"):
        prepare_splits(make_denoising_config(targets="data/test.lmdb"))


def test_make_test_predicate_detects_tfds_test_split():
    source = Data("builder")
    is_test_pair = make_test_predicate(source)
    for split, expected in {"train": False, "validation": False, "test": True}.items():
        image = ContainerImage(Path("builder/dataset_info.json").absolute(), f"{split}/0/hr", bytes)
        assert is_test_pair(ImagePair(f"{split}/0.png", (), image)) == expected
