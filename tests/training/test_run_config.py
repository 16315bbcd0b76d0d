"""Tests that a workdir is tied to one config, dataset and initial model."""

import json
import os
import shutil

import pytest

from jaxrestore.config import load_config
from jaxrestore.errors import InputError
from jaxrestore.io import image_reader
from jaxrestore.training import trainer
from tests.helpers import PHOTO_PATH, STORED_DIRECTORY, save_image
from tests.training.runs import CONFIG_PATH, WITHOUT_BLOCKS, train_in_process

pytestmark = pytest.mark.slow


def test_resume_lists_changed_fields_and_dataset(workdir_copy, tmp_path):
    with pytest.raises(InputError, match=r"optimizer\.lr: 0.003 -> 0.5"):
        train_in_process(workdir_copy, "--optimizer.lr", 0.5)
    with pytest.raises(InputError, match="task: denoise -> deblur"):
        train_in_process(workdir_copy, "--task", "deblur")
    root = shutil.copytree(PHOTO_PATH.parent.parent, tmp_path / "larger")
    save_image(root / "train/new.png", image_reader.read_image(PHOTO_PATH).pixels[:32, :32])
    with pytest.raises(InputError, match=r"dataset\.pairs: 3 -> 4"):
        train_in_process(workdir_copy, "--data.root", root)


@pytest.mark.usefixtures("stub_step")
def test_resume_rejects_changed_pixels_with_same_file_signature(tmp_path):
    image = image_reader.read_image(PHOTO_PATH).pixels[:64, :64].copy()
    path, workdir = save_image(tmp_path / "data/a.bmp", image), tmp_path / "run"
    flags = *WITHOUT_BLOCKS, "--data.root", path.parent, "--steps", 1
    assert train_in_process(workdir, *flags) == 0
    record, status = (workdir / "config.json").read_text(), path.stat()
    image[40, 40] ^= 1
    os.utime(save_image(path, image), ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match="digest of their content"):
        train_in_process(workdir, *flags)
    assert (workdir / "config.json").read_text() == record


def test_train_rejects_weights_without_checkpoints(workdir_copy):
    shutil.rmtree(workdir_copy / "checkpoints")
    with pytest.raises(InputError, match=r"no checkpoint.*another --workdir"):
        train_in_process(workdir_copy)


def test_train_rejects_best_weights_of_different_run(workdir_copy):
    shutil.rmtree(workdir_copy / "checkpoints")
    (workdir_copy / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"no checkpoint.*another --workdir"):
        train_in_process(workdir_copy, "--seed", 1)


def test_resume_rejects_init_from_that_would_be_ignored(workdir_copy):
    record = (workdir_copy / "config.json").read_text()
    with pytest.raises(InputError, match="started from random weights"):
        train_in_process(workdir_copy, "--init-from", STORED_DIRECTORY / "v1")
    assert (workdir_copy / "config.json").read_text() == record


def test_main_rejects_model_flags_with_init_from(tmp_path):
    with pytest.raises(InputError, match="leave out the --model flags"):
        train_in_process(tmp_path, "--init-from", STORED_DIRECTORY / "v1", "--model.width", 32)


@pytest.mark.usefixtures("stub_step")
def test_resume_accepts_same_or_omitted_init_from(tmp_path):
    source = STORED_DIRECTORY / "v1"
    for flags in ("--init-from", source), ("--init-from", source), ():
        assert train_in_process(tmp_path, "--steps", 1, *flags) == 0
    config = load_config(CONFIG_PATH).changed({"workdir": tmp_path, "steps": 1})
    assert trainer.train(config.changed({"init_from": source})) == 0  # A Path, not a string.
    assert json.loads((tmp_path / "config.json").read_text())["config"]["init_from"] == str(source)
