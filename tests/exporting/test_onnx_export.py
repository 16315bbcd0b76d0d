import collections
import dataclasses
import sys

import jax
import numpy as np
import onnx
import pytest

from jaxrestore import export, models
from jaxrestore.config import load_config
from jaxrestore.errors import InputError
from jaxrestore.exporting.onnx_export import export_onnx
from jaxrestore.inference.restorer import Restorer
from jaxrestore.weights.locate import load_weights
from jaxrestore.weights.serialization import Weights
from tests.exporting.helpers import make_session
from tests.helpers import STORED_DIRECTORY, make_random_image
from tests.models.helpers import make_random_variables
from tests.reference_data import REFERENCE_DIRECTORY

TOLERANCE = 1e-4
TINY_DENOISER = STORED_DIRECTORY / "v1"


def make_images(height, width, count=2, channels=3):
    images = [make_random_image(height, width, seed, channels) for seed in range(count)]
    return np.stack(images) / np.float32(255)


def make_weights(config, scale=1):
    image = np.zeros((1, 8, 8, config.in_channels), np.float32)
    variables = make_random_variables(models.build(config), image)
    return Weights(config, jax.tree.map(lambda x: scale * x, variables))


def make_curve_weights(*curves):
    block = models.Block(curves=curves, directions=1, states=2)
    return make_weights(models.EAMambaConfig(width=4, depths=(0, 1), refinement=0, block=block))


def assert_agrees_with_restorer(model, weights, *batches):
    run_model = make_session(model)
    # The plain XLA implementations compile faster than the kernels.
    restorer = Restorer(weights, models.Compute(scan="reference", remat=False, kernels=False))
    for images in batches:
        expected = restorer(images)
        assert np.mean((expected > 0) & (expected < 1)) > 0.1, "clipping hides the differences"
        actual = run_model(images.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, strict=True)


def get_input_shape(model):
    (value,) = model.graph.input
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


@pytest.fixture(scope="module")
def tiny_denoiser():
    weights = load_weights(TINY_DENOISER)
    return export_onnx(weights), weights


def test_command_writes_a_file_with_dynamic_sizes(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    export.main(["--model", str(TINY_DENOISER), "--output", str(path)])
    assert list(tmp_path.iterdir()) == [path]
    assert "to float32[batch,3,height,width]" in capsys.readouterr().out
    model = onnx.load(path)
    assert get_input_shape(model) == ["batch", 3, "height", "width"]
    assert_agrees_with_restorer(model, load_weights(TINY_DENOISER), make_images(13, 21))


def test_dark_and_gray_images_are_processed_per_sample(tiny_denoiser):
    images = make_images(13, 21, count=4)
    images[1] /= 8
    images[2] = images[2, ..., :1]
    images[3] = 0
    assert_agrees_with_restorer(*tiny_denoiser, images)


def test_gain_of_a_large_image_uses_the_same_subsample(tiny_denoiser):
    images = make_images(5, 523, count=1) / 4
    images[:, :, 1::3] *= 3
    assert_agrees_with_restorer(*tiny_denoiser, images)


def test_graph_uses_fused_operators(tiny_denoiser):
    model, _ = tiny_denoiser
    counts = collections.Counter(node.op_type for node in model.graph.node)
    groups = [a.i for node in model.graph.node for a in node.attribute if a.name == "group"]
    assert (counts["LayerNormalization"], counts["Sqrt"], counts["Scan"]) == (3, 0, 3)
    assert [group for group in groups if group > 1] == [16]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eamamba.pth", "pixmamba.pth"])
def test_checkpoint_of_the_authors_agrees(name):
    weights = load_weights(REFERENCE_DIRECTORY / "checkpoints" / name)
    # Both sizes are padded to the same one, for which the restorer compiles once.
    batches = make_images(13, 5, count=1), make_images(9, 1, count=1)
    assert_agrees_with_restorer(export_onnx(weights), weights, *batches)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["upscale-x4", "dehaze"])
def test_bundled_model_agrees(name):
    weights = dataclasses.replace(load_weights(name), train_image_size=None)
    assert_agrees_with_restorer(export_onnx(weights), weights, make_images(19, 11))


def test_nafnet_agrees_below_its_padding():
    options = {"width": 4, "encoder": [2, 0, 0], "middle": 1, "decoder": [0, 0, 0]}
    weights = make_weights(load_config("nafnet").model.changed(options), scale=0.5)
    batches = make_images(3, 7, count=1), make_images(1, 2, count=1)
    assert_agrees_with_restorer(export_onnx(weights), weights, *batches)


def test_curves_are_computed_from_the_dynamic_size():
    weights = make_curve_weights("zigzag", "zorder", "zorder_colliding")
    assert_agrees_with_restorer(export_onnx(weights), weights, make_images(13, 21))


def test_hilbert_curve_needs_a_fixed_size():
    weights = make_curve_weights("hilbert")
    with pytest.raises(InputError, match="pass --size HEIGHT WIDTH"):
        export_onnx(weights)
    model = export_onnx(weights, (13, 21))
    assert get_input_shape(model) == ["batch", 3, 13, 21]
    assert_agrees_with_restorer(model, weights, make_images(13, 21))


def test_model_with_a_training_size_is_exported_at_that_size():
    weights = load_weights("dehaze")
    size = weights.train_image_size
    assert get_input_shape(export_onnx(weights)) == ["batch", 3, size, size]
    with pytest.raises(InputError, match=f"--size {size} {size}"):
        export_onnx(weights, (size, size + 16))


def test_missing_onnx_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match="`onnx` extra"):
        export.main(["--model", "unused", "--output", str(tmp_path / "model.onnx")])
