import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrestore import models
from jaxrestore.errors import InputError
from jaxrestore.models import scan_orders
from jaxrestore.weights.torch_import import convert_torch_config
from tests.reference_data import read_reference_json

REFERENCE_ORDERS = read_reference_json("scan_orders.json")
"""The authors' permutations, by scan_type, scan_count and size."""


def compute_first_permutation(curve, height, width):
    orders = jax.jit(lambda: scan_orders.make_scan_orders([curve], [0], height, width))()
    (permutation,) = orders.permutation.tolist()
    return permutation


def make_block_config(scan_type, scan_count):
    arguments = read_reference_json("eamamba/cases.json")["default"]["args"]
    arguments["mamba_cfg"] |= {
        "scan_type": None if scan_type == "none" else scan_type,
        "scan_count": scan_count,
    }
    return convert_torch_config("eamamba", arguments).block


@pytest.mark.parametrize("scan_type", REFERENCE_ORDERS)
@pytest.mark.slow
def test_make_scan_orders_matches_the_authors(scan_type):
    expected = REFERENCE_ORDERS[scan_type]

    @jax.jit  # One program, in which the scan counts share each curve.
    def make_all_orders():
        orders = {}
        for scan_count, by_size in expected.items():
            block = make_block_config(scan_type, int(scan_count))
            for size in by_size:
                (orders[scan_count, size],) = block.make_shared_inputs(*map(int, size.split("x")))
        return orders

    for (scan_count, size), (permutation, inverse) in jax.device_get(make_all_orders()).items():
        assert permutation.tolist() == expected[scan_count][size]
        np.testing.assert_array_equal(inverse, np.argsort(permutation))


def test_zorder_follows_mortons_curve():
    height, width = 70, 300

    def compute_morton_index(pixel_index):
        row, column = divmod(pixel_index, width)
        bit_pairs = zip(f"{row:09b}", f"{column:09b}", strict=True)
        return int("".join(row_bit + column_bit for row_bit, column_bit in bit_pairs), 2)

    expected = sorted(range(height * width), key=compute_morton_index)
    assert compute_first_permutation("zorder", height, width) == expected


def test_curve_registers_a_scan_order_by_function_name(monkeypatch):
    monkeypatch.setattr(scan_orders, "_CURVES", dict(scan_orders._CURVES))

    @models.curve
    def snake(rows, columns):
        return rows * columns.shape[1] + jnp.where(rows % 2, columns[:, ::-1], columns)

    assert compute_first_permutation("snake", 2, 3) == [0, 1, 2, 5, 4, 3]
    with pytest.raises(InputError, match=r"no scan order 'snail'.*snake.*--plugin"):
        compute_first_permutation("snail", 2, 3)
