"""The other streams, the side data and the tags of rewritten videos."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition

from tests.io.synthetic_videos import (
    create_video,
    crop_scene,
    insert_box,
    insert_sample_entry_box,
    pack_box,
    read_audio_samples,
    read_frames,
    read_packets,
    remux_video,
    rewrite,
    write_video,
)

HDR10_TYPES = ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL")
HDR10_OPTIONS = {"pix_fmt": "yuv420p10le", "colors": (9, 1, 9, 16), "size": (64, 64)}
MASTERING_DISPLAY = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"


def mux_packet(file, stream, payload, start=0, duration=500):
    packet = av.Packet(payload)
    packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 1000), True
    packet.pts, packet.dts, packet.duration = start, start, duration
    file.mux(packet)


def encode_cover():
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 64, 48, "rgb24"
    frame = av.VideoFrame.from_ndarray(crop_scene(0), "rgb24")
    return bytes([*encoder.encode(frame), *encoder.encode()][0])


@pytest.mark.parametrize(
    ("name", "codec", "audio", "suffix"),
    [
        ("a.wmv", "wmv2", "wmav2", ".mkv"),
        ("a.avi", "mpeg4", "adpcm_ima_wav", ".mkv"),
        ("a.avi", "mpeg4", "adpcm_ms", ".mp4"),
        ("a.avi", "mpeg4", "pcm_mulaw", ".mkv"),
        ("a.avi", "mpeg4", "pcm_s24le", ".mp4"),
        ("a.m2ts", "libx264", "pcm_bluray", ".mkv"),
        ("a.m2ts", "libx264", "pcm_bluray", ".mov"),
        ("a.mpg", "mpeg2video", "pcm_dvd", ".mkv"),
        ("a.mkv", "libx264", "flac", ".mov"),
        ("a.mkv", "libx264", "pcm_s16be", ".mp4"),
    ],
)
def test_rewrite_video_preserves_audio_samples(tmp_path, name, codec, audio, suffix):
    path = write_video(tmp_path / name, codec=codec, audio=audio)
    output_path, losses, _ = rewrite(path, suffix)
    assert not [name for name in losses if "audio" in name]
    np.testing.assert_array_equal(read_audio_samples(output_path), read_audio_samples(path))


def test_rewrite_video_transcodes_amr_losslessly(tmp_path):
    amr_path = tmp_path / "a.amr"
    random_bytes = np.random.default_rng(0).bytes
    amr_path.write_bytes(b"#!AMR\n" + b"".join(b"\x3c" + random_bytes(31) for _ in range(16)))
    path = tmp_path / "a.3gp"
    with av.open(amr_path) as amr, create_video(path, codec="mpeg4") as (file, _):
        stream = file.add_mux_stream("amrnb", 8000)
        av.bitstream.BitStreamFilterContext("null", amr.streams[0], stream)
        for index, payload in enumerate(read_packets(amr_path)):
            mux_packet(file, stream, payload, 20 * index, 20)
    output_path, losses, _ = rewrite(path, ".mkv")
    assert losses == set()
    assert read_audio_samples(path).size == 16 * 160
    np.testing.assert_array_equal(read_audio_samples(output_path), read_audio_samples(path))


def test_rewrite_video_reports_undecodable_audio_and_copies_other_tracks(tmp_path):
    with create_video(path := tmp_path / "a.mov", audio="aac") as (file, _):
        file.add_stream("alac", 48_000, layout="mono")
    path.write_bytes(path.read_bytes().replace(b"alac", b"apac"))
    output_path, losses, _ = rewrite(path)
    assert losses == {"audio stream 2 (apple_apac, 'SoundHandler')"}
    assert read_packets(output_path, audio=0) == read_packets(path, audio=0)


def test_rewrite_video_shifts_start_time_to_zero(tmp_path):
    path, options = tmp_path / "a.m2ts", {"output_ts_offset": "600"}
    write_video(path, audio="pcm_bluray", muxer_options=options)
    with av.open(path) as source, av.open(rewrite(path, ".mkv")[0]) as written:
        assert source.start_time >= 600 * av.time_base
        assert written.start_time == 0
        assert written.duration == pytest.approx(source.duration, abs=1000)


def test_rewrite_video_continues_timestamps_across_concatenated_recordings(tmp_path):
    path = write_video(tmp_path / "a.mpg", timestamps=range(13), codec="mpeg2video", audio="mp2")
    path.write_bytes(path.read_bytes() * 2)
    output_path, _, _ = rewrite(path, ".mkv")
    with av.open(output_path) as written:
        assert written.duration / av.time_base == pytest.approx(26 / 25, abs=0.02)
    assert read_packets(output_path, audio=0) == read_packets(path, audio=0)


def test_rewrite_video_preserves_matroska_attachments_subtitles_and_dispositions(tmp_path):
    chapter = {"id": 1, "start": 0, "end": 300, "time_base": Fraction(1, 1000)}
    with create_video(path := tmp_path / "a.mkv", audio="flac") as (file, _):
        file.streams.audio[0].disposition = Disposition.comment
        file.streams.audio[0].metadata["language"] = "jpn"
        subtitles = [file.add_mux_stream(name) for name in ("subrip", "hdmv_pgs_subtitle")]
        subtitles[0].disposition = Disposition.forced
        file.add_attachment("font.ttf", "font/ttf", b"glyphs")
        file.add_attachment("cover.png", "image/png", encode_cover())
        file.set_chapters([chapter | {"metadata": {"title": "Descent"}}])
        mux_packet(file, subtitles[0], b"Hello")
        mux_packet(file, subtitles[1], b"\x80\x00\x00")
    output_path, losses, _ = rewrite(path)

    def read_properties(path):
        with av.open(path) as file:
            return [file.chapters(), file.streams.attachments[0].data] + [
                [stream.name, stream.disposition, stream.language, stream.metadata.get("filename")]
                for stream in file.streams
            ]

    assert losses == set()
    assert read_properties(output_path) == read_properties(path)
    for selector in ({"subtitles": 0}, {"subtitles": 1}, {"video": 1}):
        assert read_packets(output_path, **selector) == read_packets(path, **selector) != []

    output_path, losses, _ = rewrite(path, ".mp4")
    assert {"attachment 4 ('font.ttf')", "subtitle stream 3 (hdmv_pgs_subtitle)"} <= losses
    assert read_packets(output_path, subtitles=0)[0] == b"\x00\x05Hello"
    assert read_packets(output_path, video=1) == [encode_cover()]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_rewrite_video_preserves_mp4_cover_art(tmp_path, suffix):
    with create_video(path := tmp_path / "a.mp4") as (file, _):
        stream = file.add_mux_stream("png", width=64, height=48)
        stream.disposition = Disposition.attached_pic
        mux_packet(file, stream, encode_cover())
    output_path, losses, _ = rewrite(path, suffix)
    assert losses == set()
    assert read_packets(output_path, video=1) == [encode_cover()]


@pytest.mark.parametrize("suffix", [".mov", ".mp4", ".mkv"])
def test_rewrite_video_preserves_quicktime_keys_timecode_and_chapters(tmp_path, suffix):
    tags = {
        "com.apple.quicktime.location.ISO6709": "+48.1+011.5/",
        "com.apple.quicktime.creationdate": "2020-01-01T10:00:00+0100",
        "com.android.manufacturer": "Xiaomi",
    }
    path, options = tmp_path / "a.mov", {"movflags": "use_metadata_tags"}
    with create_video(path, muxer_options=options) as (file, stream):
        file.metadata.update(tags)
        stream.metadata["timecode"] = "01:02:03:04"
        chapter = {"id": 1, "start": 0, "end": 8, "time_base": Fraction(1, 25)}
        file.set_chapters([chapter | {"metadata": {"title": "Descent"}}])
    output_path, losses, _ = rewrite(path, suffix)
    with av.open(output_path) as written:
        written_tags = written.metadata | written.streams.video[0].metadata
        assert [chapter["metadata"]["title"] for chapter in written.chapters()] == ["Descent"]
    written_tags = {key.lower(): value for key, value in written_tags.items()}
    assert losses == set()
    assert [written_tags[key.lower()] for key in tags] == list(tags.values())
    assert written_tags["timecode"] == "01:02:03:04"


def test_rewrite_video_copies_vendor_user_data_and_reports_file_level_boxes(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    location = pack_box(b"\xa9xyz", b"\x00\x0c\x15\xc7+48.1+011.5/")
    vendor_data = pack_box(b"smta", b"capture mode")
    insert_box(path, [b"moov", b"udta"], location + vendor_data)
    path.write_bytes(path.read_bytes() + pack_box(b"sefd", b"trailer"))
    output_path, losses, _ = rewrite(path)
    assert losses == {"Samsung's 'sefd' trailer"}
    assert location + vendor_data in output_path.read_bytes()


def test_rewrite_video_reports_data_stream_by_its_handler(tmp_path):
    with create_video(path := tmp_path / "a.mov") as (_, stream):
        stream.metadata["timecode"] = "01:02:03:04"
    data = path.read_bytes().replace(b"TimeCodeHandler", b"Camera metadata")
    offset = data.rindex(b"tmcd")  # The sample entry.
    path.write_bytes(data[:offset] + b"xyzw" + data[offset + 4 :])
    assert rewrite(path)[1] == {"data stream 1 (unknown codec, 'Camera metadata')"}


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("transfer", [16, 1])
def test_rewrite_video_preserves_hdr10_sei(tmp_path, suffix, transfer):
    options = {"x264-params": f"mastering-display={MASTERING_DISPLAY}:cll=1000,400"}
    color_options = HDR10_OPTIONS | {"colors": (9, 1, 9, transfer)}
    path = write_video(tmp_path / "a.mp4", options=options, **color_options)
    output_path, losses, _ = rewrite(path, suffix)
    source, written = (read_frames(item)[0].side_data for item in (path, output_path))
    assert losses == set()
    for name in HDR10_TYPES:
        assert bytes(written[name]) == bytes(source[name])


def test_rewrite_video_preserves_static_side_data_and_reports_dolby_vision(tmp_path):
    options = {"x265-params": "log-level=none"}
    path = write_video(tmp_path / "a.mp4", codec="libx265", options=options, **HDR10_OPTIONS)
    projection = pack_box(b"prhd", bytes(16)) + pack_box(b"equi", bytes(20))
    boxes = [
        pack_box(b"amve", struct.pack(">I2H", 3_140_000, 15635, 16450)),
        pack_box(b"clli", struct.pack(">2H", 1000, 400)),
        pack_box(b"st3d", b"\x00\x00\x00\x00\x01"),
        pack_box(b"sv3d", pack_box(b"svhd", bytes(5)) + pack_box(b"proj", projection)),
        pack_box(b"dvvC", b"\x01\x00\x10\x25\x40" + bytes(19)),
    ]
    insert_sample_entry_box(path, b"".join(boxes), b"hev1")
    output_path, losses, _ = rewrite(path, scale=2)
    with av.open(path) as source, av.open(output_path) as written:
        expected = source.streams[0].cctx.coded_side_data
        assert len(expected) == 5
        del expected["dovi_conf"]
        assert written.streams[0].cctx.coded_side_data == expected
        assert written.streams[0].cctx.codec_tag == "hvc1"
    assert losses == {"Dolby Vision metadata"}
    assert [frame.width for frame in read_frames(output_path)] == [128] * 8


@pytest.mark.parametrize(
    ("sei_type", "payload"),
    [
        (4, b"\xb5\x00\x31GA94\x03\x41\xff\xfc\x94\x2c\xff"),  # Closed captions
        (5, bytes.fromhex("17ee8c60f84d11d98cd60800200c9a66") + b"MDPM\x01\x18\x02\x20\x20\x01"),
    ],
)
def test_rewrite_video_preserves_per_frame_sei(tmp_path, sei_type, payload):
    options = {"bf": "0"}
    unit = bytes([6, sei_type, len(payload)]) + payload + b"\x80"
    with (
        av.open(write_video(tmp_path / "plain.mp4", options=options)) as source,
        av.open(path := tmp_path / "a.mp4", "w") as output,
    ):
        stream = output.add_stream_from_template(source.streams[0])
        for index, data in enumerate(read_packets(tmp_path / "plain.mp4")):
            mux_packet(output, stream, len(unit).to_bytes(4) + unit + data, 40 * index, 40)
    output_path, losses, _ = rewrite(path, scale=2)
    assert losses == set()
    assert sum(payload[-4:] in packet for packet in read_packets(output_path)) == 8


def test_rewrite_video_accepts_remux_that_starts_at_open_gop(tmp_path):
    options = {"x264-params": "open-gop=1:keyint=12:scenecut=0:b-adapt=0"}
    path = write_video(tmp_path / "a.mp4", timestamps=range(36), options=options, audio="aac")

    def trim_packet(packet):
        return packet if packet.dts * packet.time_base > 0.2 else None

    path = remux_video([path], tmp_path / "trimmed.mkv", trim_packet)
    assert len(read_frames(rewrite(path)[0])) == 24
