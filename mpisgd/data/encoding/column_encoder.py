"""The interface that each column type implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.schema import Column, Entry
from mpisgd.data.encoding.table import Batch
from mpisgd.data.shard import Csr
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator, RowRange

ROW_SHIFT = 40


class UnencodedFeatures(NamedTuple):
    """What `transform` needs of a batch. Training data is buffered in this form until the encoding is known."""

    matrix: Any = None  # (row_count, any) float32, buffered sparsely if most of it is zero; or None
    vectors: Any = None  # (any, row_count) of any dtype; or None
    terms: Any = None  # sorted uint64, with the row above bit ROW_SHIFT; or None

    def take_rows(self, rows: np.ndarray) -> UnencodedFeatures:
        """Return the rows at the ascending indices `rows`."""
        matrix, vectors, terms = self
        if terms is not None:
            starts, stops = np.searchsorted(terms, np.array([rows, rows + 1], np.uint64) << ROW_SHIFT)
            shifts = (rows - np.arange(len(rows))).astype(np.uint64) << ROW_SHIFT
            terms = np.concatenate([terms[a:b] - shift for a, b, shift in zip(starts, stops, shifts, strict=True)])
        return UnencodedFeatures(
            None if matrix is None else matrix[rows], None if vectors is None else vectors.take(rows, axis=1), terms
        )


class RowBlocks(NamedTuple):
    """One encoder's buffered features of this rank's rows."""

    loaders: list[Callable[[], UnencodedFeatures]]
    row_counts: list[int]
    row_range: RowRange

    def load_blocks(self) -> Iterator[UnencodedFeatures]:
        return (load() for load in self.loaders)

    def sample_rows(self, sample_size: int) -> Iterator[tuple[UnencodedFeatures, int]]:
        """Yield, with their row counts, this rank's parts of a sample that is independent of the rank count."""
        sample, start = self.row_range.sample_indices(sample_size), 0
        for load, row_count in zip(self.loaders, self.row_counts, strict=True):
            if len(rows := sample[slice(*np.searchsorted(sample, [start, start + row_count]))] - start):
                yield load().take_rows(rows), len(rows)
            start += row_count


class EncodedFeatures(NamedTuple):
    values: Any = None  # (row_count, len(value_entries)) float32, NaN where missing; or None
    levels: Any = None  # (len(indicator_groups), row_count) int32: an index in the group, or ABSENT; or None
    terms: Csr | None = None  # the features of `term_groups`


class FeatureGroup(NamedTuple):
    """The features of a column's levels or hash buckets."""

    name: str
    size: int
    levels: Sequence[str] | None = None  # None for hash buckets

    def generate_feature_names(self) -> Iterator[str]:
        if self.levels is None:
            return (f"{self.name}#{bucket}" for bucket in range(self.size))
        return (f"{self.name}={level}" for level in self.levels)


class CellExample(NamedTuple):
    """A cell that an error message may cite."""

    format_location: Callable[[], str]
    text: str

    @classmethod
    def from_batch(cls, batch: Batch, column: Column, row: int) -> CellExample:
        return cls(partial(batch.format_location, row), batch.get_cell(column.index, row))


def raise_at_cell(
    example: CellExample | None, format_problem: Callable[[str], str], communicator: Communicator
) -> NoReturn:
    """Raise on all ranks, citing the `example` of the lowest rank that has one. Collective."""
    with communicator.propagate_errors():
        if example:
            raise InputError(f"{example.format_location()}: {format_problem(example.text)}")
    raise AssertionError("no rank has an example of the cells that were counted")


class ColumnEncoder[Parsed](ABC):
    """Encodes all of a table's `columns` of one type, together, so that a wide table costs little per column.

    Training calls `parse` and `accumulate` per batch, then `merge_across_ranks` and `serialize`. `transform`
    depends only on what `deserialize` was given, so that a saved model encodes rows as its training run did.
    `parse`, `check_cells` and `transform` change no state, and may run in several threads.
    """

    def __init__(self, columns: list[Column], cell_parser: CellParser) -> None:
        self.columns, self.cell_parser = columns, cell_parser
        self.value_entries: list[Entry] = []  # the entries that yield a real-valued feature
        self.indicator_groups: list[FeatureGroup] = []  # at most one feature of each is 1 in a row
        self.term_groups: list[FeatureGroup] = []  # any number of their features are non-zero

    @abstractmethod
    def parse(self, batch: Batch) -> tuple[UnencodedFeatures, Parsed]:
        """Return the input of `transform`, and what `check_cells` and `accumulate` need besides."""

    def check_cells(self, batch: Batch, features: UnencodedFeatures, parsed: Parsed) -> None:  # noqa: B027
        """Raise InputError at the first cell that contradicts its column's type."""

    @abstractmethod
    def accumulate(self, batch: Batch, features: UnencodedFeatures, parsed: Parsed) -> None:
        """Add a batch to this rank's statistics."""

    @abstractmethod
    def merge_across_ranks(self, blocks: RowBlocks, communicator: Communicator) -> bool:
        """Combine the statistics of all ranks. Collective.

        Return True if they changed `columns`, which needs another pass.
        """

    @abstractmethod
    def serialize(self) -> list[tuple[Entry, str]]:
        """Return each column's entry, without its name, and a description for the summary."""

    @abstractmethod
    def deserialize(self, entries: list[Entry]) -> None:
        """Set `value_entries`, the groups and the state of `transform` from one entry per column."""

    @abstractmethod
    def transform(self, features: UnencodedFeatures, row_count: int) -> EncodedFeatures: ...

    def extend_entries(self, entries: list[Entry], row_range: RowRange, communicator: Communicator) -> list[str]:
        """Append the accumulated levels that the deserialized `entries` lack, and return notes on them. Collective."""
        return []

    def find_unseen_levels(self, features: UnencodedFeatures, encoded: EncodedFeatures) -> np.ndarray | None:
        """Return (2, len(columns), row_count) masks: the cells that are present, and those with an unknown level."""
        return None
