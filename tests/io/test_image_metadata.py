"""Calibration, metadata and corrupt images through `restore`, with models that do no work."""

import io
import logging
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pillow_heif
import pytest
import tifffile

from jaxrestore import restore
from jaxrestore.errors import InputError
from jaxrestore.imaging.transforms import apply_orientation
from jaxrestore.inference.restorer import Restorer
from jaxrestore.io import containers, image_reader, image_writer
from jaxrestore.io.geometry import Geometry
from jaxrestore.metrics import psnr
from tests.helpers import PHOTO_PATH, make_random_image, save_image

SCENE = image_reader.read_image(PHOTO_PATH).pixels[100:148, 180:244]
GRAY = SCENE[..., 1]
ORIENTATIONS = range(1, 9)
VIDEO_BYTES = b"\0\0\0\x10ftypisom\0\0\0\0"


@pytest.fixture
def restore_file(identity_model_path, tmp_path, caplog, monkeypatch):
    """Restores a file with a model that repeats each pixel `scale` times."""
    caplog.set_level(logging.INFO)

    def run(path, *flags, scale=1, output=None, exit_code=0):
        def repeat_pixels(self, image, *_):
            return (
                (image / np.float32(255 if image.dtype == np.uint8 else 1))
                .repeat(scale, 0)
                .repeat(scale, 1)
            )

        monkeypatch.setattr(Restorer, "run_network", repeat_pixels)
        output = output or tmp_path / f"output{path.suffix}"
        model = f"upscale-x{scale}" if scale > 1 else identity_model_path
        arguments = [path, "--model", model, "--output", output, "--overwrite", *flags]
        assert restore.main([*map(str, arguments)]) == exit_code
        return output

    return run


def write_tiff(path, pixels, orientation=1, extratags=(), **options):
    tifffile.imwrite(path, pixels, extratags=[(274, "H", 1, orientation), *extratags], **options)
    return path


def encode(format_name, pixels=SCENE, **options):
    output = io.BytesIO()
    PIL.Image.fromarray(pixels).save(output, format_name, **options)
    return output.getvalue()


def insert_png_chunk(png, chunk_type, content):
    crc = zlib.crc32(chunk_type + content).to_bytes(4)
    return png[:33] + len(content).to_bytes(4) + chunk_type + content + crc + png[33:]


def append_webp_chunk(webp, chunk):
    return b"RIFF" + struct.pack("<L", len(webp) - 8 + len(chunk)) + webp[8:] + chunk


def encode_heic(*images, **options):
    heif, output = pillow_heif.HeifFile(), io.BytesIO()
    for pixels in images:
        heif.add_from_pillow(PIL.Image.fromarray(pixels))
    heif.save(output, quality=90, **options)
    return output.getvalue()


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_geometry_and_apply_orientation_agree_with_libvips(tmp_path, orientation):
    stored = make_random_image(3, 5, channels=1)
    oriented = image_reader.read_image(
        write_tiff(tmp_path / "a.tif", stored[..., 0], orientation)
    ).pixels
    np.testing.assert_array_equal(apply_orientation(stored, orientation), oriented)
    matrix = Geometry(*oriented.shape[:2], orientation, 2).get_output_to_stored_matrix()
    for row, column in np.ndindex(oriented.shape[:2]):
        x, y, _ = matrix @ [2 * column + 1, 2 * row + 1, 1]
        assert stored[int(y), int(x)] == oriented[row, column]


@pytest.mark.parametrize(("scale", "orientation"), [(1, 1), (2, 1), (2, 6)])
def test_imagej_calibration_describes_the_output(restore_file, tmp_path, scale, orientation):
    metadata = {"unit": "um", "xorigin": 10, "Info": "acquired"}
    options = {"imagej": True, "resolution": (2.5, 4), "metadata": metadata}
    path = write_tiff(tmp_path / "a.tif", GRAY, orientation, **options)
    with tifffile.TiffFile(restore_file(path, scale=scale, output=path)) as tiff:
        expected = (4 * scale, 2.5 * scale) if orientation == 6 else (2.5 * scale, 4 * scale)
        assert tiff.pages.first.resolution == expected
        assert tiff.pages.first.resolutionunit == tifffile.RESUNIT.NONE
        assert (tiff.imagej_metadata["unit"], tiff.imagej_metadata["Info"]) == ("um", "acquired")
        assert tiff.imagej_metadata["yorigin" if orientation == 6 else "xorigin"] == 10 * scale


