"""Reads an image file's metadata. Every part of the file becomes an item or is named."""

import contextlib
import io
import re
import struct
from typing import Any

import PIL.Image
import pyvips

from jaxrestore.io import calibration, containers, image_reader, tiff_tags
from jaxrestore.io import metadata as names
from jaxrestore.io.geometry import Resolution
from jaxrestore.io.metadata import Metadata

_VIDEO = "the embedded video"
_FURTHER_IMAGES = "the gain map, depth map or further images"

_JPEG_HANDLED_PREFIXES = (
    *(b"JFIF", b"JFXX", b"Adobe\0", b"ICC_PROFILE"),
    *(names.EXIF_PREFIX, names.XMP_SEGMENT_PREFIX),
)
_JPEG_DEPENDENT_SEGMENTS = {
    b"MPF\0": _FURTHER_IMAGES,
    b"urn:iso:std:iso:ts:21496": _FURTHER_IMAGES,
    b"http://ns.adobe.com/xmp/extension/": "extended XMP",
    b"JP": "content credentials",
}
"""Segments that point to or sign other data, and so would be false in a new file."""

_PNG_LAYOUT_CHUNKS = (
    *(b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"pHYs", b"eXIf"),
    *(b"sBIT", b"hIST", b"iDOT"),
)
_PNG_FULL_RANGE_CHUNKS = {b"sRGB", b"gAMA", b"cICP", b"sBIT"}
_PNG_KNOWN_CHUNKS = (
    *(b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI"),
    *(b"bKGD", b"tIME", b"sPLT", b"sCAL", b"pCAL"),
)
"""Chunks that PNG marks as unsafe to copy, but that stay true of a restored image."""
_PNG_PALETTE_COLOR_TYPE = 3

_WEBP_HANDLED_CHUNKS = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"EXIF", b"XMP ")
_HEIF_IMAGE_BOXES = (b"ftyp", b"meta", b"mdat", b"free", b"skip", b"wide")
_HEIF_HANDLED_INFO = {
    *("primary", "bit_depth", "exif", "xmp", "thumbnails", "chroma", "tiling", "heif"),
    *("nclx_profile", "icc_profile", "icc_profile_type", "metadata", "depth_images", "aux"),
}
_SRGB_PRIMARIES, _SRGB_TRANSFERS = (1, 2), (1, 2, 6, 13)
"""The CICP codes that are displayed as sRGB."""

_TIFF_MASK_BIT, _TIFF_REDUCED_BIT = 4, 1
_BMP_EMBEDDED_PROFILE = b"DEBM"


def _name_trailer(trailer: bytes | None, metadata: Metadata) -> None:
    if not trailer or not trailer.strip(b"\0\xff\r\n "):  # Padding.
        return
    if re.search(rb"\0\0\0.ftyp", trailer, re.DOTALL):
        metadata.other_parts.add(_VIDEO)
    elif trailer.endswith(b"SEFT"):
        metadata.other_parts.add("Samsung's data after the image")
    elif _FURTHER_IMAGES not in metadata.other_parts:
        metadata.other_parts.add("the data after the end of the image")


def _name_box(box_type: bytes, content: bytes, container: str) -> str:
    if box_type == b"moov" or re.search(rb"\0\0\0.ftyp", content, re.DOTALL):
        return _VIDEO
    return f"the {container} {box_type.decode('latin-1')!r}"


