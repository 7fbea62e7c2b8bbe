"""Validation of targets and sample weights, and merging of label names across ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data.shard import Labels
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

MAX_ORIGINAL_TEXT_COUNT = 10_000  # more distinct numbers than this are not classes
MAX_TEXT_LABEL_COUNT = 100_000

LocationFormatter = Callable[[int], str]  # row index -> "a.csv, line 12"


class NoRowsError(InputError):
    """Its argument is the name of the data."""

    def __str__(self) -> str:
        return f"{self.args[0]}: holds no rows"


def format_file_row(path: str, start: int, row: int) -> str:
    return f"{path}, row {start + row} (from 0)"


def format_array_row(name: str, start: int, communicator: Communicator, row: int) -> str:
    return f"{name}, row {start + row}" + f" of rank {communicator.rank}" * (communicator.size > 1)


def format_excerpt(content: bytes | str) -> str:
    """Return the start of `content`, quoted so that it is safe to print."""
    content = content if isinstance(content, str) else content[:200].decode(errors="replace")
    return repr(content[:40] + "..." * (len(content) > 40))


def check_rows(is_valid: np.ndarray, format_location: LocationFormatter, describe_error: Callable[[int], str]) -> None:
    """Raise InputError for the first row at which `is_valid` is False."""
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        raise InputError(f"{format_location(row)}: {describe_error(row)}")


def _convert_vector(values: Any, row_count: int, name: str) -> np.ndarray:
    values = np.asarray(values)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.shape != (row_count,):
        raise InputError(f"{name} must hold one value for each of {row_count:,} rows, but has shape {values.shape}")
    return values


def convert_labels(values: Any, row_count: int, name: str, format_location: LocationFormatter) -> Labels:
    """Return `values` (numbers, booleans or strings) as Labels whose names cover only these rows."""
    values = _convert_vector(values, row_count, name)
    if values.dtype.kind in "OT":
        items = values.tolist()
        is_text = any(isinstance(item, str) for item in items)
        types = (str,) if is_text else (int, float, np.integer, np.floating, np.bool_)
        is_valid = np.array([isinstance(item, types) for item in items], bool)
        check_rows(is_valid, format_location, lambda row: f"Unknown label type or missing label: {items[row]!r}")
        if is_text:  # not through NumPy's strings, where each row is as wide as the longest
            codes = {label: code for code, label in enumerate(dict.fromkeys(items))}
            return Labels(np.array([codes[item] for item in items], np.int32), list(map(str, codes)))
        values = np.array(items)
    if values.dtype.kind in "US":
        names, inverse = np.unique(values, return_inverse=True)
        names = np.char.decode(names, errors="replace") if values.dtype.kind == "S" else names
        return Labels(inverse.astype(np.int32), names.tolist())
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers or text, not {values.dtype}")
    if values.dtype.kind == "f":
        check_rows(np.isfinite(values), format_location, lambda row: "the target is NaN or infinity")
    return Labels(values)


def convert_numbers(values: Any, row_count: int, name: str) -> np.ndarray:
    """Return `values` as float64 (row_count,)."""
    values = _convert_vector(values, row_count, name)
    try:
        return values.astype(np.float64, copy=False)
    except TypeError, ValueError:
        raise InputError(f"{name} must hold numbers, not {values.dtype}") from None


def convert_sample_weights(values: Any, row_count: int, name: str, format_location: LocationFormatter) -> np.ndarray:
    weights = convert_numbers(values, row_count, name)
    is_valid = np.isfinite(weights) & (weights >= 0)
    check_rows(is_valid, format_location, lambda row: f"a weight must be finite and not negative, got {weights[row]}")
    return weights


def select_integer_dtype(minimum: int, maximum: int) -> type | None:
    """Return the 64-bit integer type that holds [minimum, maximum], if there is one."""
    return next((t for t in (np.int64, np.uint64) if np.iinfo(t).min <= minimum <= maximum <= np.iinfo(t).max), None)


def _select_common_dtype(chunks: list[np.ndarray], dtypes: frozenset, communicator: Communicator) -> np.dtype:
    """Return the dtype for the `dtypes` of all ranks' chunks. Integers that float64 would merge stay so. Collective."""
    dtype = np.result_type(*dtypes or [np.float64])
    if dtype.kind != "f" or dtypes.isdisjoint(map(np.dtype, (np.int64, np.uint64))):
        return dtype
    is_integral = all(chunk.dtype.kind != "f" or (chunk == np.rint(chunk)).all() for chunk in chunks)
    extremes = [0, *(int(extreme) for chunk in chunks for extreme in (chunk.min(), chunk.max()))]
    flags, minima, maxima = zip(*communicator.allgather((is_integral, min(extremes), max(extremes))), strict=True)
    is_long = all(flags) and max(-min(minima), max(maxima)) >= 2**53
    return np.dtype((is_long and select_integer_dtype(min(minima), max(maxima))) or dtype)


