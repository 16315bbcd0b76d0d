"""Constants and command runners that the evaluation tests share."""

import csv
import json
import math

import pytest

from jaxrestore import evaluate
from jaxrestore.io.image_reader import read_image
from tests.helpers import PHOTO_PATH

ONE_LEVEL_PSNR = 20 * math.log10(255)
"""The PSNR of an 8-bit image whose every value is off by one."""
ONE_LEVEL_LUMA_PSNR = ONE_LEVEL_PSNR + 20 * math.log10(255 / 219)
PHOTO = read_image(PHOTO_PATH).pixels
CLEAN = PHOTO[100:160, 150:230].clip(0, 240)
"""A 60x80 image to which up to 15 can be added."""


def run_evaluate(*arguments):
    evaluate.main([str(argument) for argument in arguments])


def read_json(path):
    """Fails on the non-standard constants NaN and Infinity."""
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))
