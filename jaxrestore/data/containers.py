"""Lists the images in LMDB databases and MATLAB files."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxrestore.data.sources import ContainerImage, ImageSource
from jaxrestore.errors import InputError, require
from jaxrestore.imaging.types import ImageArray

LMDB_DATA_FILE = "data.mdb"
_SIDD_ARRAY_RANK = 5


@functools.cache
def _open_lmdb(directory: Path) -> Any:
    import lmdb

    try:
        return lmdb.open(str(directory), readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise InputError(f"cannot read {directory} as an LMDB database ({error})") from error


def list_lmdb_images(directory: Path) -> dict[str, ImageSource]:
    """Returns the images of a database in BasicSR's format, keyed by file name.

    In that format each key is a file's stem, and each value an encoded image.

    Raises:
        InputError: If `directory` is not a readable database.
    """
    database = _open_lmdb(directory.resolve())

    def fetch_bytes(key: bytes) -> bytes:
        with database.begin() as transaction:
            return bytes(transaction.get(key))

    with database.begin() as transaction:
        keys = list(transaction.cursor().iternext(values=False))
    container = directory / LMDB_DATA_FILE
    return {
        f"{key.decode()}.png": ContainerImage(
            container, key.decode(), functools.partial(fetch_bytes, key)
        )
        for key in keys
    }


def list_mat_images(path: Path) -> dict[str, ImageSource]:
    """Returns the blocks of a MATLAB file in SIDD's format, keyed by "<image>_<block>.png".

    The file's array is loaded when the first block is read.

    Raises:
        InputError: Unless the file has one array of shape (images, blocks, height, width, 3).
    """
    import scipy.io

    def read_file(reader: Callable[[Path], Any]) -> Any:
        try:
            return reader(path)
        except Exception as error:  # SciPy raises many exception types for a corrupt file.
            raise InputError(f"cannot read {path} ({error}); download it again") from error

    shapes = {name: shape for name, shape, _ in read_file(scipy.io.whosmat)}
    variables = [name for name, shape in shapes.items() if len(shape) == _SIDD_ARRAY_RANK]
    require(
        len(variables) == 1,
        f"{path} must contain one array of shape (images, blocks, height, width, 3), got {shapes}",
    )
    variable, lock = variables[0], threading.Lock()
    load_array = functools.cache(lambda: read_file(scipy.io.loadmat)[variable])

    def fetch_block(image_index: int, block_index: int) -> ImageArray:
        with lock:
            return np.ascontiguousarray(load_array()[image_index, block_index], np.uint8)

    images: dict[str, ImageSource] = {}
    for image_index, block_index in np.ndindex(shapes[variable][:2]):
        name = f"{image_index:04}_{block_index:02}.png"
        fetch = functools.partial(fetch_block, image_index, block_index)
        images[name] = ContainerImage(path, name, fetch)
    return images
