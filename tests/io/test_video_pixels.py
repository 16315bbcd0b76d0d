"""The pixel values, colour tags and geometry of rewritten videos."""

import struct
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from av.codec.context import Flags

from jaxrestore.io.video.color import get_planes
from jaxrestore.io.video.interlacing import is_top_field_first
from jaxrestore.io.video.probing import probe_video
from jaxrestore.io.video.rewriting import rewrite_video
from jaxrestore.metrics import psnr
from tests.io.synthetic_videos import (
    COLOR_TAGS,
    UNTAGGED,
    create_video,
    crop_scene,
    insert_sample_entry_box,
    make_yuv_frame,
    pack_box,
    read_frames,
    read_packets,
    remux_video,
    rewrite,
    write_video,
)

LOSSLESS = {"qp": "0"}
UNEVEN_TIMING = {
    "timestamps": [0, 40, 80, 200, 240, 250, 400, 440],
    "time_base": Fraction(1, 1000),
}


def assert_same_frames(input_path, output_path):
    for frames in zip(read_frames(input_path), read_frames(output_path), strict=True):
        a, b = (frame.reformat(format="yuv444p16le").to_ndarray() / 65535 for frame in frames)
        assert psnr(a, b) > 38
        assert np.abs((a - b).mean((0, 1))).max() < 1 / 255


def filter_frames(frames, filter_name, arguments):
    graph = av.filter.Graph()
    source = graph.add_buffer(frames[0], time_base=Fraction(1, 25))
    graph.link_nodes(source, graph.add(filter_name, arguments), graph.add("buffersink"))
    graph.configure()
    outputs = []
    for frame in frames:
        graph.vpush(frame)
        outputs.append(graph.vpull())
    return outputs


@pytest.mark.parametrize(
    ("name", "rotation", "options"),
    [
        ("dive.mp4", 90, {}),
        ("a: b.MOV", 180, {"colors": (5, 2, 5, 6)}),
        ("hlg.m4v", 0, {"pix_fmt": "yuv420p10le", "colors": (9, 1, 9, 18), "muxer": "mp4"}),
        ("studio.mov", 0, {"pix_fmt": "yuv422p10le"}),
        ("422.mp4", 0, {"pix_fmt": "yuv422p"}),
        ("deep.mkv", 0, {"pix_fmt": "yuv444p10le", "audio": "flac"}),
        ("12.mkv", 0, {"pix_fmt": "yuv444p12le", "codec": "ffv1", "audio": "flac"}),
        ("16.mkv", 0, {"pix_fmt": "yuv420p16le", "codec": "ffv1", "audio": "flac"}),
        ("odd.mkv", 0, {"size": (47, 61), "pix_fmt": "yuv444p", "audio": "flac"}),
    ],
)
def test_rewrite_video_preserves_format_timing_and_audio(tmp_path, name, rotation, options):
    path = tmp_path / name
    with create_video(path, **{"audio": "aac"} | UNEVEN_TIMING | options) as (file, stream):
        file.metadata["title"] = "Réef"
        stream.set_display_rotation(rotation)
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)
    output_path, losses, _ = rewrite(path)

    def read_properties(path):
        names = ("time", "rotation", "width", "height", *COLOR_TAGS)
        with av.open(path) as file:
            return [file.metadata["title"], file.duration, file.streams[0].sample_aspect_ratio] + [
                [frame.format.name, *(getattr(frame, name) for name in names)]
                for frame in read_frames(path)
            ]

    assert losses == set()
    assert_same_frames(path, output_path)
    assert read_packets(output_path, audio=0) == read_packets(path, audio=0)
    assert read_properties(output_path) == read_properties(path)


@pytest.mark.parametrize(
    ("name", "codec", "audio"),
    [("a.avi", "libx264", "mp2"), ("a.webm", "libvpx-vp9", "libopus"), ("a.mts", "libx264", "ac3")],
)
def test_rewrite_video_converts_other_containers_to_matroska(tmp_path, name, codec, audio):
    path = write_video(tmp_path / name, codec=codec, audio=audio)
    output_path, losses, _ = rewrite(path, ".mkv")
    assert losses == set()
    assert_same_frames(path, output_path)
    assert read_packets(output_path, audio=0) == read_packets(path, audio=0)
    times = [frame.time for frame in read_frames(output_path)]
    np.testing.assert_allclose(np.diff(times), 0.04, atol=1e-3)


