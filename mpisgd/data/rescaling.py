"""Shifting and scaling the columns of a matrix that would lose their information when rounded to float32.

The stored feature is (x - shift) / scale. The encoding lists the affected columns under "rescaling", and a Model
converts its coefficients, so that users see only the input's units.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from mpisgd.data import matrices
from mpisgd.data.dataset import take_rows
from mpisgd.data.shard import Csr, Encoding, Matrix, Shard
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.memory import allocate_aligned

HEAD_ROW_COUNT = 100  # the first rows of the data set, from which shifts are chosen before all are read
_SAMPLE_ROW_COUNT = 256  # from all over the data set, since its first rows may be unlike the others
_MIN_RELATIVE_SPREAD = 2.0**-12  # float32 then resolves 12 bits of a column's variation
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 2.0**-50, 2.0**60  # squares stay well within float32's range


class Rescaling(NamedTuple):
    columns: np.ndarray = np.empty(0, np.int64)  # ascending
    shift: np.ndarray = np.empty(0)
    scale: np.ndarray = np.empty(0)  # powers of two, so that dividing is exact

    def __bool__(self) -> bool:
        return len(self.columns) > 0

    @classmethod
    def from_encoding(cls, encoding: Encoding) -> Rescaling:
        stored = encoding.get("rescaling")
        return cls(*(np.array(stored[key]) for key in ("columns", "shift", "scale"))) if stored else cls()

    def update_encoding(self, encoding: Encoding) -> Encoding:
        """Return a copy of `encoding` with this rescaling in place of its own."""
        stored = {"columns": self.columns.tolist(), "shift": self.shift.tolist(), "scale": self.scale.tolist()}
        others = {key: value for key, value in encoding.items() if key != "rescaling"}
        return others | {"rescaling": stored} if self else others

    def get_parameters(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the shift and scale of each of `columns`, which are 0 and 1 for a column that is not rescaled."""
        indices = np.searchsorted(self.columns, columns)
        indices[np.append(self.columns, -1)[indices] != columns] = -1
        return np.append(self.shift, 0.0)[indices], np.append(self.scale, 1.0)[indices]

    def relative_to(self, source: Rescaling) -> Rescaling:
        """Return the rescaling that maps features stored under `source` to features stored under this one."""
        columns = np.union1d(self.columns, source.columns)
        (shift, scale), (source_shift, source_scale) = self.get_parameters(columns), source.get_parameters(columns)
        return _select_effective(columns, (shift - source_shift) / source_scale, scale / source_scale)

    def add_columns(self, other: Rescaling) -> Rescaling:
        """Return this rescaling, with that of `other` for the columns that it lacks."""
        columns, first = np.unique(np.append(self.columns, other.columns), return_index=True)
        return Rescaling(columns, np.append(self.shift, other.shift)[first], np.append(self.scale, other.scale)[first])

    def invert(self) -> Rescaling:
        return Rescaling().relative_to(self)

    def transform_exactly(self, matrix: Any) -> Any:
        """Return the rescaled `matrix` (dense, Csr or SciPy CSR) in float64, as a NumPy or SciPy CSR array."""
        if isinstance(matrix, np.ndarray):
            result = matrix.astype(np.float64)
            result[:, self.columns] = (result[:, self.columns] - self.shift) / self.scale
            return result
        result = csr_array(matrices.to_scipy(matrix) if isinstance(matrix, Csr) else matrix).astype(np.float64)
        if len(shifted := np.flatnonzero(self.shift)):
            row_count, feature_count = result.shape
            shape = row_count, max(feature_count, int(self.columns[-1]) + 1)  # a LIBSVM block may be narrower
            entries = np.tile(self.shift[shifted], row_count), np.tile(self.columns[shifted], row_count)
            result.resize(shape)
            result = result - csr_array((*entries, np.arange(row_count + 1) * len(shifted)), shape)
        result.data /= self.get_parameters(result.indices)[1]
        return result

    def transform(self, matrix: Any) -> Matrix:
        """Return the rescaled `matrix` (dense, Csr or SciPy CSR), rounded to float32."""
        if not self and isinstance(matrix, np.ndarray):
            return matrices.as_float32(matrix)
        with np.errstate(over="ignore"):  # callers reject the infinity
            if not isinstance(matrix, np.ndarray):
                return matrices.from_scipy(self.transform_exactly(matrix) if self else matrix)
            result = allocate_aligned(matrix.shape, np.float32)
            for start, stop in matrices.partition_rows(0, *matrix.shape):
                result[start:stop] = self.transform_exactly(matrix[start:stop])
            return result

    def transform_layer(self, weights: np.ndarray, biases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the layer that scores rescaled rows as `weights` (outputs, features) and `biases` score the input."""
        if not self:
            return weights, biases
        rescaled = weights.copy()
        rescaled[:, self.columns] *= self.scale
        return rescaled, biases + (weights[:, self.columns] * self.shift).sum(axis=1)

    def transform_scaling(self, center: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `center` and `scale` (features,) of the input's columns as those of the rescaled ones."""
        if not self:
            return center, scale
        shift, divisor = self.get_parameters(np.arange(len(center)))
        return (center - shift) / divisor, scale / divisor


def _select_effective(columns: np.ndarray, shift: np.ndarray, scale: np.ndarray) -> Rescaling:
    is_effective = (shift != 0) | (scale != 1)
    return Rescaling(columns[is_effective].astype(np.int64), shift[is_effective], scale[is_effective])


def _view_matrix(block: Any) -> Matrix:
    return (
        block if isinstance(block, np.ndarray | Csr) else Csr(block.indptr, block.indices, block.data, block.shape[1])
    )


def take_head(blocks: Iterable[Any], row_count: int = HEAD_ROW_COUNT) -> Matrix:
    """Return the first rows of consecutive `blocks` (dense, Csr or SciPy CSR), without rounding their values."""
    parts: list[Any] = []
    for block in blocks:
        parts.append(matrices.slice_rows(_view_matrix(block), 0, row_count))
        if not (row_count := row_count - parts[-1].shape[0]):
            break
    if all(isinstance(part, np.ndarray) for part in parts):
        feature_count = max((part.shape[1] for part in parts), default=0)  # a LIBSVM block may be narrower
        padded = [
            np.pad(part, [(0, 0), (0, count)]) if (count := feature_count - part.shape[1]) else part for part in parts
        ]
        return np.concatenate(padded or [np.empty((0, 0))])
    rows: Any = [part if isinstance(part, Csr) else take_head([csr_array(part.astype(np.float64))]) for part in parts]
    indptr = np.cumsum(np.concatenate([[0], *(np.diff(part.indptr) for part in rows)]))
    indices = np.concatenate([part.indices[part.indptr[0] : part.indptr[-1]] for part in rows])
    values = np.concatenate([part.values[part.indptr[0] : part.indptr[-1]] for part in rows])
    return Csr(indptr, indices, values, max(part.shape[1] for part in rows))


def _extract_frequent_columns(rows: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that are mostly non-zero, which alone have a non-zero median, and their float64 values."""
    if not isinstance(rows, Csr):
        columns = np.flatnonzero(2 * np.count_nonzero(rows, axis=0) >= len(rows))
        return columns, rows.T[columns].astype(np.float64, copy=False)
    columns, counts = np.unique(rows.indices, return_counts=True)
    row_count = rows.shape[0]
    values = np.zeros((len(columns := columns[2 * counts >= row_count]), row_count))
    positions = np.searchsorted(columns, rows.indices)
    is_selected = np.append(columns, -1)[positions] == rows.indices
    row_indices = np.repeat(np.arange(row_count), np.diff(rows.indptr))
    values[positions[is_selected], row_indices[is_selected]] = rows.values[is_selected]
    return columns, values


def _find_narrow_columns(rows: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the columns whose spread is tiny beside their median, their sorted values, and whether they vary."""
    (columns, values), row_count = _extract_frequent_columns(rows), rows.shape[0]
    values.sort()
    median = values[:, row_count // 2]
    magnitude, deviations = abs(median), np.sort(abs(values - median[:, None]))
    # The spread is the median of the deviations beyond float64's rounding noise, since most may be zero.
    tie_counts = (deviations <= 2.0**-46 * magnitude[:, None]).sum(axis=1)
    spread = deviations[np.arange(len(columns)), (tie_counts + row_count - 1) // 2]
    is_narrow = spread < _MIN_RELATIVE_SPREAD * magnitude
    return columns[is_narrow], values[is_narrow], tie_counts[is_narrow] < row_count


def _select_shifts(rows: Matrix) -> Rescaling:
    """Shift each column by its median if rounding to float32 would lose much of its variation."""
    entries = rows.values if isinstance(rows, Csr) else rows
    if (
        np.can_cast(entries.dtype, np.float32)
        or ((entries == entries.astype(np.float32)) & (abs(entries) < 2**24)).all()
    ):
        return Rescaling()
    columns, values, is_varying = _find_narrow_columns(rows)
    median = values[:, rows.shape[0] // 2]
    is_shifted = (is_varying & (values != values.astype(np.float32)).any(axis=1)) | (abs(median) >= 2**24)
    return _select_effective(columns, np.where(is_shifted, median, 0), np.ones(len(columns)))


def _has_extreme_magnitudes(rows: Matrix) -> bool:
    values = rows.values if isinstance(rows, Csr) else rows
    magnitudes = abs(values[values != 0].astype(np.float64))
    return not _MIN_MAGNITUDE <= magnitudes.min(initial=1) <= magnitudes.max(initial=1) <= _MAX_MAGNITUDE


def may_have_lost_precision(rounded_rows: Matrix) -> bool:
    """Return whether these float32 rows may need a rescaling, which only their exact values can confirm."""
    values = _find_narrow_columns(rounded_rows)[1]
    is_small_integer = (values == np.rint(values)) & (abs(values) * _MIN_RELATIVE_SPREAD < 1)
    return not is_small_integer.all() or _has_extreme_magnitudes(rounded_rows)


def gather_sample(blocks: Iterable[Any], row_range: RowRange, communicator: Communicator) -> Matrix:
    """Return rows from all over the data set, given this rank's consecutive `blocks`. Collective."""
    rows, start, parts = row_range.sample_indices(_SAMPLE_ROW_COUNT), 0, []
    with communicator.propagate_errors():
        for block in blocks:
            if len(own_rows := rows[(start <= rows) & (rows < start + block.shape[0])] - start):
                parts.append(take_rows(_view_matrix(block), own_rows))
            start += block.shape[0]
    return take_head(chain.from_iterable(communicator.allgather(parts)), _SAMPLE_ROW_COUNT)


def _reduce_extremes(parts: Iterable[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
    """Merge (columns, minimum, maximum) arrays into one such triple with distinct columns."""
    columns, minimum, maximum = (np.concatenate(arrays) for arrays in zip(Rescaling(), *parts, strict=True))
    order = np.argsort(columns)
    columns, starts = np.unique(columns[order], return_index=True)
    return columns, np.fmin.reduceat(minimum[order], starts), np.fmax.reduceat(maximum[order], starts)


def _measure_extremes(blocks: Iterable[Any], shifts: Rescaling) -> tuple[np.ndarray, ...]:
    """Return the columns with a finite non-zero value after `shifts`, and their smallest and largest magnitudes."""
    extremes = _reduce_extremes([])
    for block in blocks:
        block = csr_array(shifts.transform_exactly(block))
        is_measured = np.isfinite(block.data) & (block.data != 0)
        magnitudes = abs(block.data[is_measured])
        extremes = _reduce_extremes([extremes, (block.indices[is_measured], magnitudes, magnitudes)])
    return extremes


def fit_rescaling(head: Matrix, read_blocks: Callable[[], Iterable[Any]], communicator: Communicator) -> Rescaling:
    """Return the rescaling of a data set. Collective.

    head: the first HEAD_ROW_COUNT rows of all ranks together, or `gather_sample`'s, in the input's dtype.
    read_blocks: yields this rank's rows in the input's dtype. It is called only if `head` shows extreme magnitudes.
    """
    with np.errstate(all="ignore"):
        shifts = _select_shifts(head)
        if not (shifts or _has_extreme_magnitudes(head)):
            return shifts
        *_, maximum = _measure_extremes([head], shifts)
        if ((maximum >= _MIN_MAGNITUDE) & (maximum <= _MAX_MAGNITUDE)).all():
            return shifts
        with communicator.propagate_errors():
            extremes = _measure_extremes(read_blocks(), shifts)
    measured, minimum, maximum = _reduce_extremes(communicator.allgather(extremes))
    # A huge value among ordinary ones is left to be rejected: scaling by it would erase the others.
    is_scaled = (maximum < _MIN_MAGNITUDE) | ((maximum > _MAX_MAGNITUDE) & (minimum > 2**10))
    scales = _select_effective(measured, 0 * maximum, np.ldexp(1.0, (np.frexp(maximum)[1] - 1) * is_scaled))
    columns = np.union1d(shifts.columns, scales.columns)
    return Rescaling(columns, shifts.get_parameters(columns)[0], scales.get_parameters(columns)[1])


def convert_shard(shard: Shard, encoding: Encoding) -> Shard:
    """Return `shard` with the rescaling and storage format of `encoding`, copied only if they differ from its own."""
    change = Rescaling.from_encoding(encoding).relative_to(Rescaling.from_encoding(shard.encoding))
    features = change.transform(shard.features) if change else shard.features
    return replace(
        shard, features=matrices.to_storage(features, encoding["width"], encoding["sparse"]), encoding=encoding
    )


def restrict_rescaling(shard: Shard, allow_shift: bool, allow_scale: bool) -> Shard:
    """Return `shard` without the shifts or scales that would change the training objective.

    A shift needs an intercept to absorb it, and a scale needs a penalty that is relative to the column's own scale.
    """
    if "rescaling" not in shard.encoding:
        return shard
    columns, shift, scale = Rescaling.from_encoding(shard.encoding)
    allowed = _select_effective(columns, shift * allow_shift, scale**allow_scale)
    return convert_shard(shard, allowed.update_encoding(shard.encoding))
