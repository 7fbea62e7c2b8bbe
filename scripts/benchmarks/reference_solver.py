"""The float64 optimum of a workload, with a bound on its error from the gradient at the solution."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from benchmarks.objective import Objective, Optimum, Weights, compute_scores
from benchmarks.synthetic import Matrix

_MAX_RELATIVE_ERROR = 0.03  # as a fraction of the tolerance
_MAX_NEWTON_ITERATIONS = 60
_SPARSE_BLOCK_SIZE = 512
_BLOCK_FLOPS = 4e10  # sets the row sample of the preconditioner's blocks


def _fit_intercept_only(objective: Objective, y: np.ndarray) -> np.ndarray:
    if objective.count_outputs(y) > 1:
        return np.log(np.bincount(y) / len(y))
    mean = y.mean(dtype=np.float64, keepdims=True)
    if objective.loss == "squared":
        return mean
    return np.log(mean if objective.loss == "poisson" else mean / (1 - mean))


def _multiply_transposed(X: Matrix, row_values: np.ndarray) -> np.ndarray:
    """Return the mean over rows of row_values (rows, outputs) times [x, 1], as (outputs, features + 1)."""
    return np.column_stack([row_values.T @ X, row_values.sum(axis=0)]) / len(row_values)


def _compute_smooth_gradient(objective: Objective, X: Matrix, y: np.ndarray, weights: Weights) -> np.ndarray:
    means = objective.compute_means(compute_scores(X, weights))
    gradient = _multiply_transposed(X, means - (y[:, None] if means.shape[1] == 1 else np.eye(means.shape[1])[y]))
    gradient[:, :-1] += objective.l2 * weights[0]
    return gradient


def _build_preconditioner(X: Matrix, curvatures: np.ndarray, l2: float) -> Callable[[np.ndarray], np.ndarray]:
    """Invert each output's Hessian block on the intercept and the most frequent columns, and the diagonal elsewhere."""
    (row_count, feature_count), output_count = X.shape, curvatures.shape[1]
    columns, diagonal = np.arange(feature_count), np.ones((output_count, feature_count + 1))
    if sparse.issparse(X):
        diagonal = _multiply_transposed(sparse.csr_matrix((X.data**2, X.indices, X.indptr), X.shape), curvatures) + l2
        frequencies = np.bincount(X.indices, minlength=feature_count)
        columns = np.argsort(-frequencies)[: _SPARSE_BLOCK_SIZE // output_count]
    stride = 1 + int(row_count * len(columns) ** 2 * output_count / _BLOCK_FLOPS)
    sample = X[::stride][:, columns].toarray() if sparse.issparse(X) else X[::stride]
    factors = []
    for row_curvatures in curvatures[::stride].T:
        scaled = np.column_stack([sample, np.ones(len(sample))]) * np.sqrt(row_curvatures / len(sample))[:, None]
        factors.append(linalg.cho_factor(scaled.T @ scaled + l2 * np.eye(len(columns) + 1)))
    block_indices = np.append(columns, feature_count)

    def apply_inverse(flat: np.ndarray) -> np.ndarray:
        vector = flat.reshape(diagonal.shape)
        result = vector / diagonal
        for output, factor in enumerate(factors):
            result[output, block_indices] = linalg.cho_solve(factor, vector[output, block_indices], check_finite=False)
        return result.ravel()

    return apply_inverse


def _compute_newton_step(objective: Objective, X: Matrix, weights: Weights, gradient: np.ndarray) -> np.ndarray:
    means = objective.compute_means(compute_scores(X, weights))
    curvatures = {"squared": np.ones_like(means), "poisson": means, "logistic": means * (1 - means)}[objective.loss]

    def multiply_hessian(flat: np.ndarray) -> np.ndarray:
        vector = flat.reshape(gradient.shape)
        scores = compute_scores(X, (vector[:, :-1], vector[:, -1]))
        if means.shape[1] > 1:
            product = _multiply_transposed(X, means * (scores - np.sum(means * scores, axis=1, keepdims=True)))
        else:
            product = _multiply_transposed(X, curvatures * scores)
        product[:, :-1] += objective.l2 * vector[:, :-1]
        return product.ravel()

    hessian, preconditioner = (
        LinearOperator((gradient.size, gradient.size), function, dtype=np.float64)
        for function in (multiply_hessian, _build_preconditioner(X, curvatures, objective.l2))
    )
    return cg(hessian, -gradient.ravel(), rtol=0.1, maxiter=100, M=preconditioner)[0].reshape(gradient.shape)


def _iterate_newton(objective: Objective, X: Matrix, y: np.ndarray, weights: Weights) -> Iterator[tuple[float, float]]:
    """Yield F, and the bound |gradient|^2 / (2 * l2) on F - F*, at each iterate of truncated Newton."""
    value = objective.compute_value(X, y, weights)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        gradient = _compute_smooth_gradient(objective, X, y, weights)
        yield value, np.sum(gradient**2) / (2 * objective.l2)
        step = _compute_newton_step(objective, X, weights, gradient)
        for step_size in 0.5 ** np.arange(20):
            candidate = weights[0] + step_size * step[:, :-1], weights[1] + step_size * step[:, -1]
            if (candidate_value := objective.compute_value(X, y, candidate)) <= value * (1 + 1e-14):
                weights, value = candidate, candidate_value
                break


def _iterate_l1(objective: Objective, X: Matrix, y: np.ndarray) -> Iterator[tuple[float, float]]:
    """Yield F, and a bound on F - F*, from skglm at decreasing tolerances.

    For a subgradient v, F - F* <= |v|_inf * |coef - coef*|_1, and neither norm of coef exceeds F / l1.
    """
    import skglm

    estimator_class = skglm.Lasso if objective.loss == "squared" else skglm.SparseLogisticRegression
    model = estimator_class(alpha=objective.l1, max_iter=200)
    for tolerance in objective.l1 * 10.0 ** np.arange(-4, -10, -1):
        model.set_params(tol=tolerance).fit(X, y.astype(np.float64))
        coef = np.atleast_2d(model.coef_)
        weights = coef, np.ravel(model.intercept_)
        gradient = _compute_smooth_gradient(objective, X, y, weights)
        slopes = gradient[:, :-1]
        violations = np.where(coef == 0, abs(slopes) - objective.l1, abs(slopes + objective.l1 * np.sign(coef)))
        value = objective.compute_value(X, y, weights)
        yield value, max(violations.max(), abs(gradient[0, -1])) * 2 * value / objective.l1


def find_optimum(objective: Objective, X: Matrix, y: np.ndarray) -> Optimum:
    X, intercept = X.astype(np.float64), _fit_intercept_only(objective, y)
    weights = np.zeros((len(intercept), X.shape[1])), intercept
    baseline = objective.compute_value(X, y, weights)
    optimum = Optimum(baseline, baseline, *X.shape, len(intercept), np.inf)
    iterates = _iterate_l1(objective, X, y) if objective.l1 else _iterate_newton(objective, X, y, weights)
    for value, error_bound in iterates:
        optimum = replace(optimum, value=value, error_bound=float(error_bound))
        if error_bound <= _MAX_RELATIVE_ERROR * optimum.tolerance:
            return optimum
    raise RuntimeError(f"the reference solver did not converge: {optimum}")
