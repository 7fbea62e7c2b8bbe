"""The feature scaling that the penalty applies to."""

from typing import NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset, take_rows, view_read_only
from mpisgd.data.encoding.schema import count_numeric_features
from mpisgd.data.matrices import partition_rows
from mpisgd.data.shard import Csr, Encoding, Matrix
from mpisgd.data.statistics import MAX_MAGNITUDE, FeatureStatistics
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import kernel

SCALING_VERSION = 3  # of the rules for statistics and scales. A resumed run keeps its checkpoint's
_MIN_FRACTION = 0.02  # a matrix column that would be standardized less than this is not sampled
_MAX_SAMPLE_ENTRIES = 2**19  # every rank sorts the sample
_MAX_STD_RATIO = 1.25  # of the plain deviation to the winsorized one, which is only estimated
_WILD_RATIO, _MAX_WILD_FRACTION = 64, 0.2  # up to this fraction of a column's entries may exceed the rest by that ratio


class FeatureScaling(NamedTuple):
    """A scaled feature is (x - center) / scale. Both are float64 (features,), and `scale` is positive."""

    center: np.ndarray
    scale: np.ndarray


def _make_scaling(center: np.ndarray, scale: np.ndarray) -> FeatureScaling:
    return FeatureScaling(center, np.where(scale > 1 / MAX_MAGNITUDE, scale, 1.0))


def standardize_features(statistics: FeatureStatistics, min_density: float, is_centered: bool) -> FeatureScaling:
    """Standardize the features above `min_density`, and divide the others by their largest magnitude."""
    is_standardized = statistics.density > min_density
    scale = np.where(is_standardized & (statistics.std > 0), statistics.std, statistics.max_abs)
    return _make_scaling(statistics.mean * (is_standardized & is_centered), scale)


def compute_version_1_scaling(statistics: FeatureStatistics, method: str, is_centered: bool) -> FeatureScaling:
    """Return the scaling that version 1 checkpoints were trained in."""
    if method == "none":
        return FeatureScaling(np.zeros_like(statistics.mean), np.ones_like(statistics.mean))
    auto_density = 0.999 if statistics.density.mean() < 0.25 else 0.5
    return standardize_features(statistics, {"auto": auto_density, "standard": -1, "maxabs": 1}[method], is_centered)


def _sample_rows(dataset: Dataset, sample_size: int) -> np.ndarray:
    """Return the shard's indices of a sample of all ranks' rows, which the rank count does not affect."""
    positions = dataset.row_range.sample_indices(sample_size)
    return positions if dataset.subset is None else dataset.subset[positions]


def _sample_columns(dataset: Dataset, columns: np.ndarray, sample_size: int, communicator: Communicator) -> np.ndarray:
    """Return the sorted values (columns, sampled rows) of all ranks (collective)."""
    rows = _sample_rows(dataset, sample_size)
    if isinstance(dataset.features, Csr):
        sample = take_rows(dataset.features, rows)
        positions = np.full(sample.feature_count, -1, np.int32)  # other columns go to a last, spare row
        positions[columns] = np.arange(len(columns))
        values = np.zeros((len(columns) + 1, len(rows)), np.float32)
        values[positions[sample.indices], np.repeat(np.arange(len(rows)), np.diff(sample.indptr))] = sample.values
        values = values[:-1]
    else:
        values = dataset.features[np.ix_(rows, columns)].T
    return np.sort(np.ascontiguousarray(np.hstack(communicator.allgather(values))))


