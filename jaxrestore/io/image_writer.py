"""Encodes an image and its metadata, losslessly in every format but JPEG."""

import io
import struct
import textwrap
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pyvips

from jaxrestore.errors import InputError, require
from jaxrestore.imaging.conversion import from_float, invert_first_channel, split_alpha, to_float
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io import containers, formats, tiff_tags
from jaxrestore.io import metadata as names
from jaxrestore.io.files import atomic_write
from jaxrestore.io.formats import Format
from jaxrestore.io.image_reader import DecodedImage, ImageHeader
from jaxrestore.io.metadata import Metadata

_APP0, _APP1, _APP13, _COM = 0xE0, 0xE1, 0xED, 0xFE
_MAX_SEGMENT_BYTES = 65_533
_PNG_CHUNK_OVERHEAD = 12
_METERS_PER_INCH = 0.0254
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25


def check_writable(path: Path, header: ImageHeader) -> None:
    """Raises InputError if the format of `path` cannot store an image with `header`."""
    file_format = formats.get_format(path)
    require(
        file_format.dtypes,
        f"cannot write {path}; end its name in one of {formats.WRITABLE_FORMAT_NAMES}",
    )
    require(
        max(header.height, header.width) <= file_format.max_size,
        f"cannot write {header.width}x{header.height} pixels to {path}, since {file_format.name}"
        f" stores up to {file_format.max_size} on a side; use png",
    )
    require(
        file_format.supports_bands or header.channels - header.has_alpha in (1, 3),
        f"cannot write {header.channels} bands to {path}; use tif",
    )


def _get_dpi(metadata: Metadata) -> tuple[float, float] | None:
    return metadata.resolution.get_pixels_per_inch() if metadata.resolution else None


def _get_integer_density(metadata: Metadata, inches_per_unit: float, limit: int) -> list[int]:
    """Returns the pixels per unit along x and y, then 1; or only their ratio, then 0."""
    density = [dots * inches_per_unit for dots in _get_dpi(metadata) or ()]
    if density and min(density) >= 1 and max(density) <= limit:
        return [*map(round, density), 1]
    x, y = metadata.resolution[:2] if metadata.resolution else (1, 1)
    return [1, 1, 0] if x == y else [*(max(1, round(10_000 * v / max(x, y))) for v in (x, y)), 0]


def _merge_mask_into_alpha(pixels: ImageArray, metadata: Metadata) -> ImageArray:
    if names.MASK not in metadata.items:
        return pixels
    color, alpha = split_alpha(pixels)
    opacity = np.iinfo(pixels.dtype).max if alpha is None else alpha[..., 0]
    return np.dstack([color, np.where(metadata.items[names.MASK], opacity, 0).astype(pixels.dtype)])


def _to_vips(pixels: ImageArray, metadata: Metadata) -> Any:
    spaces = ("b-w", "srgb") if pixels.dtype == np.uint8 else ("grey16", "rgb16")
    image = pyvips.Image.new_from_array(pixels).copy(interpretation=spaces[pixels.shape[2] > 2])
    if profile := metadata.items.get(names.ICC):
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    return image


