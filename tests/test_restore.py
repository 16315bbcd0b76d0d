"""The `restore` command. The model is the identity, so pixels must be preserved exactly."""

import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import pytest

from jaxrestore import restore
from jaxrestore.errors import InputError
from jaxrestore.io import image_reader
from tests.helpers import (
    PHOTO_PATH,
    REPOSITORY_ROOT,
    STORED_DIRECTORY,
    make_random_image,
    run_module,
    save_image,
)

REAL_FILES = REPOSITORY_ROOT.parent / "shared" / "data" / "formats"


@pytest.fixture
def run_restore(identity_model_path, tmp_path):
    def run(*flags, inputs=(tmp_path / "in",), output=tmp_path / "out"):
        return restore.main(
            [*map(str, [*inputs, "--model", identity_model_path, "--output", output, *flags])]
        )

    (tmp_path / "in").mkdir()
    return run


def list_files(directory):
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


def test_restore_preserves_depth_alpha_and_gray_under_any_file_name(run_restore, tmp_path):
    cases = {
        "deep/16 bit.png": make_random_image(9, 7, channels=4, dtype=np.uint16),
        "deep/gray[1].TIFF": make_random_image(9, 7, channels=2, dtype=np.uint16),
        "写真 é.webp": make_random_image(9, 7, channels=4),
        "gray.png": make_random_image(1, 1, channels=1),
        "odd[a=1]/plain.bmp": make_random_image(9, 7),
    }
    for name, pixels in cases.items():
        save_image(tmp_path / "in" / name, pixels)
    assert run_restore() == 0
    assert list_files(tmp_path / "out") == sorted(cases)
    for name, pixels in cases.items():
        np.testing.assert_array_equal(
            image_reader.read_image(tmp_path / "out" / name).pixels, pixels, strict=True
        )


@pytest.mark.parametrize("format", ["png", "jpg", "webp", "tif"])
def test_restore_applies_orientation_once_and_preserves_profile_and_exif(
    run_restore, tmp_path, format
):
    exif, profile = (
        PIL.Image.Exif(),
        PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes(),
    )
    exif[0x0112], exif[0x010F] = 6, "Maker"
    exif.get_ifd(0x8769)[0x9003] = "2020:01:02 03:04:05"
    PIL.Image.fromarray(image_reader.read_image(PHOTO_PATH).pixels[:20, :30]).save(
        tmp_path / "in/a.jpg", exif=exif, icc_profile=profile
    )
    assert run_restore("--format", format) == 0
    (name,) = list_files(tmp_path / "out")
    with (
        PIL.Image.open(tmp_path / "in/a.jpg") as before,
        PIL.Image.open(tmp_path / "out" / name) as after,
    ):
        assert after.info["icc_profile"] == profile
        if format != "tif":
            assert after.getexif()[0x010F] == "Maker"
            assert after.getexif().get_ifd(0x8769)[0x9003] == "2020:01:02 03:04:05"
        oriented = [
            np.asarray(PIL.ImageOps.exif_transpose(image), int) for image in (after, before)
        ]
    assert oriented[0].shape == (30, 20, 3)
    assert np.abs(oriented[0] - oriented[1]).mean() <= (2 if format == "jpg" else 0.5)


@pytest.mark.skipif(not REAL_FILES.exists(), reason="these samples are not output_image to ship")
@pytest.mark.slow
def test_restore_preserves_the_pixels_of_real_files(run_restore, tmp_path):
    assert run_restore(inputs=[REAL_FILES]) == 0
    for source in (path for path in REAL_FILES.rglob("*") if path.is_file()):
        target = tmp_path / "out" / source.relative_to(REAL_FILES)
        target = target.with_name(f"{target.name}.png") if source.suffix == ".jpg" else target
        pixels = image_reader.read_image(target).pixels
        np.testing.assert_array_equal(pixels, image_reader.read_image(source).pixels, strict=True)
        assert (pixels.dtype == np.uint16) == ("16" in source.stem), source
        with PIL.Image.open(source) as input_image, PIL.Image.open(target) as output_image:
            a, b = (
                np.asarray(PIL.ImageOps.exif_transpose(p).convert("RGBA"), int)
                for p in (input_image, output_image)
            )
            # Pillow converts CMYK without colour management.
            assert np.abs(a - b).mean() <= (40 if input_image.mode == "CMYK" else 1), source


