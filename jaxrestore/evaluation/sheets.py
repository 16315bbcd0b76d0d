"""Comparison sheets, which show one image's input, output and target above their error maps."""

from pathlib import Path

import numpy as np

from jaxrestore.evaluation.runner import ImageResult
from jaxrestore.imaging.conversion import to_float, to_rgb
from jaxrestore.imaging.resizing import resize_bicubic
from jaxrestore.imaging.transforms import concatenate_side_by_side
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.io import image_writer

MIN_ERROR_SCALE = 1e-9
"""Avoids a division by zero when error maps are normalized."""


def convert_for_display(image: ImageArray, size: tuple[int, ...]) -> FloatImage:
    """Returns `image` as RGB in [0, 1], resized to the (height, width) `size`."""
    resized = image if image.shape[:2] == size else resize_bicubic(image, *size)
    return to_float(to_rgb(resized)[..., :3]).clip(0, 1)


def _make_sheet(result: ImageResult) -> ImageArray:
    if result.target is None:
        return concatenate_side_by_side(result.input, result.output)
    images = [
        convert_for_display(image, result.target.shape[:2])
        for image in (result.input, result.output, result.target)
    ]
    errors = np.stack([np.abs(image - images[-1]).mean(2, keepdims=True) for image in images])
    errors = errors / max(errors.max(), MIN_ERROR_SCALE)
    return np.vstack([concatenate_side_by_side(*images), concatenate_side_by_side(*errors)])


def write_sheet(directory: Path, result: ImageResult) -> None:
    """Writes <pair name>.sheet.png under `directory`, even if that name is absolute or has ".."."""
    name = Path(result.pair.name)
    relative_path = Path(*(part for part in name.parts if part not in ("..", name.anchor)))
    image_writer.write_image(directory / f"{relative_path}.sheet.png", _make_sheet(result))
