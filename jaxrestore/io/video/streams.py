"""Copies the streams beside the main video, or transcodes those that a container rejects."""

import abc
import functools
import io
import mimetypes
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from av.container import OutputContainer
from av.stream import Stream
from av.subtitles.stream import SubtitleStream

from jaxrestore.io.video.containers import (
    MATROSKA,
    Packet,
    get_codec_name,
    is_cover_art,
    open_output,
)

_PCM_CODECS = {
    "u8": "pcm_s16le",
    "s16": "pcm_s16le",
    "s32": "pcm_s32le",
    "flt": "pcm_f32le",
    "dbl": "pcm_f64le",
}
"""By the decoder's sample format. Each represents all of its values exactly."""
_MAX_AUDIO_JITTER_SECONDS = 0.1


class StreamWriter(abc.ABC):
    """Writes the packets of one input stream to an output container."""

    stream: Stream
    """The output stream."""

    @abc.abstractmethod
    def write_packet(self, packet: Packet) -> None:
        """Writes the input stream's next `packet`."""

    def flush(self) -> None:  # noqa: B027
        """Writes any buffered data."""


type WriterFactory = Callable[[OutputContainer, Any], StreamWriter]
"""Takes the output container and the input stream."""


def _get_named_layout(layout: av.AudioLayout) -> av.AudioLayout:
    """Returns `layout`, or the default for its channel count if it names no channels."""
    is_unspecified = layout.name.endswith("channels")
    return av.AudioLayout(f"{layout.nb_channels}c") if is_unspecified else layout


class _Copier(StreamWriter):
    def __init__(self, output: OutputContainer, source: Stream, name_layout: bool = False) -> None:
        self._output, self._last_dts = output, cast(int | None, None)
        self.stream = output.add_stream_from_template(source, opaque=True)
        if name_layout and isinstance(self.stream, av.AudioStream):
            self.stream.cctx.layout = _get_named_layout(self.stream.cctx.layout)

    def write_packet(self, packet: Packet) -> None:
        if packet.dts is not None:
            # Muxers reject decreasing timestamps, which demuxers pass through. Only Matroska's
            # accepts equal ones.
            min_step = int(self._output.format.name != MATROSKA)
            if self._last_dts is not None and packet.dts < self._last_dts + min_step:
                packet.dts = self._last_dts + min_step
                packet.pts = max(packet.pts or 0, packet.dts)
            self._last_dts = packet.dts
        packet.stream = self.stream
        self._output.mux(packet)


class _CoverAttacher(StreamWriter):
    """Matroska stores cover art as an attachment, which is part of the header."""

    def __init__(self, output: OutputContainer, source: Stream, image: bytes) -> None:
        codec_name = get_codec_name(source)
        name = source.metadata.get("filename", f"cover.{codec_name}".replace("mjpeg", "jpg"))
        mimetype = source.metadata.get("mimetype") or mimetypes.guess_file_type(name)[0]
        self.stream = output.add_attachment(name, mimetype or f"image/{codec_name}", image)

    def write_packet(self, packet: Packet) -> None:
        pass


class _AudioTranscoder(StreamWriter):
    def __init__(self, output: OutputContainer, source: av.AudioStream, codec_name: str) -> None:
        self._output, self._decoder = output, source.cctx
        self._next_sample: int | None = None
        self._time_base = source.time_base
        self._stream = cast(av.AudioStream, output.add_stream(codec_name, source.cctx.sample_rate))
        self.stream, encoder = self._stream, self._stream.cctx
        encoder.layout = _get_named_layout(source.cctx.layout)
        encoder.time_base = Fraction(1, encoder.sample_rate)
        if codec_name == "flac":
            encoder.format = "s32" if _get_sample_format(source) == "s32" else "s16"

    def write_packet(self, packet: Packet | None) -> None:
        for frame in self._decoder.decode(packet):
            start = round((frame.pts or 0) * self._time_base * frame.sample_rate)
            # Input timestamps are rounded, so only a real gap moves the sample counter.
            tolerance = _MAX_AUDIO_JITTER_SECONDS * frame.sample_rate
            if self._next_sample is None or start > self._next_sample + tolerance:
                self._next_sample = start
            frame.pts, frame.time_base = self._next_sample, Fraction(1, frame.sample_rate)
            self._next_sample += frame.samples
            self._output.mux(self._stream.encode(frame))

    def flush(self) -> None:
        self.write_packet(None)
        self._output.mux(self._stream.encode(None))


