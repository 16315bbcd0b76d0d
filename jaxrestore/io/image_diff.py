"""Compares a written image file with its input, and names everything that it lacks."""

import collections
import re

from jaxrestore.imaging.conversion import get_max_value
from jaxrestore.io import calibration, formats, image_reader, tiff_tags
from jaxrestore.io import metadata as names
from jaxrestore.io.image_reader import DecodedImage
from jaxrestore.io.metadata import Metadata
from jaxrestore.io.metadata_reader import read_metadata

type Inventory = dict[str, set[str]]
"""The name of each part of a file, with the names of its entries."""

_COLOR_CHUNKS = {b"gAMA", b"cHRM", b"cICP", b"sRGB"}
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_SRGB_GAMMA = (45455).to_bytes(4)
_ITEM_BY_KEYWORD = {names.IPTC_KEYWORD: names.IPTC, names.COMMENT_KEYWORD: names.COMMENT}
_GPS_IFD = 34853
_DEPTH_NAMES = {"uint16": "the 16-bit depth", "float32": "floats", "float64": "64-bit floats"}


def _get_tag_name(code: int, parent_code: int = 0) -> str:
    import tifffile

    registry = tifffile.TIFF.GPS_TAGS if parent_code == _GPS_IFD else tifffile.TIFF.TAGS
    return registry.get(code, str(code))


def _list_png_chunks(chunks: list[tuple[bytes, bytes]], inventory: Inventory) -> None:
    color = {kind: content for kind, content in chunks if kind in _COLOR_CHUNKS}
    # Every format implies sRGB, so chunks that only declare it are not missed.
    is_srgb = b"cICP" not in color and (b"sRGB" in color or color == {b"gAMA": _SRGB_GAMMA})
    if color and not is_srgb:
        inventory["the gamma and primaries (gAMA, cHRM or cICP)"] = set()
    for chunk_type, content in chunks:
        keyword = content.partition(b"\0")[0]
        if chunk_type in _TEXT_CHUNKS:
            name = _ITEM_BY_KEYWORD.get(keyword) or f"the PNG text {keyword.decode('latin-1')!r}"
            inventory[name] = set()
        elif chunk_type not in color:
            inventory[f"the PNG chunk {chunk_type.decode()}"] = set()


def _list_exif(exif: bytes, inventory: Inventory) -> None:
    tags = tiff_tags.select_descriptive_tags(tiff_tags.parse_tiff(exif)["ifds"][0]["tags"])
    for parent_code, directory in tiff_tags.iterate_directories(tags):
        for code in directory.keys() - tiff_tags.GEOMETRY:
            inventory[names.EXIF].add(_get_tag_name(code, parent_code))
    description = str(tiff_tags.get_value(tags, tiff_tags.DESCRIPTION))
    if calibration.is_ome_xml(description) and re.search(r"[<:]ROI ", description):
        inventory["OME's regions of interest"] = set()


def _list_parts(metadata: Metadata) -> Inventory:
    inventory: Inventory = collections.defaultdict(set, {n: set() for n in metadata.other_parts})
    resolution = metadata.resolution
    if resolution and (resolution.unit != "none" or resolution.x != resolution.y):
        inventory["the resolution"] = set()
    for name, value in metadata.items.items():
        if name == names.EXIF:
            _list_exif(value, inventory)
        elif name == names.PNG_CHUNKS:
            _list_png_chunks(value, inventory)
        elif name == names.JPEG_SEGMENTS:
            for number, content in value:
                identifier = re.split(rb"[^ -~]", content[:32])[0].decode()
                inventory[f"the JPEG segment APP{number} {identifier!r}"] = set()
        elif name == names.TIFF_TAGS:
            for code in value:
                is_geotiff = code in tiff_tags.GEOTIFF
                part = "GeoTIFF tags" if is_geotiff else f"the TIFF tag {_get_tag_name(code)}"
                inventory[part] = set()
        else:
            inventory[name] = set()
    return inventory


def find_losses(input_metadata: Metadata, image: DecodedImage, encoded: bytes) -> set[str]:
    """Returns the names of what the input or the restored `image` has, and `encoded` lacks.

    Both files are parsed in the same way, so a loss is found whether or not a writer knows of it.
    """
    written_metadata, header = read_metadata(encoded), image_reader.open_image(encoded).header
    expected, written = _list_parts(input_metadata), _list_parts(written_metadata)
    if image.header.has_alpha and (image.pixels[..., -1] < get_max_value(image.pixels.dtype)).any():
        expected[names.MASK] = set()
    if header.has_alpha or encoded.startswith(formats.NUMPY_SIGNATURE):
        written[names.MASK] = set()
    losses = expected.keys() - written.keys()
    for name in expected.keys() & written.keys():
        losses |= {f"the {name} tag {entry}" for entry in expected[name] - written[name]}
    offsets = {input_metadata.maker_note_offset, written_metadata.maker_note_offset}
    if len(offsets - {None}) > 1:
        losses.add("the maker note's position, on which its offsets may depend")
    if header.dtype != image.pixels.dtype and image.pixels.dtype.name in _DEPTH_NAMES:
        losses.add(_DEPTH_NAMES[image.pixels.dtype.name])
    return losses
