"""Smooth random fields, for degradations that vary across an image."""

import cv2
import numpy as np
from jaxtyping import Float32

type Rng = np.random.Generator
type ScalarField = Float32[np.ndarray, "h w 1"]

_GRID_SIZE_RANGE = 2, 5
_EPSILON = np.float32(1e-6)


def sample_smooth_field(shape: tuple[int, ...], rng: Rng) -> ScalarField:
    """Returns a field in [0, 1] of size `shape[:2]`, interpolated from a small random grid."""
    grid = rng.random(rng.integers(*_GRID_SIZE_RANGE, 2), np.float32)
    field = cv2.resize(grid, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)
    return normalize_range(field[..., None])


def normalize_range(field: ScalarField) -> ScalarField:
    """Maps the minimum of `field` to 0 and its maximum to 1. A constant field becomes 0."""
    return (field - field.min()) / (np.ptp(field) + _EPSILON)
