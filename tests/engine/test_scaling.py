"""Feature and target scaling."""

import numpy as np
import pandas as pd
import pytest
import reference
from scipy import sparse
from sklearn.metrics import r2_score, roc_auc_score

import mpisgd

pytestmark = pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")

CONTAINERS = {"dense": np.asarray, "sparse": sparse.csr_array}


def fit_feature_scale(X, **settings):
    return mpisgd.Regressor(steps=1, lr=1e-60, **settings).fit(X, np.arange(X.shape[0]) % 7).model_.feature_scale


def convert_frame(frame, container):
    """A frame, or a matrix with its numeric columns first."""
    return frame if container == "frame" else CONTAINERS[container](pd.get_dummies(frame).to_numpy(float))


@pytest.mark.parametrize("layout", ["dense", "narrow", "wide"])
@pytest.mark.parametrize("method", ["standard", "maxabs", "none"])
def test_explicit_scaling_matches_numpy(method, layout):
    X, y = reference.make_data(layout, "squared", row_count=2000)
    X[1777, 0] = 1e6  # outside the range of a row sample
    model = mpisgd.Regressor(scale=method, steps=1).fit(X, y).model_
    X = reference.to_dense(X)
    scale = {"standard": X.std(0), "maxabs": abs(X).max(0), "none": np.ones(X.shape[1])}[method]
    np.testing.assert_allclose(model.feature_centre, X.mean(0) * (method == "standard"), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(model.feature_scale, np.where(scale > 0, scale, 1), rtol=1e-6)
    expected = (0, 1) if method == "none" else (y.mean(), y.std())
    assert (model.target_transform.center, model.target_transform.scale) == pytest.approx(expected)


def test_predictions_are_invariant_to_feature_and_target_units():
    X, y = reference.make_data("dense", "squared")
    factors = 10.0 ** np.linspace(-12, 12, X.shape[1])
    plain = mpisgd.Regressor().fit(X, y).predict(X)
    rescaled = mpisgd.Regressor().fit(X * factors, y * 1e9).predict(X * factors)
    np.testing.assert_allclose(rescaled / 1e9, plain, rtol=1e-4)


@pytest.mark.parametrize("row_count", [100, 20_000])
def test_columns_without_outliers_are_standardized_exactly(row_count):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(1000, 3, row_count), rng.normal(size=row_count), rng.exponential(size=row_count)])
    np.testing.assert_allclose(fit_feature_scale(X), X.std(0), rtol=1e-5)


@pytest.mark.parametrize("container", ["frame", *CONTAINERS])
@pytest.mark.parametrize("row_count", [40, 2000, 50_000])
def test_outlier_does_not_set_the_scale(row_count, container):
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(row_count, 4)) + np.array([0, 0, 1e4, 5])
    clean[rng.random(row_count) < 0.7, 3] = 0
    corrupt = clean.copy()
    corrupt[[3, 5, 7, 11], range(4)] = 999_999, -1e20, 0, 999_999
    clean, corrupt = (fit_feature_scale(convert_frame(pd.DataFrame(X), container)) for X in (clean, corrupt))
    assert (corrupt > 0.9 * clean).all() and (corrupt < (3 if row_count < 100 else 2) * clean).all()


@pytest.mark.parametrize("container", ["frame", *CONTAINERS])
def test_classifier_is_accurate_despite_an_outlier(container):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    y = 6 * x + rng.logistic(size=2000) > 0
    X = convert_frame(pd.DataFrame({"x": np.where(np.arange(2000) == y.argmax(), 999_999, x)}), container)
    assert mpisgd.Classifier().fit(X, y).score(X, y) > np.mean((x > 0) == y) - 0.005


@pytest.mark.parametrize("sentinel", [999_999, 1e20])
def test_sentinel_is_fitted_by_default_and_reported_by_pure_sgd(sentinel):
    X = np.random.default_rng(0).normal(size=(50_000, 4))
    y = X[:, 0] > 0
    X[y.argmax(), 0] = sentinel
    classifier = mpisgd.Classifier().fit(X, y)
    assert classifier.stop_reason_ == "converged" and classifier.score(X, y) > 0.99
    with pytest.warns(mpisgd.ConvergenceWarning, match="far from converged"):
        mpisgd.Classifier(epochs=2).fit(X, y)


