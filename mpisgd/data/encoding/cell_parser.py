"""Parsing text cells as numbers or as the keys of levels, in all the notations that files use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.encoding.cells import MISSING_KEY, compute_keys, is_ascii, parse_decimals
from mpisgd.data.encoding.table import cast_to_text
from mpisgd.data.options import ReadOptions

HEX_CODE_PATTERN = r"(?=\D*\d)[0-9a-fA-F]{6,}"  # a hexadecimal identifier, which may consist of digits only

_MISSING_VALUES = ("", "?", "NA", "N/A", "NaN", "NaT", "null", "<NA>", "\\N", "#N/A", "#NA", "n.a.")
# These may be real levels of a categorical column.
_MISSING_NUMBERS = ("None", "nil", "missing", "-nan", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}")

# From spreadsheet notations of a number to the plain one, as (pattern, replacement).
_NUMBER_SUBSTITUTIONS = (
    ('[$€£¥"]', ""),
    (r"^\s+|\s+$", ""),
    ("\N{MINUS SIGN}", "-"),
    (r"^\((.*)\)$", r"-\1"),
    (r"^([^-]*\d)-$", r"-\1"),
    (r" ?%$", "e-2"),
)


def list_missing_values(options: ReadOptions, is_numeric: bool) -> list[str]:
    excluded = {text.lower() for text in options.not_missing if text}
    defaults = [text for text in _MISSING_VALUES + _MISSING_NUMBERS * is_numeric if text.lower() not in excluded]
    return [*(form for text in defaults for form in (text, text.lower(), text.upper())), *options.missing]


def normalize_unicode(cells: Array) -> Array:
    """Return `cells` with one form of each accented letter, no-break space and full-width digit."""
    return cells if is_ascii(cells) else pc.utf8_normalize(cells, "NFKD")


class ParsedNumbers(NamedTuple):
    values: np.ndarray  # (column_count, row_count) float64; NaN where missing or non-numeric
    non_numeric_cells: np.ndarray  # ascending flat indices into `values`; infinity is non-numeric
    zero_padded_cells: np.ndarray  # likewise: integers such as 007


@dataclass(frozen=True)
class CellParser:
    """The notation of one data set. `options` gives the missing values and the case sensitivity."""

    options: ReadOptions
    decimal_separator: str = "."
    thousands_separator: str = ""  # besides spaces and apostrophes

    def _compute_keys(self, cells: Array, missing_keys: np.ndarray) -> np.ndarray:
        def hash_bytes(cells: Array) -> np.ndarray:
            keys = np.empty(len(cells), np.uint64)
            compute_keys(*arrow.text_buffers(cells), fold_case, ord(self.decimal_separator), missing_keys, keys)
            return keys

        fold_case = not self.options.match_case
        keys = hash_bytes(cells)
        if not is_ascii(cells):
            rows = np.flatnonzero(~arrow.to_mask(pc.string_is_ascii(cells)))
            coded = arrow.take(cells, rows).dictionary_encode()
            levels = normalize_unicode(coded.dictionary)
            keys[rows] = hash_bytes(pc.utf8_lower(levels) if fold_case else levels)[arrow.to_numpy(coded.indices, "i4")]
        return keys

    @cached_property
    def _missing_keys(self) -> list[np.ndarray]:
        values = [arrow.from_strings(list_missing_values(self.options, is_numeric)) for is_numeric in (False, True)]
        return [np.unique(self._compute_keys(cells, np.empty(0, np.uint64))) for cells in values]

    def hash_cells(self, cells: Array, is_numeric: bool = False) -> np.ndarray:
        """Return a 64-bit key per cell, equal for all notations of a level, or MISSING_KEY."""
        return self._compute_keys(cells, self._missing_keys[is_numeric])

    def hash_strings(self, levels: Sequence[str]) -> np.ndarray:
        return self.hash_cells(arrow.from_strings(levels))

    def _parse_plain(self, cells: Array) -> tuple[np.ndarray, np.ndarray]:
        values, irregular = np.empty(len(cells)), np.empty(len(cells), np.int64)
        count = parse_decimals(*arrow.text_buffers(cells), ord(self.decimal_separator), values, irregular)
        return values, irregular[:count]

    def _parse_formatted(self, cells: Array) -> np.ndarray:
        cells = normalize_unicode(cells)
        for pattern, replacement in _NUMBER_SUBSTITUTIONS:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        group = f"[ '\N{RIGHT SINGLE QUOTATION MARK}{re.escape(self.thousands_separator)}]"
        grouped = rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}([{self.decimal_separator}]\d*)?(e-2)?$"
        ungrouped = pc.replace_substring_regex(cells, group, "")
        return self._parse_plain(pc.if_else(pc.match_substring_regex(cells, grouped), ungrouped, cells))[0]

    def _parse_text(self, cells: Array) -> ParsedNumbers:
        values, irregular = self._parse_plain(cells)
        is_padded = ~np.isnan(values[irregular])
        unparsed = irregular[~is_padded]
        if len(unparsed):
            unparsed = unparsed[self.hash_cells(arrow.take(cells, unparsed), is_numeric=True) != MISSING_KEY]
        if len(unparsed):
            rows = unparsed[~arrow.to_mask(pc.match_substring_regex(arrow.take(cells, unparsed), "[A-DF-Za-df-z]"))]
            coded = arrow.take(cells, rows).dictionary_encode()
            values[rows] = self._parse_formatted(coded.dictionary)[arrow.to_numpy(coded.indices, "i4")]
        return ParsedNumbers(values, unparsed[np.isnan(values[unparsed])], irregular[is_padded])

    @cached_property
    def _sentinel_values(self) -> np.ndarray:
        """The numbers among `options.missing`, such as -999."""
        return self._parse_plain(arrow.from_strings(self.options.missing))[0]

    def parse_numbers(self, columns: list[Array], row_count: int) -> ParsedNumbers:
        """Convert `columns` of strings, integers or floats, each of `row_count` cells."""
        is_text = np.array([column.type == pa.string() for column in columns], bool)
        values, non_numeric, zero_padded = ParsedNumbers(np.empty(0), *np.empty((2, 0), np.int64))
        if texts := [column for column, is_string in zip(columns, is_text, strict=True) if is_string]:
            values, non_numeric, zero_padded = self._parse_text(pa.concat_arrays(texts))
        values = values.reshape(len(texts), row_count)
        if not is_text.all():
            parsed, values = values, np.empty((len(columns), row_count))
            values[is_text] = parsed
            for index in np.flatnonzero(~is_text):
                column = columns[index]
                values[index] = arrow.to_numpy(column, column.type.to_pandas_dtype())
                if column.null_count:
                    values[index, arrow.to_mask(column.is_null())] = np.nan
            shifts = (np.flatnonzero(is_text) - np.arange(len(texts))) * row_count
            non_numeric, zero_padded = (c + shifts[c // max(row_count, 1)] for c in (non_numeric, zero_padded))
            if len(infinite := np.flatnonzero(np.isinf(values))):
                # `--missing inf` applies to typed columns as it does to text.
                keys = self.hash_cells(cast_to_text(arrow.from_numpy(values.flat[infinite])), is_numeric=True)
                non_numeric = np.union1d(non_numeric, infinite[keys != MISSING_KEY])
                values.flat[infinite] = np.nan
        if self.options.missing:
            values[np.isin(values, self._sentinel_values)] = np.nan
            zero_padded = zero_padded[~np.isnan(values.take(zero_padded))]
        return ParsedNumbers(values, non_numeric, zero_padded)
