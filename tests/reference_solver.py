"""A float64 Newton solver for the linear models' objective. It shares no code with the package.

The solver certifies its result by a duality gap. Each row's loss is at least its tangent, so minimising the tangents
plus the penalty, which has a closed form, bounds the optimum from below. Weights without an L2 penalty are minimised
over a box around the solution, ten times as large as its largest weight.

The absolute values in the L1 penalty and in the hinge and quantile losses are smoothed by a log barrier, whose
parameter is reduced until it no longer matters. The certificate refers to the unsmoothed objective.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import reference
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

NONSMOOTH_LOSSES = ("hinge", "quantile")
MAX_CHOLESKY_SIZE = 1600  # Newton systems with more weights are solved by conjugate gradients


def smooth_abs(values, barrier):
    """The first and second derivatives of the smoothed |values|."""
    radius = np.hypot(values, barrier)
    return values / (barrier + radius), barrier / (radius * (barrier + radius))


@dataclass
class Problem:
    """Minimise `row_weights @ loss(rows @ w, targets) + sum(l2 / 2 * w**2 + l1 * |w|)` over w (columns, outputs)."""

    loss: str
    rows: np.ndarray | sparse.csr_array  # (rows, columns), scaled; an intercept is a last column of ones
    targets: np.ndarray
    row_weights: np.ndarray  # positive, with a sum of 1
    l2: np.ndarray  # (columns, 1)
    l1: np.ndarray  # (columns, 1)
    output_count: int
    has_intercept: bool
    parameter: float  # of the loss

    @property
    def shape(self):
        return self.rows.shape[1], self.output_count

    def compute_penalty(self, w):
        return (self.l2 / 2 * w**2 + self.l1 * abs(w)).sum()

    def compute_objective(self, w):
        values = reference.compute_loss(self.loss, self.rows @ w, self.targets, self.parameter)[0]
        return self.row_weights @ values + self.compute_penalty(w)

    def linearize_loss(self, scores, barrier):
        """The value (rows,) and slope (rows, outputs) of a linear minorant of each row's loss, and its curvature."""
        if self.loss == "hinge":
            sign = np.where(reference.encode_one_hot(self.targets, self.output_count), 1.0, -1.0)
            first, second = smooth_abs(1 - sign * scores, barrier)
            multiplier = (1 + first) / 2
            return (multiplier * (1 - sign * scores)).sum(1), -sign * multiplier, second / 2
        if self.loss == "quantile":
            first, second = smooth_abs(residuals := scores - self.targets[:, None], barrier)
            slopes = (1 + first) / 2 - self.parameter
            return (slopes * residuals).sum(1), slopes, second / 2
        values, derivatives = reference.compute_loss(self.loss, scores, self.targets, self.parameter)
        curvatures = {
            "logistic": lambda: abs(derivatives) * (1 - abs(derivatives)),
            "squared-hinge": lambda: 2.0 * (derivatives != 0),
            "squared": lambda: np.ones_like(scores),
            "huber": lambda: 1e-9 + (abs(derivatives) < self.parameter),
            "poisson": lambda: np.exp(scores),
            "gamma": lambda: 1 - derivatives,
            "tweedie": lambda: np.exp((2 - self.parameter) * scores) + (1 - self.parameter) * derivatives,
        }[self.loss]()
        return values, derivatives, curvatures


