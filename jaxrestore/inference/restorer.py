"""Runs a model on an image of any size, for the API, the commands and validation alike."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import jax
import numpy as np
from tqdm import tqdm

import jaxscan
from jaxrestore import bundled, models
from jaxrestore.config.base import convert_value
from jaxrestore.config.compute import Compute, Precision
from jaxrestore.errors import require
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.padding import pad_to_size, round_up
from jaxrestore.imaging.resizing import resize_area, resize_bicubic
from jaxrestore.imaging.transforms import apply_dihedral
from jaxrestore.imaging.types import FloatImage, ImageArray
from jaxrestore.inference import planning, tiling
from jaxrestore.inference.color_transfer import (
    FitFunction,
    TemporalFitter,
    apply_color_maps,
    fit_color_maps,
)
from jaxrestore.inference.device_pool import DevicePool
from jaxrestore.inference.haze_limit import (
    get_haze_threshold,
    limit_correction,
    measure_darkest_value,
)
from jaxrestore.inference.interface import BaseRestorer, CallOptions, ColorImage, RestorerChain
from jaxrestore.inference.network_input import NetworkInput, clamp_to_neighbors
from jaxrestore.runtime import process
from jaxrestore.weights.locate import load_weights, resolve_weights_path
from jaxrestore.weights.serialization import Weights

DEFAULT_MODEL = "denoise-small"

_DEFAULT_CPU_MEMORY = 2 << 30
_MAX_SEAM = 4 / 255
"""The mean difference allowed between overlapping tiles. The bundled deblurrer's reach 2.6."""

type ModelName = str | os.PathLike[str]


