"""Formatting of predictions as CSV lines."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.arrow import Array

_FORMULA_PATTERN = r"^\s*[-+=@](?s:.)|^[\t\r]"  # a spreadsheet evaluates this, unless it is a number
_NUMBER_PATTERN = r"^[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?$"
_SPECIAL_CHARACTER_PATTERN = r'[",;\t\r\n]'  # a spreadsheet may split at any of these


def _concatenate(*parts: Array | str) -> Array:
    arrays = (arrow.scalar(part) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*arrays)


def _quote_cells(cells: Array, pattern: str) -> Array:
    if not arrow.to_mask(needs_quotes := pc.match_substring_regex(cells, pattern)).any():
        return cells
    return pc.if_else(needs_quotes, _concatenate('"', pc.replace_substring(cells, '"', '""'), '"'), cells)


def format_text(cells: Array) -> Array:
    """Return `cells` as CSV fields, with an apostrophe before text that a spreadsheet would evaluate as a formula."""
    if arrow.to_mask(is_formula := pc.match_substring_regex(cells, _FORMULA_PATTERN)).any():
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, _NUMBER_PATTERN))
        cells = pc.if_else(is_formula, _concatenate("'", cells), cells)
    return _quote_cells(cells, _SPECIAL_CHARACTER_PATTERN)


def format_labels(names: list[str], as_csv: bool) -> Array:
    """Return labels as CSV fields, or as plain text, where only a label with a line break is quoted."""
    cells = arrow.from_strings(names)
    return format_text(cells) if as_csv else _quote_cells(cells, r"[\r\n]")


def format_numbers(values: np.ndarray) -> Array:
    """Return the shortest round-trip representation of each value."""
    return arrow.from_numpy(values).cast(pa.string())


def format_probabilities(probabilities: np.ndarray, separator: str) -> Array:
    """Return one string per row of `probabilities` (rows, classes), at float32 precision."""
    row_count, class_count = probabilities.shape
    offsets = arrow.from_numpy(np.arange(row_count + 1, dtype=np.int32) * np.int32(class_count))
    cells = format_numbers(probabilities.astype(np.float32).ravel())
    return pc.binary_join(pa.ListArray.from_arrays(offsets, cells), arrow.scalar(separator))


def format_lines(columns: list[Array], separator: str) -> bytes:
    parts = [part for column in columns for part in (column, separator)]
    text, offsets = arrow.text_buffers(_concatenate(*parts[:-1], "\n"))
    return text[offsets[0] : offsets[-1]].tobytes()


def format_header(names: list[str], separator: str) -> bytes:
    return (separator.join(format_text(arrow.from_strings(names)).to_pylist()) + "\n").encode()
