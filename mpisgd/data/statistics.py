"""Global statistics of the features, with the same bits on any number of ranks and threads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpisgd.data.dataset import estimate_row_work, take_rows, view_read_only
from mpisgd.data.shard import Csr, Matrix
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.jit import inline, kernel
from mpisgd.runtime.reproducible_sum import compute_rounding_constant, quantize
from mpisgd.runtime.simd import (
    VECTOR_WIDTH,
    cast_like,
    fma,
    load,
    load_scalar,
    maximum,
    minimum,
    prefetch,
    store,
    store_scalar,
    where,
)
from mpisgd.runtime.threads import map_partitions

MAX_MAGNITUDE = 1e25  # of a feature: it leaves float32 headroom for a batch's sums
_BLOCK_ROW_COUNT = 2**14  # rows summed on one fine grid
_SAMPLE_SIZE = 1024
# The rows of a scan's table. The shift and the two rounding constants are inputs; the others accumulate.
_SHIFT, _SUM_CONSTANT, _SQUARE_CONSTANT, _MIN, _MAX, _COUNT, _SUM, _SQUARES = range(_FIELD_COUNT := 8)


@dataclass(frozen=True)
class FeatureStatistics:
    """Each is float64 (features,). In wide sparse data, `mean` and `std` are zero where they were not requested."""

    density: np.ndarray  # the fraction of the rows that are not zero
    max_abs: np.ndarray
    mean: np.ndarray
    std: np.ndarray


@kernel
def _scan_dense(x: np.ndarray, subset: np.ndarray, start: int, stop: int, table: np.ndarray) -> None:
    feature_count = x.shape[1]
    tile_size = max(16, 2048 // max(feature_count, 1))  # rows for which a column's sums stay in registers
    for tile_start in range(start, stop, tile_size):
        for j in range(0, feature_count, VECTOR_WIDTH):
            n = feature_count - j
            shift = load(table, _SHIFT * feature_count + j, n)
            sum_constant = load(table, _SUM_CONSTANT * feature_count + j, n)
            square_constant = load(table, _SQUARE_CONSTANT * feature_count + j, n)
            low = cast_like(load(table, _MIN * feature_count + j, n), x)
            high = cast_like(load(table, _MAX * feature_count + j, n), x)
            sums = load(table, _SUM * feature_count + j, n)
            squares = load(table, _SQUARES * feature_count + j, n)
            counts = cast_like(0.0, x)
            for position in range(tile_start, min(tile_start + tile_size, stop)):
                row = np.int64(subset[position]) if len(subset) else position
                prefetch(x, (row + tile_size) * feature_count + j)
                value = load(x, row * feature_count + j, n)
                low, high = minimum(low, value), maximum(high, value)
                counts = where(value == 0.0, counts, counts + 1.0)
                shifted = value - shift
                sums = sums + quantize(shifted, sum_constant)
                squares = squares + (fma(shifted, shifted, square_constant) - square_constant)
            store(table, _MIN * feature_count + j, n, low)
            store(table, _MAX * feature_count + j, n, high)
            store(table, _COUNT * feature_count + j, n, load(table, _COUNT * feature_count + j, n) + counts)
            store(table, _SUM * feature_count + j, n, sums)
            store(table, _SQUARES * feature_count + j, n, squares)


@inline
def _add_scalar(array: np.ndarray, index: int, term: float) -> None:
    store_scalar(array, index, load_scalar(array, index) + term)


@inline
def _add_entries(x: Csr, slots: np.ndarray, entries: np.ndarray, count: int, table: np.ndarray) -> None:
    for k in range(count):
        entry = load_scalar(entries, k)
        record, value = _FIELD_COUNT * load_scalar(slots, load_scalar(x.indices, entry)), load_scalar(x.values, entry)
        shifted = value - load_scalar(table, record + _SHIFT)
        if value < load_scalar(table, record + _MIN):
            store_scalar(table, record + _MIN, value)
        if value > load_scalar(table, record + _MAX):
            store_scalar(table, record + _MAX, value)
        _add_scalar(table, record + _COUNT, 1.0)
        _add_scalar(table, record + _SUM, quantize(shifted, load_scalar(table, record + _SUM_CONSTANT)))
        _add_scalar(
            table, record + _SQUARES, quantize(shifted * shifted, load_scalar(table, record + _SQUARE_CONSTANT))
        )


@inline
def _find_entry_range(x: Csr, subset: np.ndarray, start: int, stop: int) -> tuple[int, int, int]:
    """Return the entries of the consecutive rows that begin at position `start`, and the position after them."""
    if not len(subset):
        return x.indptr[start], x.indptr[stop], stop
    end = start + 1
    while end < stop and subset[end] == subset[end - 1] + 1:
        end += 1
    return x.indptr[subset[start]], x.indptr[subset[end - 1] + 1], end


@kernel
def _scan_sparse(
    x: Csr, subset: np.ndarray, slots: np.ndarray, skipped: float, start: int, stop: int, table: np.ndarray
) -> None:
    """As `_scan_dense`, for the features with a slot in the transposed table, and entries other than `skipped`."""
    selected = np.empty(1024, np.int64)
    while start < stop:
        first_entry, entry_stop, start = _find_entry_range(x, subset, start, stop)
        for entry_start in range(first_entry, entry_stop, len(selected)):
            count = 0
            for entry in range(entry_start, min(entry_start + len(selected), entry_stop)):  # branch-free compaction
                store_scalar(selected, count, entry)
                count += (load_scalar(slots, load_scalar(x.indices, entry)) >= 0) & (
                    load_scalar(x.values, entry) != skipped
                )
            _add_entries(x, slots, selected, count, table)


@kernel
def _count_entries(x: Csr, subset: np.ndarray, start: int, stop: int, counts: np.ndarray) -> None:
    """Fill `counts` (features, 2) with each feature's entry count, and the bits of its max_abs (NaN is greatest)."""
    bits = x.values.view(np.uint32)
    while start < stop:
        first_entry, entry_stop, start = _find_entry_range(x, subset, start, stop)
        for entry in range(first_entry, entry_stop):
            prefetch(counts, 2 * load_scalar(x.indices, min(entry + 48, entry_stop - 1)))
            j = 2 * load_scalar(x.indices, entry)
            _add_scalar(counts, j, 1)
            magnitude = load_scalar(bits, entry) & np.uint32(0x7FFFFFFF)
            if magnitude > load_scalar(counts, j + 1):
                store_scalar(counts, j + 1, magnitude)


