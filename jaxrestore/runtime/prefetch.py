"""Overlaps a slow producer, such as an image decoder, with the consumer of its results."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], depth: int = 1
) -> Iterator[R]:
    """Yields `function(item)` for each of `items` in order, computed in `depth` threads.

    At most `depth` results are computed in advance, which bounds the memory. An exception from
    `function` is raised when its result is due.
    """
    pending: collections.deque[Future[R]] = collections.deque()
    executor = ThreadPoolExecutor(depth)
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
