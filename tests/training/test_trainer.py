"""Tests of complete runs: their outputs, interruptions and resumption."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest

from jaxrestore.errors import InputError
from jaxrestore.inference.value_range import compute_gain
from jaxrestore.io import image_reader
from jaxrestore.training.checkpoints import CheckpointStore
from jaxrestore.weights.locate import load_weights
from tests.helpers import PHOTO_PATH, read_metric_rows, run_module, save_image, wait_for_process
from tests.training.runs import (
    FIRST_STAGE_END,
    STEP_COUNT,
    WITHOUT_BLOCKS,
    assert_runs_close,
    assert_runs_equal,
    has_logged_step,
    make_arguments,
    start_trainer,
    train_in_process,
    wait_until,
)

pytestmark = pytest.mark.slow


def test_train_improves_psnr_and_writes_every_output(finished_workdir):
    rows = read_metric_rows(finished_workdir)
    assert [row["step"] for row in rows] == list(range(1, STEP_COUNT + 1))
    assert rows[-1]["val_psnr"] > rows[-1]["val_input_psnr"] + 3
    validated_rows = [row for row in rows if "val_psnr" in row]
    best_step = max(validated_rows, key=lambda row: row["val_psnr"])["step"]
    assert load_weights(finished_workdir / "best_psnr.safetensors").notes["step"] == best_step
    assert CheckpointStore(finished_workdir).list_steps() == sorted({100, 200, 220, 240, best_step})
    record = json.loads((finished_workdir / "config.json").read_text())
    assert record["versions"]["jax"] == jax.__version__
    events = b"".join(path.read_bytes() for path in (finished_workdir / "tensorboard").iterdir())
    assert all(tag in events for tag in (b"loss", b"val_psnr", b"input_output_target"))
    comparison = image_reader.read_image(finished_workdir / "comparison.png")
    assert comparison.pixels.shape == (32, 3 * 32 + 8, 3)


def test_train_resumes_bit_identically_after_signals(finished_workdir, tmp_path):
    def is_saving_step_40():
        return any(tmp_path.glob("checkpoints/40.orbax*")) or has_logged_step(tmp_path, 41)

    interruptions = [
        (signal.SIGKILL, is_saving_step_40, -9),
        (signal.SIGTERM, lambda: has_logged_step(tmp_path, 65), 143),
        (signal.SIGKILL, lambda: has_logged_step(tmp_path, FIRST_STAGE_END + 1), -9),
        (signal.SIGINT, lambda: has_logged_step(tmp_path, 165), 130),
    ]
    for signal_number, condition, exit_code in interruptions:
        process = start_trainer(tmp_path)
        wait_until(process, condition)
        process.send_signal(signal_number)
        output = wait_for_process(process, exit_code)
        if signal_number != signal.SIGKILL:
            last_step = read_metric_rows(tmp_path)[-1]["step"]
            assert f"saved at step {last_step}" in output
            assert CheckpointStore(tmp_path).list_steps()[-1] == last_step
    wait_for_process(start_trainer(tmp_path))
    assert_runs_equal(tmp_path, finished_workdir)


@pytest.mark.parametrize(
    ("flags", "env"),
    [((), {"JAX_ENABLE_X64": "1"}), (("--compute.no-kernels",), {"PYTHONPROFILEIMPORTTIME": "1"})],
    ids=["x64", "no kernels"],
)
def test_train_resumes_with_different_compute_settings(
    finished_workdir, workdir_copy, info_log, flags, env
):
    shutil.rmtree(workdir_copy / "checkpoints/240")
    output = wait_for_process(start_trainer(workdir_copy, *flags, env=env))
    assert "Resuming from step 220" in output
    assert "numba" not in output
    assert_runs_close(workdir_copy, finished_workdir)
    assert train_in_process(workdir_copy) == 0
    assert "already finished" in info_log.text


def test_train_exports_finished_run_despite_mutable_changes(
    finished_workdir, workdir_copy, tmp_path, info_log
):
    moved_root = shutil.copytree(PHOTO_PATH.parent.parent, tmp_path / "moved")
    (workdir_copy / "model.safetensors").unlink()
    assert train_in_process(workdir_copy, "--log-every", 7, "--data.root", moved_root) == 0
    assert "already finished" in info_log.text
    assert_runs_equal(workdir_copy, finished_workdir)


def test_train_names_pixels_per_pass_when_out_of_memory(tmp_path, replace_step):
    replace_step(lambda *_: jax.numpy.ones(1 << 46).block_until_ready())
    with pytest.raises(InputError, match="--pixels-per-pass"):
        train_in_process(tmp_path, *WITHOUT_BLOCKS)


def test_train_reports_unavailable_kernel_without_traceback(tmp_path):
    arguments = make_arguments(tmp_path, "--compute.scan", "cpu")
    output = run_module("jaxrestore.train", *arguments, env={"JAXSCAN_KERNELS": "off"}, exit_code=1)
    assert "error: implementation='cpu' cannot run: JAXSCAN_KERNELS is off" in output


@pytest.mark.usefixtures("stub_step")
def test_train_records_white_level_of_12_bit_images(tmp_path):
    image = image_reader.read_image(PHOTO_PATH).pixels[:32, :32].astype(np.uint16) * 16
    root = save_image(tmp_path / "data/a.png", image).parent
    workdir = tmp_path / "run"
    assert train_in_process(workdir, *WITHOUT_BLOCKS, "--data.root", root, "--steps", 1) == 0
    weights = load_weights(workdir)
    assert weights.white_level == 1 / 16
    assert compute_gain(image, weights, 1, False) == 1
    assert compute_gain(image // 4, weights, 1, False) == 4
