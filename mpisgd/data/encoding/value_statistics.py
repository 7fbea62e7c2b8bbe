"""The statistics and the stored entries that numeric and date columns have in common."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from mpisgd.data.encoding.rescaling import Rescaling
from mpisgd.data.encoding.schema import EMPTY, UNUSED, Entry
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import kernel

_BIN_COUNT = 64  # of four float32 exponents each, so that an int64 can hold the sum of 2**36 rows


@kernel
def _add_exactly(bits: np.ndarray, sums: np.ndarray, missing_counts: np.ndarray) -> None:
    """Add float32 (row_count, column_count) as integers, by exponent, so that the row order does not matter."""
    for row in range(len(bits)):
        for column in range(bits.shape[1]):
            pattern = np.int64(bits[row, column])
            is_present = np.int64(pattern & (2**31 - 1) <= 255 << 23)  # without a branch, which missing values defeat
            exponent: Any = (pattern >> 23) & 255
            mantissa = ((pattern & (2**23 - 1)) | (np.int64(exponent > 0) << 23)) * is_present
            exponent = max(exponent, 1)
            sums[column, np.uint64(exponent >> 2)] += (1 + 2 * (pattern >> 63)) * (mantissa << (exponent & 3))
            missing_counts[column] += 1 - is_present


class ValueStatistics:
    """The mean and the missing count of real-valued features, independent of the rank count."""

    def __init__(self, column_count: int) -> None:
        self._sums = np.zeros((column_count, _BIN_COUNT), np.int64)
        self.missing_counts = np.zeros(column_count, np.int64)
        self.present_counts = np.zeros(column_count, np.int64)
        self._rescalings: dict[int, Rescaling] = {}

    def accumulate(self, values: np.ndarray) -> None:
        _add_exactly(values.view(np.int32), self._sums, self.missing_counts)

    def merge_across_ranks(self, global_row_count: int, communicator: Communicator) -> None:
        communicator.allreduce_sum(self._sums)
        self.present_counts = global_row_count - communicator.allreduce_sum(self.missing_counts)

    def rescale_columns(
        self, rescalings: dict[int, Rescaling], blocks: Iterable[np.ndarray], communicator: Communicator
    ) -> None:
        """Recompute the means of the columns in `rescalings` from `blocks` of their float64 values. Collective."""
        self._rescalings, rescaled = rescalings, ValueStatistics(len(rescalings))
        if rescalings:
            with communicator.propagate_errors():
                for block in blocks:
                    columns = map(Rescaling.apply, rescalings.values(), block, strict=True)
                    rescaled.accumulate(np.stack(list(columns), axis=1))
            self._sums[list(rescalings)] = communicator.allreduce_sum(rescaled._sums)

    def serialize_column(self, index: int, kind: str, details: Entry, description: str) -> tuple[Entry, str]:
        """Return the entry and the description of column `index`. `description` has a {} for the rescaling."""
        missing_count = int(self.missing_counts[index])
        if not self.present_counts[index]:
            return {"kind": UNUSED, "why": EMPTY}, "excluded: it is empty"
        total = math.fsum(np.ldexp(self._sums[index].astype(np.float64), 4 * np.arange(_BIN_COUNT) - 150))
        mean = float(np.float32(total / int(self.present_counts[index])))
        entry: Entry = {"kind": kind, "fill": mean, "flag": missing_count > 0, **details}
        if (rescaling := self._rescalings.get(index, Rescaling())) != Rescaling():
            entry["shift"], entry["scale"] = rescaling
        missing = f"; {missing_count:,} missing, set to the mean and flagged" * bool(missing_count)
        return entry, description.format(rescaling.describe()) + missing


def deserialize_rescaling(entry: Entry) -> Rescaling:
    return Rescaling(entry.get("shift", 0.0), entry.get("scale", 1.0))
