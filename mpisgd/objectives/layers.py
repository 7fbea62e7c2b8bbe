"""A linear map applied to rows of a shard, 16 rows at a time, for each kind of storage.

Gradients accumulate on a grid (runtime/reproducible_sum.py): an accumulator starts at its feature's rounding constant.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from mpisgd.data.shard import Csr
from mpisgd.runtime.jit import inline, inline_methods
from mpisgd.runtime.simd import (
    VECTOR_WIDTH,
    Vector,
    cast_like,
    fma,
    load,
    load_scalar,
    prefetch,
    reduce_sum,
    store,
    store_scalar,
)

_RECORD_SIZE = 2  # float64 words per feature of a SparseLayer
_MAX_CACHED_FEATURE_COUNT = 2**17  # beyond it, a record is usually outside the core's own cache


@inline_methods
class RowLayer(Protocol):
    """`scores` and `factors` are float64 (outputs, 16). Factors have the sticky bit, and are zero past `count`.

    The entries of `rows` after the 16 are prefetched, since a shuffled shard defeats the hardware's prefetcher.
    """

    def begin_accumulation(self, constant_factor: float) -> None:
        """Take the current weights, and set accumulators to their rounding constants times `constant_factor`."""

    def compute_scores(self, rows: np.ndarray, start: int, count: int, scores: np.ndarray) -> None:
        """scores[c, i] = w[c] . x[rows[start + i]]"""

    def accumulate_rows(self, rows: np.ndarray, start: int, count: int, factors: np.ndarray, squared: bool) -> None:
        """Add factors[c, i] * x[rows[start + i]] to output c's accumulators. Sparse rows may be `squared` first."""

    def end_accumulation(self, constant_factor: float, due_count: int) -> None:
        """Write the sums of the first `due_count` features to `sums`. The others' stay in the accumulators."""


@inline
def get_row(rows: np.ndarray, position: int, stop: int) -> Any:
    """Return the row at `position`, or the last one before `stop`."""
    return np.int64(load_scalar(rows, min(position, stop - 1)))


@inline
def _get_four_starts(rows: np.ndarray, position: int, stop: int, stride: int) -> tuple[int, int, int, int]:
    a, b = get_row(rows, position, stop), get_row(rows, position + 1, stop)
    c, d = get_row(rows, position + 2, stop), get_row(rows, position + 3, stop)
    return a * stride, b * stride, c * stride, d * stride


@inline
def _multiply_four(x: np.ndarray, starts: tuple, j: int, n: int, weights: Vector, dots: tuple) -> tuple:
    return (
        fma(load(x, starts[0] + j, n), weights, dots[0]),
        fma(load(x, starts[1] + j, n), weights, dots[1]),
        fma(load(x, starts[2] + j, n), weights, dots[2]),
        fma(load(x, starts[3] + j, n), weights, dots[3]),
    )


@inline
def _add_four(x: np.ndarray, starts: tuple, j: int, factors: tuple, sums: np.ndarray) -> None:
    running = load(sums, j, VECTOR_WIDTH)
    for r in range(4):
        running = fma(cast_like(load(x, starts[r] + j, VECTOR_WIDTH), sums), factors[r], running)
    store(sums, j, VECTOR_WIDTH, running)


@inline
def _prefetch_row_ends(x: np.ndarray, first_start: int, second_start: int, last_offset: int) -> None:
    """A row's last load waits for the memory under its unused lanes too."""
    for start in (first_start, second_start):
        prefetch(x, start + last_offset), prefetch(x, start + last_offset + VECTOR_WIDTH - 1)


