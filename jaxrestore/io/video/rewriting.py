"""Streams a video's frames through a transform, and preserves everything else in the file."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream

from jaxrestore.imaging.padding import ceil_div
from jaxrestore.imaging.types import FloatImage
from jaxrestore.io.files import atomic_write
from jaxrestore.io.video import quicktime
from jaxrestore.io.video.color import ColorConverter, resolve_color_tags
from jaxrestore.io.video.comparison import compare_layouts, compare_videos, list_frame_properties
from jaxrestore.io.video.containers import (
    MATROSKA,
    Packet,
    get_muxer,
    is_generated_track,
    is_quicktime,
    open_input,
    open_output,
    select_main_stream,
    wrap_ffmpeg_errors,
)
from jaxrestore.io.video.decoding import decode_frames, demux_packets, get_start_offset
from jaxrestore.io.video.encoding import EncoderConfig, VideoEncoder, select_encoder
from jaxrestore.io.video.interlacing import ProgressiveFrame, split_fields
from jaxrestore.io.video.probing import VideoInfo, check_frame_size
from jaxrestore.io.video.streams import StreamWriter, WriterFactory, select_writer
from jaxrestore.io.video.tags import find_missing_tags, find_timecode, select_content_tags

type FrameTransform = Callable[[Iterator[FloatImage]], Iterator[FloatImage]]
"""Maps RGB or RGBA frames in display orientation to as many others, in order. It may read ahead.