def _get_positions(x: Matrix, subset: np.ndarray | None) -> tuple[np.ndarray, int]:
    """Return `subset` as the kernels take it, where empty means all rows, and its row count."""
    return (np.empty(0, np.uint32), x.shape[0]) if subset is None else (subset, len(subset))


def _scan_rows(
    x: Matrix,
    subset: np.ndarray | None,
    slots: np.ndarray,
    shift: np.ndarray,
    radius: np.ndarray,
    global_row_count: int,
    thread_count: int,
    communicator: Communicator,
    entry_counts: np.ndarray | None = None,
) -> np.ndarray:
    """Return the table over all ranks' rows. Its sums are exact if no |x - shift| exceeds `radius`.

    entry_counts: of sparse features. With them, entries of 1, which are most of a table's, need no scan.
    """
    rows, row_count = _get_positions(x, subset)
    bounds = np.array([radius, radius * radius])
    # A block's sums are split into a part on a grid with headroom for all rows, and a remainder: both add exactly.
    coarse_constant = compute_rounding_constant(bounds * max(global_row_count, _BLOCK_ROW_COUNT))

    def scan_interval(interval: slice) -> tuple[np.ndarray, np.ndarray]:
        table = np.zeros((_FIELD_COUNT, len(shift)), order="F" if isinstance(x, Csr) else "C")
        parts = np.zeros((2, *bounds.shape))
        table[_SHIFT], table[_MIN], table[_MAX] = shift, np.inf, -np.inf
        table[_SUM_CONSTANT : _SQUARE_CONSTANT + 1] = compute_rounding_constant(bounds * _BLOCK_ROW_COUNT)
        for start in range(interval.start, interval.stop, _BLOCK_ROW_COUNT):
            stop = min(start + _BLOCK_ROW_COUNT, interval.stop)
            if isinstance(x, Csr):
                _scan_sparse(x, rows, slots, 0.0 if entry_counts is None else 1.0, start, stop, table.T)
            else:
                _scan_dense(x, rows, start, stop, table)
            with np.errstate(invalid="ignore"):  # the error state is per thread
                rounded = quantize(table[_SUM:], coarse_constant)
                parts += rounded, table[_SUM:] - rounded
            table[_SUM:] = 0
        return np.ascontiguousarray(table), parts

    (table, parts), *others = map_partitions(scan_interval, row_count, thread_count, estimate_row_work(x) * row_count)
    for other, other_parts in others:
        table[_MIN], table[_MAX] = np.minimum(table[_MIN], other[_MIN]), np.maximum(table[_MAX], other[_MAX])
        table[_COUNT] += other[_COUNT]
        parts += other_parts
    communicator.allreduce_min(table[_MIN])
    communicator.allreduce_max(table[_MAX])
    communicator.allreduce_sum(table[_COUNT])
    table[_SUM:] = communicator.allreduce_sum(parts).sum(axis=0)
    if isinstance(x, Csr):
        entry_counts = table[_COUNT] if entry_counts is None else entry_counts
        for value, counts in enumerate((global_row_count - entry_counts, entry_counts - table[_COUNT])):  # 0 and 1
            np.minimum(table[_MIN], value, out=table[_MIN], where=counts > 0)
            np.maximum(table[_MAX], value, out=table[_MAX], where=counts > 0)
            table[_SUM:] += counts * np.array([value - shift, (value - shift) ** 2])
        table[_COUNT] = entry_counts
    return table


