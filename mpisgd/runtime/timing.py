"""A rank's time by phase."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.kernel_cache import KernelCache

STEP_PHASES = ("shuffle", "compute", "communicate", "update")
# `wait` is the part of `communicate` that a rank spends waiting for the slowest one.
PHASES = ("load", "compile", "prepare", *STEP_PHASES, "wait", "full_batch", "evaluate", "checkpoint")


class Timer:
    def __init__(self, start_time: float | None = None) -> None:
        """`start_time` is by `perf_counter`."""
        self.start_time = perf_counter() if start_time is None else start_time
        self.step_count = self.iteration_count = 0  # of SGD, and of the full-batch stage
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._initial_compile_seconds = KernelCache.seconds

    def get_elapsed_seconds(self) -> float:
        return perf_counter() - self.start_time

    @contextmanager
    def measure_phase(self, name: str) -> Iterator[None]:
        """Add the block's time to the phase `name`, less that of compilation and of phases nested in it."""
        start = perf_counter() - self._get_attributed_seconds()
        yield
        self._seconds[name] += perf_counter() - self._get_attributed_seconds() - start

    def _get_attributed_seconds(self) -> float:
        return KernelCache.seconds + sum(self._seconds.values()) - self._seconds["wait"]

    def record_steps(self, timestamps: list[float], communicator: Communicator) -> None:
        """`timestamps` are of the start, and of each step's gradient, Allreduce and update (collective)."""
        compute, communicate, update = np.diff(timestamps).reshape(-1, 3).T
        self.step_count += len(compute)
        wait = communicate - communicator.allreduce_min(communicate.copy())  # the last rank to arrive does not wait
        for name, seconds in {"compute": compute, "communicate": communicate, "update": update, "wait": wait}.items():
            self._seconds[name] += float(seconds.sum())

    def get_seconds(self) -> dict[str, float]:
        compile_seconds = KernelCache.seconds - self._initial_compile_seconds
        return self._seconds | {"compile": compile_seconds, "total": self.get_elapsed_seconds()}
