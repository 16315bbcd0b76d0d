"""The thread pool that runs one kernel call on several cores."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numba
import numpy as np
from jaxtyping import Float32

_MAX_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_MIN_ELEMENTS_PER_THREAD = 2**15  # With fewer, waking a thread takes longer than its work.
_executor = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="jaxscan")


def parallel_for(body: Callable[[int, int], None], item_count: int, element_count: int) -> None:
    """Calls `body(begin, end)` in parallel, on disjoint ranges that cover `range(item_count)`.

    `element_count` is the number of values in all items together, and limits the thread count.
    """
    thread_count = max(1, min(_MAX_THREADS, item_count, element_count // _MIN_ELEMENTS_PER_THREAD))
    boundaries = (item_count * i // thread_count for i in range(thread_count + 1))
    caller_range, *worker_ranges = itertools.pairwise(boundaries)
    futures = [_executor.submit(body, begin, end) for begin, end in worker_ranges]
    try:
        body(*caller_range)
    finally:  # XLA frees the buffers when the call returns.
        wait(futures)
    for future in futures:
        future.result()


def parallel_sum(
    body: Callable[[int, int, np.ndarray], None],
    row_count: int,
    element_count: int,
    partial_sums: Float32[np.ndarray, "shards ..."],
) -> None:
    """Zeroes `partial_sums`, and calls `body(begin, end, partial_sums[i])` on each shard of rows.

    The shards do not depend on the thread count, so neither does the result. `element_count` is as
    for `parallel_for`.
    """
    shard_count = len(partial_sums)

    def process_shards(begin: int, end: int) -> None:
        partial_sums[begin:end] = 0
        for shard in range(begin, end):
            first_row = row_count * shard // shard_count
            end_row = row_count * (shard + 1) // shard_count
            body(first_row, end_row, partial_sums[shard])

    parallel_for(process_shards, shard_count, element_count)
