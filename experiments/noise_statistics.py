"""Compares simulated camera noise with the real noise in pairs of noisy and clean images.

python -m experiments.noise_statistics NOISY_DIRECTORY CLEAN_DIRECTORY
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxrestore import cli
from jaxrestore.degradations.camera import add_camera_noise
from jaxrestore.errors import require
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.types import FloatImage
from jaxrestore.io.image_reader import read_image

_CROP_SIZE = 240
_CAMERAS_PER_IMAGE = 4
_LAGS = 1, 4
_PERCENTILES = 5, 50, 95


def _compute_autocorrelation(noise: FloatImage, lag: int) -> float:
    vertical, horizontal = noise[lag:] * noise[:-lag], noise[:, lag:] * noise[:, :-lag]
    return float((vertical.mean() + horizontal.mean()) / 2 / np.square(noise).mean())


def compute_noise_statistics(noise: FloatImage) -> dict[str, float]:
    """Returns the color balance and the spatial correlation of RGB `noise`, by name."""
    noise = noise - noise.mean((0, 1))
    luma = noise.mean(2, keepdims=True)
    chroma = noise - luma
    green_magenta = noise @ np.array([-1, 2, -1]) / np.sqrt(6)
    red_blue = noise @ np.array([1, 0, -1]) / np.sqrt(2)
    statistics = {
        "chroma / luma": float(chroma.std() / luma.std()),
        "green-magenta / red-blue": float(green_magenta.std() / red_blue.std()),
    }
    for name, component in ("luma", luma), ("chroma", chroma):
        for lag in _LAGS:
            statistics[f"{name} correlation at {lag}"] = _compute_autocorrelation(component, lag)
    return statistics


def main(argv: Sequence[str]) -> None:
    """Prints percentiles of each statistic. The two directories' files are paired in order."""
    require(len(argv) == 2, f"expected NOISY_DIRECTORY and CLEAN_DIRECTORY, got {list(argv)}")
    noisy_paths, clean_paths = (sorted(Path(directory).iterdir()) for directory in argv)
    rng, real_rows, simulated_rows = np.random.default_rng(0), [], []
    for paths in zip(noisy_paths, clean_paths, strict=True):
        noisy, clean = (to_float(read_image(p).pixels[:_CROP_SIZE, :_CROP_SIZE]) for p in paths)
        real_rows.append(compute_noise_statistics(noisy - clean))
        for _ in range(_CAMERAS_PER_IMAGE):
            simulated = add_camera_noise(clean, np.float32((noisy - clean).std()), rng)
            simulated_rows.append(compute_noise_statistics(simulated - clean))
    print(f"{f'Percentiles {_PERCENTILES}':<28}{'Real':>18}{'Simulated':>24}")
    for name in real_rows[0]:
        real, simulated_values = (
            "".join(f"{x:6.2f}" for x in np.percentile([row[name] for row in rows], _PERCENTILES))
            for rows in (real_rows, simulated_rows)
        )
        print(f"{name:<28}{real}{simulated_values:>24}")


if __name__ == "__main__":
    cli.run_command(main)
