"""Choosing the shift and scale with which a real-valued column survives rounding to float32.

The choice depends on the column's set of distinct values, so that neither the row order, nor the rank count, nor
a sentinel value that fills many rows affects it.
"""

import math
from typing import NamedTuple

import numpy as np

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import kernel

MAX_FLOAT32 = float(np.finfo(np.float32).max)
_BUCKET_BITS = 5
_EMPTY = np.uint64(2**64 - 1)
_MULTIPLIER = 0x9E3779B97F4A7C15
_MAX_OFFSET_RATIO = 2**12  # of center to spread: beyond it, float32 resolves the spread to under 12 bits
_MAX_LARGE_OFFSET_RATIO = 2**4  # the same where float32 also drops whole units, as of a Unix time
_MAX_EXPONENT = 12  # a spread between 1e-12 and 1e12 is not scaled
_MAX_SCALED_VALUE = 1e24  # scaling up keeps outliers within the range that training accepts


class Rescaling(NamedTuple):
    """A feature is (value - shift) / scale."""

    shift: float = 0.0
    scale: float = 1.0

    def apply(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return ((values - self.shift) / self.scale).astype(np.float32)

    def describe(self) -> str:
        return f", minus {self.shift:.17g}" * bool(self.shift) + f", divided by {self.scale:g}" * (self.scale != 1)


@kernel
def _update_sample(values: np.ndarray, hashes: np.ndarray, bounds: np.ndarray) -> None:
    """Keep each column's least hash per bucket, its minimum and its negated maximum. The hash is invertible."""
    for column in range(len(values)):
        bits, minimum, maximum = values[column].view(np.uint64), bounds[column, 0], -bounds[column, 1]
        for row in range(len(bits)):
            value = values[column, row]
            minimum, maximum = value if value < minimum else minimum, value if value > maximum else maximum
            key = (bits[row] ^ (bits[row] >> np.uint64(32))) * np.uint64(_MULTIPLIER)
            bucket = key >> np.uint64(64 - _BUCKET_BITS)
            if key < hashes[column, bucket] and not np.isnan(value):
                hashes[column, bucket] = key
        bounds[column, 0], bounds[column, 1] = minimum, -maximum


def _round_to_power_of_ten(value: float) -> float:
    return float(f"1e{max(math.floor(math.log10(value)), -307)}")


class DistinctSample:
    """A random sample of up to 32 distinct values per column, and each column's range."""

    def __init__(self, column_count: int) -> None:
        self._hashes = np.full((column_count, 2**_BUCKET_BITS), _EMPTY)
        self._bounds = np.full((column_count, 2), np.inf)

    def accumulate(self, values: np.ndarray) -> None:
        """Add float64 (column_count, row_count) `values`, in which NaN is missing."""
        _update_sample(values, self._hashes, self._bounds)

    def merge_across_ranks(self, communicator: Communicator) -> None:
        # As int64 in the same order, because some MPI libraries compare unsigned integers as signed ones.
        sign = np.uint64(2**63)
        self._hashes = communicator.allreduce_min((self._hashes ^ sign).view(np.int64)).view(np.uint64) ^ sign
        communicator.allreduce_min(self._bounds)

    @property
    def bounds(self) -> np.ndarray:
        """(column_count, 2) minima and maxima; (inf, -inf) for an empty column."""
        return self._bounds * [1, -1]

    def choose_rescalings(self, resolution: float = 1.0) -> list[Rescaling]:
        """Return each column's rescaling. `resolution` is the least unit that is worth preserving."""
        keys = self._hashes * np.uint64(pow(_MULTIPLIER, -1, 2**64))
        sample = np.where(self._hashes == _EMPTY, np.nan, (keys ^ (keys >> np.uint64(32))).view(np.float64))
        sample = np.sort(np.hstack([sample, np.where(np.isinf(self._bounds), np.nan, self.bounds)]), axis=1)
        sample[:, 1:][sample[:, 1:] == sample[:, :-1]] = np.nan
        centers = _select_medians(sample)
        with np.errstate(over="ignore"):
            deviations = np.minimum(abs(sample - centers[:, None]), np.finfo(float).max)
        spreads = _select_medians(np.where(deviations > 0, deviations, np.nan))
        has_rounding = (np.nan_to_num(sample) != np.nan_to_num(Rescaling().apply(sample))).any(axis=1)
        rescalings = []
        for center, spread, is_rounded, bounds in zip(
            centers.tolist(), spreads.tolist(), has_rounding.tolist(), self.bounds.tolist(), strict=True
        ):
            is_large = is_rounded and abs(center) > 2**24 * resolution
            shift, scale = 0.0, 1.0
            if spread and abs(center) / spread > (_MAX_LARGE_OFFSET_RATIO if is_large else _MAX_OFFSET_RATIO):
                shift = round(center, -math.floor(math.log10(spread)))
            if (magnitude := spread or abs(center)) and abs(math.log10(magnitude)) > _MAX_EXPONENT:
                min_scale = min(1.0, max(abs(bound - shift) for bound in bounds) / _MAX_SCALED_VALUE * 10)
                scale = _round_to_power_of_ten(max(magnitude, min_scale))
            rescalings.append(Rescaling(shift, scale))
        return rescalings


def _select_medians(rows: np.ndarray) -> np.ndarray:
    """Return the lower median of each row without its NaNs; 0 if it has nothing else."""
    middle = np.maximum(np.count_nonzero(~np.isnan(rows), axis=1) - 1, 0) // 2
    return np.nan_to_num(np.sort(rows, axis=1)[np.arange(len(rows)), middle])