@pytest.mark.parametrize("orientation", [1, 8])
def test_ome_calibration_describes_the_output(restore_file, tmp_path, orientation):
    metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 300, "PhysicalSizeYUnit": "nm"}
    path = write_tiff(tmp_path / "a.ome.tif", GRAY, orientation, metadata=metadata)
    with tifffile.TiffFile(restore_file(path, scale=2)) as tiff:
        attributes = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels").attrib
        assert tiff.asarray().shape == (int(attributes["SizeY"]), int(attributes["SizeX"]))
    x, y = "YX" if orientation == 8 else "XY"
    assert float(attributes[f"PhysicalSize{x}"]) == 0.25
    assert (attributes[f"PhysicalSize{y}"], attributes[f"PhysicalSize{y}Unit"]) == ("150.0", "nm")
    assert f"PhysicalSize{x}Unit" not in attributes


def get_map_position(tags, column, row):
    """Returns the map coordinates of a position in the raster's own convention."""
    if "ModelTransformationTag" in tags:
        return (np.reshape(tags["ModelTransformationTag"].value, (4, 4)) @ [column, row, 0, 1])[:2]
    i, j, _, x, y, _ = tags["ModelTiepointTag"].value
    x_step, y_step, _ = tags["ModelPixelScaleTag"].value
    return x + (column - i) * x_step, y - (row - j) * y_step


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("raster_type", [1, 2], ids=["area", "point"])
@pytest.mark.parametrize(
    "placement",
    [
        [(33550, "d", 3, (30, 20, 0)), (33922, "d", 6, (2, 3, 0, 5000, 7000, 0))],
        [(34264, "d", 16, (30, 2, 0, 5000, 1, -20, 0, 7000, 0, 0, 0, 0, 0, 0, 0, 1))],
    ],
    ids=["tiepoint", "matrix"],
)
def test_geotiff_keeps_each_pixel_at_its_map_position(
    restore_file, tmp_path, caplog, orientation, raster_type, placement
):
    pixels = np.zeros((12, 16), np.uint8)
    pixels[3, 5] = 255
    geo_keys = 34735, "H", 8, (1, 1, 0, 1, 1025, 0, 1, raster_type)
    path = write_tiff(tmp_path / "a.tif", pixels, orientation, [*placement, geo_keys])
    positions = []
    for file in path, restore_file(path, scale=4):
        with tifffile.TiffFile(file) as tiff:
            row, column = np.argwhere(tiff.asarray()).mean(0) + (0.5 if raster_type == 1 else 0)
            positions.append(get_map_position(tiff.pages.first.tags, column, row))
    np.testing.assert_allclose(*positions)
    assert "Not preserved" not in caplog.text


def test_geotiff_control_points_and_rpc_are_upscaled(restore_file, tmp_path):
    points = 33922, "d", 12, (0, 0, 0, 10, 20, 0, 64, 48, 0, 11, 21, 0)
    path = write_tiff(tmp_path / "a.tif", GRAY, 1, [points, (50844, "d", 92, tuple(range(92)))])
    with tifffile.TiffFile(restore_file(path, scale=2)) as tiff:
        tags = tiff.pages.first.tags
        assert tags[33922].value == (0, 0, 0, 10, 20, 0, 128, 96, 0, 11, 21, 0)
        assert tags[50844].value == (0, 1, 4.5, 6.5, 4, 5, 6, 14, 16, *range(9, 92))


@pytest.mark.parametrize("suffix", [".bmp", ".png", ".jpg", ".tif"])
@pytest.mark.parametrize("output_suffix", [".bmp", ".png", ".jpg", ".tif"])
def test_resolution_keeps_the_physical_size(restore_file, tmp_path, suffix, output_suffix):
    PIL.Image.fromarray(SCENE).save(tmp_path / f"a{suffix}", dpi=(300, 150))
    output = restore_file(tmp_path / f"a{suffix}", scale=2, output=tmp_path / f"b{output_suffix}")
    with PIL.Image.open(output) as image:
        assert image.info["dpi"] == pytest.approx((600, 300), abs=0.05)


def test_rotation_swaps_the_resolutions_in_exif_and_xmp(restore_file, tmp_path):
    exif = PIL.Image.Exif()
    exif.update({274: 6, 282: 300.0, 283: 150.0, 296: 2})
    xmp = (
        b'<r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><r:Description'
        b' xmlns:t="http://ns.adobe.com/tiff/1.0/" t:XResolution="300/1" t:YResolution="150/1">'
        b"<t:ImageWidth>64</t:ImageWidth></r:Description></r:RDF>"
    )
    (tmp_path / "a.jpg").write_bytes(encode("jpeg", exif=exif, xmp=xmp))
    with PIL.Image.open(restore_file(tmp_path / "a.jpg", scale=2)) as image:
        assert image.info["dpi"] == (image.getexif()[282], image.getexif()[283]) == (300, 600)
        assert b'XResolution="300/1" t:YResolution="600/1"><t:ImageWidth>96<' in image.info["xmp"]


