"""Runs a network on batches, distributed over the local devices."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from jaxrestore import models
from jaxrestore.errors import require
from jaxrestore.inference import program_cache
from jaxrestore.inference.masking import mask_padding
from jaxrestore.runtime.prefetch import prefetch_map

logger = logging.getLogger(__name__)

type Batch = Float32[np.ndarray, "b h w c"]


@functools.partial(jax.jit, static_argnums=0)
def _apply_network(
    network: models.Network,
    variables: models.Variables,
    images: Float[Array, "b h w c"],
    valid_size: Int[Array, "2"] | None,
) -> Any:
    if valid_size is None:
        return network.apply(variables, images)
    with mask_padding(valid_size, images.shape[1:3]):
        return network.apply(variables, images)


def _to_finite_array(result: jax.Array) -> Batch:
    output = np.asarray(result)
    require(
        np.isfinite(output).all(), "the model's output is not finite; its weights may be corrupt"
    )
    return output


class DevicePool:
    """A network whose variables are replicated on `devices`.

    With `verbose`, it logs each input shape that it has to trace the network for.
    """

    def __init__(
        self,
        network: models.Network,
        variables: models.Variables,
        devices: Sequence[jax.Device],
        verbose: bool,
    ) -> None:
        self._verbose = verbose
        self._programs: dict[tuple[tuple[int, ...], bool], jax.stages.Wrapped] = {}
        self.devices = list(devices)
        self._network = network
        self._variables = [jax.device_put(variables, device) for device in self.devices]
        self._device_indices = itertools.cycle(range(len(self.devices)))

    def _make_program(
        self, batch: Batch, valid_size: Int[np.ndarray, "2"] | None
    ) -> jax.stages.Wrapped:
        """Returns `_apply_network`, or an equivalent from the cache for the shape of `batch`."""
        network, device = self._network, self.devices[0]
        description = network.config, network.compute, batch.shape, valid_size is None
        key = program_cache.make_key(description, device)
        stored = program_cache.read_program(key) if key else None
        if self._verbose and stored is None:
            logger.info("Compiling the network for %sx%s pixels", batch.shape[2], batch.shape[1])
        if key is None:
            return _apply_network
        lowered = stored or program_cache.lower_and_store_program(
            key,
            functools.partial(_apply_network, network),
            (self._variables[0], batch, valid_size),
            device,
        )
        return jax.jit(lambda _, *arguments: lowered.call(*arguments), static_argnums=0)

    def run_batches(
        self,
        batches: Iterable[Batch],
        valid_size: Int[np.ndarray, "2"] | None = None,
        batches_per_device: int = 1,
    ) -> Iterator[Batch]:
        """Yields the network's output for each of `batches`, which all have one shape.

        Args:
            valid_size: The height and width that are not padding, if the rest is to be masked.
            batches_per_device: How many batches each device may process concurrently.

        Raises:
            InputError: If an output is not finite.
        """
        batches = iter(batches)
        first_batches = list(itertools.islice(batches, 2))
        key = first_batches[0].shape, valid_size is not None
        if key not in self._programs:
            self._programs[key] = self._make_program(first_batches[0], valid_size)
        program = self._programs[key]

        def get_arguments(batch: Batch, index: int) -> tuple[Any, ...]:
            return self._variables[index], jax.device_put(batch, self.devices[index]), valid_size

        if len(first_batches) == 1:
            arguments = get_arguments(first_batches[0], next(self._device_indices))
            return iter([_to_finite_array(program(self._network, *arguments))])

        # This runs in the caller's thread, whose JAX and kernel settings must apply.
        @functools.cache
        def compile_for_device(index: int) -> jax.stages.Compiled:
            arguments = get_arguments(first_batches[0], index)
            return program.lower(self._network, *arguments).compile()

        def run_job(job: tuple[jax.stages.Compiled, Batch, int]) -> Batch:
            compiled, batch, index = job
            return _to_finite_array(compiled(*get_arguments(batch, index)))

        assigned = zip(itertools.chain(first_batches, batches), self._device_indices, strict=False)
        jobs = ((compile_for_device(index), batch, index) for batch, index in assigned)
        return prefetch_map(run_job, jobs, len(self.devices) * batches_per_device)
