"""The type and role of each column that is read, and the format in which an encoding is stored."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

import numpy as np

from mpisgd.data.offsets import OFFSET_ROLES
from mpisgd.data.rescaling import Rescaling
from mpisgd.data.shard import Encoding
lazy from mpisgd.data.encoding.cell_parser import CellParser  # pyarrow is slow to import

VERSIONS = (1, 2)  # an encoding has version 1 unless it needs more, so that older releases can apply it

# These values are stored, as an entry's "kind".
NUMBER, DATE, TEXT, HASHED, UNUSED = "number", "date", "text", "hashed", "unused"
BINNED, PROSE = "binned", "prose"
FEATURE, TARGET, WEIGHT = "feature", "target", "weight"
NUMERIC_ROLES = (WEIGHT, *OFFSET_ROLES)  # each is also the name of an option

# The codes of an unused entry's "why". They are part of format version 1 and of checkpoint identities,
# so their bytes are fixed. They are never displayed.
EMPTY, IDENTIFIER, DROPPED = "it is empty", "nearly every row differs, like an identifier", "named in --drop"

type DatePart = Literal["month", "weekday", "hour"]


class Entry(TypedDict, total=False):
    """One column of a stored encoding (docs/columns.md). Checkpoint identities depend on the key order."""

    name: str
    kind: str
    fill: float  # number, date: replaces a missing value
    flag: bool  # number, date, binned: whether an indicator marks missing values
    log: bool  # number
    shift: float  # number, date: the feature is (value - shift) / scale. Both are absent if they change nothing
    scale: float
    month: list[str]  # date: the levels of each part, or none if the part is constant
    weekday: list[str]
    hour: list[str]
    order: str | None  # date
    levels: list[str]  # text: "" is the missing value
    buckets: int  # hashed, prose
    bins: int  # binned: how many were requested
    edges: list[float]  # binned: the upper bounds of all bins but the last
    labels: list[str] | None  # target: None if it is numeric
    why: str  # unused


class CrossEntry(TypedDict, total=False):
    columns: list[str]
    centers: list[float]  # of the numeric columns, which enter as (feature - center) / scale
    scales: list[float]
    buckets: int  # only if the combinations of levels are hashed


@dataclass
class Column:
    """How to parse one column of a table."""

    name: str
    index: int
    column_type: str = NUMBER
    role: str = FEATURE
    is_forced: bool = False  # whether an option or the Arrow type set `column_type`
    is_logarithmic: bool = False
    date_order: str | None = None  # one of DATE_ORDERS; None if no date may depend on it
    needs_float64: bool = False  # whether a numeric column may be rescaled, and so must not be rounded first
    accepts_booleans: bool = False  # whether a numeric column reads true and false as 1 and 0
    is_zero_padded: bool | None = None  # True: text because of cells such as 007; False: numeric despite them
    is_prose: bool | None = None  # False once all rows have shown that it is not free text
    note: str = ""  # appended to the column's line in the summary


@dataclass
class Schema:
    cell_parser: CellParser
    columns: list[Column]
    kept_indices: list[int] = field(default_factory=list)  # columns that are passed through as text
    crosses: list[list[str]] = field(default_factory=list)  # the names of the columns of each, during training

    @property
    def column_indices(self) -> list[int]:
        return sorted({*self.kept_indices, *(column.index for column in self.columns)})

    def select_columns(self, *column_types: str) -> list[Column]:
        return [column for column in self.columns if column.column_type in column_types]

    def find_column(self, role: str) -> Column | None:
        return next((column for column in self.columns if column.role == role), None)


def select_version(entries: list[Entry], crosses: list[CrossEntry]) -> int:
    return (
        2
        if crosses or any("shift" in entry or entry["kind"] in (BINNED, PROSE, *OFFSET_ROLES) for entry in entries)
        else 1
    )


def count_numeric_features(encoding: Encoding) -> int | None:
    """Return how many leading features are a table's numbers and dates, or None for a matrix.

    The other features are indicators, or are already scaled.
    """
    return sum(entry["kind"] in (NUMBER, DATE) for entry in encoding["columns"]) if "columns" in encoding else None


def get_column_rescaling(encoding: Encoding) -> Rescaling:
    """Return the shifts and scales by which a table's numbers and dates became the leading features."""
    entries = [entry for kind in (NUMBER, DATE) for entry in encoding.get("columns", ()) if entry["kind"] == kind]
    features = [index for index, entry in enumerate(entries) if "shift" in entry]
    shift, scale = (np.array([entries[index][key] for index in features], np.float64) for key in ("shift", "scale"))
    return Rescaling(np.array(features, np.int64), shift, scale)
