import jax
import pytest

from jaxrestore import models
from jaxscan.backends.cpu import pool
from tests.errors import compute_relative_error
from tests.models.helpers import make_random_features, make_random_variables, make_training

CONFIG = models.EAMambaSRConfig(width=8, depths=(2,), scale=2)
IMAGE = make_random_features(1, 8, 8, 3)


def make_gradient_function(remat, spare_bytes=0):
    apply = models.build(CONFIG, models.Compute(remat=remat)).apply
    training = make_training(1, spare_bytes)
    return jax.jit(jax.grad(lambda variables: apply(variables, IMAGE, training).sum()))


@pytest.fixture(scope="module")
def variables():
    return make_random_variables(models.build(CONFIG), IMAGE)


@pytest.fixture(scope="module")
def expected_gradients(variables):
    return jax.device_get(make_gradient_function(remat=False)(variables))


@pytest.mark.parametrize(("spare_bytes", "expected_scan_count"), [(2**29, 4), (2**13, 4), (0, 6)])
@pytest.mark.slow
def test_select_remat_policy_changes_scan_count_but_not_gradients(
    monkeypatch, variables, expected_gradients, spare_bytes, expected_scan_count
):
    """Each of two blocks scans forward and backward, and forward again if nothing is saved."""
    if jax.default_backend() != "cpu":  # noqa: TID251
        pytest.skip("it counts calls of the CPU kernels")
    # Compiling first excludes the kernels' self-checks from the count.
    compute_gradients = make_gradient_function(True, spare_bytes).lower(variables).compile()
    parallel_for, calls = pool.parallel_for, []

    def record_call(*arguments):
        calls.append(arguments)
        parallel_for(*arguments)

    monkeypatch.setattr(pool, "parallel_for", record_call)
    errors = jax.tree.map(compute_relative_error, compute_gradients(variables), expected_gradients)
    assert max(jax.tree.leaves(errors)) <= 1e-5
    assert len(calls) == expected_scan_count
