"""The error measure that numerical tests share."""

import numpy as np


def compute_relative_error(actual, expected):
    """Returns norm(actual - expected) / norm(expected) in float64, or 0 if they are equal."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error_norm = np.linalg.norm(actual - expected)
    return error_norm / np.linalg.norm(expected) if error_norm else 0.0
