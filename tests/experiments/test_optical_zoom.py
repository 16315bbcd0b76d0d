"""The score on real optical zoom."""

import numpy as np
import pytest

from experiments import optical_zoom
from jaxrestore.imaging.resizing import resample
from jaxrestore.io.image_reader import read_image
from tests.helpers import PHOTO_PATH, save_image


class ResamplingRestorer:
    scale = 2

    def __init__(self, filter_name):
        self.filter_name = filter_name

    def __call__(self, image):
        return resample(image, *(2 * np.array(image.shape[:2])), self.filter_name)


def test_gain_is_zero_for_lanczos_and_negative_for_a_softer_filter(tmp_path):
    pixels = read_image(PHOTO_PATH).pixels[100:165, 150:215]
    input_path, _ = (save_image(tmp_path / f"001{role}.PNG", pixels) for role in "LH")
    assert optical_zoom.compute_gain(ResamplingRestorer("lanczos"), input_path) == pytest.approx(0)
    assert optical_zoom.compute_gain(ResamplingRestorer("bilinear"), input_path) < -1
