"""Trains the rows of the papers' ablation tables, and prints their scores beside the papers'.

    python -m experiments.ablations list    eamamba-8 --workdir runs --data DFWB
    python -m experiments.ablations train   eamamba-8 --workdir runs --data DFWB [--row N] [FLAGS]
    python -m experiments.ablations collect eamamba-8 --workdir runs --data Urban100

`list` prints one training command for each row, for a job queue. `train` runs those commands one
after another, and resumes interrupted runs. Both pass FLAGS to `jaxrestore train`.
"""

import argparse
import itertools
import math
import re
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.ablation_tables import REDUCED_VARIANTS, TABLES, Variant
from jaxrestore import cli
from jaxrestore.config import load_config
from jaxrestore.evaluation import published
from jaxrestore.evaluation.options import Benchmark, EvaluationOptions
from jaxrestore.evaluation.tables import format_markdown_table

_BENCHMARK_BY_CONFIG: dict[str, Benchmark] = {
    "sidd": "sidd",
    "gaussian": "gaussian",
    "uieb": "uieb",
    "gopro": "gopro",
    "reside_its": "sots",
    "realsr_x4": "realsr",
}
_REDUCED_SEEDS = [1, 2]
_FLOPS_INPUT_SHAPE = (1, 256, 256)
_HEADINGS = ["Row", "M / G", "Paper's", "Step", "PSNR", "SSIM", "Paper's PSNR", "Not comparable"]


def _drop_overridden_flags(arguments: Sequence[str]) -> list[str]:
    """Keeps the last use of each flag, because `train` rejects repetitions except of --plugin."""
    arguments_by_key: dict[str, list[str]] = {}
    key = ""
    for argument in arguments:
        if argument.startswith("--"):
            flag = argument.partition("=")[0].replace("_", "-")
            key = re.sub(r"(^--|\.)no-", r"\1", flag)  # --a.no-b and --a.b set the same field.
            if key != "--plugin":
                arguments_by_key.pop(key, None)
        arguments_by_key.setdefault(key, []).append(argument)
    return list(itertools.chain.from_iterable(arguments_by_key.values()))


def _make_training_flags(config_name: str, variant: Variant, *overrides: str) -> list[str]:
    return _drop_overridden_flags(["--config", config_name, *variant.flags.split(), *overrides])


def _get_workdir(options: argparse.Namespace, variant: Variant, seed: int | None) -> Path:
    group = "reduced" if options.reduced else options.config_name
    run_name = variant.name if seed is None else f"{variant.name}-seed{seed}"
    return Path(options.workdir, options.table, group, run_name)


def make_evaluation_options(
    options: argparse.Namespace, model: str, json_path: Path | None = None
) -> EvaluationOptions:
    """Returns the options that score `model` on the benchmark of `options.config_name`."""
    benchmark = _BENCHMARK_BY_CONFIG[options.config_name]
    return EvaluationOptions(
        benchmark,
        options.data,
        model=model,
        subset="indoor" if benchmark == "sots" else None,
        sigma=options.sigma if benchmark == "gaussian" else None,
        scale=load_config(options.config_name).data.scale,
        json=json_path,
    )


def _score_run(options: argparse.Namespace, workdir: Path) -> dict[str, Any]:
    """Returns the run's scores on the first test set, and its `step`. Writes scores.json."""
    from jaxrestore.evaluation.benchmark import evaluate_benchmark

    evaluation = make_evaluation_options(options, str(workdir), workdir / "scores.json")
    summary = evaluate_benchmark(evaluation)
    return {**summary["sets"][0], "step": summary["weights"]["step"]}


def _format_model_size(million_params: float | None, gigaflops: float | None) -> str:
    return "-" if million_params is None else f"{million_params:.4g} / {gigaflops:.4g}"


def _format_mean_score(runs: list[dict[str, Any]], metric: str) -> str:
    """Returns the mean, followed by each run's score if there are several runs."""
    scores = [run[metric] or math.nan for run in runs]
    listing = ", ".join(f"{score:.3f}" for score in scores)
    return listing if len(scores) == 1 else f"{statistics.fmean(scores):.3f} ({listing})"


