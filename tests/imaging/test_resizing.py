import numpy as np
import PIL.Image
import pytest

from jaxrestore.imaging.resizing import downscale_bicubic, resize_bicubic
from jaxrestore.io.image_reader import read_image
from tests.helpers import REPOSITORY_ROOT, make_random_image

SET5_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data" / "set5"


@pytest.mark.parametrize(("height", "width"), [(12, 16), (96, 128)])
def test_resize_bicubic_matches_pillow_away_from_the_edges(height, width):
    image = make_random_image(48, 64, channels=1).astype(np.float32) / 255
    resampling = PIL.Image.Resampling.BICUBIC
    expected = np.asarray(PIL.Image.fromarray(image[..., 0]).resize((width, height), resampling))
    actual = resize_bicubic(image, height, width)[..., 0]
    np.testing.assert_allclose(actual[4:-4, 4:-4], expected[4:-4, 4:-4], atol=1e-6)


@pytest.mark.skipif(not SET5_DIRECTORY.exists(), reason="Set5 cannot be redistributed")
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_downscale_bicubic_reproduces_set5(scale):
    for name in ("baby", "bird", "butterfly", "head", "woman"):
        original = read_image(SET5_DIRECTORY / f"HR/{name}.png").pixels
        expected = read_image(SET5_DIRECTORY / f"LR_bicubic/X{scale}/{name}x{scale}.png").pixels
        np.testing.assert_array_equal(downscale_bicubic(original, scale), expected)
