"""Selects and runs the encoder that preserves a video's pixel layout and side data."""

import dataclasses
import io
from collections.abc import Iterator
from typing import cast

import av
from av.codec.context import Flags
from av.container import OutputContainer

from jaxrestore.errors import InputError
from jaxrestore.imaging.types import FloatImage
from jaxrestore.io.video import side_data
from jaxrestore.io.video.color import (
    ColorConverter,
    PixelLayout,
    get_chroma_location,
    get_planes,
    resolve_color_tags,
)
from jaxrestore.io.video.containers import MATROSKA, get_codec_name, open_output
from jaxrestore.io.video.geometry import fit_image
from jaxrestore.io.video.interlacing import ProgressiveFrame, copy_field, is_top_field_first
from jaxrestore.io.video.probing import VideoInfo

_X264, _X265, _PRORES, _FFV1 = "libx264", "libx265", "prores_ks", "ffv1"
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_PROGRESSIVE, _TOP_FIELD_FIRST, _BOTTOM_FIELD_FIRST = 1, 2, 3  # AVFieldOrder


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """An FFmpeg encoder, and the pixel layout and quality (1 to 100) that it is given."""

    name: str
    layout: PixelLayout
    quality: int


def _fit_subsampling(info: VideoInfo) -> PixelLayout:
    """Returns the input's layout, with less subsampling if that does not divide the size."""
    layout, (width, height) = info.layout, info.output_size
    row_multiple = 4 if info.first_frame.interlaced_frame else 2
    if layout.subsampling in ("420", "422") and width % 2:
        return dataclasses.replace(layout, subsampling="444")
    if layout.subsampling == "420" and height % row_multiple:
        return dataclasses.replace(layout, subsampling="422")
    return layout


def _list_candidates(
    info: VideoInfo, source: av.VideoStream, muxer: str
) -> Iterator[tuple[str, PixelLayout]]:
    """Yields encoder names with their layouts, in order of preference."""
    layout, codec_name = _fit_subsampling(info), get_codec_name(source)
    if layout.has_alpha:
        yield (_PRORES, PixelLayout(10, "444", True)) if muxer == "mov" else (_FFV1, layout)
        yield _FFV1, dataclasses.replace(layout, bit_depth=16)
        return
    if layout.bit_depth > 12 and muxer != "mov":
        yield _FFV1, layout
    # Players of HDR expect HEVC. Stream side data can only be copied within one codec.
    prefers_hevc = info.first_frame.color_trc in _HDR_TRANSFERS
    if codec_name in ("h264", "hevc") and side_data.select_static_side_data(source):
        prefers_hevc = codec_name == "hevc"
    if layout.bit_depth > 10 or (prefers_hevc and not info.first_frame.interlaced_frame):
        yield _X265, dataclasses.replace(layout, bit_depth=min(layout.bit_depth, 12))
    yield _X264, dataclasses.replace(layout, bit_depth=min(layout.bit_depth, 10))


def _build_options(config: EncoderConfig, first_frame: av.VideoFrame) -> dict[str, str]:
    if config.name == _PRORES:
        return {"profile": "4444", "alpha_bits": "16"}
    if config.name == _FFV1:
        return {}
    options = {"crf": f"{50 - 0.35 * config.quality:.1f}", "preset": "veryfast"}
    if side_data.CAMERA_METADATA in side_data.list_frame_side_data(first_frame):
        options["udu_sei"] = "1"
    display, light_level = side_data.format_hdr10_parameters(first_frame)
    parameters = {"mastering-display": display, "cll": light_level}
    if config.name == _X265:
        parameters = {"master-display": display, "max-cll": light_level, "log-level": "none"}
        options |= {"dolbyvision": "0", "a53cc": "1"}
    if text := ":".join(f"{key}={value}" for key, value in parameters.items() if value):
        options[f"{config.name.removeprefix('lib')}-params"] = text
    return options