def _read_jpeg(data: bytes, metadata: Metadata) -> None:
    jpeg, trailer = containers.open_jpeg(data)
    segments, comments = [], []
    for marker, content in jpeg.applist:
        dependent = [n for p, n in _JPEG_DEPENDENT_SEGMENTS.items() if content.startswith(p)]
        if marker == "COM":
            comments.append(content)
        elif dependent:
            metadata.other_parts.update(dependent)
        elif marker != "APP14" and not content.startswith(_JPEG_HANDLED_PREFIXES):
            segments.append((int(marker.removeprefix("APP")), content))
    for prefix, name in (names.EXIF_PREFIX, names.EXIF), (names.XMP_SEGMENT_PREFIX, names.XMP):
        blocks = list(dict.fromkeys(c for _, c in jpeg.applist if c.startswith(prefix)))
        metadata.items[name] = blocks and blocks[0].removeprefix(prefix)
        if len(blocks) > 1:
            metadata.other_parts.add(f"the second {name} segment")
    resources = jpeg.info.get("photoshop", {})
    if resources.keys() == {names.IPTC_RESOURCE_ID}:
        segments = [s for s in segments if s[0] != names.PHOTOSHOP_SEGMENT_NUMBER]
    metadata.items |= {
        names.IPTC: resources.get(names.IPTC_RESOURCE_ID),
        names.COMMENT: b"\n".join(comments),
        names.JPEG_SEGMENTS: segments,
    }
    x, y = jpeg.info.get("jfif_density", (0, 0))
    units: dict[int, Any] = {1: "inch", 2: "centimeter"}
    unit = units.get(jpeg.info.get("jfif_unit", 0), "none")
    if x and y and (unit != "none" or x != y):
        metadata.resolution = Resolution(x, y, unit)
    _name_trailer(trailer, metadata)


def _read_png(data: bytes, metadata: Metadata) -> None:
    file = io.BytesIO(data)
    chunks = list(containers.iterate_png_chunks(file))
    by_type = dict(chunks)
    metadata.items[names.EXIF] = by_type.get(b"eXIf")
    copied = metadata.items[names.PNG_CHUNKS] = []
    for chunk_type, content in chunks:
        is_xmp = content.startswith(names.XMP_KEYWORD) and metadata.items.get(names.XMP)
        if chunk_type in _PNG_LAYOUT_CHUNKS or is_xmp:
            continue
        if chunk_type == b"bKGD" and by_type[b"IHDR"][9] == _PNG_PALETTE_COLOR_TYPE:
            content = struct.pack(">3H", *by_type[b"PLTE"][3 * content[0] :][:3])
        is_safe_to_copy = chunk_type[3:].islower()
        if is_safe_to_copy or chunk_type in _PNG_KNOWN_CHUNKS:
            copied.append((chunk_type, content))
        else:
            metadata.other_parts.add(f"the PNG chunk {chunk_type.decode()}")
    if b"pHYs" in by_type:
        x, y, is_metric = struct.unpack(">LLB", by_type[b"pHYs"])
        metric = Resolution(x / 100, y / 100, "centimeter")
        metadata.resolution = (metric if is_metric else Resolution(x, y, "none")) if x * y else None
    if by_type.keys() & _PNG_FULL_RANGE_CHUNKS:
        metadata.bit_depth = 16
    _name_trailer(file.read(), metadata)


def _read_tiff_pages(data: bytes, metadata: Metadata) -> None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        first, *others = (page.aspage() for page in tiff.pages)
        for page in [*others, *(page.aspage() for page in first.pages or ())]:
            is_mask = page.subfiletype & (_TIFF_MASK_BIT | _TIFF_REDUCED_BIT) == _TIFF_MASK_BIT
            if is_mask and page.shape == (first.imagelength, first.imagewidth):
                with metadata.drop_if_corrupt(names.MASK):
                    metadata.items[names.MASK] = page.asarray() > 0
            else:
                metadata.other_parts.add("the previews or reduced-resolution pages")


