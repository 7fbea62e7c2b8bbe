"""Inferring a schema from the options and the first rows. The encoders check it against all rows."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.encoding.cell_parser import HEX_CODE_PATTERN, CellParser
from mpisgd.data.encoding.date_parser import count_dates, parse_dates
from mpisgd.data.encoding.names import ColumnResolver
from mpisgd.data.encoding.number_format import detect_number_format
from mpisgd.data.encoding.rescaling import DistinctSample, Rescaling
from mpisgd.data.encoding.schema import (
    BINNED,
    DATE,
    FEATURE,
    NUMBER,
    NUMERIC_ROLES,
    PROSE,
    TARGET,
    TEXT,
    WEIGHT,
    Column,
    Schema,
)
from mpisgd.data.encoding.table import Batch, Table
from mpisgd.data.encoding.tokenizer import tokenize_cells
from mpisgd.data.options import DATE_ORDERS, MAX_LEVEL_COUNT, ReadOptions
from mpisgd.errors import InputError, format_option

_MAX_INVALID_FRACTION = 0.05  # up to this fraction of a column's cells, text among numbers is an error
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|index|unnamed: 0)|.*[a-z]I[dD]")
_CONFLICTING_OPTIONS = {
    "target": (*NUMERIC_ROLES, "drop", "log", "text", "bin", "cross"),
    "offset": ("exposure", "categorical", "log", "text", "bin", "cross"),
    "exposure": ("categorical", "log", "text", "bin", "cross"),
    "weight": ("offset", "exposure", "categorical", "log", "text", "bin", "cross"),
    "categorical": ("numeric", "log", "text", "bin"),
    "text": ("numeric", "log", "bin", "cross"),
    "bin": ("log",),
    "cross": ("drop",),
}


def is_hex_code(text: str) -> bool:
    return bool(re.fullmatch(HEX_CODE_PATTERN, text))


def is_mostly_numeric(non_numeric_count: int, numeric_count: int) -> bool:
    """Return whether so few of a column's cells are non-numeric that they must be errors."""
    max_count = max(1, _MAX_INVALID_FRACTION * (numeric_count + non_numeric_count))
    return numeric_count > non_numeric_count and non_numeric_count <= max_count


def mark_zero_padded(column: Column) -> bool:
    """Make a feature column with a cell such as 007 categorical, unless that was tried. Return whether it changed."""
    if column.role != FEATURE or column.is_forced or column.is_zero_padded is not None:
        return False
    column.column_type, column.is_zero_padded, column.note = TEXT, True, ""
    return True


def is_prose(word_counts: Sequence[float] | np.ndarray, cell_count: int, level_count: int) -> bool:
    """Return whether cells with these `Tokens.word_counts` are free text, and not labels, names or addresses."""
    word_count, capitalized_count = word_counts
    is_long = word_count >= 6 * cell_count
    is_varied = 2 * level_count >= cell_count or level_count > (1000 if is_long else MAX_LEVEL_COUNT)
    is_phrase = word_count >= 2.5 * cell_count and capitalized_count <= 0.6 * word_count
    return bool(cell_count >= 10 and is_varied and (is_long or is_phrase))


def may_be_prose(column: Column, levels: arrow.Array, level_count: int, cell_count: int, margin: float = 1.25) -> bool:
    """Return `is_prose` with `margin` times the words of `levels`, which are a sample. ProseEncoder checks all rows."""
    if column.role != FEATURE or column.is_prose is False or not is_prose([np.inf, 0], cell_count, level_count):
        return False
    if not arrow.to_mask(pc.match_substring_regex(levels, r"\S\s+\S|\p{Han}")).any():
        return False  # which saves compiling the tokenizer
    word_counts = tokenize_cells(levels).word_counts * [margin, 1] * cell_count / len(levels)
    return is_prose(word_counts, cell_count, level_count)


def infer_date_order(cells: arrow.Array) -> str | None:
    """Return the order in which more of `cells` are dates, or None for a tie."""
    date_counts = np.count_nonzero(~np.isnan(parse_dates(cells)), axis=1)
    return None if date_counts[0] == date_counts[1] else DATE_ORDERS[date_counts.argmax()]


