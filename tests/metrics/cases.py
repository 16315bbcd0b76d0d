"""The image pairs that the authors' scripts scored."""

from jaxrestore.io.image_reader import read_image
from tests.reference_data import REFERENCE_DIRECTORY, read_reference_json

CASES = read_reference_json("metrics/values.json")


def read_case_image(name, role):
    """Returns the uint8 pixels of the "degraded" or the "clean" image of the case `name`."""
    return read_image(REFERENCE_DIRECTORY / CASES[name][role]).pixels
