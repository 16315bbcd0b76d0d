"""`jaxrestore restore` on videos: selection, validation and the value range."""

import av
import numpy as np
import pytest

import jaxrestore
from jaxrestore import restore
from jaxrestore.errors import InputError
from jaxrestore.inference.video import restore_video
from jaxrestore.io.video.color import get_planes
from jaxrestore.io.video.probing import probe_video
from tests.helpers import save_image
from tests.io.synthetic_videos import (
    SCENE,
    create_video,
    crop_scene,
    make_yuv_frame,
    read_frames,
    rewrite,
    write_video,
)


@pytest.fixture
def run_restore(identity_model_path, tmp_path):
    def run_command(input_path, *flags, output=tmp_path / "out"):
        arguments = [input_path, "--model", identity_model_path, "--output", output, *flags]
        return restore.main(list(map(str, arguments)))

    return run_command


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"muxer_options": {"movflags": "faststart"}}),
        ("fragmented.mp4", {"muxer_options": {"movflags": "frag_every_frame+empty_moov"}}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.mts", {}),
    ],
)
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7, 0.9])
def test_probe_video_rejects_truncated_file(tmp_path, name, options, fraction):
    path = write_video(tmp_path / name, timestamps=range(100), size=(128, 192), **options)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        probe_video(path)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv"])
def test_probe_video_rejects_file_truncated_between_packets(tmp_path, name):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, codec="mpeg4", muxer_options=options)
    with av.open(path) as file:
        payload = bytes(list(file.demux())[4])
    data = path.read_bytes()
    path.write_bytes(data[: data.rindex(payload) + len(payload)])
    with pytest.raises(InputError, match=f"{name} is corrupt or truncated"):
        probe_video(path)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.mp4", "libx264"), ("a.mov", "mpeg4")]
)
def test_restore_rejects_zeroed_packets_and_writes_nothing(
    run_restore, tmp_path, caplog, name, codec
):
    path = write_video(tmp_path / name, timestamps=range(100), codec=codec)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 300] = bytes(300)
    path.write_bytes(data)
    assert run_restore(path) == 1
    assert f"{name} is corrupt or truncated" in caplog.text
    assert not list((tmp_path / "out").glob("*"))


def test_probe_video_accepts_avi_with_repeated_frames(tmp_path):
    path = write_video(tmp_path / "a.avi", timestamps=[0, 1, 5, 9], codec="mpeg4")
    times = [frame.time for frame in read_frames(rewrite(path, ".mkv")[0])]
    np.testing.assert_allclose(times, [0, 0.04, 0.2, 0.36])


def test_probe_video_rejects_oversized_output_from_header(tmp_path):
    with av.open(path := tmp_path / "a.mkv", "w") as file:
        stream = file.add_mux_stream("mjpeg", 25, width=8000, height=6000)
        packet = av.Packet(b"not a frame")
        packet.stream, packet.pts, packet.dts = stream, 0, 0
        file.mux(packet)
    with pytest.raises(InputError, match=r"a\.mkv is 8000x6000.*32000x24000"):
        probe_video(path, scale=4)


def test_restore_preserves_superwhite_and_warns_of_losses(run_restore, tmp_path, caplog):
    frame = make_yuv_frame(np.repeat([4, 100, 235, 250], 16))
    with create_video(path := tmp_path / "a.mkv", [frame], options={"qp": "0"}) as (file, _):
        file.add_attachment("font.ttf", "font/ttf", b"glyphs")
    assert run_restore(path, output=tmp_path / "b.mp4") == 0
    luma = get_planes(read_frames(tmp_path / "b.mp4")[0])[0]
    assert list(luma[9, 8::16]) == [4, 100, 235, 250]
    assert "attachment 1 ('font.ttf')" in caplog.text


