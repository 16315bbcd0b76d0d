"""The Python interface: supported arrays, precision, ensemble and strength."""

import dataclasses
import math

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxrestore
import jaxscan
from jaxrestore import models
from jaxrestore.errors import InputError
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.resizing import resize_bicubic
from jaxrestore.imaging.transforms import apply_dihedral
from jaxrestore.inference.restorer import Restorer
from jaxrestore.metrics import psnr
from jaxrestore.weights.locate import load_weights
from jaxrestore.weights.serialization import Weights
from tests.helpers import add_noise, make_random_image


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("channels", [None, 1, 2, 3, 4])
def test_call_returns_the_input_shape_and_dtype(tiny_restorer, dtype, channels):
    normalized = (
        make_random_image(7, 9, channels=channels or 1).clip(1) / 255
    )  # No pixel is transparent.
    max_value = 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    image = (normalized * max_value if max_value == 1 else np.rint(normalized * max_value)).astype(
        dtype
    )[..., 0 if channels is None else slice(None)]
    output = tiny_restorer(image)
    assert (output.shape, output.dtype) == (image.shape, image.dtype)
    color = 3 if (channels or 1) > 2 else 1
    expected = tiny_restorer(np.broadcast_to(normalized[..., :color], (7, 9, 3)), clip=False)
    expected = expected if color == 3 else expected.mean(2, keepdims=True)
    np.testing.assert_allclose(
        np.atleast_3d(output)[..., :color] / max_value, expected.clip(0, 1), atol=2e-3
    )
    np.testing.assert_array_equal(
        np.atleast_3d(output)[..., color:], np.atleast_3d(image)[..., color:]
    )


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.full((4, 4, 3), 200.0), "divide by 255"),
        (np.full((4, 4, 3), np.nan), "NaN"),
        (np.zeros((4, 4, 3), np.int64), "uint8, uint16 or floats"),
        (np.zeros((3, 8, 8)), "channels, last"),
        (np.zeros((0, 4)), "expected"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_call_rejects_an_unsupported_array(tiny_restorer, image, message):
    with pytest.raises(InputError, match=message):
        tiny_restorer(image)


def test_call_pads_a_single_pixel_to_a_constant_image(tiny_restorer):
    np.testing.assert_array_equal(
        tiny_restorer(np.uint8([[90]])), tiny_restorer(np.full((2, 2), 90, np.uint8))[:1, :1]
    )


def test_call_rejects_a_non_finite_output(tiny_restorer):
    non_finite = dataclasses.replace(
        tiny_restorer.weights,
        variables=jax.tree.map(lambda x: x * np.nan, tiny_restorer.weights.variables),
    )
    with pytest.raises(InputError, match="not finite"):
        Restorer(non_finite)(make_random_image(7, 9))


def test_ensemble_is_equivariant_to_flips_and_rotations(tiny_restorer):
    image = to_float(make_random_image(8, 10))
    np.testing.assert_allclose(
        tiny_restorer(apply_dihedral(image, 5), ensemble=True),
        apply_dihedral(tiny_restorer(image, ensemble=True), 5),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "color", [(0, 0, 0), (255, 255, 255), (128, 128, 128), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
)
def test_bundled_denoiser_preserves_constant_images(color):
    image = np.full((64, 64, 3), color, np.uint8)
    assert psnr(jaxrestore.load()(image), image) > 42
    assert math.isfinite(jaxrestore.load()(image / 255, clip=False).sum())


@pytest.mark.slow
def test_load_selects_bfloat16_only_for_bundled_models_at_equal_psnr(photo, tiny_restorer):
    default, float32_restorer = jaxrestore.load(), jaxrestore.load(precision="float32")
    dehazer = jaxrestore.load("dehaze")
    faster = jaxscan.bfloat16_is_faster(jax.devices()[0])
    precisions = [
        r.network.compute.precision for r in (default, float32_restorer, tiny_restorer, dehazer)
    ]
    assert precisions == ["bfloat16" if faster else "float32", *["float32"] * 3]
    clean = photo[:128, :128]
    assert psnr(default(add_noise(clean)), clean) == pytest.approx(
        psnr(float32_restorer(add_noise(clean)), clean), abs=0.01
    )
    ramp = np.broadcast_to(np.arange(128, dtype=np.uint16)[:, None] * 50 + 40_000, (128, 128, 3))
    assert (np.diff(default(ramp)[64, 8:-8].astype(int), axis=0) > 0).all()  # No banding.


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("divisor", [1, 8])
def test_strength_blends_toward_the_input(tiny_restorer, dtype, channels, divisor):
    image = make_random_image(8, 8, channels=channels, dtype=dtype) // divisor | 1
    full = tiny_restorer(image)
    assert (full != image).any()
    np.testing.assert_array_equal(tiny_restorer(image, strength=0), image, strict=True)
    np.testing.assert_allclose(
        tiny_restorer([image], strength=0.25)[0], 0.75 * image + full / 4, atol=1
    )


@pytest.mark.parametrize("strength", [-0.1, 1.5, math.nan, "strong"])
def test_call_rejects_an_invalid_strength(tiny_restorer, strength, unchecked_annotations):
    with pytest.raises(InputError, match="strength"):
        tiny_restorer(make_random_image(8, 8), strength=strength)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_zero_strength_and_zeroed_direct_upsampler_equal_bicubic(photo, scale):
    config = models.EAMambaSRConfig(scale=scale, width=8, depths=(1,), upsampler="direct")
    variables = models.build(config).initial_variables(jax.random.key(0))
    image, size = photo[:12, :10], (12 * scale, 10 * scale)
    expected = resize_bicubic(image, *size).clip(0, 1)
    np.testing.assert_allclose(Restorer(Weights(config, variables))(image, strength=0), expected)
    variables["params"]["upsample.0"]["weight"] *= 0
    output = Restorer(Weights(config, variables))(image)
    inner = np.s_[2 * scale : -2 * scale, 2 * scale : -2 * scale]
    np.testing.assert_allclose(output[inner], expected[inner], atol=1e-5)


def test_save_with_half_stores_float16_and_rejects_overflow(tiny_restorer, tmp_path):
    tiny_restorer.weights.save(tmp_path / "half.safetensors", half=True)
    stored = safetensors.numpy.load_file(tmp_path / "half.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {np.dtype(np.float16)}
    for key, tensor in load_weights(tmp_path / "half.safetensors").state_dict().items():
        expected = tiny_restorer.weights.state_dict()[key].astype(np.float16).astype(np.float32)
        np.testing.assert_array_equal(tensor, expected, strict=True)
    huge = jax.tree.map(lambda x: x + 1e5, tiny_restorer.weights.variables)
    with pytest.raises(InputError, match="too large for half"):
        dataclasses.replace(tiny_restorer.weights, variables=huge).save(
            tmp_path / "a.safetensors", True
        )
