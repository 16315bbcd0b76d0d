"""How an output's pixel grid relates to the one stored in the input file."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float


class Resolution(NamedTuple):
    """Pixels per `unit` along each axis. With no unit, only the ratio has a standard meaning."""

    x: float
    y: float
    unit: Literal["inch", "centimeter", "none"]

    def get_pixels_per_inch(self) -> tuple[float, float] | None:
        """Returns (x, y) per inch, or None if there is no unit."""
        factor = {"inch": 1, "centimeter": 2.54}.get(self.unit)
        return (self.x * factor, self.y * factor) if factor else None


class Geometry(NamedTuple):
    """The EXIF orientation that is applied to the stored pixels, and then the upscaling."""

    height: int
    """Of the oriented image, before upscaling."""
    width: int
    orientation: int = 1
    scale: int = 1

    @property
    def is_identity(self) -> bool:
        return self.orientation == self.scale == 1

    @property
    def is_transposed(self) -> bool:
        return self.orientation >= 5

    @property
    def output_size(self) -> tuple[int, int]:
        """Width, then height."""
        return self.width * self.scale, self.height * self.scale

    def order_axes[T](self, x: T, y: T) -> tuple[T, T]:
        """Returns values for the stored x and y axes in the order of the output's."""
        return (y, x) if self.is_transposed else (x, y)

    def transform_resolution(self, resolution: Resolution) -> Resolution:
        """Returns the resolution at which the output has the input's physical size."""
        x, y = self.order_axes(resolution.x * self.scale, resolution.y * self.scale)
        return Resolution(x, y, resolution.unit)

    def get_output_to_stored_matrix(self) -> Float[np.ndarray, "3 3"]:
        """Returns the affine map from output (x, y, 1) to stored, with origins at the corners."""
        matrix = np.diag([1 / self.scale, 1 / self.scale, 1])
        if self.orientation in (2, 3, 6, 7):
            matrix[0] = -1 / self.scale, 0, self.width
        if self.orientation in (3, 4, 7, 8):
            matrix[1] = 0, -1 / self.scale, self.height
        return matrix[[1, 0, 2]] if self.is_transposed else matrix
