import pytest

from jaxrestore import erf
from jaxrestore.analysis.receptive_field import compute_receptive_field
from jaxrestore.imaging.conversion import to_float
from jaxrestore.io import image_reader
from jaxrestore.weights.locate import load_weights
from tests.helpers import PHOTO_PATH, make_random_image

pytestmark = pytest.mark.slow

# The tests use one model and one size, so that they share a compiled program.
MODEL, SIZE = "denoise-small", 32


def test_compute_receptive_field_peaks_at_the_center_and_reaches_the_corner():
    field = compute_receptive_field(load_weights(MODEL), [to_float(make_random_image(SIZE, SIZE))])
    assert field[15:18, 15:18].max() == 1
    assert 0 < field[0, 0] < 0.05


@pytest.mark.parametrize(
    "flags",
    [["--model", MODEL, "--data", str(PHOTO_PATH.parent), "--size", str(SIZE)], ["--orders"]],
    ids=["receptive_field", "scan_orders"],
)
def test_main_draws_a_nonuniform_figure(tmp_path, flags):
    erf.main(["--output", str(tmp_path / "figure.png"), *flags])
    assert image_reader.read_image(tmp_path / "figure.png").pixels.std() > 10
