"""The tolerance of a full-batch run, and the estimate of its optimality gap F - F* (docs/algorithm.md)."""

import math
from typing import NamedTuple

import numpy as np

from mpisgd.solvers.preconditioner import Preconditioner
from mpisgd.solvers.problem import FullBatchProblem

_FLATNESS = 50  # how many times flatter than the Hessian's diagonal a direction outside the block is assumed to be
_OUTLIER_RATIO = 10  # a feature's largest magnitude in scaled units, from which one row may dominate its curvature


class Tolerance(NamedTuple):
    relative: float  # of F*
    of_signal: float  # of F0 - F*. Zero turns this condition off
    floor: float  # of F0: a gap that is always small enough
    relative_floor: float  # the same, of F*
    baseline: float  # F0, the objective of the intercept-only model

    def compute_limit(self, value: float, gap: float) -> float:
        """Return the largest gap that counts as converged, at an objective `value` with the estimated `gap`."""
        optimum = max(value - gap, 0)
        limit = self.relative * optimum
        if self.of_signal:
            limit = min(limit, self.of_signal * (self.baseline - value))
        return max(limit, self.floor * self.baseline, self.relative_floor * optimum)


class GradientBounds(NamedTuple):
    """What the gradient says about the gap, whatever the model of the Hessian is."""

    upper_bound: float  # by strong convexity
    outlier_gap: float  # that the curvature of a few outlying rows could be hiding
    diagonal_gap: float  # if the curvature outside the block were a fraction of its diagonal, or else the penalty's
    linear_gap: float  # under L1: the decrease if every weight moved by its own size along a straight slope


class GapEstimator:
    def __init__(self, problem: FullBatchProblem) -> None:
        """Collective."""
        self._problem, self._bound_weights = problem, np.zeros(len(problem.scale))  # valid in this rank's chunks
        is_outlier = np.zeros(len(problem.scale), bool)

        def describe_chunk(rows: slice) -> list[float]:
            scale, moments, weights = problem.scale[rows], problem.second_moments[rows], self._bound_weights[rows]
            np.divide(scale > 0, np.maximum(scale * scale, 1e-200), out=weights)
            has_peak = problem.compute_peaks(rows) > _OUTLIER_RATIO * scale
            is_outlier[rows] = has_peak & (moments > 0) & (not problem.loss.is_quadratic)
            return [np.vdot(moments, weights)]

        # Under L2, gap <= |g|^2 / (2 l2) in scaled units. Moving a bias to its optimum changes the other gradients
        # by up to its own times a row's norm.
        self._bound_weights[0] = problem.chunks.sum_results(describe_chunk, 1)[0]
        self._outlier_rows = np.flatnonzero(is_outlier)
        self._outlier_squares = problem.compute_robust_moments(self._outlier_rows)

    def measure_gradient(
        self, point: np.ndarray, gradient: np.ndarray, preconditioner: Preconditioner
    ) -> GradientBounds:
        """Collective."""
        problem, outlier_rows, mean_curvature = self._problem, self._outlier_rows, preconditioner.mean_curvature
        curvatures = 0.01 * mean_curvature * self._outlier_squares + problem.l2_curvature[outlier_rows] + 1e-100

        def measure_chunk(rows: slice) -> list[float]:
            pseudo_gradient = problem.compute_pseudo_gradient(point, gradient, rows)
            squares = np.einsum("ij,ij->i", pseudo_gradient, pseudo_gradient)
            own = slice(*np.searchsorted(outlier_rows, (rows.start, rows.stop)))
            outlier_sum = (squares[outlier_rows[own] - rows.start] / curvatures[own]).sum()
            linear_gap = problem.l1 and abs(pseudo_gradient * point[rows]).sum()
            inverse_curvatures = preconditioner.inverse_diagonal[rows] * _FLATNESS
            np.minimum(
                inverse_curvatures, self._bound_weights[rows, None] / (problem.l2 or 1e-100), out=inverse_curvatures
            )
            diagonal_sum = np.vdot(inverse_curvatures * pseudo_gradient, pseudo_gradient)
            bias_square = squares[0] * (rows.start == 0)
            return [squares @ self._bound_weights[rows], bias_square, outlier_sum, diagonal_sum, linear_gap]

        squares, bias_square, outlier_sum, diagonal_sum, linear_gap = problem.chunks.sum_results(
            measure_chunk, 5
        ).tolist()
        bias_gap = 2 * bias_square / max(min(mean_curvature, 1), 1e-100)
        return GradientBounds(
            squares / (2 * problem.l2) + bias_gap if problem.l2 else math.inf,
            outlier_sum / 2,
            diagonal_sum / 2,
            linear_gap,
        )


def estimate_gap(values: list[float], predicted: float, safety: float) -> float:
    """Return an estimate that errs high, from the objective `values` so far and the model's `predicted` decrease.

    A quasi-Newton model can lack a flat direction, so the decrease over the last iterations must be small too.
    A long run shows that the problem is ill-conditioned, and then more iterations count, with a larger `safety`.
    """
    window = max(2, len(values) // 4)
    recent_decrease = values[-1 - window] - values[-1] if len(values) > window else math.inf
    slowness = max(1, len(values) / 25) ** 2
    return min(max(recent_decrease * min(slowness, 4), safety * slowness * predicted), 1e6 * predicted)
