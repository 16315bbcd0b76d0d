"""Preserves the MOV and MP4 metadata boxes that FFmpeg does not write.

FFmpeg's `use_metadata_tags` stores QuickTime keys under `udta` instead of `moov`, where cameras put
them, and drops cover art. It has no option to copy a vendor's user data.
"""

import io
import struct
from collections.abc import Mapping
from pathlib import Path

from jaxrestore.io.containers import BOX_HEADER, iterate_boxes

_MAX_MOVIE_BOX_BYTES = 1 << 28
_REGENERATED_USER_DATA = (b"meta", b"chpl", b"free", b"skip", b"hnti", b"\xa9swr", b"\xa9too")
_VENDOR_BOX_NAMES = {
    b"meta": "the file-level 'meta' box, such as Sony's XML clip metadata",
    b"uuid": "file-level 'uuid' boxes, such as XMP or a camera's profile",
    b"sefd": "Samsung's 'sefd' trailer",
}
_UTF8_TYPE = 1


def _split_boxes(payload: bytes) -> list[tuple[bytes, bytes]]:
    file = io.BytesIO(payload)
    return [(box.type, file.read(box.payload_size)) for box in iterate_boxes(file)]


def _pack_box(box_type: bytes, *payloads: bytes) -> bytes:
    payload = b"".join(payloads)
    return BOX_HEADER.pack(BOX_HEADER.size + len(payload), box_type) + payload


def _read_movie_box(path: Path) -> tuple[int, list[tuple[bytes, bytes]]]:
    """Returns the offset and the children of the `moov` box."""
    with path.open("rb") as file:
        for box in iterate_boxes(file):
            if box.type == b"moov" and box.payload_size <= _MAX_MOVIE_BOX_BYTES:
                return box.offset, _split_boxes(file.read(box.payload_size))
    return 0, []


def _pack_keys(tags: Mapping[str, str]) -> bytes:
    def encode_text(text: str) -> bytes:
        return text.encode(errors="surrogateescape")

    keys = (_pack_box(b"mdta", encode_text(key)) for key in tags)
    value_header = struct.pack(">II", _UTF8_TYPE, 0)
    items = (
        _pack_box(index.to_bytes(4), _pack_box(b"data", value_header, encode_text(value)))
        for index, value in enumerate(tags.values(), 1)
    )
    return _pack_box(
        b"meta",
        _pack_box(b"hdlr", bytes(8), b"mdta", bytes(14)),
        _pack_box(b"keys", struct.pack(">II", 0, len(tags)), *keys),
        _pack_box(b"ilst", *items),
    )


def _replace_movie_box(path: Path, offset: int, children: list[bytes]) -> None:
    """FFmpeg writes `moov` last, so its size can change without moving any sample."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(_pack_box(b"moov", *children))
        file.truncate()


def copy_user_data(input_path: Path, output_path: Path) -> None:
    """Adds the `udta` entries of `input_path` that FFmpeg's file at `output_path` lacks."""
    offset, children = _read_movie_box(output_path)
    user_data = dict(children).get(b"udta", b"")
    skipped_types = {*dict(_split_boxes(user_data)), *_REGENERATED_USER_DATA}
    entries = [
        _pack_box(*entry)
        for box_type, payload in _read_movie_box(input_path)[1]
        if box_type == b"udta"
        for entry in _split_boxes(payload)
        if entry[0] not in skipped_types
    ]
    if entries and children:
        others = [_pack_box(*child) for child in children if child[0] != b"udta"]
        _replace_movie_box(output_path, offset, [*others, _pack_box(b"udta", user_data, *entries)])


def append_keys(path: Path, tags: Mapping[str, str]) -> None:
    """Stores `tags` as QuickTime keys in the MOV or MP4 file that FFmpeg wrote at `path`."""
    offset, children = _read_movie_box(path)
    if tags and children:
        boxes = [_pack_box(*child) for child in children]
        _replace_movie_box(path, offset, [*boxes, _pack_keys(tags)])


def has_incomplete_fragment(path: Path) -> bool:
    """Returns whether `path` is a fragmented MP4 file that ends inside a fragment."""
    with path.open("rb") as file:
        ends = [(box.type, file.tell() + box.payload_size) for box in iterate_boxes(file)]
    if b"moof" not in dict(ends):
        return False
    last_type, end = ends[-1]
    return last_type == b"moof" or end < path.stat().st_size


def list_vendor_boxes(path: Path) -> set[str]:
    """Returns the names of the file-level metadata boxes in `path`, which FFmpeg ignores."""
    with path.open("rb") as file:
        types = {box.type for box in iterate_boxes(file)}
    return {name for box_type, name in _VENDOR_BOX_NAMES.items() if box_type in types}
