"""References to images that are decoded on demand, and pairs of them."""

import abc
import dataclasses
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrestore.data.known_datasets import Split
from jaxrestore.errors import InputError, require
from jaxrestore.imaging.conversion import check_float_range, convert_channels, split_alpha, to_float
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io import image_reader
from jaxrestore.io.image_reader import ImageHeader

type FileSignature = tuple[int, int, int]
"""A file's size, mtime and ctime. A copy can preserve the mtime, but not the ctime.

It is a plain tuple because its repr is hashed into the names of cache entries.
"""

ALPHA_CHANNEL_COUNTS = (2, 4)
"""The channel counts of gray and RGB images with an alpha channel."""
_CHECKSUM_BLOCK_BYTES = 1 << 20


class ImageSource(abc.ABC):
    """An image that has been found but not decoded. Reading a corrupt one raises InputError."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """A unique identifier, which also names the image in messages."""

    @property
    def origin(self) -> "ImageSource":
        """The stored image, without any conversion."""
        return self

    @abc.abstractmethod
    def get_signature(self) -> FileSignature:
        """Returns the signature of the file that contains the image."""

    @abc.abstractmethod
    def compute_checksum(self) -> int:
        """Returns the CRC-32 of the stored bytes."""

    @abc.abstractmethod
    def read_header(self) -> ImageHeader:
        """Returns the size, channel count and dtype, without decoding where that is possible."""

    @abc.abstractmethod
    def decode(self) -> ImageArray:
        """Returns the (height, width, channels) pixels, with all stored channels."""

    def read(self, channels: int = 3) -> ImageArray:
        """Returns the pixels, converted to (height, width, `channels`).

        Raises:
            InputError: If floats are out of range or the channels cannot be converted.
        """
        pixels = self.decode()
        check_float_range(pixels, self.name)
        return convert_channels(pixels, channels, self.name)


def _get_file_signature(path: str | Path) -> FileSignature:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror})") from error
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclasses.dataclass(frozen=True, slots=True)
class FileImage(ImageSource):
    """An image file."""

    path: str

    @property
    def name(self) -> str:
        return self.path

    def get_signature(self) -> FileSignature:
        return _get_file_signature(self.path)

    def compute_checksum(self) -> int:
        checksum = 0
        with image_reader.wrap_decode_errors(self.path), open(self.path, "rb", buffering=0) as file:
            while block := file.read(_CHECKSUM_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        return checksum

    def read_header(self) -> ImageHeader:
        return image_reader.read_header(Path(self.path))

    def decode(self) -> ImageArray:
        return image_reader.read_image(Path(self.path)).pixels


@dataclasses.dataclass(frozen=True, slots=True)
class ContainerImage(ImageSource):
    """One image of a file that contains many, such as an LMDB database."""

    container: Path
    key: str
    fetch: Callable[[], ImageArray | bytes] = dataclasses.field(compare=False)
    """Returns the pixels, or the bytes of an encoded image."""

    @property
    def name(self) -> str:
        return f"{self.container}:{self.key}"

    def get_signature(self) -> FileSignature:
        return _get_file_signature(self.container)

    def compute_checksum(self) -> int:
        stored = self.fetch()
        return zlib.crc32(stored if isinstance(stored, bytes) else stored.tobytes())

    def read_header(self) -> ImageHeader:
        stored = self.fetch()
        if isinstance(stored, bytes):
            return image_reader.read_header(stored, self.name)
        return ImageHeader.from_shape(stored.shape, stored.dtype)

    def decode(self) -> ImageArray:
        stored = self.fetch()
        if isinstance(stored, bytes):
            return image_reader.read_image(stored, self.name).pixels
        return stored


@dataclasses.dataclass(frozen=True, slots=True)
class ConvertedImage(ImageSource):
    """An image with a conversion that is applied when it is decoded."""

    source: ImageSource
    label: str
    """Identifies the conversion. It is hashed into cache entry names, so it must not change."""
    convert_pixels: Callable[[ImageArray], ImageArray] = dataclasses.field(compare=False)
    convert_header: Callable[[ImageHeader], ImageHeader] = dataclasses.field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.source.name} ({self.label})"

    @property
    def origin(self) -> ImageSource:
        return self.source.origin

    def get_signature(self) -> FileSignature:
        return self.source.get_signature()

    def compute_checksum(self) -> int:
        return self.source.compute_checksum()

    def read_header(self) -> ImageHeader:
        return self.convert_header(self.source.read_header())

    def decode(self) -> ImageArray:
        return self.convert_pixels(self.source.decode())


@dataclasses.dataclass(frozen=True, slots=True)
class ImagePair:
    """A degraded input and its clean target. Either one may be absent."""

    name: str
    """The relative path of the input, or of the target if there is no input."""
    inputs: tuple[ImageSource, ...]
    """Empty if the input is synthesized from the target. A dual-pixel input has two views."""
    target: ImageSource | None
    split: Split | None = None
    """The value of the split column, for a pair from a list that has one."""

    @property
    def images(self) -> tuple[ImageSource, ...]:
        """The inputs, followed by the target."""
        return (*self.inputs, self.target) if self.target else self.inputs

    def map_images(self, convert: Callable[[ImageSource], ImageSource]) -> "ImagePair":
        """Returns a copy with `convert` applied to each image."""
        target = self.target and convert(self.target)
        return ImagePair(self.name, tuple(map(convert, self.inputs)), target, self.split)

    def check_sizes(self, shapes: Sequence[Sequence[Any]], scale: int) -> None:
        """Raises InputError unless the target is `scale` times as large as each input.

        `shapes` has a shape or a header for each of `images`. The target may exceed the expected
        size by less than one input pixel.
        """
        if not (self.inputs and self.target):
            return
        *input_sizes, (target_height, target_width) = (shape[:2] for shape in shapes)
        for image, (height, width) in zip(self.inputs, input_sizes, strict=True):
            if (height, width) != (target_height // scale, target_width // scale):
                expected = "the same size" if scale == 1 else f"{scale} times the input's size"
                raise InputError(
                    f"{image.name} is {width}x{height} but {self.target.name} is"
                    f" {target_width}x{target_height}; expected a target of {expected}"
                )


def check_alpha_channels(pair: ImagePair, decoded: list[ImageArray]) -> None:
    """Raises InputError if the images differ in a last channel that would be dropped as alpha.

    Args:
        pair: An input and its target.
        decoded: The result of `decode` for each of `pair.images`.
    """
    if not any(pixels.shape[2] in ALPHA_CHANNEL_COUNTS for pixels in decoded):
        return
    alphas = []
    for image, pixels in zip(pair.images, decoded, strict=True):
        # Compare the stored pixels, since a conversion may resize input and target differently.
        _, alpha = split_alpha(pixels if image.origin is image else image.origin.decode())
        alphas.append(None if alpha is None else to_float(alpha))
    if all(alpha is None or alpha.min() == 1 for alpha in alphas):
        return
    first, *others = alphas
    require(
        first is not None
        and all(
            # The alpha of a low-resolution input cannot be compared with that of its target.
            alpha is not None and (alpha.shape != first.shape or np.allclose(alpha, first))
            for alpha in others
        ),
        f"{pair.images[0].name} and {pair.images[-1].name} differ in an alpha or fourth channel,"
        " which would be dropped; save them as gray or RGB, or use a model with that many channels",
    )
