"""Loads the batches of each training stage onto the devices."""

import contextlib
import logging
from collections.abc import Generator

import jax
from jax.sharding import Mesh

from jaxrestore.data import pipeline
from jaxrestore.data.splits import Splits
from jaxrestore.training.partition import BatchPartition
from jaxrestore.training.step import Batch, get_batch_sharding

logger = logging.getLogger(__name__)


def iterate_batches(splits: Splits, mesh: Mesh, start_step: int) -> Generator[Batch, None, None]:
    """Yields the batch of each step after the first `start_step`, sharded over `mesh`.

    Each process reads only the samples of its own devices.
    """
    config = splits.config
    channels = config.model.in_channels, config.model.out_channels
    local_device_indices = [
        index
        for index, device in enumerate(mesh.devices.flat)
        if device.process_index == jax.process_index()
    ]
    end_index = 0
    for steps, stage in config.get_stage_ranges():
        start_index, end_index = end_index, end_index + len(steps) * stage.batch
        completed_steps = max(0, start_step - steps.start)
        batch_start_indices = range(start_index, end_index, stage.batch)[completed_steps:]
        if not batch_start_indices:
            continue
        partition = BatchPartition.from_pixel_budget(
            stage.batch, stage.crop, mesh.size, config.pixels_per_pass
        )
        logger.info(
            "Steps %s to %s: batch %s of %sx%s patches, as %s device(s) x %s microbatch(es) x %s",
            *(steps.start + 1, steps.stop, stage.batch, stage.crop, stage.crop),
            *(mesh.size, partition.microbatch_count, partition.microbatch_size),
        )
        sample_indices = partition.get_sample_indices(local_device_indices)
        sampler = splits.make_patch_sampler(stage.crop)
        dataset = pipeline.make_batch_dataset(
            splits.training, sampler, config.seed, batch_start_indices, sample_indices, channels
        )
        with contextlib.closing(iter(dataset)) as examples:
            for example in examples:
                yield jax.make_array_from_process_local_data(
                    get_batch_sharding(mesh), Batch(example.input, example.target, sample_indices)
                )
