"""CSV and TSV files. Arrow splits blocks of complete records into cells, which stay text."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from mpisgd.data import arrow
from mpisgd.data.encoding.names import align_columns, normalize_name
from mpisgd.data.encoding.table import HEAD_ROW_COUNT, Batch, Table
from mpisgd.data.labels import NoRowsError
from mpisgd.data.options import ReadOptions
from mpisgd.data.pipeline import limit_thread_count
from mpisgd.data.readers import splitting
from mpisgd.data.readers.csv_layout import TAIL_BYTES, CsvLayout, HeaderHint, check_no_totals, sniff_csv_layout
from mpisgd.data.readers.csv_records import (
    begins_inside_quotes,
    normalize_separators,
    read_record_blocks,
    split_records,
)
from mpisgd.data.readers.partitions import read_partition_columns
from mpisgd.data.readers.repeated_headers import HeaderFilter
from mpisgd.data.readers.sources import ReadRequest
from mpisgd.data.readers.splitting import END, FileSplit, make_line_error
from mpisgd.data.readers.streams import File
from mpisgd.errors import InputError, format_option

BLOCK_BYTES = 2**21
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", " ": "spaces"}


def _get_separator_name(layout: CsvLayout) -> str:
    return _SEPARATOR_NAMES.get(layout.dialect.separator, repr(layout.dialect.separator))


def _drop_blank_rows(batch: Batch) -> Batch:
    blank = np.arange(batch.row_count)
    for column in batch.columns.values():
        cells = column if len(blank) == batch.row_count else arrow.take(column, blank)
        if not len(blank := blank[np.diff(arrow.text_buffers(pc.ascii_trim_whitespace(cells))[1]) == 0]):
            return batch
    return batch.take(np.delete(np.arange(batch.row_count), blank))


class _CsvFile:
    """One file, with its columns in the order of the data set's first file."""

    def __init__(self, file: File, layout: CsvLayout, first_file: _CsvFile | None, options: ReadOptions) -> None:
        self.file, self.layout, self._charset = file, layout, options.block_charset
        self.constants: dict[int, str] = {}  # the values of partition columns
        self._column_indices = self._align_columns(first_file) if first_file else list(range(layout.cell_count))

    def _align_columns(self, first_file: _CsvFile) -> list[int]:
        own, path, other, other_path = self.layout, self.file.path, first_file.layout, first_file.file.path
        if own.header and other.header:
            return align_columns(own.header[: own.column_count], path, other.header[: other.column_count], other_path)
        if own.column_count > other.cell_count or other.column_count > own.cell_count:
            raise InputError(f"{path}: has {own.column_count:,} columns, but {other_path} has {other.column_count:,}")
        return list(range(own.cell_count))

    @cached_property
    def _header_filter(self) -> HeaderFilter:
        return HeaderFilter(self.layout.header or [])

    @cached_property
    def _arrow_options(self) -> dict[str, object]:
        names = list(map(str, range(self.layout.cell_count)))
        separator, quotes = self.layout.dialect.delimiter, self.layout.dialect.quotes
        return {
            "read_options": csv.ReadOptions(use_threads=False, block_size=2**30, column_names=names),
            "parse_options": csv.ParseOptions(
                delimiter=separator, quote_char='"' if quotes else False, newlines_in_values=quotes
            ),
            "convert_options": csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        }

    def _parse_cells(self, text: bytes, offset: int) -> pa.Table:
        text = text if text.isascii() else splitting.decode_text(text, self.file, offset, self._charset).encode()
        return csv.read_csv(pa.BufferReader(normalize_separators(text, self.layout.dialect)), **self._arrow_options)

    def _drop_blank_records(self, text: bytes, offset: int) -> bytes:
        """Return `text` without its blank lines. Any other line with the wrong cell count is an error."""
        kept = [b"\n"]
        for record in split_records(text, self.layout.dialect):
            if (cell_count := len(record.cells)) == self.layout.cell_count:
                kept.append(text[record.start : record.stop])
            elif not record.is_blank:
                at_top = offset + record.start == self.layout.start and not self.layout.header
                options = ["separator", *(["skip_lines"] if at_top else ["skip_footer"] * (cell_count == 1))]
                hint = " and ".join(map(format_option, options))
                message = (
                    f"has {cell_count:,} cell{'s' * (cell_count > 1)}, but the table has {self.layout.cell_count:,} "
                    f"columns, separated by {_get_separator_name(self.layout)} (see {hint})"
                )
                raise make_line_error(self.file, offset + record.start, message)
        return b"".join(kept)

    def _format_location(self, offset: int, length: int, row: int) -> str:
        with self.file.open() as stream:
            stream.seek(offset)
            records = split_records(stream.read(length), self.layout.dialect)
        record = next(islice((r for r in records if len(r.cells) == self.layout.cell_count), row, None))
        return f"{self.file.path}, line {splitting.find_line_number(self.file, offset + record.start)}"

    def parse_batch(self, text: bytes, offset: int, column_indices: list[int], total_bytes: int) -> Batch:
        try:
            table = self._parse_cells(text, offset)
        except pa.ArrowInvalid:
            table = self._parse_cells(self._drop_blank_records(text, offset), offset)
        arrays = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table]
        batch = Batch(dict(enumerate(arrays)), len(table), partial(self._format_location, offset, len(text)))
        batch = self._header_filter.drop_headers(_drop_blank_rows(batch))
        columns = {
            index: batch.columns[self._column_indices[index]]
            if index < len(self._column_indices) and index not in self.constants
            else arrow.repeat_string(self.constants.get(index, ""), batch.row_count)
            for index in column_indices
        }
        return replace(batch, columns=columns, input_fraction=len(text) / max(total_bytes, len(text)))

    def trim_split(self, split: FileSplit) -> FileSplit:
        """Return `split` without the title, header and footer."""
        split = split._replace(stop=min(split.stop, self.layout.stop))
        return split if split.start > self.layout.start else split._replace(start=self.layout.start, aligned=True)


