"""The tags of a TIFF file, or of EXIF, which is a TIFF without pixels."""

import io
import logging
import struct
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import tifftools

from jaxrestore.io.geometry import Geometry, Resolution

type Directory = dict[str, Any]
type Tags = dict[int, dict[str, Any]]

BITS_PER_SAMPLE, PHOTOMETRIC, DESCRIPTION, ORIENTATION = 258, 262, 270, 274
MAX_SAMPLE_VALUE, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT, SUB_IFDS = 281, 282, 283, 296, 330
SAMPLE_FORMAT, XMP, IPTC, PHOTOSHOP, ICC = 339, 700, 33723, 34377, 34675
MAKER_NOTE, PHOTOSHOP_LAYERS, GDAL_NODATA = 37500, 37724, 42113
IMAGEJ_BYTE_COUNTS, IMAGEJ_METADATA = 50838, 50839
GEOMETRY = {ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT}
GEOTIFF = {33550, 33920, 33922, 34264, 34735, 34736, 34737, 50844}
NOT_EXIF = {*GEOTIFF, PHOTOSHOP, 42112, GDAL_NODATA, IMAGEJ_BYTE_COUNTS, IMAGEJ_METADATA}
"""Tags that other formats' readers would not look for in EXIF."""
LAYOUT = {
    *range(254, 269),
    *(273, 277, 278, 279, 280, 281, 284, 288, 289, 292, 293, 317, 320, 322, 323, 324, 325, 330),
    *range(332, 342),
    *(346, 347, *range(512, 533), 32995, 32996, 32997, 32998),
}
"""Tags that describe how a file's own pixels are stored."""
BYTE_TYPE, SHORT_TYPE, LONG_TYPE, RATIONAL_TYPE, UNDEFINED_TYPE = 1, 3, 4, 5, 7

_THUMBNAIL_OFFSET, _THUMBNAIL_LENGTH = 513, 514
_SIZE_TAGS = (256, 257), (40962, 40963)
_RESOLUTION_TAGS = (X_RESOLUTION, Y_RESOLUTION), (41486, 41487)
"""Of the image, and of the focal plane."""
_ENTRY_BYTES = 12
_RELOCATABLE_MAKER_NOTES = (b"Apple iOS", b"Nikon\0\2", b"FUJIFILM", b"OLYMPUS\0", b"OM SYSTEM")
"""Their offsets count from the note itself."""

logging.getLogger("tifftools").setLevel(logging.CRITICAL)


class _BoundedReader(io.BytesIO):
    """Stops tifftools from following a cycle of offsets in a corrupt file for ever."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._remaining_bytes = 4 * len(data) + 4096

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._remaining_bytes -= len(data)
        if self._remaining_bytes < 0:
            raise ValueError("the offsets of its directories form a cycle")
        return data


def parse_tiff(data: bytes) -> dict[str, Any]:
    """Returns tifftools' description of `data`, whose directories are under "ifds"."""
    return dict(tifftools.read_tiff(_BoundedReader(data)))


def get_value(tags: Tags, code: int, default: Any = None) -> Any:
    """Returns a tag's string or list of numbers, or `default` if it is absent."""
    return tags.get(code, {}).get("data", default)


def get_raw_value(data: bytes, tag: dict[str, Any]) -> bytes:
    """Returns the bytes of a `tag` that was parsed from `data`, whatever its type."""
    start = tag.get("offset", tag["datapos"])
    return data[start : start + tag["count"] * tifftools.Datatype[tag["datatype"]].size]


def get_resolution(tags: Tags) -> Resolution | None:
    """Returns the resolution that `tags` declare, if any."""
    x, y = (get_value(tags, code, []) for code in (X_RESOLUTION, Y_RESOLUTION))
    if len(x) != 2 or len(y) != 2 or not all(x + y):
        return None
    units: dict[int, Any] = {1: "none", 3: "centimeter"}
    (unit,) = get_value(tags, RESOLUTION_UNIT, [2])
    resolution = Resolution(x[0] / x[1], y[0] / y[1], units.get(unit, "inch"))
    # Writers store this placeholder when there is none. ImageJ keeps its unit in the description.
    is_imagej = str(get_value(tags, DESCRIPTION)).startswith("ImageJ=")
    return None if resolution == (1, 1, "none") and not is_imagej else resolution