def _read_tiff(data: bytes, metadata: Metadata) -> None:
    parsed = tiff_tags.parse_tiff(data)
    first = parsed["ifds"][0]
    all_tags = first["tags"]
    tags = tiff_tags.select_descriptive_tags(all_tags)
    own_tags = {code: tags.pop(code) for code in tiff_tags.NOT_EXIF & tags.keys()}
    metadata.items[names.TIFF_TAGS] = own_tags
    metadata.resolution = tiff_tags.get_resolution(tags)
    if tags.keys() - tiff_tags.GEOMETRY:
        metadata.items[names.EXIF] = tiff_tags.serialize_directory(first, tags, parsed["bigEndian"])
    metadata.maker_note_offset = tiff_tags.find_maker_note_offset(data, all_tags)
    for name, code in names.TIFF_TAG_BY_ITEM.items():
        if code in all_tags:
            metadata.items[name] = tiff_tags.get_raw_value(data, all_tags[code])
    if tiff_tags.PHOTOSHOP_LAYERS in all_tags:
        metadata.other_parts.add("Photoshop's layers")

    bit_count = tiff_tags.get_value(all_tags, tiff_tags.BITS_PER_SAMPLE, [1])[0]
    is_float = tiff_tags.get_value(all_tags, tiff_tags.SAMPLE_FORMAT, [1])[0] == 3
    if bit_count == 1:
        metadata.other_parts.add("the 1-bit depth")
    else:
        metadata.is_inverted = tiff_tags.get_value(all_tags, tiff_tags.PHOTOMETRIC) == [0]
    description = str(tiff_tags.get_value(all_tags, tiff_tags.DESCRIPTION))
    metadata.bit_depth = calibration.get_ome_significant_bits(description) or metadata.bit_depth
    white = max(tiff_tags.get_value(all_tags, tiff_tags.MAX_SAMPLE_VALUE, [0]))
    # Some programs store the largest sample there, which declares nothing.
    if bit_count == 16 and white >= 255 and (white + 1).bit_count() == 1:
        metadata.bit_depth = white.bit_length()
        own_tags[tiff_tags.MAX_SAMPLE_VALUE] = all_tags[tiff_tags.MAX_SAMPLE_VALUE]
    if nodata := tiff_tags.get_value(all_tags, tiff_tags.GDAL_NODATA):
        metadata.nodata = float(nodata.replace(",", "."))
        if metadata.is_inverted:
            metadata.nodata = (1 if is_float else 2**bit_count - 1) - metadata.nodata
    _read_tiff_pages(data, metadata)


def _read_webp(data: bytes, metadata: Metadata) -> None:
    end = 8 + int.from_bytes(data[4:8], "little")
    for chunk_type, content in containers.iterate_riff_chunks(data[12:end]):
        if chunk_type not in _WEBP_HANDLED_CHUNKS:
            metadata.other_parts.add(_name_box(chunk_type, content, "WebP chunk"))
    _name_trailer(data[end:], metadata)


def _read_heif(data: bytes, metadata: Metadata) -> None:
    import pillow_heif

    metadata.is_oriented_by_decoder, metadata.bit_depth = True, 16
    file = io.BytesIO(data)
    for box_type, _, payload_size in containers.iterate_boxes(file):
        content = file.read(payload_size)
        if box_type not in _HEIF_IMAGE_BOXES:
            metadata.other_parts.add(_name_box(box_type, content, "HEIF box"))
        elif box_type == b"meta" and b"\0\0tmap" in content:  # libheif does not list this item.
            metadata.other_parts.add("the gain map")
    _name_trailer(file.read(), metadata)  # What follows a box of invalid size.
    heif = pillow_heif.open_heif(data)
    info = heif.info
    if len(heif) > 1:
        metadata.other_parts.add(f"{len(heif) - 1} of its {len(heif)} images")
    if info["depth_images"]:
        metadata.other_parts.add("the depth map")
    metadata.other_parts |= {f"the auxiliary image {urn}" for urn in info["aux"]}
    metadata.other_parts |= {
        f"the metadata item {item.get('content_type') or item['type']}" for item in info["metadata"]
    }
    metadata.other_parts |= {f"the {k.replace('_', ' ')}" for k in info.keys() - _HEIF_HANDLED_INFO}
    if profile := info.get("nclx_profile"):
        primaries, transfer = profile["color_primaries"], profile["transfer_characteristics"]
        if primaries not in _SRGB_PRIMARIES or transfer not in _SRGB_TRANSFERS:
            metadata.items[names.PNG_CHUNKS] = [(b"cICP", bytes([primaries, transfer, 0, 1]))]


