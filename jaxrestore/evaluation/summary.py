"""Averages the scores of images over each test set, beside the published scores."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrestore.evaluation import published

EXACT_MODES = ("whole", "identity", "outputs")
"""The inference modes that agree with the papers' protocols."""
_PUBLISHED_METRICS = ("psnr", "ssim", "uiqm", "uciqe")


@dataclasses.dataclass(frozen=True)
class ImageScores:
    """The scores of one image, which are one row of the CSV."""

    name: str
    subset: str
    """The known test set that contains the image, or ""."""
    mode: str
    scores: dict[str, float]
    run: str | None = None
    """The method and the sigma, if the CSV has several."""


def compute_means(rows: Sequence[ImageScores]) -> dict[str, float | None]:
    """Returns the mean of each metric, or None if it is NaN, as SSIM is for a very small image."""
    means = {name: float(np.mean([row.scores[name] for row in rows])) for name in rows[0].scores}
    return {name: None if math.isnan(mean) else mean for name, mean in means.items()}


def _find_published_set(benchmark: str, subset: str, setting: str) -> str | None:
    """Returns the name of the test set in the papers' tables, or None if they do not have it."""
    names = f"{subset} {setting}".strip(), setting, ""
    return next((name for name in names if published.get_authors_scores(benchmark, name)), None)


def _compare_with_paper(
    rows: Sequence[ImageScores], benchmark: str, test_set: str, ensemble: bool
) -> dict[str, Any]:
    scores = published.get_authors_scores(benchmark, test_set)
    image_count = published.get_image_count(benchmark, test_set)
    caveats = []
    if len(rows) != image_count:
        caveats.append(f"the paper has {image_count} images, and this has {len(rows)}")
    if any(row.mode not in EXACT_MODES for row in rows):
        caveats.append("with tiled or approximate inference")
    if ensemble:
        caveats.append("with a self-ensemble")
    metrics = [metric for metric in rows[0].scores if metric in _PUBLISHED_METRICS]
    return {
        **{f"paper_{metric}": scores.get(metric) for metric in metrics},
        "paper_set": test_set,
        "paper_images": image_count,
        "not_comparable": caveats,
    }


def summarize_test_sets(
    rows: Sequence[ImageScores], benchmark: str, setting: str, ensemble: bool
) -> list[dict[str, Any]]:
    """Returns the JSON's `sets`: each test set's mean scores, and the published ones if any.

    Args:
        rows: The scores of every image.
        benchmark: The name of the protocol.
        setting: The noise level or scale factor, such as "sigma 25" or "x4", or "".
        ensemble: Whether the self-ensemble was used.
    """
    entries = []
    for subset in sorted({row.subset for row in rows}):
        subset_rows = [row for row in rows if row.subset == subset]
        entry: dict[str, Any] = {
            "set": f"{subset} {setting}".strip() or benchmark,
            "images": len(subset_rows),
            **compute_means(subset_rows),
        }
        if (test_set := _find_published_set(benchmark, subset, setting)) is not None:
            entry |= _compare_with_paper(subset_rows, benchmark, test_set, ensemble)
        entries.append(entry)
    return entries
