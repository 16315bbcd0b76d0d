"""Migrations of the workdirs that earlier releases wrote.

A `record` is the parsed content of a workdir's config.json.
"""

import json
from typing import Any

from jaxrestore.config import Config, get_max_ema_decay
from jaxrestore.io.files import to_json


def _set_defaults(fields: dict[str, Any], defaults: dict[str, Any]) -> None:
    for name, default in defaults.items():
        value = fields.setdefault(name, default)
        if isinstance(value, dict) and isinstance(default, dict):
            _set_defaults(value, default)


def add_missing_config_fields(record: dict[str, Any]) -> None:
    """Sets each field that is newer than `record` to its default, which the run has been using.

    The model is left unchanged, because its fields depend on the architecture.
    """
    defaults = json.loads(to_json(Config().as_dict()))
    del defaults["model"]
    _set_defaults(record["config"], defaults)


def add_missing_code_digests(record: dict[str, Any]) -> None:
    """Gives a `record` that predates code digests an empty set of them, which any code matches."""
    record.setdefault("code", {})


def restore_recorded_ema_decay(config: Config, record: dict[str, Any]) -> Config:
    """Returns `config` with the recorded EMA decay, if that exceeds the automatic limit.

    A short run that started before the limit existed therefore resumes with the same command.
    """
    recorded_decay = record["config"]["optimizer"]["ema"]
    max_decay = get_max_ema_decay(config.steps)
    is_limited = config.optimizer.ema == max_decay
    if is_limited and isinstance(recorded_decay, float) and recorded_decay > max_decay:
        return config.changed({"optimizer.ema": recorded_decay})
    return config


def add_validation_digest(notes: dict[str, Any], current_digest: str) -> None:
    """Attributes the scores in `notes` that predate validation digests to the current images."""
    notes.setdefault("training", {}).setdefault("validation", current_digest)
