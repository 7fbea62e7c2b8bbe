"""Data frames (pandas, polars or Arrow), encoded like the same table in a file."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.encoding.fitting import fit_transform
from mpisgd.data.encoding.names import deduplicate_names, format_names
from mpisgd.data.encoding.table import HEAD_ROW_COUNT, Batch, cast_to_text, find_categorical_indices, normalize_column
from mpisgd.data.encoding.transform import EncodedTableReader
from mpisgd.data.encoding.updating import update_transform
from mpisgd.data.labels import format_array_row
from mpisgd.data.options import ReadOptions
from mpisgd.data.readers.typed_tables import TypedTable, convert_table
from mpisgd.data.shard import Encoding, Shard
from mpisgd.data.shard_builder import MemoryBlockStore, buffer_chunks
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

_NAME = "X"


def _convert_series(series: Any) -> Array:
    """Return a pandas Series as an Arrow array. Intervals, periods and objects of mixed types become text."""
    series = series.sparse.to_dense() if hasattr(series, "sparse") else series
    with suppress(pa.ArrowException, TypeError, OverflowError):
        array = pa.array(series, from_pandas=True)
        value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not isinstance(value_type, pa.BaseExtensionType):
            return array
    if hasattr(series, "cat"):
        codes = series.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, list(map(str, series.cat.categories)), mask=codes < 0)
    return pa.array(series.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _replace_view_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return `arrow_type` without the string views that polars exports, which few Arrow functions accept."""
    if pa.types.is_dictionary(arrow_type):
        return pa.dictionary(arrow_type.index_type, _replace_view_type(arrow_type.value_type), arrow_type.ordered)
    if pa.types.is_large_list(arrow_type):
        return pa.large_list(_replace_view_type(arrow_type.value_type))
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.list_(_replace_view_type(arrow_type.value_type), arrow_type.list_size)
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_replace_view_type(field.type)) for field in arrow_type])
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(arrow_type, arrow_type)


def _convert_frame(frame: Any) -> pa.Table:
    pandas = sys.modules.get("pandas")  # imported if the caller has a pandas frame
    if pandas and isinstance(frame, pandas.DataFrame):  # by column, which omits its index
        return pa.table([_convert_series(series) for _, series in frame.items()], names=list(map(str, frame.columns)))
    try:
        table = pa.table(frame)
        return table.cast(pa.schema([field.with_type(_replace_view_type(field.type)) for field in table.schema]))
    except pa.ArrowException as error:
        raise InputError(f"{_NAME} cannot be converted to an Arrow table: {error}") from None


def _open_table(frame: Any, communicator: Communicator) -> TypedTable:
    with communicator.propagate_errors():
        table = _convert_frame(frame)
    # The head is gathered from all ranks, so that the schema inferred from it does not depend on the rank count.
    head_row_count = np.clip(HEAD_ROW_COUNT - communicator.compute_row_range(len(table)).start, 0, len(table))
    local_head = table.take(arrow.from_numpy(np.arange(head_row_count))) if head_row_count else None
    if not (heads := [head for head in communicator.allgather(local_head) if head is not None]):
        raise InputError(f"{_NAME} has no rows")
    names, local_names = deduplicate_names(heads[0].column_names), deduplicate_names(table.column_names)
    with communicator.propagate_errors():
        if len(table) and local_names != names:
            raise InputError(
                f"{_NAME} must have the same columns on every rank, but has {format_names(local_names, 10)} on rank "
                f"{communicator.rank} and {format_names(names, 10)} on an earlier one"
            )

    def concatenate_column(tables: list[pa.Table], index: int) -> Array:
        chunks = [chunk for table in tables for chunk in table.column(index).chunks]
        if len({chunk.type for chunk in chunks}) > 1:
            chunks = [cast_to_text(normalize_column(chunk, names[index], _NAME)) for chunk in chunks]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)

    def read_head(indices: list[int], _: int) -> Batch:
        columns = {index: concatenate_column(heads, index) for index in indices}
        return Batch(columns, sum(map(len, heads)), partial(format_array_row, _NAME, 0, Communicator()))

    def read_batches(indices: list[int], batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(table), batch_size):
            rows = table.slice(start, batch_size)
            columns = {index: concatenate_column([rows], index) for index in indices}
            yield Batch(
                columns, len(rows), partial(format_array_row, _NAME, start, communicator), len(rows) / len(table)
            )

    schema = heads[0].schema
    return TypedTable(_NAME, names, schema.types, find_categorical_indices(schema), read_head, read_batches)


def build_shard_from_frame(
    frame: Any, options: ReadOptions, encoding: Encoding | None, thread_count: int, communicator: Communicator
) -> Shard:
    """Return this rank's rows as an unlabelled Shard, in a model's `encoding` if one is given. Collective."""
    table, options = convert_table(_open_table(frame, communicator), options, thread_count, communicator)
    if encoding is None:
        builder = fit_transform(table, options, False, MemoryBlockStore(), communicator)
    elif options.warm_start:
        chunks = EncodedTableReader(table, options, False, encoding, communicator)
        builder = update_transform(chunks, MemoryBlockStore(), communicator)
    else:
        chunks = EncodedTableReader(table, options, False, encoding, communicator)
        builder = buffer_chunks(chunks, encoding, _NAME, MemoryBlockStore(), communicator)
    return builder.build_shard(communicator, thread_count)
