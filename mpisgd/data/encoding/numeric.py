"""Numeric columns: the value, with the mean in place of a missing one."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.encoding.aliases import BOOLEAN_WORDS
from mpisgd.data.encoding.cell_parser import CellParser, ParsedNumbers
from mpisgd.data.encoding.column_encoder import (
    CellExample,
    ColumnEncoder,
    EncodedFeatures,
    RowBlocks,
    UnencodedFeatures,
    raise_at_cell,
)
from mpisgd.data.encoding.date_parser import count_dates
from mpisgd.data.encoding.names import format_text_option
from mpisgd.data.encoding.rescaling import MAX_FLOAT32, DistinctSample, Rescaling
from mpisgd.data.encoding.schema import BINNED, DATE, FEATURE, NUMBER, NUMERIC_ROLES, TEXT, UNUSED, Column, Entry
from mpisgd.data.encoding.schema_inference import is_hex_code, is_mostly_numeric, mark_zero_padded
from mpisgd.data.encoding.table import Batch, trim_cell
from mpisgd.data.encoding.value_statistics import ValueStatistics, deserialize_rescaling
from mpisgd.data.labels import format_excerpt
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator

_MAX_LISTED_TEXTS = 10


def format_non_numeric_error(column: Column, texts: Iterable[str], text: str, is_training: bool = True) -> str:
    """Return the message for the cell `text`. `texts` are the column's other non-numeric values."""
    hints = ["Correct the row"]
    if ("," in text or text.count(".") > 1) and any(map(str.isdigit, text)):
        hints.append(f"set {format_option('decimal')} or {format_option('thousands')}")
    hints.append(f"give {format_text_option('missing', text)} if it denotes a missing value")
    if is_training and column.column_type == BINNED:
        hints.append(f"leave it out of {format_option('bin')} if the column is text")
    elif is_training and column.role not in NUMERIC_ROLES:
        hints.append(f"give {format_text_option('categorical', column.name)} if the column is text")
    found = "its name again" if text == column.name else f"{format_excerpt(text)}, which is not a finite number"
    others = [format_excerpt(other) for other in sorted(set(texts) - {text})]
    listed = ", ".join(others[:_MAX_LISTED_TEXTS]) + " and more" * (len(others) > _MAX_LISTED_TEXTS)
    found += f", and elsewhere {listed}" * bool(others)
    return f"column {column.name!r} holds numbers, but here it has {found}. {', or '.join(hints)}."


def _format_overflow_error(column: Column, text: str) -> str:
    problem = "is too large for the scale of its other values" if column.role == FEATURE else "exceeds 3.4e38"
    return (
        f"column {column.name!r} holds numbers, but here it has {format_excerpt(text)}, which {problem}. "
        f"Correct the row, or give {format_text_option('missing', text)} if it denotes a missing value."
    )


