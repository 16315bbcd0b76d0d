import pytest

import jaxrestore
from jaxrestore.imaging.conversion import to_float
from jaxrestore.io.image_reader import read_image
from tests.helpers import PHOTO_PATH, STORED_DIRECTORY


@pytest.fixture(scope="session")
def tiny_restorer():
    return jaxrestore.load(STORED_DIRECTORY / "v1")


@pytest.fixture(scope="session")
def denoiser():
    return jaxrestore.load(precision="float32", exact=False)


@pytest.fixture(scope="session")
def photo():
    return to_float(read_image(PHOTO_PATH).pixels)
