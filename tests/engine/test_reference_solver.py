"""The reference solver, against scikit-learn's exact solvers."""

from dataclasses import replace

import numpy as np
import pytest
import reference
import reference_solver
from scipy import sparse
from sklearn.linear_model import ElasticNet, LogisticRegression, PoissonRegressor
from sklearn.svm import LinearSVC

ROW_COUNT, L2, L1 = 240, 0.01, 0.02
SVM = {"C": 1 / (L2 * ROW_COUNT), "fit_intercept": False, "tol": 1e-10, "max_iter": 10**6, "random_state": 0}


def make_problem(loss, class_count=2, l2=L2, l1=0, has_intercept=True):
    X, y = reference.make_data("dense", loss, class_count, ROW_COUNT)
    X, y = reference.standardize_features(X), (y - 100) / 10 if loss == "squared" else y
    rows = np.column_stack([X, np.ones(ROW_COUNT)]) if has_intercept else X
    is_penalized = (np.arange(rows.shape[1]) < X.shape[1])[:, None]
    options = {"l2": l2 * is_penalized, "l1": l1 * is_penalized, "has_intercept": has_intercept, "parameter": 1.35}
    output_count = class_count if class_count > 2 else 1
    row_weights = np.full(ROW_COUNT, 1 / ROW_COUNT)
    return X, reference_solver.Problem(loss, rows, y, row_weights, output_count=output_count, **options)


@pytest.mark.parametrize(
    ("options", "peer"),
    [
        ({"loss": "logistic", "class_count": 3}, LogisticRegression(alpha=L2 * ROW_COUNT, tol=1e-10, max_iter=1000)),
        ({"loss": "poisson", "l2": 0}, PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10)),
        ({"loss": "squared", "l1": L1}, ElasticNet(L1 + L2, l1_ratio=L1 / (L1 + L2), tol=1e-12)),
        ({"loss": "squared", "l1": L1, "l2": 0}, ElasticNet(L1, l1_ratio=1, tol=1e-12)),
        ({"loss": "hinge", "has_intercept": False}, LinearSVC(loss="hinge", **SVM)),
        ({"loss": "squared-hinge", "class_count": 3, "has_intercept": False}, LinearSVC(**SVM)),
    ],
    ids=["softmax", "poisson", "elastic-net", "lasso", "hinge", "squared-hinge"],
)
@pytest.mark.parametrize("max_cholesky_size", [0, 1000], ids=["cg", "cholesky"])
def test_optimum_matches_scikit_learn(options, peer, max_cholesky_size, monkeypatch):
    monkeypatch.setattr(reference_solver, "MAX_CHOLESKY_SIZE", max_cholesky_size)
    X, problem = make_problem(**options)
    peer.fit(X, problem.targets)
    w = np.atleast_2d(peer.coef_).T
    expected = problem.compute_objective(np.vstack([w, peer.intercept_]) if problem.has_intercept else w)
    problem = problem if max_cholesky_size else replace(problem, rows=sparse.csr_array(problem.rows))
    assert reference_solver.solve_problem(problem, lambda _: 1e-7)[1] == pytest.approx(expected, abs=1.1e-7)


def test_uncertified_result_is_an_error(monkeypatch):
    monkeypatch.setattr(reference_solver, "search_line", lambda *_: 1e-4)
    with pytest.raises(AssertionError, match="did not converge"):
        reference_solver.solve_problem(make_problem("logistic")[1], lambda _: 1e-7)
