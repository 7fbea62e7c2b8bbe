"""An update period per feature, so that a step on wide sparse rows exchanges and updates few weights.

With K steps per epoch, a feature in m of n rows gets u = min(m, max(K sqrt(m / n), sqrt(m))) updates per epoch: the
rule by which the batch size follows the row count. Its period is K / u, rounded down to 2**level.
With the features ordered by level, those that are due at a step are a prefix.
"""

from typing import NamedTuple

import numpy as np

from mpisgd.runtime.jit import kernel


class UpdatePeriods(NamedTuple):
    features: np.ndarray  # (features,) int32, by level and then by index. Those that are never due come last
    level_stops: np.ndarray  # (levels,) int64: features[: level_stops[l]] have a period of at most 2**l

    def get_due_levels(self, steps: np.ndarray, steps_per_epoch: int, last_step: int) -> np.ndarray:
        """Return the highest level that is due at each of `steps`, which count from 0 over the whole run."""
        numbers, max_level = steps % steps_per_epoch + 1, len(self.level_stops) - 1
        levels = np.minimum(np.frexp(numbers & -numbers)[1] - 1, max_level)
        return np.where((numbers == steps_per_epoch) | (steps == last_step), max_level, levels)

    def list_periods(self) -> np.ndarray:
        """Return the period of each of `features[: level_stops[-1]]`."""
        return np.repeat(2.0 ** np.arange(len(self.level_stops)), np.diff(self.level_stops, prepend=0))


def make_unit_periods(feature_count: int) -> UpdatePeriods:
    """Return the periods of the textbook algorithm, which updates every weight at every step."""
    return UpdatePeriods(np.arange(feature_count, dtype=np.int32), np.array([feature_count]))


@kernel
def _sort_by_level(density: np.ndarray, row_count: int, steps_per_epoch: int, level_count: int) -> tuple:
    levels, stops = np.empty(len(density), np.uint8), np.zeros(level_count + 2, np.int64)
    for j in range(len(density)):
        count = np.rint(density[j] * row_count)
        period = max(steps_per_epoch / min(count, max(steps_per_epoch * np.sqrt(density[j]), np.sqrt(count))), 1.0)
        exponent: int = int(np.float64(period).view(np.int64) >> 52) - 1023
        levels[j] = min(exponent, level_count - 1) if density[j] else level_count
        stops[levels[j] + 1] += 1
    for level in range(level_count):
        stops[level + 1] += stops[level]
    features = np.empty(len(density), np.int32)
    for j in range(len(density)):
        features[stops[levels[j]]] = j
        stops[levels[j]] += 1
    return features, stops[:level_count]


def compute_update_periods(density: np.ndarray, row_count: int, steps_per_epoch: int) -> UpdatePeriods:
    """`density` (features,) is the fraction of all ranks' `row_count` rows that store each feature."""
    return UpdatePeriods(*_sort_by_level(density, row_count, steps_per_epoch, (steps_per_epoch - 1).bit_length() + 1))
