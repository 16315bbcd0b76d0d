"""A disk cache of decoded images, so that reading a patch costs a few page reads.

An entry is a file of raw pixels named <path digest>.<signature digest>.<height>.<width>.<dtype>.
The directory listing is therefore the index, and a modified image no longer matches its entry.
"""

import contextlib
import functools
import hashlib
import itertools
import mmap
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from tqdm import tqdm

from jaxrestore.data.sources import ImagePair, ImageSource, check_alpha_channels
from jaxrestore.errors import require
from jaxrestore.imaging.conversion import check_channels
from jaxrestore.imaging.types import ImageArray
from jaxrestore.io.files import atomic_write, remove_partial_files
from jaxrestore.io.image_reader import ImageHeader

type ChannelCounts = tuple[int, int]
"""The number of channels that the model reads from an input image, and from a target image."""
type ImageReader = Callable[[ImageSource], ImageArray]
"""Returns an image's pixels as (height, width, channels), with the model's channel count."""

_MIN_FREE_BYTES = 1 << 28
_MAX_THREADS = 16
_ALPHA_CHECK_PAIR_COUNT = 8
_FILES_PER_CHECKSUM_TASK = 64
"""Submitting one small file to a thread would take longer than reading it."""
_MAX_OPEN_ENTRIES = 64
"""Each memory map holds a file descriptor, and a process may be limited to 256."""
_MAX_READAHEAD_BYTES = 1 << 22
"""In a larger entry, readahead would fetch megabytes for one patch."""


def compute_digest(value: object) -> str:
    """Returns a 20-digit hexadecimal hash of the repr of `value`."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=10).hexdigest()


def _map_in_threads[I, R](function: Callable[[I], R], items: list[I], label: str) -> list[R]:
    """Applies `function` to each item, and shows a progress bar named `label`."""
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        return list(tqdm(pool.map(function, items), label, len(items), delay=0.5, leave=False))
    finally:
        pool.shutdown(cancel_futures=True)


def _list_unique_images(pairs: Iterable[ImagePair]) -> list[ImageSource]:
    return list({image.name: image for pair in pairs for image in pair.images}.values())


def digest_content(pairs: list[ImagePair], directory: Path) -> str:
    """Returns a digest of the stored bytes of all images in `pairs`.

    The result is cached in `directory` until the signature of one of the files changes.
    """
    images = _list_unique_images(pairs)
    cache_path = directory / compute_digest(
        [(image.name, image.get_signature()) for image in images]
    )
    with contextlib.suppress(OSError):
        if cached := cache_path.read_text():
            return cached
    checksums = _map_in_threads(
        lambda group: [image.compute_checksum() for image in group],
        list(itertools.batched(images, _FILES_PER_CHECKSUM_TASK)),
        "Computing checksums",
    )
    result = compute_digest(list(itertools.chain.from_iterable(checksums)))
    # If `directory` is not writable, the next run computes the digest again.
    with contextlib.suppress(OSError), atomic_write(cache_path, durable=False) as partial_path:
        partial_path.write_text(result)
    return result


def _get_channels_by_name(pairs: list[ImagePair], channels: ChannelCounts) -> dict[str, int]:
    input_channels, target_channels = channels
    inputs = {image.name: input_channels for pair in pairs for image in pair.inputs}
    return inputs | {pair.target.name: target_channels for pair in pairs if pair.target}


def _read_headers(
    images: list[ImageSource], channels_by_name: dict[str, int]
) -> dict[str, ImageHeader]:
    """Returns each image's header by name, with the channel count that it is converted to."""

    def read_header(image: ImageSource) -> tuple[str, ImageHeader]:
        header, channels = image.read_header(), channels_by_name[image.name]
        check_channels(header.channels, header.has_alpha, channels, image.name)
        return image.name, header._replace(channels=channels)

    return dict(_map_in_threads(read_header, images, "Checking"))


def _count_bytes(header: ImageHeader) -> int:
    return header.height * header.width * header.channels * header.dtype.itemsize


def _check_pairs(pairs: list[ImagePair], headers: dict[str, ImageHeader], scale: int) -> None:
    for pair in pairs:
        pair.check_sizes([headers[image.name] for image in pair.images], scale)

    def drops_alpha(image: ImageSource) -> bool:
        return headers[image.name].has_alpha and headers[image.name].channels in (1, 3)

    # The fourth plane of a Bayer image is stored as alpha, but differs between input and target.
    with_alpha = (pair for pair in pairs if pair.inputs and any(map(drops_alpha, pair.images)))
    for pair in itertools.islice(with_alpha, _ALPHA_CHECK_PAIR_COUNT):
        check_alpha_channels(pair, [image.decode() for image in pair.images])


