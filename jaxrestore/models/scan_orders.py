"""The orders in which scan heads visit pixels.

They are computed inside the compiled program, so that it holds no constant of an image's size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Integer

from jaxrestore.config.registry import format_unknown_name
from jaxrestore.errors import require

type Grid = Integer[Array, "h w"]
type Curve = Callable[[Grid, Grid], Grid]

DIRECTION_COUNT = 4

_RASTER_CURVE = "2d"
_MAX_SIZE = 2**16  # The key of a bitwise curve has 16 bits for each coordinate.
_MORTON_SHIFTS = (8, 4, 2, 1)
_MORTON_MASKS = (0x00FF00FF, 0x0F0F0F0F, 0x33333333, 0x55555555)
_COLLIDING_MORTON_MASKS = (0x0000FFFF, 0x00FF00FF, 0x0F0F0F0F, 0x33333333)

_CURVES: dict[str, Curve] = {}
"""By curve name, the function from each pixel's row and column to the step that visits it."""


class ScanOrders(NamedTuple):
    """The order of each head, over the l = height * width pixels in row-major order."""

    permutation: Int[Array, "heads l"]
    """The index of the pixel that each head visits at each step."""
    inverse_permutation: Int[Array, "heads l"]
    """The step at which each head visits each pixel."""


def _invert_permutation(permutation: Int[Array, " l"]) -> Int[Array, " l"]:
    indices = jnp.arange(permutation.size, dtype=jnp.int32)
    return indices.at[permutation].set(indices, unique_indices=True, mode="promise_in_bounds")


def curve(key: Curve) -> Curve:
    """Registers a scan order under the name of the decorated function, and returns that function.

    Args:
        key: Maps the (height, width) grids of row and column indices to an integer sort key for
            each pixel. Pixels are visited by ascending key, and ties in row-major order.
    """

    @functools.wraps(key)
    def compute_steps(rows: Grid, columns: Grid) -> Grid:
        permutation = jnp.argsort(key(rows, columns).ravel(), stable=True)
        return _invert_permutation(permutation).reshape(rows.shape)

    _CURVES[key.__name__] = compute_steps
    return key


def get_curve_function(name: str) -> Curve | None:
    """Returns the function that `curve` registered under `name`, or None."""
    return getattr(_CURVES.get(name), "__wrapped__", None)


def _compute_diagonal_steps(rows: Grid, columns: Grid, is_downward: Array | bool = True) -> Grid:
    """Traverses the anti-diagonals. The steps have a closed form, which avoids a sort."""
    height, width = rows.shape
    diagonals = jnp.arange(height + width - 1)
    top_rows = jnp.maximum(0, diagonals - width + 1)
    bottom_rows = jnp.minimum(diagonals, height - 1)
    lengths = bottom_rows - top_rows + 1
    first_steps = jnp.cumsum(lengths) - lengths
    diagonal = rows + columns
    return first_steps[diagonal] + jnp.where(
        is_downward, rows - top_rows[diagonal], bottom_rows[diagonal] - rows
    )


def _compute_zigzag_steps(rows: Grid, columns: Grid) -> Grid:
    height = rows.shape[0]
    return _compute_diagonal_steps(rows, columns, (rows + columns - height) % 2 == 1)


_CURVES.update(diagonal=_compute_diagonal_steps, zigzag=_compute_zigzag_steps)


def _interleave_bits(rows: Grid, columns: Grid, masks: Sequence[int]) -> Grid:
    def spread_bits(indices: Grid) -> Grid:
        bits = indices.astype(jnp.uint32)
        for shift, mask in zip(_MORTON_SHIFTS, masks, strict=True):
            bits = (bits | (bits << shift)) & mask
        return bits

    return spread_bits(columns) | (spread_bits(rows) << 1)


def _check_size(name: str, grid: Grid) -> None:
    require(
        # A size is symbolic in an ONNX export.
        all(size <= _MAX_SIZE for size in grid.shape if isinstance(size, int)),
        f"the scan order {name} requires a height and width of at most {_MAX_SIZE},"
        f" got {grid.shape}",
    )


