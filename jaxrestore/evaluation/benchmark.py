"""Evaluates one model, or one directory of outputs, on a benchmark."""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil
from tqdm import tqdm

from jaxrestore.architectures import Compute
from jaxrestore.config import Source
from jaxrestore.config.base import serialize_value
from jaxrestore.data.discovery import find_images
from jaxrestore.data.sources import ContainerImage, ImagePair
from jaxrestore.errors import InputError, require
from jaxrestore.evaluation import result_files
from jaxrestore.evaluation.cases import find_cases, infer_scale, infer_subset
from jaxrestore.evaluation.options import IDENTITY_MODEL, EvaluationOptions
from jaxrestore.evaluation.outputs import match_outputs
from jaxrestore.evaluation.protocols import PROTOCOLS
from jaxrestore.evaluation.runner import ImageResult, Runner
from jaxrestore.evaluation.sheets import write_sheet
from jaxrestore.evaluation.summary import (
    EXACT_MODES,
    ImageScores,
    compute_means,
    summarize_test_sets,
)
from jaxrestore.imaging.conversion import from_float
from jaxrestore.plugins import Metric

if TYPE_CHECKING:
    from jaxrestore.inference.restorer import Restorer
    from jaxrestore.weights.serialization import Weights

logger = logging.getLogger(__name__)

_BYTES_PER_GIB = 2**30


class Evaluation(NamedTuple):
    """The result of scoring one method on every image of a benchmark."""

    summary: dict[str, Any]
    """The content of the JSON file."""
    rows: list[ImageScores]
    restorer: "Restorer | None"


def _load_weights(options: EvaluationOptions) -> tuple["Weights", str]:
    """Returns the weights of `options.model`, and the SHA-256 of their file."""
    from jaxrestore.weights.locate import load_weights, resolve_weights_path

    path = resolve_weights_path(options.model or "")
    if options.weights == "protocol":
        # A safetensors file contains only the EMA weights.
        use_ema = PROTOCOLS[options.benchmark].averaged or path.suffix.lower() == ".safetensors"
    else:
        use_ema = options.weights == "averaged"
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return load_weights(path, use_ema), sha256


def _make_restorer(weights: "Weights", options: EvaluationOptions) -> "Restorer":
    import jax

    from jaxrestore.inference.restorer import Restorer

    budget_bytes = options.memory and options.memory * _BYTES_PER_GIB
    if budget_bytes is None and jax.default_backend() == "cpu":  # noqa: TID251
        budget_bytes = psutil.virtual_memory().total // 2
    return Restorer(weights, Compute(options.precision), memory=budget_bytes)


def _check_protocol_options(options: EvaluationOptions) -> None:
    protocol = PROTOCOLS[options.benchmark]
    if protocol.noise:
        require(
            options.sigma is not None or options.outputs,
            f"the {options.benchmark} benchmark needs --sigma, such as --sigma 25",
        )
    else:
        require(
            options.sigma is None,
            f"--sigma applies only to the gaussian benchmark, got {options.benchmark}",
        )
    for metric in Metric.parse_list(options.metrics):
        require(
            protocol.has_targets or not metric.needs_target,
            f"the metric {metric.kind} needs targets, and {options.benchmark} has none",
        )


def _make_runner(
    options: EvaluationOptions, weights: "Weights | None" = None
) -> tuple[Runner, dict[str, Any]]:
    """Returns the runner, and the JSON's `weights` entry."""
    _check_protocol_options(options)
    protocol, metrics = PROTOCOLS[options.benchmark], Metric.parse_list(options.metrics)
    weights_info: dict[str, Any] = {"model": options.model or str(options.outputs)}
    if options.outputs or (weights is None and options.model == IDENTITY_MODEL):
        require(
            options.scale or not protocol.shave,
            f"without a model, the {options.benchmark} benchmark needs --scale",
        )
        scale = options.scale if protocol.shave and options.scale else 1
        return Runner(protocol, None, scale, options.sigma, metrics=metrics), weights_info
    if weights is None:
        weights, weights_info["sha256"] = _load_weights(options)
    restorer = _make_restorer(weights, options)
    scale = restorer.scale
    require(
        not protocol.shave or (scale > 1 and options.scale in (None, scale)),
        f"the {options.benchmark} benchmark needs a model that upscales by"
        f" {options.scale or 'a factor above 1'}, got one with scale {scale}",
    )
    require(
        scale == 1 or protocol.allows_upscaling,
        f"the {options.benchmark} benchmark needs a model with scale 1, got one with scale {scale}",
    )
    weights_info |= {"architecture": weights.config.kind} | weights.notes
    return Runner(protocol, restorer, scale, options.sigma, options.ensemble, metrics), weights_info


