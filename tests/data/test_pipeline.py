"""The order of training samples."""

import collections

import numpy as np

from jaxrestore.config import Degradation
from jaxrestore.data.pipeline import make_batch_dataset
from jaxrestore.data.splits import prepare_splits
from tests.data.helpers import write_random_pairs


def test_make_batch_dataset_is_independent_of_batch_size_threads_and_sharding(tmp_path):
    degradation = Degradation(noise=(1, 2))
    config = write_random_pairs(tmp_path, size=(8, 8), augment="none", degradation=degradation)

    def read_samples(thread_count, batch_start_indices, sample_indices):
        splits = prepare_splits(config.changed({"data.threads": thread_count}))
        sampler, indices = splits.make_patch_sampler(8), np.array([sample_indices])
        batches = list(
            make_batch_dataset(splits.training, sampler, 5, batch_start_indices, indices, (3, 3))
        )
        return (
            np.concatenate([batch.input[0] for batch in batches]),
            np.concatenate([batch.target[0] for batch in batches]),
        )

    inputs, targets = read_samples(1, range(0, 12, 4), [0, 1, 2, 3])
    resumed_inputs, _ = read_samples(3, range(6, 12, 3), [0, 1, 2])
    np.testing.assert_array_equal(resumed_inputs, inputs[6:])
    shard_inputs, _ = read_samples(2, range(0, 12, 2), [1])
    np.testing.assert_array_equal(shard_inputs, inputs[1::2])
    assert not any(padded[1::2].any() for padded in read_samples(2, range(0, 12, 2), [1, -1]))
    assert set(collections.Counter(target.tobytes() for target in targets).values()) == {4}
    assert len({image.tobytes() for image in inputs}) == 12
