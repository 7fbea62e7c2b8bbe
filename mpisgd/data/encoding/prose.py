"""Free-text columns: the set of a cell's hashed words and word pairs, as a vector of unit length."""

from collections.abc import Sequence

import numpy as np

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.cells import MISSING_KEY
from mpisgd.data.encoding.column_encoder import (
    ROW_SHIFT,
    ColumnEncoder,
    EncodedFeatures,
    FeatureGroup,
    RowBlocks,
    UnencodedFeatures,
)
from mpisgd.data.encoding.schema import PROSE, TEXT, Column, Entry
from mpisgd.data.encoding.schema_inference import is_prose
from mpisgd.data.encoding.table import Batch
from mpisgd.data.encoding.tokenizer import Tokens, tokenize_cells
from mpisgd.data.encoding.vocabulary import Vocabulary
from mpisgd.data.shard import Csr
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import kernel

_MAX_COLUMN_COUNT = 2 ** (ROW_SHIFT - 32)
_MIN_BUCKET_COUNT = 2**14  # leaves room for the words of later incremental updates
_MAX_MISSING_LENGTH = 64  # longer cells are not compared with the missing values
_MAX_INSERTION_SORT_SIZE = 4096  # terms of a cell: it bounds the quadratic time of colliding hashes


@kernel
def _sort_cell_terms(
    terms: np.ndarray, bounds: np.ndarray, column: int, positions: np.ndarray, out: np.ndarray
) -> None:
    """Write each row's `terms[bounds[row] : bounds[row + 1]]`, sorted, at `positions[row]` of `out`, and advance that.

    Hashes are uniform, so a counting sort by their high bits leaves little to the insertion sort that follows.
    """
    one, half, mask = np.uint64(1), np.uint64(32), np.uint64(2**32 - 1)
    ends = np.empty(4 * _MAX_INSERTION_SORT_SIZE + 1, np.uint32)
    for row in range(len(bounds) - 1):
        cell = terms[bounds[row] : bounds[row + 1]]
        target, prefix = out[positions[row] : positions[row] + len(cell)], np.uint64(row << ROW_SHIFT | column << 32)
        positions[row] += len(cell)
        bin_count = np.uint64(4 * min(len(cell), _MAX_INSERTION_SORT_SIZE))
        ends[: bin_count + one] = 0
        for term in cell:
            ends[((term & mask) * bin_count >> half) + one] += 1
        total = np.uint32(0)
        for bin_index in range(bin_count + one):
            total += ends[bin_index]
            ends[bin_index] = total
        for term in cell:
            index = (term & mask) * bin_count >> half
            target[ends[index]] = prefix | term & mask
            ends[index] += 1
        for start in range(one, np.uint64(len(cell) if len(cell) <= _MAX_INSERTION_SORT_SIZE else 0)):
            index, term = start, target[start]
            while index and target[index - one] > term:
                target[index] = target[index - one]
                index -= one
            target[index] = term


