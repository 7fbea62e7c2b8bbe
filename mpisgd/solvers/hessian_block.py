"""The Hessian's block on some features, from an importance sample of the rows, for each output.

A row is drawn with a probability proportional to its curvature times its squared norm, so that a few rows that
carry the curvature, or that hold a rare level or an outlier, are all in the sample. The sampled values are rounded to
integers, whose products add exactly in any order, in BLAS and in Allreduce.
"""

from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from mpisgd.data.dataset import estimate_row_work, view_read_only
from mpisgd.runtime.randomness import RandomStream, derive_key
from mpisgd.runtime.reproducible_sum import sum_columns
from mpisgd.runtime.simd import VECTOR_WIDTH
from mpisgd.runtime.threads import map_in_threads, map_partitions
from mpisgd.solvers import gram_kernels
from mpisgd.solvers.problem import FullBatchProblem

_TILE_ENTRIES = 2**21
_MAX_THREAD_ENTRIES = 2**24  # of all threads' partial sums of a block


class BlockSampler:
    """The rows of a problem, restricted to the block. Every method is collective.

    `block` lists rows of a point: the biases' first if there is an intercept, and then the dense features.
    """

    def __init__(self, problem: FullBatchProblem, block: np.ndarray) -> None:
        self._problem, self._communicator, self._block = problem, problem.communicator, block
        self._x: Any = view_read_only(problem.dataset.features)
        self._bias_count = int(problem.has_intercept)
        self._features = problem.features[block[self._bias_count :] - 1]
        self._center = problem.center[block] * problem.is_dense[block]
        self._center[: self._bias_count] = -1  # the bias is a feature that is always 0, centered at -1
        self._row_work = estimate_row_work(self._x)
        self._thread_count = min(problem.objective.thread_count, _MAX_THREAD_ENTRIES // len(block) ** 2)
        if problem.is_sparse:
            self._slots = np.full(self._x.feature_count, -1, np.int32)
            self._slots[self._features] = np.arange(self._bias_count, len(block))

    def compute_norms(self, rows: np.ndarray) -> np.ndarray:
        """Return the squared norms of `rows`, with each of the block's features divided by its root mean square."""
        problem, scale, norms = self._problem, np.zeros(self._x.shape[1]), np.empty(len(rows))
        # Sparse rows stay uncentered.
        moments = problem.second_moments[self._block] + self._center**2 * problem.is_sparse
        scale[self._features] = 1 / np.sqrt(moments[self._bias_count :])

        def measure_partition(part: slice) -> None:
            if problem.is_sparse:
                gram_kernels.compute_sparse_norms(self._x, rows[part], scale, norms[part])
            else:
                gram_kernels.compute_dense_norms(self._x, rows[part], problem.center[1:], scale, norms[part])

        map_partitions(measure_partition, len(rows), problem.objective.thread_count, self._row_work * len(rows))
        return norms

    def _get_rounding_scale(self, maxima: np.ndarray, max_row_count: int) -> np.ndarray:
        """Return the powers of two that make the columns' values integers small enough to multiply and add exactly."""
        bit_count = (53 - max_row_count.bit_length()) // 2
        return np.ldexp(1.0, bit_count - np.frexp(self._communicator.allreduce_max(maxima))[1])

    def _compute_dense_gram(
        self, rows: np.ndarray, factors: np.ndarray, max_row_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        x, center, size = self._x, self._problem.center[1:], len(self._block)
        column_count = x.shape[1] + 1
        tile_size = max(_TILE_ENTRIES // column_count, 256)

        def measure_partition(part: slice) -> np.ndarray:
            maxima = np.zeros(column_count)
            gram_kernels.gather_dense_rows(x, rows[part], center, factors[part], maxima, np.empty((0, 0)))
            return maxima

        def multiply_partition(part: slice) -> np.ndarray:
            buffer, gram = np.empty((min(tile_size, part.stop - part.start), column_count)), np.zeros((size, size))
            for start in range(part.start, part.stop, tile_size):
                tile = buffer[: part.stop - start]
                gram_kernels.gather_dense_rows(x, rows[start:][: len(tile)], center, factors[start:], scale, tile)
                tile = tile.take(self._block, axis=1) if is_reordered else tile
                gram += tile.T @ tile
            return gram

        is_reordered = not np.array_equal(self._block, np.arange(column_count))
        maxima = map_partitions(measure_partition, len(rows), self._thread_count, 4 * self._row_work * len(rows))
        scale = self._get_rounding_scale(np.max(maxima, axis=0), max_row_count)
        thread_count = min(self._thread_count, len(rows) // 256)  # each thread's sum is added once
        grams = map_partitions(multiply_partition, len(rows), thread_count, len(rows) * size**2 / 8)
        return reduce(iadd, grams), scale[self._block]

    def _compute_sparse_gram(
        self, rows: np.ndarray, factors: np.ndarray, max_row_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        size = len(self._block)

        def extract_partition(part: slice) -> tuple[gram_kernels.BlockEntries, np.ndarray]:
            maxima = np.zeros(size)
            entries = gram_kernels.extract_entries(
                self._x, rows[part], factors[part], self._slots, self._center, maxima
            )
            return entries, maxima

        def multiply_entries(entries: gram_kernels.BlockEntries) -> np.ndarray:
            count = entries.dense_count
            gram, dense_columns = np.zeros((size, size)), np.zeros((size, -(-count // VECTOR_WIDTH) * VECTOR_WIDTH))
            gram_kernels.add_outer_products(entries, scale, gram, dense_columns)
            dense_columns[:count, :count] = np.tril(dense_columns[:count, :count])
            gram[:, :count] = dense_columns[:, :count]
            return gram

        work = 4 * self._row_work * len(rows)
        parts = map_partitions(extract_partition, len(rows), min(self._thread_count, int(work // (8 * size**2))), work)
        scale = self._get_rounding_scale(np.max([maxima for _, maxima in parts], axis=0), max_row_count)
        gram = reduce(iadd, map_in_threads(multiply_entries, (entries for entries, _ in parts)))
        symmetric = gram + gram.T
        symmetric.flat[:: size + 1] /= 2
        return symmetric, scale

    def compute_block(
        self,
        rows: np.ndarray,
        row_range: Any,
        curvatures: np.ndarray,
        norms: np.ndarray | float,
        sample_size: int,
        output: int,
    ) -> np.ndarray:
        """Return the mean of curvature * z z' over all ranks' candidate `rows`, from about `sample_size` of them."""
        row_count = max_row_count = row_range.global_row_count
        if sample_size < row_count:
            importance = curvatures * norms
            importance += 1e-100
            factor = sample_size / sum_columns(importance, row_count, self._communicator)[0]
            key = derive_key(0, RandomStream.CURVATURE, output + 1)

            def draw_partition(part: slice) -> np.ndarray:
                return part.start + gram_kernels.draw_rows(key, row_range.start + part.start, importance[part], factor)

            drawn = np.concatenate(map_partitions(draw_partition, len(rows), self._thread_count, 8 * len(rows)))
            rows, curvatures = rows[drawn], curvatures[drawn] / np.minimum(importance[drawn] * factor, 1)
            max_row_count = min(2 * sample_size, row_count)
        compute_gram = self._compute_sparse_gram if self._problem.is_sparse else self._compute_dense_gram
        gram, scale = compute_gram(rows, np.sqrt(curvatures), max_row_count)
        self._communicator.allreduce_sum(gram)
        gram *= 1 / (scale * row_count)
        gram *= 1 / scale[:, None]
        shift = self._problem.center[self._block] * ~self._problem.is_dense[self._block]
        if sample_size < self._problem.dataset.global_row_count:
            shift *= gram.diagonal() > 0  # a feature that the sample lacks keeps a zero row, which marks it as unknown
        if shift.any():
            # The sparse features were summed uncentered. The first row is the bias's.
            half = np.outer(shift, gram[0] - shift * (gram[0, 0] / 2))
            gram -= half
            gram -= half.T
        return gram
