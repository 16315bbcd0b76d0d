"""The papers' tables, which are stored as papers/<paper>-<table number>.csv.

`eamamba` is arXiv:2506.22246 and `pixmamba` is arXiv:2406.08444. `eamamba-readme` is from the
README of the authors' code.
"""

import csv
import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

from jaxrestore.data.known_datasets import get_known_dataset

_TABLE_DIRECTORY = Path(__file__).parent / "papers"
_COMPARISON_TABLES = (
    *(f"eamamba-{number}" for number in (1, 2, 3, 4, 5, "readme")),
    "pixmamba-1",
    "pixmamba-2",
)
"""The tables that compare methods. The others are ablations."""

AUTHORS_METHODS = ("EAMamba", "PixMamba")


class Column(NamedTuple):
    """One metric on one test set."""

    benchmark: str
    test_set: str
    """Such as "cbsd68 sigma 25" or "x4", or "" if the benchmark has only one."""
    metric: str


@dataclasses.dataclass(frozen=True)
class Method:
    """A published or measured row of a table. The costs are for one 256x256 image."""

    name: str
    scores: dict[Column, float]
    params: float | None = None
    """In millions."""
    flops: float | None = None
    """In billions."""
    source: str | None = None
    """The name of the table that it was published in, or None if it was measured."""
    seconds: float | None = None
    caveats: dict[Column, list[str]] = dataclasses.field(default_factory=dict)
    """The reasons why a score is not comparable with the published ones."""
    run_counts: dict[Column, int] = dataclasses.field(default_factory=dict)
    """The number of runs that each measured score is the mean of."""
    stds: dict[Column, float] = dataclasses.field(default_factory=dict)
    """The sample standard deviation of each score that is the mean of several runs."""


@functools.cache
def load_table(name: str) -> dict[str, Method]:
    """Returns the rows of the table `name`, such as "eamamba-2", keyed by method name."""
    with (_TABLE_DIRECTORY / f"{name}.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    methods = {}
    for row in rows:
        method_name = row.pop("method")
        values = {heading: float(text) for heading, text in row.items() if text}
        params, flops = values.pop("params", None), values.pop("flops", None)
        scores = {Column(*heading.split(":")): value for heading, value in values.items()}
        methods[method_name] = Method(method_name, scores, params, flops, source=name)
    return methods


def list_methods(benchmark: str) -> list[Method]:
    """Returns every method that the papers compare on `benchmark`."""
    methods = [
        method
        for name in _COMPARISON_TABLES
        for method in load_table(name).values()
        if any(column.benchmark == benchmark for column in method.scores)
    ]
    if benchmark == "gaussian":
        # The last row is EAMamba, whose Urban100 scores are only in a table of ablations.
        urban100_scores = load_table("eamamba-8")["+ all-around scan"].scores
        methods[-1] = dataclasses.replace(methods[-1], scores=urban100_scores | methods[-1].scores)
    return methods


def get_authors_scores(benchmark: str, test_set: str) -> dict[str, float]:
    """Returns EAMamba's or PixMamba's scores by metric, or {} if `test_set` has none."""
    return {
        column.metric: score
        for method in list_methods(benchmark)
        if method.name in AUTHORS_METHODS
        for column, score in method.scores.items()
        if (column.benchmark, column.test_set) == (benchmark, test_set)
    }


def get_image_count(benchmark: str, test_set: str) -> int | None:
    """Returns the number of images behind the published scores, or None if it is unknown."""
    dataset = get_known_dataset(test_set.partition(" ")[0])
    return get_known_dataset(benchmark).test_image_count or dataset.test_image_count