@curve
def zorder(rows: Grid, columns: Grid) -> Grid:
    """Returns each pixel's index on Morton's Z curve."""
    _check_size("zorder", rows)
    return _interleave_bits(rows, columns, _MORTON_MASKS)


@curve
def zorder_colliding(rows: Grid, columns: Grid) -> Grid:
    """Returns the Z-order key of the EAMamba authors' code, which many pixels share."""
    return _interleave_bits(rows, columns, _COLLIDING_MORTON_MASKS)


@curve
def hilbert(rows: Grid, columns: Grid) -> Grid:
    """Returns each pixel's index on the Hilbert curve of the enclosing power-of-two square."""
    _check_size("hilbert", rows)
    # From the most significant bit down, each quadrant can transpose its contents and rotate them
    # by 180 degrees.
    index = is_transposed = is_rotated = jnp.zeros(rows.shape, jnp.uint32)
    for bit in reversed(range((max(rows.shape) - 1).bit_length())):
        row_bit, column_bit = (
            ((grid.astype(jnp.uint32) >> bit) & 1) ^ is_rotated for grid in (rows, columns)
        )
        x = jnp.where(is_transposed, column_bit, row_bit)
        y = jnp.where(is_transposed, row_bit, column_bit)
        index = (index << 2) | ((3 * x) ^ y)
        is_transposed = is_transposed ^ y ^ 1
        is_rotated = is_rotated ^ (x & (y ^ 1))
    return index


def list_curve_names() -> list[str]:
    """Returns the names of the built-in and the registered scan orders."""
    return [_RASTER_CURVE, *_CURVES]


def _make_directions(name: str, height: int, width: int) -> list[tuple[Array, Array]]:
    """Returns (permutation, inverse permutation) for each of a curve's four directions."""
    length = height * width
    indices = jnp.arange(length, dtype=jnp.int32)
    if name == _RASTER_CURVE:
        forward = indices, indices
        mirrored = (
            indices % height * width + indices // height,
            indices % width * height + indices // width,
        )
    else:
        require(name in _CURVES, format_unknown_name("scan order", name, list_curve_names()))
        # jnp.indices rejects the symbolic sizes of an ONNX export.
        grids = (jax.lax.broadcasted_iota(jnp.int32, (height, width), axis) for axis in (0, 1))
        steps = _CURVES[name](*grids)
        pixels = _invert_permutation(steps.ravel())
        mirrored = pixels + width - 1 - 2 * (pixels % width), steps[:, ::-1].ravel()
        forward = pixels, steps.ravel()
    directions = []
    for permutation, inverse in forward, mirrored:
        rotated = length - 1 - permutation, inverse[::-1]
        directions += [(permutation, inverse), rotated]
    return directions


def make_scan_orders(
    curves: Sequence[str], directions: Sequence[int], height: int, width: int
) -> ScanOrders:
    """Returns the orders of one head for each curve and direction, grouped by curve.

    Args:
        curves: Names from `list_curve_names`.
        directions: Direction 0 is the curve itself, and 2 its horizontal mirror image (for "2d",
            column-major order). Directions 1 and 3 are those two rotated by 180 degrees.
        height: The feature map's height.
        width: The feature map's width.

    Raises:
        InputError: If a curve is unknown, or does not support the size.
    """
    directions_by_curve = [_make_directions(name, height, width) for name in curves]
    heads = [available[index] for available in directions_by_curve for index in directions]
    permutations, inverses = zip(*heads, strict=True)
    return ScanOrders(jnp.stack(permutations), jnp.stack(inverses))


def make_first_directions(
    curves: Sequence[str], direction_count: int, height: int, width: int
) -> ScanOrders:
    """Returns `make_scan_orders` for the first `direction_count` directions of each curve.

    Raises:
        InputError: If `direction_count` is not 1, 2 or 4, or `curves` is empty or a string.
    """
    require(direction_count in (1, 2, 4), f"directions must be 1, 2 or 4, got {direction_count}")
    require(
        curves and not isinstance(curves, str),
        f"curves must be a non-empty tuple of names, such as ('2d',), got {curves!r}",
    )
    return make_scan_orders(curves, range(direction_count), height, width)
