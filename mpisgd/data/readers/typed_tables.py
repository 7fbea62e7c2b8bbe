"""The columns of tables with an Arrow schema (Parquet files and data frames), converted for the encoders.

A list of numbers or a Spark ML vector named `v` becomes the numeric columns `v[0]`, `v[1]`, ...
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.encoding.names import ColumnResolver, deduplicate_names
from mpisgd.data.encoding.table import HEAD_ROW_COUNT, Batch, Table, compute_batch_size, normalize_column
from mpisgd.data.labels import check_rows
from mpisgd.data.options import ReadOptions
from mpisgd.data.pipeline import limit_thread_count
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator

MAX_VECTOR_LENGTH = 20_000  # every element is a dense column
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_SPARK_FIELDS = ["type", "size", "indices", "values"]  # type 0 is sparse, and 1 is dense


class TypedTable(NamedTuple):
    """A table whose batches hold Arrow arrays of any type. Its functions take column indices and a batch size."""

    name: str
    column_names: list[str]  # distinct
    types: list[pa.DataType]
    categorical_indices: frozenset[int]
    read_head: Callable[[list[int], int], Batch]  # the first rows of the whole data set
    read_batches: Callable[[list[int], int], Iterator[Batch]]  # this rank's rows
    notes: tuple[str, ...] = ()


def _is_vector(arrow_type: pa.DataType) -> bool:
    if pa.types.is_struct(arrow_type):
        return arrow_type.names == _SPARK_FIELDS and _is_vector(arrow_type.field("values").type)
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean
    return isinstance(arrow_type, _LIST_TYPES) and any(check(arrow_type.value_type) for check in checks)


def _to_floats(numbers: Array) -> np.ndarray:
    """Return an Arrow array of numbers as float64, with NaN for null."""
    values = arrow.to_numpy(numbers.cast(pa.float64(), safe=False), np.float64)
    return np.where(arrow.to_mask(numbers.is_valid()), values, np.nan) if numbers.null_count else values


def _measure_vectors(column: Array) -> np.ndarray:
    """Return each vector's length, or NaN if it is null."""
    if not pa.types.is_struct(column.type):
        return _to_floats(pc.list_value_length(column))
    kind, size, _, values = column.flatten()
    return np.where(_to_floats(kind) == 0, _to_floats(size), _measure_vectors(values))


def _expand_vectors(batch: Batch, index: int, name: str, length: int) -> np.ndarray:
    """Return the elements (length, rows) of a vector column, with NaN for a null vector."""
    column, location = batch.columns[index], batch.format_location
    if not _is_vector(column.type):
        raise InputError(f"{location(0)}: column {name!r} holds {column.type}, but vectors in the first rows")
    lengths = _measure_vectors(column)
    is_null = np.isnan(lengths)
    check_rows(
        is_null | (lengths == length),
        location,
        lambda row: (
            f"column {name!r} holds {lengths[row]:,.0f} numbers, but {length:,} in its first row. "
            f"Pad the lists, or exclude the column with {format_option('drop')}."
        ),
    )
    elements = np.zeros((length, batch.row_count))
    elements[:, is_null] = np.nan
    is_dense, values = ~is_null, column
    if pa.types.is_struct(column.type):
        kind, _, indices, values = column.flatten()
        rows = np.flatnonzero(is_dense & (_to_floats(kind) == 0))
        is_dense[rows] = False
        indices, entries = arrow.take(indices, rows), arrow.take(values, rows)
        counts, positions = np.nan_to_num(_measure_vectors(indices)).astype(int), _to_floats(indices.flatten())
        is_valid = counts == np.nan_to_num(_measure_vectors(entries))
        is_valid[np.repeat(np.arange(len(rows)), counts)[~((positions >= 0) & (positions < length))]] = False
        check_rows(is_valid, lambda row: location(rows[row]), lambda _: f"the sparse vector in {name!r} is damaged")
        elements[positions.astype(int), np.repeat(rows, counts)] = _to_floats(entries.flatten())
    dense_rows = np.flatnonzero(is_dense)
    elements[:, dense_rows] = _to_floats(arrow.take(values, dense_rows).flatten()).reshape(-1, length).T
    return elements