def infer_column_types(columns: list[Column], head: Batch, cell_parser: CellParser) -> None:
    """Set each column's type from the first rows, `head`."""
    row_count = head.row_count
    values, non_numeric, zero_padded = cell_parser.parse_numbers(
        [head.columns[column.index] for column in columns], row_count
    )
    text_rows = np.split(non_numeric % row_count, np.searchsorted(non_numeric, row_count * np.arange(1, len(columns))))
    padded_indices = set((zero_padded // row_count).tolist())
    for index, (column, rows) in enumerate(zip(columns, text_rows, strict=True)):
        numbers = values[index, ~np.isnan(values[index])]
        if len(rows):
            cells = arrow.take(head.get_text([column.index]), rows)
            if column.role == FEATURE and 2 * count_dates(cells) > len(rows) + len(numbers):
                column.column_type, column.date_order = DATE, cell_parser.options.dates or infer_date_order(cells)
            elif is_hex_code(head.get_cell(column.index, rows[0])) or not is_mostly_numeric(len(rows), len(numbers)):
                levels = pc.unique(cells)
                column.column_type = PROSE if may_be_prose(column, levels, len(levels), len(cells), 1) else TEXT
        elif column.role == FEATURE and len(numbers) and (numbers == np.rint(numbers)).all():
            if _IDENTIFIER_NAME.fullmatch(column.name):
                column.column_type = TEXT
                column.note = f"named like an identifier; {format_option('numeric')} reads it as a number"
            elif len(numbers) >= 20 and (np.diff(numbers) == 1).all():
                column.note = f"it seems to be a row number; {format_option('drop')} excludes it"
        if index in padded_indices and column.column_type == NUMBER:
            mark_zero_padded(column)


def _flag_float64_columns(columns: list[Column], head: Batch, cell_parser: CellParser) -> None:
    """Set `needs_float64` where the first rows need rescaling, which saves a second pass."""
    sample = DistinctSample(len(columns))
    sample.accumulate(cell_parser.parse_numbers([head.columns[c.index] for c in columns], head.row_count).values)
    for column, rescaling in zip(columns, sample.choose_rescalings(), strict=True):
        column.needs_float64 = rescaling != Rescaling()


def resolve_column_options(table: Table, options: ReadOptions) -> tuple[dict[str, set[int]], list[list[str]]]:
    """Return the column indices that each option names, and the column names of each cross."""
    resolver = ColumnResolver.from_table(table)
    list_options = ("drop", "categorical", "numeric", "log", "text", "bin")
    selected = {name: set(resolver.resolve_columns(getattr(options, name), name)) for name in list_options}
    for name in (TARGET, *NUMERIC_ROLES):
        selected[name] = set() if (item := getattr(options, name)) is None else {resolver.resolve_column(item, name)}
    crosses = resolver.resolve_crosses(options.cross)
    selected["cross"] = {index for cross in crosses for index in cross}
    for name, others in _CONFLICTING_OPTIONS.items():
        for other in others:
            if common := selected[name] & selected[other]:
                both = f"{format_option(name)} and {format_option(other)}"
                raise InputError(f"column {table.column_names[min(common)]!r} cannot be in both {both}")
    return selected, [[table.column_names[index] for index in cross] for cross in crosses]


def infer_schema(table: Table, options: ReadOptions, labelled: bool) -> Schema:
    if not table.has_header:
        table.read_head([])  # reports a malformed header as such, and not as an unknown column name
    if labelled and options.target is None:
        columns_text = ColumnResolver.from_table(table).describe_columns()
        raise InputError(f"{table.name}: name the column to predict with {format_option('target')}. {columns_text}")
    selected, crosses = resolve_column_options(table, options)
    columns = []
    for index, name in enumerate(table.column_names):
        role = next((role for role in (TARGET, *NUMERIC_ROLES) if index in selected[role]), FEATURE)
        column = Column(name, index, NUMBER, role, is_forced=True, is_logarithmic=index in selected["log"])
        if index in selected["bin"]:
            column.column_type, column.needs_float64 = BINNED, True
        elif index in selected["text"]:
            column.column_type = PROSE
        elif not (role in NUMERIC_ROLES or index in selected["numeric"] or column.is_logarithmic):
            is_text = index in selected["categorical"] or (index in table.categorical_indices and role == FEATURE)
            column.column_type, column.is_forced = TEXT if is_text else NUMBER, is_text
        if (labelled or role not in (TARGET, WEIGHT)) and (role in NUMERIC_ROLES or index not in selected["drop"]):
            columns.append(column)
    head = table.read_head([column.index for column in columns])
    cell_parser = detect_number_format(
        table, head, [c.index for c in columns if c.column_type in (NUMBER, BINNED)], options
    )
    if undecided := [column for column in columns if not column.is_forced]:
        infer_column_types(undecided, head, cell_parser)
    _flag_float64_columns([c for c in columns if c.column_type == NUMBER and c.role == FEATURE], head, cell_parser)
    return Schema(cell_parser, columns, crosses=crosses)