def _compute_moments(
    x: Matrix,
    subset: np.ndarray | None,
    is_selected: np.ndarray,
    max_abs: np.ndarray | None,
    entry_counts: np.ndarray | None,
    row_range: RowRange,
    thread_count: int,
    communicator: Communicator,
) -> FeatureStatistics:
    """Return the statistics of the selected features. One pass is enough if a sample predicts their range."""
    count, row_count = int(is_selected.sum()), row_range.global_row_count
    slots = np.full(len(is_selected), -1, np.int32)
    slots[is_selected] = np.arange(count)
    positions = row_range.sample_indices(_SAMPLE_SIZE)
    sample = view_read_only(take_rows(x, positions if subset is None else subset[positions]))
    table = _scan_rows(
        sample, None, slots, np.zeros(count), np.ones(count), min(_SAMPLE_SIZE, row_count), 1, communicator
    )
    shift = np.clip(0.0, table[_MIN], table[_MAX])  # prevents cancellation in the variance under a large mean

    def get_radius() -> np.ndarray:
        return np.maximum(table[_MAX] - shift, shift - table[_MIN])

    predicted_radius = 4 * get_radius()
    if max_abs is not None and (max_abs - abs(shift) > predicted_radius).any():  # known to be too small
        predicted_radius = max_abs - abs(shift)
    arguments = row_count, thread_count, communicator, entry_counts
    table = _scan_rows(x, subset, slots, shift, predicted_radius, *arguments)
    if (get_radius() > predicted_radius).any():
        table = _scan_rows(x, subset, slots, shift, get_radius(), *arguments)
    mean, mean_square = table[_SUM:] / row_count
    max_abs = np.where(np.isnan(mean), np.nan, np.maximum(table[_MAX], -table[_MIN]))
    return FeatureStatistics(
        table[_COUNT] / row_count, max_abs, shift + mean, np.sqrt(np.maximum(mean_square - mean**2, 0))
    )


