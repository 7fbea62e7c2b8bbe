"""Date columns: days since 1970, and one-hot month, weekday and hour."""

from functools import cache, partial
from itertools import compress

import numpy as np

from mpisgd.data import arrow
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.cells import MISSING_KEY
from mpisgd.data.encoding.column_encoder import (
    CellExample,
    ColumnEncoder,
    EncodedFeatures,
    FeatureGroup,
    RowBlocks,
    UnencodedFeatures,
    raise_at_cell,
)
from mpisgd.data.encoding.date_parser import MONTHS, parse_dates
from mpisgd.data.encoding.key_table import ABSENT
from mpisgd.data.encoding.rescaling import DistinctSample, Rescaling
from mpisgd.data.encoding.schema import DATE, UNUSED, Column, DatePart, Entry
from mpisgd.data.encoding.table import Batch
from mpisgd.data.encoding.value_statistics import ValueStatistics, deserialize_rescaling
from mpisgd.data.labels import format_excerpt
from mpisgd.data.options import DATE_ORDERS
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.jit import kernel

_PARTS: dict[DatePart, list[str]] = {
    "month": MONTHS,
    "weekday": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "hour": [f"{hour:02}h" for hour in range(24)],
}
_MISSING_PART, _SECONDS_PER_DAY = 24, 86400
_CYCLE_DAY_COUNT = 146_097
_AMBIGUOUS = len(DATE_ORDERS)  # the error type after those of cells that are invalid in each order


@cache
def _build_month_table() -> np.ndarray:
    """Return the month of each day of the calendar's 400-year cycle."""
    starts = np.arange(12 * 400 + 1).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    return np.repeat(np.tile(np.arange(12, dtype=np.int8), 400), np.diff(starts))


@kernel
def _fill_parts(seconds: np.ndarray, months: np.ndarray, parts: np.ndarray, seen: np.ndarray) -> None:
    for row in range(len(seconds)):
        if not np.isnan(seconds[row]):
            hours = np.int64(seconds[row]) // 3600
            days = hours // 24
            month, weekday, hour = months[days % _CYCLE_DAY_COUNT], (days + 3) % 7, hours % 24
            parts[0, row], parts[1, row], parts[2, row] = month, weekday, hour
            seen[0, month] = seen[1, weekday] = seen[2, hour] = 1


def _extract_parts(seconds: np.ndarray, seen: np.ndarray | None = None) -> np.ndarray:
    """Return (3, len(seconds)) indices into each of _PARTS, or _MISSING_PART for NaN, and mark them in `seen`."""
    parts = np.full((len(_PARTS), len(seconds)), _MISSING_PART)
    seen = np.empty((len(_PARTS), _MISSING_PART), np.uint8) if seen is None else seen
    _fill_parts(seconds, _build_month_table(), parts, seen)
    return parts


def _format_date_error(column: Column, error_type: int, text: str) -> str:
    if error_type == _AMBIGUOUS:
        choices = " or ".join(format_option("dates", order) for order in DATE_ORDERS)
        problem = f"{format_excerpt(text)}, which could have the day or the month first. Give {choices}."
    else:
        order = f" {column.date_order}" if column.date_order and text[:1].isdigit() else ""
        options = ", ".join(map(format_option, ("dates", "missing", "categorical", "drop")))
        problem = f"dates, but {format_excerpt(text)} is not a{order} date. Correct the row, or see {options}."
    return f"column {column.name!r} holds {problem}"


