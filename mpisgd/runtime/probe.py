"""Measurement of the interconnect with the call that a training step makes."""

from time import perf_counter

import numpy as np

from mpisgd.runtime.communicator import Communicator

_TIME_BUDGET = 0.2  # seconds for one message size
_MIN_CALL_COUNT, _MAX_CALL_COUNT = 5, 1000


def time_allreduce(communicator: Communicator, byte_count: int) -> float:
    """Return the median seconds of an int64 Allreduce of `byte_count` bytes, on the slowest rank. Collective."""
    allreduce = communicator.bind_allreduce_sum(np.zeros(max(byte_count // 8, 1), np.int64))

    def measure_median(call_count: int) -> float:
        timestamps = [perf_counter()]
        for _ in range(call_count):
            allreduce()
            timestamps.append(perf_counter())
        return float(communicator.allreduce_max(np.array([np.median(np.diff(timestamps))]))[0])

    allreduce()  # the first call opens the connections
    estimate = max(measure_median(3), _TIME_BUDGET / _MAX_CALL_COUNT)
    return measure_median(max(int(_TIME_BUDGET / estimate), _MIN_CALL_COUNT))
