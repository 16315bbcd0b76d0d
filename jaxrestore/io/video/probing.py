"""Scans a video before it is restored, to validate it and to find the output's parameters."""

import collections
import contextlib
import dataclasses
from fractions import Fraction
from pathlib import Path

import av

from jaxrestore.errors import InputError
from jaxrestore.imaging.limits import check_image_size, check_output_size
from jaxrestore.io.video import integrity
from jaxrestore.io.video.color import PixelLayout
from jaxrestore.io.video.containers import (
    Packet,
    open_input,
    select_main_stream,
    wrap_ffmpeg_errors,
)
from jaxrestore.io.video.decoding import decode_frames, demux_packets
from jaxrestore.io.video.geometry import Geometry

_SAMPLE_PACKET_COUNT = 4
_INTRA_STRIDE = 30
"""Of a video that has only keyframes, one in this many is decoded to find its size."""
_VARIABLE_SIZE_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "mpeg4", "h263")


@dataclasses.dataclass(frozen=True)
class VideoInfo:
    """What `probe_video` finds."""

    path: Path
    scale: int
    """The factor by which the video is to be upscaled."""
    first_frame: av.VideoFrame
    geometry: Geometry
    size: tuple[int, int]
    """The stored width and height of the largest keyframe."""
    pixel_aspects: dict[tuple[int, int], Fraction]
    """The bitstream's pixel aspect ratio for each keyframe size, if there are several sizes."""
    packet_count: int
    """Of the main stream. It approximates the frame count."""
    sample_packets: dict[int, list[Packet]]
    """The first packets of each other stream, by stream index."""

    @property
    def layout(self) -> PixelLayout:
        """The layout of the first frame."""
        return PixelLayout.from_format(self.first_frame.format)

    @property
    def output_size(self) -> tuple[int, int]:
        """The stored width and height of the output."""
        width, height = self.geometry.get_cropped_size(*self.size)
        return width * self.scale, height * self.scale


def check_frame_size(width: int, height: int, scale: int, path: Path) -> None:
    """Raises InputError if a frame of `path`, or its upscaled result, has too many pixels."""
    check_image_size(width, height, path)
    check_output_size(width, height, scale, path)


def read_first_frame(path: Path) -> tuple[av.VideoFrame, Geometry]:
    """Returns the first frame of the video at `path`, and the geometry of its stream.

    Raises:
        InputError: If the video has no frame, or that frame is corrupt.
    """
    with open_input(path) as container:
        stream = select_main_stream(container, path)
        packets = (packet for packet in demux_packets(container, path) if packet.stream is stream)
        for frame in decode_frames(stream, packets, path, threaded=False):
            return frame, Geometry.from_stream(stream, frame)
    raise InputError(f"{path} has no video frames")


def _decode_keyframe(stream: av.VideoStream, packet: Packet) -> dict[tuple[int, int], Fraction]:
    """Returns the pixel aspect ratio of `packet`, keyed by its width and height."""
    aspects = {}
    # Not every keyframe decodes in isolation. The strict decoder finds the real errors later.
    with contextlib.suppress(av.FFmpegError):
        for frame in [*stream.cctx.decode(packet), *stream.cctx.decode(None)]:
            ratio = stream.cctx.sample_aspect_ratio or Fraction(1)
            aspects[frame.width, frame.height] = Fraction(ratio.numerator, ratio.denominator)
    stream.cctx.flush_buffers()
    return aspects


def probe_video(path: Path, scale: int = 1) -> VideoInfo:
    """Demuxes all of the video at `path`, which is to be upscaled by `scale`, and describes it.

    Raises:
        InputError: If the file is not a video, is corrupt or truncated, or exceeds a size limit.
    """
    sample_packets: dict[int, list[Packet]] = collections.defaultdict(list)
    timestamps: list[int] = []
    keyframe_run = 0
    aspects: dict[tuple[int, int], Fraction] = {}
    with wrap_ffmpeg_errors(path):
        with integrity.check_matroska_log(path), open_input(path) as container:
            stream = select_main_stream(container, path)
            check_frame_size(stream.cctx.width, stream.cctx.height, scale, path)
            stream.cctx.thread_count = 1
            can_resize = stream.cctx.codec.canonical_name in _VARIABLE_SIZE_CODECS
            for packet in demux_packets(container, path):
                if packet.stream is stream:
                    timestamps.append(packet.dts or 0)
                    keyframe_run = keyframe_run + 1 if packet.is_keyframe else 0
                    is_sampled = keyframe_run < _INTRA_STRIDE or keyframe_run % _INTRA_STRIDE == 0
                    if packet.is_keyframe and can_resize and is_sampled:
                        aspects |= _decode_keyframe(stream, packet)
                elif len(sample_packets[packet.stream_index]) < _SAMPLE_PACKET_COUNT:
                    sample_packets[packet.stream_index].append(packet)
            integrity.check_file_size(container, path)
            if container.format.name == "avi":
                integrity.check_avi_length(stream, timestamps, path)
        frame, geometry = read_first_frame(path)
    size = max([(frame.width, frame.height), *aspects], key=lambda size: size[0] * size[1])
    check_frame_size(*size, scale, path)
    aspects = aspects if len(aspects) > 1 else {}
    return VideoInfo(
        path, scale, frame, geometry, size, aspects, len(timestamps), dict(sample_packets)
    )
