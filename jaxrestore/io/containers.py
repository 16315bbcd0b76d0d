"""Splits image and video files into their chunks. What a chunk means is left to the caller."""

import io
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import PIL.JpegImagePlugin
import PIL.PngImagePlugin

type Chunk = tuple[bytes, bytes]
"""A four-character type, and the content."""

JPEG_END = b"\xff\xd9"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_SIGNATURE_BYTES, _PNG_CRC_BYTES = 8, 4
BOX_HEADER = struct.Struct(">I4s")
_RIFF_HEADER = struct.Struct("<4sI")


def iterate_png_chunks(file: IO[bytes], last_type: bytes = b"IEND") -> Iterator[Chunk]:
    """Yields the chunks before `last_type`, other than IDAT, and leaves `file` after that one."""
    file.seek(PNG_SIGNATURE_BYTES)
    stream, chunk_type = PIL.PngImagePlugin.ChunkStream(file), b""
    while chunk_type != last_type:
        chunk_type, start, length = stream.read()
        if chunk_type not in (b"IDAT", last_type):
            yield chunk_type, file.read(length)
        file.seek(start + length + _PNG_CRC_BYTES)


def iterate_riff_chunks(data: bytes) -> Iterator[Chunk]:
    """Yields the chunks of a WebP's RIFF payload."""
    start = 0
    while start + _RIFF_HEADER.size <= len(data):
        chunk_type, size = _RIFF_HEADER.unpack_from(data, start)
        start += _RIFF_HEADER.size
        yield chunk_type, data[start : start + size]
        start += size + size % 2


class Box(NamedTuple):
    """A box of an MP4, MOV or HEIF file."""

    type: bytes
    offset: int
    payload_size: int


def iterate_boxes(file: IO[bytes]) -> Iterator[Box]:
    """Yields each box with `file` positioned at its payload, and stops at an invalid size."""
    offset, end = 0, file.seek(0, io.SEEK_END)
    while offset + BOX_HEADER.size <= end:
        file.seek(offset)
        size, box_type = BOX_HEADER.unpack(file.read(BOX_HEADER.size))
        size = int.from_bytes(file.read(8)) if size == 1 else size or end - offset
        if not file.tell() <= offset + size <= end:
            return
        yield Box(box_type, offset, offset + size - file.tell())
        offset += size


def open_jpeg(data: bytes) -> tuple[PIL.JpegImagePlugin.JpegImageFile, bytes | None]:
    """Returns the parsed header and what follows the end marker, or None if there is no marker."""
    file = io.BytesIO(data)
    jpeg = PIL.JpegImagePlugin.JpegImageFile(file)
    end = data.find(JPEG_END, file.tell())  # After the header, whose thumbnail has its own marker.
    return jpeg, None if end < 0 else data[end + len(JPEG_END) :]
