"""Gamma, Tweedie and quantile losses, offsets and standard errors, against scikit-learn and statsmodels."""

import contextvars
import json

import numpy as np
import pytest
import reference
import scipy.sparse
import statsmodels.api as sm
from scipy.special import expit, softmax
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance

import mpisgd
from mpisgd.cli.main import main
from mpisgd.losses import LOSSES, evaluate_loss

ROW_COUNT = 600
FAMILIES = {
    "logistic": sm.families.Binomial(),
    "squared": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(var_power=1.3),
}


def make_data(loss):
    """Return X with a column far from zero and an indicator, y, sample weights and offsets."""
    rng = np.random.default_rng(0)
    z = np.column_stack([rng.standard_normal((ROW_COUNT, 2)), rng.random(ROW_COUNT) < 0.2])
    offsets = rng.uniform(-2, 1, ROW_COUNT)
    scores = z @ [0.5, -0.3, 0.4] + offsets
    y = {
        "logistic": lambda: rng.random(ROW_COUNT) < expit(scores),
        "poisson": lambda: rng.poisson(np.exp(scores)),
        "gamma": lambda: rng.gamma(2, 500 * np.exp(scores)),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(scores)), 100),
    }.get(loss, lambda: 20 + scores + 3 * rng.standard_normal(ROW_COUNT))()
    X = (z * [10, 0.01, 1] + [2000, 0, 0]).astype(np.float32).astype(float)
    return X, y.astype(float), rng.integers(1, 5, ROW_COUNT).astype(float), offsets


@pytest.mark.parametrize("power", [1.001, 1.5, 1.999, 2])
def test_loss_is_half_of_scikit_learns_deviance(power):
    _, y, _, scores = make_data("gamma" if power == 2 else "tweedie")
    loss = LOSSES["gamma" if power == 2 else "tweedie"].configure(tweedie_power=power)
    values = evaluate_loss(loss, 3 * scores[:, None], y)[0]
    assert 2 * values.mean() == pytest.approx(mean_tweedie_deviance(y, np.exp(3 * scores), power=power), rel=1e-9)


@pytest.mark.parametrize("loss", FAMILIES)
def test_coefficients_and_standard_errors_match_statsmodels(loss):
    X, y, weights, offsets = make_data(loss)
    expected = sm.GLM(y, sm.add_constant(X), FAMILIES[loss], offset=offsets, var_weights=weights).fit()
    options = {"l2": 0, "standard_errors": True} | ({"tweedie_power": 1.3} if loss == "tweedie" else {})
    model = reference.make_estimator(loss, **options).fit(X, y, weights, offset=offsets).model_
    assert (abs(np.append(model.intercept, model.coef) - expected.params) < 0.1 * expected.bse).all()
    np.testing.assert_allclose(
        np.append(model.intercept_standard_errors, model.standard_errors), expected.bse, rtol=5e-3
    )


def test_multinomial_standard_errors_are_those_of_contrasts_with_the_mean_class():
    X, rng = make_data("squared")[0] - [2000, 0, 0], np.random.default_rng(1)
    y = (softmax(np.outer(X[:, 0], [0.1, 0, -0.05]), axis=1).cumsum(axis=1) < rng.random((ROW_COUNT, 1))).sum(axis=1)
    covariance = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0).cov_params()
    contrasts = np.kron((np.eye(3) - 1 / 3)[:, 1:], np.eye(4))
    expected = np.sqrt(np.diag(contrasts @ covariance @ contrasts.T)).reshape(3, 4)
    estimator = mpisgd.Classifier(l2=0, standard_errors=True).fit(X, y)
    errors = np.column_stack([estimator.intercept_standard_errors_, estimator.standard_errors_])
    np.testing.assert_allclose(errors, expected, rtol=5e-3)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_one_hot_standard_errors_are_those_of_contrasts_with_the_mean_level(convert):
    X, y, _, offsets = make_data("poisson")
    one_hot = np.eye(21)[np.arange(ROW_COUNT) % 20]  # the last level is absent
    covariance = sm.GLM(y, np.hstack([one_hot[:, :20], X]), FAMILIES["poisson"], offset=offsets).fit().cov_params()
    contrasts = np.eye(20) - 1 / 20
    estimator = mpisgd.Regressor(loss="poisson", l2=1e-8, standard_errors=True)
    errors = estimator.fit(convert(np.hstack([one_hot, X])), y, exposure=np.exp(offsets)).standard_errors_
    np.testing.assert_allclose(errors[:20] ** 2, np.diag(contrasts @ covariance[:20, :20] @ contrasts), rtol=0.01)
    np.testing.assert_allclose(errors[21:] ** 2, np.diag(covariance)[20:], rtol=0.01)
    assert np.isnan(errors[20])