def test_image_without_a_resolution_is_not_given_one(restore_file, tmp_path):
    with PIL.Image.open(restore_file(save_image(tmp_path / "a.png", SCENE), scale=2)) as image:
        assert "dpi" not in image.info


@pytest.mark.parametrize("scale", [1, 2])
def test_tiff_mask_is_preserved_or_becomes_alpha(restore_file, tmp_path, caplog, scale):
    mask = GRAY > 120
    path = write_tiff(tmp_path / "a.tif", SCENE, 6, metadata=None)
    tifffile.imwrite(path, mask, append=True, subfiletype=4, photometric="mask", metadata=None)
    expected = np.rot90(mask, -1).repeat(scale, 0).repeat(scale, 1)
    png = restore_file(path, scale=scale, output=tmp_path / "a.png")
    np.testing.assert_array_equal(image_reader.read_image(png).pixels[..., 3], expected * 255)
    with tifffile.TiffFile(restore_file(path, scale=scale, output=path)) as tiff:
        assert tiff.pages[1].is_mask
        np.testing.assert_array_equal(tiff.pages[1].asarray(), expected)
    assert "Not preserved" not in caplog.text


@pytest.mark.parametrize("stored", [GRAY, GRAY / np.float32(255)], ids=["uint8", "float32"])
def test_miniswhite_tiff_keeps_its_appearance(restore_file, tmp_path, stored):
    path = write_tiff(tmp_path / "a.tif", stored, photometric="miniswhite")
    with tifffile.TiffFile(restore_file(path)) as tiff:
        assert tiff.pages.first.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        np.testing.assert_allclose(tiff.asarray(), stored, atol=1e-6)
    webp = restore_file(path, output=tmp_path / "a.webp")
    np.testing.assert_array_equal(image_reader.read_image(webp).pixels[..., 0], 255 - GRAY)


@pytest.mark.parametrize("layout", ["gray", "contig", "separate"])
def test_float64_tiff_stays_float64(restore_file, tmp_path, layout):
    expected = (GRAY if layout == "gray" else SCENE) / 255
    stored = np.moveaxis(expected, 2, 0) if layout == "separate" else expected
    options = {} if layout == "gray" else {"photometric": "rgb", "planarconfig": layout}
    path = write_tiff(tmp_path / "a.tif", stored, 8, **options)
    output = tifffile.imread(restore_file(path, output=path))
    np.testing.assert_allclose(output, np.rot90(expected), atol=1e-6, strict=True)


def test_float_range_is_mapped_to_an_integer_format(restore_file, tmp_path):
    path = write_tiff(tmp_path / "a.tif", SCENE.astype(np.float32), photometric="rgb")
    png = restore_file(path, output=tmp_path / "a.png")
    assert psnr(image_reader.read_image(png).pixels, SCENE / 256) > 80


def test_heic_exif_is_found_after_a_jpeg_marker(restore_file, tmp_path, caplog):
    exif = PIL.Image.Exif()
    exif[271] = "Maker"
    (tmp_path / "a.heic").write_bytes(encode_heic(SCENE, exif=b"\xff\xe1\0\x20" + exif.tobytes()))
    with PIL.Image.open(restore_file(tmp_path / "a.heic", output=tmp_path / "a.png")) as image:
        assert image.getexif()[271] == "Maker"
    assert "Not preserved" not in caplog.text


def test_heic_primary_image_is_restored_and_the_rest_reported(restore_file, tmp_path, caplog):
    motion = (8 + len(VIDEO_BYTES)).to_bytes(4) + b"mpvd" + VIDEO_BYTES
    (tmp_path / "a.heic").write_bytes(encode_heic(SCENE[:32], SCENE, primary_index=1) + motion)
    png = restore_file(tmp_path / "a.heic", output=tmp_path / "a.png")
    assert psnr(image_reader.read_image(png).pixels, SCENE) > 35
    assert "1 of its 2 images" in caplog.text
    assert "the embedded video" in caplog.text