def _measure_entries(
    x: Csr, subset: np.ndarray | None, thread_count: int, communicator: Communicator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's float64 entry count and largest magnitude over all ranks' rows."""
    rows, row_count = _get_positions(x, subset)

    def count_interval(interval: slice) -> np.ndarray:
        _count_entries(x, rows, interval.start, interval.stop, counts := np.zeros((x.feature_count, 2), np.uint32))
        return counts

    work = estimate_row_work(x) * row_count
    thread_count = min(thread_count, int(work // (8 * x.feature_count + 1)))  # each thread's table is merged
    first, *others = map_partitions(count_interval, row_count, thread_count, work)
    counts, max_bits = first[:, 0].copy(), first[:, 1].copy()
    for other in others:
        counts += other[:, 0]
        np.maximum(max_bits, other[:, 1], out=max_bits)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        max_abs = communicator.allreduce_max(max_bits.view(np.int32)).view(np.float32).astype(np.float64)
    return communicator.allreduce_sum(counts.astype(np.float64)), max_abs


def _check_finite_features(
    x: Matrix, max_abs: np.ndarray, row_range: RowRange, source: str, communicator: Communicator
) -> None:
    """Raise an error that names the first row with NaN, infinity or a huge value, if `max_abs` shows one."""
    if (max_abs <= MAX_MAGNITUDE).all():
        return
    feature = int(np.argmin(max_abs <= MAX_MAGNITUDE))
    with communicator.propagate_errors():
        if isinstance(x, Csr):
            entries = x.indptr[0] + np.flatnonzero(x.indices[x.indptr[0] : x.indptr[-1]] == feature)
            rows, values = np.searchsorted(x.indptr, entries, side="right") - 1, x.values[entries]
        else:
            rows, values = np.arange(len(x)), x[:, feature]
        for index in np.flatnonzero(~(abs(values) <= MAX_MAGNITUDE))[:1]:
            raise InputError(
                f"{source}: row {row_range.start + rows[index] + 1}, feature {feature + 1} (both from 1) is "
                f"{values[index]:g}: a feature may not be NaN, infinity or beyond {MAX_MAGNITUDE:g}"
            )


def compute_feature_statistics(
    features: Matrix,
    row_range: RowRange,
    source: str,
    needs_moments: Callable[[np.ndarray], np.ndarray],
    thread_count: int,
    communicator: Communicator,
    subset: np.ndarray | None = None,
) -> FeatureStatistics:
    """Measure and validate the features (collective).

    Sparse features get a mean and a standard deviation only where `needs_moments(density)` is true.
    subset: the ascending uint32 rows to measure, which `row_range` then counts.
    """
    x, feature_count = view_read_only(features), features.shape[1]
    if not isinstance(x, Csr):
        with np.errstate(invalid="ignore", over="ignore"):
            is_selected = np.ones(feature_count, bool)
            statistics = _compute_moments(x, subset, is_selected, None, None, row_range, thread_count, communicator)
        _check_finite_features(x, statistics.max_abs, row_range, source, communicator)
        return statistics
    entry_counts, max_abs = _measure_entries(x, subset, thread_count, communicator)
    _check_finite_features(x, max_abs, row_range, source, communicator)
    density = entry_counts / row_range.global_row_count
    statistics = FeatureStatistics(density, max_abs, np.zeros(feature_count), np.zeros(feature_count))
    if (is_selected := needs_moments(density)).any():
        known = max_abs[is_selected], entry_counts[is_selected]
        moments = _compute_moments(x, subset, is_selected, *known, row_range, thread_count, communicator)
        statistics.mean[is_selected], statistics.std[is_selected] = moments.mean, moments.std
    return statistics