def compute_newton_direction(problem, gradient, derivatives, curvatures, penalty_curvatures):
    rows, row_weights, output_count = problem.rows, problem.row_weights[:, None], problem.output_count
    probabilities = None
    if problem.loss == "logistic" and output_count > 1:
        probabilities = derivatives + reference.encode_one_hot(problem.targets, output_count)
    diagonal = (rows * rows).T @ (row_weights * curvatures) + penalty_curvatures
    diagonal = np.where(diagonal > 1e-200, diagonal, 1)
    ridge = penalty_curvatures + 1e-12 * diagonal

    def multiply_hessian(vector):
        vector = vector.reshape(problem.shape)
        change = rows @ vector
        if probabilities is None:
            change *= curvatures
        else:
            change = probabilities * (change - (probabilities * change).sum(1, keepdims=True))
        return (rows.T @ (row_weights * change) + ridge * vector).ravel()

    if gradient.size > MAX_CHOLESKY_SIZE:
        hessian = LinearOperator((gradient.size,) * 2, multiply_hessian, dtype=float)
        jacobi = sparse.diags_array(1 / diagonal.ravel())
        return -cg(hessian, gradient.ravel(), rtol=1e-3, maxiter=1000, M=jacobi)[0].reshape(problem.shape)

    hessian = np.zeros(problem.shape * 2)
    for a in range(output_count):
        for b in range(a, output_count if probabilities is not None else a + 1):
            factors = curvatures[:, [a]] if a == b else -probabilities[:, [a]] * probabilities[:, [b]]
            hessian[:, a, :, b] = hessian[:, b, :, a] = reference.to_dense(rows.T @ (rows * (row_weights * factors)))
    hessian = hessian.reshape(gradient.size, -1) + np.diag(ridge.ravel())
    try:
        return -linalg.cho_solve(linalg.cho_factor(hessian), gradient.ravel()).reshape(problem.shape)
    except linalg.LinAlgError:
        return -linalg.lstsq(hessian, gradient.ravel())[0].reshape(problem.shape)


def search_line(problem, w, direction, initial_slope, barrier):
    """A step size near the minimum along `direction`. Bisection on the slope works below the objective's rounding."""
    scores, change = problem.rows @ w, problem.rows @ direction
    lower, upper, step = 0.0, 1.0, 1.0
    for _ in range(200):
        trial = w + step * direction
        derivatives = problem.linearize_loss(scores + step * change, barrier)[1]
        slope = problem.row_weights @ (derivatives * change).sum(1)
        slope += ((problem.l2 * trial + problem.l1 * smooth_abs(trial, barrier)[0]) * direction).sum()
        if abs(slope) <= 0.1 * abs(initial_slope) or (slope < 0 and step == 1):
            return step
        lower, upper = (step, upper) if slope < 0 else (lower, step)
        step = (lower + upper) / 2
    return lower


def solve_problem(problem, get_max_error, start=None):
    """Return weights and their objective F, with a certified F - F* <= get_max_error(F)."""
    w = np.zeros(problem.shape) if start is None else start
    barrier, row_weights = 1.0, problem.row_weights
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        for _ in range(400):
            values, derivatives, curvatures = problem.linearize_loss(problem.rows @ w, barrier)
            loss_gradient = problem.rows.T @ (row_weights[:, None] * derivatives)

            excess = np.sign(loss_gradient) * np.maximum(abs(loss_gradient) - problem.l1, 0)
            radius = 10 * max(abs(w).max(), 1)
            minimizer = np.where(problem.l2 > 0, -excess / problem.l2, -np.sign(excess) * radius)
            bound = row_weights @ values + (loss_gradient * (minimizer - w)).sum() + problem.compute_penalty(minimizer)
            objective = problem.compute_objective(w)
            duality_gap, max_error = objective - max(bound, 0), get_max_error(objective)
            if duality_gap <= max_error:
                return w, objective

            first, second = smooth_abs(w, barrier)
            gradient = loss_gradient + problem.l2 * w + problem.l1 * first
            penalty_curvatures = problem.l2 + problem.l1 * second
            direction = compute_newton_direction(problem, gradient, derivatives, curvatures, penalty_curvatures)
            slope = (gradient * direction).sum()
            smoothing_error = objective - row_weights @ values - (problem.l2 / 2 * w**2 + problem.l1 * first * w).sum()
            w = w + search_line(problem, w, direction, slope, barrier) * direction
            if smoothing_error > max(max_error / 2, -20 * slope):
                barrier /= 5
    raise AssertionError(f"the reference solver did not converge: duality gap {duality_gap:g}, limit {max_error:g}")