class NumericEncoder(ColumnEncoder[ParsedNumbers]):
    """`parse` yields all columns as a float32 matrix, and those with `needs_float64` as vectors too."""

    def __init__(self, columns: list[Column], cell_parser: CellParser) -> None:
        super().__init__(columns, cell_parser)
        self._logarithmic_indices = [index for index, column in enumerate(columns) if column.is_logarithmic]
        self._rescalings = {index: Rescaling() for index, column in enumerate(columns) if column.needs_float64}
        self._statistics, self._sample = ValueStatistics(len(columns)), DistinctSample(len(columns))
        self._has_zero_padding = np.zeros(len(columns), np.uint8)
        self._non_numeric_counts = np.zeros(len(columns), np.int64)
        self._non_numeric_texts: dict[int, set[str]] = {}
        self._examples: dict[int, CellExample] = {}  # each column's first non-numeric cell
        self._overflows: dict[int, tuple[float, CellExample]] = {}  # its largest magnitude, if beyond float32

    def _parse_booleans(self, batch: Batch, values: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Set the boolean words among the non-numeric `cells` to 0 or 1, and return the other cells."""
        indices, rows = np.divmod(cells, batch.row_count)
        for index in np.unique(indices):
            if self.columns[index].accepts_booleans:
                column_rows = rows[indices == index]
                coded = arrow.take(batch.get_text([self.columns[index].index]), column_rows).dictionary_encode()
                numbers = [BOOLEAN_WORDS.get(trim_cell(text).lower(), np.nan) for text in coded.dictionary.to_pylist()]
                values[index, column_rows] = np.take(numbers, arrow.to_numpy(coded.indices, np.int32))
        return cells[np.isnan(values.take(cells))]

    def parse(self, batch: Batch) -> tuple[UnencodedFeatures, ParsedNumbers]:
        arrays = [batch.columns[column.index] for column in self.columns]
        values, non_numeric_cells, zero_padded_cells = self.cell_parser.parse_numbers(arrays, batch.row_count)
        if len(non_numeric_cells):
            non_numeric_cells = self._parse_booleans(batch, values, non_numeric_cells)
        for index in self._logarithmic_indices:
            values[index] = np.copysign(np.log1p(abs(values[index])), values[index])
        with np.errstate(over="ignore"):
            matrix = values.T.astype(np.float32, order="C")
        vectors = values[list(self._rescalings)] if self._rescalings else None
        return UnencodedFeatures(matrix, vectors), ParsedNumbers(values, non_numeric_cells, zero_padded_cells)

    def _rescale_matrix(self, features: UnencodedFeatures) -> np.ndarray:
        matrix = features.matrix.copy() if self._rescalings else features.matrix
        for position, (index, rescaling) in enumerate(self._rescalings.items()):
            matrix[:, index] = rescaling.apply(features.vectors[position])
        return matrix

    def _check_numeric(self, batch: Batch, parsed: ParsedNumbers) -> None:
        if len(cells := parsed.non_numeric_cells):
            index, row = divmod(int(cells[np.argmin(cells % batch.row_count)]), batch.row_count)
            format_location, text = CellExample.from_batch(batch, self.columns[index], row)
            raise InputError(f"{format_location()}: {format_non_numeric_error(self.columns[index], (), text, False)}")

    def check_cells(self, batch: Batch, features: UnencodedFeatures, parsed: ParsedNumbers) -> None:
        self._check_numeric(batch, parsed)
        if (is_infinite := np.isinf(self._rescale_matrix(features))).any():
            row, index = np.argwhere(is_infinite)[0].tolist()
            format_location, text = CellExample.from_batch(batch, self.columns[index], row)
            raise InputError(f"{format_location()}: {_format_overflow_error(self.columns[index], text)}")

    def accumulate(self, batch: Batch, features: UnencodedFeatures, parsed: ParsedNumbers) -> None:
        self._statistics.accumulate(features.matrix)
        self._sample.accumulate(parsed.values)
        self._has_zero_padding[parsed.zero_padded_cells // batch.row_count] = 1
        for index in np.flatnonzero((self._sample.bounds * [-1, 1]).max(axis=1) > MAX_FLOAT32).tolist():
            magnitudes = np.nan_to_num(abs(parsed.values[index]))
            if magnitudes[row := int(magnitudes.argmax())] > self._overflows.get(index, [MAX_FLOAT32])[0]:
                self._overflows[index] = magnitudes[row], CellExample.from_batch(batch, self.columns[index], row)
        self._record_non_numeric(batch, parsed)

    def _record_non_numeric(self, batch: Batch, parsed: ParsedNumbers) -> None:
        indices, rows = np.divmod(parsed.non_numeric_cells, batch.row_count)
        for index, start, count in zip(*np.unique(indices, return_index=True, return_counts=True), strict=True):
            column, texts = self.columns[index], self._non_numeric_texts.setdefault(index, set())
            self._non_numeric_counts[index] += count
            self._examples.setdefault(index, CellExample.from_batch(batch, column, int(rows[start])))
            if len(texts) <= _MAX_LISTED_TEXTS + 1:
                cells = pc.unique(arrow.take(batch.get_text([column.index]), rows[start : start + count]))
                texts.update(map(trim_cell, cells[: _MAX_LISTED_TEXTS + 2].to_pylist()))

    def _revise_column_type(self, index: int, communicator: Communicator) -> None:
        """Change the type of a column that has non-numeric cells, or raise InputError at the first."""
        column, example = self.columns[index], self._examples.get(index)
        text = next(text for text in communicator.allgather(example and example.text) if text is not None)
        texts = set().union(*communicator.allgather(self._non_numeric_texts.get(index, set())))
        number_count, (minimum, maximum) = self._statistics.present_counts[index], self._sample.bounds[index]
        is_boolean = {text.lower() for text in texts} <= {"true", "false"} and minimum >= 0 and maximum <= 1
        is_numeric = is_mostly_numeric(self._non_numeric_counts[index], number_count)
        if column.is_forced or (is_numeric and not is_hex_code(text) and not is_boolean):
            raise_at_cell(example, partial(format_non_numeric_error, column, texts), communicator)
        is_date = column.role == FEATURE and not number_count and count_dates(arrow.from_strings([text]))
        column.column_type, column.date_order = (DATE, self.cell_parser.options.dates) if is_date else (TEXT, None)
        column.note = ""

    def merge_across_ranks(self, blocks: RowBlocks, communicator: Communicator) -> bool:
        self._statistics.merge_across_ranks(blocks.row_range.global_row_count, communicator)
        self._sample.merge_across_ranks(communicator)
        communicator.allreduce_sum(self._non_numeric_counts)
        communicator.allreduce_max(self._has_zero_padding)
        is_changed = False
        for index, column in enumerate(self.columns):
            if self._has_zero_padding[index] and mark_zero_padded(column):
                is_changed = True
            elif self._non_numeric_counts[index]:
                self._revise_column_type(index, communicator)
                is_changed = True
        for index, rescaling in enumerate(self._sample.choose_rescalings()):
            column, bounds = self.columns[index], self._sample.bounds[index]
            if column.column_type != NUMBER or not self._statistics.present_counts[index]:
                continue
            rescaling = rescaling if column.role == FEATURE else Rescaling()
            if np.isinf(rescaling.apply(bounds)).any():
                magnitude, example = self._overflows.get(index, (0, None))
                example = example if magnitude == abs(bounds).max() else None
                raise_at_cell(example, partial(_format_overflow_error, column), communicator)
            if column.needs_float64:
                self._rescalings[index] = rescaling
            elif rescaling != Rescaling():
                column.needs_float64 = is_changed = True
        if not is_changed:
            self._statistics.rescale_columns(
                self._rescalings, (block.vectors for block in blocks.load_blocks()), communicator
            )
        return is_changed

    def serialize(self) -> list[tuple[Entry, str]]:
        descriptions = {False: "number{}", True: "number, as sign(x) * log(1 + |x|){}"}
        return [
            self._statistics.serialize_column(index, NUMBER, {"log": log}, descriptions[log])
            for index, log in enumerate(column.is_logarithmic for column in self.columns)
        ]

    def deserialize(self, entries: list[Entry]) -> None:
        self._used_indices = [index for index, entry in enumerate(entries) if entry["kind"] != UNUSED]
        self.value_entries = [entries[index] for index in self._used_indices]
        self._rescalings = {index: deserialize_rescaling(entries[index]) for index in self._rescalings}

    def transform(self, features: UnencodedFeatures, row_count: int) -> EncodedFeatures:
        matrix = self._rescale_matrix(features)
        is_complete = len(self._used_indices) == matrix.shape[1]
        return EncodedFeatures(matrix if is_complete else matrix.take(self._used_indices, axis=1))