def test_penalized_huber_standard_errors_are_the_sandwich_of_the_nonzero_coefficients():
    X, y, _, _ = make_data("huber")
    X = (X - X.mean(axis=0)) / X.std(axis=0) * [1, 1, 0.01]
    estimator = mpisgd.Regressor(loss="huber", l2=0.3, l1=0.01, scale="none", standard_errors=True).fit(X, y)
    z, residuals = sm.add_constant(X[:, :2]), estimator.predict(X) - y
    hessian = z.T @ (z * (abs(residuals) < 1.35)[:, None]) + np.diag([0, 0.3, 0.3]) * ROW_COUNT
    influences = np.linalg.solve(hessian, z.T * residuals.clip(-1.35, 1.35))
    np.testing.assert_allclose(estimator.standard_errors_, [*np.linalg.norm(influences, axis=1)[1:], np.nan], 1e-4)


@pytest.mark.parametrize(("level", "scale"), [(0.5, "auto"), (0.95, "auto"), (0.1, "none")])
def test_quantile_loss_reaches_the_linear_programs_optimum(level, scale, tmp_path):
    X, y, weights, offsets = make_data("gamma")
    exact = QuantileRegressor(quantile=level, alpha=0).fit(X, y - offsets, weights).predict(X) + offsets
    estimator = mpisgd.Regressor(loss="quantile", quantile=level, l2=0, scale=scale).fit(X, y, weights, offset=offsets)
    estimator.save(tmp_path / "model.npz")
    model = mpisgd.load_model(tmp_path / "model.npz")
    predictions = model.predict(X, offset=offsets)
    value, optimum = (mean_pinball_loss(y, p, alpha=level, sample_weight=weights) for p in (predictions, exact))
    assert estimator.stop_reason_ == "converged"
    assert value <= 1.001 * optimum
    assert np.average(model.compute_losses(predictions[:, None], y), weights=weights) == pytest.approx(value)
    warm_start = mpisgd.Regressor(loss="quantile", init=tmp_path / "model.npz").fit(X, y, offset=offsets)
    assert warm_start.model_.quantile == level


@pytest.mark.parametrize("options", [{"epochs": 30}, {"hidden": 4, "epochs": 100, "lr": 0.01}, {"l2": "auto"}])
def test_every_kind_of_run_uses_the_exposure(options):
    X, y, _, offsets = make_data("poisson")
    exposure, estimator = np.exp(offsets), mpisgd.Regressor(loss="poisson", **options)
    predictions = estimator.fit(X, y, exposure=exposure).predict(X, exposure=exposure)
    optimum = sm.GLM(y, sm.add_constant(X), FAMILIES["poisson"], exposure=exposure).fit().deviance / ROW_COUNT
    assert mean_tweedie_deviance(y, predictions, power=1) == pytest.approx(optimum, rel=0.04)


@pytest.mark.parametrize("loss", ["gamma", "tweedie"])
def test_automatic_learning_rate_suits_large_targets(loss):
    X, y, _, offsets = make_data("gamma")
    exact, sgd = (mpisgd.Regressor(loss=loss, epochs=n).fit(X, 1e4 * y, offset=offsets) for n in (None, 20))
    assert sgd.objective_ < 1.02 * exact.objective_


def test_checkpoint_is_rejected_for_other_offsets(tmp_path):
    X, y, _, offsets = make_data("poisson")
    estimator = mpisgd.Regressor(loss="poisson", checkpoint=tmp_path / "checkpoint.npz").fit(X, y, offset=offsets)
    with pytest.raises(mpisgd.InputError, match="train_offsets"):
        estimator.fit(X, y, offset=-offsets)