def _encode_png(image: DecodedImage, metadata: Metadata, quality: int) -> bytes:
    items = metadata.items
    chunks = list(items.get(names.PNG_CHUNKS, ()))
    density = _get_integer_density(metadata, 1 / _METERS_PER_INCH, 2**31 - 1)
    if density != [1, 1, 0]:
        chunks.append((b"pHYs", struct.pack(">LLB", *density)))
    if names.EXIF in items:
        chunks.append((b"eXIf", items[names.EXIF]))
    if names.XMP in items:
        chunks.append((b"iTXt", names.XMP_KEYWORD + bytes(5) + items[names.XMP]))
    if names.COMMENT in items:
        text = items[names.COMMENT].rstrip(b"\0").decode(errors="replace").encode()
        chunks.append((b"iTXt", names.COMMENT_KEYWORD + bytes(5) + text))
    if iptc := items.get(names.IPTC):  # As ImageMagick, ExifTool and Exiv2 store it.
        text = f"\niptc\n{len(iptc):8}\n{textwrap.fill(iptc.hex(), 72)}\n".encode()
        chunks.append((b"zTXt", names.IPTC_KEYWORD + bytes(2) + zlib.compress(text)))
    vips_image = _to_vips(_merge_mask_into_alpha(image.pixels, metadata), metadata)
    png = vips_image.pngsave_buffer(compression=3, filter="up", keep="icc")
    header_chunks = list(containers.iterate_png_chunks(io.BytesIO(png), b"IDAT"))
    header_size = sum(_PNG_CHUNK_OVERHEAD + len(content) for _, content in header_chunks)
    output = io.BytesIO()
    output.write(png[: containers.PNG_SIGNATURE_BYTES])
    # libvips always writes a resolution, even for an image that has none.
    for chunk_type, content in [*(c for c in header_chunks if c[0] != b"pHYs"), *chunks]:
        PIL.PngImagePlugin.putchunk(output, chunk_type, content)
    output.write(memoryview(png)[containers.PNG_SIGNATURE_BYTES + header_size :])
    return output.getvalue()


def _make_photoshop_segment(iptc: bytes) -> bytes:
    resource = b"8BIM" + names.IPTC_RESOURCE_ID.to_bytes(2) + b"\0\0" + len(iptc).to_bytes(4)
    return b"Photoshop 3.0\0" + resource + iptc + bytes(len(iptc) % 2)


def _encode_jpeg(image: DecodedImage, metadata: Metadata, quality: int) -> bytes:
    items = metadata.items
    x, y, unit = _get_integer_density(metadata, 1, 0xFFFF)
    segments = [(_APP0, b"JFIF\0\1\1" + struct.pack(">B2H2x", unit, x, y))]
    for name, prefix in (names.EXIF, names.EXIF_PREFIX), (names.XMP, names.XMP_SEGMENT_PREFIX):
        if name in items:
            segments.append((_APP1, prefix + items[name]))
    segments += [(_APP0 + number, data) for number, data in items.get(names.JPEG_SEGMENTS, ())]
    # The input's own Photoshop segment already contains the IPTC.
    if names.IPTC in items and _APP13 not in dict(segments):
        segments.append((_APP13, _make_photoshop_segment(items[names.IPTC])))
    if names.COMMENT in items:
        segments.append((_COM, items[names.COMMENT]))
    inserted = b"".join(
        bytes([0xFF, marker]) + (len(data) + 2).to_bytes(2) + data
        for marker, data in segments
        if len(data) <= _MAX_SEGMENT_BYTES
    )
    vips_image = _to_vips(image.pixels, metadata)
    jpeg = vips_image.jpegsave_buffer(Q=quality, subsample_mode="off", keep="icc")
    return jpeg[:2] + inserted + jpeg[2:]


def _encode_tiff_pages(image: DecodedImage, metadata: Metadata, is_big_endian: bool) -> bytes:
    import tifffile

    pixels, header = image.pixels, image.header
    photometric = "rgb" if header.is_rgb else "minisblack"
    if metadata.is_inverted and not header.is_rgb:
        pixels, photometric = invert_first_channel(pixels), "miniswhite"
    extra_samples = ["unspecified"] * (header.channels - (3 if header.is_rgb else 1))
    if header.has_alpha:
        extra_samples[-1] = "unassalpha"
    options: dict[str, Any] = {"compression": "zlib", "metadata": None, "software": False}
    if resolution := metadata.resolution:
        options |= {"resolution": resolution[:2], "resolutionunit": resolution.unit}
    output = io.BytesIO()
    is_big = pixels.nbytes > _MAX_CLASSIC_TIFF_BYTES
    with tifffile.TiffWriter(
        output, bigtiff=is_big, byteorder=">" if is_big_endian else "<"
    ) as writer:
        writer.write(
            pixels if header.channels > 1 else pixels[..., 0],
            photometric=photometric,
            planarconfig="contig" if header.channels > 1 else None,
            extrasamples=extra_samples,
            compressionargs={"level": 3},
            predictor=pixels.dtype.kind != "f",
            **options,
        )
        if names.MASK in metadata.items:
            mask_type = tifffile.FILETYPE.MASK
            writer.write(
                metadata.items[names.MASK], subfiletype=mask_type, photometric="mask", **options
            )
    return output.getvalue()


