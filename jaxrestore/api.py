"""Training and evaluation as functions, which run the same code as the commands."""

import os
import signal
from typing import Any

from jaxrestore.config import Config
from jaxrestore.errors import require
from jaxrestore.evaluation.options import Benchmark, EvaluationOptions
from jaxrestore.inference.restorer import Restorer, load
from jaxrestore.training.metrics_logger import RowCallback
from jaxrestore.training.signals import SIGNAL_EXIT_CODE_BASE


def fit(config: Config, on_row: RowCallback | None = None) -> Restorer:
    """Trains in `config.workdir`, or resumes the run there, and returns the trained model.

    Args:
        on_row: Called in process 0 with each row of metrics.jsonl after it is written.

    Raises:
        InputError: If the config, the dataset or the workdir cannot be used, or the run diverges.
        KeyboardInterrupt: After SIGINT, when the checkpoint has been saved.
        SystemExit: After SIGTERM, when the checkpoint has been saved.
    """
    from jaxrestore.training.trainer import train  # Orbax is slow to import.

    require(isinstance(config, Config), f"expected a Config, got {config!r}; see load_config")
    exit_code = train(config, on_row)
    if exit_code == SIGNAL_EXIT_CODE_BASE + signal.SIGINT:
        raise KeyboardInterrupt
    if exit_code:
        raise SystemExit(exit_code)
    return load(config.workdir or "")


def score(
    model: Restorer | str | os.PathLike[str] | None, benchmark: Benchmark, **options: Any
) -> dict[str, Any]:
    """Evaluates `model` on `benchmark`, and returns the report that `evaluate --json` writes.

    Args:
        model: A restorer or anything that `load` accepts, or None with the option `outputs`.
        **options: The other options of the `evaluate` command, such as `data`.

    Raises:
        InputError: If an option is invalid, or the model or the dataset cannot be read.
    """
    from jaxrestore.evaluation.benchmark import evaluate_benchmark

    require(
        "submission" not in options,
        "score does not accept submission, which has no scores; use the evaluate command",
    )
    fields = options | {"benchmark": benchmark}
    if isinstance(model, Restorer):
        fields["model"], weights = "a loaded model", model.weights
    else:
        fields["model"], weights = model and os.fspath(model), None
    return evaluate_benchmark(EvaluationOptions.from_dict(fields), weights)