def encode_tiff_with_preview():
    output = io.BytesIO()
    with tifffile.TiffWriter(output) as writer:
        writer.write(SCENE, subifds=1, metadata=None)
        writer.write(SCENE[::2, ::2], subfiletype=1, metadata=None)
    return output.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "loss"),
    [
        ("a.png", insert_png_chunk(encode("png"), b"prVT", b"x"), "the PNG chunk prVT"),
        ("a.png", encode("png") + b"archive", "the data after the end"),
        ("a.jpg", encode("jpeg") + b"sound SEFT", "Samsung's data"),
        ("a.jpg", encode("jpeg") + VIDEO_BYTES, "the embedded video"),
        ("a.bmp", encode("bmp") + b"archive", "the data after the end"),
        ("a.webp", append_webp_chunk(encode("webp"), b"C2PA\2\0\0\0ab"), "WebP chunk 'C2PA'"),
        ("a.tif", encode_tiff_with_preview(), "reduced-resolution pages"),
        ("a.webp", encode("png", comment=b"", dpi=(300, 300)), "the resolution"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_overwrite_is_rejected_if_any_part_would_be_lost(
    restore_file, tmp_path, caplog, name, data, loss
):
    path = tmp_path / name
    path.write_bytes(data)
    restore_file(path, output=path, exit_code=1)
    assert path.read_bytes() == data
    assert loss in caplog.text


def test_find_losses_inspects_the_written_file(restore_file, tmp_path, caplog, monkeypatch):
    exif = PIL.Image.Exif()
    exif[271] = "Maker"
    incomplete = encode("png", exif=exif)
    exif[315] = "Artist"
    (tmp_path / "a.png").write_bytes(encode("png", exif=exif))
    monkeypatch.setattr(image_writer, "encode_image", lambda *_: incomplete)
    restore_file(tmp_path / "a.png")
    assert "a.png: the EXIF tag Artist" in caplog.text


def test_png_chunks_that_stay_true_are_copied(restore_file, tmp_path, caplog):
    png = insert_png_chunk(encode("png"), b"prVt", b"private")
    (tmp_path / "a.png").write_bytes(insert_png_chunk(png, b"sCAL", b"\x010.5\x003"))
    with restore_file(tmp_path / "a.png", scale=2).open("rb") as file:
        chunks = dict(containers.iterate_png_chunks(file))
    assert (chunks[b"prVt"], chunks[b"sCAL"]) == (b"private", b"\x010.25\x001.5")
    assert "Not preserved" not in caplog.text


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data, half: data[:half] + bytes(len(data) - half),
        lambda data, half: data[:half] + data[-2:],
        lambda data, half: data[:half],
    ],
    ids=["zero tail", "missing middle", "truncated"],
)
def test_corrupt_jpeg_is_rejected(restore_file, tmp_path, caplog, corrupt, progressive):
    data = encode("jpeg", make_random_image(48, 64), progressive=progressive)
    (tmp_path / "a.jpg").write_bytes(corrupt(data, len(data) // 2))
    assert not restore_file(tmp_path / "a.jpg", exit_code=1).exists()
    assert "cannot read" in caplog.text


def test_read_image_rejects_corrupt_jpeg_while_other_threads_fail():
    def is_rejected(data):
        try:
            image_reader.read_image(data, "a")
        except InputError:
            return True
        return False

    jpeg = encode("jpeg", make_random_image(48, 64))
    files = [jpeg[: len(jpeg) // 2], *[encode("png")[:200]] * 20] * 10
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_rejected, files))


def test_read_image_rejects_corrupt_jpeg_data_in_a_tiff():
    tiff = encode("tiff", make_random_image(48, 64), compression="jpeg")
    assert image_reader.read_image(tiff).pixels.shape == (48, 64, 3)
    with pytest.raises(InputError, match="Corrupt JPEG data"):
        image_reader.read_image(tiff[:1000] + containers.JPEG_END + tiff[1002:], "a")


def test_corrupt_gif_is_rejected(restore_file, tmp_path):
    data = encode("gif")
    (tmp_path / "a.gif").write_bytes(data[:-1000] + bytes(1000))
    assert not restore_file(tmp_path / "a.gif", output=tmp_path / "a.png", exit_code=1).exists()


@pytest.mark.parametrize(
    "alter",
    [
        lambda data: data + bytes(100),
        lambda data: data[:-2] + bytes(100),
        lambda data: data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
        lambda data: data.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1),
    ],
    ids=["padding", "no end marker", "bytes between segments", "scan parameters"],
)
def test_jpeg_with_a_harmless_defect_is_read(alter):
    data = encode("jpeg")
    assert alter(data) != data
    np.testing.assert_array_equal(
        image_reader.read_image(alter(data)).pixels, image_reader.read_image(data).pixels
    )


@pytest.mark.parametrize(
    ("size", "message"),
    [(10_000, "40000x40000 pixels, over the output limit"), (5000, "needs 6.7 GiB of memory")],
)
def test_oversized_output_is_rejected_from_the_header(
    restore_file, tmp_path, caplog, monkeypatch, size, message
):
    monkeypatch.setattr("jaxrestore.runtime.memory.get_host_memory_limit", lambda: 4 << 30)
    png = encode("png")
    header = b"IHDR" + struct.pack(">II", size, size) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])
    restore_file(tmp_path / "a.png", scale=4, exit_code=1)
    assert message in caplog.text


def test_running_out_of_memory_is_a_one_line_error(restore_file, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(image_writer, "encode_image", lambda *_: np.empty(2**60, np.uint8))
    (tmp_path / "a.png").write_bytes(encode("png"))
    restore_file(tmp_path / "a.png", exit_code=1)
    assert "a.png: not enough memory" in caplog.text
