"""Tiled, padded and folded inference."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrestore
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.padding import pad_to_size, round_up
from jaxrestore.inference import planning, tiling
from jaxrestore.inference.restorer import Restorer
from jaxrestore.metrics import psnr
from jaxrestore.models.tracing import estimate_bytes_per_pixel
from jaxrestore.weights.locate import resolve_weights_path
from jaxrestore.weights.serialization import Weights
from tests.helpers import add_noise, make_random_image, read_fixture_image
from tests.reference_data import load_reference_network, read_reference_json

ASTRONAUT = read_fixture_image("truth.png")


@pytest.mark.parametrize("size", [(21, 26), (90, 70)])
@pytest.mark.slow
def test_mask_padding_gives_the_untiled_result(denoiser, size):
    image = add_noise(ASTRONAUT[: size[0], : size[1]], 0.1)
    assert denoiser.plan_inference(*size).mode == "padded"
    np.testing.assert_allclose(
        denoiser(image), jaxrestore.load(precision="float32")(image), atol=1e-5
    )


@pytest.mark.parametrize("size", [(1, 300_000), (300_000, 2), (5, 40_000), (20_000, 100)])
def test_narrow_image_computes_under_twice_its_pixels(denoiser, monkeypatch, size):
    pixel_counts = []

    def count_pixels(batches, *_):
        for batch in batches:
            pixel_counts.append(batch[..., 0].size)
            yield batch

    monkeypatch.setattr(denoiser._pool, "run_batches", count_pixels)
    image = make_random_image(*size)
    np.testing.assert_array_equal(denoiser(image), image)
    assert sum(pixel_counts) < 2 * size[0] * size[1]
    assert max(pixel_counts) <= planning.get_max_pixel_count(denoiser.weights, denoiser.memory)


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from([64, 96]),
    st.sampled_from([1, 8, 16]),
    st.integers(1, 3),
)
def test_run_tiled_covers_the_image_with_weights_that_sum_to_one(
    height, width, tile_size, multiple, scale
):
    def upscale(x):
        return x.repeat(scale, 0).repeat(scale, 1)

    image = pad_to_size(
        to_float(make_random_image(height, width, channels=1)),
        *(max(tile_size, round_up(n, multiple)) for n in (height, width)),
    )
    output = tiling.run_tiled(
        lambda tiles: map(upscale, tiles), image, (tile_size, tile_size), multiple, scale, 1
    )
    np.testing.assert_allclose(output, upscale(image), atol=1e-6)


def test_call_upscales_tiles_and_alpha():
    network, variables = load_reference_network(read_reference_json("eamamba/cases.json")["sr_x3"])
    restorer = Restorer(
        Weights(network.config, variables), memory=64**2 * estimate_bytes_per_pixel(network.config)
    )
    image = np.dstack([make_random_image(70, 90), np.full((70, 90), 77, np.uint8)])
    output = restorer(image)
    assert (restorer.plan_inference(70, 90).mode, output.shape) == ("tiled", (210, 270, 4))
    assert (output[..., 3] == 77).all()
    # The next tiles begin 6 rows down and 26 columns along.
    np.testing.assert_array_equal(output[:18, :78], restorer(image[:64, :64])[:18, :78])


def test_call_gives_the_same_result_on_several_devices(tiny_restorer):
    image, memory = (
        make_random_image(150, 100),
        64**2 * estimate_bytes_per_pixel(tiny_restorer.weights.config),
    )
    single_device, multi_device = (
        Restorer(tiny_restorer.weights, memory=memory, devices=jax.devices("cpu")[:n])(image)
        for n in (1, 3)
    )
    np.testing.assert_array_equal(single_device, multi_device)


@pytest.mark.slow
def test_bundled_denoiser_gives_the_same_result_tiled_and_untiled(photo):
    whole, tiled = (jaxrestore.load(exact=exact) for exact in (True, False))
    assert (whole.plan_inference(300, 451).mode, tiled.plan_inference(300, 451).mode) == (
        "whole",
        "tiled",
    )
    a, b = whole(add_noise(photo)), tiled(add_noise(photo))
    assert psnr(a, photo) > 32
    assert abs(psnr(a, photo) - psnr(b, photo)) < 0.05
    assert np.abs(a - b).mean((0, 2)).max() < 1 / 255  # There is no seam.
    assert psnr(whole(photo), photo) > 42
    assert resolve_weights_path("denoise-small").stat().st_size < 4e6


def test_progress_logs_each_compilation_and_counts_tiles(tiny_restorer, caplog, monkeypatch):
    caplog.set_level("INFO")
    totals = []

    def record_total(outputs, description, total, **options):
        totals.append((total, len(outputs := list(outputs))))
        return outputs

    monkeypatch.setattr("jaxrestore.inference.restorer.tqdm", record_total)
    memory = 64**2 * estimate_bytes_per_pixel(tiny_restorer.weights.config)
    Restorer(tiny_restorer.weights, memory=memory, progress=True)([make_random_image(150, 100)] * 2)
    assert caplog.messages.count("Compiling the network for 64x64 pixels") == 1
    assert totals == [(6, 6)] * 2
