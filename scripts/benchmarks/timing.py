"""The number of repetitions of a timing, and their summary."""

from collections.abc import Callable, Iterable
from statistics import median
from time import perf_counter
from typing import Any

Measurement = dict[str, Any]  # one contender's result: "seconds" and details, or a "note" on why there is no time
Measurements = dict[str, Measurement]  # of one workload, by contender

_SINGLE_RUN_SECONDS = 2.0  # a longer run is not repeated
_MIN_RUN_COUNT, _MAX_RUN_COUNT, _MIN_TOTAL_SECONDS = 3, 9, 0.5


def time_call(function: Callable[[], object]) -> float:
    start_time = perf_counter()
    function()
    return perf_counter() - start_time


def summarize_runs(runs: list[float]) -> Measurement:
    return {"seconds": median(runs), "runs": runs}


def repeat_timing(time_run: Callable[[], float]) -> Measurement:
    """Return the median of several runs. Their count depends only on their times, so all ranks agree on it."""
    runs = [time_run()]
    while runs[0] < _SINGLE_RUN_SECONDS:
        if len(runs) >= (_MIN_RUN_COUNT if sum(runs) > _MIN_TOTAL_SECONDS else _MAX_RUN_COUNT):
            break
        runs.append(time_run())
    return summarize_runs(runs)


def select_fastest(measurements: Iterable[Measurement]) -> Measurement:
    return min(measurements, key=lambda measurement: measurement.get("seconds", float("inf")))