def _describe_layout(layout: CsvLayout) -> str:
    header = "with a header" if layout.header else "with no header"
    titles = f"; {layout.title_lines} title line{'s' * (layout.title_lines > 1)} skipped"
    skipped = titles * bool(layout.title_lines) + "; a row of units below it skipped" * layout.has_units
    return f"text separated by {_get_separator_name(layout)}, {header}{skipped}"


def open_table(request: ReadRequest, header_hint: HeaderHint, requested: frozenset[str]) -> Table:
    """Detect the files' layouts, and partition them over the ranks. Collective.

    requested: the normalized column names in the options or the model.
    """
    source, options, _, communicator, thread_count = request
    files = source.files
    layout = communicator.run_on_root(lambda: sniff_csv_layout(files[0], options, header_hint))
    hint = HeaderHint(frozenset(map(normalize_name, layout.header or ())), headless=layout.header is None)
    layouts = [layout, *splitting.map_over_ranks(lambda f: sniff_csv_layout(f, options, hint), files[1:], communicator)]
    first_file = _CsvFile(files[0], layout, None, options)
    readers = {file.path: _CsvFile(file, own, first_file, options) for file, own in zip(files, layouts, strict=True)}
    splits = [readers[s.file.path].trim_split(s) for s in splitting.partition_text_files(files, communicator)]
    last = (splits[-1], readers[splits[-1].file.path].layout.dialect) if splits else None
    in_quotes = begins_inside_quotes(last, communicator)

    def read_splits(splits: list[FileSplit], block_bytes: int, indices: list[int]) -> Iterator[Callable[[], Batch]]:
        total_bytes = sum(split.min_bytes for split in splits)
        for split in splits:
            reader, starts_in_quotes = readers[split.file.path], in_quotes and not split.aligned
            stop, tail = 0, b""
            for offset, text in read_record_blocks(split, reader.layout.dialect, starts_in_quotes, block_bytes):
                split.file.release(offset)
                yield partial(reader.parse_batch, text, offset, indices, total_bytes)
                stop, tail = offset + len(text), (tail + text[-TAIL_BYTES:])[-TAIL_BYTES:]
            if split.stop == END and options.skip_footer is None and not split.file.is_seekable:
                check_no_totals(split.file, stop - len(tail), tail)

    def read_head(indices: list[int]) -> Batch:
        for load_batch in read_splits([r.trim_split(FileSplit(r.file)) for r in readers.values()], 2**18, indices):
            if (batch := load_batch()).row_count:
                return batch.take(np.arange(min(batch.row_count, HEAD_ROW_COUNT)))
        raise NoRowsError(source.name)

    names = layout.header or list(map(str, range(layout.cell_count)))
    column_count = max(own.column_count for own in layouts if own.cell_count == layout.cell_count)
    notes = tuple(dict.fromkeys(map(_describe_layout, layouts)))
    if partitions := communicator.run_on_root(lambda: read_partition_columns(source, names, requested)):
        for file, values in zip(files, zip(*partitions.values(), strict=True), strict=True):
            readers[file.path].constants = dict(enumerate(values, column_count))
        names, column_count = [*names[:column_count], *partitions], column_count + len(partitions)
        notes += (f"partitioned by {', '.join(partitions)}",)
    # A wide table needs long blocks, or the work per column would outweigh that per cell.
    block_bytes = min(max(BLOCK_BYTES, layout.cell_count * BLOCK_BYTES >> 8), 2**25)
    read_batches = partial(read_splits, splits, block_bytes)
    details = frozenset[int](), layout.dialect.separator, notes, limit_thread_count(thread_count, 8 * block_bytes)
    return Table(source.name, names, layout.header is not None, column_count, read_head, read_batches, *details)
