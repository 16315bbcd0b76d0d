"""Compares a written video with its input, and names everything that was not preserved."""

import collections
from collections.abc import Collection, Iterator
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from jaxrestore.io.video import quicktime
from jaxrestore.io.video.color import PixelLayout
from jaxrestore.io.video.containers import (
    get_codec_name,
    is_cover_art,
    is_generated_track,
    is_quicktime,
    open_input,
)
from jaxrestore.io.video.probing import VideoInfo, read_first_frame
from jaxrestore.io.video.side_data import (
    PER_FRAME_SIDE_DATA,
    list_frame_side_data,
    list_stream_side_data,
)
from jaxrestore.io.video.tags import find_missing_tags, find_timecode

INTERLACING = "the interlacing flag"
_UNCOMPARED_STREAM_TAGS = ("handler_name", "creation_time", "timecode", "filename", "mimetype")
"""The muxer generates these, or they are compared for the whole file."""


def list_frame_properties(frame: av.VideoFrame) -> set[str]:
    """Returns the names of the side data and flags of `frame` that an output should also have."""
    return list_frame_side_data(frame) | ({INTERLACING} if frame.interlaced_frame else set())


def _get_kind(stream: Stream) -> str:
    if is_cover_art(stream):
        return "cover art"
    return "attachment" if stream.type == "attachment" else f"{stream.type} stream"


def _describe_stream(stream: Stream) -> str:
    details = [] if stream.type == "attachment" else [get_codec_name(stream) or "unknown codec"]
    for key in ("filename", "title", "handler_name"):
        if value := "".join(filter(str.isprintable, stream.metadata.get(key, ""))).strip():
            details.append(repr(value))
    return f"{_get_kind(stream)} {stream.index} ({', '.join(details)})"


def _compare_stream_pair(source: Stream, written: Stream) -> Iterator[str]:
    name = f"{_get_kind(source)} {source.index}"
    for key, value in find_missing_tags(source.metadata, written.metadata).items():
        if key.lower() not in _UNCOMPARED_STREAM_TAGS and (key, value) != ("language", "und"):
            yield f"the tag {key!r} of {name}"
    for flag in Disposition(source.disposition & ~written.disposition):
        if flag == Disposition.multilayer:
            yield f"the additional views or layers of {name}"
        else:
            yield f"the {flag.name!r} disposition of {name}"
    if source.type != "video":
        for side_data in list_stream_side_data(source) - list_stream_side_data(written):
            yield f"{side_data} of {name}"
    if get_codec_name(source) == "ass" and get_codec_name(written) != "ass":
        yield f"the ASS styling of {name}"


def _compare_streams(
    source: InputContainer, written: InputContainer, muxed_indices: Collection[int]
) -> Iterator[str]:
    written_by_kind: dict[str, list[Stream]] = collections.defaultdict(list)
    for stream in written.streams:
        if not is_generated_track(stream):
            written_by_kind[_get_kind(stream)].append(stream)
    for stream in source.streams:
        candidates = written_by_kind[_get_kind(stream)]
        if stream.index in muxed_indices and candidates:
            yield from _compare_stream_pair(stream, candidates.pop(0))
        elif not is_generated_track(stream):
            yield _describe_stream(stream)


def _compare_containers(source: InputContainer, written: InputContainer) -> Iterator[str]:
    for key in find_missing_tags(source.metadata, written.metadata):
        if key.lower() != "timecode":
            yield f"the tag {key!r}"
    if find_timecode(source) not in (None, find_timecode(written)):
        yield "the timecode"
    source_titles, written_titles = (
        [chapter.get("metadata", {}).get("title", "") for chapter in container.chapters()]
        for container in (source, written)
    )
    if collections.Counter(source_titles) - collections.Counter(written_titles):
        yield "chapters"


def compare_layouts(source: PixelLayout, written: PixelLayout) -> Iterator[str]:
    """Yields the names of what the `source` layout holds and the `written` one does not."""
    if written.bit_depth < source.bit_depth:
        yield f"the bit depth ({source.bit_depth} bits, written as {written.bit_depth})"
    if written.subsampling < source.subsampling:
        yield f"{':'.join(source.subsampling)} chroma"
    if source.has_alpha and not written.has_alpha:
        yield "the alpha channel"


def compare_videos(
    info: VideoInfo,
    output_path: Path,
    muxed_indices: Collection[int],
    frame_properties: Collection[str],
) -> set[str]:
    """Returns the names of what the input that `info` describes has and `output_path` lacks.

    Args:
        muxed_indices: The indices of the input streams that were passed to the muxer.
        frame_properties: The union of `list_frame_properties` over the input's frames.
    """
    frame, geometry = read_first_frame(output_path)
    losses = set(compare_layouts(info.layout, PixelLayout.from_format(frame.format)))
    if geometry.orientation != info.geometry.orientation:
        losses.add("the display orientation")
    with open_input(info.path) as source, open_input(output_path) as written:
        losses.update(_compare_streams(source, written, muxed_indices))
        losses.update(_compare_containers(source, written))
        if is_quicktime(source):
            losses |= quicktime.list_vendor_boxes(info.path)
        source_data, written_data = (
            set[str]().union(*map(list_stream_side_data, container.streams.video))
            for container in (source, written)
        )
        missing = source_data.union(frame_properties) - written_data - list_frame_properties(frame)
        # Captions can start on any frame, so only their absence from all frames is a loss.
        if missing & PER_FRAME_SIDE_DATA:
            for frame in written.decode(video=0):
                missing -= list_frame_properties(frame)
                if not missing & PER_FRAME_SIDE_DATA:
                    break
    return losses | missing
