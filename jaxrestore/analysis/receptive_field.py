"""Computes and plots effective receptive fields, and plots the scan orders."""

from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from jaxrestore import models
from jaxrestore.data.discovery import find_images
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.padding import pad_to_size
from jaxrestore.imaging.types import FloatImage
from jaxrestore.io.files import save_figure
from jaxrestore.models.scan_orders import DIRECTION_COUNT, list_curve_names, make_scan_orders
from jaxrestore.weights.serialization import Weights

type ReceptiveField = Float[np.ndarray, "h w"]

# In inches.
_FIELD_PANEL_WIDTH, _COLORBAR_WIDTH, _FIELD_FIGURE_HEIGHT = 3.6, 1, 3.8
_ORDER_PANEL_WIDTH, _ORDER_FIGURE_HEIGHT = 1.7, 7


def load_center_patches(
    directory: Path, size: int, max_count: int, channels: int = 3
) -> list[FloatImage]:
    """Returns the (size, size, channels) centers of the first `max_count` images in `directory`.

    Of a paired dataset, it reads only the inputs. A smaller image is padded by reflection.
    """
    records = find_images(directory)
    input_records = [record for record in records if record.role == "input"]
    patches = []
    for record in (input_records or records)[:max_count]:
        image = pad_to_size(record.image.read(channels), size, size)
        top, left = ((length - size) // 2 for length in image.shape[:2])
        patches.append(to_float(image[top : top + size, left : left + size]))
    return patches


def compute_receptive_field(weights: Weights, patches: Iterable[FloatImage]) -> ReceptiveField:
    """Returns the absolute gradient of the center output pixel with respect to each input pixel.

    It is summed over the channels and over the (h, w, c) `patches`, and scaled to a maximum of 1.
    """
    network = models.build(weights.config)

    def sum_center_pixel(image: Float[Array, "h w c"], variables: models.Variables) -> Array:
        output = jnp.asarray(network.apply(variables, image[None]))[0]
        return output[output.shape[0] // 2, output.shape[1] // 2].sum()

    compute_gradient = jax.jit(jax.grad(sum_center_pixel))
    magnitudes = [np.abs(compute_gradient(patch, weights.variables)).sum(2) for patch in patches]
    total = np.sum(magnitudes, 0)
    return total / total.max()


def draw_receptive_fields(fields: dict[str, ReceptiveField], path: Path) -> None:
    """Writes a figure to `path` with one panel for each of `fields`, titled by its key."""
    figure_width = _FIELD_PANEL_WIDTH * len(fields) + _COLORBAR_WIDTH
    figure = Figure(figsize=(figure_width, _FIELD_FIGURE_HEIGHT), layout="constrained")
    panels = figure.subplots(1, len(fields), squeeze=False)[0]
    for panel, (title, field) in zip(panels, fields.items(), strict=True):
        heatmap = panel.imshow(field**0.25, cmap="magma", vmin=0, vmax=1)
        panel.set_title(title, parse_math=False)
        panel.set_axis_off()
    figure.colorbar(heatmap, ax=panels, label="fourth root of the relative gradient")
    save_figure(figure, path)


def draw_scan_orders(path: Path, size: int = 8) -> None:
    """Writes a figure to `path` with each curve's four directions on a `size` x `size` grid.

    Each line runs from dark to light, and a dot marks its start.
    """
    names = list_curve_names()
    figure_size = _ORDER_PANEL_WIDTH * len(names), _ORDER_FIGURE_HEIGHT
    figure = Figure(figsize=figure_size, layout="constrained")
    for name, panels in zip(names, figure.subplots(DIRECTION_COUNT, len(names)).T, strict=True):
        panels[0].set_title(name)
        orders = make_scan_orders([name], range(DIRECTION_COUNT), size, size)
        for panel, permutation in zip(panels, np.asarray(orders.permutation), strict=True):
            rows, columns = np.divmod(permutation, size)
            points = np.stack([columns, -rows], 1)
            segments = list(np.stack([points[:-1], points[1:]], 1))
            colors = np.arange(len(segments))
            panel.add_collection(LineCollection(segments, array=colors, cmap="viridis"))
            panel.plot(*points[0], "ko")
            panel.set_aspect("equal")
            panel.set_axis_off()
    save_figure(figure, path)
