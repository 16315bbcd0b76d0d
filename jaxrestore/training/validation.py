"""Scores weights on the validation images during training."""

import dataclasses

import jax
import numpy as np

from jaxrestore.data.splits import Splits
from jaxrestore.imaging.transforms import concatenate_side_by_side
from jaxrestore.imaging.types import ImageArray
from jaxrestore.inference.restorer import Restorer
from jaxrestore.metrics.reference import psnr, ssim_gaussian
from jaxrestore.plugins import Metric
from jaxrestore.training import cluster
from jaxrestore.weights.serialization import Weights

type Scores = dict[str, float]
"""The mean of each metric over the validation images, by the metric's name."""

_MAX_COMPARISON_SIZE = 512
_MAX_PSNR = 100
"""Without a limit, one exact match, such as a black patch, would make the mean infinite."""


class Validator:
    """Runs weights in float32 on the validation images of `splits`."""

    def __init__(self, splits: Splits) -> None:
        self._splits = splits
        self._compute = dataclasses.replace(splits.config.compute, precision="float32")

    def _make_restorer(self, weights: Weights) -> Restorer:
        # The tiles of a partly trained model may disagree, which must not stop the run.
        return Restorer(weights, self._compute, devices=jax.local_devices()[:1], check_seams=False)

    def compute_scores(self, weights: Weights) -> Scores:
        """Returns psnr, ssim, input_psnr and the config's metrics, except any that is not finite.

        Every process must call it, and each scores one shard of the images.
        """
        restorer, image_count = self._make_restorer(weights), len(self._splits.validation)
        metrics = Metric.parse_list(self._splits.config.validation.metrics)
        names = ["psnr", "ssim", "input_psnr", *(metric.kind for metric in metrics)]
        sums = np.zeros(len(names))
        for index in range(jax.process_index(), image_count, jax.process_count()):
            image, target = self._splits.get_validation_example(index)
            output = np.clip(restorer.run_network(image), 0, 1)
            input_psnr = psnr(image, target) if image.shape == target.shape else np.nan
            sums += (
                min(psnr(output, target), _MAX_PSNR),
                ssim_gaussian(output, target),
                min(input_psnr, _MAX_PSNR),
                *(float(metric(output, target)) for metric in metrics),
            )
        means = dict(zip(names, cluster.all_reduce_sum(sums) / image_count, strict=True))
        return {name: float(mean) for name, mean in means.items() if np.isfinite(mean)}

    def make_comparison_image(self, weights: Weights) -> ImageArray:
        """Returns the input, output and target of the first validation image, side by side.

        Without validation images, it uses a training patch.
        """
        splits = self._splits
        if splits.validation:
            image, target = splits.get_validation_example(0)
        else:
            _, first_stage = splits.config.get_stage_ranges()[0]
            sampler = splits.make_patch_sampler(first_stage.crop)
            image, target = sampler(splits.training[0], np.random.default_rng(0))
        target_size = _MAX_COMPARISON_SIZE * weights.config.scale
        image = image[:_MAX_COMPARISON_SIZE, :_MAX_COMPARISON_SIZE]
        output = self._make_restorer(weights).run_network(image)
        return concatenate_side_by_side(image, output, target[:target_size, :target_size])
