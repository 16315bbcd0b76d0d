"""Applies a video's clean aperture and display matrix, and fits frames to one size."""

import dataclasses
import struct

import av
import cv2
import numpy as np

from jaxrestore.imaging.transforms import apply_dihedral, get_dihedral_index
from jaxrestore.imaging.types import FloatImage

_MAX_INT32 = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How a stream's stored frames are displayed."""

    margins: tuple[int, ...]
    """The rows and columns outside the clean aperture: top, bottom, left and right."""
    display_matrix: tuple[int, ...] | None

    @classmethod
    def from_stream(cls, stream: av.VideoStream, first_frame: av.VideoFrame) -> "Geometry":
        """Reads the side data of `stream` and of its `first_frame`."""
        side_data = stream.cctx.coded_side_data
        margins = struct.unpack_from("<4I", side_data.get("frame_cropping", bytes(16)))
        if sum(margins[:2]) >= first_frame.height or sum(margins[2:]) >= first_frame.width:
            margins = (0, 0, 0, 0)
        matrix = bytes(first_frame.side_data.get("DISPLAYMATRIX") or b"")
        matrix = matrix or side_data.get("display_matrix", b"")
        return cls(margins, struct.unpack_from("9i", matrix) if matrix else None)

    @property
    def orientation(self) -> int:
        """The `apply_dihedral` index that takes a displayed frame to the stored one."""
        a, b, _, c, d, *_ = self.display_matrix or (1, 0, 0, 0, 1)
        is_transposed = abs(b) > abs(a)
        vertical, horizontal = (b, c) if is_transposed else (d, a)
        return get_dihedral_index(horizontal < 0, vertical < 0, is_transposed)

    def get_cropped_size(self, width: int, height: int) -> tuple[int, int]:
        """Returns the width and height of the clean aperture in a frame of that size."""
        top, bottom, left, right = self.margins
        return width - left - right, height - top - bottom

    def convert_to_display(self, image: FloatImage) -> FloatImage:
        """Returns the stored `image` cropped to the clean aperture, and in display orientation."""
        top, bottom, left, right = self.margins
        image = image[top : len(image) - bottom, left : image.shape[1] - right]
        return np.ascontiguousarray(apply_dihedral(image, self.orientation, inverse=True))

    def convert_to_storage(self, image: FloatImage) -> FloatImage:
        """Returns the displayed `image` in the stored orientation."""
        return np.ascontiguousarray(apply_dihedral(image, self.orientation))

    def compute_output_matrix(self, width: int, height: int) -> list[int] | None:
        """Returns the display matrix, with its translation for frames of `width` by `height`."""
        if self.display_matrix is None:
            return None
        matrix = list(self.display_matrix)
        for axis in (0, 1):
            if matrix[6 + axis]:
                minimum = min(matrix[axis], 0) * width + min(matrix[3 + axis], 0) * height
                matrix[6 + axis] = min(-minimum, _MAX_INT32)
        return matrix


def fit_image(image: FloatImage, width: int, height: int, pixel_aspect: float) -> FloatImage:
    """Resizes `image` to fit `width` by `height` at its own aspect ratio, and pads with zeros.

    `pixel_aspect` is the pixel aspect ratio of `image` divided by that of the result.
    """
    if image.shape[:2] == (height, width):
        return image
    display_width = image.shape[1] * pixel_aspect
    factor = min(width / display_width, height / len(image))
    row_count, column_count = (max(1, round(size * factor)) for size in (len(image), display_width))
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    top, left = (height - row_count) // 2, (width - column_count) // 2
    canvas = np.zeros((height, width, image.shape[2]), np.float32)
    canvas[top : top + row_count, left : left + column_count] = cv2.resize(
        image, (column_count, row_count), interpolation=interpolation
    )
    return canvas
