"""Threads within a rank: how many it may use, and a pool for kernels, which release the GIL."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
lazy from threadpoolctl import ThreadpoolController

from mpisgd.runtime.communicator import Communicator, load_mpi, partition_evenly
from mpisgd.runtime.launcher import is_pool_worker

THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")
_MIN_WORK_PER_THREAD = 2**18  # multiplications, below which waking a thread costs more than it saves


def get_usable_cores() -> set[int]:
    """Return the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    return len(get_usable_cores())


def resolve_thread_count(requested: int | None, communicator: Communicator) -> int:
    """Return `requested`, or else the environment's limit, or else this rank's part of its cores (collective)."""
    host_affinities = communicator.allgather_on_host(get_usable_cores())
    limits = [int(value) for name in THREAD_VARIABLES if (value := os.environ.get(name, "")).isdigit()]
    if limit := requested or min(filter(None, limits), default=0):
        return limit
    if is_pool_worker():
        return 1  # the pool's other workers have the other cores
    if communicator.comm is not None and communicator.size < load_mpi().COMM_WORLD.size:
        return 1  # the cores of the ranks outside the communicator are unknown
    return max(1, min(count_usable_cores(), len(set().union(*host_affinities)) // len(host_affinities)))


@cache
def get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of a process: a forked child needs its own. It starts a thread only when none is idle."""
    return ThreadPoolExecutor(max_workers=4096, thread_name_prefix="mpisgd")


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function(item)` for each item, all run at once: the first in this thread, each other in its own."""
    items = list(items)
    futures = [get_thread_pool(os.getpid()).submit(function, item) for item in items[1:]]
    return [*map(function, items[:1]), *(future.result() for future in futures)]


def count_useful_threads(thread_count: int, work: float) -> int:
    """Return how many of `thread_count` threads pay for `work` multiplications."""
    return max(1, min(thread_count, int(work // _MIN_WORK_PER_THREAD)))


def map_partitions[R](function: Callable[[slice], R], item_count: int, thread_count: int, work: float) -> list[R]:
    """Return `function(part)` for consecutive parts of range(item_count), one for each thread that pays for `work`."""
    part_count = count_useful_threads(thread_count, work)
    if part_count == 1:
        return [function(slice(0, item_count))]
    parts = (slice(*partition_evenly(item_count, index, part_count)) for index in range(part_count))
    return map_in_threads(function, parts)


def apply_to_tiles(function: Callable[[slice], object], item_count: int, tile_size: int, thread_count: int) -> None:
    """Call `function` on each `tile_size` items of range(item_count). NumPy's temporaries then stay in the cache."""
    error_state = np.geterr()  # it is per thread

    def apply_to_partition(part: slice) -> None:
        with np.errstate(**error_state):
            for start in range(part.start, part.stop, tile_size):
                function(slice(start, min(start + tile_size, part.stop)))

    map_partitions(apply_to_partition, item_count, thread_count, item_count / tile_size * _MIN_WORK_PER_THREAD)


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads(thread_count: int) -> AbstractContextManager:
    """Return a context in which NumPy's BLAS uses `thread_count` threads."""
    return _get_blas_controller().limit(limits=thread_count)
