"""Detects truncated and corrupt containers, which FFmpeg's demuxers read without an error."""

import contextlib
import itertools
import struct
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
from av.container import InputContainer

from jaxrestore.errors import InputError
from jaxrestore.io.video.containers import MATROSKA, is_quicktime
from jaxrestore.io.video.quicktime import has_incomplete_fragment

_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_ASF_SIZE_AND_FLAGS = struct.Struct("<40xQ40xI")
_ASF_BROADCAST_FLAG = 1
_ASF_HEADER_BYTES = 1 << 16
_TRANSPORT_PACKET_SIZES = (188, 192, 204)
_LOG_LEVEL_LOCK = threading.Lock()


def make_corruption_error(path: Path, reason: str) -> InputError:
    """Returns the error for the corrupt video at `path`, with `reason` as its detail."""
    return InputError(f"{path} is corrupt or truncated: {reason}; copy it again")


@contextlib.contextmanager
def check_matroska_log(path: Path) -> Iterator[None]:
    """Raises InputError for `path` if the Matroska demuxer logs an error in the block.

    That demuxer skips invalid or missing clusters, and reports them only in its log. The block
    must not decode with frame threads, since their log callback can deadlock on the GIL.
    """
    with _LOG_LEVEL_LOCK, av.logging.Capture() as records:
        level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            yield
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skips_repeated)
    for _, component, message in records:
        if component.startswith(MATROSKA):
            raise make_corruption_error(path, message.strip())


def _read_asf_size(path: Path) -> int:
    """Returns the file size that an ASF header declares, or 0. FFmpeg does not export it."""
    with path.open("rb") as file:
        header = file.read(_ASF_HEADER_BYTES)
    offset = header.find(_ASF_FILE_PROPERTIES)
    if not 0 <= offset <= len(header) - _ASF_SIZE_AND_FLAGS.size:
        return 0
    size, flags = _ASF_SIZE_AND_FLAGS.unpack_from(header, offset)
    return 0 if flags & _ASF_BROADCAST_FLAG else size


def check_file_size(container: InputContainer, path: Path) -> None:
    """Raises InputError if the header or index of `container` extends past the end of `path`."""
    expected_size, size = 0, path.stat().st_size
    if container.format.name == "asf":
        expected_size = _read_asf_size(path)
    elif container.format.name == "mpegts" and all(size % n for n in _TRANSPORT_PACKET_SIZES):
        raise make_corruption_error(path, "it ends inside a transport stream packet")
    elif is_quicktime(container):
        if has_incomplete_fragment(path):
            raise make_corruption_error(path, "it ends inside a fragment")
        entries = (entry for stream in container.streams for entry in stream.index_entries[-1:])
        expected_size = max((entry.pos + entry.size for entry in entries), default=0)
    if size < expected_size:
        raise make_corruption_error(path, f"expected at least {expected_size} bytes, got {size}")


def check_avi_length(stream: av.VideoStream, timestamps: Sequence[int], path: Path) -> None:
    """Raises InputError if the packets' `timestamps` end before the length of an AVI `stream`.

    AVI timestamps count chunks, including the empty ones that repeat a frame.
    """
    chunk_count = max(timestamps, default=-1) + 1
    longest_gap = max((b - a for a, b in itertools.pairwise(timestamps)), default=1)
    if stream.frames - chunk_count >= longest_gap:
        raise make_corruption_error(path, f"expected {stream.frames} frames, got {chunk_count}")
