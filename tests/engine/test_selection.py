"""Penalty paths against independent fits of each fold, and their folds, checkpoints and errors."""

import contextvars
import json

import numpy as np
import pytest
import reference
import resuming
import scipy.sparse
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mpisgd
from mpisgd.cli.main import main
from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.dataset import take_rows
from mpisgd.data.statistics import compute_feature_statistics
from mpisgd.runtime.communicator import Communicator
from mpisgd.selection.folds import assign_folds, prepare_fold
from mpisgd.settings import Settings
from mpisgd.study.learning import plot_penalty_paths
from mpisgd.training.preparation import prepare_dataset


def make_data(loss, row_count=200):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, 12)).astype(np.float32)
    scores = X[:, 0] - 0.5 * X[:, 1] + rng.standard_normal(row_count)
    return X * np.arange(1, 13, dtype=np.float32), (scores > 0.3).astype(int) if loss == "logistic" else 50 + 7 * scores


def prepare_data(X, y, weights=None, **settings):
    shard = build_shard_from_arrays(X, y, weights, Communicator())
    return prepare_dataset(shard, Settings(**settings), Communicator())


def compute_reference_loss(loss, name, value, X, y, is_valid):
    """Return the summed validation loss of scikit-learn's fit, with the scaling of the training rows alone."""
    X_train, y_train, X_valid, y_valid = X[~is_valid].astype(float), y[~is_valid], X[is_valid], y[is_valid]
    if loss == "logistic":
        solver = {"l1_ratio": 1, "solver": "saga"} if name == "l1" else {}
        model = LogisticRegression(alpha=value * len(y_train), tol=1e-9, max_iter=10_000, **solver)
    else:
        model = Ridge(value * len(y_train)) if name == "l2" else Lasso(value * y_train.std(), tol=1e-10)
    model = make_pipeline(StandardScaler(), model).fit(X_train, y_train)
    if loss == "logistic":
        return log_loss(y_valid, model.predict_proba(X_valid), normalize=False)
    return mean_squared_error(y_valid, model.predict(X_valid)) / 2 * len(y_valid)


@pytest.mark.parametrize("name", ["l2", "l1"])
@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_path_matches_scikit_learn_on_each_fold(loss, name):
    X, y = make_data(loss)
    values, options = [0.1, 0.03, 0.01, 0.001], {"scale": "standard", "tol": 1e-10}
    estimator = reference.make_estimator(loss, **{name: values[::-1]}, cv=3, **options).fit(X, y)
    folds = assign_folds(prepare_data(X, y, loss=loss), 3, 0)
    expected = [sum(compute_reference_loss(loss, name, v, X, y, folds == k) for k in range(3)) / len(y) for v in values]
    assert estimator.path_["values"] == values
    np.testing.assert_allclose(estimator.path_["valid_loss"], expected, rtol=1e-4)
    selected = values[np.argmin(expected)]
    assert estimator.path_["selected"] == estimator.settings_[name] == estimator.model_.settings[name] == selected
    direct = reference.make_estimator(loss, **{name: selected}, **options).fit(X, y)
    np.testing.assert_array_equal(estimator.coef_, direct.coef_)


@pytest.mark.parametrize(
    ("layout", "loss", "class_count", "penalties"),
    [
        ("wide", "logistic", 2, {"l2": [1, 1e-2, 1e-3]}),
        ("wide", "logistic", 2, {"l1": [1e-2, 3e-3, 0], "l2": 1e-2}),
        pytest.param("dense", "logistic", 3, {"l2": [1, 1e-2, 1e-3], "l1": 1e-3}, marks=pytest.mark.slow),
        pytest.param("dense", "hinge", 2, {"l2": [1, 1e-1, 1e-2]}, marks=pytest.mark.slow),
    ],
)
def test_warm_started_path_matches_separate_fits(layout, loss, class_count, penalties):
    X, y = reference.make_data(layout, loss, class_count, 300)
    train, valid = (X[:200], y[:200]), (X[200:], y[200:])
    path = reference.make_estimator(loss, **penalties, tol=1e-7).fit(*train, valid=valid).path_
    for value, valid_loss in zip(path["values"], path["valid_loss"], strict=True):
        separate = reference.make_estimator(loss, **penalties | {path["parameter"]: value}, tol=1e-7)
        assert valid_loss == pytest.approx(separate.fit(*train, valid=valid).valid_scores_["loss"], rel=2e-3)