def _rewrite_selectors(table: TypedTable, options: ReadOptions, expansions: list[list[str]]) -> ReadOptions:
    """Return `options` with its column selectors, which refer to `table`, replaced by names among `expansions`."""
    resolver = ColumnResolver(table.column_names, table.name)
    changes: dict[str, Any] = {}

    def select_names(selector: str) -> list[str]:
        with suppress(InputError):  # it names an element, or the encoder reports it
            return [name for index in resolver.resolve_columns([selector], "") for name in expansions[index]]
        return [selector] if "," not in selector else [n for part in selector.split(",") for n in select_names(part)]

    for option in fields(options):
        value, metavar = getattr(options, option.name), option.metadata["metavar"]
        if value and metavar == "COL,...":
            changes[option.name] = [name for selector in value for name in select_names(selector)]
        elif value and metavar == "COL":
            if len(names := select_names(value)) > 1:
                raise InputError(f"{table.name}: {format_option(option.name, value)} must select a single column")
            changes[option.name] = names[0]
    return replace(options, **changes)


def _measure_vector_columns(table: TypedTable, options: ReadOptions) -> dict[int, int]:
    """Return the length of the first vector in each vector column that is not dropped."""
    dropped = _rewrite_selectors(table, options, [[name] for name in table.column_names]).drop
    lengths = {}
    for index, (name, arrow_type) in enumerate(zip(table.column_names, table.types, strict=True)):
        if _is_vector(arrow_type) and name not in dropped:
            measured = _measure_vectors(table.read_head([index], HEAD_ROW_COUNT).columns[index])
            if len(measured := measured[measured > 0]):
                lengths[index] = int(measured[0])
    return lengths


def convert_table(
    table: TypedTable, options: ReadOptions, thread_count: int, communicator: Communicator
) -> tuple[Table, ReadOptions]:
    """Return `table` as the encoders take it, and `options` in terms of its expanded columns. Collective."""
    names, has_vectors = table.column_names, any(map(_is_vector, table.types))
    lengths = communicator.run_on_root(lambda: _measure_vector_columns(table, options)) if has_vectors else {}
    oversized = {index: lengths.pop(index) for index in list(lengths) if lengths[index] > MAX_VECTOR_LENGTH}
    origins = [(index, element) for index in range(len(names)) for element in range(lengths.get(index, 1))]

    def convert_batch(column_indices: list[int], batch: Batch) -> Batch:
        columns = {}
        vectors = {i: _expand_vectors(batch, i, names[i], lengths[i]) for i in batch.columns if i in lengths}
        for column_index in column_indices:
            index, element = origins[column_index]
            if index in vectors:
                columns[column_index] = arrow.from_numpy(vectors[index][element])
            else:
                columns[column_index] = normalize_column(batch.columns[index], names[index], table.name)
        return replace(batch, columns=columns)

    def list_origins(column_indices: list[int]) -> list[int]:
        indices = list(dict.fromkeys(origins[column_index][0] for column_index in column_indices))
        for index in oversized.keys() & indices:
            raise InputError(
                f"{table.name}: column {names[index]!r} holds vectors of {oversized[index]:,} numbers, and the limit "
                f"is {MAX_VECTOR_LENGTH:,}. Save the data as LIBSVM text or a SciPy .npz file."
            )
        return indices

    def read_head(column_indices: list[int]) -> Batch:
        return convert_batch(column_indices, table.read_head(list_origins(column_indices), HEAD_ROW_COUNT))

    def read_batches(column_indices: list[int]) -> Iterator[Callable[[], Batch]]:
        for batch in table.read_batches(list_origins(column_indices), compute_batch_size(len(column_indices))):
            yield partial(convert_batch, column_indices, batch)

    new_names = deduplicate_names(f"{names[i]}[{element}]" if i in lengths else names[i] for i, element in origins)
    if lengths:
        expansions: list[list[str]] = [[] for _ in names]
        for name, (index, _) in zip(new_names, origins, strict=True):
            expansions[index].append(name)
        options = _rewrite_selectors(table, options, expansions)
    categorical = frozenset(new for new, (index, _) in enumerate(origins) if index in table.categorical_indices)
    thread_count = limit_thread_count(thread_count, 24 * len(origins) * compute_batch_size(len(origins)))
    details: dict[str, Any] = {"categorical_indices": categorical, "notes": table.notes, "thread_count": thread_count}
    return Table(table.name, new_names, True, len(new_names), read_head, read_batches, **details), options
