"""The input images and the timing helpers that the benchmark's parts share."""

import dataclasses
from collections.abc import Callable

import numpy as np

from experiments import VALIDATION_PHOTO_PATH
from experiments.benchmarks import Row
from jaxrestore.analysis.measure import summarize_timings, time_calls
from jaxrestore.imaging.padding import pad_to_size
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io import image_reader

type Call = Callable[[], object]

_NOISE_LEVEL_COUNT = 16


def make_noisy_image(height: int, width: int) -> ImageArray:
    """Returns a (height, width, 3) uint8 image: a mirrored photograph plus seeded uniform noise."""
    photo = image_reader.read_image(VALIDATION_PHOTO_PATH).pixels
    noise = np.random.default_rng(0).integers(0, _NOISE_LEVEL_COUNT, (height, width, 3), np.uint8)
    return pad_to_size(photo, height, width)[:height, :width] + noise


def time_work(description: str, call: Call, repeats: int = 5, warmup_calls: int = 1) -> Row:
    """Returns the fields of `Timing` for `call`, and `description` under the key `work`."""
    return {"work": description} | dataclasses.asdict(time_calls(call, repeats, warmup_calls))


def measure_time_ratio(numerator: Call, denominator: Call, repeats: int) -> dict[str, float]:
    """Returns the median, minimum and maximum ratio of the durations of two warmed-up calls.

    The calls alternate, because the speed of a shared machine drifts within minutes.
    """

    def time_once(call: Call) -> float:
        return time_calls(call, repeats=1, warmup_calls=0).median

    return summarize_timings(
        [time_once(numerator) / time_once(denominator) for _ in range(repeats)]
    )
