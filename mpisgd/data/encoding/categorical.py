"""Categorical columns: one-hot, or hashed if they have more than MAX_LEVEL_COUNT levels."""

from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from mpisgd.data.arrow import Array
from mpisgd.data.encoding.aliases import list_aliases, merge_boolean_levels
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.cells import MISSING_KEY
from mpisgd.data.encoding.column_encoder import (
    ColumnEncoder,
    EncodedFeatures,
    FeatureGroup,
    RowBlocks,
    UnencodedFeatures,
    raise_at_cell,
)
from mpisgd.data.encoding.key_table import ABSENT, KeyTable, find_slot, salt_key
from mpisgd.data.encoding.level_analysis import find_annotations, is_zero_padded
from mpisgd.data.encoding.numeric import format_non_numeric_error
from mpisgd.data.encoding.schema import HASHED, IDENTIFIER, NUMBER, PROSE, TEXT, UNUSED, Column, Entry
from mpisgd.data.encoding.schema_inference import may_be_prose
from mpisgd.data.encoding.table import Batch, trim_cell
from mpisgd.data.encoding.vocabulary import ColumnLevels, Vocabulary
from mpisgd.data.options import MAX_LEVEL_COUNT
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.jit import kernel

_IDENTIFIER_FRACTION, _MIN_IDENTIFIER_COUNT = 0.9, 10


@kernel
def _find_levels(
    keys: np.ndarray, columns: np.ndarray, bucket_counts: np.ndarray, slots: np.ndarray, levels: np.ndarray
) -> None:
    """Fill row i of `levels` from row `columns[i]` of `keys`: by hashing, or from `slots` if it has no buckets."""
    for group in range(len(columns)):
        column, bucket_count = columns[group], np.uint64(bucket_counts[group])
        if bucket_count:
            for row in range(keys.shape[1]):
                levels[group, row] = (keys[column, row] >> np.uint64(32)) * bucket_count >> np.uint64(32)
        else:
            for row in range(keys.shape[1]):
                levels[group, row] = slots[find_slot(slots, salt_key(keys[column, row], column)), 1]


class _ColumnSummary(NamedTuple):
    levels: list[str] | None  # sorted; "" is the missing value; None if there are too many, or if `is_identifier`
    level_count: int
    missing_count: int
    is_identifier: bool
    annotations: list[str]  # the non-numeric levels of a column that should be numeric
    column_type: str  # NUMBER if its zero padding is incidental, PROSE if it may be free text, and otherwise TEXT