class VideoEncoder:
    """Adds the main video stream to an output container, and encodes frames into it."""

    def __init__(
        self,
        output: OutputContainer,
        source: av.VideoStream,
        info: VideoInfo,
        config: EncoderConfig,
    ) -> None:
        """Adds a stream to `output` for the restored frames of `source`, as `info` describes it."""
        self._output, self._info, self._layout = output, info, config.layout
        self._converter = ColorConverter()
        self._durations: dict[int | None, int] = {}
        self._first_field: av.VideoFrame | None = None
        first_frame = info.first_frame
        self._tags = resolve_color_tags(first_frame, *info.size)
        self._chroma_location = get_chroma_location(first_frame)
        self.stream = cast(av.VideoStream, output.add_stream(config.name))
        encoder = self.stream.cctx
        has_same_codec = encoder.codec.canonical_name == get_codec_name(source)
        if has_same_codec and side_data.select_static_side_data(source):
            side_data.copy_static_side_data(source, self.stream)
        encoder.options.update(_build_options(config, first_frame))
        encoder.width, encoder.height = info.output_size
        encoder.pix_fmt, encoder.thread_type = config.layout.format_name, "AUTO"
        encoder.framerate = source.guessed_rate or source.average_rate or 25
        self.stream.time_base = encoder.time_base = source.time_base
        self._tags.apply(encoder)
        encoder.chroma_sample_location = self._chroma_location
        if pixel_aspect := info.pixel_aspects.get(info.size, source.sample_aspect_ratio):
            encoder.sample_aspect_ratio = pixel_aspect
        encoder.field_order = _PROGRESSIVE
        if first_frame.interlaced_frame:
            is_top_first = is_top_field_first(first_frame)
            encoder.field_order = _TOP_FIELD_FIRST if is_top_first else _BOTTOM_FIELD_FIRST
            if encoder.height % 2 == 0 and config.name != _X265:
                encoder.flags |= Flags.interlaced_dct | Flags.interlaced_me
        if config.name == _X265 and output.format.name != MATROSKA:
            encoder.codec_tag = "hvc1"  # Apple's players reject the default, "hev1".
        self.stream.set_display_matrix(info.geometry.compute_output_matrix(*info.output_size))

    def write_image(self, image: FloatImage, origin: ProgressiveFrame) -> None:
        """Encodes the RGB or RGBA `image`, in display orientation, that was made from `origin`."""
        info, source = self._info, origin.source
        aspects = info.pixel_aspects
        output_aspect = aspects.get(info.size, 1)
        pixel_aspect = aspects.get((source.width, source.height), output_aspect) / output_aspect
        image = info.geometry.convert_to_storage(image)
        image = fit_image(image, *info.output_size, float(pixel_aspect))
        frame = self._converter.convert_from_rgb(
            image, self._tags, self._layout, self._chroma_location
        )
        if origin.field_parity is not None:
            if self._first_field is None:
                self._first_field = frame
                return
            copy_field(self._first_field, frame, 1 - origin.field_parity)
            self._first_field = None
        has_side_data = side_data.PER_FRAME_SIDE_DATA & side_data.list_frame_side_data(source)
        if source.interlaced_frame or has_side_data:
            frame = self._inherit_properties(frame, source)
        frame.pts, frame.time_base = source.pts, source.time_base
        self._durations[source.pts] = source.duration
        self._encode(frame)

    def flush(self) -> None:
        """Writes the frames that the encoder has buffered."""
        self._encode(None)

    def _inherit_properties(self, frame: av.VideoFrame, source: av.VideoFrame) -> av.VideoFrame:
        """Returns the pixels of `frame` with the flags and side data of `source`.

        PyAV cannot set these, but `reformat` copies them.
        """
        result = source.reformat(frame.width, frame.height, frame.format.name)
        result.make_writable()
        for plane, pixels in zip(get_planes(result), get_planes(frame), strict=True):
            plane[:] = pixels
        result.pict_type = av.video.frame.PictureType.NONE
        self._tags.apply(result)
        return result

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._output.mux(packet)


def select_encoder(
    info: VideoInfo, source: av.VideoStream, muxer: str, quality: int
) -> EncoderConfig:
    """Returns the preferred encoder that can write the restored `source` with `muxer`.

    Raises:
        InputError: If every candidate rejects the size or the pixel layout in `info`.
    """
    for name, layout in _list_candidates(info, source, muxer):
        config = EncoderConfig(name, layout, quality)
        try:
            with open_output(io.BytesIO(), muxer) as output:
                VideoEncoder(output, source, info, config).stream.cctx.open()
        except (av.FFmpegError, ValueError):
            continue
        return config
    width, height = info.output_size
    raise InputError(
        f"{info.path} would become {width}x{height} {info.layout.format_name}, which no encoder"
        f" for {muxer} accepts; use a smaller scale or another container"
    )
