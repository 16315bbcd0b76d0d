"""Restores one video file."""

import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from jaxrestore.errors import require
from jaxrestore.imaging.types import FloatImage
from jaxrestore.inference.value_range import estimate_video_range

if TYPE_CHECKING:
    from jaxrestore.inference.interface import BaseRestorer

_RANGE_SAMPLE_COUNT = 200


def restore_video(
    restorer: "BaseRestorer",
    input_path: Path,
    output_path: Path,
    *,
    quality: int,
    ensemble: bool,
    strength: float,
) -> set[str]:
    """Restores the video at `input_path`, and writes it to `output_path`.

    Args:
        quality: From 1 to 100, for the encoder.
        ensemble: As for `restorer.map`.
        strength: As for `restorer.map`.

    Returns:
        The names of the input's streams, side data and tags that were not preserved.

    Raises:
        InputError: If PyAV is not installed, the model is not RGB to RGB, or the video is corrupt
            or too large.
    """
    require(
        importlib.util.find_spec("av"),
        f"{input_path} is a video, which requires jaxrestore's `video` extra: pip install av, or"
        " uv run --extra video",
    )
    require(
        restorer.channel_counts == (3, 3),
        f"{input_path} is a video, which requires a model from RGB to RGB; got input and output"
        f" channel counts of {restorer.channel_counts}",
    )
    from jaxrestore.io.video.probing import probe_video
    from jaxrestore.io.video.rewriting import rewrite_video, sample_frames

    info = probe_video(input_path, restorer.scale)
    samples = sample_frames(info, _RANGE_SAMPLE_COUNT)
    value_range = estimate_video_range(samples, restorer.all_weights)
    samples.close()

    def restore_frames(frames: Iterator[FloatImage]) -> Iterator[FloatImage]:
        total = info.packet_count * (2 if info.first_frame.interlaced_frame else 1)
        progress = tqdm(frames, input_path.name, total, leave=False, unit="frame", disable=None)
        # Temporal smoothing needs frames of one shape, so it restarts when the resolution changes.
        for _, group in itertools.groupby(progress, lambda frame: frame.shape):
            yield from restorer.map(
                group,
                clip=False,
                ensemble=ensemble,
                strength=strength,
                value_range=value_range,
                steady=True,
            )

    return rewrite_video(info, output_path, restore_frames, quality)