def _compute_density_fractions(
    dataset: Dataset, statistics: FeatureStatistics, communicator: Communicator
) -> np.ndarray:
    """Return how far to standardize each column of a matrix: p / (p + c (1 - p)) at density p (collective).

    c is 1 for dense data. In text, common words must not outweigh rare ones (that costs 4 points of accuracy on the
    sector set). So in sparse data c grows with the square of a row's entries in infrequent, non-indicator columns.
    """
    density, odds_divisor = statistics.density, 1.0
    if (sparsity := 1 - 4 * density.mean()) > 0:
        sample = take_rows(dataset.features, _sample_rows(dataset, 128))
        if isinstance(sample, Csr):
            columns, values = sample.indices, sample.values
        else:
            columns, values = sample.nonzero()[1], sample[sample != 0]
        is_counted = (density[columns] < 0.5) & (abs(values) < statistics.max_abs[columns])
        entry_count = communicator.allreduce_sum(np.array([np.count_nonzero(is_counted)]))[0]
        odds_divisor += sparsity * (entry_count / min(128, dataset.global_row_count)) ** 2
    fractions = np.zeros(len(density))
    p = density[frequent := np.flatnonzero(density > _MIN_FRACTION)]
    fractions[frequent] = np.maximum(p / (p + odds_divisor * (1 - p)) - _MIN_FRACTION, 0) / (1 - _MIN_FRACTION)
    return fractions


