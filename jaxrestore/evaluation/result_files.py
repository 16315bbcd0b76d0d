"""Writes the JSON, CSV and submission files, and checks that they replace no input."""

import base64
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrestore.config import Source
from jaxrestore.data.datasets import iterate_source_files
from jaxrestore.errors import require
from jaxrestore.evaluation.options import IDENTITY_MODEL, EvaluationOptions, ScoringOptions
from jaxrestore.evaluation.protocols import PROTOCOLS
from jaxrestore.evaluation.summary import ImageScores
from jaxrestore.evaluation.tables import escape_formula
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io.files import atomic_write, write_json
from jaxrestore.io.path_checks import check_output_paths

_SCORES_HEADER = re.compile(rb"image(,(psnr,ssim,mse|uiqm,uciqe))+(,\w+)*,mode\r\n")
_MAX_HEADER_BYTES = 999


def _has_scores_header(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_SCORES_HEADER.fullmatch(file.readline(_MAX_HEADER_BYTES)))


def resolve_csv_path(options: ScoringOptions) -> Path | None:
    """Returns the path of the per-image scores: `options.csv`, or else one beside `options.json`.

    Raises:
        InputError: If that is the JSON's own path, or the default would replace an unrelated file.
    """
    if options.json is None:
        return options.csv
    path = options.csv or options.json.with_suffix(".csv")
    require(
        str(path.resolve()).lower() != str(options.json.resolve()).lower(),
        f"--json and --csv would both be written to {path}; expected different files",
    )
    require(
        options.csv or not path.exists() or _has_scores_header(path),
        f"the per-image scores would replace {path}, which is not a file of scores; choose"
        " another with --csv",
    )
    return path


def check_result_paths(
    runs: Sequence[EvaluationOptions], paths: Iterable[Path | None], has_weights: bool = False
) -> None:
    """Raises InputError if one of `paths`, or a comparison sheet, would replace an input of `runs`.

    With `has_weights`, the model is already loaded, so its name is not a path.
    """
    options, protocol = runs[0], PROTOCOLS[runs[0].benchmark]

    def iterate_inputs() -> Iterator[str | Path]:
        source = Source(options.data, options.inputs, options.targets)
        yield from iterate_source_files(source, is_paired=protocol.layout != "clean")
        for run in runs:
            if run.outputs:
                yield from iterate_source_files(Source(run.outputs))
            elif run.model and run.model != IDENTITY_MODEL and not has_weights:
                from jaxrestore.weights.locate import resolve_weights_path

                yield resolve_weights_path(run.model)

    sheets = options.sheets.rglob("*.sheet.png") if options.sheets else ()
    check_output_paths([*paths, *sheets], iterate_inputs())


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        atomic_write(path) as partial_path,
        partial_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows(rows)


def _list_cells(row: ImageScores) -> list[object]:
    run_cells = [] if row.run is None else [escape_formula(row.run)]
    return [escape_formula(row.name), *row.scores.values(), *run_cells, row.mode]


def write_scores(
    json_path: Path | None,
    summary: dict[str, Any],
    csv_path: Path | None,
    rows: Sequence[ImageScores],
) -> None:
    """Writes `summary` as JSON and `rows` as CSV, each only if its path is not None."""
    if json_path:
        write_json(json_path, summary)
    if csv_path:
        run_headings = [] if rows[0].run is None else ["run"]
        header = ["image", *rows[0].scores, *run_headings, "mode"]
        _write_csv(csv_path, [header, *map(_list_cells, rows)])


def write_sidd_submission(path: Path, blocks: Iterable[ImageArray]) -> None:
    """Writes uint8 `blocks` in the format of SIDD's benchmark server: one base64 row for each."""
    encoded = (base64.b64encode(block.tobytes()).decode() for block in blocks)
    _write_csv(path, itertools.chain([("ID", "BLOCK")], enumerate(encoded)))