@pytest.mark.parametrize(
    ("loss", "options", "arguments", "message"),
    [
        ("gamma", {}, {}, "has the target 0, and"),
        ("squared", {}, {"exposure": 2}, "needs a loss with a log link"),
        ("logistic", {}, {"offset": 1}, "needs one score per row"),
        ("poisson", {}, {"offset": 365}, "give a multiplier as exposure"),
        ("squared", {"quantile": 0.9}, {}, "quantile does not apply"),
        ("tweedie", {"tweedie_power": 2}, {}, "tweedie_power must be"),
        ("quantile", {"standard_errors": True}, {}, "needs a smooth loss"),
        ("squared", {"standard_errors": True, "epochs": 2}, {}, "cannot be combined with epochs"),
    ],
)
def test_invalid_request_is_rejected(loss, options, arguments, message):
    with pytest.raises(mpisgd.InputError, match=message):
        reference.make_estimator(loss, **options).fit(*make_data("poisson")[:2], **arguments)


def test_too_many_weights_for_standard_errors_are_rejected():
    with pytest.raises(mpisgd.InputError, match="up to 5,000 weights in use, and there are 5,001"):
        mpisgd.Regressor(standard_errors=True).fit(scipy.sparse.eye_array(5000).tocsr(), np.arange(5000))


def test_inspect_shows_standard_errors_in_the_columns_units(tmp_path, monkeypatch, capsys):
    X, y, _, offsets = make_data("poisson")
    table = np.column_stack([y, np.exp(offsets), np.rint(X[:, 0]) + 1.7e9, X[:, 1:] * [1e-30, 1]])
    expected = sm.GLM(y, sm.add_constant(np.column_stack([np.rint(X[:, 0]), X[:, 1:]])), FAMILIES["poisson"], offsets)
    monkeypatch.chdir(tmp_path)
    np.savetxt("rows.csv", table, "%.15g", ",", header="count,years,a,b,c", comments="")
    train = "train rows.csv --target count --exposure years --l2 0 --standard-errors -q -o model.npz"
    for command in (train, "inspect model.npz --json"):
        assert contextvars.copy_context().run(main, command.split()) == 0
    result = json.loads(capsys.readouterr().out)
    errors = {row["feature"]: row["standard_error"] for row in result["coefficients"]}
    np.testing.assert_allclose([errors[name] for name in "abc"], expected.fit().bse[1:] * [1, 1e30, 1], rtol=5e-3)
    origin = np.array([1, -1.7e9, 0, 0])
    assert result["intercept_standard_error"] ** 2 == pytest.approx(origin @ expected.fit().cov_params() @ origin, 0.01)


def test_default_loss_follows_the_exposure_or_the_initial_model(tmp_path):
    X, y, _, offsets = make_data("gamma")
    assert mpisgd.Regressor().fit(X, y, exposure=np.exp(offsets)).model_.loss == "poisson"
    initial = mpisgd.Regressor(loss="gamma").fit(X, y)
    initial.save(path := tmp_path / "model.npz")
    updated = mpisgd.Regressor(init=path).fit(X, y)
    assert updated.model_.loss == "gamma"
    np.testing.assert_allclose(updated.predict(X), initial.predict(X), rtol=0.05)


def test_intercept_standard_error_is_at_the_origin_of_a_rescaled_matrix():
    X, y, _, _ = make_data("squared")
    estimator = mpisgd.Regressor(l2=0, standard_errors=True).fit(X + np.array([1e9, 0, 0]), y)
    assert "rescaling" in estimator.model_.encoding
    covariance, origin = sm.OLS(y, sm.add_constant(X)).fit().cov_params(), np.array([1, -1e9, 0, 0])
    assert estimator.intercept_standard_errors_**2 == pytest.approx([origin @ covariance @ origin], 0.01)
    assert np.isnan(estimator.set_params(intercept=False).fit(X, y).intercept_standard_errors_).all()


@pytest.mark.parametrize(("parameter", "loss"), [({"quantile": 0.9}, "quantile"), ({"tweedie_power": 1.2}, "tweedie")])
def test_loss_parameter_selects_its_loss(parameter, loss):
    assert mpisgd.Regressor(**parameter).fit(*make_data("gamma")[:2]).model_.loss == loss
