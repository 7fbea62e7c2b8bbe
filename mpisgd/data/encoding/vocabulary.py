"""The levels of categorical columns. Once a rank has over MAX_LEVEL_COUNT of a column, it only samples them."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.bits import count_leading_zeros
from mpisgd.data.encoding.cells import MISSING_KEY
from mpisgd.data.encoding.column_encoder import CellExample
from mpisgd.data.encoding.key_table import ABSENT, KeyTable, find_slot, salt_key
from mpisgd.data.encoding.level_sample import SampleFilter, select_sample
from mpisgd.data.encoding.table import trim_cell
from mpisgd.data.labels import LocationFormatter
from mpisgd.data.options import MAX_LEVEL_COUNT
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import kernel

_REGISTER_COUNT = 4096  # HyperLogLog's relative error is 1.04 / sqrt(_REGISTER_COUNT)


class ColumnLevels(NamedTuple):
    """One column's levels over all ranks, without the missing value, in order of first occurrence."""

    texts: Array  # as first written; only a sample if `is_truncated`
    cell_counts: np.ndarray  # all 1 if `is_truncated`
    is_truncated: bool  # whether there are more than MAX_LEVEL_COUNT, the missing value included
    level_count: int  # an estimate if `is_truncated`
    present_count: int  # the cells that are not missing


@kernel
def _count_levels(
    keys: np.ndarray, start: int, slots: np.ndarray, totals: np.ndarray, registers: np.ndarray, new_cells: np.ndarray
) -> tuple[int, int]:
    """Count `keys` (column_count, row_count) in `slots`, from column `start` until the table may be half full.

    `totals` is each column's level count and present count. The flat indices of the cells that hold new levels go
    to `new_cells`. Return the next column and the number of those cells.
    """
    row_count, new_count, key_count = keys.shape[1], 0, totals[0].sum()
    for column in range(start, len(keys)):
        column_keys, column_start = keys[column], new_count
        if totals[0, column] <= MAX_LEVEL_COUNT:
            if 2 * (key_count + new_count + row_count) > len(slots):
                return column, new_count
            for row in range(row_count):
                salted_key = salt_key(column_keys[row], column)
                slot = find_slot(slots, salted_key)
                if slots[slot, 1] == ABSENT:
                    slots[slot, 0], slots[slot, 1], new_cells[new_count] = salted_key, 0, column * row_count + row
                    new_count += 1
                slots[slot, 1] += 1
            totals[0, column] += new_count - column_start
            column_keys = keys.reshape(-1)[new_cells[column_start:new_count]]  # only these can change a register
        for key in column_keys:  # HyperLogLog: the low bits select a register, which keeps the most leading zeros
            register = key & np.uint64(_REGISTER_COUNT - 1)
            run_length = (count_leading_zeros(key) + 1) * (key != MISSING_KEY)
            if run_length > registers[column, register]:
                registers[column, register] = run_length
        present_count = 0
        for row in range(row_count):
            present_count += keys[column, row] != MISSING_KEY
        totals[1, column] += present_count
    return len(keys), new_count


def _estimate_cardinality(registers: np.ndarray) -> int:
    """Return a column's distinct key count. Below about 10,000 it is too high, but stays under 12,000."""
    counts = np.bincount(registers).tolist()
    return round(0.7211 * _REGISTER_COUNT**2 / sum(count / 2**run_length for run_length, count in enumerate(counts)))