@kernel
def _map_terms(terms: np.ndarray, starts: np.ndarray, out: Csr) -> None:
    """Map sorted `terms` to their columns' buckets, which keeps their order. `indptr` receives each row's count."""
    indptr, indices, values, _ = out
    position = count = 0
    while position < len(terms):
        cell, cell_start, previous = terms[position] >> np.uint64(32), count, -1
        column = np.int64(cell) % _MAX_COLUMN_COUNT
        start, bucket_count = starts[column], starts[column + 1] - starts[column]
        while position < len(terms) and terms[position] >> np.uint64(32) == cell:
            bucket = np.int64(terms[position] & np.uint64(2**32 - 1)) * bucket_count >> 32
            indices[count] = start + bucket
            count += bucket != previous
            position, previous = position + 1, bucket
        values[cell_start:count] = 1 / np.sqrt(count - cell_start)
        indptr[np.int64(cell) // _MAX_COLUMN_COUNT + 1] += count - cell_start


def tokenize_column(cells: Array, cell_parser: CellParser) -> Tokens:
    """Return the tokens of `cells`, of which a missing value has none."""
    rows = np.flatnonzero(np.diff(arrow.text_buffers(cells)[1]) <= _MAX_MISSING_LENGTH)
    is_missing = np.zeros(len(cells), bool)
    is_missing[rows] = cell_parser.hash_cells(arrow.take(cells, rows)) == MISSING_KEY
    return tokenize_cells(cells, is_missing)


class ProseEncoder(ColumnEncoder[Sequence[Tokens]]):
    def __init__(self, columns: list[Column], cell_parser: CellParser) -> None:
        super().__init__(columns, cell_parser)
        if len(columns) > _MAX_COLUMN_COUNT:
            hint = f"Exclude some with {format_option('drop')}"
            raise InputError(f"{len(columns):,} columns are free text, and the limit is {_MAX_COLUMN_COUNT}. {hint}.")
        self._vocabulary = Vocabulary(len(columns))  # of whole cells, to count the distinct ones
        self._counts = np.zeros((len(columns), 3), np.int64)  # Tokens.word_counts, and the terms

    def parse(self, batch: Batch) -> tuple[UnencodedFeatures, Sequence[Tokens]]:
        parsed = [tokenize_column(batch.get_text([column.index]), self.cell_parser) for column in self.columns]
        cell_starts = np.arange(batch.row_count + 1, dtype=np.uint64) << 32
        bounds = np.array([np.searchsorted(tokens.terms, cell_starts) for tokens in parsed])  # (columns, rows + 1)
        positions, terms = bounds.sum(axis=0), np.empty(bounds[:, -1].sum(), np.uint64)
        for column, tokens in enumerate(parsed):
            _sort_cell_terms(tokens.terms, bounds[column], column, positions, terms)
        if np.diff(bounds).max(initial=0) > _MAX_INSERTION_SORT_SIZE:
            terms.sort()
        return UnencodedFeatures(terms=terms), parsed

    def accumulate(self, batch: Batch, features: UnencodedFeatures, parsed: Sequence[Tokens]) -> None:
        self._counts += [[*tokens.word_counts, len(tokens.terms)] for tokens in parsed]
        self._vocabulary.accumulate(np.array([tokens.keys for tokens in parsed]), None, batch.format_location)

    def merge_across_ranks(self, blocks: RowBlocks, communicator: Communicator) -> bool:
        communicator.allreduce_sum(self._counts)
        is_confirmed = self._vocabulary.merge_across_ranks(
            lambda index, levels: is_prose(self._counts[index, :2], levels.present_count, levels.level_count),
            blocks.row_range.global_row_count,
            communicator,
        )
        rejected = [c for c, is_text in zip(self.columns, is_confirmed, strict=True) if not (is_text or c.is_forced)]
        for column in rejected:
            column.column_type, column.is_prose = TEXT, False
        return bool(rejected)

    def serialize(self) -> list[tuple[Entry, str]]:
        max_count = max(2**self.cell_parser.options.hash_bits // len(self.columns), 1)
        results: list[tuple[Entry, str]] = []
        for term_count in self._counts[:, 2].tolist():
            bucket_count = min(max(1 << term_count.bit_length(), _MIN_BUCKET_COUNT), max_count)
            description = f"free text: words and word pairs, hashed into {bucket_count:,} features"
            results.append(({"kind": PROSE, "buckets": bucket_count}, description))
        return results

    def deserialize(self, entries: list[Entry]) -> None:
        self.term_groups = [FeatureGroup(entry["name"], entry["buckets"]) for entry in entries]
        self._starts = np.cumsum([0, *(group.size for group in self.term_groups)])

    def transform(self, features: UnencodedFeatures, row_count: int) -> EncodedFeatures:
        capacity, indptr = len(features.terms) + 1, np.zeros(row_count + 1, np.int64)
        out = Csr(indptr, np.empty(capacity, np.int32), np.empty(capacity, np.float32), int(self._starts[-1]))
        _map_terms(features.terms, self._starts, out)
        np.cumsum(indptr, out=indptr)
        return EncodedFeatures(terms=out)
