"""Parquet files. Each rank reads an equal range of rows, and decodes only the row groups that it overlaps."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from pyarrow import parquet

from mpisgd.data import arrow
from mpisgd.data.encoding.names import align_columns, deduplicate_names, normalize_name
from mpisgd.data.encoding.table import Batch
from mpisgd.data.labels import format_file_row
from mpisgd.data.readers.partitions import read_partition_columns
from mpisgd.data.readers.sources import ReadRequest
from mpisgd.data.readers.splitting import map_over_ranks, partition_ranges
from mpisgd.data.readers.typed_tables import TypedTable
from mpisgd.errors import InputError


class _FileMetadata(NamedTuple):
    path: str
    schema: pa.Schema  # of the columns that are data
    group_row_counts: list[int]
    categorical_names: set[str]


@contextmanager
def _open_file(path: str) -> Iterator[parquet.ParquetFile]:
    try:
        # Buffered, so that memory does not grow with the size of a row group. Nanoseconds overflow after 2262.
        with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us") as file:
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _read_metadata(requested: frozenset[str], path: str) -> _FileMetadata:
    """Read a file's footer. The columns of a pandas index are row labels, and data only if they are `requested`."""
    with _open_file(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"{path}: two of its columns have the same name")
        pandas = schema.pandas_metadata or {"columns": [], "index_columns": []}
        # Arrow restores a dictionary type only for strings, so that of other values comes from the writer's schema.
        serialized = (metadata.metadata or {}).get(b"ARROW:schema")
        original = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(serialized))) if serialized else schema
        categorical = {field.name for field in original if pa.types.is_dictionary(field.type)}
        categorical |= {c.get("field_name", c["name"]) for c in pandas["columns"] if c["pandas_type"] == "categorical"}
        labels = [name for name in schema.names if name in pandas["index_columns"] or name.startswith("__index_level_")]
        fields = [field for field in schema if field.name not in labels or normalize_name(field.name) in requested]
        group_row_counts = [metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        return _FileMetadata(path, pa.schema(fields), group_row_counts, categorical)


def _read_rows(metadata: _FileMetadata, names: list[str], start: int, stop: int, batch_size: int) -> Iterator[pa.Table]:
    """Yield the columns `names` of rows [start, stop) of a file."""
    group, offset = 0, 0
    while offset + metadata.group_row_counts[group] <= start:
        group, offset = group + 1, offset + metadata.group_row_counts[group]
    with _open_file(metadata.path) as file:
        groups = range(group, len(metadata.group_row_counts))
        for rows in file.iter_batches(batch_size, groups, names or metadata.schema.names[:1], use_threads=False):
            if len(selected := rows[max(start - offset, 0) : stop - offset]):
                yield selected
            if (offset := offset + len(rows)) >= stop:
                return


def open_table(request: ReadRequest, requested: frozenset[str]) -> TypedTable:
    """Read the files' metadata, and partition their rows over the ranks. Collective.

    requested: the normalized column names in the options or the model.
    """
    source, communicator = request.source, request.communicator
    files = map_over_ranks(partial(_read_metadata, requested), [file.path for file in source.files], communicator)
    names = deduplicate_names(files[0].schema.names)
    orders = [align_columns(deduplicate_names(file.schema.names), file.path, names, files[0].path) for file in files]
    partitions = communicator.run_on_root(lambda: read_partition_columns(source, names, requested))
    partition_values, row_counts = list(partitions.values()), [sum(file.group_row_counts) for file in files]

    def read_ranges(ranges: list[tuple[int, int, int]], indices: list[int], batch_size: int) -> Iterator[Batch]:
        local_row_count = sum(stop - start for _, start, stop in ranges)
        for file_index, start, stop in ranges:
            file, file_names = files[file_index], files[file_index].schema.names
            fields = {index: file_names[orders[file_index][index]] for index in indices if index < len(names)}
            for rows in _read_rows(file, list(fields.values()), start, stop, batch_size):
                stored = dict(zip(rows.schema.names, rows.columns, strict=True))
                columns = {
                    index: stored[fields[index]]
                    if index in fields
                    else arrow.repeat_string(partition_values[index - len(names)][file_index], len(rows))
                    for index in indices
                }
                yield Batch(columns, len(rows), partial(format_file_row, file.path, start), len(rows) / local_row_count)
                start += len(rows)

    def read_head(indices: list[int], row_count: int) -> Batch:
        for file_index, file_row_count in enumerate(row_counts):
            if file_row_count:
                return next(read_ranges([(file_index, 0, file_row_count)], indices, row_count))
        raise InputError(f"{source.name}: holds no rows")

    schema = files[0].schema
    categorical = frozenset(index for index, name in enumerate(schema.names) if name in files[0].categorical_names)
    types = [*schema.types, *[pa.string()] * len(partitions)]
    notes = (f"Parquet, partitioned by {', '.join(partitions)}" if partitions else "Parquet",)
    read_batches = partial(read_ranges, partition_ranges(row_counts, communicator))
    return TypedTable(source.name, [*names, *partitions], types, categorical, read_head, read_batches, notes)
