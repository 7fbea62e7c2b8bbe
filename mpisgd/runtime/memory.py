"""Aligned buffers, and memory checks that reject a job before the OOM killer would terminate it."""

import math
import mmap
import os
import resource
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros that are aligned to a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + size].view(dtype).reshape(shape)


def is_mapped(array: Any) -> bool:
    """Return whether `array` is a view of a memory-mapped file, and so need not fit in memory."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return isinstance(array, mmap.mmap)


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"


def get_peak_memory() -> int:
    """Return this process's peak resident set size in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def get_host_memory() -> int:
    """Return the bytes that the job may use on this host: its RAM, or the limit of a cgroup such as Slurm's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
            for directory in (Path(group), *Path(group).parents) if name else ():
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(Path(f"/sys/fs/cgroup/{controller}{directory}/{name}").read_text()))
    return min(limits)


def _get_ulimit_headroom() -> float:
    """Return the bytes that this process can still allocate under `ulimit -v` and `ulimit -d`."""
    headroom = math.inf
    for limit_id, statm_field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(limit_id)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError):
                limit -= int(Path("/proc/self/statm").read_text().split()[statm_field]) * mmap.PAGESIZE
            headroom = min(headroom, limit)
    return headroom


def require_memory(byte_count: float, description: str, hint: str, communicator: Communicator) -> None:
    """Raise on every rank if any host cannot hold `byte_count` bytes for each of its ranks. Collective."""
    rank_count = communicator.count_ranks_on_host()
    with communicator.propagate_errors():
        if byte_count * rank_count > (limit := get_host_memory()):
            raise InputError(
                f"{description} would take {format_bytes(byte_count)} per rank, and this host has "
                f"{format_bytes(limit)} for {rank_count} rank{'s' * (rank_count > 1)}. {hint}"
            )
        if byte_count > (headroom := _get_ulimit_headroom()):
            raise InputError(
                f"{description} would take {format_bytes(byte_count)} per rank, and `ulimit` leaves this process "
                f"{format_bytes(headroom)}. Raise `ulimit -v` and `ulimit -d`. {hint}"
            )