def _collect_variant(options: argparse.Namespace, variant: Variant) -> list[str]:
    """Scores the variant's runs, and returns its cells under `_HEADINGS`."""
    from jaxrestore.analysis.flops import count_flops, count_params
    from jaxrestore.weights.locate import WEIGHTS_FILE, load_weights

    config = cli.parse_config(_make_training_flags(options.config_name, variant), "train", "")
    workdirs = [_get_workdir(options, variant, seed) for seed in options.seeds]
    trained_workdirs = [workdir for workdir in workdirs if (workdir / WEIGHTS_FILE).exists()]
    model = load_weights(trained_workdirs[0]).config if trained_workdirs else config.model
    paper_row = published.load_table(options.table).get(
        variant.paper_label or "", published.Method(variant.name, {})
    )
    gigaflops = count_flops(model, *_FLOPS_INPUT_SHAPE) / 1e9
    cells = [
        variant.name,
        _format_model_size(count_params(model) / 1e6, gigaflops),
        _format_model_size(paper_row.params, paper_row.flops),
    ]
    if not trained_workdirs:
        return [*cells, "not trained", "-", "-", "-", ""]

    runs = [_score_run(options, workdir) for workdir in trained_workdirs]
    min_step = min(run["step"] for run in runs)
    cells += [str(min_step), _format_mean_score(runs, "psnr"), _format_mean_score(runs, "ssim")]
    benchmark = _BENCHMARK_BY_CONFIG[options.config_name]
    column = published.Column(benchmark, runs[0].get("paper_set", "-"), "psnr")
    if column not in paper_row.scores:
        return [*cells, "-", ""]

    caveats = list(runs[0].get("not_comparable", []))
    if min_step < config.steps:
        caveats.append("a shorter run")
    if model != config.model or options.reduced:
        caveats.append("another network")
    return [*cells, str(paper_row.scores[column]), "; ".join(caveats)]


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("action", choices=("list", "train", "collect"))
    add("table", choices=TABLES)
    add("--workdir", type=Path, default=Path("runs"), help="the parent of all run directories")
    add("--data", type=Path, required=True, help="the training set, or for collect the test set")
    add(
        "--recipe",
        dest="config_name",
        choices=_BENCHMARK_BY_CONFIG,
        help="the config to train the rows with, instead of the table's default",
    )
    add("--row", type=int, help="select only the row with this index, counted from 0")
    add("--sigma", type=float, default=25, help="the noise level at which denoisers are scored")
    add("--reduced", action="store_true", help="use small networks and short runs, for a CPU")
    add("--seeds", type=int, nargs="+", help="by default the config's seed, or 1 2 with --reduced")
    return parser


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the options, with the selected `variants` and the unparsed `training_flags`.

    Raises:
        SystemExit: If `argv` is invalid.
    """
    parser = _make_parser()
    options, training_flags = parser.parse_known_args(argv)
    default_config_name, variants = TABLES[options.table]
    if options.reduced:
        if options.table not in REDUCED_VARIANTS:
            parser.error(f"--reduced needs {' or '.join(REDUCED_VARIANTS)}, got {options.table}")
        if options.config_name:
            parser.error(f"--reduced cannot be combined with --recipe {options.config_name}")
        variants = REDUCED_VARIANTS[options.table]
    if options.row is not None:
        if not 0 <= options.row < len(variants):
            parser.error(f"--row must be 0 to {len(variants) - 1}, got {options.row}")
        variants = [variants[options.row]]
    if training_flags and options.action == "collect":
        parser.error(f"collect takes no training flags, got {shlex.join(training_flags)}")
    options.variants, options.training_flags = variants, training_flags
    options.config_name = options.config_name or default_config_name
    options.seeds = options.seeds or (_REDUCED_SEEDS if options.reduced else [None])
    return options


def main(argv: Sequence[str]) -> int:
    """Runs the action. Returns 0, or the exit code of the first training run that fails."""
    options = parse_arguments(argv)
    if options.action == "collect":
        rows = [_collect_variant(options, variant) for variant in options.variants]
        print(format_markdown_table([_HEADINGS, *rows]))
        return 0
    for seed, variant in itertools.product(options.seeds, options.variants):
        overrides = [] if seed is None else ["--seed", str(seed)]
        overrides += ["--data.root", str(options.data)]
        overrides += ["--workdir", str(_get_workdir(options, variant, seed))]
        overrides += options.training_flags
        flags = _make_training_flags(options.config_name, variant, *overrides)
        if options.action == "list":
            print(shlex.join(["python", "-m", "jaxrestore.train", *flags]))
        elif exit_code := subprocess.call([sys.executable, "-m", "jaxrestore.train", *flags]):
            return exit_code
    return 0


if __name__ == "__main__":
    cli.run_command(main)
