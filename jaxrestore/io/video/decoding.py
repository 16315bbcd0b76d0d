"""Demuxes packets onto a timeline that starts at zero, and decodes video strictly."""

import collections
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
from av.container import InputContainer

from jaxrestore.io.video.containers import Packet, get_codec_name
from jaxrestore.io.video.integrity import make_corruption_error

_DISCONTINUOUS_FORMATS = ("mpegts", "mpeg")
"""Their clock restarts where recordings are concatenated."""
_MAX_BACKWARD_JUMP_SECONDS, _MAX_FORWARD_JUMP_SECONDS = 0.1, 10
_WEBM_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def get_start_offset(container: InputContainer, time_base: av.AVRational | Fraction) -> int:
    """Returns the start time of `container` in units of `time_base`, or 0 if it is negative."""
    return round(max(container.start_time or 0, 0) / (time_base * av.time_base))


def demux_packets(container: InputContainer, path: Path) -> Iterator[Packet]:
    """Yields the non-empty packets of `container`, with continuous timestamps from zero.

    Raises:
        InputError: Naming `path`, if the demuxer flags a packet as corrupt.
    """
    jumps: dict[int, int] = collections.defaultdict(int)
    expected_dts: dict[int, int] = {}
    is_discontinuous = container.format.name in _DISCONTINUOUS_FORMATS
    for packet in container.demux():
        index = packet.stream_index
        if packet.is_corrupt:
            raise make_corruption_error(path, f"stream {index} has an incomplete packet")
        if not packet.size:
            continue
        is_sparse = packet.stream is None or packet.stream.type not in ("audio", "video")
        if is_discontinuous and not is_sparse and packet.dts is not None:
            jump = packet.dts - expected_dts.get(index, packet.dts)
            seconds = jump * packet.time_base
            if not -_MAX_BACKWARD_JUMP_SECONDS < seconds < _MAX_FORWARD_JUMP_SECONDS:
                jumps[index] += jump
            expected_dts[index] = packet.dts + (packet.duration or 0)
        offset = get_start_offset(container, packet.time_base) + jumps[index]
        packet.pts = None if packet.pts is None else packet.pts - offset
        packet.dts = None if packet.dts is None else packet.dts - offset
        yield packet


def select_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Returns the decoder for `stream`. Only libvpx decodes the alpha of VP8 and VP9."""
    has_alpha = any(tag.lower() == "alpha_mode" for tag in stream.metadata)
    if has_alpha and (name := _WEBM_ALPHA_DECODERS.get(stream.cctx.name)):
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(stream.cctx, tag))
        return decoder
    return stream.cctx


def _decode_strictly(
    stream: av.VideoStream, packets: Iterable[Packet], path: Path, threaded: bool
) -> Iterator[av.VideoFrame]:
    decoder = select_decoder(stream)
    decoder.thread_type = "AUTO" if threaded else "SLICE"
    # With "explode", the H.264 decoder rejects valid streams that start at an open GOP. It sets
    # decode_error_flags on every frame that it conceals instead.
    is_h264 = get_codec_name(stream) == "h264"
    decoder.options["err_detect"] = "crccheck" if is_h264 else "crccheck+explode"

    def decode_packet(packet: Packet | None) -> list[av.VideoFrame]:
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            reason = f"decoding failed after {decoder.frame_num} frames ({error.strerror})"
            raise make_corruption_error(path, reason) from error
        if any(frame.is_corrupt or frame.decode_error_flags for frame in frames):
            raise make_corruption_error(path, f"frame {decoder.frame_num} has decoding errors")
        return frames

    # A stream that was cut from a longer one can start with packets that lack their references.
    has_keyframe = False
    for packet in packets:
        if has_keyframe := has_keyframe or packet.is_keyframe:
            yield from decode_packet(packet)
    yield from decode_packet(None)


def decode_frames(
    stream: av.VideoStream, packets: Iterable[Packet], path: Path, threaded: bool = True
) -> Iterator[av.VideoFrame]:
    """Yields the frames in `packets` of `stream`, with strictly increasing timestamps.

    `threaded` enables frame threads, which decode several packets ahead.

    Raises:
        InputError: Naming `path`, if the decoder detects an error.
    """
    is_avi = stream.container.format.name == "avi"  # AVI stores no presentation timestamps.
    previous_pts, next_pts = None, 0
    for frame in _decode_strictly(stream, packets, path, threaded):
        pts = frame.dts if is_avi else frame.best_effort_timestamp
        if pts is None or (previous_pts is not None and pts <= previous_pts):
            pts = next_pts
        frame.pts, frame.time_base = pts, stream.time_base
        previous_pts, next_pts = pts, pts + max(frame.duration, 1)
        yield frame