class _LabelSummary(NamedTuple):
    """What the ranks must agree on. Its size is bounded, however many ranks are merged."""

    names: dict[str, str]  # by normalized key
    original_text: dict[float, str] | None  # None if there are too many numbers
    dtypes: frozenset  # of numeric labels

    def merge(self, later: _LabelSummary) -> _LabelSummary:
        names = self.names if len(self.names) > MAX_TEXT_LABEL_COUNT else later.names | self.names
        first, second = self.original_text, later.original_text
        texts = None if first is None or second is None else second | first
        is_small = texts is not None and len(texts) <= MAX_ORIGINAL_TEXT_COUNT
        return _LabelSummary(names, texts if is_small else None, self.dtypes | later.dtypes)


class LabelAccumulator:
    """Collects a rank's labels chunk by chunk. `normalize` maps the text labels of one class to one key."""

    def __init__(self, source: str, normalize: Callable[[str], str] = str) -> None:
        self._source, self._normalize = source, normalize
        self._chunks: list[np.ndarray] = []
        self._codes: dict[str, int] = {}
        self._names: list[str] = []
        self._original_text: dict[float, str] = {}

    def add(self, labels: Labels, get_original_text: Callable[[int], str] | None = None) -> None:
        """Append `labels`. `get_original_text(row)` returns a numeric label as written in the file."""
        values = labels.values
        if labels.names is not None:
            values = np.array([self._get_code(name) for name in labels.names], np.int32)[values]
        elif get_original_text and len(self._original_text) <= MAX_ORIGINAL_TEXT_COUNT:
            new = np.flatnonzero(~np.isin(values, list(self._original_text)))
            numbers, rows = np.unique(values[new], return_index=True)
            for number, row in zip(numbers[: MAX_ORIGINAL_TEXT_COUNT + 1].tolist(), new[rows], strict=False):
                self._original_text[number] = get_original_text(row)
        self._chunks.append(values)

    def _get_code(self, name: str) -> int:
        code = self._codes.setdefault(self._normalize(name), len(self._names))
        if code == len(self._names):
            self._names.append(name)
            if code == MAX_TEXT_LABEL_COUNT:
                raise self._make_limit_error()
        return code

    def _make_limit_error(self) -> InputError:
        return InputError(f"{self._source}: the target has over {MAX_TEXT_LABEL_COUNT:,} distinct text labels")

    def merge_across_ranks(self, communicator: Communicator) -> Labels:
        """Return all added labels, with the names and first original texts of all ranks. Collective."""
        chunks = [chunk for chunk in self._chunks if len(chunk)]
        local = _LabelSummary(
            {key: self._names[code] for key, code in self._codes.items()},
            self._original_text if len(self._original_text) <= MAX_ORIGINAL_TEXT_COUNT else None,
            frozenset(() if self._names else (chunk.dtype for chunk in chunks)),
        )
        names, original_text, dtypes = communicator.allreduce_object(local, _LabelSummary.merge)
        if names and dtypes:
            raise InputError(f"{self._source}: the labels are text on some ranks and numbers on others")
        if len(names) > MAX_TEXT_LABEL_COUNT:
            raise self._make_limit_error()
        dtype = np.dtype(np.int32) if names else _select_common_dtype(chunks, dtypes, communicator)
        converted = [chunk.astype(dtype, copy=False) for chunk in chunks] or [np.empty(0, dtype)]
        values = converted[0] if len(converted) == 1 else np.concatenate(converted)
        if not names:
            return Labels(values, None, dict(sorted((original_text or {}).items())))
        sorted_codes = {key: code for code, key in enumerate(sorted(names, key=names.__getitem__))}
        return Labels(np.array([sorted_codes[key] for key in self._codes], np.int32)[values], sorted(names.values()))
