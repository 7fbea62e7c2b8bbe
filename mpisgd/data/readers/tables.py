"""The reader of CSV and Parquet files."""

from collections.abc import Iterable

from mpisgd.data.encoding.fitting import fit_transform
from mpisgd.data.encoding.names import extract_names, normalize_name
from mpisgd.data.encoding.table import Table
from mpisgd.data.encoding.transform import EncodedTableReader, get_input_names
from mpisgd.data.options import ReadOptions
from mpisgd.data.readers import csv_files
from mpisgd.data.readers.csv_layout import HeaderHint
from mpisgd.data.readers.sources import ReadRequest
from mpisgd.data.shard import Encoding
from mpisgd.data.shard_builder import BlockStore, ShardBuilder
lazy from mpisgd.data.readers import parquet_files, typed_tables  # slow to import


def _open_table(request: ReadRequest, hint: HeaderHint, other_names: Iterable[str]) -> tuple[Table, ReadOptions]:
    requested = hint.names.union(other_names, extract_names(request.options.list_selectors()))
    if request.source.format == "csv":
        return csv_files.open_table(request, hint, requested), request.options
    table = parquet_files.open_table(request, requested)
    return typed_tables.convert_table(table, request.options, request.thread_count, request.communicator)


def read_training_data(request: ReadRequest, store: BlockStore) -> ShardBuilder:
    hint = HeaderHint(frozenset(extract_names(request.options.list_selectors())), has_several_columns=request.labelled)
    return fit_transform(*_open_table(request, hint, ()), request.labelled, store, request.communicator)


def read_chunks(request: ReadRequest, encoding: Encoding) -> EncodedTableReader:
    options, input_names = request.options, get_input_names(encoding)
    has_several_columns = len(input_names) + request.labelled > 1
    if encoding.get("named"):
        hint = HeaderHint(frozenset(map(normalize_name, input_names)), False, has_several_columns)
    else:
        hint = HeaderHint(frozenset(extract_names((options.target, *options.keep))), True, has_several_columns)
    stored_names = (normalize_name(column["name"]) for column in encoding.get("columns", ()))
    table, options = _open_table(request, hint, stored_names)
    return EncodedTableReader(table, options, request.labelled, encoding, request.communicator)
