"""Combines the runs that share a name into one row, with means and standard deviations."""

import collections
import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrestore.evaluation.published import Column, Method

logger = logging.getLogger(__name__)


def _compute_statistics(values: Sequence[Any]) -> tuple[float | None, float | None]:
    """Returns the mean and the sample standard deviation. Either is None if it is undefined."""
    # Skipping a run without a score would leave a mean over fewer runs than the table states.
    if None in values or math.isnan(mean := sum(values) / len(values)):
        return None, None
    return mean, statistics.stdev(values) if len(values) > 1 and math.isfinite(mean) else None


def aggregate_test_sets(
    summaries: Sequence[Mapping[str, Any]], metrics: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns the statistics of each test set, over the runs that scored it.

    Args:
        summaries: The JSON summaries of all runs with one name, at every sigma.
        metrics: The names of the scores to aggregate.

    Returns:
        For each test set: `set`, the count `runs`, and `mean` and `std` by metric. A set with
        published scores also has `paper_set`, and every run's reasons as `not_comparable`.
    """
    entries_by_set = collections.defaultdict(list)
    for summary in summaries:
        for entry in summary["sets"]:
            entries_by_set[entry["set"]].append(entry)
    aggregates = []
    for test_set, entries in entries_by_set.items():
        means, stds = {}, {}
        for metric in metrics:
            means[metric], stds[metric] = _compute_statistics([entry[metric] for entry in entries])
        aggregate = {"set": test_set, "runs": len(entries), "mean": means, "std": stds}
        if "paper_set" in entries[0]:
            reasons = (reason for entry in entries for reason in entry["not_comparable"])
            aggregate["paper_set"] = entries[0]["paper_set"]
            aggregate["not_comparable"] = list(dict.fromkeys(reasons))
        aggregates.append(aggregate)
    return aggregates


def _aggregate_costs(name: str, costs: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    if not costs:
        return {}
    sizes = sorted({(cost["params"], cost["flops"]) for cost in costs})
    if len(sizes) > 1:
        logger.warning(
            "The models named %s differ in size, so their row has no cost: %s",
            name,
            "; ".join(f"{params:g} M parameters and {flops:g} GFLOPs" for params, flops in sizes),
        )
        return {}
    combined = dict(costs[0])
    if "seconds" in combined:
        combined["seconds"] = statistics.fmean(cost["seconds"] for cost in costs)
    return combined


def make_method(
    name: str,
    benchmark: str,
    aggregates: Sequence[Mapping[str, Any]],
    costs: Sequence[Mapping[str, float]],
) -> Method:
    """Returns the table row of the runs named `name`. It omits the MSE, which the PSNR implies.

    Args:
        name: The name that the runs share.
        benchmark: The name of the protocol.
        aggregates: The result of `aggregate_test_sets`.
        costs: The `params`, `flops` and optionally `seconds` of each model among the runs.
    """
    method = Method(name, {}, **_aggregate_costs(name, costs))
    for aggregate in aggregates:
        for metric, mean in aggregate["mean"].items():
            if mean is None or metric == "mse":
                continue
            column = Column(benchmark, aggregate.get("paper_set", aggregate["set"]), metric)
            method.scores[column] = mean
            method.caveats[column] = aggregate.get("not_comparable", [])
            method.run_counts[column] = aggregate["runs"]
            if (std := aggregate["std"][metric]) is not None:
                method.stds[column] = std
    return method
