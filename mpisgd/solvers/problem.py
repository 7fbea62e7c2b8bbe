"""A linear objective as the full-batch solver sees it.

A point is a float64 matrix (1 + features, outputs) in the input's units. Its first row holds the biases, for rows
centered at their means. The features that no training row stores are left out.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpisgd.data.shard import Csr
from mpisgd.objectives.full_batch import FullBatch, RowMaxima
from mpisgd.objectives.linear import LinearObjective
from mpisgd.objectives.objective import compute_accumulator_bounds
from mpisgd.objectives.wild_values import WildValues
from mpisgd.parameters.store import transpose_features
from mpisgd.solvers.chunks import RowChunks

NEARLY_FREE, FREE = 1, 2
_NEARLY_FREE_FRACTION = 0.8  # of L1's threshold, that a gradient reaches


class Evaluation(NamedTuple):
    loss: float
    penalty: float
    row_maxima: RowMaxima

    @property
    def value(self) -> float:
        return self.loss + self.penalty


class FullBatchProblem:
    """`point` is the same on every rank. After `evaluate`, `gradient` is valid in this rank's chunks."""

    def __init__(self, objective: LinearObjective, has_intercept: bool) -> None:
        self.objective, self.has_intercept, self.communicator = objective, has_intercept, objective.communicator
        self.dataset, self.loss, statistics = objective.dataset, objective.loss, objective.statistics
        self.is_sparse, self.output_count = isinstance(self.dataset.features, Csr), objective.layout.output_count
        used = np.flatnonzero(statistics.density > (0 if self.is_sparse else -1))
        self.features = features = used.astype(np.int32)

        def select_rows(by_feature: np.ndarray, of_bias: float = 0.0) -> np.ndarray:
            """Return a value for each row of a point."""
            by_row = np.empty(len(used) + 1)
            by_row[0] = of_bias
            by_feature.take(used, out=by_row[1:], mode="clip")  # the default mode buffers `out`
            return by_row

        self._max_abs, self.scale = select_rows(statistics.max_abs), select_rows(objective.penalty.feature_scale)
        self.density = select_rows(statistics.density, 1) if self.is_sparse else np.ones(len(used) + 1)
        wild_values = WildValues(self.dataset, features, self._max_abs[1:], self.scale[1:], self.communicator)
        self.batch = FullBatch(
            self.dataset,
            self.loss,
            features,
            self._max_abs[1:],
            objective.bound_mean_magnitudes().take(used),
            wild_values,
            self.output_count,
            objective.thread_count,
            self.communicator,
        )
        self.point, self.gradient = self.batch.weights, self.batch.sums
        self.chunks = RowChunks(len(self.point), self.output_count, objective.thread_count, self.communicator)
        center = np.zeros(len(statistics.density))
        if has_intercept:  # centering takes the largest eigenvalue, that of the mean row, out of the Hessian
            center, wild_features = objective.estimate_means(), features[wild_values.positions]
            center[wild_features] = objective.center[wild_features]
        self.second_moments = select_rows(objective.estimate_second_moments(center), has_intercept)
        self.center, self._center_change = select_rows(center), select_rows(objective.center)
        self._center_change -= self.center
        self.is_dense = (self.density > 0.5) & (self.center != 0)
        self.l2, self.l1 = objective.penalty.l2, objective.penalty.l1
        self.l2_curvature = self.l2 * self.scale**2
        self.is_coupled = self.output_count > 1 and self.loss.has_probabilities  # the Hessian has cross-class terms
        # Softmax ignores a shift of all classes' scores, so under L2 each row of the optimum sums to zero.
        self.is_shift_invariant = self.is_coupled and not self.l1

    def compute_peaks(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return a lower bound on the largest centered magnitude of the features in these `rows` of a point."""
        return self._max_abs[rows] - abs(self.center[rows])

    def compute_robust_moments(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the second moments of these `rows` of a point, limited to what no outlier accounts for."""
        scale = self.scale[rows]
        return np.minimum(self.second_moments[rows], np.where(scale > 0, scale**2, 1))

    def estimate_row_maxima(self) -> RowMaxima:
        """Return a guess for the first pass (collective)."""
        bounds = compute_accumulator_bounds(self.dataset, self.loss, self.communicator)
        factor = bounds.max_gradient / (1 if self.loss.has_bounded_gradient else 1024)
        return RowMaxima(bounds.max_loss / 2**16 * bounds.max_sample_weight, factor * bounds.max_sample_weight)

    def load_weights(self, weights: np.ndarray) -> None:
        """Set `point` from flat weights in the objective's layout."""
        feature_weights, biases = self.objective.layout.split(weights)
        transpose_features(feature_weights, self.features, self.point[1:], True)
        self.point[0] = biases
        self.point[0] -= self._combine_rows(self._center_change)

    def store_weights(self, weights: np.ndarray) -> np.ndarray:
        """Write `point` into the flat float64 `weights`, and return them. It is not collective."""
        feature_weights, biases = self.objective.layout.split(weights)
        transpose_features(feature_weights, self.features, self.point[1:], False)
        biases[:] = self.point[0] + self._center_change @ self.point
        return weights

    def _combine_rows(self, factors: np.ndarray) -> np.ndarray:
        """Return `factors @ point` (collective)."""
        return self.chunks.sum_results(lambda rows: factors[rows] @ self.point[rows], self.output_count)

    def compute_raw_bias(self) -> np.ndarray:
        return self.point[0] - self._combine_rows(self.center)

    def evaluate(self, smoothing: float, expected: RowMaxima, should_stop: Callable[[], bool] | None) -> Evaluation:
        """Pass over the rows at `point`, with the loss's `smoothing`. The gradient leaves out L1 (collective)."""
        loss, row_maxima = self.batch.compute_gradient(self.compute_raw_bias(), smoothing, expected, should_stop)
        bias_sums = self.communicator.allreduce_sum(self.gradient[0].copy())
        self.chunks.reduce_sum(self.gradient)

        def finish_chunk(rows: slice) -> list[float]:
            gradient, point = self.gradient[rows], self.point[rows]
            gradient -= self.center[rows, None] * bias_sums
            gradient *= 1 / self.batch.weight_sum
            decay = self.l2_curvature[rows, None] * point
            gradient += decay
            if rows.start == 0 and not self.has_intercept:
                gradient[0] = 0
            return [np.vdot(decay, point) / 2 + (self.l1 and self.l1 * (self.scale[rows] @ abs(point)).sum())]

        return Evaluation(loss, float(self.chunks.sum_results(finish_chunk, 1)[0]), row_maxima)

    def measure_freedom(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return FREE for a row with a weight that L1 does not hold at zero, else NEARLY_FREE or 0 (collective)."""
        freedom = np.zeros(point.shape, np.int8)

        def mark_chunk(rows: slice) -> None:
            magnitudes, threshold, is_nonzero = abs(gradient[rows]), self.l1 * self.scale[rows, None], point[rows] != 0
            for fraction in (1, _NEARLY_FREE_FRACTION):
                freedom[rows] += is_nonzero | (magnitudes >= fraction * threshold)

        self.chunks.apply(mark_chunk)
        return self.chunks.allgather(freedom).max(axis=1) * (self.second_moments > 0)

    def compute_linear_change(self, point: np.ndarray, gradient: np.ndarray, trial: np.ndarray, rows: slice) -> float:
        """Return the change of the linearized smooth part plus L1, when these `rows` of `point` become `trial`."""
        l1_change = self.l1 * (self.scale[rows] @ (abs(trial) - abs(point[rows]))).sum()
        return np.vdot(trial - point[rows], gradient[rows]) + l1_change

    def change_penalty(self, l2: float, l1: float, gradient: np.ndarray) -> float:
        """Adjust the `gradient` at `point` to a new penalty, as `evaluate` would. Return the penalty (collective)."""
        previous_curvature, self.l2_curvature, self.l2, self.l1 = self.l2_curvature, l2 * self.scale**2, l2, l1

        def adjust_chunk(rows: slice) -> list[float]:
            point, curvature = self.point[rows], self.l2_curvature[rows, None]
            self.gradient[rows] = gradient[rows] + (curvature - previous_curvature[rows, None]) * point
            return [np.vdot(curvature * point, point) / 2 + l1 * (self.scale[rows] @ abs(point)).sum()]

        return float(self.chunks.sum_results(adjust_chunk, 1)[0])

    def compute_pseudo_gradient(self, point: np.ndarray, gradient: np.ndarray, rows: slice) -> np.ndarray:
        """Return the shortest subgradient in these `rows`, from the `gradient` of the smooth part."""
        if not self.l1:
            return gradient[rows]
        threshold, signs = self.l1 * self.scale[rows, None], np.sign(point[rows])
        return gradient[rows] + np.where(signs, threshold * signs, -np.clip(gradient[rows], -threshold, threshold))