def compute_baseline(problem):
    """F0: the lowest objective with all coefficients zero."""
    if not problem.has_intercept:
        return problem.compute_objective(np.zeros(problem.shape))
    no_penalty = np.zeros((1, 1))
    intercept_only = replace(problem, rows=np.ones((len(problem.targets), 1)), l2=no_penalty, l1=no_penalty)
    precision = 1e-7 if problem.loss in NONSMOOTH_LOSSES else 1e-10
    return solve_problem(intercept_only, lambda objective: precision * objective + 1e-14)[1]


def build_problem(model, settings, X, y, sample_weight=None):
    """The problem that `model` was trained on with `settings`, and the model's weights in the problem's units."""
    row_weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
    kept = np.flatnonzero(row_weights)
    rows = (sparse.csr_array(X, dtype=float) if sparse.issparse(X) else np.asarray(X, float))[kept]
    scale, target_scale = model.feature_scale.astype(float), model.target_transform.scale
    rows, w = rows * (1 / scale), (model.coef * scale).T / target_scale
    is_penalized = np.ones((rows.shape[1], 1))
    if settings["intercept"]:
        # Centring does not change the optimum, and conditions the Newton system. Sparse columns stay sparse.
        ones = np.ones((len(kept), 1))
        centre = rows.mean(0) * ((rows != 0).mean(0) > 0.5)
        intercept = (model.intercept - model.target_transform.center) / target_scale + centre @ w
        if sparse.issparse(rows):
            rows = sparse.hstack([rows - sparse.csr_array(ones) @ sparse.csr_array(centre[None]), ones], format="csr")
        else:
            rows = np.hstack([rows - centre, ones])
        w, is_penalized = np.vstack([w, intercept]), np.vstack([is_penalized, 0])
    parameters = {"tweedie": settings["tweedie_power"] or 1.5, "quantile": settings["quantile"] or 0.5}
    problem = Problem(
        loss=model.loss,
        rows=rows,
        targets=reference.encode_targets(model, y)[kept],
        row_weights=row_weights[kept] / row_weights.sum(),
        l2=settings["l2"] * is_penalized,
        l1=settings["l1"] * is_penalized,
        output_count=w.shape[1],
        has_intercept=settings["intercept"],
        parameter=parameters.get(model.loss, settings["huber_delta"]),
    )
    return problem, w


def compute_tolerance(problem, settings, optimum, baseline):
    """The largest F - F* that the stop reason `converged` allows (docs/algorithm.md)."""
    floor = (1e-12 if settings["precision"] == "float64" else 1e-7) * baseline
    if settings["tol"] is not None:
        return max(settings["tol"] * optimum, floor)
    if problem.loss in NONSMOOTH_LOSSES:
        floor = max(floor, 1e-3 * optimum)
    relative = min(0.01, np.prod(problem.shape) / (10 * len(problem.targets)))
    return max(min(relative * optimum, 0.01 * (baseline - optimum)), floor)


def compute_optimum(problem, settings, start=None):
    """F* to within 1% of the tolerance, and F0."""
    baseline = compute_baseline(problem)

    def get_max_error(objective):
        return 0.01 * compute_tolerance(problem, settings, objective, baseline) + 1e-15

    return solve_problem(problem, get_max_error, start)[1], baseline


class Optimality(NamedTuple):
    objective: float  # F
    optimum: float  # F*
    tolerance: float

    @property
    def gap(self):
        return self.objective - self.optimum


def measure_optimality(estimator, X, y, sample_weight=None):
    """Compare a fitted linear estimator with the optimum of its training rows."""
    settings = estimator.settings_
    problem, w = build_problem(estimator.model_, settings, X, y, sample_weight)
    optimum, baseline = compute_optimum(problem, settings, start=w)
    return Optimality(problem.compute_objective(w), optimum, compute_tolerance(problem, settings, optimum, baseline))