class Vocabulary:
    def __init__(self, column_count: int) -> None:
        self._table = KeyTable()
        self._registers = np.zeros((column_count, _REGISTER_COUNT), np.uint8)
        self._totals = np.zeros((2, column_count), np.int64)
        # Of the first cell of each level, in groups that come from one batch: its key, text, column and row.
        self._keys, self._texts = [np.empty(0, np.uint64)], [arrow.from_strings([])]
        self._columns, self._rows = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        self._location_formatters: list[LocationFormatter] = [str]
        self._sample_filters = defaultdict[int, SampleFilter](SampleFilter)

    def accumulate(self, keys: np.ndarray, cells: Array | None, format_location: LocationFormatter) -> None:
        """Add (column_count, row_count) `keys`, which are those of `cells`. Without `cells`, levels have no text."""
        column, row_count, new_cells = 0, keys.shape[1], np.empty(keys.size, np.int64)
        if cells is not None and (full_columns := np.flatnonzero(self._totals[0] > MAX_LEVEL_COUNT).tolist()):
            sampled = [self._sample_filters[c].find_new_cells(keys[c], cells, c * row_count) for c in full_columns]
            self._record_cells(np.concatenate(sampled), keys, cells, format_location)
        while column < len(keys):
            self._table.reserve(int(self._totals[0].sum()) + row_count)
            column, count = _count_levels(keys, column, self._table.slots, self._totals, self._registers, new_cells)
            self._record_cells(new_cells[:count], keys, cells, format_location)

    def _record_cells(self, indices: np.ndarray, keys: np.ndarray, cells: Array, location: LocationFormatter) -> None:
        if len(indices):
            self._keys.append(keys.take(indices))
            self._texts.append(pa.nulls(len(indices), pa.string()) if cells is None else arrow.take(cells, indices))
            self._columns.append(indices // keys.shape[1])
            self._rows.append(indices % keys.shape[1])
            self._location_formatters.append(location)

    def find_first_cell(self, column: int, select_cells: Callable[[Array], np.ndarray]) -> CellExample | None:
        """Return this rank's first cell of `column` among those whose indices `select_cells` returns."""
        groups = zip(self._texts, self._columns, self._rows, self._location_formatters, strict=True)
        for texts, columns, rows, format_location in groups:
            selected = select_cells(texts)
            for index in selected[columns[selected] == column][:1]:
                location = format_location(int(rows[index]))
                return CellExample(location.__str__, trim_cell(texts[index].as_py()))
        return None

    def merge_across_ranks[T](
        self, summarize: Callable[[int, ColumnLevels], T], row_count: int, communicator: Communicator
    ) -> list[T]:
        """Return `summarize(column, levels)` of each column. Each rank merges and summarizes its part of them."""
        texts, columns = pa.concat_arrays(self._texts), np.concatenate(self._columns)
        keys, column_count = np.concatenate(self._keys), len(self._registers)
        cell_counts = self._table.get_values(keys, columns)
        estimates = list(map(_estimate_cardinality, communicator.allreduce_max(self._registers)))
        is_truncated = communicator.allreduce_max(self._totals[0]) > MAX_LEVEL_COUNT
        is_truncated |= np.array(estimates) > 1.2 * MAX_LEVEL_COUNT
        present_counts = communicator.allreduce_sum(self._totals[1]).tolist()

        messages: list[list[tuple]] = [[] for _ in range(communicator.size)]
        ends = np.bincount(columns, minlength=column_count).cumsum()
        for column, indices in enumerate(np.split(np.argsort(columns, kind="stable"), ends[:-1])):
            indices = indices[keys[indices] != MISSING_KEY]
            if is_truncated[column]:
                indices = indices[select_sample(keys[indices], arrow.take(texts, indices))]
            messages[column % communicator.size].append(
                (keys[indices], cell_counts[indices], arrow.take(texts, indices))
            )
        summaries = []
        for position, parts in enumerate(zip(*communicator.alltoall(messages), strict=True)):
            column = communicator.rank + position * communicator.size
            part_keys, part_counts, part_texts = zip(*parts, strict=True)
            _, first, inverse = np.unique(np.concatenate(part_keys), return_index=True, return_inverse=True)
            order = np.argsort(first)
            counts = np.bincount(inverse, np.concatenate(part_counts), len(first)).astype(np.int64)[order]
            has_too_many = is_truncated[column] or len(first) + (present_counts[column] < row_count) > MAX_LEVEL_COUNT
            level_count = estimates[column] if has_too_many else len(first)
            merged_texts = arrow.take(pa.concat_arrays(part_texts), first[order])
            if has_too_many:
                sample = select_sample(np.concatenate(part_keys)[first[order]], merged_texts)
                merged_texts, counts = arrow.take(merged_texts, sample), np.ones(len(sample), np.int64)
            levels = ColumnLevels(merged_texts, counts, bool(has_too_many), level_count, present_counts[column])
            summaries.append(summarize(column, levels))
        by_rank = communicator.allgather(summaries)
        return [by_rank[column % communicator.size][column // communicator.size] for column in range(column_count)]
