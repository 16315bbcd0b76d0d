"""Tests of complete runs that start from pretrained weights."""

import json
import shutil

import numpy as np
import pytest

from jaxrestore import cli
from jaxrestore.errors import InputError
from jaxrestore.training import trainer
from jaxrestore.weights.locate import load_weights
from tests.helpers import STORED_DIRECTORY, read_metric_rows
from tests.training.runs import WITHOUT_BLOCKS, assert_runs_equal, make_arguments, train_in_process

pytestmark = pytest.mark.slow

SOURCE = STORED_DIRECTORY / "v1"
FOUR_STEPS = "--steps", 4, "--crop", 16, "--batch", 4, "--checkpoint-every", 2


def delete_last_checkpoint(workdir):
    shutil.rmtree(workdir / "checkpoints/4")
    (workdir / "best_psnr.safetensors").unlink()


def test_train_loads_partially_freezes_and_resumes(tmp_path, info_log):
    source = shutil.copy(SOURCE / "model.safetensors", tmp_path)
    flags = *FOUR_STEPS, *WITHOUT_BLOCKS, "--init-from", source, "--init-partial"
    flags += "--freeze", "*", "!output"
    workdir = tmp_path / "run"
    assert train_in_process(workdir, *flags) == 0
    assert "latent.*" in next(line for line in info_log.messages if line.startswith("Left out"))
    assert "patch_embed.*" in next(line for line in info_log.messages if line.startswith("Frozen"))
    initial, final = load_weights(source).state_dict(), load_weights(workdir).state_dict()
    changed_keys = [key for key in final if not np.array_equal(final[key], initial[key])]
    assert changed_keys == ["output.weight"]
    rows = read_metric_rows(workdir)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    gain = rows[-1]["val_psnr"] - rows[0]["val_psnr"]
    summary = f"Gain over the initial weights: {gain:+.2f} dB"
    assert gain != 0
    assert summary in info_log.text

    info_log.clear()
    resumed_workdir = shutil.copytree(workdir, tmp_path / "resumed")
    delete_last_checkpoint(resumed_workdir)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"freeze: \['\*', '!output'\] -> \['\*', '!output', "):
        train_in_process(resumed_workdir, *flags, "!patch_embed")
    assert train_in_process(resumed_workdir, *flags) == 0
    assert_runs_equal(resumed_workdir, workdir)
    assert "Step 0:" not in info_log.text
    assert summary in info_log.text
    assert json.loads((resumed_workdir / "config.json").read_text())["config"]["init_partial"]


@pytest.mark.usefixtures("stub_step")
def test_train_logs_step_0_once_with_keys_of_other_rows(tmp_path):
    arguments = make_arguments(tmp_path, *FOUR_STEPS, "--init-from", SOURCE)
    config = cli.parse_config(arguments, "train", "")

    def interrupt_at_step_1(row):
        assert isinstance(row["loss"], float)
        if row["step"] == 1:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        trainer.train(config, interrupt_at_step_1)
    assert trainer.train(config) == 0
    first_row, *later_rows = read_metric_rows(tmp_path)
    assert [row["step"] for row in later_rows] == [1, 2, 3, 4]
    assert first_row.keys() >= later_rows[-1].keys()
    assert (first_row["step"], first_row["loss"]) == (0, None)
    assert first_row["val_psnr"] == later_rows[-1]["val_psnr"]  # The stub changes no weights.


@pytest.mark.usefixtures("stub_step")
def test_train_omits_gain_after_validation_images_change(tmp_path, info_log):
    flags = *FOUR_STEPS, "--init-from", SOURCE
    assert train_in_process(tmp_path, *flags) == 0
    assert "Gain over the initial weights: +0.00 dB" in info_log.text
    info_log.clear()
    delete_last_checkpoint(tmp_path)
    assert train_in_process(tmp_path, *flags, "--validation.noise", 5) == 0
    assert "Finished" in info_log.text
    assert "initial weights" not in info_log.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--init-partial"], "init_partial requires a model"),
        (["--init-from", SOURCE, "--freeze", "latent.1"], "'latent.1' matches no tensor"),
    ],
)
def test_train_rejects_invalid_option_before_recording_config(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train_in_process(tmp_path, *flags)
    assert not (tmp_path / "config.json").exists()