def _read_bmp(data: bytes, metadata: Metadata) -> None:
    with PIL.Image.open(io.BytesIO(data)) as image:
        x, y = image.info.get("dpi", (0, 0))
    metadata.resolution = Resolution(x, y, "inch") if x > 0 and y > 0 else None
    # Pillow does not read the profile of a version 5 header.
    (header_size,) = struct.unpack_from("<L", data, 14)
    if header_size == 124 and data[70:74] == _BMP_EMBEDDED_PROFILE:
        offset, size = struct.unpack_from("<2L", data, 126)
        metadata.items[names.ICC] = data[14 + offset :][:size]
    _name_trailer(data[int.from_bytes(data[2:6], "little") or len(data) :], metadata)


def _read_gif(data: bytes, metadata: Metadata) -> None:
    with PIL.Image.open(io.BytesIO(data)) as image:
        metadata.items[names.COMMENT] = image.info.get("comment")
    if b"\x21\xff\x0bXMP DataXMP" in data:
        metadata.other_parts.add(names.XMP)


_READER_BY_SIGNATURE = {
    rb"\xff\xd8": _read_jpeg,
    rb"\x89PNG": _read_png,
    rb"II|MM": _read_tiff,
    rb"RIFF": _read_webp,
    rb"....ftyp": _read_heif,
    rb"BM": _read_bmp,
    rb"GIF": _read_gif,
}


def _read_with_vips(data: bytes, metadata: Metadata) -> bool:
    """Reads what libvips finds in any format, and returns whether it converts the pixels."""
    image = image_reader.open_with_vips(data, fail_on="none")
    fields = {names.ICC: "icc-profile-data", names.EXIF: "exif-data", names.XMP: "xmp-data"}
    metadata.items = {name: image.get(f) for name, f in fields.items() if image.get_typeof(f)}
    if image.get_typeof("orientation") and image.get("orientation") in range(1, 9):
        metadata.orientation = image.get("orientation")
    if names.ICC in metadata.items:
        metadata.bit_depth = 16
    return image.interpretation in image_reader.CONVERTED_SPACES


def read_metadata(data: bytes) -> Metadata:
    """Returns the metadata of the image file `data`, as it describes the stored pixels."""
    metadata, is_converted = Metadata(), False
    with contextlib.suppress(pyvips.Error):  # A format that libvips does not read.
        is_converted = _read_with_vips(data, metadata)
    for signature, read_container in _READER_BY_SIGNATURE.items():
        if re.match(signature, data, re.DOTALL):
            with metadata.drop_if_corrupt("metadata"):
                read_container(data, metadata)
            break
    items = metadata.items = {
        name: value for name, value in metadata.items.items() if value is not None and len(value)
    }
    if is_converted or items.get(names.ICC, b"")[16:20] == b"Lab ":
        items.pop(names.ICC, None)
        metadata.other_parts.add("the CMYK or Lab colour space, which is converted to RGB")
    if names.EXIF in items:
        with metadata.drop_if_corrupt(names.EXIF):
            _parse_exif(metadata)
    return metadata


def _parse_exif(metadata: Metadata) -> None:
    block = metadata.items[names.EXIF]
    # Writers put various prefixes before the TIFF header, such as a JPEG marker.
    start = min(block.find(s) for s in containers.TIFF_SIGNATURES if s in block)
    exif = metadata.items[names.EXIF] = block[start:]
    tags = tiff_tags.parse_tiff(exif)["ifds"][0]["tags"]
    metadata.resolution = metadata.resolution or tiff_tags.get_resolution(tags)
    if metadata.maker_note_offset is None:
        metadata.maker_note_offset = tiff_tags.find_maker_note_offset(exif, tags)