class DenseLayer(NamedTuple):
    """Dense rows and one output, four rows at a time. Each of the two phases prefetches half of the rows ahead."""

    x: np.ndarray
    weights: np.ndarray  # (outputs * features,)
    sums: np.ndarray  # (outputs * features,) float64, also the accumulators
    constants: np.ndarray  # (features,) float64
    prefetch_distance: int  # rows

    def begin_accumulation(self, constant_factor: float) -> None:
        _shift_sums(self.sums, self.constants, constant_factor, True)

    def end_accumulation(self, constant_factor: float, due_count: int) -> None:
        _shift_sums(self.sums, self.constants, constant_factor, False)

    def compute_scores(self, rows: np.ndarray, start: int, count: int, scores: np.ndarray) -> None:
        x, feature_count = self.x, self.x.shape[1]
        last = (feature_count - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        for i in range(0, count, 4):
            starts = _get_four_starts(rows, start + i, start + count, feature_count)
            ahead = _get_four_starts(rows, start + i + self.prefetch_distance, len(rows), feature_count)
            zero = cast_like(0.0, self.weights)
            dots = (zero, zero, zero, zero)
            for j in range(0, last, VECTOR_WIDTH):
                prefetch(x, ahead[0] + j), prefetch(x, ahead[1] + j)
                dots = _multiply_four(x, starts, j, VECTOR_WIDTH, load(self.weights, j, VECTOR_WIDTH), dots)
            n = feature_count - last
            dots = _multiply_four(x, starts, last, n, load(self.weights, last, n), dots)
            for r in range(4):
                store_scalar(scores, i + r, reduce_sum(dots[r]))
            _prefetch_row_ends(x, ahead[0], ahead[1], last)

    def accumulate_rows(self, rows: np.ndarray, start: int, count: int, factors: np.ndarray, squared: bool) -> None:
        x, feature_count = self.x, self.x.shape[1]
        last = (feature_count - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        for i in range(0, count, 4):
            starts = _get_four_starts(rows, start + i, start + count, feature_count)
            ahead = _get_four_starts(rows, start + i + self.prefetch_distance, len(rows), feature_count)
            four = (factors[0, i], factors[0, i + 1], factors[0, i + 2], factors[0, i + 3])
            for j in range(0, last, VECTOR_WIDTH):
                prefetch(x, ahead[2] + j), prefetch(x, ahead[3] + j)
                _add_four(x, starts, j, four, self.sums)
            _prefetch_row_ends(x, ahead[2], ahead[3], last)
        n = feature_count - last  # AVX2's masked store is slow, so these are stored once
        running = load(self.sums, last, n)
        for i in range(count):
            values = load(x, np.int64(load_scalar(rows, start + i)) * feature_count + last, n)
            running = fma(cast_like(values, self.sums), load_scalar(factors, i), running)
        store(self.sums, last, n, running)


@inline
def _shift_sums(sums: np.ndarray, constants: np.ndarray, factor: float, is_begin: bool) -> None:
    """Set every output's accumulators to their rounding constants, or subtract those again."""
    for start in range(0, len(sums), max(len(constants), 1)):
        for j in range(0, len(constants), VECTOR_WIDTH):
            n = len(constants) - j
            constant = load(constants, j, n) * factor
            store(sums, start + j, n, constant if is_begin else load(sums, start + j, n) - constant)


@inline
def _add_tile(layer: Any, count: int, factors: np.ndarray, j: int, n: int, first: int, second: int) -> None:
    """Add `count` rows' features [j, j + n) to the accumulators of two outputs."""
    x, sums, feature_count = layer.x, layer.sums, layer.x.shape[1]
    first_sum, second_sum = load(sums, first * feature_count + j, n), load(sums, second * feature_count + j, n)
    for i in range(count):
        values = cast_like(load(x, load_scalar(layer.row_starts, i) + j, n), sums)
        first_sum = fma(values, load_scalar(factors, first * VECTOR_WIDTH + i), first_sum)
        second_sum = fma(values, load_scalar(factors, second * VECTOR_WIDTH + i), second_sum)
    store(sums, first * feature_count + j, n, first_sum)
    store(sums, second * feature_count + j, n, second_sum)


class DenseMulticlassLayer(NamedTuple):
    """Dense rows and several outputs, two outputs at a time. An odd last output is paired with itself."""

    x: np.ndarray
    weights: np.ndarray
    sums: np.ndarray
    constants: np.ndarray
    row_starts: np.ndarray  # (16,) int64 scratch

    def begin_accumulation(self, constant_factor: float) -> None:
        _shift_sums(self.sums, self.constants, constant_factor, True)

    def end_accumulation(self, constant_factor: float, due_count: int) -> None:
        _shift_sums(self.sums, self.constants, constant_factor, False)

    def compute_scores(self, rows: np.ndarray, start: int, count: int, scores: np.ndarray) -> None:
        x, weights, feature_count = self.x, self.weights, self.x.shape[1]
        last = (feature_count - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        n = feature_count - last
        for first in range(0, len(scores), 2):
            second = min(first + 1, len(scores) - 1)
            first_start, second_start = first * feature_count, second * feature_count
            for i in range(count):
                row_start = get_row(rows, start + i, len(rows)) * feature_count
                ahead = get_row(rows, start + i + VECTOR_WIDTH, len(rows)) * feature_count if first == 0 else row_start
                first_dot = second_dot = cast_like(0.0, weights)
                for j in range(0, last, VECTOR_WIDTH):
                    prefetch(x, ahead + j)
                    values = load(x, row_start + j, VECTOR_WIDTH)
                    first_dot = fma(values, load(weights, first_start + j, VECTOR_WIDTH), first_dot)
                    second_dot = fma(values, load(weights, second_start + j, VECTOR_WIDTH), second_dot)
                prefetch(x, ahead + last)
                values = load(x, row_start + last, n)
                first_dot = fma(values, load(weights, first_start + last, n), first_dot)
                second_dot = fma(values, load(weights, second_start + last, n), second_dot)
                store_scalar(scores, first * VECTOR_WIDTH + i, reduce_sum(first_dot))
                store_scalar(scores, second * VECTOR_WIDTH + i, reduce_sum(second_dot))

    def accumulate_rows(self, rows: np.ndarray, start: int, count: int, factors: np.ndarray, squared: bool) -> None:
        feature_count = self.x.shape[1]
        last = (feature_count - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        for i in range(count):
            self.row_starts[i] = get_row(rows, start + i, len(rows)) * feature_count
        for j in range(0, last, VECTOR_WIDTH):
            for first in range(0, len(factors), 2):
                _add_tile(self, count, factors, j, VECTOR_WIDTH, first, min(first + 1, len(factors) - 1))
        for first in range(0, len(factors), 2):
            _add_tile(self, count, factors, last, feature_count - last, first, min(first + 1, len(factors) - 1))


@inline
def _get_entries(x: Csr, rows: np.ndarray, position: int) -> tuple[int, int]:
    """Return the range of the row at `position` in `indices` and `values`."""
    row = get_row(rows, position, len(rows))
    return load_scalar(x.indptr, row), load_scalar(x.indptr, row + 1)


@inline
def prefetch_row(x: Csr, rows: np.ndarray, position: int, length: int) -> None:
    """Prefetch up to `length` entries of the row at `position`, and the range of a later row.

    A loop over the row's own length would mispredict its end.
    """
    prefetch(x.indptr, get_row(rows, position + VECTOR_WIDTH, len(rows)))
    start, stop = _get_entries(x, rows, position)
    for offset in range(0, length + VECTOR_WIDTH - 1, VECTOR_WIDTH):
        entry = min(start + offset, stop - 1)
        prefetch(x.indices, entry), prefetch(x.values, entry)


class FeatureMap(NamedTuple):
    """Where the features of a sparse layer lie in the flat `source` weights and in `sums` (parameters/store.py)."""

    features: np.ndarray  # int32, in the flat order
    frequent_count: int  # so many come first as (outputs, features)
    periodic_start: int  # where the others follow as (features, outputs)
    output_count: int


@inline
def _locate_feature(feature_map: FeatureMap, k: int) -> tuple[int, int]:
    """Return the flat index of the first output of `features[k]`, and the stride between its outputs."""
    if k < feature_map.frequent_count:
        return k, feature_map.frequent_count
    return feature_map.periodic_start + (k - feature_map.frequent_count) * feature_map.output_count, 1


@inline
def _add_entry(layer: Any, entry: int, factor: float, squared: bool) -> None:
    x, accumulators = layer.x, layer.accumulators
    index, value = _RECORD_SIZE * load_scalar(x.indices, entry), np.float64(load_scalar(x.values, entry))
    store_scalar(
        accumulators, index, fma(value * value if squared else value, factor, load_scalar(accumulators, index))
    )


class SparseLayer(NamedTuple):
    """Sparse rows and one output. A feature's weight and accumulator are adjacent, so one cache miss fetches both."""

    x: Csr
    weights: np.ndarray  # (features, stride)
    accumulators: np.ndarray  # (features, stride) float64
    feature_map: FeatureMap
    source: np.ndarray  # the flat weights that `weights` copies
    sums: np.ndarray  # float64, in the same flat order
    constants: np.ndarray  # float64, one for each of `feature_map.features`
    stale_count: np.ndarray  # (1,) int64: the features that were due last, whose weights and accumulators are stale
    prefetch_length: int  # a row's entries to prefetch. Zero leaves unshuffled rows to the hardware

    def begin_accumulation(self, constant_factor: float) -> None:
        features, weight_stride, stride = self.feature_map.features, self.weights.shape[1], self.accumulators.shape[1]
        stale_count = self.stale_count[0]
        for k in range(stale_count):
            prefetch(self.accumulators, np.int64(load_scalar(features, min(k + 32, stale_count - 1))) * stride)
            j, index = np.int64(load_scalar(features, k)), _locate_feature(self.feature_map, k)[0]
            store_scalar(self.weights, j * weight_stride, load_scalar(self.source, index))
            store_scalar(self.accumulators, j * stride, load_scalar(self.constants, k) * constant_factor)
        self.stale_count[0] = 0

    def end_accumulation(self, constant_factor: float, due_count: int) -> None:
        features, stride = self.feature_map.features, self.accumulators.shape[1]
        for k in range(due_count):
            prefetch(self.accumulators, np.int64(load_scalar(features, min(k + 32, due_count - 1))) * stride)
            accumulated = load_scalar(self.accumulators, np.int64(load_scalar(features, k)) * stride)
            index = _locate_feature(self.feature_map, k)[0]
            store_scalar(self.sums, index, accumulated - load_scalar(self.constants, k) * constant_factor)
        self.stale_count[0] = due_count

    def compute_scores(self, rows: np.ndarray, start: int, count: int, scores: np.ndarray) -> None:
        x, weights, stride = self.x, self.weights, self.weights.shape[1]
        for i in range(count):
            if self.prefetch_length:
                prefetch_row(x, rows, start + i + 2 * VECTOR_WIDTH, self.prefetch_length)
            first, stop = _get_entries(x, rows, start + i)
            even = odd = weights.dtype.type(0)  # two chains hide the latency
            for entry in range(first, stop - 1, 2):
                even_weight = load_scalar(weights, stride * load_scalar(x.indices, entry))
                odd_weight = load_scalar(weights, stride * load_scalar(x.indices, entry + 1))
                even = fma(load_scalar(x.values, entry), even_weight, even)
                odd = fma(load_scalar(x.values, entry + 1), odd_weight, odd)
            if (stop - first) & 1:
                even_weight = load_scalar(weights, stride * load_scalar(x.indices, stop - 1))
                even = fma(load_scalar(x.values, stop - 1), even_weight, even)
            store_scalar(scores, i, even + odd)

    def accumulate_rows(self, rows: np.ndarray, start: int, count: int, factors: np.ndarray, squared: bool) -> None:
        x, accumulators = self.x, self.accumulators
        for i in range(count):
            (first, stop), factor = _get_entries(x, rows, start + i), load_scalar(factors, i)
            if not squared and x.feature_count <= _MAX_CACHED_FEATURE_COUNT:
                for entry in range(first, stop if factor else first):
                    _add_entry(self, entry, factor, False)
            else:  # scoring has just fetched these records, so now is the time to fetch those of the next tile
                ahead, ahead_stop = _get_entries(x, rows, start + i + VECTOR_WIDTH)
                for entry in range(first, stop):
                    prefetch(accumulators, _RECORD_SIZE * load_scalar(x.indices, max(min(ahead, ahead_stop - 1), 0)))
                    _add_entry(self, entry, factor, squared)
                    ahead += 1
                for entry in range(ahead, ahead_stop):
                    prefetch(accumulators, _RECORD_SIZE * load_scalar(x.indices, entry))


@inline
def _add_scaled(source: np.ndarray, start: int, factor: float, target: np.ndarray, offset: int, count: int) -> None:
    """target[offset : offset + count] += factor * source[start : start + count], with `count` a multiple of 16."""
    for c in range(0, count, VECTOR_WIDTH):
        running = load(target, offset + c, VECTOR_WIDTH)
        store(target, offset + c, VECTOR_WIDTH, fma(load(source, start + c, VECTOR_WIDTH), factor, running))


@inline
def _count_vector_outputs(output_count: int, stride: int) -> int:
    """Return how many of a feature's outputs, which are `stride` apart, can be copied as whole vectors."""
    return output_count // VECTOR_WIDTH * VECTOR_WIDTH if stride == 1 else 0


class SparseMulticlassLayer(NamedTuple):
    """Sparse rows and several outputs, vectorized over the outputs. The fields are those of SparseLayer."""

    x: Csr
    weights: np.ndarray
    accumulators: np.ndarray
    feature_map: FeatureMap
    source: np.ndarray
    sums: np.ndarray
    constants: np.ndarray
    stale_count: np.ndarray
    prefetch_length: int
    dots: np.ndarray  # (2, outputs rounded up to 16) scratch, of the weights' type
    row_factors: np.ndarray  # (outputs,) float64 scratch

    def begin_accumulation(self, constant_factor: float) -> None:
        features, output_count = self.feature_map.features, self.feature_map.output_count
        for k in range(self.stale_count[0]):
            start, (index, stride) = np.int64(features[k]) * output_count, _locate_feature(self.feature_map, k)
            constant, whole = self.constants[k] * constant_factor, _count_vector_outputs(output_count, stride)
            for c in range(0, whole, VECTOR_WIDTH):
                store(self.weights, start + c, VECTOR_WIDTH, load(self.source, index + c, VECTOR_WIDTH))
                store(self.accumulators, start + c, VECTOR_WIDTH, constant)
            for c in range(whole, output_count):
                store_scalar(self.weights, start + c, load_scalar(self.source, index + c * stride))
                store_scalar(self.accumulators, start + c, constant)
        self.stale_count[0] = 0

    def end_accumulation(self, constant_factor: float, due_count: int) -> None:
        features, output_count = self.feature_map.features, self.feature_map.output_count
        for k in range(due_count):
            start, (index, stride) = np.int64(features[k]) * output_count, _locate_feature(self.feature_map, k)
            constant, whole = self.constants[k] * constant_factor, _count_vector_outputs(output_count, stride)
            for c in range(0, whole, VECTOR_WIDTH):
                store(self.sums, index + c, VECTOR_WIDTH, load(self.accumulators, start + c, VECTOR_WIDTH) - constant)
            for c in range(whole, output_count):
                store_scalar(self.sums, index + c * stride, load_scalar(self.accumulators, start + c) - constant)
        self.stale_count[0] = due_count

    def compute_scores(self, rows: np.ndarray, start: int, count: int, scores: np.ndarray) -> None:
        x, weights, dots, output_count = self.x, self.weights, self.dots, len(scores)
        whole = output_count // VECTOR_WIDTH * VECTOR_WIDTH
        for i in range(count):
            prefetch_row(x, rows, start + i + 4, self.prefetch_length)
            first, stop = _get_entries(x, rows, start + i)
            for c in range(0, dots.size, VECTOR_WIDTH):
                store(dots, c, VECTOR_WIDTH, 0.0)
            for entry in range(first, stop):
                ahead = weights.shape[1] * load_scalar(x.indices, min(entry + 4, stop - 1))
                for c in range(0, output_count, 64 // weights.itemsize):
                    prefetch(weights, ahead + c)
                index, value = weights.shape[1] * load_scalar(x.indices, entry), load_scalar(x.values, entry)
                chain = ((entry - first) & 1) * dots.shape[1]  # the same two chains as with one output
                _add_scaled(weights, index, value, dots, chain, whole)
                if whole < output_count:
                    running = load(dots, chain + whole, VECTOR_WIDTH)
                    last = load(weights, index + whole, output_count - whole)
                    store(dots, chain + whole, VECTOR_WIDTH, fma(last, value, running))
            for c in range(output_count):
                store_scalar(scores, c * VECTOR_WIDTH + i, dots[0, c] + dots[1, c])

    def accumulate_rows(self, rows: np.ndarray, start: int, count: int, factors: np.ndarray, squared: bool) -> None:
        x, accumulators, row_factors, output_count = self.x, self.accumulators, self.row_factors, len(factors)
        whole = output_count // VECTOR_WIDTH * VECTOR_WIDTH
        for i in range(count):
            first, stop = _get_entries(x, rows, start + i)
            for c in range(output_count):
                store_scalar(row_factors, c, load_scalar(factors, c * VECTOR_WIDTH + i))
            for entry in range(first, stop):
                ahead = accumulators.shape[1] * load_scalar(x.indices, min(entry + 4, stop - 1))
                for c in range(0, output_count, 8):
                    prefetch(accumulators, ahead + c)
                index = accumulators.shape[1] * load_scalar(x.indices, entry)
                value = np.float64(load_scalar(x.values, entry))
                term = value * value if squared else value
                _add_scaled(row_factors, 0, term, accumulators, index, whole)
                for c in range(whole, output_count):  # AVX2's masked store is slower than scalar ones
                    running = load_scalar(accumulators, index + c)
                    store_scalar(accumulators, index + c, fma(load_scalar(row_factors, c), term, running))
