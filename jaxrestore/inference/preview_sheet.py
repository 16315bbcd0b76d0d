"""Renders a crop of an image under several models and strengths."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw

from jaxrestore.errors import require
from jaxrestore.imaging.conversion import from_float, to_rgb
from jaxrestore.imaging.padding import ceil_div, round_down
from jaxrestore.imaging.resizing import resize_bicubic
from jaxrestore.imaging.types import FloatImage
from jaxrestore.inference.planning import is_local_model
from jaxrestore.inference.restorer import Restorer, load
from jaxrestore.inference.value_range import (
    estimate_integer_range,
    estimate_video_range,
    get_file_range,
    normalize_range,
)
from jaxrestore.io import image_reader, image_writer
from jaxrestore.io.image_reader import DecodedImage, ImageHeader
from jaxrestore.io.metadata import ICC, Metadata
from jaxrestore.io.metadata_reader import read_metadata

type Window = tuple[slice, slice]

_CONTEXT_PIXELS = 28
"""What a local model sees around the crop, so that the crop has no border effects."""
_LABEL_HEIGHT, _GAP, _FONT_SIZE = 22, 4, 14


def _normalize_to_rgb(image: DecodedImage, metadata: Metadata, task: str) -> FloatImage:
    color = image.pixels[..., : 3 if image.header.is_rgb else 1]
    value_range = get_file_range(color, metadata.bit_depth) or estimate_integer_range(color, [task])
    return to_rgb(np.nan_to_num(normalize_range(color, value_range).clip(0, 1), copy=False))


def _get_window(shape: tuple[int, ...], center: tuple[int, int], size: int) -> Window:
    """Returns the square of `size` that is nearest to `center` within an image of `shape`."""
    rows, columns = (
        slice(start := max(0, min(position - size // 2, length - size)), min(start + size, length))
        for position, length in zip(center[::-1], shape[:2], strict=True)
    )
    return rows, columns


def render_crop(
    restorer: Restorer, image: FloatImage, center: tuple[int, int], size: int
) -> tuple[FloatImage, FloatImage]:
    """Returns a crop of `image` around `center` (x, y) at strengths 0 and 1.

    Both have up to `size` output pixels on a side. The second is what `restorer` gives for that
    part of the whole image, but a local model computes only the crop and its context.
    """
    scale, input_size = restorer.scale, ceil_div(size, restorer.scale)
    window = _get_window(image.shape, center, input_size)
    context = slice(0, image.shape[0]), slice(0, image.shape[1])
    if is_local_model(restorer.weights):
        # It starts on the network's downsampling grid, as the whole image does.
        rows, columns = (
            slice(round_down(axis.start, restorer.weights.config.multiple), axis.stop)
            for axis in _get_window(image.shape, center, input_size + 2 * _CONTEXT_PIXELS)
        )
        context = rows, columns
    # A dark crop must get the gain of the whole image, as a frame gets that of its video.
    value_range = estimate_video_range([image], restorer.all_weights)
    source = image[context]
    (restored,) = restorer.map([source], value_range=value_range, clip=False, steady=True)
    baseline = source if scale == 1 else resize_bicubic(source, *restored.shape[:2])
    rows, columns = (
        slice((inner.start - outer.start) * scale, (inner.stop - outer.start) * scale)
        for inner, outer in zip(window, context, strict=True)
    )
    return baseline[rows, columns][:size, :size], restored[rows, columns][:size, :size].clip(0, 1)


def write_preview_sheet(
    image_path: Path,
    output_path: Path,
    models: Sequence[str],
    strengths: Sequence[float],
    center: tuple[int, int] | None,
    size: int,
) -> None:
    """Writes a sheet with a row for each of `models`: the input, then each of `strengths`.

    Args:
        center: The x and y of the crop's centre, or None for that of the image.
        size: The width and height of a panel.

    Raises:
        InputError: If the image cannot be read, `center` is outside it, or a model is not from
            RGB to RGB.
    """
    decoded = image_reader.read_image(image_path)
    height, width = decoded.pixels.shape[:2]
    center = center or (width // 2, height // 2)
    require(
        center[0] < width and center[1] < height,
        f"--center {center[0]} {center[1]} is outside {image_path}, which is {width}x{height}",
    )
    metadata = read_metadata(image_path.read_bytes())
    restorers = [load(name, exact=False, progress=True) for name in models]
    cell_width, cell_height = size + _GAP, size + _LABEL_HEIGHT
    sheet_size = (len(strengths) + 1) * cell_width - _GAP, len(models) * cell_height
    sheet = PIL.Image.new("RGB", sheet_size, "white")
    for row, (name, restorer) in enumerate(zip(models, restorers, strict=True)):
        require(
            restorer.channel_counts == (3, 3),
            f"preview needs models from RGB to RGB, but {name} has {restorer.channel_counts}",
        )
        image = _normalize_to_rgb(decoded, metadata, restorer.weights.task)
        baseline, restored = render_crop(restorer, image, center, size)
        labels = ["input" if restorer.scale == 1 else f"input, bicubic x{restorer.scale}"]
        labels += [f"{name}, strength {strength:g}" for strength in strengths]
        for column, (label, strength) in enumerate(zip(labels, [0, *strengths], strict=True)):
            left, top = column * cell_width, row * cell_height
            panel = from_float(baseline + strength * (restored - baseline), np.uint8)
            sheet.paste(PIL.Image.fromarray(panel), (left, top + _LABEL_HEIGHT))
            position = left + _GAP, top + _GAP
            PIL.ImageDraw.Draw(sheet).text(position, label, "black", font_size=_FONT_SIZE)
    pixels = np.asarray(sheet)
    has_profile = decoded.header.is_rgb and ICC in metadata.items
    sheet_metadata = Metadata({ICC: metadata.items[ICC]} if has_profile else {})
    sheet_image = DecodedImage(pixels, ImageHeader.from_shape(pixels.shape, pixels.dtype))
    encoded = image_writer.encode_image(output_path, sheet_image, sheet_metadata)
    image_writer.write_bytes(output_path, encoded)
