"""Tests of the partition of a batch into microbatches."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrestore.config import load_config
from jaxrestore.training.partition import BatchPartition, choose_pixels_per_pass

DEFAULT_PIXELS = 150_000


@given(
    batch_size=st.sampled_from([64, 40, 32, 16, 8, 1, 7]),
    device_count=st.sampled_from([1, 2, 3, 4, 8, 16]),
    patch_size=st.sampled_from([128, 160, 384, 512]),
)
def test_from_pixel_budget_assigns_each_sample_once(batch_size, device_count, patch_size):
    partition = BatchPartition.from_pixel_budget(
        batch_size, patch_size, device_count, DEFAULT_PIXELS
    )
    indices = partition.get_sample_indices()
    assert sorted(indices[indices >= 0]) == list(range(batch_size))
    assert (indices >= 0).any(axis=1).all()
    size = partition.microbatch_size
    assert size == 1 or size * patch_size**2 <= DEFAULT_PIXELS
    indices_by_device = [partition.get_sample_indices([index]) for index in range(device_count)]
    np.testing.assert_array_equal(np.hstack(indices_by_device), indices)


def test_choose_pixels_per_pass_grows_with_memory_unless_set_or_batch_norm():
    def choose(config_name, gigabytes, **changes):
        return choose_pixels_per_pass(load_config(config_name).changed(changes), gigabytes * 10**9)

    assert choose("sidd", 0) == choose("sidd", 6) == DEFAULT_PIXELS
    assert DEFAULT_PIXELS < choose("sidd", 36) < choose("sidd", 60)
    assert choose("sidd", 60, pixels_per_pass=1000) == 1000
    assert choose("uieb", 60, pixels_per_pass=None) == DEFAULT_PIXELS  # It has a batch norm.
