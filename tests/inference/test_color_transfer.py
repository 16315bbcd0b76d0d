"""Colour transfer from a downscaled copy."""

import dataclasses

import cv2
import numpy as np
import pytest

import jaxrestore
from jaxrestore.imaging.conversion import from_float, to_float
from jaxrestore.imaging.resizing import resize_area
from jaxrestore.inference import color_transfer, planning
from jaxrestore.inference.restorer import Restorer
from jaxrestore.metrics import psnr
from jaxrestore.models.tracing import estimate_bytes_per_pixel
from tests.reference_data import REFERENCE_DIRECTORY


def test_dehazer_over_the_memory_budget_uses_color_transfer(tiny_restorer, photo):
    dehazer = dataclasses.replace(tiny_restorer.weights, task="dehaze")
    constrained = Restorer(dehazer, memory=estimate_bytes_per_pixel(dehazer.config) * 150 * 226)
    assert constrained.plan_inference(*photo.shape[:2]) == planning.InferencePlan(
        "colour transfer", (150, 226)
    )
    assert psnr(constrained(photo), Restorer(dehazer)(photo)) > 30


def test_fit_color_maps_preserves_full_resolution_detail(photo):
    def apply_correction(x):
        return (
            x @ np.float32([[1.2, 0.1, 0], [0, 0.7, 0.1], [-0.1, 0, 0.9]])
            + np.linspace(0, 0.1, x.shape[1], dtype=np.float32)[:, None]
        )

    small = resize_area(photo, 96, 128)
    assert (
        psnr(
            color_transfer.apply_color_maps(
                color_transfer.fit_color_maps(small, apply_correction(small)), photo
            ),
            apply_correction(photo),
        )
        > 45
    )


@pytest.mark.parametrize("size", [(1, 1), (5, 300), (700, 190)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float16, np.float32])
def test_apply_color_maps_upscales_the_maps_bilinearly(size, dtype):
    rng = np.random.default_rng(0)
    maps = rng.random((3, 4, 6, 8), np.float32)
    image = from_float(rng.random((*size, 3), np.float32), dtype)[::-1]
    large = np.array([[cv2.resize(plane, size[::-1]) for plane in row] for row in maps])
    expected = np.einsum("ijhw,hwj->hwi", large, np.dstack([to_float(image), np.ones(size)]))
    np.testing.assert_allclose(color_transfer.apply_color_maps(maps, image), expected, atol=1e-5)


def test_pixmamba_runs_once_at_its_training_size(photo):
    restorer = jaxrestore.load(REFERENCE_DIRECTORY / "checkpoints/pixmamba.pth", memory=1 << 24)
    assert restorer.plan_inference(*photo.shape[:2]) == planning.InferencePlan(
        "colour transfer", (256, 256)
    )
    output, small = restorer(photo), restorer(resize_area(photo, 256, 256))
    assert output.shape == photo.shape
    trained_at_64 = dataclasses.replace(restorer.weights, train_image_size=64)
    assert [Restorer(trained_at_64).plan_inference(n, n).mode for n in (64, 80)] == [
        "whole",
        "colour transfer",
    ]
    np.testing.assert_allclose(output.mean((0, 1)), small.mean((0, 1)), atol=0.03)
