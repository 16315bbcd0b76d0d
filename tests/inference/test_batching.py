import numpy as np

import jaxrestore
from tests.helpers import STORED_DIRECTORY, make_random_image


def test_restorer_gives_equal_results_for_iterables_batches_and_single_images(monkeypatch):
    restorer = jaxrestore.load(STORED_DIRECTORY / "v1")
    images = [make_random_image(7, 9, seed) / np.float32(255) for seed in range(18)]
    images += [make_random_image(4, 4, channels=1)[..., 0], make_random_image(7, 9, channels=4)]
    expected_outputs = [restorer(image) for image in images]
    run_batches, batch_sizes = restorer._pool.run_batches, []

    def record_batch_sizes(batches, *arguments):
        batches = list(batches)
        batch_sizes.extend(map(len, batches))
        return run_batches(batches, *arguments)

    monkeypatch.setattr(restorer._pool, "run_batches", record_batch_sizes)
    for actual, expected in zip(restorer(iter(images)), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)
    assert batch_sizes == [16, 1, 1, 1, 1]
    np.testing.assert_allclose(restorer(np.stack(images[:3])), expected_outputs[:3], atol=1e-6)
