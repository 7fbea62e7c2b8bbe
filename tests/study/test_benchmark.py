"""The benchmark's reference solver and tolerance, on which its comparison of the contenders depends."""

from importlib import import_module

import numpy as np
import pytest
from launching import ROOT
from scipy import sparse
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

ROW_COUNT = 300


@pytest.fixture
def solver(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("benchmarks.reference_solver")


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("problem", ["logistic", "softmax", "squared", "poisson"])
def test_reference_optimum_matches_scikit_learn(solver, problem, convert):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROW_COUNT, 6)) * (rng.random((ROW_COUNT, 6)) < 0.6)
    scores = X[:, :3] + rng.gumbel(size=(ROW_COUNT, 3))
    logistic = LogisticRegression(alpha=1, tol=1e-10)
    loss, y, estimator = {
        "logistic": ("logistic", scores[:, :2].argmax(1), logistic),
        "softmax": ("logistic", scores.argmax(1), logistic),
        "squared": ("squared", scores[:, 0], Ridge(1)),
        "poisson": ("poisson", rng.poisson(np.exp(X[:, 0])) * 1.0, PoissonRegressor(alpha=1 / ROW_COUNT, tol=1e-10)),
    }[problem]
    objective = solver.Objective(loss, l2=1 / ROW_COUNT)
    optimum = solver.find_optimum(objective, convert(X), y)
    expected = objective.compute_value(X, y, (estimator.fit(X, y).coef_, estimator.intercept_))
    assert -1e-9 <= optimum.value - expected <= optimum.error_bound + 1e-12 <= 0.03 * optimum.tolerance
    assert optimum.compute_gap_ratio(optimum.baseline) > 99


@pytest.mark.parametrize(
    ("value", "baseline", "row_count", "expected"),
    [(0.5, 2.0, 10, 5e-3), (0.5, 2.0, 10_000, 5e-5), (0.5, 0.501, 10_000, 1e-5), (0.0, 2.0, 10, 2e-7)],
)
def test_tolerance_is_smallest_bound_above_floor(solver, value, baseline, row_count, expected):
    optimum = solver.Optimum(value, baseline, row_count, feature_count=9, output_count=1, error_bound=0)
    assert optimum.tolerance == pytest.approx(expected)
