"""What the levels of a column that was parsed as text say about its type."""

import re

import numpy as np
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.schema_inference import is_hex_code, is_mostly_numeric
from mpisgd.data.encoding.table import trim_cell
from mpisgd.data.encoding.vocabulary import ColumnLevels

_MAX_ANNOTATION_LEVELS, _MIN_NUMERIC_LEVELS = 5, 21  # of a numeric column with a few kinds of annotation
_MIN_NUMERIC_LEVEL_RATIO = 6  # of distinct integers to distinct annotations; ticket numbers have about 3
_FAILED_NUMBER = re.compile(r"(?i)[-+]?inf(inity)?|#[A-Z/0]+[!?]")  # the last is a spreadsheet's error value


def find_annotations(levels: ColumnLevels, cell_parser: CellParser) -> list[str]:
    """Return the non-numeric levels if the column holds measurements besides them, and otherwise none."""
    [values], text_indices, _ = cell_parser.parse_numbers([levels.texts], len(levels.texts))
    numbers = values[~np.isnan(values)]
    if not (len(numbers) and len(text_indices)):
        return []
    texts = arrow.take(levels.texts, text_indices)
    text_count, number_count = levels.cell_counts[text_indices].sum(), levels.cell_counts[~np.isnan(values)].sum()
    has_many_numbers = len(numbers) >= _MIN_NUMERIC_LEVELS
    is_fractional = 2 * np.count_nonzero(numbers % 1) > len(numbers)
    is_numeric = (
        all(_FAILED_NUMBER.fullmatch(trim_cell(text.as_py())) for text in texts)
        or (len(texts) <= _MAX_ANNOTATION_LEVELS and (has_many_numbers or 2 * len(numbers) > number_count > text_count))
        or (has_many_numbers and len(numbers) >= len(texts) * (1 if is_fractional else _MIN_NUMERIC_LEVEL_RATIO))
        or (not levels.is_truncated and is_mostly_numeric(text_count, number_count))
    )
    annotations = list(map(trim_cell, texts.to_pylist())) if is_numeric else []
    return [] if all(map(is_hex_code, annotations)) else annotations


def is_zero_padded(levels: ColumnLevels, has_padded_cell: bool) -> bool:
    """Return whether most cells are digit strings of the widths that have zero padding, and few lack that padding."""
    texts = pc.ascii_trim(levels.texts, ' \t"')
    is_digits, widths = arrow.to_mask(pc.ascii_is_decimal(texts)), np.diff(arrow.text_buffers(texts)[1])
    is_padded = is_digits & (widths > 1) & arrow.to_mask(pc.starts_with(texts, "0"))
    counts, padded_widths = levels.cell_counts, np.unique(widths[is_padded])
    if not is_padded.any():  # a sample of the levels may lack the padded ones: require one width
        return has_padded_cell and np.bincount(widths, counts * is_digits).max(initial=0) >= 0.9 * counts.sum()
    short_count = counts[is_digits & (widths < padded_widths[0])].sum()
    code_count = short_count + counts[is_digits & np.isin(widths, padded_widths)].sum()
    return bool(2 * code_count >= counts.sum() and short_count <= 4 * counts[is_padded].sum())