def test_restore_skips_existing_outputs_and_the_output_directory(run_restore, tmp_path):
    save_image(tmp_path / "in/a.jpg", make_random_image(8, 8))
    save_image(tmp_path / "in/a.png", make_random_image(8, 8, seed=1))
    output = tmp_path / "in/restored"
    save_image(output / "a.png", make_random_image(3, 3))
    for _ in range(2):
        assert run_restore(output=output) == 0
        assert list_files(output) == ["a.jpg.png", "a.png"]
        assert image_reader.read_image(output / "a.png").pixels.shape == (3, 3, 3)
    assert run_restore("--overwrite", "--side-by-side", output=output) == 0
    np.testing.assert_array_equal(
        image_reader.read_image(output / "a.png").pixels, make_random_image(8, 8, seed=1)
    )
    assert image_reader.read_image(output / "a.png.comparison.png").pixels.shape == (8, 20, 3)


def test_list_jobs_rejects_colliding_outputs(run_restore, tmp_path):
    files = [
        save_image(tmp_path / "in" / directory / "a.png", make_random_image(2, 2))
        for directory in "xy"
    ]
    with pytest.raises(InputError, match="would both be written"):
        run_restore(inputs=files)
    with pytest.raises(InputError, match="is an input"):
        run_restore(output=tmp_path / "in")
    with pytest.raises(InputError, match="would replace the input"):
        run_restore(inputs=files[:1], output=files[0])
    assert run_restore(inputs=[path.parent for path in files]) == 0
    assert list_files(tmp_path / "out") == ["x/a.png", "y/a.png"]


def test_restore_names_corrupt_files_and_restores_the_rest(identity_model_path, tmp_path):
    good = save_image(tmp_path / "in/good.png", make_random_image(40, 40))
    for name in ("cut.jpg", "cut.png", "cut.bmp", "cut.tif", "cut.webp"):
        path = save_image(tmp_path / "in" / name, make_random_image(40, 40))
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    (tmp_path / "in/empty.png").touch()
    data = good.read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + data[24:29]
    (tmp_path / "in/huge.png").write_bytes(
        data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    )
    output = run_module(
        "jaxrestore.restore",
        tmp_path / "in",
        "--model",
        identity_model_path,
        "--output",
        tmp_path / "out",
        exit_code=1,
    )
    assert all(name in output for name in list_files(tmp_path / "in") if name != "good.png")
    assert "over the limit" in output
    assert list_files(tmp_path / "out") == ["good.png"]


def test_restore_result_is_independent_of_other_inputs(tmp_path):
    for i, size in enumerate([(30, 50), (61, 17), (100, 70)]):
        save_image(tmp_path / f"in/{i}.png", make_random_image(*size))
    for inputs, output in (("in", "all"), ("in/1.png", "one.png")):
        restore.main(
            [
                str(tmp_path / inputs),
                "--model",
                str(STORED_DIRECTORY / "v1"),
                "--output",
                str(tmp_path / output),
            ]
        )
    assert (tmp_path / "one.png").read_bytes() == (tmp_path / "all/1.png").read_bytes()


@pytest.mark.parametrize("name", ["scan.tif", "moving.webp", "moving.png"])
def test_restore_rejects_a_multipage_file_and_leaves_it_unchanged(run_restore, tmp_path, name):
    first, *rest = (PIL.Image.fromarray(make_random_image(8, 8, seed)) for seed in range(3))
    first.save(tmp_path / "in" / name, save_all=True, append_images=rest)
    before = (tmp_path / "in" / name).read_bytes()
    assert run_restore("--overwrite", output=tmp_path / "in") == 1
    assert (tmp_path / "in" / name).read_bytes() == before


def test_list_jobs_rejects_a_comparison_that_would_replace_an_input(run_restore, tmp_path):
    for name in "a.png", "a.png.comparison.png":
        save_image(tmp_path / "in" / name, make_random_image(2, 2))
    with pytest.raises(InputError, match="would both be written"):
        run_restore("--overwrite", "--side-by-side", output=tmp_path / "in")
