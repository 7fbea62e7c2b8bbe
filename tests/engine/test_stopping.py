"""Stopping criteria, validation, callbacks, divergence and initial weights."""

import numpy as np
import pytest
import reference
from sklearn.metrics import log_loss

import mpisgd


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
def test_tol_stops_at_the_first_small_change():
    X, y = reference.make_data("dense")
    fitted = mpisgd.Classifier(epochs=500, tol=1e-3, optimizer="sgd", lr=0.1, schedule="constant").fit(X, y)
    objectives = np.array([record["objective"] for record in fitted.history_])
    is_small = abs(np.diff(objectives)) < 1e-3 * objectives[:-1]
    assert fitted.stop_reason_ == "tol" and is_small[-1] and not is_small[:-1].any()
    assert fitted.objective_ == objectives[-1]


@pytest.mark.filterwarnings("error")
def test_patience_keeps_the_best_weights():
    X, y = reference.make_data("filled", row_count=400)
    fitted = mpisgd.Classifier(l2=0, epochs=200, patience=3, check_every=2)
    fitted.fit(X[:200], y[:200], valid=(X[200:], y[200:]))
    losses = [record["valid_loss"] for record in fitted.history_]
    assert fitted.stop_reason_ == "patience" and np.argmin(losses) == len(losses) - 4
    assert log_loss(y[200:], fitted.predict_proba(X[200:])) == pytest.approx(min(losses), rel=1e-5)


def test_held_out_rows_are_not_trained_on():
    training_rows = set()

    def compute_gradient(w, rows):
        calls.append(rows)
        return len(rows) * w[0] ** 2, len(rows) * 2 * w

    def record_rows(w, record):
        training_rows.update(np.concatenate(calls[-2:-1]))  # the epoch's only step, which validation follows
        validation_rows.update(calls[-1])

    calls, validation_rows = [], set()
    mpisgd.minimize(compute_gradient, [1.0], 1000, valid_fraction=0.2, batch_size=1000, epochs=2, callback=record_rows)
    assert 150 < len(validation_rows) < 250 and training_rows == set(range(1000)) - validation_rows


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
def test_check_every_evaluates_within_an_epoch():
    X, y = reference.make_data("dense", row_count=1000)
    fitted = mpisgd.Classifier(epochs=1, batch_size=10, check_every=30, valid_fraction=0.1).fit(X, y)
    *within, last = fitted.history_
    assert [record["step"] for record in within] == list(range(30, last["step"], 30))
    assert last["step"] > 80 and last["epoch"] == 1
    assert fitted.history_[-1]["valid_loss"] < fitted.history_[0]["valid_loss"]


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
def test_callback_sees_the_current_weights_and_can_stop():
    X, y = reference.make_data("dense")
    scores = []

    def record_scores(estimator, record):
        scores.append(estimator.decision_function(X))
        return record["epoch"] == 3

    fitted = mpisgd.Classifier(callback=record_scores).fit(X, y)
    assert (fitted.stop_reason_, fitted.n_iter_) == ("callback", 3)
    assert (scores[-1] == fitted.decision_function(X)).all() and (scores[0] != scores[-1]).any()


@pytest.mark.parametrize("layout", ["dense", "wide"])
@pytest.mark.parametrize("options", [{"epochs": 3}, {"hidden": 4, "epochs": 3}])
def test_divergence_is_an_error(layout, options):
    X, y = reference.make_data(layout, "squared")
    with pytest.raises(mpisgd.DivergedError, match=r"lr.* 50"):
        mpisgd.Regressor(optimizer="sgd", lr=50, **options).fit(X, y)


@pytest.mark.parametrize(("layout", "class_count"), [("dense", 2), ("dense", 3), ("wide", 2), ("wide", 3)])
def test_run_far_from_optimum_warns(layout, class_count):
    X, y = reference.make_data(layout, class_count=class_count)
    with pytest.warns(mpisgd.ConvergenceWarning, match="far from converged"):
        mpisgd.Classifier(optimizer="sgd", lr=1e-3, epochs=1).fit(X, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*reference.CLASSIFICATION_LOSSES, *reference.REGRESSION_LOSSES])
@pytest.mark.parametrize("layout", ["dense", "wide"])
@pytest.mark.parametrize("options", [{}, {"epochs": 1000}, {"l1": 0.003}])
def test_converged_run_does_not_warn(layout, name, options):
    X, y = reference.make_data(layout, name)
    assert reference.make_estimator(name, **options).fit(X, y).stop_reason_ in ("converged", "epochs")


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
@pytest.mark.parametrize("hidden", [(), (6,)])
def test_init_warm_starts_from_saved_model(hidden, tmp_path):
    X, y = reference.make_data("dense", "squared")
    first = mpisgd.Regressor(hidden=hidden).fit(X, y)
    first.save(tmp_path / "first.npz")
    # Other rows have another scaling, and the predictions must be preserved.
    second = mpisgd.Regressor(init=tmp_path / "first.npz", lr=1e-12, steps=1)
    second.fit(X[:50], y[:50])
    np.testing.assert_allclose(second.predict(X), first.predict(X), rtol=1e-5)
    with pytest.raises(mpisgd.InputError, match="sizes"):
        mpisgd.Regressor(init=tmp_path / "first.npz", hidden=(3,)).fit(X, y)


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
def test_random_init_depends_on_seed():
    X, y = reference.make_data("dense")
    one, same, other = (
        mpisgd.Classifier(init="random", lr=1e-12, steps=1, random_state=seed).fit(X, y).coef_ for seed in (1, 1, 2)
    )
    assert (one == same).all() and abs(one - other).min() > 1e-9