class _SubtitleTranscoder(StreamWriter):
    def __init__(self, output: OutputContainer, source: SubtitleStream) -> None:
        self._output, self._decoder = output, source.cctx
        self._decoder.open(strict=False)
        self._stream = output.add_stream("ass" if output.format.name == MATROSKA else "mov_text")
        self.stream, encoder = self._stream, self._stream.cctx
        encoder.time_base, encoder.subtitle_header = source.time_base, source.cctx.subtitle_header
        encoder.open()

    def write_packet(self, packet: Packet) -> None:
        if subtitle := self._decoder.decode2(packet):
            encoded = self._stream.cctx.encode_subtitle(subtitle)
            encoded.stream, encoded.time_base = self.stream, packet.time_base
            encoded.pts, encoded.dts, encoded.duration = packet.pts, packet.pts, packet.duration
            self._output.mux(encoded)


def _get_sample_format(source: av.AudioStream) -> str | None:
    return source.cctx.format.packed.name if source.cctx.format else None


def _list_candidates(
    source: Stream, muxer: str, packets: Sequence[Packet]
) -> Iterator[WriterFactory]:
    if get_codec_name(source) is None or (source.type == "audio" and not source.cctx):
        return  # FFmpeg discards the sample description of a codec that it does not know.
    if is_cover_art(source) and muxer == MATROSKA and packets:
        yield functools.partial(_CoverAttacher, image=bytes(packets[0]))
    yield _Copier
    if isinstance(source, av.AudioStream):
        yield functools.partial(_Copier, name_layout=True)  # MP4 requires that of PCM.
        sample_format = _get_sample_format(source)
        fits_24_bits = sample_format == "s32" and 0 < source.cctx.bits_per_raw_sample <= 24
        if sample_format in ("u8", "s16") or fits_24_bits:
            yield functools.partial(_AudioTranscoder, codec_name="flac")
        if sample_format in _PCM_CODECS:
            yield functools.partial(_AudioTranscoder, codec_name=_PCM_CODECS[sample_format])
    elif isinstance(source, SubtitleStream) and source.cctx and source.cctx.codec.text_sub:
        yield _SubtitleTranscoder


def _clone_packet(packet: Packet) -> Packet:
    clone = av.Packet(packet.size)
    clone.update(bytes(packet))
    for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
        setattr(clone, name, getattr(packet, name))
    return clone


def _can_write(
    factory: WriterFactory, source: Stream, muxer: str, packets: Sequence[Packet]
) -> bool:
    """Muxes `packets` in memory and reads them back, as a muxer's codec list is not reliable."""
    buffer = io.BytesIO()
    try:
        with open_output(buffer, muxer) as output:
            # A container with only an attachment or cover art is not valid.
            silence = output.add_stream("pcm_s16le", 48_000)
            writer = factory(output, source)
            expected_codec = get_codec_name(writer.stream)
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 2), np.int16), "s16", "stereo")
            frame.sample_rate, frame.pts = 48_000, 0
            output.mux(silence.encode(frame))
            for packet in packets:
                writer.write_packet(_clone_packet(packet))
            writer.flush()
        buffer.seek(0)
        with av.open(buffer, "r") as written:
            if is_cover_art(source):
                return any(map(is_cover_art, written.streams))
            return expected_codec in map(get_codec_name, written.streams[1:])
    except (av.FFmpegError, ValueError):
        return False


def select_writer(source: Stream, muxer: str, packets: Sequence[Packet]) -> WriterFactory | None:
    """Returns a factory for a writer that preserves `source` with `muxer`, or None.

    Each candidate is tested on `packets`, the first ones of the stream. That changes the state of
    the decoder of `source`, so the factory must be called with a reopened stream.
    """
    candidates = _list_candidates(source, muxer, packets)
    return next((item for item in candidates if _can_write(item, source, muxer, packets)), None)