def select_descriptive_tags(tags: Tags) -> Tags:
    """Returns the tags that stay true when the pixels are stored differently."""
    excluded = {*LAYOUT, XMP, IPTC, ICC, PHOTOSHOP_LAYERS}
    if str(get_value(tags, DESCRIPTION)).startswith('{"shape"'):  # tifffile's record of the layout.
        excluded.add(DESCRIPTION)
    return {code: tag for code, tag in tags.items() if code not in excluded and "data" in tag}


def iterate_directories(tags: Tags, parent_code: int = 0) -> Iterator[tuple[int, Tags]]:
    """Yields `tags` and each directory below it, with the code of the tag that points to it."""
    yield parent_code, tags
    for code, tag in tags.items():
        for chain in tag.get("ifds", []) if code != SUB_IFDS else []:
            for directory in chain:
                yield from iterate_directories(directory["tags"], code)


def find_maker_note_offset(data: bytes, tags: Tags) -> int | None:
    """Returns the offset in `data` of a maker note that may be corrupted by moving it."""
    for _, directory in iterate_directories(tags):
        note = directory.get(MAKER_NOTE)
        if note and not get_raw_value(data, note).startswith(_RELOCATABLE_MAKER_NOTES):
            return note.get("offset")
    return None


def serialize_directory(
    directory: Directory,
    tags: Tags,
    is_big_endian: bool,
    next_directories: Sequence[Directory] = (),
) -> bytes:
    """Returns a TIFF of `tags`. Pixels that they point to are copied from `directory`'s file."""
    output = io.BytesIO()
    tifftools.write_tiff(
        [directory | {"tags": tags}, *next_directories], output, is_big_endian, bigtiff=False
    )
    return output.getvalue()


def transform_exif(exif: bytes, geometry: Geometry) -> bytes:
    """Returns `exif` with the output's orientation, size and resolution, and no thumbnail.

    Values are replaced in place, so that the offsets inside a maker note stay valid.
    """
    parsed, edited = parse_tiff(exif), bytearray(exif)
    first, *thumbnails = parsed["ifds"]
    byte_order = parsed["endianPack"]

    def write_integer(tag: dict[str, Any], value: int) -> None:
        pack_format = {SHORT_TYPE: "H", LONG_TYPE: "L"}.get(tag["datatype"])
        if pack_format and value < 256 ** struct.calcsize(f"<{pack_format}"):
            struct.pack_into(byte_order + pack_format, edited, tag["datapos"], value)

    def write_scaled_rational(tag: dict[str, Any], source: dict[str, Any]) -> None:
        numerator, denominator = source["data"]
        if numerator and denominator:
            value = Fraction(numerator * geometry.scale, denominator)
            value = value.limit_denominator(max(1, int(2**31 / value)))
            struct.pack_into(f"{byte_order}2L", edited, tag["offset"], *value.as_integer_ratio())

    integers = {ORIENTATION: 1}
    for codes in _SIZE_TAGS:
        integers |= zip(codes, geometry.output_size, strict=True)
    for _, tags in iterate_directories(first["tags"]):
        for code in integers.keys() & tags.keys():
            write_integer(tags[code], integers[code])
        for codes in _RESOLUTION_TAGS if not geometry.is_identity else ():
            pair = [tags.get(code, {}) for code in codes]
            if all(tag.get("datatype") == RATIONAL_TYPE for tag in pair):
                for tag, source in zip(pair, geometry.order_axes(*pair), strict=True):
                    write_scaled_rational(tag, source)
    next_directory_offset = first["offset"] + 2 + _ENTRY_BYTES * first["tagcount"]
    struct.pack_into("<L", edited, next_directory_offset, 0)
    for tags in (thumbnail["tags"] for thumbnail in thumbnails):
        if _THUMBNAIL_OFFSET in tags and _THUMBNAIL_LENGTH in tags:
            start = tags[_THUMBNAIL_OFFSET]["data"][0]
            end = min(len(edited), start + tags[_THUMBNAIL_LENGTH]["data"][0])
            edited[start:end] = b"" if end == len(edited) else bytes(max(0, end - start))
    return bytes(edited)
