"""Parsing whole rows, with one ColumnEncoder per column type."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.encoding.aliases import list_aliases
from mpisgd.data.encoding.bins import BinEncoder
from mpisgd.data.encoding.categorical import CategoricalEncoder
from mpisgd.data.encoding.cells import MISSING_KEY
from mpisgd.data.encoding.column_encoder import ColumnEncoder, UnencodedFeatures
from mpisgd.data.encoding.dates import DateEncoder
from mpisgd.data.encoding.layout import FeatureLayout
from mpisgd.data.encoding.names import format_text_option
from mpisgd.data.encoding.numeric import NumericEncoder
from mpisgd.data.encoding.prose import ProseEncoder
from mpisgd.data.encoding.schema import (
    BINNED,
    DATE,
    FEATURE,
    NUMBER,
    NUMERIC_ROLES,
    PROSE,
    TARGET,
    TEXT,
    UNUSED,
    WEIGHT,
    CrossEntry,
    Entry,
    Schema,
)
from mpisgd.data.encoding.table import Batch, cast_to_text, trim_cell
from mpisgd.data.labels import check_rows, convert_sample_weights
from mpisgd.data.offsets import OFFSET_ROLES, add_offsets, convert_offsets
from mpisgd.data.shard import Labels
from mpisgd.errors import format_option

_ENCODER_CLASSES: dict[str, type[ColumnEncoder]] = {
    NUMBER: NumericEncoder,
    TEXT: CategoricalEncoder,
    DATE: DateEncoder,
    BINNED: BinEncoder,
    PROSE: ProseEncoder,
}


def _restore_long_integers(values: np.ndarray, cells: arrow.Array) -> np.ndarray:
    """Return `cells` as 64-bit integers if they are, and `values`, their float64 form, may have merged classes."""
    if abs(values).max() >= 2**53 and not pa.types.is_floating(cells.type):
        cells = pc.ascii_trim(cast_to_text(cells), ' \t"+')
        for dtype in (np.int64, np.uint64):
            with suppress(pa.ArrowInvalid):
                return arrow.to_numpy(cells.cast(pa.from_numpy_dtype(dtype)), dtype).copy()
    return values


class ParsedBatch(NamedTuple):
    batch: Batch
    results: dict[ColumnEncoder, tuple[UnencodedFeatures, Any]]  # of each encoder's `parse`
    skipped_row_count: int


class TableEncoder:
    """Converts batches to features, labels, sample weights and offsets. A column with a role has its own encoder."""

    def __init__(self, schema: Schema, stored_labels: Sequence[str] = ()) -> None:
        self.cell_parser = cell_parser = schema.cell_parser
        self.feature_encoders = [
            encoder_class(columns, cell_parser)
            for column_type, encoder_class in _ENCODER_CLASSES.items()
            if (columns := [column for column in schema.select_columns(column_type) if column.role == FEATURE])
        ]
        self._role_encoders = {
            column.role: _ENCODER_CLASSES[column.column_type]([column], cell_parser)
            for column in filter(None, map(schema.find_column, (TARGET, *NUMERIC_ROLES)))
        }
        self._target = self._role_encoders.get(TARGET)
        self.encoders = [*self.feature_encoders, *self._role_encoders.values()]
        self.get_label_key: Callable[[str], str] = cache(self._compute_label_key)
        aliases = {alias: stored_labels[index] for alias, index in list_aliases(stored_labels).items()}
        notations = [*aliases.items(), *zip(stored_labels, stored_labels, strict=True)]
        self._stored_labels = {self.get_label_key(text): label for text, label in notations}

    def _compute_label_key(self, label: str) -> str:
        label = {"false": "0", "true": "1"}.get(label.lower(), label)
        return str(self.cell_parser.hash_strings([label])[0])

    def parse(self, batch: Batch) -> ParsedBatch:
        row_count = batch.row_count
        if self._target and self.cell_parser.options.skip_unlabelled:
            [target] = self._target.columns
            keys = self.cell_parser.hash_cells(batch.get_text([target.index]), target.column_type == NUMBER)
            if (keys == MISSING_KEY).any():
                batch = batch.take(np.flatnonzero(keys != MISSING_KEY))
        results = {encoder: encoder.parse(batch) for encoder in self.encoders if batch.row_count}
        return ParsedBatch(batch, results, row_count - batch.row_count)

    def get_features(self, parsed: ParsedBatch) -> list[UnencodedFeatures]:
        return [parsed.results[encoder][0] for encoder in self.feature_encoders]

    def extract_labels(self, parsed: ParsedBatch) -> tuple[Labels | None, Callable[[int], str] | None]:
        """Return the targets and, for numbers, a function from a row to its target's original text."""
        if self._target is None:
            return None, None
        [target], batch, (features, details) = self._target.columns, parsed.batch, parsed.results[self._target]

        def format_problem(row: int) -> str:
            hint = f"Give {format_option('skip_unlabelled', True)} to skip such rows"
            if (text := batch.get_cell(target.index, row)) and target.column_type == TEXT:
                hint += f", or {format_text_option('not_missing', text)} if it is a class"
            return f"the target {target.name!r} is missing. {hint}."

        if target.column_type == NUMBER:
            check_rows(~np.isnan(details.values[0]), batch.format_location, format_problem)
            values = _restore_long_integers(details.values[0], batch.columns[target.index])
            return Labels(values), partial(batch.get_cell, target.index)
        check_rows(features.vectors[0] != MISSING_KEY, batch.format_location, format_problem)
        coded = batch.get_text([target.index]).dictionary_encode()
        texts = map(trim_cell, coded.dictionary.to_pylist())
        names = [self._stored_labels.get(self.get_label_key(text), text) for text in texts]
        return Labels(arrow.to_numpy(coded.indices, np.int32), names), None

    def _extract_numbers(self, parsed: ParsedBatch, role: str, convert: Callable) -> np.ndarray | None:
        if (encoder := self._role_encoders.get(role)) is None:
            return None
        [values] = parsed.results[encoder][1].values
        return convert(values, len(values), encoder.columns[0].name, parsed.batch.format_location)

    def extract_sample_weights(self, parsed: ParsedBatch) -> np.ndarray | None:
        return self._extract_numbers(parsed, WEIGHT, convert_sample_weights)

    def extract_offsets(self, parsed: ParsedBatch) -> np.ndarray | None:
        return add_offsets(self._extract_numbers(parsed, role, partial(convert_offsets, role)) for role in OFFSET_ROLES)

    def deserialize(self, entries: dict[int, Entry], crosses: list[CrossEntry]) -> FeatureLayout:
        """Prepare the encoders' `transform`, given the entry of each feature column by its index in the table."""
        for encoder in self.feature_encoders:
            encoder.deserialize([entries.get(column.index, {"kind": UNUSED}) for column in encoder.columns])
        return FeatureLayout(self.feature_encoders, crosses)