def _encode_tiff(image: DecodedImage, metadata: Metadata, quality: int) -> bytes:
    items = metadata.items
    exif = tiff_tags.parse_tiff(items[names.EXIF]) if names.EXIF in items else None
    is_big_endian = bool(exif and exif["bigEndian"])  # Some EXIF strings are in its byte order.
    tiff = _encode_tiff_pages(image, metadata, is_big_endian)
    tags = tiff_tags.select_descriptive_tags(exif["ifds"][0]["tags"]) if exif else {}
    tags |= items.get(names.TIFF_TAGS, {})
    for name, code in names.TIFF_TAG_BY_ITEM.items():
        if name in items:
            datatype = tiff_tags.BYTE_TYPE if name == names.XMP else tiff_tags.UNDEFINED_TYPE
            tags[code] = {"datatype": datatype, "data": items[name]}
    if not tags:
        return tiff
    first, *others = tiff_tags.parse_tiff(tiff)["ifds"]
    return tiff_tags.serialize_directory(first, tags | first["tags"], is_big_endian, others)


def _encode_with_pillow(pixels: ImageArray, format_name: str, **options: Any) -> bytes:
    output = io.BytesIO()
    image = PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(output, format_name, **options)
    return output.getvalue()


def _encode_webp(image: DecodedImage, metadata: Metadata, quality: int) -> bytes:
    item_by_option = {"icc_profile": names.ICC, "exif": names.EXIF, "xmp": names.XMP}
    options = {option: metadata.items.get(name, b"") for option, name in item_by_option.items()}
    pixels = _merge_mask_into_alpha(image.pixels, metadata)
    return _encode_with_pillow(pixels, "webp", lossless=True, exact=True, method=1, **options)


def _encode_bmp(image: DecodedImage, metadata: Metadata, quality: int) -> bytes:
    return _encode_with_pillow(
        split_alpha(image.pixels)[0], "bmp", dpi=_get_dpi(metadata) or (0, 0)
    )


def _encode_array(image: DecodedImage, metadata: Metadata, quality: int) -> bytes:
    output = io.BytesIO()
    np.save(output, image.pixels if image.header.channels > 1 else image.pixels[..., 0])
    return output.getvalue()


_ENCODERS: dict[Format, Callable[[DecodedImage, Metadata, int], bytes]] = {
    formats.PNG: _encode_png,
    formats.JPEG: _encode_jpeg,
    formats.TIFF: _encode_tiff,
    formats.WEBP: _encode_webp,
    formats.BMP: _encode_bmp,
    formats.NUMPY: _encode_array,
}


def encode_image(path: Path, image: DecodedImage, metadata: Metadata, quality: int = 95) -> bytes:
    """Returns `image` in the format of `path`'s suffix, with the metadata that it can store.

    `quality` applies to JPEG. Raises InputError if the format cannot store the image.
    """
    check_writable(path, image.header)
    file_format = formats.get_format(path)
    if image.pixels.dtype.name not in file_format.dtypes:
        pixels = to_float(image.pixels)
        if "float32" not in file_format.dtypes:
            pixels = from_float(np.nan_to_num(pixels), file_format.dtypes[-1])
        image = DecodedImage(pixels, image.header)
    try:
        return _ENCODERS[file_format](image, metadata, quality)
    except pyvips.Error as error:
        raise InputError(f"cannot write {path} ({error.detail.strip()})") from error


def write_bytes(path: Path, data: bytes) -> None:
    """Writes `data` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_image(path: Path, pixels: ImageArray) -> None:
    """Writes gray or RGB `pixels`, with or without alpha, in the format of `path`'s suffix."""
    image = DecodedImage(pixels, ImageHeader.from_shape(pixels.shape, pixels.dtype))
    write_bytes(path, encode_image(path, image, Metadata()))
