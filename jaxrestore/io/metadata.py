"""What an image file contains besides its pixels, in a form that every format's writer takes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from jaxrestore.imaging.resizing import repeat_pixels
from jaxrestore.imaging.transforms import apply_orientation
from jaxrestore.io import calibration, tiff_tags, xmp
from jaxrestore.io.geometry import Geometry, Resolution

# The keys of `Metadata.items`, which are also the names that users are told.
ICC, EXIF, XMP, IPTC = "the colour profile", "EXIF", "XMP", "IPTC"
COMMENT, MASK = "the comment", "transparency"
PNG_CHUNKS, JPEG_SEGMENTS, TIFF_TAGS = "PNG chunks", "JPEG segments", "TIFF tags"

EXIF_PREFIX = b"Exif\0\0"
XMP_SEGMENT_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
XMP_KEYWORD, IPTC_KEYWORD, COMMENT_KEYWORD = (
    b"XML:com.adobe.xmp",
    b"Raw profile type iptc",
    b"Comment",
)
"""Of PNG text chunks."""
IPTC_RESOURCE_ID = 1028
PHOTOSHOP_SEGMENT_NUMBER = 13
TIFF_TAG_BY_ITEM = {XMP: tiff_tags.XMP, IPTC: tiff_tags.IPTC, ICC: tiff_tags.ICC}


@dataclasses.dataclass
class Metadata:
    """The metadata of one image file."""

    items: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What a writer can store: bytes, but for the mask and the lists of chunks and tags."""
    other_parts: set[str] = dataclasses.field(default_factory=set)
    """The names of all other contents of the file."""
    resolution: Resolution | None = None
    orientation: int = 1
    """The EXIF orientation that the reader applies to the stored pixels."""
    is_oriented_by_decoder: bool = False
    """Whether the container has its own orientation, which overrides EXIF's and XMP's."""
    bit_depth: int | None = None
    """How many bits of a uint16 sample are used, if the file declares it."""
    nodata: float | None = None
    """The sample value that marks missing data, as the reader returns it."""
    maker_note_offset: int | None = None
    """Where the maker note starts, if it may contain offsets from the start of the EXIF."""
    is_inverted: bool = False
    """Whether the file stores white as 0."""

    @contextlib.contextmanager
    def drop_if_corrupt(self, name: str) -> Iterator[None]:
        """Replaces the item `name` by an entry in `other_parts` if the block raises."""
        try:
            yield
        except Exception:  # Each parser has its own error types, and the pixels are still valid.
            self.items.pop(name, None)
            self.other_parts.add(f"{name}, which is corrupt")


def _transform_exif(exif: bytes, geometry: Geometry) -> bytes:
    exif = tiff_tags.transform_exif(exif, geometry)
    parsed = tiff_tags.parse_tiff(exif)
    first = parsed["ifds"][0]
    description = tiff_tags.get_value(first["tags"], tiff_tags.DESCRIPTION)
    if geometry.is_identity or not isinstance(description, str):
        return exif
    new_description = calibration.transform_description(description, geometry)
    if new_description == description:
        return exif
    first["tags"][tiff_tags.DESCRIPTION]["data"] = new_description
    return tiff_tags.serialize_directory(first, first["tags"], parsed["bigEndian"])


def _transform_tiff_tags(tags: tiff_tags.Tags, geometry: Geometry) -> tiff_tags.Tags:
    tags = calibration.transform_geotiff(tags, geometry)
    if tag := tags.get(tiff_tags.PHOTOSHOP):
        resources = calibration.transform_photoshop_resources(bytes(tag["data"]), geometry)
        tags[tiff_tags.PHOTOSHOP] = {"datatype": tiff_tags.BYTE_TYPE, "data": resources}
    # ImageJ's regions of interest and overlays are in the input's pixels.
    if b"Iout" in bytes(tiff_tags.get_value(tags, tiff_tags.IMAGEJ_METADATA, b"")):
        del tags[tiff_tags.IMAGEJ_METADATA], tags[tiff_tags.IMAGEJ_BYTE_COUNTS]
    return tags


def _transform_item(name: str, value: Any, geometry: Geometry) -> Any:
    if name == TIFF_TAGS:
        return _transform_tiff_tags(value, geometry)
    if name == MASK:
        mask = apply_orientation(value[..., None], geometry.orientation)
        return repeat_pixels(mask[..., 0], geometry.scale)
    if name == PNG_CHUNKS:
        return [
            (kind, calibration.transform_png_scale(data, geometry) if kind == b"sCAL" else data)
            for kind, data in value
        ]
    if name == JPEG_SEGMENTS:
        return [
            (number, calibration.transform_photoshop_resources(data, geometry))
            for number, data in value
        ]
    return value


def transform_metadata(metadata: Metadata, height: int, width: int, scale: int) -> Metadata:
    """Returns `metadata` for the oriented image of `height` x `width`, upscaled by `scale`.

    An item that cannot be parsed, and so cannot be updated, is left out.
    """
    geometry = Geometry(height, width, metadata.orientation, scale)
    resolution = metadata.resolution and geometry.transform_resolution(metadata.resolution)
    result = dataclasses.replace(
        metadata, items=dict(metadata.items), other_parts=set(), resolution=resolution
    )
    for name, value in metadata.items.items():
        with result.drop_if_corrupt(name):
            if name == EXIF:
                result.items[name] = _transform_exif(value, geometry)
            elif name == XMP:
                is_oriented = metadata.is_oriented_by_decoder
                result.items[name] = xmp.transform_xmp(value, geometry, is_oriented)
            elif not geometry.is_identity:
                result.items[name] = _transform_item(name, value, geometry)
    return result