class CategoricalEncoder(ColumnEncoder[Array]):
    """`parse` yields the cells' keys as vectors, and the cells of all columns end to end."""

    def __init__(self, columns: list[Column], cell_parser: CellParser) -> None:
        super().__init__(columns, cell_parser)
        self._vocabulary = Vocabulary(len(columns))

    def parse(self, batch: Batch) -> tuple[UnencodedFeatures, Array]:
        cells = batch.get_text([column.index for column in self.columns])
        return UnencodedFeatures(vectors=self.cell_parser.hash_cells(cells).reshape(len(self.columns), -1)), cells

    def accumulate(self, batch: Batch, features: UnencodedFeatures, parsed: Array) -> None:
        self._vocabulary.accumulate(features.vectors, parsed, batch.format_location)

    def _summarize_column(self, row_count: int, index: int, levels: ColumnLevels) -> _ColumnSummary:
        column, count = self.columns[index], levels.present_count
        is_identifier = levels.level_count >= _IDENTIFIER_FRACTION * count and count >= _MIN_IDENTIFIER_COUNT
        is_identifier &= not column.is_forced
        names = boolean_names = None
        if not (levels.is_truncated or is_identifier):
            names = [*map(trim_cell, levels.texts.to_pylist()), *[""] * (count < row_count)]
            names.sort(key=lambda name: (name.casefold(), name))
            boolean_names = None if column.is_forced or len(names) > 5 else merge_boolean_levels(names)
        annotations, column_type = [], TEXT
        if not (
            column.is_forced or column.note or boolean_names or is_zero_padded(levels, bool(column.is_zero_padded))
        ):
            annotations = find_annotations(levels, self.cell_parser)
            if column.is_zero_padded:
                column_type = NUMBER
            elif not annotations and may_be_prose(column, levels.texts, levels.level_count, count):
                column_type = PROSE
        return _ColumnSummary(
            boolean_names or names, levels.level_count, row_count - count, is_identifier, annotations, column_type
        )

    def merge_across_ranks(self, blocks: RowBlocks, communicator: Communicator) -> bool:
        row_count = blocks.row_range.global_row_count
        summarize = partial(self._summarize_column, row_count)
        self._summaries = self._vocabulary.merge_across_ranks(summarize, row_count, communicator)
        for index, (column, summary) in enumerate(zip(self.columns, self._summaries, strict=True)):
            if summary.column_type != TEXT:
                column.column_type, column.is_zero_padded = summary.column_type, False
            elif summary.annotations:
                with communicator.propagate_errors():
                    example = self._vocabulary.find_first_cell(index, self._find_non_numeric_cells)
                raise_at_cell(example, partial(format_non_numeric_error, column, summary.annotations), communicator)
        return any(summary.column_type != TEXT for summary in self._summaries)

    def _find_non_numeric_cells(self, cells: Array) -> np.ndarray:
        return self.cell_parser.parse_numbers([cells], len(cells)).non_numeric_cells

    def serialize(self) -> list[tuple[Entry, str]]:
        hashed_level_count = sum(s.level_count for s in self._summaries if s.levels is None and not s.is_identifier)
        results: list[tuple[Entry, str]] = []
        for column, summary in zip(self.columns, self._summaries, strict=True):
            entry: Entry
            if summary.is_identifier:
                entry = {"kind": UNUSED, "why": IDENTIFIER}
                options = f"{format_option('categorical')} or {format_option('text')}"
                description = f"excluded: nearly every row differs, like an identifier; {options} keeps it"
            elif summary.levels is None:
                # Each column hashes into its own range, so that a row's features need no sorting or merging.
                bucket_count = max((summary.level_count << self.cell_parser.options.hash_bits) // hashed_level_count, 1)
                entry = {"kind": HASHED, "buckets": bucket_count}
                description = f"about {summary.level_count:,} levels, hashed into {bucket_count:,} features"
            else:
                entry = {"kind": TEXT, "levels": summary.levels}
                description = f"{len(summary.levels):,} levels, one-hot"
                description += f"; one is for the {summary.missing_count:,} missing" * bool(summary.missing_count)
            if column.is_zero_padded:
                description += f" (zero-padded codes; {format_option('numeric')} reads them as numbers)"
            results.append((entry, description))
        return results

    def deserialize(self, entries: list[Entry]) -> None:
        self._used_indices = np.flatnonzero([entry["kind"] != UNUSED for entry in entries])
        used = [entries[index] for index in self._used_indices]
        self._bucket_counts = np.array([entry.get("buckets", 0) for entry in used], np.int64)
        self.indicator_groups = [
            FeatureGroup(entry["name"], entry.get("buckets") or len(entry["levels"]), entry.get("levels"))
            for entry in used
        ]
        levels = [entry.get("levels", []) for entry in used]
        aliases = list(map(list_aliases, levels))
        self._table = KeyTable()
        self._table.reserve(2 * sum(map(len, [*levels, *aliases])))  # a low load factor saves mispredicted probes
        for is_alias, mappings in enumerate(
            [[dict(zip(texts, range(len(texts)), strict=True)) for texts in levels], aliases]
        ):
            keys = self.cell_parser.hash_strings([text for mapping in mappings for text in mapping])
            columns = self._used_indices.repeat([len(mapping) for mapping in mappings])
            indices = np.array([index for mapping in mappings for index in mapping.values()], np.int64)
            kept = (keys != MISSING_KEY) | (not is_alias)
            self._table.insert_values(keys[kept], columns[kept], indices[kept])

    def transform(self, features: UnencodedFeatures, row_count: int) -> EncodedFeatures:
        levels = np.empty((len(self._used_indices), features.vectors.shape[1]), np.int32)
        _find_levels(features.vectors, self._used_indices, self._bucket_counts, self._table.slots, levels)
        return EncodedFeatures(levels=levels)

    def _find_new_levels(self, row_count: int, index: int, levels: ColumnLevels) -> list[str] | None:
        if self._bucket_counts[index]:
            return []
        if levels.is_truncated:
            return None
        texts = [*map(trim_cell, levels.texts.to_pylist()), *[""] * (levels.present_count < row_count)]
        indices = self._table.get_values(self.cell_parser.hash_strings(texts), np.full(len(texts), index))
        return sorted(compress(texts, indices == ABSENT), key=lambda name: (name.casefold(), name))

    def extend_entries(self, entries: list[Entry], row_range: RowRange, communicator: Communicator) -> list[str]:
        row_count, notes = row_range.global_row_count, []
        new_levels = self._vocabulary.merge_across_ranks(
            partial(self._find_new_levels, row_count), row_count, communicator
        )
        for entry, levels in zip(entries, new_levels, strict=True):
            if levels is None:
                raise InputError(
                    f"column {entry['name']!r} has over {MAX_LEVEL_COUNT:,} levels, too many for the one-hot encoding "
                    f"of the {format_option('init')} model. Train without {format_option('init')}, which hashes them."
                )
            if levels:
                notes.append(
                    f"{entry['name']}: {len(levels):,} new levels, besides the model's {len(entry['levels']):,}"
                )
                entry["levels"] += levels
        return notes

    def find_unseen_levels(self, features: UnencodedFeatures, encoded: EncodedFeatures) -> np.ndarray:
        is_present = features.vectors != MISSING_KEY
        return np.array([is_present, is_present & (encoded.levels == ABSENT)])