@pytest.mark.parametrize(
    ("size", "scale", "red_bar", "matrix"),
    [((720, 1280), 1, (51, 109, 212), 1), ((180, 320), 4, (65, 100, 212), 6)],
)
def test_rewrite_video_reads_untagged_video_by_size_and_tags_output(
    tmp_path, size, scale, red_bar, matrix
):
    frames = [make_yuv_frame(*red_bar, size)]
    path = write_video(tmp_path / "a.mp4", frames, colors=UNTAGGED, options=LOSSLESS)
    output_path, _, images = rewrite(path, scale=scale)
    np.testing.assert_allclose(images[0][9, 9] * 255, (191, 0, 0), atol=1)
    (frame,) = read_frames(output_path)
    assert [getattr(frame, name) for name in COLOR_TAGS] == [matrix, 1, 1, 1]
    assert tuple(plane[9, 9] for plane in get_planes(frame)) == red_bar


@pytest.mark.parametrize("samples", [(250, 128, 128), (4, 128, 128), (200, 240, 30)])
def test_rewrite_video_preserves_values_outside_rgb_range(tmp_path, samples):
    path = write_video(tmp_path / "a.mp4", [make_yuv_frame(*samples)], options=LOSSLESS)
    (frame,) = read_frames(rewrite(path)[0])
    assert tuple(plane[9, 9] for plane in get_planes(frame)) == samples


@pytest.mark.parametrize("pix_fmt", ["gray", "gray10le", "gray12le", "gray16le"])
def test_rewrite_video_keeps_gray_formats_gray(tmp_path, pix_fmt):
    path = write_video(tmp_path / "a.mkv", codec="ffv1", pix_fmt=pix_fmt, colors=(1, 2, 1, 1))
    output_path, losses, images = rewrite(path)
    source, written = read_frames(path)[0], read_frames(output_path)[0]
    maximum = 2 ** source.format.components[0].bits - 1
    luma, *chroma = get_planes(written)
    assert losses == set()
    assert np.ptp(images[0], axis=2).max() == 0
    np.testing.assert_allclose(images[0][..., 0] * maximum, get_planes(source)[0], atol=0.01)
    assert abs(luma.mean() / maximum - images[0].mean()) < 1e-3
    assert all((plane == (maximum + 1) // 2).all() for plane in chroma)


def test_rewrite_video_decodes_neutral_chroma_to_equal_channels(tmp_path):
    frame = make_yuv_frame(crop_scene(0)[..., 0]).reformat(format="yuv420p")
    images = rewrite(write_video(tmp_path / "a.mp4", [frame]))[2]
    assert np.ptp(images[0], axis=2).max() == 0


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "suffix"),
    [
        ("a.mov", "prores_ks", "yuva444p10le", ".mov"),
        ("a.mov", "png", "rgba", ".mp4"),
        ("a.webm", "libvpx-vp9", "yuva420p", ".mkv"),
    ],
)
def test_rewrite_video_preserves_alpha(tmp_path, name, codec, pix_fmt, suffix):
    alpha = np.broadcast_to(np.repeat(np.uint8([0, 85, 170, 255]), 16), (48, 64))
    frame = av.VideoFrame.from_ndarray(np.dstack([crop_scene(0), alpha]), "rgba")
    options = {"lossless": "1"} if codec == "libvpx-vp9" else None
    path = write_video(
        tmp_path / name, [frame.reformat(format=pix_fmt)], codec=codec, options=options
    )
    output_path, losses, _ = rewrite(path, suffix)
    written = read_frames(output_path)[0].to_ndarray(format="rgba")
    np.testing.assert_allclose(written[..., 3], alpha, atol=1)
    assert losses == ({"the bit depth (12 bits, written as 10)"} if codec == "prores_ks" else set())


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_rewrite_video_passes_frames_in_display_orientation(
    tmp_path, quarter_turns, is_mirrored, suffix
):
    with create_video(path := tmp_path / f"a{suffix}", timestamps=[0]) as (_, stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)
    output_path, losses, images = rewrite(path, scale=2)
    expected = np.rot90(crop_scene(0), quarter_turns)[:, :: -1 if is_mirrored else 1] / 255
    assert losses == set()
    assert psnr(images[0], expected) > 28
    assert probe_video(output_path).geometry == probe_video(path).geometry
    stored = read_frames(output_path)[0].to_ndarray(format="rgb24")
    assert psnr(stored[::2, ::2], crop_scene(0)) > 28