@pytest.mark.parametrize("container", ["frame", *CONTAINERS])
@pytest.mark.parametrize("zero_count", [0, 3, 100])
def test_zeros_in_a_numeric_column_do_not_change_the_fit(zero_count, container):
    rng = np.random.default_rng(0)
    fare, tip = rng.lognormal(2.3, 0.7, 2000), rng.gamma(2, 1.2, 2000)
    fare[:zero_count], fare[-1] = 0, 220
    frame = pd.DataFrame({"fare": fare, "total": fare + tip, "zone": rng.integers(0, 30, 2000).astype(str)})
    X = convert_frame(frame.assign(zone="zone " + frame.zone), container)
    assert r2_score(tip, mpisgd.Regressor().fit(X, tip).predict(X)) > 0.99


@pytest.mark.parametrize("level_count", [3, 3000])
def test_table_standardizes_numeric_columns_at_any_density_and_keeps_indicators(level_count):
    rng = np.random.default_rng(0)
    numbers = rng.normal(5, 1, (20_000, 5)) * (rng.random((20_000, 5)) < [1, 0.99, 0.51, 0.49, 0.05])
    levels = np.where(rng.random(20_000) < 0.9, 0, rng.integers(0, level_count, 20_000))
    frame = pd.DataFrame(numbers).assign(flag=rng.random(20_000) < 0.01, level=pd.Categorical(levels))
    scale = fit_feature_scale(frame.rename(columns=str))
    np.testing.assert_allclose(scale[:5], numbers.std(0), rtol=0.1)
    assert (scale[5:] == 1).all()


@pytest.mark.parametrize("empty_count", [0, 2000])
def test_matrix_scale_is_continuous_in_density_and_independent_of_storage(empty_count):
    values = np.random.default_rng(0).permutation(np.linspace(1, 2, 1000))
    scales = []
    for entry_count in (18, 22, 240, 260, 495, 505, 997, 1000):
        X = np.zeros((1000, 2 + empty_count))
        X[:entry_count, 0], X[:entry_count, 1] = (values * (-1) ** np.arange(1000))[:entry_count], 3
        dense_scale, sparse_scale = (fit_feature_scale(convert(X)) for convert in CONTAINERS.values())
        assert (dense_scale == sparse_scale).all() and dense_scale[1] == 3
        scales.append(dense_scale[0])
    np.testing.assert_allclose(scales[::2], scales[1::2], rtol=0.05)


def test_common_words_of_text_are_scaled_by_their_maximum():
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(500, 3000)) * (rng.random((500, 3000)) < np.minimum(10 / np.arange(1, 3001), 0.95))
    np.testing.assert_allclose(fit_feature_scale(sparse.csr_array(X)), np.where(X.any(0), X.max(0), 1), rtol=0.03)


@pytest.mark.parametrize("density", [0.005, 0.03])
@pytest.mark.parametrize("other_column_count", [2, 1500], ids=["dense", "wide"])
def test_sentinels_do_not_set_the_scale_of_a_sparse_matrix_column(density, other_column_count):
    rng = np.random.default_rng(0)
    signal = rng.uniform(1, 3, 4000) * (rng.random(4000) < density)
    others = sparse.random_array((4000, other_column_count), density=2 / other_column_count, rng=rng)
    column, y = signal.copy(), (signal > 0).astype(int)
    column[np.flatnonzero(signal)[:2]] = 999, 999_999
    X = sparse.hstack([column[:, None], others], format="csr")
    estimator = mpisgd.Classifier().fit(X, y)
    assert 0.1 < estimator.model_.feature_scale[0] <= 3
    assert roc_auc_score(y[column < 999], estimator.decision_function(X)[column < 999]) > 0.99
    assert estimator.coef_[0, 0] > 1


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_unscaled_target_keeps_its_signal_under_a_large_mean(loss):
    X = np.random.default_rng(0).standard_normal((500, 2))
    estimator = mpisgd.Regressor(loss=loss, scale="none", l2=0).fit(X, 3e7 + X @ [0.5, -0.25])
    np.testing.assert_allclose([*estimator.coef_, *estimator.intercept_ - 3e7], [0.5, -0.25, 0], atol=1e-3)