def _compute_winsorized_moments(sorted_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation, with values clipped to [low - (high - low), high + (high - low)].

    `low` and `high` exclude 1% of the values at each end, and at least one. Only values that differ from the median
    are counted, so that a column that is mostly one value keeps the rest.
    """
    column_count, row_count = sorted_values.shape
    varying_counts = np.count_nonzero(sorted_values != sorted_values[:, [row_count // 2]], axis=1)
    tail_counts = np.maximum(varying_counts // 100, varying_counts >= 5)
    low, high = sorted_values[np.arange(column_count), [tail_counts, -1 - tail_counts], None].astype(np.float64)
    clipped = np.clip(sorted_values, 2 * low - high, 2 * high - low)
    return clipped.mean(axis=1), clipped.std(axis=1)


@kernel
def _scan_small_entries(x: Csr, rows: np.ndarray, limits: np.ndarray, counts: np.ndarray, maxima: np.ndarray) -> None:
    """Count each feature's entries of a magnitude below its limit, and keep the largest such magnitude."""
    for row in rows:
        for entry in range(np.uint64(x.indptr[row]), np.uint64(x.indptr[row + 1])):
            feature, magnitude = np.uint32(x.indices[entry]), abs(x.values[entry])
            if magnitude < limits[feature]:
                counts[feature] += 1
                maxima[feature] = max(maxima[feature], magnitude)


def _measure_small_entries(features: Matrix, rows: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts and the maxima of `_scan_small_entries`, for either kind of storage."""
    counts, maxima, columns = np.zeros(len(limits)), np.zeros(len(limits)), np.flatnonzero(limits)
    if isinstance(features, Csr):
        _scan_small_entries(view_read_only(features), rows.astype(np.uint32, copy=False), limits, counts, maxima)
        return counts, maxima
    for start, stop in partition_rows(0, len(rows), features.shape[1]):
        magnitudes = abs(features[rows[start:stop]].take(columns, axis=1))
        magnitudes *= magnitudes < limits[columns]
        counts[columns] += np.count_nonzero(magnitudes, axis=0)
        maxima[columns] = np.maximum(maxima[columns], magnitudes.max(axis=0))
    return counts, maxima


def _compute_regular_maxima(dataset: Dataset, statistics: FeatureStatistics, communicator: Communicator) -> np.ndarray:
    """Return `max_abs` without the few wild values, such as a sentinel, of columns that are mostly zero (collective).

    All rows are scanned only if a sample shows a column whose largest magnitude is far above most of its entries.
    """
    maxima, entry_counts = statistics.max_abs, statistics.density * dataset.global_row_count
    is_candidate = (statistics.density <= 0.5) & (entry_counts * _MAX_WILD_FRACTION > 0.99) & (maxima != 1)
    if not is_candidate.any():
        return maxima
    sample_size = min(int(_MAX_SAMPLE_ENTRIES / max(statistics.density.sum(), 32)) + 256, dataset.global_row_count)
    sample = _sample_rows(dataset, sample_size)
    while is_candidate.any():  # there may be several sentinels
        limits = (maxima * is_candidate / _WILD_RATIO).astype(np.float32)
        counts = communicator.allreduce_sum(_measure_small_entries(dataset.features, sample, limits)[0])
        if not (2 * counts > statistics.density * sample_size).any():
            break
        counts, small_maxima = _measure_small_entries(dataset.features, dataset.list_rows(), limits)
        is_candidate = communicator.allreduce_sum(counts) > (1 - _MAX_WILD_FRACTION) * entry_counts
        maxima = np.where(is_candidate, communicator.allreduce_max(small_maxima), maxima)
    return maxima


def _compute_robust_scaling(
    dataset: Dataset, statistics: FeatureStatistics, numeric_count: int | None, version: int, communicator: Communicator
) -> FeatureScaling:
    """Return the scaling with 1 / scale = t / deviation + (1 - t) / max_abs, by a deviation that resists outliers.

    In a table, t is 1 for the `numeric_count` leading features and 0 for the others. In a matrix it grows from 0 to 1
    with the column's density. Indicators have t = 0.
    """
    is_table = numeric_count is not None
    fractions = (
        np.sign(statistics.density[:numeric_count])
        if is_table
        else _compute_density_fractions(dataset, statistics, communicator)
    )
    columns = np.flatnonzero(fractions)
    density, max_abs = statistics.density[columns], statistics.max_abs[columns]
    mean, std = statistics.mean[columns], statistics.std[columns]
    is_indicator = abs(mean) >= density * max_abs * (1 - 1e-12)  # every value is zero or one constant
    # Wide sparse rows have moments only above this density, and a matrix's storage must not change its scaling.
    has_moments = (density > 0.5) | (is_table & (std > 0))
    is_light_tailed = has_moments & ((max_abs + abs(mean)) ** 2 <= min(40, dataset.global_row_count / 4) * std**2)
    std = np.where(has_moments, std, max_abs * np.sqrt(density))  # an upper bound

    if len(sampled := np.flatnonzero(~(is_indicator | is_light_tailed))):
        sample_size = min(max(_MAX_SAMPLE_ENTRIES // len(columns), 256), 4096)
        values = _sample_columns(dataset, columns[sampled], sample_size, communicator)
        extreme = np.where(values[:, -1] > 0, max_abs[sampled], -max_abs[sampled]).astype(np.float32)
        is_indicator[sampled] = ((values == 0) | (values == extreme[:, None])).all(axis=1) & values.any(axis=1)
        robust_mean, robust_std = _compute_winsorized_moments(values)
        max_std = robust_std * np.where(has_moments[sampled], _MAX_STD_RATIO, 1)
        is_capped = (max_std > 0) & (max_std < std[sampled])
        mean[sampled[is_capped]], std[sampled[is_capped]] = robust_mean[is_capped], max_std[is_capped]

    fraction = fractions[columns] * ~(is_indicator & ((max_abs == 1) | (not is_table)))
    scale = np.array(_compute_regular_maxima(dataset, statistics, communicator) if version > 2 else statistics.max_abs)
    std = np.where(scale[columns] < max_abs, np.minimum(std, scale[columns] * np.sqrt(density)), std)
    max_abs, center = scale[columns], statistics.mean * (statistics.density > 0.5)
    scale[columns] = 1 / (fraction / np.where(std > 0, std, max_abs) + (1 - fraction) / max_abs)
    center[columns] = mean * (density > 0.5)
    return _make_scaling(center, scale)


def compute_feature_scaling(
    dataset: Dataset,
    statistics: FeatureStatistics,
    encoding: Encoding,
    method: str,
    is_centered: bool,
    version: int,
    communicator: Communicator,
) -> FeatureScaling:
    """Return the scaling for `method`, a choice of the `scale` setting (collective)."""
    if method != "auto":
        return compute_version_1_scaling(statistics, method, is_centered)
    center, scale = _compute_robust_scaling(
        dataset, statistics, count_numeric_features(encoding), version, communicator
    )
    return FeatureScaling(center * is_centered, scale)