def _format_setting(sigma: float | None, scale: int | None) -> str:
    if sigma is not None:
        return f"sigma {sigma:g}"
    return f"x{scale}" if scale else ""


def run_evaluation(
    options: EvaluationOptions,
    weights: "Weights | None" = None,
    on_result: Callable[[ImageResult], None] | None = None,
) -> Evaluation:
    """Scores every image, and writes the comparison sheets but neither the JSON nor the CSV.

    Args:
        options: The method, the benchmark and its data.
        weights: Loaded weights, which are used instead of `options.model`.
        on_result: Called with the result of each image.

    Raises:
        InputError: If the options, the model or the images do not suit the benchmark.
    """
    runner, weights_info = _make_runner(options, weights)
    source = Source(options.data, options.inputs, options.targets, options.subset)
    if not (source.is_specified or runner.protocol.has_targets):
        source = Source(inputs=options.outputs)
    dual_pixel = runner.restorer is not None and runner.restorer.weights.config.views == 2
    scale = options.scale or (runner.scale if runner.scale > 1 else None)
    pairs = find_cases(runner.protocol, source, scale, dual_pixel, bool(options.outputs))
    if options.outputs:
        runner.outputs = match_outputs(pairs, options.outputs)
    rows, root = [], source.root or source.targets or source.inputs
    results = runner.iterate_results(pairs)
    for result in tqdm(results, "Scoring", len(pairs), unit="image", disable=None):
        subset = infer_subset(result.pair, root)
        rows.append(ImageScores(result.pair.name, subset, result.mode, result.scores))
        if on_result:
            on_result(result)
        if options.sheets:
            write_sheet(options.sheets, result)
    mode_counts = dict(collections.Counter(row.mode for row in rows))
    if inexact_count := sum(row.mode not in EXACT_MODES for row in rows):
        logger.warning(
            "%s images were restored with tiled or approximate inference, unlike in the papers: %s",
            inexact_count,
            mode_counts,
        )
    scale = scale or infer_scale(pairs)
    setting = _format_setting(options.sigma, scale)
    summary = {
        **compute_means(rows),
        "images": len(rows),
        "sets": summarize_test_sets(rows, options.benchmark, setting, options.ensemble),
        "protocol": {
            "name": options.benchmark,
            "sigma": options.sigma,
            "scale": scale,
            **dataclasses.asdict(runner.protocol),
            "metrics": serialize_value(options.metrics),
        },
        "weights": weights_info,
        "inference": {
            "modes": mode_counts,
            "ensemble": options.ensemble,
            "precision": options.precision,
        },
    }
    return Evaluation(summary, rows, runner.restorer)


def evaluate_benchmark(
    options: EvaluationOptions, weights: "Weights | None" = None
) -> dict[str, Any]:
    """Calls `run_evaluation`, writes the requested files, and returns the content of the JSON.

    Raises:
        InputError: As `run_evaluation` does, or if a file would replace an input.
    """
    csv_path = result_files.resolve_csv_path(options)
    result_files.check_result_paths([options], [options.json, csv_path], weights is not None)
    summary, rows, _ = run_evaluation(options, weights)
    result_files.write_scores(options.json, summary, csv_path, rows)
    return summary


def write_submission(options: EvaluationOptions, path: Path) -> None:
    """Restores SIDD's benchmark blocks, and writes the CSV for its server to `path`.

    Raises:
        InputError: Unless the benchmark is sidd and `options.data` contains the blocks.
    """
    if options.benchmark != "sidd" or options.data is None:
        raise InputError(
            f"--submission needs --benchmark sidd and --data, got --benchmark {options.benchmark}"
            f" and --data {options.data}"
        )
    result_files.check_result_paths([options], [path])
    pairs = [
        ImagePair(record.path, (image,), None)
        for record in find_images(options.data, benchmark_blocks=True)
        if isinstance(image := record.image, ContainerImage)
        and image.container.suffix.lower() == ".mat"
    ]
    require(pairs, f"there is no BenchmarkNoisyBlocksSrgb.mat in {options.data}")
    runner, _ = _make_runner(options)
    results = tqdm(
        runner.iterate_results(pairs), "Restoring", len(pairs), unit="block", disable=None
    )
    blocks = (from_float(result.output, np.uint8) for result in results)
    result_files.write_sidd_submission(path, blocks)
