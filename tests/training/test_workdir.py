"""Tests that a run overwrites neither the user's files nor another run's."""

import pytest

from jaxrestore.errors import InputError
from tests.training.runs import WITHOUT_BLOCKS, train_in_process


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("comparison.png", "mine"),
        ("validation_inputs.txt", "mine"),
        ("config.json", '{"dataset": "mine"}'),
        ("config.json", '{"config": {}}'),
        ("config.json", "// not JSON"),
    ],
)
def test_train_rejects_workdir_with_foreign_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*another --workdir"):
        train_in_process(tmp_path)
    assert (tmp_path / name).read_text() == text


def test_lock_workdir_rejects_second_trainer(tmp_path, replace_step):
    replace_step(lambda *_: train_in_process(tmp_path, *WITHOUT_BLOCKS))
    with pytest.raises(InputError, match="another trainer is running"):
        train_in_process(tmp_path, *WITHOUT_BLOCKS)
