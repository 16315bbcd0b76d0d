"""Tests of corrupt, unwritable and incompatible checkpoints."""

import resource
import shutil

import pytest

from jaxrestore.config import load_config
from jaxrestore.errors import InputError
from jaxrestore.training.checkpoints import CheckpointStore
from jaxrestore.training.step import get_state_shapes
from tests.helpers import wait_for_process
from tests.training.runs import CONFIG_PATH, assert_runs_equal, start_trainer

MAX_FILE_BYTES = 12_000


def flip_bit_in_largest_file(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    path = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_train_recovers_from_corrupt_checkpoint_and_full_disk(finished_workdir, workdir_copy):
    flip_bit_in_largest_file(workdir_copy / "checkpoints/240")
    (workdir_copy / "metrics.jsonl").write_text("")  # It would exceed MAX_FILE_BYTES.
    flags = "--validation.every", 230, "--validation.best", "--checkpoint-every", 225
    process = start_trainer(workdir_copy, *flags)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
    output = wait_for_process(process, 1)
    for message in "IS CORRUPT", "FALLING BACK to step 220", "Earlier checkpoints are intact":
        assert message in output

    shutil.copy(finished_workdir / "metrics.jsonl", workdir_copy)
    assert "Resuming from step 220" in wait_for_process(start_trainer(workdir_copy))
    assert_runs_equal(workdir_copy, finished_workdir)


def test_load_latest_rejects_newer_format_version(format_1_workdir):
    path = format_1_workdir / "checkpoints/240/_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match="upgrade jaxrestore"):
        CheckpointStore(format_1_workdir).load_latest(get_state_shapes(load_config(CONFIG_PATH)))


def test_load_latest_raises_if_every_checkpoint_is_corrupt(format_1_workdir):
    (format_1_workdir / "checkpoints/240/_CHECKPOINT_METADATA").write_text("{")
    store = CheckpointStore(format_1_workdir)
    with pytest.raises(InputError, match=r"no checkpoint in .* can be read"):
        store.load_latest(get_state_shapes(load_config(CONFIG_PATH)))
    assert store.list_steps() == [240]
