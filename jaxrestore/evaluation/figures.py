"""Draws the methods' outputs side by side, and plots their scores against their costs."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from scipy import ndimage

from jaxrestore.errors import require
from jaxrestore.evaluation.runner import ImageResult
from jaxrestore.evaluation.sheets import MIN_ERROR_SCALE, convert_for_display
from jaxrestore.evaluation.tables import CAVEAT_MARK, Table, format_heading
from jaxrestore.imaging.padding import ceil_div
from jaxrestore.imaging.types import FloatImage

type Zoom = tuple[int, int, int]
"""The left, top and size of a square crop, in output pixels."""

_TEXT_STYLE: dict[str, Any] = {"parse_math": False, "fontsize": 9}
"""Shows a name that contains $ literally."""

_PANEL_INCHES = 2.1
_OVERVIEW_COLUMNS = 2
_ROW_HEIGHT_IN_PANELS = 1.4
_ROW_HEIGHT_WITH_ERRORS = 2.25
_MIN_ZOOM_SIZE = 48
_DEFAULT_ZOOM_FACTOR = 5

_PLOT_INCHES = 4.5
_LEGEND_INCHES = 3
_MAX_PLOT_COLUMNS = 3
_COLOR_COUNT = 10
_PUBLISHED_MARKERS = "os^D"
_COST_AXES = {
    "flops": ("flops", "GFLOPs at 256x256"),
    "time": ("seconds", "Seconds at 256x256, on this machine"),
}
"""The attribute of `Method` and the axis label for each kind of cost."""


def _select_zoom(images: list[FloatImage]) -> Zoom:
    """Returns the crop in which the variance between `images` is largest."""
    height, width = images[0].shape[:2]
    preferred_size = max(_MIN_ZOOM_SIZE, min(height, width) // _DEFAULT_ZOOM_FACTOR)
    size = min(height, width, preferred_size)
    variance = ndimage.uniform_filter(np.var(images, 0).sum(2), size, mode="constant")
    center_row, center_column = divmod(int(variance.argmax()), width)
    left = min(max(center_column - size // 2, 0), width - size)
    top = min(max(center_row - size // 2, 0), height - size)
    return left, top, size


def _format_caption(name: str, scores: Mapping[str, float]) -> str:
    if "psnr" in scores:
        return f"{name}\n{scores['psnr']:.2f} dB / {scores['ssim']:.3f}"
    return f"{name}\nUIQM {scores['uiqm']:.2f} / UCIQE {scores['uciqe']:.3f}"


def _draw_error_maps(
    figure: Any, grid: Any, crops: Mapping[str, FloatImage], output_captions: list[str]
) -> None:
    """Draws the error of each crop below it, and the color bar below the target."""
    errors = {
        caption: np.abs(crop - crops["Target"]).mean(2)
        for caption, crop in crops.items()
        if caption != "Target"
    }
    # The scale ignores the input, whose much larger errors would hide those of the outputs.
    max_error = max(MIN_ERROR_SCALE, *(errors[caption].max() for caption in output_captions))
    for column, error in enumerate(errors.values(), _OVERVIEW_COLUMNS):
        heatmap = figure.add_subplot(grid[1, column]).imshow(
            error / max_error, "magma", vmin=0, vmax=1
        )
    colorbar_axes = figure.add_subplot(grid[1, -1]).inset_axes((0.05, 0.05, 0.08, 0.9))
    figure.colorbar(heatmap, colorbar_axes, label=f"error, over {255 * max_error:.0f} levels")


def _draw_image_row(
    figure: Any, image_name: str, results: Mapping[str, ImageResult], zoom: Zoom | None
) -> None:
    first = next(iter(results.values()))
    height, width = size = first.output.shape[:2]
    outputs = {
        _format_caption(name, result.scores): convert_for_display(result.output, size)
        for name, result in results.items()
    }
    input_image, target = convert_for_display(first.input, size), first.target
    # Precomputed outputs can be scored without inputs, in which case the target substitutes.
    has_input = target is None or not np.array_equal(first.input, target)
    panels = ({"Input": input_image} if has_input else {}) | outputs
    if target is not None:
        panels["Target"] = convert_for_display(target, size)
    compared = outputs if len(outputs) > 1 else panels
    left, top, crop_size = zoom or _select_zoom(list(compared.values()))
    require(
        left + crop_size <= width and top + crop_size <= height,
        f"--zoom {left} {top} {crop_size} extends outside {image_name}, which is {width}x{height}",
    )
    crops = {
        caption: image[top : top + crop_size, left : left + crop_size]
        for caption, image in panels.items()
    }
    grid = figure.add_gridspec(1 if target is None else 2, len(panels) + _OVERVIEW_COLUMNS)
    overview = figure.add_subplot(grid[:, :_OVERVIEW_COLUMNS])
    overview.imshow(panels.get("Target", input_image))
    corner = left - 0.5, top - 0.5  # Matplotlib's coordinates are those of pixel centers.
    overview.add_patch(Rectangle(corner, crop_size, crop_size, fill=False, color="red"))
    overview.set_title(image_name, **_TEXT_STYLE)
    for column, (caption, crop) in enumerate(crops.items(), _OVERVIEW_COLUMNS):
        axes = figure.add_subplot(grid[0, column])
        axes.imshow(crop, interpolation="nearest")
        axes.set_title(caption, **_TEXT_STYLE)
    if target is not None:
        _draw_error_maps(figure, grid, crops, list(outputs))
    for axes in figure.axes:
        axes.set_axis_off()


def draw_comparison(images: Mapping[str, Mapping[str, ImageResult]], zoom: Zoom | None) -> Figure:
    """Returns a figure with a row of zoomed crops, and their error maps, for each image.

    Args:
        images: The results, keyed by the image's name and then by the method's name.
        zoom: The crop, or None to select the one in which the outputs differ most.

    Raises:
        InputError: If `zoom` extends outside an image.
    """
    results = list(next(iter(images.values())).values())
    row_height = _ROW_HEIGHT_IN_PANELS if results[0].target is None else _ROW_HEIGHT_WITH_ERRORS
    column_count = _OVERVIEW_COLUMNS + len(results) + 2  # Also the input and the target.
    inches = _PANEL_INCHES * column_count, _PANEL_INCHES * row_height * len(images)
    figure = Figure(inches, layout="constrained")
    subfigures = figure.subfigures(len(images), 1, squeeze=False)[:, 0]
    for subfigure, (image_name, results_by_method) in zip(subfigures, images.items(), strict=True):
        _draw_image_row(subfigure, image_name, results_by_method, zoom)
    return figure


def plot_scores_against_cost(table: Table, cost: Literal["flops", "time"]) -> Figure:
    """Returns a figure with a scatter plot of the table's first metric for each test set.

    The mean of several runs has an error bar of one standard deviation.

    Raises:
        InputError: If no method has a value for `cost`.
    """
    attribute, axis_label = _COST_AXES[cost]
    methods = [method for method in table.methods if getattr(method, attribute)]
    require(methods, f"--plot needs a method whose cost in {cost} is known, such as a --model")
    columns = [column for column in table.columns if column.metric == table.columns[0].metric]
    grid_width = min(_MAX_PLOT_COLUMNS, len(columns))
    grid_height = ceil_div(len(columns), grid_width)
    inches = _PLOT_INCHES * grid_width + _LEGEND_INCHES, _PLOT_INCHES * grid_height
    figure = Figure(inches, layout="constrained")
    # The names are in a legend, since published methods are too close together for labels.
    handles = {}
    for position, column in enumerate(columns, 1):
        axes = figure.add_subplot(grid_height, grid_width, position, xscale="log")
        axes.set(xlabel=axis_label, ylabel=format_heading(column))
        axes.grid(alpha=0.3)
        for index, method in enumerate(methods):
            cycle, color_index = divmod(index, _COLOR_COUNT)
            marker = _PUBLISHED_MARKERS[cycle % len(_PUBLISHED_MARKERS)] if method.source else "*"
            mark = CAVEAT_MARK if table.get_caveats(method, column) else ""
            point = getattr(method, attribute), method.scores.get(column, math.nan)
            if column in method.stds:
                axes.errorbar(*point, method.stds[column], color=f"C{color_index}", capsize=4)
            (handles[method.name + mark],) = axes.plot(
                *point,
                f"C{color_index}{marker}",
                markersize=7 if method.source else 14,
                fillstyle="none" if mark else "full",
            )
    # The labels are set afterward, since `legend` omits those that start with an underscore.
    legend = figure.legend(handles.values(), [" "] * len(handles), loc="outside right upper")
    for text, label in zip(legend.texts, handles, strict=True):
        text.set(text=label, **_TEXT_STYLE)
    figure.supxlabel("\n".join(table.list_footnotes()), wrap=True, **_TEXT_STYLE)
    return figure
