"""Scores several methods at several noise levels, and writes their tables and figures."""

import collections
import dataclasses
import functools
import re
import unicodedata
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from jaxrestore.errors import format_suggestion, require
from jaxrestore.evaluation import published, result_files
from jaxrestore.evaluation.aggregation import aggregate_test_sets, make_method
from jaxrestore.evaluation.benchmark import run_evaluation
from jaxrestore.evaluation.options import ComparisonOptions, Run
from jaxrestore.evaluation.published import Method
from jaxrestore.evaluation.runner import ImageResult
from jaxrestore.evaluation.summary import ImageScores
from jaxrestore.evaluation.tables import Table
from jaxrestore.imaging.padding import round_up
from jaxrestore.io.files import atomic_write, save_figure
from jaxrestore.plugins import Metric

if TYPE_CHECKING:
    from jaxrestore.inference.restorer import Restorer

_COST_IMAGE_SIZE = 256
"""The papers count the FLOPs for a square image of this size."""


def _measure_costs(restorer: "Restorer", include_time: bool) -> dict[str, float]:
    """Returns the cost fields of `Method`."""
    from jaxrestore.analysis.flops import count_flops, count_params
    from jaxrestore.analysis.measure import time_calls

    config = restorer.weights.config
    plan = restorer.plan_inference(_COST_IMAGE_SIZE, _COST_IMAGE_SIZE)
    if plan.mode == "colour transfer":
        network_size = plan.tile[0]
    else:
        network_size = round_up(_COST_IMAGE_SIZE, config.multiple)
    costs = {
        "params": count_params(config) / 1e6,
        "flops": count_flops(config, 1, network_size, network_size) / 1e9,
    }
    if include_time:
        shape = _COST_IMAGE_SIZE, _COST_IMAGE_SIZE, config.in_channels
        image = np.random.default_rng(0).random(shape, np.float32)
        costs["seconds"] = time_calls(lambda: restorer.run_network(image)).median
    return costs


class _FigureCollector:
    """Keeps the results of the images that --show names, or else those of the first image.

    Of the runs that share a name, it keeps only the first.
    """

    def __init__(self, requested_names: tuple[str, ...]) -> None:
        self._requested_names = requested_names
        # Maps each path, file name and stem, and "", to the first pair that has it.
        self._pair_name_by_alias: dict[str, str] = {}
        self.results: dict[str, dict[str, ImageResult]] = collections.defaultdict(dict)

    def add_result(self, run: Run, result: ImageResult) -> None:
        if run.repeat_index > 0:
            return
        name, sigma = result.pair.name, run.options.sigma
        for alias in ("", name, PurePath(name).name, PurePath(name).stem):
            for form in ("NFC", "NFD"):
                self._pair_name_by_alias.setdefault(unicodedata.normalize(form, alias), name)
        if name in map(self._pair_name_by_alias.get, self._requested_names or ("",)):
            title = name if sigma is None else f"{name}, sigma {sigma:g}"
            caption = f"{run.name} (run 1 of {run.repeat_count})"
            self.results[title][caption if run.repeat_count > 1 else run.name] = result

    def check_requested_names(self) -> None:
        for name in self._requested_names:
            require(
                name in self._pair_name_by_alias,
                f"--show {name} matches no image;"
                f" {format_suggestion(name, self._pair_name_by_alias)}",
            )


def _format_run_label(run: Run) -> str:
    """Returns a label that is unique among the runs, such as "ours #2 sigma 25"."""
    label = f"{run.name} #{run.repeat_index + 1}" if run.repeat_count > 1 else run.name
    return label if run.options.sigma is None else f"{label} sigma {run.options.sigma:g}"


def _make_table(options: ComparisonOptions, measured: list[Method]) -> Table:
    columns = list(dict.fromkeys(column for method in measured for column in method.scores))
    columns.sort(key=lambda column: column.test_set.partition(" ")[0])
    published_methods = [
        method
        for method in published.list_methods(options.benchmark)
        if (options.published or method.name in published.AUTHORS_METHODS)
        and method.scores.keys() & columns
    ]
    if options.published and options.benchmark == "gaussian":
        # The published table has only PSNR, in nine columns.
        columns = [column for column in columns if column.metric != "ssim"]
    metrics = Metric.parse_list(options.metrics)
    lower_is_better = [metric.kind for metric in metrics if not metric.higher_is_better]
    return Table([*published_methods, *measured], columns, lower_is_better)


def _write_tables_and_figures(
    options: ComparisonOptions, table: Table, collector: _FigureCollector
) -> None:
    for path in options.table:
        with atomic_write(path) as partial_path:
            partial_path.write_text(table.format_file(path.suffix), "utf-8", "backslashreplace")
    if options.figure or options.plot:
        from jaxrestore.evaluation import figures  # Imports Matplotlib.

        if options.figure:
            save_figure(figures.draw_comparison(collector.results, options.zoom), options.figure)
        if options.plot:
            save_figure(figures.plot_scores_against_cost(table, options.cost), options.plot)


def compare_methods(options: ComparisonOptions) -> str:
    """Scores every run, writes the requested files, and returns the table in Markdown.

    Runs that share a name become one row of the table.

    Raises:
        InputError: If a run cannot be scored, or a file would replace an input or another result.
    """
    csv_path, runs = result_files.resolve_csv_path(options), options.list_runs()
    paths = [options.json, csv_path, *options.table, options.figure, options.plot]
    for path, count in collections.Counter(path.resolve() for path in paths if path).items():
        require(count == 1, f"two results would both be written to {path}; expected separate files")
    result_files.check_result_paths([run.options for run in runs], paths)
    has_several_runs = len(runs) > 1
    needs_costs = has_several_runs or options.table or options.plot or options.published
    costs_by_name: dict[str, dict[int, dict[str, float]]] = {run.name: {} for run in runs}
    summaries, rows, collector = [], list[ImageScores](), _FigureCollector(options.show)
    for number, run in enumerate(runs, 1):
        label, run_options = _format_run_label(run) if has_several_runs else None, run.options
        if label and options.sheets:
            directory = options.sheets / re.sub(r"\W+", "-", f"{number} {label}")
            run_options = run_options.changed({"sheets": directory})
        on_result = functools.partial(collector.add_result, run)
        summary, run_rows, restorer = run_evaluation(run_options, on_result=on_result)
        collector.check_requested_names()
        costs = costs_by_name[run.name]
        if restorer and needs_costs and run.repeat_index not in costs:
            costs[run.repeat_index] = _measure_costs(restorer, options.cost == "time")
        summaries.append({"method": run.name} | summary)
        rows += [dataclasses.replace(row, run=label) for row in run_rows]
    methods, method_reports = [], []
    for name, costs in costs_by_name.items():
        named_summaries = [summary for summary in summaries if summary["method"] == name]
        aggregates = aggregate_test_sets(named_summaries, list(rows[0].scores))
        methods.append(make_method(name, options.benchmark, aggregates, list(costs.values())))
        method_reports.append({"method": name, "sets": aggregates})
    report = {"results": summaries} if has_several_runs else summaries[0]
    if any(run.repeat_count > 1 for run in runs):
        report["methods"] = method_reports
    result_files.write_scores(options.json, report, csv_path, rows)
    table = _make_table(options, methods)
    _write_tables_and_figures(options, table, collector)
    return table.to_markdown()
