"""Input options. Each is declared once here, and its command-line flag is derived from the declaration."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

from mpisgd.errors import InputError, format_option

DATE_ORDERS = ("day-first", "month-first")
MAX_LEVEL_COUNT = 10_000  # a text column with more is hashed
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

# An option's scope selects the commands that have its flag, and its group in their help.
COLUMNS, LABELLED, TRAINING, TEXT_FILES = "columns", "labelled", "training", "text files"


def declare_option(description: str, metavar: Any = None, default: Any = None, scope: str | None = TEXT_FILES) -> Any:
    """Return a ReadOptions field. A tuple as `metavar` lists the valid values, and `default=()` makes a list option."""
    return field(default=default, metadata={"help": description, "metavar": metavar, "scope": scope})


def _declare_columns(description: str) -> Any:
    return declare_option(description, "COL,...", (), TRAINING)


@dataclass(frozen=True)
class ReadOptions:
    """How to read input. None means that the value is detected from the file or taken from the model."""

    target: str | None = declare_option("a table's target column (default: a model's own)", "COL", scope=COLUMNS)
    labels: str | None = declare_option("the targets of a .npy or .npz matrix", "Y.npy", scope=LABELLED)
    weight: str | None = declare_option("sample weights: a column, or for a matrix a .npy file", "COL", scope=LABELLED)
    offset: str | None = declare_option(
        "a known term of each row's score: a column, or for a matrix a .npy file", "COL", scope=COLUMNS
    )
    exposure: str | None = declare_option(
        "each row's positive exposure, whose logarithm is an offset: a column or a .npy file", "COL", scope=COLUMNS
    )
    skip_unlabelled: bool = declare_option("skip a table's rows whose target is missing", None, False, LABELLED)
    drop: tuple[str, ...] = _declare_columns("columns to exclude")
    categorical: tuple[str, ...] = _declare_columns("columns to one-hot encode, whatever their detected type")
    numeric: tuple[str, ...] = _declare_columns("columns to read as numbers, whatever their detected type")
    log: tuple[str, ...] = _declare_columns("heavy-tailed columns, transformed to sign(x) * log(1 + |x|)")
    text: tuple[str, ...] = _declare_columns("free-text columns, encoded as hashed words and word pairs")
    cross: tuple[str, ...] = declare_option("interactions of columns, such as site:device", "COL:COL,...", (), TRAINING)
    bin: tuple[str, ...] = _declare_columns("numeric columns to one-hot encode by quantile bins")
    bins: int = declare_option("the number of quantile bins per column (default: 16)", "N", 16, TRAINING)
    hash_bits: int = declare_option(
        f"hash free text, and over {MAX_LEVEL_COUNT:,} levels, to 2**N features (default: 20)", "N", 20, TRAINING
    )
    match_case: bool = declare_option("compare levels and labels case-sensitively", None, False, TRAINING)
    keep: tuple[str, ...] = declare_option("columns that a ChunkReader passes through as text", "COL,...", (), None)
    warm_start: bool = declare_option("add new levels to the encoding that is read in", None, False, None)
    rescales_by_head: bool = declare_option("rescale a matrix by its first rows, as release 0.2 did", None, False, None)
    format: str | None = declare_option("LIBSVM text, or a table with any separator", ("libsvm", "csv"))
    index_base: int | None = declare_option("the index of the first feature in LIBSVM text", (0, 1))
    charset: str = declare_option("the character set, such as cp1252 or utf-16 (default: utf-8)", "NAME", "utf-8")
    separator: str | None = declare_option(
        "the cell separator: a character, a string such as ::, `tab` or `space`", "CHAR"
    )
    header: bool | None = declare_option("whether the first row holds the column names")
    skip_lines: int | None = declare_option("lines to skip above the table in each file", "N")
    skip_footer: int | None = declare_option("lines to skip below the table in each file, such as totals", "N")
    no_quotes: bool = declare_option('read " as an ordinary character', default=False)
    decimal: str | None = declare_option("the decimal separator, '.' or ','", "CHAR")
    thousands: str | None = declare_option("the thousands separator, as in 1,234.5", "CHAR")
    missing: tuple[str, ...] = declare_option("a value to treat as missing; repeatable", "TEXT", ())
    not_missing: tuple[str, ...] = declare_option("a value not to treat as missing, such as NA; repeatable", "TEXT", ())
    dates: str | None = declare_option("the field order of dates such as 01/02/2024", DATE_ORDERS)

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        names = [option.name for option in fields(cls) if option.metadata["scope"]]
        if unknown := sorted(keywords.keys() - {*names, "keep"}):
            raise InputError(f"unknown input option {unknown[0]!r}. The options are: {', '.join(names)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, metavar = getattr(self, option.name), option.metadata["metavar"]
            if option.default == ():
                items = [value] if isinstance(value, str | int) else () if value is None else value
                items = [":".join(map(str, item)) if isinstance(item, tuple | list) else item for item in items]
                object.__setattr__(self, option.name, tuple(map(str, items)))
            elif isinstance(metavar, tuple):
                self._check_option(option.name, value in (None, *metavar), " or ".join(map(str, metavar)))
            elif metavar == "N":
                self._check_option(option.name, (value or 0) >= 0, "0 or more")
            elif metavar and value is not None:
                object.__setattr__(self, option.name, str(value))
        object.__setattr__(self, "separator", _SEPARATOR_NAMES.get(self.separator or "", self.separator))
        self._check_option("hash_bits", self.hash_bits in range(4, 28), "from 4 to 27")
        self._check_option("bins", self.bins in range(2, MAX_LEVEL_COUNT + 1), f"from 2 to {MAX_LEVEL_COUNT:,}")
        self._check_option("decimal", self.decimal in (None, ".", ","), "'.' or ','")
        self._check_option("charset", _is_charset(self.charset), "a character set such as utf-8, cp1252 or utf-16")
        value = self.thousands
        is_valid = value is None or (len(value) == 1 and not value.isalnum() and value != self.decimal)
        self._check_option("thousands", is_valid, "one character other than the decimal separator")
        value = self.separator
        is_valid = value is None or (value.isascii() and len(value) > 0 and set(value).isdisjoint('"\r\n\0'))
        self._check_option("separator", is_valid, "ASCII text without quotes and line ends, `tab` or `space`")

    @property
    def stream_charset(self) -> str:
        """The character set that a file is transcoded from as a stream, in which ranks cannot seek.

        One that extends ASCII is left out: it is split like UTF-8, and decoded block by block.
        """
        return "utf-8" if b'a,"\n'.decode(self.charset, "replace") == 'a,"\n' else self.charset

    @property
    def block_charset(self) -> str:
        return self.charset if self.stream_charset == "utf-8" else "utf-8"

    def list_vector_paths(self) -> list[str]:
        """Return the values of the options that name a matrix's companion files."""
        return [path for name in VECTOR_OPTIONS if (path := getattr(self, name))]

    def list_selectors(self) -> list[str]:
        """Return the values of all options that select columns."""
        values = [getattr(self, name) for name in COLUMN_OPTIONS]
        return [
            selector for value in filter(None, values) for selector in ([value] if isinstance(value, str) else value)
        ]

    def _check_option(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise InputError(f"{format_option(name)} must be {expected}, got {getattr(self, name)!r}")

    def reject_options(self, names: Iterable[str], reason: str) -> None:
        """Raise InputError if any option in `names` was given: ignoring it would train on unintended data."""
        for name in names:
            if getattr(self, name) != getattr(ReadOptions, name):
                raise InputError(f"{format_option(name)} does not apply: {reason}")


COLUMN_OPTIONS = tuple(option.name for option in fields(ReadOptions) if str(option.metadata["metavar"])[:3] == "COL")
VECTOR_OPTIONS = ("labels", "weight", "offset", "exposure")  # each names a .npy file if the data is a matrix


def _is_charset(name: str) -> bool:
    try:
        return bool(b"text".decode(name, "replace"))
    except LookupError, UnicodeError:
        return False