class DateEncoder(ColumnEncoder[np.ndarray]):
    """`parse` yields seconds as vectors, and a (column_count, 3, row_count) mask of the cells of each error type."""

    def __init__(self, columns: list[Column], cell_parser: CellParser) -> None:
        super().__init__(columns, cell_parser)
        self._statistics, self._sample = ValueStatistics(len(columns)), DistinctSample(len(columns))
        self._error_counts = np.zeros((len(columns), _AMBIGUOUS + 1), np.int64)
        self._seen_parts = np.zeros((len(columns), len(_PARTS), _MISSING_PART), np.uint8)
        self._examples: dict[tuple[int, int], CellExample] = {}  # the first cell, by column and error type

    def parse(self, batch: Batch) -> tuple[UnencodedFeatures, np.ndarray]:
        seconds = np.empty((len(self.columns), batch.row_count))
        errors = np.empty((len(self.columns), _AMBIGUOUS + 1, batch.row_count), bool)
        for index, column in enumerate(self.columns):
            cells = batch.get_text([column.index])
            by_order, is_missing = parse_dates(cells), np.zeros(batch.row_count, bool)
            # Only a value of the `missing` option can be both a date and missing.
            if len(rows := np.flatnonzero(np.isnan(by_order[0]) | bool(self.cell_parser.options.missing))):
                is_missing[rows] = self.cell_parser.hash_cells(arrow.take(cells, rows), is_numeric=True) == MISSING_KEY
                by_order[:, is_missing] = np.nan
            errors[index] = *np.isnan(by_order) & ~is_missing, abs(by_order[0] - by_order[1]) > 0
            seconds[index] = by_order[DATE_ORDERS.index(column.date_order)] if column.date_order else np.fmin(*by_order)
        return UnencodedFeatures(vectors=seconds), errors

    def check_cells(self, batch: Batch, features: UnencodedFeatures, parsed: np.ndarray) -> None:
        for column, errors in zip(self.columns, parsed, strict=True):
            order = column.date_order
            masks = (
                {0: errors[DATE_ORDERS.index(order)]} if order else {0: errors[0] & errors[1], _AMBIGUOUS: errors[2]}
            )
            for error_type, mask in masks.items():
                if mask.any():
                    format_location, text = CellExample.from_batch(batch, column, int(mask.argmax()))
                    raise InputError(f"{format_location()}: {_format_date_error(column, error_type, text)}")

    def accumulate(self, batch: Batch, features: UnencodedFeatures, parsed: np.ndarray) -> None:
        self._sample.accumulate(days := features.vectors / _SECONDS_PER_DAY)
        self._statistics.accumulate(days.T.astype(np.float32, order="C"))
        self._error_counts += (counts := np.count_nonzero(parsed, axis=2))
        for index, error_type in np.argwhere(counts).tolist():
            example = CellExample.from_batch(batch, self.columns[index], int(parsed[index, error_type].argmax()))
            self._examples.setdefault((index, error_type), example)
        for seen, seconds in zip(self._seen_parts, features.vectors, strict=True):
            _extract_parts(seconds, seen)

    def merge_across_ranks(self, blocks: RowBlocks, communicator: Communicator) -> bool:
        self._statistics.merge_across_ranks(blocks.row_range.global_row_count, communicator)
        self._sample.merge_across_ranks(communicator)
        if set(rescalings := self._sample.choose_rescalings(1 / _SECONDS_PER_DAY)) != {Rescaling()}:
            days = (block.vectors / _SECONDS_PER_DAY for block in blocks.load_blocks())
            self._statistics.rescale_columns(dict(enumerate(rescalings)), days, communicator)
        communicator.allreduce_max(self._seen_parts)
        is_changed, given_order = False, self.cell_parser.options.dates
        for index, counts in enumerate(communicator.allreduce_sum(self._error_counts)):
            column, parsed_order = self.columns[index], self.columns[index].date_order
            best = DATE_ORDERS.index(given_order) if given_order else int(counts[:_AMBIGUOUS].argmin())
            has_order = bool(counts[0] != counts[1] or (given_order and counts[_AMBIGUOUS]))
            column.date_order = DATE_ORDERS[best] if has_order else None
            for error_type in [best] if has_order else [best, _AMBIGUOUS]:
                if counts[error_type]:
                    format_problem = partial(_format_date_error, column, error_type)
                    raise_at_cell(self._examples.get((index, error_type)), format_problem, communicator)
            is_changed |= has_order and parsed_order != column.date_order
        return is_changed

    def serialize(self) -> list[tuple[Entry, str]]:
        results = []
        for index, column in enumerate(self.columns):
            details: Entry = {}
            for (part, levels), seen in zip(_PARTS.items(), self._seen_parts[index], strict=True):
                details[part] = [levels[level] for level in np.flatnonzero(seen)] if seen.sum() > 1 else []
            details["order"] = order = column.date_order
            parts = ", ".join(part for part in _PARTS if details[part])
            description = (
                "date" + f" ({order})" * bool(order) + ", as days since 1970{}" + f" and one-hot {parts}" * bool(parts)
            )
            results.append(self._statistics.serialize_column(index, DATE, details, description))
        return results

    def deserialize(self, entries: list[Entry]) -> None:
        self._used_indices = [index for index, entry in enumerate(entries) if entry["kind"] != UNUSED]
        self.value_entries = [entries[index] for index in self._used_indices]
        self.indicator_groups = []
        self._level_tables: list[list[tuple[int, np.ndarray]]] = [[] for _ in self.value_entries]
        for entry, tables in zip(self.value_entries, self._level_tables, strict=True):
            for part_index, (part, all_levels) in enumerate(_PARTS.items()):
                if levels := entry[part]:
                    self.indicator_groups.append(FeatureGroup(f"{entry['name']}:{part}", len(levels), levels))
                    table = np.full(_MISSING_PART + 1, ABSENT, np.int32)
                    table[list(map(all_levels.index, levels))] = range(len(levels))
                    tables.append((part_index, table))

    def extend_entries(self, entries: list[Entry], row_range: RowRange, communicator: Communicator) -> list[str]:
        for entry, seen_parts in zip(entries, communicator.allreduce_max(self._seen_parts), strict=True):
            for (part, levels), seen in zip(_PARTS.items(), seen_parts, strict=True):
                if entry[part]:  # a part that was constant has no features
                    entry[part] += [level for level in compress(levels, seen) if level not in entry[part]]
        return []

    def transform(self, features: UnencodedFeatures, row_count: int) -> EncodedFeatures:
        seconds, levels = features.vectors[self._used_indices], []
        for parts, tables in zip(map(_extract_parts, seconds), self._level_tables, strict=True):
            levels += [table[parts[part_index]] for part_index, table in tables]
        values = np.empty(seconds.shape[::-1], np.float32)
        for index, entry in enumerate(self.value_entries):
            values[:, index] = deserialize_rescaling(entry).apply(seconds[index] / _SECONDS_PER_DAY)
        return EncodedFeatures(values, np.array(levels) if levels else None)
