"""Reads image files into arrays, with their depth, alpha and bands."""

import contextlib
import dataclasses
import io
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import PIL.Image
import pyvips

from jaxrestore.errors import InputError, require
from jaxrestore.imaging.conversion import invert_first_channel
from jaxrestore.imaging.limits import MAX_PIXELS, check_image_size
from jaxrestore.imaging.transforms import apply_orientation
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io import containers, formats
from jaxrestore.io.vips_warnings import collect_decoder_warnings

CONVERTED_SPACES = ("cmyk", "lab", "labq", "labs")
"""The libvips colour spaces that are converted to RGB on reading."""
_DTYPES = {"uchar": np.uint8, "ushort": np.uint16, "float": np.float32, "double": np.float64}
_ARRAY_DTYPES = (("u", 1), ("u", 2), ("f", 4), ("f", 8))
_MAX_SAMPLES = 8 * MAX_PIXELS
_JPEG_TIFF_COMPRESSIONS = (6, 7)
_PREVIEW_OR_MASK_BITS = 0b101
_CORRUPTION_WARNING = re.compile(
    "premature end|bad Huffman|bad arithmetic|instead of RST|Inconsistent progression",
    re.IGNORECASE,
)
"""The warnings of libjpeg that mean lost pixels. Cameras cause others, which are harmless."""
_CONVERSION_ADVICE = (
    "convert it to PNG, or to a TIFF of 8 or 16 bits with Deflate or LZW compression"
)

pyvips.cache_set_max(0)  # Its cache would hold whole photographs, and stale ones.
for library in ("pyvips", "tifffile"):
    logging.getLogger(library).setLevel(logging.CRITICAL)


class ImageHeader(NamedTuple):
    """The shape, dtype and channel layout of an image, with its EXIF orientation applied."""

    height: int
    width: int
    dtype: np.dtype
    channels: int
    has_alpha: bool
    """Whether the last channel is transparency."""
    is_rgb: bool
    """Whether the first three channels are red, green and blue."""

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], dtype: Any) -> "ImageHeader":
        """Returns the header of a gray, gray-alpha, RGB or RGBA image of `shape` and `dtype`."""
        height, width, channels = shape
        return cls(height, width, np.dtype(dtype), channels, channels in (2, 4), channels in (3, 4))


@dataclasses.dataclass(frozen=True)
class DecodedImage:
    """An image's pixels, with its EXIF orientation applied, and what their channels mean."""

    pixels: ImageArray
    header: ImageHeader


class OpenedImage(NamedTuple):
    """An image of which only the header has been read."""

    header: ImageHeader
    decode: Callable[[], np.ndarray]
    page_count: int = 1
    """Of pages or frames. `decode` returns the first."""


@contextlib.contextmanager
def wrap_decode_errors(name: object) -> Iterator[None]:
    """Converts any error in the block to an InputError that names the file `name`."""
    advice = f"; if it is not corrupt, {_CONVERSION_ADVICE}"
    try:
        yield
    except (InputError, MemoryError):
        raise
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"cannot read {name} ({reason}){'' if error.errno else advice}") from error
    except Exception as error:  # Each decoder has its own error types for a corrupt file.
        reason = (getattr(error, "detail", "") or str(error)).strip().partition("\n")[0]
        raise InputError(f"cannot read {name} ({reason}){advice}") from error


