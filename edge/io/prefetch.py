"""A parallel `map` for functions that release the GIL, as those of OpenCV and numpy do."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")

_PREFETCH_PER_THREAD = 2


def map_with_prefetch(
    function: Callable[[Item], Output], items: Iterable[Item], max_threads: int = 16
) -> Generator[Output, None, None]:
    """Yield `function(item)` in order, computing a bounded number of items ahead.

    No call is still running once the generator has raised or been closed.
    """
    thread_count = min(len(os.sched_getaffinity(0)), max_threads)
    if thread_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Output]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _PREFETCH_PER_THREAD * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
