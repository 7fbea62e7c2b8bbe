"""Counting the cells whose level a stored encoding lacks. Such a cell sets none of its column's features."""

from threading import Lock

import numpy as np

from mpisgd.data.encoding.schema import Column
from mpisgd.data.encoding.table import Batch
from mpisgd.data.labels import format_excerpt
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator

_MIN_MISMATCH_COUNT = 20  # fewer cells may all be new by chance, as when one row is scored


class UnseenLevels:
    def __init__(self, columns: list[Column]) -> None:
        self._names = {column.index: column.name for column in columns}
        self._counts = np.zeros((2, max(self._names, default=0) + 1), np.int64)  # of present and of unseen cells
        self._examples: dict[int, str] = {}
        self._lock = Lock()

    def accumulate(self, columns: list[Column], batch: Batch, is_present: np.ndarray, is_unseen: np.ndarray) -> None:
        """Add a batch, given masks (len(columns), row_count). It may be called from several threads."""
        counts = np.array([[np.count_nonzero(row) for row in mask] for mask in (is_present, is_unseen)])
        with self._lock:
            self._counts[:, [column.index for column in columns]] += counts
            for position in np.flatnonzero(counts[1]):
                if (index := columns[position].index) not in self._examples:
                    self._examples[index] = batch.get_cell(index, int(is_unseen[position].argmax()))

    def check_counts(self, source: str, communicator: Communicator) -> list[str]:
        """Return a note per column with unseen levels, or raise InputError if it has no other. Collective."""
        present_counts, unseen_counts = communicator.allreduce_sum(self._counts.copy()).tolist()
        examples = dict(item for part in reversed(communicator.allgather(self._examples)) for item in part.items())
        notes = []
        for index, text in sorted(examples.items()):
            name, count, example = self._names[index], unseen_counts[index], format_excerpt(text)
            if count == present_counts[index] >= _MIN_MISMATCH_COUNT:
                raise InputError(
                    f"{source}: none of the {count:,} values of column {name!r}, such as {example}, occurred in the "
                    f"model's training data. Write the column as it was there, or train with {format_option('drop')}."
                )
            notes.append(
                f"{name}: {count:,} of {present_counts[index]:,} values, such as {example}, did not occur in training, "
                "and have no effect"
            )
        return notes