def _open_stream(source: Path | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def open_with_vips(source: Path | bytes, fail_on: str = "error") -> Any:
    """Returns a pyvips image of which only the header has been read."""
    if isinstance(source, bytes):
        return pyvips.Image.new_from_buffer(source, "", fail_on=fail_on)
    # Through a descriptor, since libvips would take "[1]" at the end of a name for options.
    with source.open("rb") as file:
        vips_source = pyvips.Source.new_from_descriptor(file.fileno())
    return pyvips.Image.new_from_source(vips_source, "", fail_on=fail_on)


def _wrap_vips_image(image: Any, name: object) -> OpenedImage:
    if image.interpretation in CONVERTED_SPACES:
        image = image.colourspace("rgb16" if image.format != "uchar" else "srgb")
    require(
        image.format in _DTYPES, f"{name} has samples of type {image.format}; {_CONVERSION_ADVICE}"
    )
    image = image.autorot()
    header = ImageHeader.from_shape((image.height, image.width, image.bands), _DTYPES[image.format])
    page_count = image.get("n-pages") if image.get_typeof("n-pages") else 1
    return OpenedImage(header, image.numpy, page_count)


def _decode_with_vips(source: Path | bytes, name: object, fail_on: str) -> np.ndarray:
    return _wrap_vips_image(open_with_vips(source, fail_on), name).decode()


def _decode_jpeg_data(source: Path | bytes, name: object) -> np.ndarray:
    """libjpeg only warns of corrupt data, and fills the missing pixels with gray."""
    with contextlib.suppress(pyvips.Error):
        return _decode_with_vips(source, name, "warning")
    with _open_stream(source) as file:
        warnings = collect_decoder_warnings(file.read()).splitlines()
    if corruption := next(filter(_CORRUPTION_WARNING.search, warnings), None):
        raise ValueError(corruption)
    return _decode_with_vips(source, name, "error")


def _open_jpeg(source: Path | bytes, name: object) -> OpenedImage:
    def decode() -> np.ndarray:
        with _open_stream(source) as file:
            data = file.read()
        # Some cameras omit the end marker. An interrupted copy leaves zeros in its place, and
        # libjpeg would decode them as pixels.
        if not data.endswith(containers.JPEG_END) and containers.open_jpeg(data)[1] is None:
            data = data.rstrip(b"\0") + containers.JPEG_END
        return _decode_jpeg_data(data, name)

    return _wrap_vips_image(open_with_vips(source), name)._replace(decode=decode)


def _open_with_pillow(source: Path | bytes) -> OpenedImage:
    with _open_stream(source) as file, PIL.Image.open(file) as image:
        mode = {"1": "L", "L": "L", "RGBA": "RGBA"}.get(image.mode, "RGB")
        header = ImageHeader.from_shape((image.height, image.width, len(mode)), np.uint8)

    def decode() -> np.ndarray:
        with _open_stream(source) as file, PIL.Image.open(file) as image:
            return np.asarray(image.convert(mode))

    return OpenedImage(header, decode)


def _open_array(
    shape: tuple[int, ...], dtype: Any, decode: Callable[[], np.ndarray], name: object
) -> OpenedImage:
    if dtype.kind == "f":
        dtype = np.dtype(np.float64 if dtype.itemsize > 4 else np.float32)
    require(
        len(shape) in (2, 3) and all(shape) and (dtype.kind, dtype.itemsize) in _ARRAY_DTYPES,
        f"{name} contains {dtype} of shape {shape}; expected (height, width[, channels]) of uint8,"
        " uint16 or floats",
    )
    return OpenedImage(
        ImageHeader.from_shape((*shape, 1)[:3], dtype.name)._replace(has_alpha=False), decode
    )


def _open_float64_tiff(source: Path | bytes, page: Any, name: object) -> OpenedImage:
    """libvips cannot read these."""
    import tifffile

    orientation = int(page.tags.valueof("Orientation", 1))
    size = page.imagelength, page.imagewidth
    shape = *(size[::-1] if orientation >= 5 else size), page.samplesperpixel

    def decode() -> np.ndarray:
        with _open_stream(source) as file:
            planes = tifffile.imread(file, key=0).reshape(page.shaped)[:, 0]
        return apply_orientation(np.moveaxis(planes, 0, 2).reshape(*size, -1), orientation)

    return OpenedImage(ImageHeader.from_shape(shape, np.float64), decode)


def _open_tiff(source: Path | bytes, name: object) -> OpenedImage:
    import tifffile

    with _open_stream(source) as file, tifffile.TiffFile(file) as tiff:
        first = tiff.pages.first
        require(
            not (first.is_dng or first.is_reduced), f"{name} is {formats.RAW.unsupported_reason}"
        )
        page_count = sum(not p.aspage().subfiletype & _PREVIEW_OR_MASK_BITS for p in tiff.pages)
        is_one_array = page_count > 1 and tiff.is_shaped and len(tiff.series) == 1
        stack = tiff.series[0] if is_one_array else None
        extra_samples, photometric = first.extrasamples, first.photometric
    if stack and stack.ndim == 3 and stack.shape[2] < min(stack.shape[:2]):
        # tifffile saves an array of many bands as a page for each row.
        def decode_stack() -> np.ndarray:
            with _open_stream(source) as file:
                return tifffile.imread(file)

        return _open_array(stack.shape, stack.dtype, decode_stack, name)
    is_jpeg = first.compression in _JPEG_TIFF_COMPRESSIONS
    is_raw_ycbcr = photometric == tifffile.PHOTOMETRIC.YCBCR and not is_jpeg
    # libvips leaves the first kind unconverted, and cannot open the second.
    if is_raw_ycbcr or (photometric == tifffile.PHOTOMETRIC.CIELAB and first.bitspersample == 8):
        return _open_with_pillow(source)._replace(page_count=page_count)
    if first.dtype == np.float64:
        header, decode_stored, _ = _open_float64_tiff(source, first, name)
    else:
        header, decode_stored, _ = _wrap_vips_image(open_with_vips(source), name)
    header = header._replace(
        has_alpha=header.has_alpha and not (extra_samples and extra_samples[-1] == 0),
        is_rgb=header.channels >= 3 and photometric > tifffile.PHOTOMETRIC.MINISBLACK,
    )

    def decode() -> np.ndarray:
        pixels = _decode_jpeg_data(source, name) if is_jpeg else decode_stored()
        # libvips inverts only integers.
        is_negative = photometric == tifffile.PHOTOMETRIC.MINISWHITE and header.dtype.kind == "f"
        return invert_first_channel(np.atleast_3d(pixels)) if is_negative else pixels

    return OpenedImage(header, decode, page_count)


def _open_heic(source: Path | bytes) -> OpenedImage:
    """The libvips of its wheels has no decoder for HEVC."""
    import pillow_heif

    heic = pillow_heif.open_heif(source, convert_hdr_to_8bit=False, hdr_to_16bit=True)
    layout, _, depth = heic.mode.partition(";")
    shape = *heic.size[::-1], len(layout)
    return OpenedImage(
        ImageHeader.from_shape(shape, "uint16" if depth else "uint8"), lambda: np.array(heic)
    )


def open_image(source: Path | bytes, name: object = None) -> OpenedImage:
    """Reads the header of `source`, whose format is taken from its content. No limit applies."""
    with _open_stream(source) as file:
        signature = file.read(8)
    if signature.startswith(formats.NUMPY_SIGNATURE):
        is_file = isinstance(source, Path)
        array = np.load(source if is_file else _open_stream(source), "r" if is_file else None)
        return _open_array(array.shape, array.dtype, lambda: np.array(array), name)
    if signature.startswith(b"BM"):
        return _open_with_pillow(source)
    if signature.startswith(containers.TIFF_SIGNATURES):
        return _open_tiff(source, name)
    if signature.startswith(b"\xff\xd8"):
        return _open_jpeg(source, name)
    # libvips only warns of a corrupt GIF frame.
    image = open_with_vips(source, "warning" if signature.startswith(b"GIF") else "error")
    opened = _wrap_vips_image(image, name)
    if image.get_typeof("heif-compression"):  # One of its images is marked as the primary one.
        is_hevc = image.get("heif-compression") == "hevc"
        return _open_heic(source) if is_hevc else opened._replace(page_count=1)
    if signature.startswith(b"\x89PNG"):
        # libvips does not see an animated PNG's frames, which are announced before the pixels.
        with _open_stream(source) as file:
            is_animated = b"acTL" in dict(containers.iterate_png_chunks(file, b"IDAT"))
        return opened._replace(page_count=2 if is_animated else 1)
    return opened


def _open_checked(source: Path | bytes, name: object, keep_float64: bool) -> OpenedImage:
    if isinstance(source, Path) and (file_format := formats.get_format(source)).name:
        require(not file_format.unsupported_reason, f"{name} is {file_format.unsupported_reason}")
    opened = open_image(source, name)
    height, width, dtype, channel_count, *_ = opened.header
    check_image_size(width, height, name)
    require(
        height * width * channel_count <= _MAX_SAMPLES,
        f"{name} is {width}x{height} with {channel_count} channels, over the limit of"
        f" {_MAX_SAMPLES // 10**6} million samples; crop it",
    )
    require(
        opened.page_count == 1,
        f"{name} has several pages or frames; save each as a file of its own",
    )
    if dtype == np.float64 and not keep_float64:
        return opened._replace(header=opened.header._replace(dtype=np.dtype(np.float32)))
    return opened


def read_header(source: Path | bytes, name: object = None) -> ImageHeader:
    """Returns the header that `read_image` would, without decoding the pixels."""
    with wrap_decode_errors(name or source):
        return _open_checked(source, name or source, keep_float64=False).header


def read_image(
    source: Path | bytes, name: object = None, keep_float64: bool = False
) -> DecodedImage:
    """Decodes a file or its bytes, with its EXIF orientation applied.

    Args:
        name: What errors call the file. By default, `source`.
        keep_float64: False converts such samples to float32.

    Raises:
        InputError: If the file is corrupt, too large, or of an unsupported kind.
    """
    with wrap_decode_errors(name or source):
        header, decode, _ = _open_checked(source, name or source, keep_float64)
        pixels = decode().reshape(header.height, header.width, header.channels)
    return DecodedImage(pixels.astype(header.dtype, copy=False), header)