@pytest.mark.parametrize(("layout", "name"), [("dense", "l2"), ("dense", "l1"), ("wide", "l2")])
def test_path_at_the_default_tolerance_scores_as_exact_fits_do(layout, name):
    X, y = reference.make_data(layout, "logistic", 2, 600)
    train, valid, values = (X[:400], y[:400]), (X[400:], y[400:]), np.geomspace(0.1, 0.003, 6)
    estimator = mpisgd.Classifier(**{name: values}).fit(*train, valid=valid)
    exact = [mpisgd.Classifier(**{name: value}, tol=1e-8).fit(*train, valid=valid) for value in values]
    losses = [fit.valid_scores_["loss"] for fit in exact]
    np.testing.assert_allclose(estimator.path_["valid_loss"], losses, rtol=0.03)
    assert min(estimator.path_["valid_loss"]) == pytest.approx(min(losses), rel=0.005)
    optimum = exact[values.tolist().index(estimator.path_["selected"])].objective_
    assert estimator.objective_ < 1.001 * optimum


def test_l1_path_with_more_free_weights_than_its_block_holds():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((3000, 1200), density=0.01, format="csr", rng=rng)
    y = X @ rng.standard_normal(1200) + 0.1 * rng.standard_normal(3000)
    values = [1e-3, 3e-4, 1e-4]
    estimator = mpisgd.Regressor(l1=values, scale="none", tol=1e-6)
    path = estimator.fit(X[:2500], y[:2500], valid=(X[2500:], y[2500:])).path_
    predictions = [Lasso(value, tol=1e-8).fit(X[:2500], y[:2500]).predict(X[2500:]) for value in values]
    np.testing.assert_allclose(path["valid_loss"], [mean_squared_error(y[2500:], p) / 2 for p in predictions], 5e-3)
    assert path["nonzero_weights"][-1] > 800


def test_automatic_l1_path_starts_where_the_first_weight_enters():
    X, y = make_data("squared")
    path = mpisgd.Regressor(l1="auto", scale="standard").fit(X, y).path_
    assert len(path["values"]) == 20
    assert path["values"][0] == pytest.approx(abs(np.corrcoef(X.T, y)[-1, :-1]).max(), rel=5e-3)
    assert path["nonzero_weights"][0] <= 1 < path["nonzero_weights"][-1]


def test_automatic_l2_values_follow_the_dispersion_under_a_log_link():
    X, y = make_data("squared")
    small, large = (mpisgd.Regressor(loss="poisson", l2="auto").fit(X, y * unit).path_ for unit in (1, 1000))
    np.testing.assert_allclose(large["values"], np.multiply(small["values"], 1000))
    assert large["selected"] == pytest.approx(1000 * small["selected"])


def test_validation_scores_match_scikit_learn():
    X, y = make_data("logistic")
    labels = np.array(["no", "yes"])[y]
    estimator = mpisgd.Classifier(class_weight="balanced").fit(X[:150], labels[:150], valid=(X[150:], labels[150:]))
    probabilities = estimator.predict_proba(X[150:])[:, 1]
    assert estimator.valid_scores_["loss"] == pytest.approx(log_loss(y[150:], probabilities))
    assert estimator.valid_scores_["auc"] == pytest.approx(roc_auc_score(y[150:], probabilities))
    assert estimator.path_ is None


def test_every_fold_trains_on_every_class():
    X, y = make_data("logistic")
    y[[5, 150]], y[7], y[[8, 9]] = 2, 3, 4
    weights = np.where(np.arange(len(y)) == 9, 0, 1.0)
    folds = assign_folds(prepare_data(X, y, weights, loss="logistic"), 5, 0)
    assert folds[5] != folds[150]
    assert np.flatnonzero(folds < 0).tolist() == [7, 8, 9]
    assert all(np.ptp(np.bincount(folds[y == label])) <= 1 for label in (0, 1))
    assert np.isfinite(mpisgd.Classifier(l2=[1, 0.01]).fit(X, y, weights).path_["valid_loss"]).all()


@pytest.mark.parametrize("layout", ["dense", "wide"])
def test_fold_shares_the_features_and_measures_only_its_training_rows(layout):
    X, y = reference.make_data(layout, "logistic", 2, 300)
    settings = {"loss": "logistic", "class_weight": "balanced"}
    data, is_valid = prepare_data(X, y, **settings), (np.arange(300) % 7 < 2) & (y == y[0])
    fold = prepare_fold(data, is_valid, Settings(**settings))
    assert fold.train.features is fold.valid.features is data.shard.features
    rows = take_rows(data.shard.features, fold.train.subset)
    expected = compute_feature_statistics(rows, fold.train.row_range, "", lambda d: d > 0.5, 1, Communicator())
    np.testing.assert_equal(vars(fold.statistics), vars(expected))
    class_sums = np.bincount(fold.train.targets[~is_valid].astype(int), fold.train.sample_weights[~is_valid])
    assert class_sums[0] == pytest.approx(class_sums[1])
    assert scipy.sparse.issparse(X) == data.is_wide


