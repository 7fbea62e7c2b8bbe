"""`minimize`, with a least-squares gradient."""

import numpy as np
import pytest

import mpisgd

rng = np.random.default_rng(0)
X = rng.standard_normal((500, 6))
Y = X @ rng.standard_normal((6, 2)) + 0.1 * rng.standard_normal((500, 2))
W0 = np.zeros((6, 2))


def compute_least_squares(w, rows):
    residual = X[rows] @ w - Y[rows]
    return (residual**2).sum() / 2, X[rows].T @ residual


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("l2", [None, 0.5])
def test_finds_minimum_and_preserves_shape_and_dtype(dtype, l2):
    start = W0.astype(dtype)
    weights, history, reason = mpisgd.minimize(compute_least_squares, start, 500, l2=l2)
    exact = np.linalg.solve(X.T @ X / 500 + (l2 or 0) * np.eye(6), X.T @ Y / 500)
    np.testing.assert_allclose(weights, exact, atol=2e-3)
    assert (weights.dtype, reason, start.any()) == (dtype, "epochs", False)
    assert history[-1]["objective"] < history[0]["objective"]


def make_wrong_gradient(loss_factor, gradient_factor):
    def compute_gradient(w, rows):
        loss, derivative = compute_least_squares(w, rows)
        return loss * loss_factor(len(rows)), derivative * gradient_factor(len(rows))

    return compute_gradient


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (make_wrong_gradient(lambda n: 1 / n, lambda n: 1 / n), "loss .* is it a mean"),
        (make_wrong_gradient(lambda n: 1, lambda n: 1 / n), "gradient .* is it a mean"),
        (make_wrong_gradient(lambda n: 1, lambda n: -1), "does not match the loss"),
        (make_wrong_gradient(lambda n: 1, lambda n: 2), "does not match the loss"),
        (lambda w, rows: compute_least_squares(w, rows)[1], "must return a number and an array"),
        (lambda w, rows: (0.0, np.zeros(3)), "must return a number and an array"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradient_check_rejects_wrong_gradient(gradient, message, dtype):
    with pytest.raises(mpisgd.InputError, match=message):
        mpisgd.minimize(gradient, W0.astype(dtype), 500)


def test_nested_weights_train_like_one_array():
    def compute_nested_gradient(w, rows):
        loss, derivative = compute_least_squares(np.vstack([w["first"], *w["rest"]]), rows)
        return loss, {"rest": [derivative[2:5], derivative[5]], "first": derivative[:2]}

    seen, start = [], {"first": W0[:2], "rest": (W0[2:5], [0, 0])}
    weights = mpisgd.minimize(compute_nested_gradient, start, 500, epochs=3, callback=lambda w, _: seen.append(w))[0]
    expected = mpisgd.minimize(compute_least_squares, W0, 500, epochs=3).weights
    for w in weights, seen[-1]:
        assert isinstance(w["rest"], tuple) and (np.vstack([w["first"], *w["rest"]]) == expected).all()
    with pytest.raises(mpisgd.InputError, match=r"shaped as w: \{'first': \(2, 2\)"):
        mpisgd.minimize(lambda w, rows: (0.0, {"first": w["first"]}), start, 500)


@pytest.mark.parametrize(("second", "dtype"), [(0.0, np.float32), (np.zeros(()), np.float64)])
def test_list_of_arrays_keeps_dtypes(second, dtype):
    def compute_gradient(w, rows):
        residual = X[rows] @ w[0] + w[1] - Y[rows, 0] - 3
        return residual @ residual / 2, [residual @ X[rows], residual.sum()]

    slope, intercept = mpisgd.minimize(compute_gradient, [np.zeros(6, np.float32), second], 500).weights
    assert (slope.dtype, intercept.dtype, intercept) == (np.float32, dtype, pytest.approx(3, abs=0.02))


@pytest.mark.parametrize("w0", [{}, {"w": np.array([np.nan])}, {"name": "text"}, np.zeros(2, np.float16)], ids=str)
def test_invalid_initial_weights_are_refused(w0):
    with pytest.raises(mpisgd.InputError, match="w0 must hold"):
        mpisgd.minimize(compute_least_squares, w0, 500)


@pytest.mark.parametrize("valid_rows", [range(400, 500), np.arange(500) >= 400], ids=["indices", "mask"])
def test_validation_rows_are_scored_and_not_trained_on(valid_rows, tmp_path):
    options = {"epochs": 3, "patience": 5, "checkpoint": tmp_path / "job.ckpt"}
    weights, history, _ = mpisgd.minimize(compute_least_squares, W0, 500, valid_rows=valid_rows, **options)
    assert (weights == mpisgd.minimize(compute_least_squares, W0, 400, epochs=3).weights).all()
    assert history[-1]["valid_loss"] == pytest.approx(compute_least_squares(weights, np.arange(400, 500))[0] / 100)
    with pytest.raises(mpisgd.InputError, match="valid_rows is"):
        mpisgd.minimize(compute_least_squares, W0, 500, valid_rows=range(100), **options)
    with pytest.raises(mpisgd.InputError, match="valid_rows must be indices"):
        mpisgd.minimize(compute_least_squares, W0, 500, valid_rows=[500])


def test_negative_loss_is_not_divergence():
    def compute_shifted_loss(w, rows):
        loss, derivative = compute_least_squares(w, rows)
        return loss - 100 * len(rows), derivative

    assert mpisgd.minimize(compute_shifted_loss, W0, 500, tol=1e-9).history[-1]["objective"] < -99.9


def test_settings_of_built_in_models_are_refused():
    with pytest.raises(mpisgd.InputError, match="no setting 'hidden'"):
        mpisgd.minimize(compute_least_squares, W0, 500, hidden=3)
