"""Reads and writes a workdir's config.json, which ties the workdir to one config and dataset."""

import contextlib
import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

from flax import traverse_util

from jaxrestore.config import Config
from jaxrestore.errors import InputError, require
from jaxrestore.io.files import to_json, write_json
from jaxrestore.training import migrations
from jaxrestore.training.code_digest import digest_components
from jaxrestore.training.workdir import CONFIG_FILE, check_no_foreign_files
from jaxrestore.weights.locate import WEIGHTS_FILE

type RunRecord = dict[str, Any]
"""The content of config.json, with the keys "config", "dataset", "code" and "versions"."""

_RECORD_KEYS = {"config", "dataset", "code", "versions"}
_RECORDED_PACKAGE_PATTERN = re.compile("jax|flax|optax|orbax|grain|numpy|numba")
_INITIALIZATION_KEYS = ("init_from", "init_partial")
"""Fields that apply only at the first start, and whose recorded values a resumed run retains."""
_RESUME_MUTABLE_KEYS = (
    *_INITIALIZATION_KEYS,
    *("workdir", "checkpoint_every", "keep_last", "keep_every", "log_every"),
    *("validation", "cluster", "pixels_per_pass", "allow_code_change", "data.allow_test_images"),
    *(f"compute.{name}" for name in ("scan", "remat", "kernels")),
    *(f"data.{name}" for name in ("root", "inputs", "targets", "cache", "use_cache", "threads")),
)
"""Fields that a resumed run may change. The training files are compared by their fingerprint."""


def read_run_config(workdir: Path) -> RunRecord | None:
    """Returns the migrated content of the config.json in `workdir`, or None if there is none.

    Raises:
        InputError: If jaxrestore did not write the file.
    """
    path = workdir / CONFIG_FILE
    if not path.exists():
        return None
    with contextlib.suppress(ValueError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and isinstance(record.get("config"), dict):
            migrations.add_missing_code_digests(record)
            migrations.add_missing_config_fields(record)
            if record.keys() == _RECORD_KEYS:
                return record
    raise InputError(
        f"{path} is not a jaxrestore run config: expected a JSON object with the keys 'config',"
        " 'dataset' and 'versions'; choose another --workdir"
    )


def _make_record(config: Config, fingerprint: dict[str, object]) -> RunRecord:
    versions = {
        distribution.name: distribution.version
        for distribution in importlib.metadata.distributions()
        if _RECORDED_PACKAGE_PATTERN.match(distribution.name)
    }
    record = {
        "config": config.as_dict(),
        "dataset": fingerprint,
        "code": digest_components(config),
        "versions": versions | {"python": platform.python_version()},
    }
    return dict(json.loads(to_json(record)))  # With the same types as a record that is read.


def _get_immutable_fields(record: RunRecord) -> dict[str, Any]:
    fields = traverse_util.flatten_dict(record["config"] | {"dataset": record["dataset"]}, sep=".")
    mutable_prefixes = tuple(f"{key}." for key in _RESUME_MUTABLE_KEYS)
    return {
        key: value for key, value in fields.items() if not f"{key}.".startswith(mutable_prefixes)
    }


def _list_changed_fields(previous: RunRecord, current: RunRecord) -> list[str]:
    """Compares the fields of `previous`, whose model and fingerprint may lack newer fields."""
    current_fields = _get_immutable_fields(current)
    return [
        f"  {key}: {value} -> {current_fields.get(key)}"
        for key, value in _get_immutable_fields(previous).items()
        if value != current_fields.get(key)
    ]


def _list_edited_components(previous: RunRecord, current: RunRecord) -> list[str]:
    return [
        label
        for label, digest in current["code"].items()
        if previous["code"].get(label, digest) != digest
    ]


def _check_can_resume(workdir: Path, previous: RunRecord, current: RunRecord) -> None:
    recorded_source, source = previous["config"]["init_from"], current["config"]["init_from"]
    require(
        source in (None, recorded_source),
        f"{workdir} holds a run that started from {recorded_source or 'random weights'}, so"
        f" --init-from {source} would be ignored; choose a new --workdir",
    )
    changed_fields = _list_changed_fields(previous, current)
    require(
        not changed_fields,
        "\n".join([f"{workdir} holds a run with a different config or dataset:", *changed_fields])
        + "\nRevert the changes to resume, or choose a new --workdir (with --init-from to keep the"
        " weights).",
    )
    edited_components = _list_edited_components(previous, current)
    require(
        current["config"]["allow_code_change"] or not edited_components,
        f"{workdir} holds a run that used different code for: {', '.join(edited_components)}."
        " Revert the edit, choose a new --workdir, or pass --allow-code-change to resume anyway",
    )


def _check_can_restart(workdir: Path, previous: RunRecord, current: RunRecord) -> None:
    """Checks a workdir that has a config.json but no checkpoint."""
    # A run that is killed before its first checkpoint can leave best weights, which are its own.
    is_different_run = bool(
        _list_changed_fields(previous, current) or _list_edited_components(previous, current)
    )
    has_foreign_best_weights = is_different_run and any(workdir.glob("best_*.safetensors"))
    require(
        not (has_foreign_best_weights or (workdir / WEIGHTS_FILE).exists()),
        f"{workdir} has a trained model but no checkpoint to resume from; choose another --workdir",
    )


def write_run_config(
    workdir: Path, config: Config, fingerprint: dict[str, object], is_resuming: bool
) -> None:
    """Checks that the run may start in `workdir`, and writes its config.json.

    Args:
        fingerprint: The result of `Splits.compute_fingerprint`.
        is_resuming: Whether `workdir` has a checkpoint.

    Raises:
        InputError: If a resumed run has a different config, dataset or plugin code, or if a new
            run would overwrite files that are not its own.
    """
    previous, current = read_run_config(workdir), _make_record(config, fingerprint)
    if previous is None:
        require(
            not is_resuming,
            f"{workdir} has checkpoints but no {CONFIG_FILE}; restore that file to resume",
        )
        check_no_foreign_files(workdir)
    elif is_resuming:
        _check_can_resume(workdir, previous, current)
        current["config"] |= {key: previous["config"][key] for key in _INITIALIZATION_KEYS}
    else:
        _check_can_restart(workdir, previous, current)
    write_json(workdir / CONFIG_FILE, current)
