"""Compares the networks' outputs and gradients with those of the authors' code."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrestore import models
from jaxrestore.errors import InputError
from jaxrestore.losses import L1, Charbonnier
from jaxrestore.models import Compute
from jaxrestore.models.state_dict import to_state_dict
from jaxscan.backends import dispatch
from jaxscan.backends.gpu import launcher
from tests.errors import compute_relative_error
from tests.models.helpers import make_training
from tests.reference_data import (
    load_reference_network,
    load_reference_tensors,
    read_reference_json,
    to_channels_last,
)

CASES = {
    f"{family}/{name}": case
    for family in ("eamamba", "pixmamba")
    for name, case in read_reference_json(f"{family}/cases.json").items()
}
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 5e-5, 2e-3


class CaseResults(NamedTuple):
    loss: Any
    output: Any
    updated_variables: Any
    input_gradient: Any
    parameter_gradients: Any


def load_case_image(name, key):
    return to_channels_last(load_reference_tensors(CASES[name]["file"])[key])


def compute_case_loss(name, output):
    loss = Charbonnier() if CASES[name]["model"] == "pixmamba" else L1()
    return loss(output, load_case_image(name, "target"))


def list_gradient_errors(name, gradients):
    """Returns the relative error of each parameter gradient that exceeds the tolerance."""
    actual = to_state_dict({"params": gradients})
    expected = load_reference_tensors(CASES[name]["param_grads"])
    assert actual.keys() == expected.keys()
    errors = {key: compute_relative_error(actual[key], expected[key]) for key in actual}
    return {key: error for key, error in errors.items() if not error <= GRADIENT_TOLERANCE}


@functools.cache
def run_case(name):
    """Runs the forward and the backward pass of a case, with the default kernels."""
    case = CASES[name]
    has_parameter_gradients = "param_grads" in case
    network, variables = load_reference_network(case, Compute(remat=has_parameter_gradients))
    image = load_case_image(name, "input")
    training = make_training(len(image)) if case.get("mode") == "train" else None

    def compute_loss(image, params):
        output, updated_variables = network.apply(
            variables | {"params": params}, image, training, mutable="batch_stats"
        )
        return compute_case_loss(name, output), (output, updated_variables)

    argnums = (0, 1) if has_parameter_gradients else (0,)
    differentiate = jax.jit(jax.value_and_grad(compute_loss, argnums, has_aux=True))
    # With this limit the pixel branch processes the training case's two samples separately.
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("jaxrestore.models.pixmamba.network._MAX_CHUNK_PIXELS", 512)
        (loss, auxiliary), gradients = jax.device_get(differentiate(image, variables["params"]))
    parameter_gradients = gradients[1] if has_parameter_gradients else None
    return CaseResults(loss, *auxiliary, gradients[0], parameter_gradients)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_network_matches_the_authors_output_and_gradients(name):
    case, results = CASES[name], run_case(name)
    expected_output = load_case_image(name, "output")
    expected_gradient = load_case_image(name, "grad_input")
    assert compute_relative_error(results.output, expected_output) <= OUTPUT_TOLERANCE
    assert results.loss == pytest.approx(case["loss"], rel=1e-5)
    assert compute_relative_error(results.input_gradient, expected_gradient) <= GRADIENT_TOLERANCE
    if "param_grads" in case:
        assert list_gradient_errors(name, results.parameter_gradients) == {}
    if case.get("mode") == "train":
        expected_statistics = load_reference_tensors(case["file"], prefix="stats/")
        for key, value in to_state_dict(results.updated_variables).items():
            assert compute_relative_error(value, expected_statistics[key]) <= OUTPUT_TOLERANCE, key


@pytest.mark.parametrize("name", ["eamamba/mixer_gdfn", "pixmamba/final"])
@pytest.mark.slow
def test_network_without_kernels_supports_jvp_and_lowers_for_every_platform(name):
    network, variables = load_reference_network(CASES[name], Compute(kernels=False))
    image, gradient = load_case_image(name, "input"), run_case(name).input_gradient

    def compute_loss(image):
        output = network.apply(variables, image)
        return compute_case_loss(name, output), output

    @jax.jit
    def differentiate(image, tangent):
        return jax.jvp(compute_loss, (image,), (tangent,), has_aux=True)

    _, derivative, output = differentiate(image, gradient)
    assert compute_relative_error(output, load_case_image(name, "output")) <= OUTPUT_TOLERANCE
    assert derivative == pytest.approx(np.vdot(gradient, gradient), rel=1e-4)
    platforms = "cpu", "cuda", "rocm", "tpu"
    lowered = differentiate.trace(image, gradient).lower(lowering_platforms=platforms)
    assert "custom_call" not in lowered.as_text()


@pytest.mark.slow
def test_eamamba_matches_the_authors_gradients_with_gpu_kernels(monkeypatch):
    """Without a GPU, the kernels are interpreted."""
    launched_programs, run_launch, apply_op = set(), launcher.run_launch, dispatch.apply_op

    def record_launch(launch):
        launched_programs.add(launch.program.__name__)
        return run_launch(launch)

    def apply_op_with_pallas(op, operands, implementation, interpret=False):
        if implementation == "auto" and any(
            kernel.backend.implementation == "pallas"
            and not kernel.get_unsupported_reason(operands)
            for kernel in op.kernels
        ):
            implementation, interpret = "pallas", jax.default_backend() != "gpu"  # noqa: TID251
        return apply_op(op, operands, implementation, interpret)

    name = "eamamba/default"
    network, variables = load_reference_network(CASES[name])
    image = load_case_image(name, "input")
    training = make_training(len(image))

    def compute_loss(params):
        return compute_case_loss(name, network.apply({"params": params}, image, training))

    monkeypatch.setattr(launcher, "run_launch", record_launch)
    monkeypatch.setattr(dispatch, "apply_op", apply_op_with_pallas)
    # A separate context keeps these traces and those of other tests apart in jit's cache.
    with jax.make_user_context()("pallas kernels"):
        loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(variables["params"])
    assert loss == pytest.approx(CASES[name]["loss"], rel=1e-5)
    assert list_gradient_errors(name, gradients) == {}
    assert launched_programs >= {"multi_head_scan_backward", "norm_gradient", "depthwise_gradient"}
    assert launched_programs >= {"norm_linear_backward", "gated_linear_backward"}


@pytest.mark.parametrize("name", ["eamamba/mixer_cca", "eamamba/zorder", "pixmamba/final"])
@pytest.mark.slow
def test_network_keeps_32_bit_types_with_x64_enabled(name):
    with jax.enable_x64():
        network, variables = load_reference_network(CASES[name])
        output = jax.jit(network.apply)(variables, np.float64(load_case_image(name, "input")))
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves((variables, output))} == {4}
    assert compute_relative_error(output, load_case_image(name, "output")) <= OUTPUT_TOLERANCE


@pytest.mark.parametrize("name", ["eamamba/sr_x2", "pixmamba/ablate_b"])
@pytest.mark.slow
def test_network_in_bfloat16_is_close_to_float32(name):
    network, variables = load_reference_network(CASES[name], Compute("bfloat16"))
    output = jax.jit(network.apply)(variables, load_case_image(name, "input"))
    assert output.dtype == jnp.float32
    assert 1e-4 < compute_relative_error(output, load_case_image(name, "output")) < 0.05


@pytest.mark.usefixtures("unchecked_annotations")
def test_network_rejects_a_size_that_is_not_a_multiple():
    with pytest.raises(InputError, match=r"multiples of 8, got \(12, 16\)"):
        models.EAMamba().init(jax.random.key(0), jnp.zeros((1, 12, 16, 3)))
