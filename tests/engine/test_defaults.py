"""With the default settings, the objective is within the documented tolerance of the reference solver's."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import reference
from hard_problems import PROBLEMS, HardProblem, check_problem, make_independent, make_polynomial, make_prices
from launching import get_public_data_path
from reference_solver import build_problem, compute_baseline, compute_tolerance, measure_optimality, solve_problem
from scipy import sparse
from scipy.special import expit
from sklearn.datasets import load_svmlight_files

import mpisgd

pytestmark = pytest.mark.filterwarnings("error::mpisgd.ConvergenceWarning")


def assert_converged(fitted, X, y, sample_weight=None):
    optimality = measure_optimality(fitted, X, y, sample_weight)
    assert fitted.stop_reason_ == "converged"
    assert fitted.objective_ == pytest.approx(optimality.objective, rel=1e-4)
    assert optimality.gap <= optimality.tolerance


@cache
def load_libsvm_files(*names):
    return load_svmlight_files([get_public_data_path(name) for name in names], dtype=np.float32)


@pytest.mark.parametrize(
    ("files", "accuracy"),
    [
        pytest.param(["a9a", "a9a.t"], 0.8497, id="a9a"),
        pytest.param(["w8a"], 0.9866, id="w8a"),
        pytest.param(["svmguide1", "svmguide1.t"], 0.9560, id="svmguide1"),
        pytest.param(["reuters.trn.bz2", "reuters.tst.bz2"], 0.9682, id="reuters", marks=pytest.mark.slow),
        pytest.param(["sector.scale.bz2", "sector.t.scale.bz2"], 0.8949, id="sector", marks=pytest.mark.slow),
    ],
)
def test_public_classification_set_reaches_reference_accuracy(files, accuracy):
    X, y, *_ = arrays = load_libsvm_files(*files)
    fitted = mpisgd.Classifier().fit(X, y)
    assert fitted.score(*arrays[-2:]) >= accuracy - 0.005
    assert_converged(fitted, X, y)


def test_public_regression_set_reaches_reference_rmse():
    X, y = load_libsvm_files("cpusmall")
    fitted = mpisgd.Regressor().fit(X, y)
    assert np.sqrt(np.mean((fitted.predict(X) - y) ** 2)) <= 9.817 * 1.01
    assert_converged(fitted, X, y)


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(problem, id=problem.name, marks=[pytest.mark.slow] * bool(index % 13))
        for index, problem in enumerate(PROBLEMS)
    ],
)
def test_hard_problem_meets_the_tolerance(problem):
    assert check_problem(problem).failure is None


def make_table(name, row_count=100_000):
    """Return a frame of features, its targets, and the loss."""
    rng = np.random.default_rng(0)
    level_count = 4000 if name == "many-levels" else 300
    row_count = 20_000 if name == "many-levels" else row_count
    levels, noise = rng.integers(0, level_count, row_count), rng.normal(size=row_count)
    effects, numbers = rng.normal(size=level_count)[levels], rng.normal(size=(row_count, 3))
    if name == "correlated-prices":
        y, loss = numbers[:, 1] + effects + 0.3 * noise, "squared"
        numbers = 100 + numbers[:, :2] @ [[20, 20], [0, 1]]
    elif name == "skewed-amounts":
        numbers, loss = np.exp(2 * numbers), "logistic"
        y = numbers @ [0.3, -0.3, 0.1] + effects + rng.logistic(size=row_count) > 0
    else:  # a clock time in two spellings, and a duration that mostly follows a distance
        hour, minute = rng.integers(0, 24, row_count), rng.integers(0, 60, row_count)
        distance = rng.gamma(3, 350, row_count)
        y, loss = 8 * numbers[:, 0] + 4 * noise, "squared"
        numbers = np.column_stack([hour, minute, 100 * hour + minute, distance, distance / 8 + 11 * numbers[:, 0]])
    return pd.DataFrame(numbers).rename(columns=str).assign(level=pd.Categorical(levels)), y, loss


@pytest.mark.parametrize("name", ["correlated-prices", "skewed-amounts", "many-levels"])
def test_table_converges_in_few_passes(name, tmp_path):
    frame, y, loss = make_table(name)
    fitted = reference.make_estimator(loss).fit(frame, y)
    frame.to_parquet(tmp_path / "table.parquet")
    assert_converged(fitted, mpisgd.load_shard(tmp_path / "table.parquet", like=fitted.model_, labelled=False).X, y)
    assert fitted.n_iter_ < 20


@pytest.mark.parametrize("mean_count", [1e6, 1e12])
def test_reported_objective_is_not_clipped_for_large_counts(mean_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 1)).astype(np.float32)
    y = (mean_count * np.exp(0.3 * X[:, 0] + 0.1 * rng.normal(size=5000))).round()
    assert_converged(mpisgd.Regressor(loss="poisson").fit(X, y), X, y)


def test_one_huge_sample_weight_does_not_stall():
    data = HardProblem(make_independent, 80_000, 10, options={"weights": "one-huge"}).make_data()
    assert_converged(fitted := mpisgd.Classifier().fit(*data), *data)
    assert fitted.n_iter_ < 40


@pytest.mark.slow
def test_thousand_classes_converge_in_tens_of_passes():
    X, y, _ = HardProblem(make_independent, 10_000, 10, options={"class_count": 1000}).make_data()
    fitted = mpisgd.Classifier().fit(X, y)
    assert fitted.stop_reason_ == "converged" and fitted.n_iter_ < 60


def test_default_run_starts_with_sgd_and_lbfgs_skips_it():
    X, y = reference.make_data(row_count=3000)
    default, lbfgs = (mpisgd.Classifier(optimizer=name, batch_size=30).fit(X, y) for name in ("auto", "lbfgs"))
    assert (default.history_[0]["step"], lbfgs.history_[0]["step"]) == (100, 1)
    for fitted in (default, lbfgs):
        assert_converged(fitted, X, y)
        assert fitted.n_iter_ == len(fitted.history_)


@pytest.mark.parametrize("layout", ["dense", "wide"])
def test_full_batch_stage_recovers_from_excessive_learning_rate(layout):
    X, y = reference.make_data(layout, "squared")
    assert_converged(mpisgd.Regressor(optimizer="sgd", lr=50).fit(X, y), X, y)


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
def test_nearly_collinear_columns_do_not_converge_falsely():
    """At this penalty a duality gap is lost in rounding, so the reference is least squares by SVD."""
    settings = {"l2": 1e-14, "tol": 1e-9}
    data = HardProblem(make_polynomial, 5000, 12, "squared", settings | {"is_noisy": False}).make_data(0)
    regressor = mpisgd.Regressor(**settings).fit(*data)
    problem, w = build_problem(regressor.model_, regressor.settings_, *data)
    roots = np.sqrt(problem.row_weights)[:, None]
    matrix = np.vstack([roots * problem.rows, np.diag(np.sqrt(problem.l2.ravel()))])
    solution = np.linalg.lstsq(matrix, np.vstack([roots * problem.targets.reshape(-1, 1), 0 * w]))[0]
    optimum = problem.compute_objective(solution)
    tolerance = compute_tolerance(problem, regressor.settings_, optimum, compute_baseline(problem))
    assert regressor.stop_reason_ == "stalled" or abs(problem.compute_objective(w) - optimum) <= tolerance


def make_large_data(name):
    rng = np.random.default_rng(0)
    if name == "sparse":
        columns = (rng.pareto(0.3, (150_000, 20)) * 10 % 50_000).astype(np.int32)
        values, starts = rng.random(columns.size, np.float32), np.arange(0, columns.size + 1, 20)
        X = sparse.csr_array((values, columns.ravel(), starts))
        X.sum_duplicates()
    else:
        shape = {"wide": (10_000, 1700), "correlated": (30_000, 300), "rare": (100_000, 50)}[name]
        X = rng.standard_normal(shape, np.float32)
    if name == "correlated":
        X = np.cumsum(X, axis=1)
    scores = X @ rng.standard_normal(X.shape[1], np.float32)
    return X, (rng.random(len(scores)) < expit(3 * scores / scores.std() - 8 * (name == "rare"))).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide", "sparse", "correlated", "rare"])
def test_large_synthetic_set_converges(name):
    X, y = make_large_data(name)
    assert_converged(mpisgd.Classifier().fit(X, y), X, y)


def test_hinge_loss_converges():
    X, y = reference.make_data("narrow", row_count=2000)
    assert_converged(mpisgd.Classifier(loss="hinge").fit(X, y), X, y)


@pytest.mark.parametrize("layout", ["narrow", pytest.param("filled", marks=pytest.mark.slow), "wide"])
@pytest.mark.parametrize(("loss", "l2"), [("logistic", 0), ("squared", 0), ("squared", 0.002)])
def test_l1_penalty_gives_exact_zeros(loss, l2, layout):
    X, y = reference.make_data(layout, loss, row_count=1000)
    fitted = reference.make_estimator(loss, l1=0.004 if layout == "narrow" else 0.001, l2=l2).fit(X, y)
    assert_converged(fitted, X, y)
    exact = solve_problem(build_problem(fitted.model_, fitted.settings_, X, y)[0], lambda _: 1e-6)[0]
    assert 0 < np.count_nonzero(fitted.coef_) <= 1.5 * np.count_nonzero(abs(exact[:-1]) > 1e-4) < 1.5 * X.shape[1]


def test_gradient_keeps_small_terms_beside_heavy_tails():
    """One large value and one large residual set the summation grid, which must not round the other rows away."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 1)).astype(np.float32)
    y = (X[:, 0] + rng.normal(size=len(X))).astype(np.float32)
    X[0], y[0], X[1], y[1] = 3e4, 3e4, 0, 3e4
    settings = {"l2": 0, "scale": "none", "intercept": False, "precision": "float64", "tol": 1e-14}
    x = X[:, 0].astype(np.float64)
    np.testing.assert_allclose(mpisgd.Regressor(**settings).fit(X, y).coef_, x @ y / (x @ x), rtol=1e-8)


def test_unpenalized_levels_do_not_drift_when_the_sample_lacks_one():
    """The levels add up to the intercept, so the objective does not limit a shift of all their weights."""
    X, y = HardProblem(make_prices, 20000, 300, options={"l2": 0}).make_data(0)[:2]
    assert abs(mpisgd.Classifier(l2=0).fit(X, y).coef_).max() < 100
