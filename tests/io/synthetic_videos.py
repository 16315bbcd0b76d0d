"""Generates and inspects small videos for the video tests."""

import contextlib
import itertools
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from jaxrestore.io.video.probing import probe_video
from jaxrestore.io.video.rewriting import rewrite_video

PHOTO = Path(__file__).parents[2] / "configs/photos/validation/chelsea.webp"
SCENE = np.asarray(Image.open(PHOTO).convert("RGB"))
COLOR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
UNTAGGED = (2, 0, 2, 2)


def crop_scene(index, size=(48, 64)):
    return SCENE[100 : 100 + size[0], 100 + index % 99 :][:, : size[1]].copy()


def write_audio(file, stream):
    rate = stream.cctx.sample_rate
    tone = np.sin(np.arange(rate // 2, dtype=np.float32) / 9)[None] / 2
    frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    file.mux([*stream.encode(frame), *stream.encode()])


@contextlib.contextmanager
def create_video(
    path,
    frames=None,
    *,
    timestamps=range(8),
    time_base=Fraction(1, 25),
    size=(48, 64),
    codec="libx264",
    pix_fmt="yuv420p",
    colors=(1, 1, 1, 1),
    audio=None,
    sample_rate=48_000,
    options=None,
    muxer=None,
    muxer_options=None,
):
    """Yields the container and the video stream to configure, and then encodes `frames`."""
    if frames is None:
        frames = [
            av.VideoFrame.from_ndarray(crop_scene(index, size), "rgb24").reformat(
                format=pix_fmt, dst_colorspace=colors[0], dst_color_range=colors[1]
            )
            for index in range(len(timestamps))
        ]
    with av.open(path, "w", muxer, container_options=muxer_options) as file:
        stream = file.add_stream(codec, 25, options, time_base=time_base)
        encoder = stream.cctx
        encoder.width, encoder.height = frames[0].width, frames[0].height
        encoder.pix_fmt = frames[0].format.name
        for name, value in zip(COLOR_TAGS, colors, strict=True):
            setattr(encoder, name, value)
        if audio:
            file.add_stream(audio, sample_rate, layout="mono", bit_rate=64_000)
        yield file, stream
        for frame, timestamp in zip(frames, timestamps, strict=False):
            frame.pts, frame.time_base = timestamp, time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        for audio_stream in (item for item in file.streams.audio if item.cctx):
            write_audio(file, audio_stream)


def write_video(path, frames=None, **options):
    with create_video(path, frames, **options):
        return path


def make_yuv_frame(luma, blue=128, red=128, size=(48, 64)):
    planes = [np.broadcast_to(np.uint8(plane), size) for plane in (luma, blue, red)]
    return av.VideoFrame.from_ndarray(np.stack(planes), "yuv444p")


def remux_video(paths, output_path, edit_packet=lambda packet: packet):
    """Concatenates the packets of `paths`, which have the same streams."""
    with av.open(output_path, "w") as output:
        for path in paths:
            with av.open(path) as file:
                streams = list(output.streams) or [
                    output.add_stream_from_template(stream, opaque=True) for stream in file.streams
                ]
                for packet in file.demux():
                    if packet.size and edit_packet(packet) is not None:
                        packet.stream = streams[packet.stream_index]
                        output.mux(packet)
    return output_path


def pack_box(box_type, payload):
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload


def insert_box(path, parent_types, box):
    """Appends `box` to the nested boxes `parent_types` of a file whose `moov` box is last."""
    data = bytearray(path.read_bytes())
    offset = data.rindex(b"moov") - 4
    for box_type in parent_types:
        offset = data.index(box_type, offset + 4) - 4
        size = int.from_bytes(data[offset : offset + 4])
        data[offset : offset + 4] = (size + len(box)).to_bytes(4)
        end, offset = offset + size, offset + (0 if box_type == b"moov" else 4)
    path.write_bytes(data[:end] + box + data[end:])


def insert_sample_entry_box(path, box, codec_tag=b"avc1"):
    parent_types = [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", codec_tag]
    insert_box(path, parent_types, box)


def rewrite(path, suffix=None, scale=1, transform=None):
    """Returns the output's path, the reported losses and the first frames of the transform."""
    images = []

    def transform_frames(frames):
        for frame in frames:
            images.extend(itertools.repeat(frame, len(images) < 16))
            frame = transform(frame) if transform else frame
            yield frame.repeat(scale, 0).repeat(scale, 1)

    output_path = path.with_name(f"output{suffix or path.suffix}")
    losses = rewrite_video(probe_video(path, scale), output_path, transform_frames, 95)
    return output_path, losses, images


def read_frames(path):
    with av.open(path) as file:
        return list(file.decode(video=0))


def read_packets(path, **selector):
    with av.open(path) as file:
        return [bytes(packet) for packet in file.demux(**selector) if packet.size]


def read_audio_samples(path):
    with av.open(path) as file:
        return np.concatenate([frame.to_ndarray().ravel() for frame in file.decode(audio=0)])
