"""Restores one image file."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxrestore.errors import require
from jaxrestore.imaging.limits import check_output_size
from jaxrestore.imaging.resizing import repeat_pixels, resize_bicubic
from jaxrestore.imaging.transforms import apply_orientation, concatenate_side_by_side
from jaxrestore.imaging.types import ImageArray
from jaxrestore.inference.jobs import Job
from jaxrestore.inference.value_range import ValueRange, get_file_range, normalize_range
from jaxrestore.io import formats, image_reader, image_writer
from jaxrestore.io.image_diff import find_losses
from jaxrestore.io.image_reader import DecodedImage, ImageHeader
from jaxrestore.io.metadata import MASK, Metadata, transform_metadata
from jaxrestore.io.metadata_reader import read_metadata

if TYPE_CHECKING:
    from jaxrestore.inference.interface import BaseRestorer

_MIN_CHECKED_BYTES = 1 << 28


@dataclasses.dataclass(frozen=True)
class RestoreOptions:
    """The flags of `restore` that apply to each file."""

    overwrite: bool = False
    ensemble: bool = False
    side_by_side: bool = False
    quality: int = 95
    strength: float = 1


def _count_restored_channels(header: ImageHeader, restorer: "BaseRestorer") -> int:
    """Returns how many channels, from the first, the restorer gets. The rest are copied."""
    expected = restorer.channel_counts[0]
    if header.channels in (1, expected) or header.has_alpha:
        return header.channels
    require(
        header.is_rgb and expected == 3,
        f"it has {header.channels} bands, and this model takes {expected}",
    )
    return 3


def _get_output_header(header: ImageHeader, restorer: "BaseRestorer") -> ImageHeader:
    input_channels, output_channels = restorer.channel_counts
    scale = restorer.scale
    header = header._replace(height=header.height * scale, width=header.width * scale)
    if output_channels == input_channels:
        return header
    return header._replace(
        channels=output_channels + max(0, header.channels - input_channels),
        has_alpha=header.has_alpha and header.channels > input_channels,
        is_rgb=output_channels == 3,
    )


def _check_host_memory(header: ImageHeader) -> None:
    # The float result, its conversion and its encoding exist at the same time.
    bytes_per_sample = np.float32().itemsize + 2 * header.dtype.itemsize
    required = header.height * header.width * header.channels * bytes_per_sample
    if required < _MIN_CHECKED_BYTES:
        return
    from jaxrestore.runtime.memory import get_host_memory_limit

    limit = get_host_memory_limit()
    require(
        required <= limit,
        f"its output of {header.width}x{header.height} pixels needs {required / 2**30:.1f} GiB of"
        f" memory, and this process can allocate {limit / 2**30:.1f} GiB; crop it",
    )


def _find_nodata(pixels: ImageArray, metadata: Metadata) -> Bool[np.ndarray, "h w"] | None:
    """Returns the pixels that the file marks as missing, or that are not finite, if any."""
    masks = []
    if pixels.dtype.kind == "f":
        masks.append(~np.isfinite(pixels).all(2))
    if metadata.nodata is not None:
        with np.errstate(over="ignore"):
            is_nodata = pixels == metadata.nodata
        # In 8 bits, 0 and 255 are also ordinary values of a single channel.
        masks.append(is_nodata.all(2) if pixels.dtype == np.uint8 else is_nodata.any(2))
    if MASK in metadata.items:
        mask = apply_orientation(metadata.items[MASK][..., None], metadata.orientation)
        masks.append(~mask[..., 0])
    nodata = np.logical_or.reduce(masks)
    return nodata if nodata.any() else None


def _separate_from_nodata(output: ImageArray, original: ImageArray, nodata: float) -> None:
    """Moves by one level each valid integer sample that the model happened to make `nodata`."""
    was_valid = repeat_pixels(original != nodata, len(output) // len(original))
    if (collides := (output == nodata) & was_valid).any():
        output[collides] = nodata - 1 if nodata else 1


def _restore_pixels(
    restorer: "BaseRestorer",
    image: DecodedImage,
    channel_count: int,
    metadata: Metadata,
    options: RestoreOptions,
) -> tuple[ImageArray, ValueRange | None]:
    """Returns the restored pixels, and the range that was taken for black and white."""
    source, extra_bands = np.split(image.pixels, [channel_count], 2)
    color_channels = slice(channel_count - image.header.has_alpha)
    nodata = _find_nodata(source[..., color_channels], metadata)
    if nodata is not None:
        source = np.ma.masked_array(source, np.broadcast_to(nodata[..., None], source.shape))
    value_range = get_file_range(source[..., color_channels], metadata.bit_depth)
    restored = restorer(
        source,
        clip=False,
        ensemble=options.ensemble,
        strength=options.strength,
        value_range=value_range,
    )
    output = np.asarray(restored)
    if extra_bands.size:
        # Interpolation would mix no-data values into their neighbours.
        if restorer.scale == 1 or metadata.nodata is not None or not np.isfinite(extra_bands).all():
            extra_bands = repeat_pixels(extra_bands, restorer.scale)
        else:
            extra_bands = resize_bicubic(extra_bands, *output.shape[:2])
        output = np.dstack([output, extra_bands])
    is_integer = output.dtype.kind != "f" and output.shape[2] == image.header.channels
    if is_integer and metadata.nodata is not None:
        _separate_from_nodata(output, image.pixels, metadata.nodata)
    return output, value_range


def _scale_for_display(image: DecodedImage, value_range: ValueRange | None) -> ImageArray:
    """Maps a float image's range to [0, 1], which is what integer formats can store."""
    if image.pixels.dtype.kind != "f" or value_range in (None, (0, 1)):
        return image.pixels
    pixels = normalize_range(image.pixels, value_range)
    if image.header.has_alpha and image.pixels[..., -1].max() <= 1:
        pixels[..., -1] = image.pixels[..., -1]
    return pixels


