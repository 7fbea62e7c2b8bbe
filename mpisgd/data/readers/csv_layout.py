"""Detection of a CSV file's separator, title lines, header and footer. The entry point is `sniff_csv_layout`."""

import os
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from mpisgd.data.encoding.cell_parser import HEX_CODE_PATTERN, list_missing_values
from mpisgd.data.encoding.names import deduplicate_names, normalize_name
from mpisgd.data.encoding.table import trim_cell
from mpisgd.data.labels import NoRowsError, format_excerpt
from mpisgd.data.options import ReadOptions
from mpisgd.data.readers.csv_records import Dialect, Record, split_records
from mpisgd.data.readers.splitting import END, FileSplit, decode_text, make_line_error, read_line_blocks
from mpisgd.data.readers.streams import File
from mpisgd.errors import InputError, format_option

_SEPARATORS = "\t;|,"  # a tie goes to the earlier: `1,5;2,5` has decimal commas
_SAMPLE_RECORD_COUNT = 200
TAIL_BYTES = 2**16
_BLANK_BYTES = b" \t\r\n,;|\x1a"
_TOTALS = re.compile(rb'^[ \t",;|]*+(grand )?totals?:?[ "]*+[,;\t|]', re.IGNORECASE | re.MULTILINE)
_ALIGNED_NUMBERS = re.compile(rb"[\d.?] {2,}[-\d.?]")  # numbers in space-aligned columns
_NUMBER_OR_DATE = re.compile(rf"\W*+\d[\d\W]*+([eE][-+]?\d++)?|{HEX_CODE_PATTERN}")


class CsvLayout(NamedTuple):
    dialect: Dialect
    start: int  # the offset of the first record of data
    stop: int  # that of a footer, or END
    cell_count: int
    column_count: int  # without the empty columns at the end
    header: list[str] | None
    title_lines: int
    has_units: bool = False  # in a row below the header


class HeaderHint(NamedTuple):
    """What is known about the header from the options, a model or another file."""

    names: frozenset[str] = frozenset()  # normalized names that it would contain
    headless: bool = False  # whether an ambiguous first row is data
    has_several_columns: bool = False


def _read_head(file: File, skip_count: int) -> tuple[int, bytes]:
    """Return the offset and text of a sample of lines that starts after the first `skip_count`."""
    start, head = None, b""
    for offset, text in read_line_blocks(FileSplit(file), 2**16):
        rest = text.split(b"\n", skip_count)[-1]
        skip_count -= min(skip_count, text.count(b"\n"))
        if rest:
            start = offset + len(text) - len(rest) if start is None else start
            head += rest
            if head.count(b"\n") >= (4 if len(head) > 2**20 else 40):
                break
    if start is None:
        raise NoRowsError(file.path)
    return start, head


def _find_modal_cell_count(records: list[Record], min_cell_count: int) -> tuple[int, int]:
    """Return the most frequent cell count that is at least `min_cell_count`, and the number of records with it."""
    cell_counts = Counter(len(record.cells) for record in reversed(records) if len(record.cells) >= min_cell_count)
    return cell_counts.most_common(1)[0] if cell_counts else (1, 0)


def _detect_dialect(head: bytes, options: ReadOptions) -> tuple[Dialect, list[Record], int]:
    """Return the dialect in which most records have equal cell counts, the records, and that count."""

    def score_separator(separator: str) -> tuple[int, Dialect, list[Record], int]:
        dialect = Dialect(separator, not options.no_quotes and len(separator) == 1)
        records = list(islice((r for r in split_records(head, dialect) if not r.is_blank), _SAMPLE_RECORD_COUNT))
        cell_count, record_count = _find_modal_cell_count(records, 2)
        # A title may outnumber a few rows, but a separator in a few cells of one column is only text.
        is_table = 2 * record_count > len(records) or (record_count > 0 and len(records[-1].cells) == cell_count)
        return (record_count, dialect, records, cell_count) if is_table else (0, dialect, records, 1)

    best = max(
        map(score_separator, [options.separator] if options.separator else _SEPARATORS), key=lambda found: found[0]
    )
    record_count, dialect, records, cell_count = best
    if options.separator or (record_count and dialect.separator != "\t") or not (spaced := score_separator(" "))[0]:
        return best[1:]
    if record_count:  # tabs may only pad the cells, or stand for some of the spaces between them
        is_padded = spaced[3] == cell_count and spaced[0] == len(records) > record_count
        is_spaced = is_padded or (spaced[0] >= record_count and any(map(_ALIGNED_NUMBERS.search, records[-1].cells)))
    else:
        is_spaced = any(_NUMBER_OR_DATE.fullmatch(c.decode(errors="replace")) for c in spaced[2][-1].cells)
    return spaced[1:] if is_spaced else best[1:]


def _count_used_cells(cells: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)


