"""Partitions a global batch over devices and over the microbatches of gradient accumulation."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Int32

from jaxrestore import models
from jaxrestore.config import Config
from jaxrestore.imaging.padding import ceil_div
from jaxscan.offline import TARGETS

_DEFAULT_PIXELS_PER_PASS = 150_000
_TRAINING_MEMORY_FACTOR = 20
"""The ratio of a step's memory per pixel without rematerialization to `bytes_per_pixel`."""
_DEFAULT_MEMORY_FRACTION = 0.75  # The fraction of a GPU's memory that JAX allocates.
_MIN_STAGE_BUDGET = 2**29
_STAGE_BUDGET_FRACTION = 1 / 12
_PADDING_INDEX = -1


def get_memory_limit(device: jax.Device) -> int:
    """Returns the bytes that JAX may allocate on `device`, or 0 if that is unknown."""
    if device.device_kind in TARGETS:  # A compile-only device.
        return int(_DEFAULT_MEMORY_FRACTION * TARGETS[device.device_kind].memory_gb * 1e9)
    return int((device.memory_stats() or {}).get("bytes_limit", 0))


def get_stage_budget(memory_limit: int) -> int:
    """Returns the bytes of residuals that each stack of blocks may save instead of recomputing."""
    return max(_MIN_STAGE_BUDGET, int(_STAGE_BUDGET_FRACTION * memory_limit))


def choose_pixels_per_pass(config: Config, memory_limit: int | None) -> int:
    """Returns the maximum number of input pixels in one device's microbatch.

    Unless `config` sets it, a microbatch uses about half of `memory_limit` bytes, provided that
    its memory can be estimated and that its size does not affect the result.
    """
    if config.pixels_per_pass:
        return config.pixels_per_pass
    if not (memory_limit and config.model.bytes_per_pixel and config.compute.remat):
        return _DEFAULT_PIXELS_PER_PASS
    # Batch statistics cover one microbatch, whose size must then not depend on the GPU.
    if "batch_stats" in models.build(config.model).get_variable_shapes():
        return _DEFAULT_PIXELS_PER_PASS
    bytes_per_pixel = _TRAINING_MEMORY_FACTOR * config.model.bytes_per_pixel
    return max(_DEFAULT_PIXELS_PER_PASS, memory_limit // 2 // bytes_per_pixel)


@dataclasses.dataclass(frozen=True)
class BatchPartition:
    """The assignment of a global batch's samples to devices and microbatches."""

    batch_size: int
    device_count: int
    microbatch_count: int

    @classmethod
    def from_pixel_budget(
        cls, batch_size: int, patch_size: int, device_count: int, pixels_per_pass: int | None
    ) -> "BatchPartition":
        """Returns a partition whose microbatches have at most `pixels_per_pass`, or one patch."""
        samples_per_device = ceil_div(batch_size, device_count)
        max_microbatch_size = max(1, (pixels_per_pass or _DEFAULT_PIXELS_PER_PASS) // patch_size**2)
        min_count = ceil_div(samples_per_device, max_microbatch_size)
        # A few more microbatches cost less than computing on padding.
        counts = range(min_count, min(2 * min_count, samples_per_device + 1))
        padding_by_count = {count: -samples_per_device % count for count in counts}
        return cls(batch_size, device_count, min(counts, key=padding_by_count.__getitem__))

    @property
    def microbatch_size(self) -> int:
        """The number of samples in one device's microbatch, including padding."""
        return ceil_div(self.batch_size, self.device_count * self.microbatch_count)

    def get_sample_indices(
        self, device_indices: Sequence[int] | None = None
    ) -> Int32[np.ndarray, "m b"]:
        """Returns `Batch.index` for the mesh's devices at `device_indices`, by default all.

        Over all devices, every microbatch contains at least one sample that is not padding.
        """
        shape = self.microbatch_count, self.device_count, self.microbatch_size
        indices = np.arange(np.prod(shape), dtype=np.int32)
        indices[self.batch_size :] = _PADDING_INDEX
        # Consecutive samples go to different microbatches, which distributes the padding evenly.
        indices_by_device = indices.reshape(-1, self.microbatch_count).T.reshape(shape)
        if device_indices is not None:
            indices_by_device = indices_by_device[:, list(device_indices)]
        return indices_by_device.reshape(self.microbatch_count, -1)
