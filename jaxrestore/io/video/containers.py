"""Opens video containers, and classifies their streams."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import av
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Disposition, Stream

from jaxrestore.errors import InputError

type Packet = av.Packet[Any]

MATROSKA = "matroska"
# For ".m4v", FFmpeg would select its "ipod" muxer, which rejects HEVC.
_MUXER_BY_SUFFIX = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": MATROSKA}


def get_muxer(path: Path) -> str:
    """Returns the name of the FFmpeg muxer for the suffix of the output `path`."""
    return _MUXER_BY_SUFFIX[path.suffix.lower()]


def open_input(path: Path) -> InputContainer:
    """Opens `path` for demuxing, without network access even if it is a playlist."""
    return av.open(path.absolute(), "r", options={"protocol_whitelist": "file"})


def open_output(file: Path | IO[bytes], muxer: str) -> OutputContainer:
    """Opens `file` for writing with the FFmpeg muxer named `muxer`."""
    # MP4's spherical and stereo boxes are "unofficial", and ICC profiles are written on request.
    options = {} if muxer == MATROSKA else {"strict": "unofficial", "movflags": "prefer_icc"}
    return av.open(file, "w", muxer, container_options=options)


@contextlib.contextmanager
def wrap_ffmpeg_errors(path: Path) -> Iterator[None]:
    """Converts an FFmpeg error in the block to an InputError that names `path`."""
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(f"{path} could not be restored as a video: {error.strerror}") from error


def is_quicktime(container: InputContainer) -> bool:
    """Returns whether `container` is MOV, or MP4 or 3GP, which derive from it."""
    return "mov" in container.format.name.split(",")


def is_cover_art(stream: Stream) -> bool:
    """Returns whether `stream` is an attached still image."""
    return bool(stream.disposition & Disposition.attached_pic)


def is_generated_track(stream: Stream) -> bool:
    """Returns whether `stream` is a timecode or chapter track, which a muxer generates."""
    if stream.type != "data":
        return False
    is_timecode = "timecode" in stream.metadata and stream.frames <= 1
    return is_timecode or (stream.discard == Discard.all and bool(stream.container.chapters()))


def get_codec_name(stream: Stream) -> str | None:
    """Returns the name of the codec of `stream`, or None if FFmpeg does not identify it."""
    return stream.cctx.codec.canonical_name if stream.cctx else stream.name


def select_main_stream(container: InputContainer, path: Path) -> av.VideoStream:
    """Returns the first video stream of `container` that is not cover art.

    Raises:
        InputError: Naming `path`, if there is no such stream or it has no decoder.
    """
    stream = next((stream for stream in container.streams.video if not is_cover_art(stream)), None)
    if stream is None or not stream.cctx:
        raise InputError(f"{path} has no video stream that FFmpeg can decode")
    return stream
