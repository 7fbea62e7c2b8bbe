"""Parsing dates and times, such as 2024-01-31 13:05, 1/31/24 1:05 PM or 31 Jan 2024. A time zone is ignored.

Cells are grouped by shape, which is their text with every digit replaced by 0. A shape determines the format
with which Arrow parses its group, so that one column may mix formats.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.arrow import Array

MONTHS = "January February March April May June July August September October November December".split()
_MONTH_NUMBERS = {name[:3].lower(): f"{number:02}" for number, name in enumerate(MONTHS, 1)}
_NAME = f"(?i:{'|'.join(_MONTH_NUMBERS)})[A-Za-z]{{0,6}}"
_SHAPE = re.compile(
    rf'[\0- "]*(?P<parsed>((?:0000|00?)(?!0)|{_NAME})([-,./]? ?)(00?(?!0)|{_NAME})([-,./]? ?)(0000|00?)'
    r"(?:(?P<gap>,?[ T])(?P<time>00?:00(?::00?)?))?)"
    r'(?(time)(?:(?<=:00)\.0*)? ?(?P<suffix>[-+A-Za-z].{0,8}?)?)[\0- "]*',
    re.ASCII,
)
_ISO_SHAPE = re.compile("0000-00-00([ T]00:00(:00)?)?")
_MIN_SECONDS = -62_135_596_800  # 0001-01-01


class _DateFormat(NamedTuple):
    start: int  # strptime reads cell[start:stop]
    stop: int
    formats: tuple[str, str]  # in each of DATE_ORDERS
    month_name: tuple[int, int, str] | None  # its range in that slice, and its number: strptime's %b needs a locale
    period: str  # "am", "pm" or ""


@lru_cache(4096)
def _infer_format(shape: str) -> _DateFormat | None:
    if not (match := _SHAPE.fullmatch(shape)):
        return None
    first, gap, second, second_gap, third = match.group(2, 3, 4, 5, 6)
    names = [group for group in (2, 4) if match[group].isalpha()]
    if len(names) > 1 or not (names or (gap[:1] == second_gap[:1] and gap[:1] in ("-", ".", "/"))):
        return None
    is_version = not names and gap[0] == "." and len(third) == 2 and len(first + second) < 4  # such as 1.2.10
    if first == "0000":
        orders = ["Ymd"] * 2 * (third != "0000")
    else:
        year = "Y" if third == "0000" else "y"
        fields = ["md"] * 2 if names == [2] else ["dm"] * 2 if names or gap[0] == "." else ["dm", "md"]
        orders = [order + year for order in fields if third != "0" and not is_version]
    if not orders:
        return None
    start, stop = match.span("parsed")
    month_name = None
    if names:  # the spaces separate its number from an adjacent day or year
        name_start, name_stop = match.span(names[0])
        month_name = name_start - start, name_stop - start, f" {_MONTH_NUMBERS[match[names[0]][:3].lower()]} "
    pads = [" " * (group in names) for group in (2, 4)]
    time = match["gap"] + "%H:%M" + ":%S" * (match["time"].count(":") - 1) if match["time"] else ""
    day_first, month_first = (f"%{o[0]}{pads[0]}{gap}%{o[1]}{pads[1]}{second_gap}%{o[2]}{time}" for o in orders)
    period = (match["suffix"] or "")[:2].lower()
    return _DateFormat(start, stop, (day_first, month_first), month_name, period * (period in ("am", "pm")))


def _parse_group(cells: Array, shape: str, date_format: _DateFormat) -> np.ndarray:
    """Return the seconds of cells of one shape: (2, len(cells)), or (1, len(cells)) if the order is immaterial."""
    start, stop, formats, month_name, period = date_format
    if stop - start < len(shape):
        cells = pc.binary_slice(cells.view(pa.binary()), start, stop).view(pa.string())
    if month_name:
        cells = pc.binary_replace_slice(cells, *month_name)
    parsed, leap_seconds = [], np.zeros(1, bool)
    if _ISO_SHAPE.fullmatch(shape[start:stop]):
        with suppress(pa.ArrowInvalid):  # a cast is faster than strptime, but rejects all cells for an invalid one
            parsed = [cells.cast(pa.timestamp("s"))]
    if not parsed:
        if formats[0].endswith("%S") and (is_leap := arrow.to_mask(pc.ends_with(cells, ":60"))).any():
            cells, leap_seconds = pc.replace_substring_regex(cells, ":60$", ":59"), is_leap  # Arrow rejects :60
        parsed = [pc.strptime(cells, text, "s", error_is_null=True) for text in dict.fromkeys(formats)]
    seconds = np.array([np.where(arrow.to_mask(p.is_null()), np.nan, arrow.to_numpy(p, np.int64)) for p in parsed])
    if period:
        seconds += 43200 * ((period == "pm") - seconds // 43200 % 2)
    return np.where(seconds >= _MIN_SECONDS, seconds + leap_seconds, np.nan)


def _group_cells(cells: Array) -> Iterable[tuple[str, np.ndarray | slice]]:
    """Return each distinct text of `cells` with its rows."""
    if len(cells) and cells[1:].equals(cells[:-1]):
        return [(cells[0].as_py(), slice(None))]
    coded = cells.dictionary_encode()
    codes = arrow.to_numpy(coded.indices, np.int32).astype(np.min_scalar_type(len(coded.dictionary)))  # sorts faster
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return zip(coded.dictionary.to_pylist(), groups, strict=False)


def parse_dates(cells: Array) -> np.ndarray:
    """Return (2, len(cells)) seconds since 1970, reading 01/02/2024 in each of DATE_ORDERS; NaN where that fails."""
    text, offsets = arrow.text_buffers(cells)
    text = text[offsets[0] : offsets[-1]]
    digits = text - np.uint8(ord("0"))
    buffers = [None, pa.py_buffer(offsets - offsets[0]), pa.py_buffer(text - digits * (digits < 10))]
    shapes = pa.Array.from_buffers(pa.string(), len(cells), buffers)
    seconds = np.full((2, len(cells)), np.nan)
    for shape, rows in _group_cells(shapes):
        if len(shape) < 256 and (date_format := _infer_format(shape)):
            group = cells if isinstance(rows, slice) else arrow.take(cells, rows)
            seconds[:, rows] = _parse_group(group, shape, date_format)
    return seconds


def count_dates(cells: Array) -> int:
    cells = cells.filter(pc.match_substring_regex(cells, rf"\d[-,./ ]|{_NAME}"))  # other text has many shapes
    return int(np.count_nonzero(~np.isnan(parse_dates(cells)).all(axis=0)))