def restore_image_file(
    restorer: "BaseRestorer",
    job: Job,
    options: RestoreOptions,
    device_lock: contextlib.AbstractContextManager[object],
) -> set[str]:
    """Runs `job`, and returns the names of the input's parts that were not preserved.

    `device_lock` is held while the model runs.

    Raises:
        InputError: If the input cannot be read, the output cannot store it, or the output would
            replace an input of which it lacks a part.
    """
    header = image_reader.read_header(job.input_path)
    check_output_size(header.width, header.height, restorer.scale, job.input_path)
    channel_count = _count_restored_channels(header, restorer)
    output_header = _get_output_header(header, restorer)
    image_writer.check_writable(job.output_path, output_header)
    _check_host_memory(output_header)
    metadata = read_metadata(job.input_path.read_bytes())
    image = image_reader.read_image(job.input_path, keep_float64=True)
    with device_lock:
        pixels, value_range = _restore_pixels(restorer, image, channel_count, metadata, options)

    restored = DecodedImage(pixels, output_header)
    if "float32" not in formats.get_format(job.output_path).dtypes:
        restored = DecodedImage(_scale_for_display(restored, value_range), output_header)
    output_metadata = transform_metadata(metadata, header.height, header.width, restorer.scale)
    encoded = image_writer.encode_image(job.output_path, restored, output_metadata, options.quality)
    losses = find_losses(metadata, restored, encoded)
    require(
        not (losses and job.is_in_place),
        f"replacing it would lose {'; '.join(sorted(losses))}; choose another --output",
    )
    if options.side_by_side and (options.overwrite or not job.comparison_path.exists()):
        panels = (
            _scale_for_display(x, value_range) for x in (image, DecodedImage(pixels, output_header))
        )
        image_writer.write_image(
            job.comparison_path, concatenate_side_by_side(*map(np.nan_to_num, panels))
        )
    image_writer.write_bytes(job.output_path, encoded)
    return losses
