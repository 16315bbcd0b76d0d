"""Scores an upscaler on City100's real optical zoom, by its gain in RGB PSNR over Lanczos.

python -m experiments.optical_zoom MODEL DIRECTORY

Each NAMEL.PNG is a wide-angle photograph that was upscaled to the size of the close-up NAMEH.PNG.
The input is the former, downscaled bicubically by the model's scale factor.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import jaxrestore
from jaxrestore import cli
from jaxrestore.errors import require
from jaxrestore.imaging.padding import crop_to_multiple
from jaxrestore.imaging.resizing import downscale_bicubic, resample
from jaxrestore.io.image_reader import read_image
from jaxrestore.metrics import psnr

if TYPE_CHECKING:  # JAX must not be imported before `run_command` has selected the platform.
    from jaxrestore.inference.interface import BaseRestorer

_INPUT_SUFFIX, _TARGET_SUFFIX = "L.PNG", "H.PNG"


def compute_gain(restorer: "BaseRestorer", input_path: Path) -> float:
    """Returns the gain in dB over Lanczos upscaling, for the pair of `input_path`."""
    target_path = input_path.with_name(input_path.name.removesuffix(_INPUT_SUFFIX) + _TARGET_SUFFIX)
    target = crop_to_multiple(read_image(target_path).pixels, restorer.scale)
    image = downscale_bicubic(read_image(input_path).pixels, restorer.scale)
    baseline = resample(image, len(target), target.shape[1], "lanczos")
    return psnr(restorer(image), target) - psnr(baseline, target)


def main(argv: Sequence[str]) -> None:
    """Prints the mean and the minimum gain."""
    require(len(argv) == 2, f"expected MODEL and DIRECTORY, got {list(argv)}")
    model, directory = argv
    input_paths = sorted(Path(directory).glob(f"*{_INPUT_SUFFIX}"))
    require(input_paths, f"{directory} has no file whose name ends in {_INPUT_SUFFIX}")
    restorer = jaxrestore.load(model, precision="float32")
    gains = [compute_gain(restorer, path) for path in input_paths]
    print(f"{len(gains)} pairs: mean gain {np.mean(gains):.2f} dB, minimum {min(gains):.2f} dB")


if __name__ == "__main__":
    cli.run_command(main)
