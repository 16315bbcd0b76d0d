"""Draws the README's figure: a photograph for each bundled model, above its output.

python -m experiments.showcase docs/before_after.png

The photographs are scikit-image's samples. None has real haze or water, so those are simulated.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from skimage import data

import jaxrestore
from jaxrestore import cli
from jaxrestore.degradations.haze import apply_depth_haze
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.resizing import resample, resize_area
from jaxrestore.imaging.types import FloatImage, ImageArray

_PANEL_SIZE = 192
_DPI = 100
_FIGURE_HEIGHT_INCHES = 4.1
_SIMULATED_MODELS = "dehaze", "underwater"
_HAZE_DENSITY = 0.45
_WATER_TRANSMISSION, _WATER_BACKSCATTER = (0.25, 0.6, 0.45), (0.05, 0.35, 0.2)


def _crop_square(photo: ImageArray, top: int, left: int, size: int) -> FloatImage:
    return to_float(np.atleast_3d(photo)[top : top + size, left : left + size])


def _make_inputs() -> dict[str, FloatImage]:
    """Returns an RGB input for each bundled model, by the model's name."""
    # At full size, the clock's blur is longer than the deblurrer's range.
    clock = resize_area(_crop_square(data.clock(), 22, 80, 256), 128, 128).repeat(3, 2)
    coffee = resize_area(_crop_square(data.coffee(), 0, 100, 400), _PANEL_SIZE, _PANEL_SIZE)
    astronaut = resize_area(to_float(data.astronaut()), _PANEL_SIZE, _PANEL_SIZE)
    return {
        "denoise-small": _crop_square(data.hubble_deep_field(), 352, 372, _PANEL_SIZE // 2),
        "deblur": clock,
        "upscale-x2": _crop_square(data.astronaut(), 322, 120, _PANEL_SIZE // 2),
        "upscale-x4": _crop_square(data.astronaut(), 84, 198, _PANEL_SIZE // 4),
        "dehaze": apply_depth_haze(coffee, _HAZE_DENSITY, np.random.default_rng(0)),
        "underwater": (astronaut * _WATER_TRANSMISSION + _WATER_BACKSCATTER).astype(np.float32),
    }


def main(argv: Sequence[str]) -> None:
    """Writes the figure to the path that is the only element of `argv`."""
    (output_path,) = argv
    input_by_model = _make_inputs()
    figure_size = (len(input_by_model) * _PANEL_SIZE / _DPI, _FIGURE_HEIGHT_INCHES)
    figure = Figure(figure_size, layout="constrained")
    columns = figure.subplots(2, len(input_by_model)).T
    for (model, image), column in zip(input_by_model.items(), columns, strict=True):
        for axes, panel in zip(column, (image, jaxrestore.load(model)(image)), strict=True):
            axes.imshow(resample(panel, _PANEL_SIZE, _PANEL_SIZE, "lanczos").clip(0, 1))
            axes.set_axis_off()
        column[0].set_title(f"{model} *" if model in _SIMULATED_MODELS else model)
    figure.savefig(output_path, dpi=_DPI)


if __name__ == "__main__":
    cli.run_command(main)
