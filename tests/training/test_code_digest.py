"""Tests that a run resumes only with the plugin code that it started with."""

import json
import sys
from pathlib import Path

import pytest

from jaxrestore.config import load_config, registry
from jaxrestore.errors import InputError
from jaxrestore.models import scan_orders
from jaxrestore.training.run_config import write_run_config

PROGRAM_DIRECTORY = Path(__file__).parent / "programs"


@pytest.fixture
def start_run(tmp_path, monkeypatch):
    """Returns a function that records a run after replacing `old` by `new` in the plugin."""
    monkeypatch.setattr(scan_orders, "_CURVES", dict(scan_orders._CURVES))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    registered = dict(registry._ENTRIES)

    def start(old="", new="", is_resuming=True, **changes):
        # Each start has its own directory, so the digest cannot depend on the file's path.
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        directory.mkdir()
        for name in "digest_helper.py", "digest_plugin.py":
            text = (PROGRAM_DIRECTORY / name).read_text()
            (directory / name).write_text(text.replace(old, new))
        sys.modules.pop("digest_helper", None)
        monkeypatch.setattr(registry, "_ENTRIES", dict(registered))
        config = load_config(directory / "digest_plugin.py").changed(changes)
        write_run_config(tmp_path, config, {}, is_resuming)
        return json.loads((tmp_path / "config.json").read_text())["code"]

    return start


@pytest.mark.parametrize(
    ("old", "new", "label"),
    [
        ("output - target", "output + target", "loss digest_loss"),
        ("sum(FACTORS)", "max(FACTORS)", "loss digest_loss"),
        ("[0.5]", "[0.6]", "loss digest_loss"),
        ("0.25", "0", "loss digest_loss"),
        ("return 2", "return 3", "loss digest_loss"),
        ("silu=True", "silu=False", "channel mixer digest_mixer"),
        ("rows + columns", "rows - columns", "scan order digest_order"),
    ],
)
def test_write_run_config_rejects_code_change_unless_allowed(start_run, old, new, label):
    original = start_run(is_resuming=False)
    with pytest.raises(InputError, match=f"different code for: {label}\\. .*--allow-code-change"):
        start_run(old, new)
    changed = start_run(old, new, allow_code_change=True)
    assert changed != original
    assert start_run(old, new) == changed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Comment.", "Edited."),
        ("Docstring.", "Edited."),
        ("output - target", "\n(output)-target\n"),
        ("log_every=50", "log_every=5"),
        ("import Config", "import Config, Stage"),
        ("return 5", "return 6"),
        ("return 7", "return 8"),
    ],
)
def test_digest_components_ignores_edit_outside_training_code(start_run, old, new):
    assert start_run(is_resuming=False) == start_run(old, new)


def test_write_run_config_adds_digests_to_record_without_them(start_run, tmp_path):
    digests = start_run(is_resuming=False)
    record = json.loads((tmp_path / "config.json").read_text())
    del record["code"], record["config"]["allow_code_change"]
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert start_run() == digests
