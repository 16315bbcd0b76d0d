import jax
import numpy as np
import pytest

from jaxrestore import models
from tests.errors import compute_relative_error
from tests.models.helpers import make_random_features, make_random_variables


@pytest.mark.slow
def test_scan_feature_map_preserves_channel_order_with_unequal_heads():
    """With B = C = 0 the scan is the identity, whatever the number of heads."""
    x = make_random_features(1, 6, 4, 16)

    def apply_with_and_without_state(curves):
        block = models.Block(curves=curves).build(models.Compute())
        variables = make_random_variables(block, x)
        stateless_variables = jax.tree.map_with_path(
            lambda path, value: value * (path[-1].key != "x_proj_weight"), variables
        )
        apply = jax.jit(block.apply)
        return apply(variables, x), apply(stateless_variables, x)

    output, stateless_output = apply_with_and_without_state(("diagonal", "hilbert", "2d"))
    _, expected = apply_with_and_without_state(("2d",))
    np.testing.assert_allclose(stateless_output, expected, atol=1e-6)
    assert compute_relative_error(output, stateless_output) > 1e-5
