"""Detecting from a table's first rows whether its numbers have a decimal point or a decimal comma."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.cells import MISSING_KEY
from mpisgd.data.encoding.table import Batch, Table
from mpisgd.data.labels import format_excerpt
from mpisgd.data.options import ReadOptions
from mpisgd.errors import InputError, format_option

_OTHER = {".": ",", ",": "."}


def detect_number_format(table: Table, head: Batch, indices: list[int], options: ReadOptions) -> CellParser:
    """Return a parser with the separators of the columns at `indices`. `1,234` alone is ambiguous: an error."""
    indices = [index for index in indices if head.columns[index].type == pa.string()]
    cells, shape = head.get_text(indices), (len(indices), head.row_count)
    decimal = options.decimal or _OTHER.get(options.thousands or "")
    parsers = {
        separator: CellParser(options, separator, options.thousands or _OTHER[separator]) for separator in _OTHER
    }

    def reject_cells(mask: np.ndarray, problem: str) -> None:
        for column, row in np.argwhere(mask)[:1].tolist():
            text, name = format_excerpt(head.get_cell(indices[column], row)), table.column_names[indices[column]]
            raise InputError(f"{head.format_location(row)}: column {name!r} holds {text}, {problem}")

    is_parsed = {s: ~np.isnan(p.parse_numbers([cells], len(cells))[0].reshape(shape)) for s, p in parsers.items()}
    is_present = parsers["."].hash_cells(cells, is_numeric=True).reshape(shape) != MISSING_KEY
    present_counts = is_present.sum(axis=1, keepdims=True)
    is_numeric = 2 * (is_parsed["."] | is_parsed[","]).sum(axis=1, keepdims=True) > present_counts
    requires = {separator: is_parsed[separator] & ~is_parsed[_OTHER[separator]] & is_numeric for separator in _OTHER}
    if not decimal and (requires["."].any() or requires[","].any()):
        decimal = "," if requires[","].sum() > requires["."].sum() else "."
    if decimal:
        conflicts = requires[_OTHER[decimal]]
        hint = "Correct {}, or name the column in {} or {}.".format(
            *map(format_option, ("decimal", "categorical", "drop"))
        )
        is_majority = 2 * conflicts.sum(axis=1, keepdims=True) > present_counts
        reject_cells(conflicts & is_majority, f"but the decimal separator is {decimal!r}. {hint}")
        return parsers[decimal]
    # A point is a decimal point, except in a file with semicolons, which usually has decimal commas.
    has_separator = arrow.to_mask(pc.match_substring_regex(cells, "[.,]" if table.separator == ";" else ","))
    hint = f"Give {format_option('decimal', '.')} or {format_option('decimal', ',')}"
    is_ambiguous = is_parsed["."] & is_numeric & has_separator.reshape(shape)
    reject_cells(is_ambiguous, f"where the separator could be for decimals or thousands. {hint}")
    return CellParser(options, ".", options.thousands or "")