Black is 0 and white is 1, and values can lie outside that range.
"""


def _convert_to_image(
    frame: av.VideoFrame, info: VideoInfo, converter: ColorConverter
) -> FloatImage:
    check_frame_size(frame.width, frame.height, info.scale, info.path)
    tags = resolve_color_tags(frame, *info.size)
    image = converter.convert_to_rgb(frame, tags, info.layout.has_alpha)
    return info.geometry.convert_to_display(image)


def sample_frames(info: VideoInfo, max_count: int) -> Generator[FloatImage, None, None]:
    """Yields about `max_count` evenly spaced frames, in the form that a transform receives.

    Raises:
        InputError: If the video that `info` describes is corrupt.
    """
    stride, converter = max(1, ceil_div(info.packet_count, max_count)), ColorConverter()
    with wrap_ffmpeg_errors(info.path), open_input(info.path) as container:
        stream = select_main_stream(container, info.path)
        packets = (item for item in demux_packets(container, info.path) if item.stream is stream)
        for frame in itertools.islice(decode_frames(stream, packets, info.path), 0, None, stride):
            yield _convert_to_image(frame, info, converter)


def _plan_streams(
    info: VideoInfo, muxer: str, quality: int
) -> tuple[EncoderConfig, dict[int, WriterFactory]]:
    """Returns the encoder, and a writer factory for each other stream that can be preserved."""
    factories = {}
    with open_input(info.path) as source:
        main_stream = select_main_stream(source, info.path)
        for stream in source.streams:
            if stream is not main_stream and not is_generated_track(stream):
                packets = info.sample_packets.get(stream.index, [])
                if factory := select_writer(stream, muxer, packets):
                    factories[stream.index] = factory
        return select_encoder(info, main_stream, muxer, quality), factories


def _copy_stream_metadata(source: Stream, target: Stream) -> None:
    target.metadata.update(select_content_tags(source.metadata))
    if target.type != "attachment":
        target.disposition = source.disposition & ~Disposition.multilayer


def _copy_container_metadata(source: InputContainer, output: OutputContainer) -> None:
    output.metadata.update(select_content_tags(source.metadata))
    chapters = source.chapters()
    for chapter in chapters:
        offset = get_start_offset(source, chapter["time_base"])
        chapter["start"] = max(chapter["start"] - offset, 0)
        chapter["end"] = max(chapter["end"] - offset, 0)
    output.set_chapters(chapters)


class _Transcoder:
    """The streams of one output, and the state of the single pass that writes them."""

    def __init__(
        self, info: VideoInfo, source: InputContainer, output: OutputContainer, quality: int
    ) -> None:
        self._info, self._source = info, source
        self._main_stream = select_main_stream(source, info.path)
        self._writers: dict[int, StreamWriter] = {}
        config, factories = _plan_streams(info, output.format.name, quality)
        self.muxed_indices = {self._main_stream.index, *factories}
        self.frame_properties = set[str]()
        # ProRes 4444 decodes to 12 bits whatever it was given, so the file cannot show that loss.
        self.losses = set(compare_layouts(info.layout, config.layout))
        for stream in source.streams:
            if stream is self._main_stream:
                self._encoder = VideoEncoder(output, self._main_stream, info, config)
                _copy_stream_metadata(stream, self._encoder.stream)
            elif stream.index in factories:
                self._writers[stream.index] = factories[stream.index](output, stream)
                _copy_stream_metadata(stream, self._writers[stream.index].stream)
        if timecode := find_timecode(source):
            self._encoder.stream.metadata["timecode"] = timecode
        _copy_container_metadata(source, output)

    def _route_packets(self) -> Iterator[Packet]:
        """Yields the packets of the main stream, and writes those of the others."""
        for packet in demux_packets(self._source, self._info.path):
            if packet.stream is self._main_stream:
                yield packet
            elif writer := self._writers.get(packet.stream_index):
                writer.write_packet(packet)

    def _read_images(self, pending: collections.deque[ProgressiveFrame]) -> Iterator[FloatImage]:
        """Yields the input of the transform, and appends the origin of each image to `pending`."""
        info, converter = self._info, ColorConverter()
        frames = decode_frames(self._main_stream, self._route_packets(), info.path)
        for origin in split_fields(frames):
            self.frame_properties |= list_frame_properties(origin.source)
            if (origin.source.width, origin.source.height) != info.size:
                size = "x".join(map(str, info.output_size))
                self.losses.add(f"the changes of resolution (all frames are fitted into {size})")
            pending.append(origin)
            yield _convert_to_image(origin.frame, info, converter)

    def run(self, transform: FrameTransform) -> None:
        pending: collections.deque[ProgressiveFrame] = collections.deque()
        for image in transform(self._read_images(pending)):
            self._encoder.write_image(image, pending.popleft())
        self._encoder.flush()
        for writer in self._writers.values():
            writer.flush()


def _complete_quicktime_metadata(source: InputContainer, input_path: Path, path: Path) -> None:
    if is_quicktime(source):
        quicktime.copy_user_data(input_path, path)
    with open_input(path) as written:
        missing_tags = find_missing_tags(source.metadata, written.metadata)
    # The muxer writes only the tags that have a box type, and no "com.apple.quicktime.*" key.
    quicktime.append_keys(path, missing_tags)


def rewrite_video(
    info: VideoInfo, output_path: Path, transform: FrameTransform, quality: int
) -> set[str]:
    """Writes the video that `info` describes to `output_path` atomically, with new frames.

    Args:
        output_path: Its suffix selects the container: .mp4, .m4v, .mov or .mkv.
        transform: Computes the new frames, which are larger by `info.scale`.
        quality: From 1 to 100, for a lossy encoder.

    Returns:
        The names of the input's streams, side data and tags that the output lacks.

    Raises:
        InputError: If the input is corrupt, or its frames cannot be encoded.
    """
    muxer = get_muxer(output_path)
    with (
        wrap_ffmpeg_errors(info.path),
        open_input(info.path) as source,
        atomic_write(output_path.absolute()) as partial_path,
    ):
        with open_output(partial_path, muxer) as output:
            transcoder = _Transcoder(info, source, output, quality)
            transcoder.run(transform)
        if muxer != MATROSKA:
            _complete_quicktime_metadata(source, info.path, partial_path)
        return transcoder.losses | compare_videos(
            info, partial_path, transcoder.muxed_indices, transcoder.frame_properties
        )
