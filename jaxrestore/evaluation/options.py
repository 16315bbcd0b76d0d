"""The options of the `evaluate` command and of `jaxrestore.score`."""

from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from jaxrestore.config.base import BaseConfig
from jaxrestore.config.compute import Precision
from jaxrestore.config.constraints import (
    CsvPath,
    JsonPath,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    make_suffix_validator,
)
from jaxrestore.errors import require
from jaxrestore.plugins import Metric

Benchmark = Literal[
    "gaussian",
    "sidd",
    "gopro",
    "hide",
    "sots",
    "realsr",
    "sr",
    "derain",
    "dpdd",
    "uieb",
    "no-reference",
    "paired",
]
TablePath = Annotated[Path, make_suffix_validator(".md", ".csv", ".tex")]
FigurePath = Annotated[Path, make_suffix_validator(".png", ".pdf", ".svg")]

IDENTITY_MODEL = "identity"
"""The model name that scores the inputs themselves."""
_SIGMA_PLACEHOLDER = "{sigma}"


@dataclass(frozen=True)
class ScoringOptions(BaseConfig):
    """The options that all methods in a comparison share."""

    benchmark: Benchmark
    """The protocol, which determines the dataset layout, the preprocessing and the metrics."""
    data: Path | None = None
    """The root directory of the dataset. Its test split is used."""
    inputs: Path | None = None
    """Instead of --data: a directory, LMDB or list of degraded images, or a list of pairs."""
    targets: Path | None = None
    """The directory, LMDB or list of the clean images."""
    subset: str | None = None
    """The test set to score if --data has several, such as indoor, set5 or rain100h."""
    scale: PositiveInt | None = None
    """The scale factor, for sr and realsr. By default, the model's or the only one in the data."""
    metrics: tuple[str | Metric, ...] = ()
    """Registered metrics to compute in addition to those of the protocol."""
    json: JsonPath | None = None
    """Write the mean scores, the protocol, the weights' digest and the inference modes here."""
    csv: CsvPath | None = None
    """Write each image's scores here. By default, the path of --json with the suffix .csv."""
    sheets: Path | None = None
    """Save each image's input, output, target and error maps in this directory."""
    submission: CsvPath | None = None
    """For sidd: restore BenchmarkNoisyBlocksSrgb.mat into this CSV instead of scoring."""
    ensemble: bool = False
    """Use the x8 self-ensemble of flips and rotations. The papers do not."""
    weights: Literal["protocol", "averaged", "raw"] = "protocol"
    """Whether to use the EMA (averaged) or the raw weights of an EAMamba authors' checkpoint.
    Their protocol uses the raw weights for sidd only."""
    precision: Precision = "float32"
    """The precision of the network's computation."""
    memory: PositiveFloat | None = None
    """The network's memory budget in GiB; a larger image is tiled. On a CPU, half of the RAM."""


@dataclass(frozen=True)
class EvaluationOptions(ScoringOptions):
    """The options for scoring one model, or one directory of outputs, at one noise level."""

    model: str | None = None
    outputs: Path | None = None
    sigma: NonNegativeFloat | None = None

    def check(self) -> None:
        require(
            (self.model is None) != (self.outputs is None),
            f"expected exactly one of model and outputs, got {self.model} and {self.outputs}",
        )


class Run(NamedTuple):
    """One evaluation in a comparison."""

    name: str
    """The name of its row in the table."""
    options: EvaluationOptions
    repeat_index: int
    """The index of its model or outputs among those that share `name`."""
    repeat_count: int
    """The number of models and directories of outputs that share `name`."""


@dataclass(frozen=True)
class ComparisonOptions(ScoringOptions):
    """Score models, or precomputed outputs, with the protocol of a published benchmark."""

    model: tuple[str, ...] = ()
    """Models in any form that `restore` accepts, or identity to score the inputs themselves."""
    outputs: tuple[Path, ...] = ()
    """Directories of precomputed outputs. {sigma} in a path is replaced by each --sigma."""
    sigma: tuple[NonNegativeFloat, ...] = ()
    """For gaussian: the standard deviations of the noise, on a scale of 255."""
    names: tuple[str, ...] = ()
    """A name for each --model and then for each --outputs, or one name for all. Runs that share a
    name, such as several seeds, become one row with their mean and standard deviation."""
    published: bool = False
    """Add the rows of the papers' tables."""
    table: tuple[TablePath, ...] = ()
    """Write the table to these .md, .csv or .tex files."""
    figure: FigurePath | None = None
    """Draw a zoomed crop of each method's output, and its error map, in this file."""
    show: tuple[str, ...] = ()
    """The names of the images in --figure. By default, the first image."""
    zoom: tuple[NonNegativeInt, NonNegativeInt, PositiveInt] | None = None
    """The left, top and size of the crop in --figure. By default, where the outputs differ most."""
    plot: FigurePath | None = None
    """Plot each method's score against its cost in this file."""
    cost: Literal["flops", "time"] = "flops"
    """The cost in --plot. The time is measured on this machine, for one 256x256 image."""

    def check(self) -> None:
        method_count = len(self._methods)
        require(method_count, "nothing to score; pass --model or --outputs")
        names = self._list_names()
        require(
            len(names) == method_count,
            f"--names needs {method_count} names, one for each --model and --outputs, or one name"
            f" for all, got {len(names)}",
        )
        for (name, method), count in Counter(zip(names, self._methods, strict=True)).items():
            require(count == 1, f"{method} is listed {count} times as {name}, expected once")
        require(
            len(set(self.sigma)) == len(self.sigma),
            f"the values of --sigma must be distinct, got {self.sigma}",
        )
        for directory in self.outputs:
            require(
                len(self.sigma) < 2 or _SIGMA_PLACEHOLDER in str(directory),
                "with several sigmas, each --outputs path must contain {sigma}, as in"
                f" results/noise{{sigma}}, got {directory}",
            )
        require(
            not self.submission or len(self.model) == method_count == 1,
            f"--submission needs one --model and no --outputs, got {len(self.model)} and"
            f" {len(self.outputs)}",
        )

    @property
    def _methods(self) -> tuple[str | Path, ...]:
        return *self.model, *self.outputs

    def _list_names(self) -> tuple[str, ...]:
        if len(self.names) == 1:
            return self.names * len(self._methods)
        return self.names or tuple(map(str, self._methods))

    def list_runs(self) -> list[Run]:
        """Returns a run for each model or directory of outputs, at each sigma."""
        shared = {field.name: getattr(self, field.name) for field in fields(ScoringOptions)}
        names, runs = self._list_names(), []
        for index, (name, method) in enumerate(zip(names, self._methods, strict=True)):
            for sigma in self.sigma or (None,):
                if isinstance(method, Path):
                    directory = Path(str(method).replace(_SIGMA_PLACEHOLDER, f"{sigma or 0:g}"))
                    options = EvaluationOptions(**shared, outputs=directory, sigma=sigma)
                else:
                    options = EvaluationOptions(**shared, model=str(method), sigma=sigma)
                runs.append(Run(name, options, names[:index].count(name), names.count(name)))
        return runs
