"""The choice of tiles, and the memory estimate that it rests on."""

import dataclasses
import math

import jax
import numpy as np
import pytest

from jaxrestore import models
from jaxrestore.inference import planning, tiling
from jaxrestore.models.tracing import estimate_bytes_per_pixel
from jaxrestore.weights.locate import load_weights


@pytest.mark.parametrize(
    "config",
    [
        models.EAMambaConfig(depths=(1, 0), refinement=0),
        models.EAMambaConfig(16, (1, 0), 0, models.Block(merge="add", mixer="gdfn")),
        models.EAMambaSRConfig(4, depths=(1,)),
        models.PixMambaConfig(),
    ],
    ids=["eamamba", "2dss", "sr", "pixmamba"],
)
@pytest.mark.slow
def test_estimate_bytes_per_pixel_is_an_upper_bound(config):
    network, image = models.build(config), jax.ShapeDtypeStruct((1, 512, 512, 3), "float32")
    temporary_bytes = (
        jax.jit(network.apply)
        .lower(network.get_variable_shapes(), image)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
    )
    assert (
        temporary_bytes
        <= estimate_bytes_per_pixel(config) * 512**2 * (1 if jax.default_backend() == "cpu" else 3)  # noqa: TID251
        <= 8 * temporary_bytes
    )


def test_plan_inference_shares_tile_sizes_only_for_local_tasks():
    sizes, weights = (
        np.random.default_rng(0).integers(1, 700, (100, 2)).tolist(),
        load_weights("denoise-small"),
    )
    assert (
        len({planning.plan_inference(weights, *size, 2 << 30, exact=False).tile for size in sizes})
        <= 5
    )
    dehazer = dataclasses.replace(weights, task="dehaze")
    assert {
        planning.plan_inference(dehazer, *size, 2 << 30, exact=False).mode for size in sizes
    } == {"whole"}


@pytest.mark.parametrize(
    "size", [(1200, 1800), (720, 1280), (1080, 1920), (901, 977), (6000, 4000)]
)
def test_plan_inference_wastes_few_pixels_on_large_images(size):
    plan = planning.plan_inference(load_weights("denoise-small"), *size, 2 << 30, exact=False)
    counts = (
        len(tiling.get_tile_starts(n, t, 4, plan.overlap))
        for n, t in zip(size, plan.tile, strict=True)
    )
    assert math.prod(counts) * math.prod(plan.tile) < 1.15 * math.prod(size)
