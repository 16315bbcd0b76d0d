"""The Grain pipeline of training batches.

Sample i of a run depends only on the seed and on i. A run therefore resumes from its step count
alone, on any number of devices or processes.
"""

import functools
from collections.abc import Sequence

import grain
import numpy as np
from jaxtyping import Int32

from jaxrestore.data.cache import ChannelCounts
from jaxrestore.data.patches import Example, PatchSampler
from jaxrestore.data.sources import ImagePair


def make_batch_dataset(
    pairs: Sequence[ImagePair],
    sampler: PatchSampler,
    seed: int,
    batch_start_indices: range,
    sample_indices: Int32[np.ndarray, "p b"],
    channels: ChannelCounts,
) -> grain.IterDataset[Example]:
    """Returns a dataset of batches of shape (p, b, height, width, channels).

    Args:
        pairs: The training pairs, which are shuffled in each epoch.
        sampler: Crops one example from a pair.
        seed: Seeds the shuffling and the sampler.
        batch_start_indices: For each batch, the index in the run of its first sample.
        sample_indices: For each of p microbatches, the indices in the batch of its b samples.
            An index of -1 gives an all-zero padding sample.
        channels: The channel counts of the inputs and of the targets.

    Raises:
        ValueError: If `sampler.crop` is None.
    """
    if sampler.crop is None:
        raise ValueError("sampler.crop must be a patch size to form batches, got None")
    input_size, target_size = sampler.crop, sampler.crop * sampler.scale

    # Grain's own shuffle takes milliseconds for each sample of a dataset with few images.
    @functools.lru_cache(maxsize=4)
    def get_permutation(epoch: int) -> np.ndarray:
        return np.random.default_rng((seed, epoch)).permutation(len(pairs))

    def get_pair(index: int) -> ImagePair:
        epoch, index_in_epoch = divmod(index, len(pairs))
        return pairs[get_permutation(epoch)[index_in_epoch]]

    indices = grain.MapDataset.range(batch_start_indices.stop).seed(seed)
    samples = indices.map(get_pair).random_map(sampler)

    def assemble_batch(start_index: int) -> Example:
        batch_shape = sample_indices.shape
        inputs = np.empty((*batch_shape, input_size, input_size, channels[0]), np.float32)
        targets = np.empty((*batch_shape, target_size, target_size, channels[1]), np.float32)
        for position, index in np.ndenumerate(sample_indices):
            sample = samples[start_index + int(index)] if index >= 0 else (0, 0)
            inputs[position], targets[position] = sample
        return Example(inputs, targets)

    thread_count = sampler.data.threads
    options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=2 * thread_count)
    return grain.MapDataset.source(batch_start_indices).map(assemble_batch).to_iter_dataset(options)
