"""Tests of `selective_scan` beyond those of every op: Mamba's results, extreme inputs and state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxscan import selective_scan, selective_scan_with_state
from jaxscan.ops.scan.selective import SELECTIVE_SCAN
from tests.errors import compute_relative_error
from tests.jaxscan import cases
from tests.jaxscan.assertions import assert_vjp_close, compute_vjp, run_vjp, run_vjp_in_float64
from tests.reference_data import load_reference_tensors, read_reference_json

INPUT_NAMES = ("u", "delta", "A", "B", "C", "D", "delta_bias")
IMPLEMENTATIONS = cases.list_implementations(SELECTIVE_SCAN)
DELTA_OFFSETS = {"typical": -3, "tiny dt": -12, "slow decay": -5, "huge and tiny dt": 0}

for_each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def has_state(arrays):
    return len(arrays) > len(INPUT_NAMES)


def apply_scan(implementation, *arrays):
    function = cases.apply_scan_with_state if has_state(arrays) else cases.apply_scan
    return function(*arrays, **cases.make_options(implementation))


@functools.partial(jax.jit, static_argnums=0)
def run_scan_vjp(implementation, arrays, cotangent):
    return compute_vjp(functools.partial(apply_scan, implementation), arrays, cotangent)


def compute_expected(arrays, cotangent):
    """Runs the reference with a state, so that scans with and without one share a program."""
    if has_state(arrays):
        return run_vjp_in_float64(cases.scan_with_state_ref, arrays, cotangent)
    zeros = np.zeros((len(cotangent), *arrays[2].shape))
    (y, _), gradients = compute_expected([*arrays, zeros], (cotangent, zeros))
    return y, gradients[:-1]


def sample_inputs(batch, length, groups, group_channels, d_state, regime="typical"):
    """Returns the arrays of INPUT_NAMES and dy. `regime` is a key of DELTA_OFFSETS."""
    rng = np.random.default_rng(0)
    channels = groups * group_channels
    u, delta, dy = rng.standard_normal((3, batch, length, channels), np.float32)
    B, C = rng.standard_normal((2, batch, length, groups, d_state), np.float32)
    A = -rng.uniform(0.5, 16, (channels, d_state)).astype(np.float32)
    D, delta_bias = rng.standard_normal((2, channels), np.float32)
    delta += np.float32(DELTA_OFFSETS[regime])
    if regime == "huge and tiny dt":
        delta += rng.choice(np.float32([-14, -3, 60]), delta.shape)
    if regime == "slow decay":
        A /= 100
    if regime == "tiny dt":  # The skip connection would dominate y.
        D *= 0
    return [u, delta, A, B, C, D, delta_bias], dy


def add_state(arrays, dy):
    shape = (2, len(dy), *arrays[2].shape)
    state, dlast_state = np.random.default_rng(1).standard_normal(shape, np.float32)
    return [*arrays, state], (dy, dlast_state)


@pytest.mark.parametrize("name", read_reference_json("scan/cases.json"))
@for_each_implementation
def test_selective_scan_matches_mamba_ssm(implementation, name):
    tensors = {
        key: np.moveaxis(x, -1, 1) if x.ndim > 2 else x
        for key, x in load_reference_tensors(f"scan/{name}.safetensors").items()
    }
    arrays = [tensors[key].astype(np.float32) for key in INPUT_NAMES]
    actual = run_scan_vjp(implementation, arrays, tensors["grad_y"].astype(np.float32))
    assert_vjp_close(actual, (tensors["y"], tuple(tensors[f"grad_{key}"] for key in INPUT_NAMES)))


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize(
    "problem",
    [
        (1, 1, 1, 1, 1),
        (2, 37, 1, 5, 12, "huge and tiny dt"),
        (1, 131, 2, 2, 3, "tiny dt"),
        (1, 4099, 1, 2, 2, "slow decay"),
        (1, 3, 1, 1, 256),
        (1, 19, 1, 2, 17),
    ],
    ids=str,
)
@pytest.mark.slow
def test_selective_scan_matches_reference_on_extreme_inputs(problem, with_state):
    arguments = sample_inputs(*problem)
    arguments = add_state(*arguments) if with_state else arguments
    expected = compute_expected(*arguments)
    for implementation in IMPLEMENTATIONS:
        assert_vjp_close(run_scan_vjp(implementation, *arguments), expected)


@settings(max_examples=10)
@given(
    st.tuples(*(st.integers(1, limit) for limit in (3, 700, 2, 80, 20))),
    st.sampled_from(list(DELTA_OFFSETS)),
    st.booleans(),
)
@pytest.mark.slow
def test_selective_scan_matches_reference_for_any_shape(sizes, regime, with_state):
    arguments = sample_inputs(*sizes, regime)
    arguments = add_state(*arguments) if with_state else arguments
    expected = compute_expected(*arguments)
    for implementation in ("associative", "auto", "pallas"):
        assert_vjp_close(run_scan_vjp(implementation, *arguments), expected)


@for_each_implementation
@pytest.mark.slow
def test_selective_scan_with_state_continues_sequence(implementation):
    arrays, dy = sample_inputs(2, 11, 2, 3, 18, "slow decay")

    def scan_in_segments(*arrays):
        outputs, state = [], None
        for start, end in (0, 9), (9, 9), (9, 10), (10, 11):  # A prompt, nothing, and two tokens.
            segment = (x[:, start:end] if x.ndim > 2 else x for x in arrays)
            y, state = apply_scan(implementation, *segment, state)
            assert (state.shape, state.dtype) == ((2, 6, 18), np.float32)
            outputs.append(y)
        return jnp.concatenate(outputs, 1)

    assert_vjp_close(run_vjp(scan_in_segments, arrays, dy), compute_expected(arrays, dy))


def test_selective_scan_with_state_returns_mamba_hidden_state():
    ones = np.ones((1, 2, 1), np.float32)
    arrays = ones, ones, np.float32([[-np.log(2)]]), ones[..., None], 10 * ones[..., None]
    y, last_state = selective_scan_with_state(*arrays, initial_state=np.float32([[[8]]]))
    np.testing.assert_allclose([*np.ravel(y), last_state.item()], [50, 35, 3.5], rtol=1e-6)


def apply_scan_without_softplus(u, delta, A, B, C, delta_bias, implementation="reference"):
    options = cases.make_options(implementation)
    return selective_scan_with_state(u, delta, A, B, C, delta_bias=delta_bias, **options)


@for_each_implementation
def test_selective_scan_masks_padding_tokens_without_softplus(implementation):
    """An unmasked padding token would have dt = delta_bias, and this bias overflows the decay.

    It would also pass the last state's gradient to the bias.
    """
    (u, delta, A, B, C, *_), _ = sample_inputs(1, 11, 1, 2, 2)
    arrays = u, np.exp(delta) + 200, A, B, C, np.float32([-200, -200])
    cotangent = np.ones_like(u), np.ones((1, 2, 2), np.float32)
    expected = run_vjp_in_float64(apply_scan_without_softplus, arrays, cotangent)
    function = functools.partial(apply_scan_without_softplus, implementation=implementation)
    assert_vjp_close(run_vjp(function, arrays, cotangent), expected)


@for_each_implementation
def test_selective_scan_confines_nan_to_its_sample(implementation):
    arrays, _ = sample_inputs(3, 20, 1, 1, 2)
    expected = np.array(apply_scan(implementation, *arrays))
    u, delta, *_ = arrays
    u[1, 4], delta[1, 9] = np.inf, np.nan
    y = np.asarray(apply_scan(implementation, *arrays))
    assert not np.isfinite(y[1]).all()
    np.testing.assert_array_equal(y[::2], expected[::2])


@for_each_implementation
def test_selective_scan_keeps_float32_state_for_bfloat16_inputs(implementation):
    arguments = sample_inputs(1, 300, 1, 2, 2, "slow decay")
    arguments = jax.tree.map(lambda x: x.astype(jnp.bfloat16), arguments)
    actual = jax.tree.leaves(run_scan_vjp(implementation, *arguments))
    for x, expected in zip(actual, jax.tree.leaves(compute_expected(*arguments)), strict=True):
        assert x.dtype == jnp.bfloat16
        assert compute_relative_error(x, expected) < 2**-8  # One rounding of the result.


def test_selective_scan_defaults_to_no_skip_bias_or_softplus():
    ones = np.ones((1, 3, 1), np.float32)
    y = selective_scan(ones, ones, np.float32([[-np.log(2)]]), ones[..., None], ones[..., None])
    np.testing.assert_allclose(np.ravel(y), [1, 1.5, 1.75], rtol=1e-6)


@pytest.mark.parametrize(("index", "name"), list(enumerate((*INPUT_NAMES, "initial_state"))))
@pytest.mark.usefixtures("unchecked_annotations")
def test_selective_scan_names_argument_with_wrong_shape(index, name):
    arrays, _ = add_state(*sample_inputs(1, 5, 2, 2, 3))
    arrays[index] = arrays[index][None] if name == "u" else np.concatenate([arrays[index]] * 2)
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        apply_scan("auto", *arrays)


def test_selective_scan_rejects_too_many_states():
    with pytest.raises(ValueError, match="A must have 1 to 256 states"):
        apply_scan("auto", *sample_inputs(1, 5, 1, 1, 257)[0])


def test_selective_scan_rejects_groups_that_do_not_divide_channels():
    (u, delta, A, *_), _ = sample_inputs(1, 5, 2, 2, 3)
    B = np.zeros((1, 5, 3, 3), np.float32)
    with pytest.raises(ValueError, match="group count of B must divide the 4 channels, got 3"):
        selective_scan(u, delta, A, B, B)


def test_associative_scan_bounds_temporary_memory():
    arrays, dy = sample_inputs(1, 16384, 8, 8, 16)
    memory = run_scan_vjp.lower("associative", arrays, dy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.argument_size_in_bytes
