"""Files of each format through `restore`, with a model that is the identity."""

import io
import logging
import re
import shutil
import struct

import numpy as np
import PIL.Image
import PIL.IptcImagePlugin
import pytest
import tifffile

import jaxrestore
from jaxrestore import restore
from jaxrestore.io import containers, image_reader, tiff_tags
from jaxrestore.io.geometry import Geometry
from jaxrestore.metrics import psnr
from tests.helpers import FIXTURE_IMAGES, make_random_image, read_fixture_image, save_image

ASTRONAUT = read_fixture_image("truth.png")


@pytest.fixture
def restore_fixtures(identity_model_path, tmp_path, caplog):
    """Copies the named fixtures into a directory, restores it, and returns the output paths."""
    caplog.set_level(logging.INFO)
    (tmp_path / "in").mkdir()

    def run(*names, flags=(), exit_code=0, output=tmp_path / "out"):
        for name in names:
            shutil.copy(FIXTURE_IMAGES / name, tmp_path / "in")
        arguments = [tmp_path / "in", "--model", identity_model_path, "--output", output, *flags]
        assert restore.main([*map(str, arguments)]) == exit_code
        return sorted(output.glob("*"))

    return run


def test_restore_reads_every_supported_format(restore_fixtures):
    names = "float32.tif", "lab8.tif", "noeoi.jpg", "phone.heic", "saved.jfif", "web.avif"
    outputs = [image_reader.read_image(path).pixels for path in restore_fixtures(*names)]
    floats = tifffile.imread(FIXTURE_IMAGES / "float32.tif")
    np.testing.assert_array_equal(outputs[0], floats, strict=True)
    assert len(outputs) == len(names)
    assert all(psnr(output, floats) > 25 for output in outputs)  # They show the same scene.


def test_restore_preserves_floats_above_one(restore_fixtures, tmp_path):
    bright = (ASTRONAUT[:20, :20] * np.float32(40) - 3).astype(np.float32)
    tifffile.imwrite(tmp_path / "in/bright.tif", bright, photometric="rgb")
    np.testing.assert_allclose(tifffile.imread(restore_fixtures()[0]), bright, atol=1e-3)


def test_restore_preserves_transfer_curves_bands_and_color(restore_fixtures, caplog):
    _, gamma, hdr, bands, ycbcr = restore_fixtures(
        "bilevel.tif", "gamma1.png", "hdr_pq.png", "rgbi.tif", "ycbcr.tif"
    )
    assert "bilevel.tif: the 1-bit depth" in caplog.text
    for path, name in (gamma, b"gAMA"), (hdr, b"cICP"):
        before, after = (
            dict(containers.iterate_png_chunks(io.BytesIO(p.read_bytes())))
            for p in (FIXTURE_IMAGES / path.name, path)
        )
        assert after[name] == before[name]
    with tifffile.TiffFile(bands) as tiff:
        assert tiff.pages.first.extrasamples == (0,)
        np.testing.assert_array_equal(tiff.asarray(), tifffile.imread(FIXTURE_IMAGES / "rgbi.tif"))
    assert image_reader.read_image(ycbcr).pixels.mean((0, 1)) == pytest.approx(
        (185, 155, 126), abs=2
    )


