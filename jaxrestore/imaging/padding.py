"""Padding and cropping to a size or to a multiple."""

import numpy as np

from jaxrestore.imaging.types import ImageArray


def ceil_div(numerator: int, denominator: int) -> int:
    """Returns `numerator / denominator`, rounded up."""
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple


def round_down(value: int, multiple: int) -> int:
    """Returns the largest multiple of `multiple` that is at most `value`."""
    return value // multiple * multiple


def pad_to_size(
    image: ImageArray, height: int, width: int, repeat_edge: bool = False
) -> ImageArray:
    """Pads the bottom and right of `image` by reflection, to at least `height` x `width`.

    With `repeat_edge`, the reflection includes the edge pixel, as NumPy's "symmetric" mode does.
    """
    row_count, column_count = max(0, height - image.shape[0]), max(0, width - image.shape[1])
    if row_count == column_count == 0:
        return image
    padding = (0, row_count), (0, column_count), (0, 0)
    return np.pad(image, padding, "symmetric") if repeat_edge else np.pad(image, padding, "reflect")


def crop_to_multiple(image: ImageArray, multiple: int) -> ImageArray:
    """Crops the bottom and right of `image`, so that `multiple` divides its height and width."""
    height, width = image.shape[:2]
    return image[: round_down(height, multiple), : round_down(width, multiple)]
