"""Registers the scan's CPU kernels as FFI targets. Importing this module imports numba."""

from collections.abc import Callable

import numpy as np

from jaxscan.backends.cpu import ffi, pool
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.scan.cpu import narrow, recurrence, wide


def _register_kernel(name: str, kernel: Callable[..., None], unbatched_count: int) -> str:
    """Registers a target that runs `kernel` in parallel over the samples and the groups.

    The first `unbatched_count` arrays have the group as their first axis, and the others the batch.
    """

    def run_kernel(*arrays: np.ndarray) -> None:
        unbatched, batched = arrays[:unbatched_count], arrays[unbatched_count:]
        groups, batch = len(unbatched[0]), len(batched[0])

        def process_sequences(begin: int, end: int) -> None:
            for sample in range(begin // groups, ceil_div(end, groups)):
                begin_group = max(begin - sample * groups, 0)
                end_group = min(end - sample * groups, groups)
                kernel(begin_group, end_group, *unbatched, *(x[sample] for x in batched))

        pool.parallel_for(process_sequences, batch * groups, batched[0].size)

    return ffi.register_target(f"jaxscan_{name}", run_kernel)


TARGETS = {
    name: _register_kernel(name, kernel, unbatched_count)
    for name, kernel, unbatched_count in (
        ("forward", recurrence.forward, 1),
        ("backward", recurrence.backward, 1),
        ("narrow_forward", narrow.forward, 4),
        ("narrow_backward", narrow.backward, 4),
        ("wide_forward", wide.forward, 5),
        ("wide_backward", wide.backward, 6),
    )
}