def test_rewrite_video_crops_to_clean_aperture(tmp_path):
    path = write_video(tmp_path / "a.mov", timestamps=[0])
    insert_sample_entry_box(path, pack_box(b"clap", struct.pack(">8i", 48, 1, 32, 1, 4, 1, 0, 1)))
    insert_sample_entry_box(path, pack_box(b"clli", struct.pack(">2H", 1000, 400)))
    output_path, losses, images = rewrite(path, scale=2)
    assert losses == set()
    assert psnr(images[0], crop_scene(0)[8:40, 12:60] / 255) > 28
    assert probe_video(output_path).output_size == (96, 64)


def test_rewrite_video_fits_resolution_changes_into_largest_frame(tmp_path):
    parts = [
        write_video(
            tmp_path / f"{index}.webm",
            [make_yuv_frame(235, size=size).reformat(format="yuv420p")],
            codec="libvpx",
            timestamps=[index],
        )
        for index, size in enumerate([(32, 16), (64, 96)])
    ]
    output_path, losses, images = rewrite(remux_video(parts, tmp_path / "a.webm"), ".mkv")
    is_white = get_planes(read_frames(output_path)[0])[0] > 128
    assert [image.shape[:2] for image in images] == [(32, 16), (64, 96)]
    assert is_white.shape == (64, 96)
    assert is_white[:, 32:64].all() and is_white.sum() == 64 * 32
    assert losses == {"the changes of resolution (all frames are fitted into 96x64)"}


def test_rewrite_video_fits_frames_by_their_own_pixel_aspect_ratio(tmp_path):
    parts = [tmp_path / "anamorphic.mts", tmp_path / "square.mts"]
    for index, (size, pixel_aspect) in enumerate([((32, 16), 2), ((64, 96), 1)]):
        frames = [make_yuv_frame(235, size=size)]
        with create_video(parts[index], frames, timestamps=[index]) as (_, stream):
            stream.cctx.sample_aspect_ratio = pixel_aspect
    output_path, _, _ = rewrite(remux_video(parts, tmp_path / "a.mts"), ".mkv")
    assert (get_planes(read_frames(output_path)[0])[0] > 128).sum() == 64 * 64
    with av.open(output_path) as written:
        assert written.streams[0].sample_aspect_ratio == 1


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_rewrite_video_restores_each_field_and_preserves_interlacing(tmp_path, field_order, scale):
    field_levels = np.arange(40, 200, 20).reshape(4, 2)
    row_levels = field_levels[:, :: 1 if field_order == "tff" else -1]
    frames = [make_yuv_frame(np.tile(levels, 24)[:, None]) for levels in row_levels]
    frames = filter_frames(frames, "setfield", field_order)
    with create_video(path := tmp_path / "a.mts", frames, options={"qp": "1"}) as (_, stream):
        stream.cctx.flags |= Flags.interlaced_dct
    output_path, losses, images = rewrite(path, ".mkv", scale)
    assert losses == set()
    # The first and last fields have a temporal neighbour on one side only.
    for image, level in zip(images[1:-1], field_levels.ravel()[1:-1], strict=True):
        np.testing.assert_allclose(image[8:-8] * 219 + 16, level, atol=3)
    written = read_frames(output_path)
    assert [is_top_field_first(frame) for frame in written] == [field_order == "tff"] * 4
    assert all(frame.interlaced_frame for frame in written)
    for frame, levels in zip(written[1:-1], row_levels[1:-1], strict=True):
        np.testing.assert_allclose(get_planes(frame)[0][24:26, 9], levels, atol=3)


def test_rewrite_video_uses_bounded_memory(tmp_path):
    path = write_video(tmp_path / "a.mp4", timestamps=range(300), size=(128, 128))
    tracemalloc.start()
    rewrite_video(probe_video(path), tmp_path / "b.mp4", lambda frames: map(np.copy, frames), 95)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * np.zeros((128, 128, 3), np.float32).nbytes
