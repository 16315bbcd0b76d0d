"""Asserts that the CPU kernels are correct. Run it with NUMBA_CPU_NAME=generic."""

import jax

import jaxscan
from jaxscan.backends import selfcheck
from jaxscan.ops.per_pixel.api import PER_PIXEL
from tests.jaxscan.assertions import assert_vjp_close, run_vjp
from tests.jaxscan.cases import CASES


def main():
    device = jax.devices()[0]
    assert not jaxscan.bfloat16_is_faster(device)
    for kernel in PER_PIXEL.kernels:
        problem = kernel.make_test_problem(None)
        assert selfcheck.verify_kernel(PER_PIXEL, *problem, device, with_gradients=False) is None
    case = CASES["wide heads"]
    arguments = case.sample_arguments()
    actual = run_vjp(case.bind_implementation("cpu"), *arguments)
    assert_vjp_close(actual, case.compute_expected(*arguments))


if __name__ == "__main__":
    main()
