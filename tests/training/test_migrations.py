"""Tests that the workdirs of earlier releases still load and resume."""

import json

import numpy as np
import pytest

import jaxrestore
from jaxrestore.io import image_reader
from jaxrestore.training import migrations
from jaxrestore.training.run_config import read_run_config
from tests.errors import compute_relative_error
from tests.helpers import PHOTO_PATH, STORED_DIRECTORY
from tests.training.runs import WITHOUT_BLOCKS, load_weight_vector, train_in_process

FORMAT_1_RUN = STORED_DIRECTORY / "v1"


@pytest.mark.slow
def test_load_reproduces_output_of_format_1_weights():
    image = image_reader.read_image(PHOTO_PATH).pixels[:16, :24] / np.float32(255)
    output = jaxrestore.load(FORMAT_1_RUN)(image, clip=False)
    assert compute_relative_error(output, np.load(FORMAT_1_RUN / "output.npy")) < 1e-5


def test_train_exports_weights_of_format_1_checkpoint(format_1_workdir):
    (format_1_workdir / "model.safetensors").unlink()
    assert train_in_process(format_1_workdir) == 0
    np.testing.assert_array_equal(
        load_weight_vector(format_1_workdir), load_weight_vector(FORMAT_1_RUN)
    )


def test_read_run_config_adds_missing_fields_and_keeps_recorded_ones():
    stored_config = json.loads((FORMAT_1_RUN / "config.json").read_text())["config"]
    assert "shake" not in stored_config["data"]["degradation"]
    record = read_run_config(FORMAT_1_RUN)
    assert record["code"] == {}
    degradation = record["config"]["data"]["degradation"]
    assert (degradation["shake"], degradation["noise"]) == (None, [25, 25])
    assert record["config"]["model"] == stored_config["model"]


@pytest.mark.usefixtures("stub_step")
def test_restore_recorded_ema_decay_lets_short_run_resume(tmp_path):
    assert train_in_process(tmp_path, *WITHOUT_BLOCKS, "--steps", 1, "--optimizer.ema", 0.999) == 0
    assert train_in_process(tmp_path, *WITHOUT_BLOCKS, "--steps", 1) == 0
    assert read_run_config(tmp_path)["config"]["optimizer"]["ema"] == 0.999


@pytest.mark.parametrize(
    ("notes", "expected_digest"),
    [({}, "current"), ({"training": {}}, "current"), ({"training": {"validation": "old"}}, "old")],
)
def test_add_validation_digest_sets_only_missing_digest(notes, expected_digest):
    migrations.add_validation_digest(notes, "current")
    assert notes["training"]["validation"] == expected_digest