@pytest.mark.parametrize(("layout", "name"), [("dense", "l1"), ("wide", "l2")])
def test_resumed_selection_ends_as_the_uninterrupted_one(layout, name, tmp_path):
    data, checkpoint = resuming.make_small_data(layout), tmp_path / "checkpoint.npz"
    options = {name: [0.03, 0.01, 0.003], "cv": 2, "checkpoint": checkpoint}
    with resuming.record_checkpoints(checkpoint) as contents:
        expected = mpisgd.Classifier(**options, checkpoint_every=0).fit(*data)
    assert len(contents) > expected.path_["passes"] > 6
    for content in contents[:: len(contents) // 7 + 1] + contents[-2:]:
        checkpoint.write_bytes(content)
        resumed = mpisgd.Classifier(**options).fit(*data)
        assert resuming.summarize_result(resumed) == resuming.summarize_result(expected)
        assert (resumed.path_, resumed.settings_[name]) == (expected.path_, expected.settings_[name])
    with pytest.raises(mpisgd.InputError, match="penalty_path is"):
        mpisgd.Classifier(**options | {name: "auto"}).fit(*data)


def test_interrupted_selection_has_no_path(tmp_path):
    estimator = mpisgd.Classifier(l2="auto", checkpoint=tmp_path / "checkpoint.npz", max_time=0)
    estimator.fit(*make_data("logistic"))
    assert (estimator.stop_reason_, estimator.path_, estimator.coef_.any()) == ("max-time", None, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2": "auto", "l1": [1, 2]}, "only one of"),
        ({"l2": [1, -1]}, "a list of them or auto"),
        ({"l2": []}, "a list of them or auto"),
        ({"cv": 3}, "needs a list or auto"),
        ({"l2": "auto", "epochs": 3}, "cannot be combined with epochs"),
        ({"l2": "auto", "cv": 3, "valid_fraction": 0.2}, "not both"),
        ({"l2": "auto", "cv": 10**12}, "200 rows are too few"),
    ],
)
def test_invalid_selection_is_rejected(options, message):
    with pytest.raises(mpisgd.InputError, match=message):
        mpisgd.Regressor(**options).fit(*make_data("squared"))


def test_partial_fit_rejects_a_path():
    with pytest.raises(mpisgd.InputError, match="supported only by"):
        mpisgd.Regressor(l2="auto").partial_fit(*make_data("squared"))


def test_train_command_reports_the_path_and_the_validation_scores(tmp_path, monkeypatch, capsys):
    X, y = make_data("squared")
    monkeypatch.chdir(tmp_path)
    np.savetxt("rows.csv", np.column_stack([y, X]), delimiter=",", header=",".join("yabcdefghijkl"), comments="")
    arguments = "train rows.csv --target y --l2 1e-3,100,0.1 --valid-fraction 0.3 -o model.npz --report run.json"
    assert contextvars.copy_context().run(main, arguments.split()) == 0
    report, output = json.loads((tmp_path / "run.json").read_text()), capsys.readouterr().out
    assert report["settings"]["l2"] == report["path"]["selected"] < 100
    assert min(report["path"]["valid_loss"]) == pytest.approx(report["valid_scores"]["loss"], rel=0.02)
    assert f"selected  l2 {report['settings']['l2']:g}" in output
    assert f"rmse {report['valid_scores']['rmse']:.6g}" in output


def test_plot_shows_each_value_and_the_selected_one():
    path = mpisgd.Regressor(l1=[0.1, 0.01, 0]).fit(*make_data("squared")).path_
    curve, marker = plot_penalty_paths({"run.json": path}).axes[0].lines
    np.testing.assert_array_equal(curve.get_xydata().T, [path["values"], path["valid_loss"]])
    assert marker.get_xdata()[0] == path["selected"]


@pytest.mark.parametrize(("layout", "loss"), [("dense", "squared"), ("wide", "logistic")])
def test_held_out_rows_do_not_affect_the_model(layout, loss):
    X, y = reference.make_data(layout, loss, 2, 300)
    options = {"valid_fraction": 0.3} | ({"class_weight": "balanced"} if loss == "logistic" else {})
    is_valid = np.isin(np.arange(300), prepare_data(X, y, loss=loss, **options).valid.subset)
    expected = reference.make_estimator(loss, **options).fit(X, y, np.ones(300))
    factors = np.where(is_valid, 50, 1).astype(np.float32)
    changed = scipy.sparse.diags_array(factors) @ X, np.where(is_valid, y.max(), y), factors
    estimator = reference.make_estimator(loss, **options).fit(*changed)
    np.testing.assert_allclose(estimator.coef_, expected.coef_, atol=1e-5)  # they still bound the summation grids
    assert estimator.valid_scores_["loss"] != expected.valid_scores_["loss"]


def test_nan_in_a_held_out_row_is_rejected_with_its_position():
    X, y = make_data("squared")
    row = prepare_data(X, y, valid_fraction=0.3).valid.subset[-1]
    X[row, 2] = np.nan
    with pytest.raises(mpisgd.InputError, match=f"row {row + 1}, feature 3"):
        mpisgd.Regressor(valid_fraction=0.3).fit(X, y)
