"""The one table of file formats: which are read and written, and why the others are not."""

import dataclasses
import os
from pathlib import Path
from typing import Literal

OutputFormatName = Literal["png", "tif", "webp", "jpg"]
"""The values of `restore --format` that name a format."""


@dataclasses.dataclass(frozen=True)
class Format:
    """A file format, identified by its suffixes."""

    suffixes: tuple[str, ...]
    unsupported_reason: str | None = None
    """For a format that is not read as an image, what it is and what to do with it."""
    dtypes: tuple[str, ...] = ()
    """The dtypes that can be written, narrowest first. Empty if the format is not written."""
    supports_bands: bool = False
    """Whether it can store channels other than gray, RGB and alpha."""
    is_lossy: bool = False
    max_size: int = 2**31 - 1

    @property
    def name(self) -> str:
        return self.suffixes[0][1:]


NUMPY_SIGNATURE = b"\x93NUMPY"
_ALL_DTYPES = ("uint8", "uint16", "float32", "float64")

PNG = Format((".png",), dtypes=("uint8", "uint16"))
JPEG = Format((".jpg", ".jpeg", ".jfif", ".jpe"), dtypes=("uint8",), is_lossy=True, max_size=65_500)
TIFF = Format((".tif", ".tiff"), dtypes=_ALL_DTYPES, supports_bands=True)
WEBP = Format((".webp",), dtypes=("uint8",), max_size=16_383)
BMP = Format((".bmp",), dtypes=("uint8",))
NUMPY = Format((".npy",), dtypes=_ALL_DTYPES, supports_bands=True)
RAW = Format(
    (
        *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf"),
        *(".rw2", ".rwl", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".mrw", ".gpr", ".raw"),
    ),
    "a camera's raw file; develop it first, to a 16-bit TIFF",
)

WRITABLE_VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv")
VIDEO = Format(
    (*WRITABLE_VIDEO_SUFFIXES, ".avi", ".webm", ".mts", ".m2ts", ".mpg", ".3gp", ".wmv"),
    "a video, which `restore` takes by name or with --videos",
)

FORMATS = (
    *(PNG, JPEG, TIFF, WEBP, BMP, NUMPY, RAW),
    Format((".heic", ".heif", ".hif")),
    Format((".avif",)),
    Format((".gif",)),
    Format(
        (".jxl", ".jp2", ".j2k", ".jxr", ".psd", ".xcf", ".exr", ".hdr", ".tga", ".ppm", ".pgm"),
        "an unsupported image format; convert it to PNG or TIFF",
    ),
    VIDEO,
)
_FORMAT_BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.suffixes}
_UNKNOWN = Format(("",), "not a known image format")

READABLE_FORMAT_NAMES = ", ".join(entry.name for entry in FORMATS if not entry.unsupported_reason)
WRITABLE_FORMAT_NAMES = ", ".join(entry.name for entry in FORMATS if entry.dtypes)


def get_format(name: str | Path) -> Format:
    """Returns the format for the suffix of `name`, which may be an unsupported one."""
    return _FORMAT_BY_SUFFIX.get(os.path.splitext(name)[1].lower(), _UNKNOWN)


def is_array_file(name: str | Path) -> bool:
    """Returns whether `name` is a NumPy file."""
    return get_format(name) is NUMPY


def filter_image_names(names: list[str]) -> list[str]:
    """Returns the readable images among one directory's file `names`.

    NumPy files count only if there are no other images, since they are otherwise annotations.
    """
    readable = [name for name in names if not get_format(name).unsupported_reason]
    return [name for name in readable if not is_array_file(name)] or readable
