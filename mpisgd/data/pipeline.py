"""An ordered parallel map, with which a rank's threads parse and convert blocks of rows."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from itertools import islice
from threading import Semaphore
lazy from concurrent.futures import Future, wait

from mpisgd.runtime.threads import get_thread_pool

_MAX_THREAD_COUNT = 4  # the consuming thread does a fifth to a third of the work, so more would only take memory
_MAX_PENDING_BYTES = 2**27


def limit_thread_count(thread_count: int, item_bytes: int) -> int:
    """Return up to `thread_count`, such that the pending items, which need `item_bytes` each, take bounded memory."""
    return max(1, min(thread_count, _MAX_PENDING_BYTES // max(item_bytes, 1)))


def map_ordered[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Iterator[R]:
    """Yield what `map(function, items)` yields, errors included, with up to `thread_count` calls running at once.

    `items` is consumed in the calling thread, at most thread_count + 2 items ahead. The first item is processed
    there too, so that a small input starts no thread.
    """
    items, thread_count = iter(items), min(thread_count, _MAX_THREAD_COUNT)
    yield from map(function, items if thread_count == 1 else islice(items, 1))
    running, pending = Semaphore(thread_count), deque["Future[R]"]()

    def call_function(item: T) -> R:
        with running:
            return function(item)

    try:
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception:
                yield from (future.result() for future in pending)  # an earlier item's error takes precedence
                raise
            pending.append(get_thread_pool(os.getpid()).submit(copy_context().run, call_function, item))
            if len(pending) >= thread_count + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if pending:
            wait(pending)
