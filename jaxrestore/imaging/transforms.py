"""Flips, rotations and side-by-side concatenation."""

import numpy as np

from jaxrestore.imaging.conversion import from_float, to_float, to_rgb
from jaxrestore.imaging.types import ImageArray

_FLIP_COLUMNS, _FLIP_ROWS, _TRANSPOSE = 1, 2, 4
_DIHEDRAL_INDEX_BY_ORIENTATION = {2: 1, 3: 3, 4: 2, 5: 4, 6: 6, 7: 7, 8: 5}
_SEPARATOR_WIDTH = 4


def get_dihedral_index(flips_columns: bool, flips_rows: bool, transposes: bool) -> int:
    """Returns the index for which `apply_dihedral` takes these steps, in this order."""
    return _FLIP_COLUMNS * flips_columns | _FLIP_ROWS * flips_rows | _TRANSPOSE * transposes


def apply_dihedral(image: ImageArray, index: int, inverse: bool = False) -> ImageArray:
    """Applies to `image` one of the eight flips and 90-degree rotations, or its `inverse`.

    The bits of `index`, from the lowest, flip the columns, flip the rows, and transpose.
    """
    if index & _TRANSPOSE and inverse:
        image = image.swapaxes(0, 1)
    image = image[:: -1 if index & _FLIP_ROWS else 1, :: -1 if index & _FLIP_COLUMNS else 1]
    return image.swapaxes(0, 1) if index & _TRANSPOSE and not inverse else image


def apply_orientation(image: ImageArray, orientation: int) -> ImageArray:
    """Returns `image` as it is displayed under an EXIF `orientation`, from 1 to 8."""
    return apply_dihedral(image, _DIHEDRAL_INDEX_BY_ORIENTATION.get(orientation, 0))


def concatenate_side_by_side(*images: ImageArray) -> ImageArray:
    """Returns `images` in one row, as 8-bit RGB, each resized to the size of the last."""
    height, width = images[-1].shape[:2]
    separator = np.full((height, _SEPARATOR_WIDTH, 3), 255, np.uint8)
    panels = []
    for image in images:
        panel = from_float(to_float(to_rgb(image)[..., :3]), np.uint8)
        rows = np.arange(height) * panel.shape[0] // height
        columns = np.arange(width) * panel.shape[1] // width
        panels += [panel[rows][:, columns], separator]
    return np.concatenate(panels[:-1], 1)