class _SampleRows:
    """The first records as text, and the column types that the later ones imply."""

    def __init__(self, rows: list[list[str]], cell_count: int, options: ReadOptions) -> None:
        self.rows, self.cell_count = rows, cell_count
        self._missing = {value.lower() for value in list_missing_values(options, is_numeric=True)}
        full = [row for row in rows if len(row) == cell_count]
        body = full[min(len(full) // 2, 20) :]
        self._body = [row for row in body if row != full[0]] or body  # without repetitions of a header
        self.column_count = max(map(_count_used_cells, self._body), default=cell_count)
        self._typed_columns = [column for column in range(cell_count) if self._is_typed(column)]

    def _is_typed(self, column: int) -> bool:
        present = [row[column] for row in self._body[-50:] if row[column].lower() not in self._missing]
        return sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in present) > 0.8 * len(present)

    def has_table_shape(self, row: list[str]) -> bool:
        """Return whether `row` has the table's cell count, ignoring trailing empty cells."""
        return self.column_count <= len(row) and _count_used_cells(row) <= self.cell_count

    def is_title(self, row: list[str]) -> bool:
        cells = [cell for cell in row if cell]
        if len(cells) == 1 and len(row) == self.cell_count:  # a spreadsheet pads a title to the table's width
            return self.column_count > 1 and 0 in self._typed_columns and self._count_cell_types(row) == (1, 0)
        is_comment = row[0].startswith(("#", "%")) and len(row) != self.cell_count
        return is_comment or (len(cells) == 1 and not _NUMBER_OR_DATE.fullmatch(cells[0]))

    def _count_cell_types(self, row: list[str]) -> tuple[int, int]:
        """Return the counts of non-numeric and numeric cells of `row` in the numeric and date columns."""
        present = [row[p] for p in self._typed_columns if p < len(row) and row[p].lower() not in self._missing]
        number_count = sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in present)
        return len(present) - number_count, number_count

    def _is_inside_comment_block(self, index: int) -> bool:
        """Return whether row `index` starts with #, and another comment or the header follows."""
        if not self.rows[index][0].startswith("#") or index + 1 == len(self.rows) or not self._typed_columns:
            return False
        word_count, number_count = self._count_cell_types(following := self.rows[index + 1])
        has_numbers = number_count or self._count_cell_types(self.rows[index])[1]
        return not has_numbers and (following[0].startswith("#") or word_count > 0)

    def is_units_row(self, index: int) -> bool:
        """Return whether only row `index` has text in the numeric columns, and it has no number."""
        if index + 1 >= len(self.rows):
            return False
        row, below = self.rows[index], self.rows[index + 1 :]
        word_count, number_count = self._count_cell_types(row)
        if set(row) <= {"", "-"}:  # no column has a unit, unless a dash denotes a missing value
            return not any("-" in other for other in below)
        if number_count or not word_count or any(self._count_cell_types(other)[0] for other in below):
            return False
        # One word may be a typing error in a row of data, whose levels then recur in their columns.
        levels = {item for item in enumerate(row) if item[1].lower() not in self._missing}
        return word_count > 1 or all(levels.isdisjoint(enumerate(other)) for other in below)

    def pad_row_label_header(self) -> None:
        """Insert an empty name for a leading column of row numbers, which R's write.table omits."""
        top, labels = self.rows[0], [row[0] for row in self.rows[1:]]
        is_short = len(top) + 1 == self.column_count == self.cell_count > 2
        are_labels = all(map(str.isdecimal, labels)) and len(set(labels)) == len(labels) > 2
        if is_short and are_labels and all(top) and not any(map(_NUMBER_OR_DATE.fullmatch, top)):
            top.insert(0, "")

    def find_header_candidates(self) -> list[int]:
        """Return the indices of the possible header rows, up to the first row that is clearly data."""
        found = []
        for index, row in enumerate(self.rows[:50]):
            if self.has_table_shape(row) and not self._is_inside_comment_block(index):
                found.append(index)
                has_data_types = self._count_cell_types(row)[1] or not self._typed_columns
                if has_data_types and sum(map(bool, row)) >= min(3, self.column_count):
                    break
        return found

    def find_best_candidate(self) -> int | None:
        """Return the candidate with the most distinct cells, which tells names from titles, groups and units."""

        def score_row(index: int) -> tuple[bool, int]:
            word_count, number_count = self._count_cell_types(row := self.rows[index])
            is_text = word_count > number_count or not self._typed_columns
            return is_text and not self.is_title(row), len(set(row) - {""})

        indices = self.find_header_candidates()
        best = max(indices, key=score_row, default=None)
        if best is None or score_row(best)[0]:
            return best
        return next((index for index in indices if not self.is_title(self.rows[index])), None)

    def is_header(self, index: int) -> bool | None:
        """Return whether row `index` is a header, or None if that is ambiguous."""
        row = self.rows[index]
        word_count, number_count = self._count_cell_types(row)
        if word_count:
            return True if word_count > number_count else None
        if self._typed_columns:
            is_default_names = [cell for cell in row if cell][:3] == ["0", "1", "2"]  # pandas' default names
            return None if is_default_names else False
        # All columns are text. A level recurs in its column, and a name does not.
        below = [other for other in self.rows[index + 1 :] if len(other) == self.cell_count]
        levels = [{other[column] for other in below} for column in range(self.column_count)]
        recurs = [cell in seen for cell, seen in zip(row, levels, strict=False) if 4 * len(seen) <= len(below)]
        return None if not recurs or 0 < 2 * sum(recurs) <= len(recurs) else not any(recurs)