class Restorer(BaseRestorer):
    """One model, which can be called on images.

    Args:
        weights: The model.
        compute: The precision and the scan implementation.
        memory: The bytes that the network may use; an image that needs more is tiled.
        exact: False lets images of different sizes share a few compiled shapes.
        devices: By default, all local accelerators or one CPU device.
        check_seams: Whether a model that may need the whole scene must give tiles that agree.
        progress: Whether to log compilations, and to count tiles on a terminal.
    """

    def __init__(
        self,
        weights: Weights,
        compute: Compute = Compute(),
        *,
        memory: float | None = None,
        exact: bool = True,
        devices: Sequence[jax.Device] | None = None,
        check_seams: bool = True,
        progress: bool = False,
    ) -> None:
        self._check_seams, self._progress = check_seams, progress
        self.weights, self.exact = weights, convert_value(exact, bool, "exact")
        memory = convert_value(memory, float | None, "memory")
        require(memory is None or memory >= 1, f"memory must be at least 1 byte, got {memory}")
        self.network = models.build(weights.config, compute)
        # Further CPU devices would share the same cores.
        default_devices = jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]  # noqa: TID251
        self._pool = DevicePool(
            self.network, weights.variables, devices or default_devices, progress
        )
        device_bytes = (self._pool.devices[0].memory_stats() or {}).get("bytes_limit")
        self.memory = int(memory or (device_bytes // 3 if device_bytes else _DEFAULT_CPU_MEMORY))

    @property
    def all_weights(self) -> Sequence[Weights]:
        return [self.weights]

    @property
    def device_count(self) -> int:
        return len(self._pool.devices)

    def plan_inference(self, height: int, width: int) -> planning.InferencePlan:
        """Returns how an image of `height` x `width` is run."""
        return planning.plan_inference(self.weights, height, width, self.memory, self.exact)

    def restore_colors(
        self, images: Iterable[ColorImage], options: CallOptions
    ) -> Iterator[ColorImage]:
        config = self.weights.config
        require(
            options.strength == 1 or config.in_channels == config.out_channels,
            f"strength {options.strength} needs a model that returns the channels it takes, but"
            f" this one maps {config.in_channels} to {config.out_channels}",
        )
        fit = TemporalFitter() if options.is_video else fit_color_maps
        inputs = (NetworkInput.create(image, self.weights, options.is_video) for image in images)
        for shape, same_shape in itertools.groupby(inputs, lambda item: item.pixels.shape):
            batch_size = 1 if options.ensemble else self._choose_batch_size(*shape[:2])
            for batch in itertools.batched(same_shape, batch_size):
                # A partial batch runs image by image, which saves compiling for its size.
                if len(batch) == batch_size > 1:
                    outputs: Iterable[FloatImage] = self._run_batch([x.pixels for x in batch])
                else:
                    outputs = (self.run_network(x.pixels, options.ensemble, fit) for x in batch)
                for item, output in zip(batch, outputs, strict=True):
                    yield item.convert_output(output, options)

    def upscale_alpha(self, alpha: FloatImage, options: CallOptions) -> FloatImage:
        if self.scale == 1:
            return alpha
        if self.channel_counts in ((1, 1), (3, 3)):
            (image,) = self.restore_colors([ColorImage(alpha, 1)], options._replace(is_video=True))
            upscaled = image.pixels
        else:
            upscaled = resize_bicubic(alpha, len(alpha) * self.scale, alpha.shape[1] * self.scale)
        return clamp_to_neighbors(upscaled, alpha)

    def run_network(
        self, image: ImageArray, ensemble: bool = False, fit: FitFunction = fit_color_maps
    ) -> FloatImage:
        """Returns the unclipped output for an `image` with exactly the network's channels.

        No range or gain is applied. `fit` computes the maps if the plan is colour transfer.
        """
        plan = self.plan_inference(*image.shape[:2])
        if plan.mode != "colour transfer":
            return self._apply_haze_limit(image, self._run_ensemble(image, ensemble))
        require(image.shape[2] == 3, f"colour transfer needs 3 channels, got {image.shape[2]}")
        downscaled = to_float(resize_area(image, *plan.tile))
        corrected = self._run_ensemble(downscaled, ensemble).clip(0, 1)
        output = apply_color_maps(fit(downscaled, corrected), image)
        return self._apply_haze_limit(image, output, fit)

    def _apply_haze_limit(
        self, image: ImageArray, output: FloatImage, fit: FitFunction = fit_color_maps
    ) -> FloatImage:
        threshold = get_haze_threshold(self.weights.config)
        if threshold is None:
            return output
        darkest_value = measure_darkest_value(image)
        if isinstance(fit, TemporalFitter):  # Noise changes the darkest value in every frame.
            darkest_value = fit.smooth_statistic(darkest_value)
        return limit_correction(image, output, darkest_value - threshold)

    def _run_ensemble(self, image: ImageArray, ensemble: bool) -> FloatImage:
        output = self._run_image(image)
        if not ensemble:
            return output
        other_outputs = (
            apply_dihedral(self._run_image(apply_dihedral(image, index)), index, inverse=True)
            for index in range(1, 8)
        )
        return sum(other_outputs, output) / 8

    def _get_max_pixel_count(self) -> int:
        return planning.get_max_pixel_count(self.weights, self.memory)

    def _choose_batch_size(self, height: int, width: int) -> int:
        plan, platform = self.plan_inference(height, width), self._pool.devices[0].platform
        return planning.choose_batch_size(plan, self._get_max_pixel_count(), platform)

    def _run_batch(self, images: list[ImageArray]) -> Iterator[FloatImage]:
        height, width = images[0].shape[:2]
        tile = self.plan_inference(height, width).tile
        batch = np.stack([to_float(pad_to_size(image, *tile)) for image in images])
        (outputs,) = self._pool.run_batches([batch])
        cropped_outputs = outputs[:, : height * self.scale, : width * self.scale]
        return map(self._apply_haze_limit, images, cropped_outputs)

    def _run_image(self, image: ImageArray) -> FloatImage:
        config, (height, width) = self.weights.config, image.shape[:2]
        plan = self.plan_inference(height, width)
        if plan.mode == "folded":
            return tiling.run_folded(self._run_image, image, config.multiple)
        size = round_up(height, config.multiple), round_up(width, config.multiple)
        # Padding in two steps gives a masked run the same valid pixels as an untiled one.
        padded = pad_to_size(pad_to_size(image, *size), *plan.tile)
        valid_size = np.minimum(size, plan.tile).astype(np.int32) if plan.is_masked else None
        in_flight = planning.choose_tiles_in_flight(
            math.prod(plan.tile), self._get_max_pixel_count()
        )

        def restore_tiles(tiles: Iterator[ImageArray]) -> Iterator[FloatImage]:
            batches = (to_float(tile)[None] for tile in tiles)
            outputs = (batch[0] for batch in self._pool.run_batches(batches, valid_size, in_flight))
            count = tiling.count_tiles(padded.shape[:2], plan.tile, config.multiple, plan.overlap)
            if not self._progress or count == 1:
                return outputs
            return iter(tqdm(outputs, "Tiles", count, leave=False, unit="tile", disable=None))

        output = tiling.run_tiled(
            restore_tiles,
            padded,
            plan.tile,
            config.multiple,
            config.scale,
            config.out_channels,
            plan.overlap,
            self._reject_seam if plan.is_unverified and self._check_seams else None,
        )
        return output[: height * config.scale, : width * config.scale]

    def _reject_seam(self, difference: float) -> None:
        require(
            difference <= _MAX_SEAM,
            f"the image does not fit in {self.memory / 2**30:.3g} GiB, and this model's tiles"
            f" differ by {255 * difference:.1f} levels of 255 where they overlap, so it depends on"
            " the whole scene; raise --memory, or record its task with `jaxrestore convert IN"
            " OUT.safetensors --task TASK`",
        )


@overload
def load(  # type: ignore[overload-overlap]
    model: ModelName = ...,
    *,
    precision: Precision | None = ...,
    memory: float | None = ...,
    exact: bool = ...,
    haze_limit: bool = ...,
    progress: bool = ...,
) -> Restorer: ...


@overload
def load(
    model: Sequence[ModelName],
    *,
    precision: Precision | None = ...,
    memory: float | None = ...,
    exact: bool = ...,
    haze_limit: bool = ...,
    progress: bool = ...,
) -> RestorerChain: ...


def load(
    model: ModelName | Sequence[ModelName] = DEFAULT_MODEL,
    *,
    precision: Precision | None = None,
    memory: float | None = None,
    exact: bool = True,
    haze_limit: bool = True,
    progress: bool = False,
) -> BaseRestorer:
    """Opens a .safetensors or .pth file, a workdir, a bundled model or a Hugging Face repository.

    Args:
        model: One of those, or a list of them to run in order.
        precision: By default float32, or for a bundled EAMamba bfloat16 where that is faster.
        memory: Bytes that the network may work in; an image that needs more is tiled. By default
            2 GiB on a CPU and a third of what JAX has on a GPU.
        exact: False lets images of different sizes share a few compiled shapes.
        haze_limit: False applies a dehazer's whole correction, even to an image that may be clear.
        progress: Whether to log compilations, and to count tiles on a terminal.

    Raises:
        InputError: If a model does not exist, or its file cannot be read.
    """
    if isinstance(model, Sequence) and not isinstance(model, str):
        load_model = functools.partial(
            load,
            precision=precision,
            memory=memory,
            exact=exact,
            haze_limit=haze_limit,
            progress=progress,
        )
        return RestorerChain([load_model(name) for name in model])
    process.disable_malloc_trim()
    path = resolve_weights_path(model)
    weights = load_weights(path)
    if not haze_limit and get_haze_threshold(weights.config) is not None:
        config = weights.config.changed({"haze_threshold": None})
        weights = dataclasses.replace(weights, config=config)
    if precision is None:
        # Only the bundled models are known to lose no PSNR, and colour transfer would save no time.
        is_bundled = path.parent == bundled.WEIGHTS_DIRECTORY
        is_eligible = is_bundled and weights.config.tiling != "colour transfer"
        is_faster = is_eligible and jaxscan.bfloat16_is_faster(jax.local_devices()[0])
        precision = "bfloat16" if is_faster else "float32"
    return Restorer(weights, Compute(precision), memory=memory, exact=exact, progress=progress)
