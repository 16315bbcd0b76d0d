"""The measurements behind the `benchmark`, `gpu_check` and `machine_code` commands."""

from typing import Any

type Row = dict[str, Any]
"""One result, which is written as a JSON object."""