@pytest.mark.parametrize("format", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("name", ["meta.jpg", "meta.tif"])
def test_restore_preserves_exif_xmp_and_iptc(restore_fixtures, caplog, name, format):
    (path,) = restore_fixtures(name, flags=["--format", format])
    with PIL.Image.open(FIXTURE_IMAGES / name) as before, PIL.Image.open(path) as after:
        old, new = before.getexif(), after.getexif()
        assert all(new[tag] == old[tag] for tag in (270, 271, 272, 315, 33432, 40091))
        for directory in 0x8769, 0x8825:
            assert new.get_ifd(directory) == old.get_ifd(directory) != {}
        assert after.info["xmp"] == before.info["xmp"]
        iptc = PIL.IptcImagePlugin.getiptcinfo(before)
        if format == "webp":
            assert caplog.text.count(f"{name}: IPTC") == 1
        elif format == "png":
            assert b"manta" in bytes.fromhex(after.info["Raw profile type iptc"].split("\n", 3)[3])
        else:
            assert PIL.IptcImagePlugin.getiptcinfo(after) == iptc != {}


def test_restore_preserves_png_text_geotiff_tags_and_resolution(restore_fixtures, tmp_path):
    PIL.Image.fromarray(ASTRONAUT[:8, :8]).save(tmp_path / "in/print.jpg", dpi=(300, 300))
    geo, printed, text = restore_fixtures("geo.tif", "text.png", flags=["--format", "same"])
    with tifffile.TiffFile(FIXTURE_IMAGES / "geo.tif") as before, tifffile.TiffFile(geo) as after:
        assert after.geotiff_metadata == before.geotiff_metadata != None  # noqa: E711
    with PIL.Image.open(FIXTURE_IMAGES / "text.png") as before, PIL.Image.open(text) as after:
        assert after.text == before.text != {}
    with PIL.Image.open(printed) as after:
        assert (printed.name, after.info["dpi"]) == ("print.jpg", (300, 300))


def test_restore_removes_stale_orientation_and_pointers(restore_fixtures, caplog):
    rotated, video, hdr = restore_fixtures(
        "rot.jpg", "trail.jpg", "ultrahdr.jpg", flags=["--format", "jpg"]
    )
    assert re.search(rb"tiff:Orientation(>1<|=.1.)", rotated.read_bytes())
    assert b"MicroVideo" not in video.read_bytes()
    assert b"MPF" not in hdr.read_bytes()
    assert "trail.jpg: the embedded video" in caplog.text
    assert "ultrahdr.jpg: the gain map" in caplog.text


def test_restore_does_not_overwrite_a_motion_photo(restore_fixtures, tmp_path, caplog):
    flags = ["--format", "same", "--overwrite"]
    (path,) = restore_fixtures("trail.jpg", flags=flags, exit_code=1, output=tmp_path / "in")
    assert path.read_bytes() == (FIXTURE_IMAGES / "trail.jpg").read_bytes()
    assert "would lose the embedded video" in caplog.text


def test_transform_exif_drops_the_thumbnail_and_corrupt_exif_is_reported(
    restore_fixtures, tmp_path, caplog
):
    def pack_entry(code, value):
        return struct.pack("<HHLL", code, 4, 1, value)

    first = b"II*\0\x08\0\0\0" + b"\1\0" + pack_entry(256, 1)
    thumbnail = b"\2\0" + pack_entry(513, 56) + pack_entry(514, 6) + bytes(4) + b"secret"
    transformed = tiff_tags.transform_exif(
        first + struct.pack("<L", 26) + thumbnail, Geometry(3, 4)
    )
    assert b"secret" not in transformed
    assert [ifd["tags"][256]["data"] for ifd in tiff_tags.parse_tiff(transformed)["ifds"]] == [[4]]
    cyclic_exif = b"Exif\0\0" + first + struct.pack("<L", 8)
    PIL.Image.fromarray(ASTRONAUT[:8, :8]).save(tmp_path / "in/a.jpg", exif=cyclic_exif)
    assert len(restore_fixtures()) == 1
    assert "EXIF, which is corrupt" in caplog.text


def test_restore_names_each_skipped_file_with_a_remedy(restore_fixtures, tmp_path, caplog):
    directory = tmp_path / "in"
    for name in "dive.ORF", "dive.mp4", "notes.txt":
        (directory / name).touch()
    shutil.copy(FIXTURE_IMAGES / "raw.dng", directory / "disguised.tif")
    (directory / "loop.png").symlink_to("loop.png")
    (directory / "again").symlink_to(".")
    outputs = restore_fixtures(
        "saved.jfif", "raw.dng", "x.jxl", "zstd.tif", "packed12.tif", exit_code=1
    )
    assert [path.name for path in outputs] == ["saved.jfif.png"]
    for name, remedy in {
        "dive.ORF": "develop it",
        "raw.dng": "develop it",
        "disguised.tif": "develop it",
        "dive.mp4": "--videos",
        "notes.txt": "Skipping 1",
        "x.jxl": "convert it to PNG",
        "zstd.tif": "convert it to PNG",
        "packed12.tif": "convert it to PNG",
        "loop.png": "symbolic links",
    }.items():
        assert any(name in line and remedy in line for line in caplog.messages), name
    assert "Restored 1 of 5, and skipped 5 other files" in caplog.text


def test_restore_rejects_an_unwritable_size_before_running_the_model(
    restore_fixtures, tmp_path, caplog, monkeypatch
):
    save_image(tmp_path / "in/row.png", make_random_image(1, 20_000))
    monkeypatch.setattr(jaxrestore.Restorer, "run_network", None)
    assert restore_fixtures(flags=["--format", "webp"], exit_code=1) == []
    assert "up to 16383" in caplog.text
