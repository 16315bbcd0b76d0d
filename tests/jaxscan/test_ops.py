"""Tests of every op in every implementation, against its float64 reference.

This file needs only pytest and chex, so that it also runs on GPU hosts with few packages.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscan
from tests.jaxscan.assertions import (
    ON_GPU,
    OUTPUT_TOLERANCE,
    assert_trees_close,
    assert_vjp_close,
    compute_vjp,
    run_vjp,
    run_vjp_in_float64,
)
from tests.jaxscan.cases import BATCH, CASES, list_implementations


def parametrize_implementations(*selected):
    parameters = [
        pytest.param(case, implementation, id=f"{name}-{implementation}")
        for name, case in CASES.items()
        for implementation in list_implementations(case.op)
        if not selected or implementation in selected
    ]
    return pytest.mark.parametrize(("case", "implementation"), parameters)


for_each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
for_each_implementation = parametrize_implementations()
# "cpu" takes the same path through the dispatcher as "auto".
for_each_dispatch_path = parametrize_implementations("auto", "pallas", "associative")


def get_kernel_implementation(case):
    return case.op.kernels[-1].backend.implementation


def shard_batch(function, case, check_vma):
    """Shards the batched arguments over two devices, if there are two, and replicates the rest."""
    return jax.shard_map(
        function,
        mesh=jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",)),
        in_specs=tuple(jax.P("x") if shape[0] == BATCH else jax.P() for shape in case.shapes),
        out_specs=jax.P("x"),
        check_vma=check_vma,
    )


def test_cases_cover_every_public_op():
    non_ops = {"CannotRunError", "Implementation", "kernels_off", "scans_saveable"}
    non_ops |= {"bfloat16_is_faster", "AttentionParameters", "ChannelMixer", "Dense"}
    non_ops |= {"Norm", "NormLinear"}
    # selective_scan and selective_scan_with_state share one Op.
    assert len(set(jaxscan.__all__) - non_ops) == len({case.op for case in CASES.values()}) + 1


@for_each_implementation
def test_op_matches_reference_outputs_and_gradients(case, implementation):
    arrays, cotangent = case.sample_arguments()
    function = case.bind_implementation(implementation)
    expected = case.compute_expected(arrays, cotangent)
    actual = run_vjp(function, arrays, cotangent)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, (cotangent, tuple(arrays)))
    assert_vjp_close(actual, expected)
    with jax.default_matmul_precision("highest"):  # Without residuals, other code runs.
        assert_trees_close(function(*arrays), expected[0], OUTPUT_TOLERANCE)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    @parameterized.parameters(*CASES)
    def test_op_matches_reference_outputs(self, name):
        case = CASES[name]
        arrays, cotangent = case.sample_arguments()
        function = case.bind_implementation(
            "pallas" if "pallas" in case.op.implementations else "auto"
        )
        with jax.default_matmul_precision("highest"):
            actual = self.variant(lambda *arrays: function(*arrays))(*arrays)
        assert_trees_close(actual, case.compute_expected(arrays, cotangent)[0], OUTPUT_TOLERANCE)


@for_each_implementation
@pytest.mark.slow
def test_op_preserves_bfloat16(case, implementation):
    arrays, cotangent = case.sample_arguments()
    arrays = [x.astype(jnp.bfloat16) for x in arrays]
    output_specs = jax.eval_shape(case.function, *arrays)
    cotangent = jax.tree.map(lambda x, spec: x.astype(spec.dtype), cotangent, output_specs)
    actual = run_vjp(case.bind_implementation(implementation), arrays, cotangent)
    chex.assert_type([jax.tree.leaves(actual)[0], *actual[1]], jnp.bfloat16)
    # The tolerance allows for a few roundings in the projections.
    assert_trees_close(actual, case.compute_expected(arrays, cotangent), 2**-6)


# Compilation dominates the time, so each of the next two tests composes several transformations.


@for_each_dispatch_path
@pytest.mark.slow
def test_op_supports_remat_sliced_inputs_checked_shard_map_and_x64(case, implementation):
    """XLA would pass a slice to a GPU kernel as a misaligned pointer."""
    is_batched = [shape[0] == BATCH for shape in case.shapes]

    def drop_first_sample(arrays):
        return [x[1:] if batched else x for x, batched in zip(arrays, is_batched, strict=True)]

    function = jax.checkpoint(case.bind_implementation(implementation))
    sharded = shard_batch(function, case, check_vma=True)
    arrays, _ = case.sample_arguments(batch=3)
    _, cotangent = case.sample_arguments(batch=2)
    with jax.enable_x64():
        actual = run_vjp(lambda *xs: sharded(*drop_first_sample(xs)), arrays, cotangent)
    chex.assert_type(jax.tree.leaves(actual), jnp.float32)
    outputs, gradients = case.compute_expected(drop_first_sample(arrays), cotangent)
    padded_gradients = tuple(
        np.insert(x, 0, 0, axis=0) if batched else x
        for x, batched in zip(gradients, is_batched, strict=True)
    )
    assert_vjp_close(actual, (outputs, padded_gradients))


@for_each_dispatch_path
@pytest.mark.slow
def test_op_supports_vmap_inside_and_outside_grad_and_unchecked_shard_map(case, implementation):
    grid = (2, 2)  # The sizes of the outer and the inner vmap.
    in_axes = [None if i % 3 == 1 else 0 for i in range(len(case.shapes))]
    samples = [case.sample_arguments(seed=seed) for seed in range(np.prod(grid))]
    for arrays, _ in samples:
        for i, axis in enumerate(in_axes):
            if axis is None:
                arrays[i] = samples[0][0][i]

    def stack_trees(trees):
        return jax.tree.map(lambda *xs: np.reshape(xs, (*grid, *xs[0].shape)), *trees)

    arrays, cotangents = stack_trees(samples)
    arrays = [x[0, 0] if axis is None else x for x, axis in zip(arrays, in_axes, strict=True)]
    sharded = shard_batch(case.bind_implementation(implementation), case, check_vma=False)
    compute_inner_vjp = functools.partial(compute_vjp, jax.vmap(sharded, in_axes))
    actual = jax.jit(jax.vmap(compute_inner_vjp, (in_axes, 0)))(arrays, cotangents)
    outputs, gradients = stack_trees([case.compute_expected(*sample) for sample in samples])
    gradients = tuple(
        x.sum(1) if axis is None else x for x, axis in zip(gradients, in_axes, strict=True)
    )
    assert_vjp_close(actual, (outputs, gradients))


@for_each_case
@pytest.mark.slow
def test_op_computes_float64_with_xla(case):
    arrays, cotangent = case.sample_arguments()
    actual = run_vjp_in_float64(case.function, arrays, cotangent)
    assert_trees_close(actual, case.compute_expected(arrays, cotangent), 1e-12)
    with_kernel = case.bind_implementation(get_kernel_implementation(case))
    with pytest.raises(jaxscan.CannotRunError, match="do not support float64"):
        run_vjp_in_float64(with_kernel, arrays, cotangent)


@for_each_case
def test_kernels_off_allows_forward_mode_and_emits_no_custom_call(case):
    arrays, _ = case.sample_arguments()
    tangents, _ = case.sample_arguments(seed=1)
    with jax.enable_x64():
        arguments = jax.tree.map(np.float64, (arrays, tangents))
        expected = jax.device_get(jax.jit(functools.partial(jax.jvp, case.reference))(*arguments))
    compute_jvp = jax.jit(functools.partial(jax.jvp, case.function))
    with jaxscan.kernels_off(), jax.default_matmul_precision("highest"):
        assert_vjp_close(compute_jvp(arrays, tangents), expected)
        traced = compute_jvp.trace(arrays, tangents)
        lowered = traced.lower(lowering_platforms=("cpu", "cuda", "tpu"))
        with pytest.raises(jaxscan.CannotRunError, match="turned off"):
            case.bind_implementation(get_kernel_implementation(case))(*arrays)
    assert "custom_call" not in lowered.as_text()


@for_each_case
def test_op_uses_xla_on_platform_without_kernels(case):
    traced = jax.jit(functools.partial(compute_vjp, case.function)).trace(*case.sample_arguments())
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@for_each_case
def test_op_supports_empty_batch(case):
    arrays, cotangent = case.sample_arguments(batch=0)
    outputs, gradients = run_vjp(case.function, arrays, cotangent)
    assert jax.tree.map(np.shape, outputs) == jax.tree.map(np.shape, cotangent)
    assert not any(np.any(np.asarray(x)) for x in gradients)


@for_each_case
@pytest.mark.usefixtures("unchecked_annotations")
def test_op_rejects_invalid_arguments(case):
    arrays, _ = case.sample_arguments()
    with pytest.raises(ValueError, match=r"implementation must be one of \('auto'.*got 'triton'"):
        case.bind_implementation("triton")(*arrays)
    with pytest.raises(TypeError, match=r"must be float32, .* got int32"):
        case.function(arrays[0].astype(np.int32), *arrays[1:])
    for i in range(1, len(arrays)):
        with pytest.raises(ValueError, match="must have shape"):
            case.function(*arrays[:i], arrays[i][None], *arrays[i + 1 :])
    if "pallas" in case.op.implementations and not ON_GPU:
        with pytest.raises(
            jaxscan.CannotRunError, match="requires an NVIDIA GPU or interpret=True"
        ):
            case.function(*arrays, implementation="pallas")