def test_restore_skips_videos_among_images_unless_requested(run_restore, tmp_path, caplog):
    (directory := tmp_path / "in").mkdir()
    write_video(directory / "a.mp4")
    write_video(directory / "c.avi")
    assert run_restore(directory, output=tmp_path / "alone") == 0
    assert {path.name for path in (tmp_path / "alone").iterdir()} == {"a.mp4", "c.avi.mkv"}
    save_image(directory / "b.png", SCENE[:8, :8])
    assert run_restore(directory) == 0
    assert "--videos" in caplog.text
    assert not (tmp_path / "out/a.mp4").exists()
    assert run_restore(directory, "--videos") == 0
    assert (tmp_path / "out/a.mp4").exists()


def test_restore_rejects_video_output_over_input_or_with_image_suffix(run_restore, tmp_path):
    path = write_video(tmp_path / "a.mp4")
    with pytest.raises(InputError, match="would replace the input"):
        run_restore(path, "--overwrite", output=path)
    with pytest.raises(InputError, match=r"\.mp4, \.mov"):
        run_restore(path, output=tmp_path / "a.png")


@pytest.mark.slow
def test_restore_video_gives_dark_frames_equal_means_at_8_and_10_bits(tmp_path):
    restorer, means = jaxrestore.load("underwater"), []
    scene = crop_scene(0, (64, 64)) * (0.4, 0.9, 1.0)
    # The peaks alternate around a quarter of the range, where a per-frame gain would change.
    images = [(scene * peak / scene.max()).astype(np.uint8) for peak in (62, 62, 66, 66)]
    for pix_fmt in ("yuv444p", "yuv444p10le"):
        frames = [
            av.VideoFrame.from_ndarray(image, "rgb24").reformat(format=pix_fmt, dst_colorspace=1)
            for image in images
        ]
        path = write_video(tmp_path / f"{pix_fmt}.mp4", frames, options={"qp": "0"})
        restore_video(restorer, path, tmp_path / "b.mp4", quality=95, ensemble=False, strength=1)
        written = read_frames(tmp_path / "b.mp4")
        means.append([frame.to_ndarray(format="rgb48le").mean() / 257 for frame in written])
    np.testing.assert_allclose(*means, atol=1)
    assert np.ptp(means) < 5


@pytest.mark.parametrize(
    ("model", "transmission", "veil"),
    [("underwater", (0.2, 0.6, 0.5), (0.05, 0.3, 0.3)), ("dehaze", 0.5, 0.45)],
)
@pytest.mark.slow
def test_map_with_steady_removes_flicker_and_follows_cuts(model, transmission, veil):
    restorer, rng = jaxrestore.load(model), np.random.default_rng(0)
    hazy = SCENE[:200, :300] / 255 * transmission + veil
    other = SCENE[100:, 150:450] / 255 * 0.6 + 0.3
    frames = [scene + rng.normal(0, 0.03, scene.shape) for scene in [hazy] * 40 + [other]]
    independent, steady = (
        np.stack(list(restorer.map(frames, steady=is_steady))) for is_steady in (False, True)
    )

    def measure_flicker(outputs):
        return np.abs(np.diff(outputs[10:40].mean((1, 2)), axis=0)).mean()

    assert measure_flicker(steady) < min(0.1 / 255, measure_flicker(independent))
    np.testing.assert_allclose(steady[-1], independent[-1], atol=1e-5)


@pytest.mark.slow
def test_map_with_steady_smooths_the_haze_limit():
    restorer = jaxrestore.load("dehaze")
    frames = np.repeat(SCENE[None, :200, :300] / 255 * 0.5 + 0.45, 30, 0)
    # The darkest value alternates just above the threshold, where the limit is steepest.
    frames[::2, 99:103, 99:103], frames[1::2, 99:103, 99:103] = 0.15, 0.16
    independent, steady = (
        np.abs(np.diff([x.mean() for x in restorer.map(frames, steady=is_steady)])[10:]).mean()
        for is_steady in (False, True)
    )
    assert steady < 0.1 * independent
    assert independent > 0.02
