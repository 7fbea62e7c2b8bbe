"""The objective and the tolerance by which every contender is judged, independent of mpisgd's own code.

    F = mean loss + l2 / 2 * |coef|^2 + l1 * |coef|_1

Shapes: X (rows, features), scores (rows, outputs), coef (outputs, features), intercept (outputs,).
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit, log_softmax, xlogy

from benchmarks.synthetic import Matrix

Weights = tuple[np.ndarray, np.ndarray]  # coef and intercept

_BLOCK_ELEMENTS = 200_000  # of a dense X, converted to float64 at a time


def compute_scores(X: Matrix, weights: Weights, dtype: type = np.float64) -> np.ndarray:
    """`dtype` is the precision of the matrix product. The result is float64."""
    columns = np.ascontiguousarray(np.atleast_2d(weights[0]).T, dtype)
    if sparse.issparse(X) or X.dtype == dtype:
        products = X @ columns
    else:
        step = _BLOCK_ELEMENTS // X.shape[1]
        products = np.concatenate([X[start : start + step] @ columns for start in range(0, len(X), step)])
    return products + np.asarray(weights[1], np.float64)


@dataclass(frozen=True)
class Objective:
    loss: str  # "logistic" (softmax with several outputs), "squared" (halved) or "poisson" (half the deviance)
    l2: float = 0.0
    l1: float = 0.0

    def count_outputs(self, y: np.ndarray) -> int:
        return int(y.max()) + 1 if self.loss == "logistic" and y.max() > 1 else 1

    def compute_losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        if scores.shape[1] > 1:
            return -log_softmax(scores, axis=1)[np.arange(len(y)), y]
        scores, y = scores[:, 0], y.astype(np.float64)
        if self.loss == "squared":
            return (scores - y) ** 2 / 2
        if self.loss == "poisson":
            return np.exp(scores) - y * scores + xlogy(y, y) - y
        return np.logaddexp(0, scores) - y * scores

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        """Apply the inverse link. The gradient of a loss by its score is the mean minus the target."""
        if scores.shape[1] > 1:
            return np.exp(log_softmax(scores, axis=1))
        return {"squared": np.asarray, "poisson": np.exp, "logistic": expit}[self.loss](scores)

    def compute_value(self, X: Matrix, y: np.ndarray, weights: Weights, dtype: type = np.float64) -> float:
        coef = np.asarray(weights[0], np.float64)
        penalty = self.l2 / 2 * np.sum(coef**2) + self.l1 * np.sum(abs(coef))
        return float(self.compute_losses(compute_scores(X, weights, dtype), y).mean() + penalty)


@dataclass(frozen=True)
class Optimum:
    value: float  # F*
    baseline: float  # F0, the minimum of F with all coefficients zero
    row_count: int
    feature_count: int
    output_count: int
    error_bound: float  # on value - F*, from the reference solver's gradient

    @property
    def tolerance(self) -> float:
        """The largest F - F* that counts as converged."""
        weight_count = (self.feature_count + 1) * self.output_count
        sampling_bound = min(0.01, weight_count / (10 * self.row_count)) * self.value
        return max(min(sampling_bound, 0.01 * (self.baseline - self.value)), 1e-7 * self.baseline)

    def compute_gap_ratio(self, objective_value: float) -> float:
        """Return (F - F*) / tolerance: a model has converged if this is at most 1."""
        return (objective_value - self.value) / self.tolerance if np.isfinite(objective_value) else np.inf
