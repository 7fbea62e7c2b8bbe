"""Finding columns by name, index or range."""

import re
import shlex
import unicodedata
from collections.abc import Iterable
from functools import cached_property

from mpisgd.data.encoding.table import Table, trim_cell
from mpisgd.data.labels import format_excerpt
from mpisgd.errors import InputError, format_option, is_command_line

_INDEX = re.compile(r"-?[0-9]{1,18}")
_RANGE = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


def normalize_name(name: str) -> str:
    """Return a form that is equal for variants of one name, such as `Median Income` and `median_income`."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFKC", name).casefold())


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Trim column names. An empty one becomes `Unnamed: 3` and a repeated one `x.1`, as in pandas."""
    result: dict[str, None] = {}
    repeat_counts: dict[str, int] = {}
    for index, original in enumerate(names):
        name = base = trim_cell(original) or f"Unnamed: {index}"
        while name in result:
            repeat_counts[base] = repeat_counts.get(base, 0) + 1
            name = f"{base}.{repeat_counts[base]}"
        result[name] = None
    return list(result)


def format_names(names: list[str], max_count: int = 40) -> str:
    shown = names if len(names) <= max_count else [*names[: max_count - 3], *names[-3:]]
    texts = [name if name.isprintable() and len(name) <= 40 else format_excerpt(name) for name in shown]
    if len(names) > max_count:
        texts.insert(-3, f"({len(names) - max_count:,} more)")
    return ", ".join(texts)


def format_text_option(name: str, text: str) -> str:
    """Return `format_option(name, text)` for a cell or a column name, quoted for the shell."""
    if not text.isprintable() or len(text) > 40:
        return format_option(name)
    if is_command_line.get() and text.startswith("-"):
        return f"{format_option(name)}={shlex.quote(text)}"
    return format_option(name, shlex.quote(text) if is_command_line.get() else text)


def extract_names(selectors: Iterable[str | None]) -> set[str]:
    """Return the normalized names, without indices and ranges, among the values of column options."""
    parts = {
        part.strip()
        for selector in selectors
        if selector
        for part in (selector, *re.split("[,:]", selector), *selector.split(","))
    }
    return {normalize_name(part) for part in parts if not (_INDEX.fullmatch(part) or _RANGE.fullmatch(part))} - {""}


class ColumnResolver:
    """Maps selectors to the indices of a table's columns. Negative indices count back from `column_count`."""

    def __init__(self, names: list[str], source: str, has_header: bool = True, column_count: int | None = None) -> None:
        self._names, self._source, self._has_header = names, source, has_header
        self._column_count = column_count or len(names)
        self._indices = {name: index for index, name in enumerate(names)}

    @classmethod
    def from_table(cls, table: Table) -> ColumnResolver:
        return cls(table.column_names, table.name, table.has_header, table.column_count)

    @cached_property
    def _normalized_indices(self) -> dict[str, int | None]:
        indices: dict[str, int | None] = {}
        for index, name in enumerate(map(normalize_name, self._names)):
            indices[name] = None if name in indices else index
        return indices

    def describe_columns(self) -> str:
        if not self._has_header:
            return f"It has no header, so its columns are 0 to {self._column_count - 1}"
        return f"Its columns are: {format_names(self._names[: self._column_count])}"

    def find_name(self, name: str) -> int | None:
        """Return the column with exactly this name, or else the only one with the same normalized name."""
        return self._indices[name] if name in self._indices else self._normalized_indices.get(normalize_name(name))

    def match_names(self, names: list[str]) -> list[int | None]:
        """Return `find_name` of each of another table's columns. No index is returned twice."""
        used: set[int | None] = {self._indices[name] for name in names if name in self._indices}
        indices = []
        for name in names:
            index = self.find_name(name)
            indices.append(index if name in self._indices or index not in used else None)
            used.add(index)
        return indices

    def resolve_column(self, selector: str, option: str) -> int:
        """Return the column that `selector`, a value of `option`, denotes. A name takes precedence over an index."""
        selector = selector.strip()
        if selector not in self._indices and _INDEX.fullmatch(selector):
            if -self._column_count <= int(selector) < len(self._names):
                return int(selector) + self._column_count * (int(selector) < 0)
        elif (index := self.find_name(selector)) is not None:
            return index
        raise InputError(
            f"{self._source}: has no column {selector!r} for {format_option(option)}. {self.describe_columns()}"
        )

    def resolve_columns(self, selectors: Iterable[str], option: str) -> list[int]:
        """Return the columns of lists such as `age,3,14-39`, each once, in the order given."""
        indices: list[int] = []
        for selector in selectors:
            for part in [selector] if selector in self._indices else filter(None, map(str.strip, selector.split(","))):
                if part not in self._indices and (ends := _RANGE.fullmatch(part)):
                    first, last = sorted(self.resolve_column(end, option) for end in ends.groups())
                    indices += range(first, last + 1)
                else:
                    indices.append(self.resolve_column(part, option))
        return list(dict.fromkeys(indices))

    def resolve_crosses(self, selectors: Iterable[str]) -> list[list[int]]:
        """Return the columns of each cross in lists such as `site:device,age:3`. Each cross is returned once."""
        crosses: dict[tuple[int, ...], list[int]] = {}
        for text in filter(None, (part.strip() for selector in selectors for part in selector.split(","))):
            if len(indices := [self.resolve_column(name, "cross") for name in text.split(":")]) < 2:
                raise InputError(f"{format_option('cross')} takes two or more columns joined by ':', got {text!r}")
            crosses.setdefault(tuple(sorted(indices)), indices)
        return list(crosses.values())


def align_columns(names: list[str], path: str, first_names: list[str], first_path: str) -> list[int]:
    """Return the index in `names` of each column of a data set's first file."""
    indices = ColumnResolver(names, path).match_names(first_names)
    absent = [name for name, index in zip(first_names, indices, strict=True) if index is None]
    matched = set(indices)
    extra = [name for index, name in enumerate(names) if index not in matched]
    if absent or extra:
        problem = f"lacks {format_names(absent, 10)}" if absent else f"also has {format_names(extra, 10)}"
        raise InputError(f"{path}: must have the same columns as {first_path}, but {problem}")
    return [index for index in indices if index is not None]
