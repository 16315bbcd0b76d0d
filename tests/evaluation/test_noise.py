import numpy as np

from jaxrestore.evaluation.noise import generate_unit_noise
from tests.reference_data import load_reference_tensors, to_channels_last


def test_generate_unit_noise_matches_the_authors_test_noise():
    expected = load_reference_tensors("metrics/test_noise.safetensors")["noise_3x16x24"]
    np.testing.assert_allclose(generate_unit_noise(16, 24), to_channels_last(expected), atol=1e-5)