def _find_header(rows: _SampleRows, known: HeaderHint, header_option: bool | None) -> tuple[int | None, bool | None]:
    """Return the index of the header candidate, and whether it is a header (None if ambiguous)."""
    if header_option is False:
        return None, False

    def count_known_names(index: int) -> int:
        return len(known.names.intersection(map(normalize_name, rows.rows[index])))

    if known.names:
        index = max(rows.find_header_candidates(), key=count_known_names, default=None)
        if index is not None and 2 * count_known_names(index) > len(known.names):
            return index, True
    if (index := rows.find_best_candidate()) is None:
        return None, False
    is_header = header_option or rows.is_header(index)
    return index, False if is_header is None and known.headless else is_header


def _read_tail(file: File, start: int) -> tuple[int, bytes]:
    """Return the offset and text of the file's last lines after `start`, without trailing empty rows."""
    with file.open() as stream:
        offset = stream.seek(max(start, stream.seek(0, os.SEEK_END) - TAIL_BYTES))
        return offset, stream.read().rstrip(_BLANK_BYTES)


def check_no_totals(file: File, offset: int, tail: bytes) -> None:
    """Raise InputError if the file's end, `tail` at `offset`, is a row of totals, which would parse as data."""
    totals = _TOTALS.search(tail := tail.rstrip(_BLANK_BYTES))
    if totals and b"\n" not in tail[totals.start() :]:  # an earlier match shows that it is a level
        hint = f"Give {format_option('skip_footer', 1)}, or {format_option('skip_footer', 0)} if it is data."
        raise make_line_error(file, offset + totals.start(), f"looks like a row of totals. {hint}")


def _find_data_stop(file: File, start: int, footer_lines: int | None) -> int:
    """Return the offset at which the rows that begin at `start` stop, or END."""
    if footer_lines is None and file.is_seekable:  # any other file is checked when its end is read
        check_no_totals(file, *_read_tail(file, start))
    if not footer_lines:
        return END
    offset, tail = _read_tail(file, start)
    kept, *footer = tail.rsplit(b"\n", footer_lines)
    if len(footer) < footer_lines:
        message = "leaves no rows" if offset == start else f"is over the limit of {TAIL_BYTES >> 10} kB"
        raise InputError(f"{file.path}: {format_option('skip_footer', footer_lines)} {message}")
    return offset + len(kept) + 1


def _make_separator_error(file: File, offset: int, line: bytes) -> InputError:
    runs = Counter(re.findall(r"[^\w\s.+\"'-]+| ", line.decode(errors="replace")))
    separator = runs.most_common(1)[0][0] if runs else ""
    hint = f"If its separator is {separator!r}, give it as" if separator else "Name its separator with"
    message = f"has a single column, {format_excerpt(line)}, and several are needed."
    return make_line_error(file, offset, f"{message} {hint} {format_option('separator')}.")


def sniff_csv_layout(file: File, options: ReadOptions, known: HeaderHint) -> CsvLayout:
    offset, head = _read_head(file, options.skip_lines or 0)
    dialect, records, cell_count = _detect_dialect(head, options)
    if not records:
        raise NoRowsError(file.path)
    if cell_count == 1 and known.has_several_columns:
        raise _make_separator_error(file, offset + records[-1].start, records[-1].cells[0])
    cells = [[trim_cell(cell.decode(options.block_charset, "replace")) for cell in record.cells] for record in records]
    rows = _SampleRows(cells, cell_count, options)
    if options.header is not False:
        rows.pad_row_label_header()
    index, is_header = _find_header(rows, known, options.header)
    if index is not None and options.skip_lines is not None and is_header:
        index = 0 if rows.has_table_shape(cells[0]) else index
    if is_header is None:
        hint = f"Give {format_option('header', True)} or {format_option('header', False)}."
        raise make_line_error(file, offset + records[index or 0].start, f"could be a header or a row of data. {hint}")
    if is_header and index is not None:
        record = records[index]
        decode_text(head[record.start : record.stop], file, offset + record.start, options.block_charset)
        names = [name.replace('""', '"') for name in [*cells[index], *[""] * cell_count][:cell_count]]
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
        column_count = max(rows.column_count, _count_used_cells(names))
        has_units = rows.is_units_row(index + 1)
        start = offset + records[index + has_units].stop
        stop = _find_data_stop(file, start, options.skip_footer)
        return CsvLayout(dialect, start, stop, cell_count, column_count, deduplicate_names(names), index, has_units)
    # Without a header to mark the table's top, a line that might be a damaged row is not skipped.
    title_count = next((number for number, row in enumerate(cells) if not rows.is_title(row)), 0)
    title_count = title_count if options.skip_lines is None else 0
    start = offset + records[title_count].start
    stop = _find_data_stop(file, start, options.skip_footer)
    return CsvLayout(dialect, start, stop, cell_count, rows.column_count, None, title_count)