def make_uncached_reader(
    pairs: list[ImagePair], scale: int, channels: ChannelCounts = (3, 3)
) -> ImageReader:
    """Checks `pairs` as `ImageCache` does, and returns a reader that decodes on every call."""
    channels_by_name = _get_channels_by_name(pairs, channels)
    _check_pairs(pairs, _read_headers(_list_unique_images(pairs), channels_by_name), scale)
    return lambda image: image.read(channels_by_name[image.name])


class _Entry(NamedTuple):
    file_name: str
    header: ImageHeader


class ImageCache:
    """An `ImageReader` that memory-maps decoded images. Construction decodes the missing ones.

    Args:
        directory: Where the entries are stored. Each value of `channels` needs its own.
        pairs: The pairs whose images can be read.
        scale: The expected ratio of a target's size to its input's.
        channels: The channel counts that inputs and targets are converted to.

    Raises:
        InputError: If an image is corrupt or has the wrong size or channels, or the disk is full.
    """

    def __init__(
        self, directory: Path, pairs: list[ImagePair], scale: int, channels: ChannelCounts = (3, 3)
    ) -> None:
        self._directory = directory
        self._channels_by_name = _get_channels_by_name(pairs, channels)
        self._entries: dict[str, _Entry] = {}
        self._get_pixels = functools.lru_cache(_MAX_OPEN_ENTRIES)(self._map_entry)
        directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory / ".lock"):
            remove_partial_files(directory)
            missing = self._index_entries(_list_unique_images(pairs))
            missing_images = [image for image, _ in missing]
            new_headers = _read_headers(missing_images, self._channels_by_name)
            for image, prefix in missing:
                header = new_headers[image.name]
                file_name = f"{prefix}.{header.height}.{header.width}.{header.dtype}"
                self._entries[image.name] = _Entry(file_name, header)
            _check_pairs(pairs, {name: item.header for name, item in self._entries.items()}, scale)
            self._check_free_space(sum(map(_count_bytes, new_headers.values())))
            _map_in_threads(self._write_entry, missing_images, "Caching")

    def __call__(self, image: ImageSource) -> ImageArray:
        """Returns the read-only (height, width, channels) pixels of `image`."""
        return self._get_pixels(image.name)

    def _index_entries(self, images: list[ImageSource]) -> list[tuple[ImageSource, str]]:
        """Records the valid entries of `images`, and deletes the stale or truncated ones.

        Returns each image that has no valid entry, with the prefix of its entry's name.
        """
        files_by_key = {file.name.partition(".")[0]: file for file in os.scandir(self._directory)}
        # The key is the same through any link to the image's directory.
        resolve_directory = functools.cache(os.path.realpath)
        missing = []
        for image in images:
            parent, name = os.path.split(image.name)
            key = compute_digest(os.path.join(resolve_directory(parent), name))
            prefix = f"{key}.{compute_digest(image.get_signature())}"
            if (file := files_by_key.get(key)) and file.name.startswith(prefix):
                height, width, dtype = file.name.split(".")[2:]
                shape = int(height), int(width), self._channels_by_name[image.name]
                header = ImageHeader.from_shape(shape, dtype)
                if file.stat().st_size == _count_bytes(header):
                    self._entries[image.name] = _Entry(file.name, header)
                    continue
            if file:
                Path(file).unlink(missing_ok=True)
            missing.append((image, prefix))
        return missing

    def _check_free_space(self, required_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self._directory).free
        require(
            not required_bytes or required_bytes + _MIN_FREE_BYTES <= free_bytes,
            f"the decoded images need {required_bytes / 1e9:.1f} GB in {self._directory}, which has"
            f" {free_bytes / 1e9:.1f} GB free; choose another disk with --data.cache, or pass"
            " --data.no-use-cache",
        )

    def _write_entry(self, image: ImageSource) -> None:
        file_name, header = self._entries[image.name]
        pixels = np.ascontiguousarray(image.read(header.channels), header.dtype)
        with atomic_write(self._directory / file_name, durable=False) as partial_path:
            partial_path.write_bytes(pixels.data)

    def _map_entry(self, image_name: str) -> ImageArray:
        file_name, header = self._entries[image_name]
        with open(os.path.join(self._directory, file_name), "rb", buffering=0) as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(memory) > _MAX_READAHEAD_BYTES and hasattr(mmap, "MADV_RANDOM"):
            memory.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(memory, header.dtype).reshape(header.height, header.width, -1)
