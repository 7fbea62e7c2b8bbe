"""Networks against NumPy and finite differences."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import reference
from launching import require_path, run_mpisgd

import mpisgd

ACTIVATIONS = {"relu": lambda values: np.maximum(values, 0), "tanh": np.tanh}


def compute_forward_pass(layers, activation, X):
    values = X @ layers[0][0].T + layers[0][1]
    for weights, biases in layers[1:]:
        values = ACTIVATIONS[activation](values) @ weights.T + biases
    return values


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("layout", "name", "class_count", "row_count"),
    [("dense", "logistic", 3, 4500), ("narrow", "squared-hinge", 2, 90), ("wide", "poisson", 2, 2100)],
)
def test_gradient_matches_finite_differences(layout, name, class_count, row_count, activation, tmp_path):
    """One step of gradient descent at a known learning rate reveals the gradient."""
    X, y = reference.make_data(layout, name, class_count, row_count)
    X = X / np.maximum(abs(reference.to_dense(X)).max(0), 1)
    X = X.astype(np.float32) if layout == "dense" else X.tocsr().astype(np.float32)
    weights = np.random.default_rng(1).integers(1, 4, row_count)
    options = {"hidden": (7, 5), "activation": activation, "precision": "float64", "scale": "none", "l2": 0}
    before = reference.make_estimator(name, **options, steps=20).fit(X, y).model_
    before.save(tmp_path / "start.npz")
    step = {"optimizer": "sgd", "lr": 1e-3, "batch_size": row_count, "steps": 1, "init": tmp_path / "start.npz"}
    after = reference.make_estimator(name, **options, **step).fit(X, y, weights).model_

    def compute_loss():
        return np.average(
            reference.compute_loss(name, compute_forward_pass(before.layers, activation, X), y)[0], weights=weights
        )

    rng = np.random.default_rng(0)
    for old, new in zip(sum(before.layers, ()), sum(after.layers, ()), strict=True):
        gradient, direction = (old - new) / 1e-3, 1e-7 * rng.standard_normal(old.shape)
        old += direction
        above = compute_loss()
        old -= 2 * direction
        below = compute_loss()
        old += direction
        assert (above - below) / 2 == pytest.approx((gradient * direction).sum(), rel=1e-3, abs=1e-14)


@pytest.mark.parametrize("layout", ["dense", "wide"])
def test_saved_layers_apply_with_numpy(layout, tmp_path):
    X, y = reference.make_data(layout, "squared")
    fitted = mpisgd.Regressor(hidden=(8, 4), activation="tanh", epochs=30).fit(X, y)
    fitted.save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as file:
        layers = [(file[f"weights_{k}"], file[f"biases_{k}"]) for k in range(3)]
    np.testing.assert_allclose(compute_forward_pass(layers, "tanh", X)[:, 0], fitted.predict(X), rtol=1e-9)
    assert fitted.score(X, y) > 0.5


def test_network_learns_nonlinear_functions():
    X = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    labels, numbers = X[:, 0] * X[:, 1] > 0, np.sin(3 * X[:, 0]) * X[:, 1]
    assert mpisgd.Classifier(hidden=32).fit(X[:2000], labels[:2000]).score(X[2000:], labels[2000:]) > 0.97
    assert mpisgd.Regressor(hidden=32).fit(X[:2000], numbers[:2000]).score(X[2000:], numbers[2000:]) > 0.9


@pytest.mark.slow
def test_network_reaches_fashion_mnist_accuracy(tmp_path):
    directory = require_path(Path("/usr/share/datasets/fashion-mnist"))  # Debian's dataset-fashion-mnist

    def read_split(split):
        images, labels = (
            gzip.decompress(next(directory.glob(f"{split}-{name}*")).read_bytes()) for name in ("images", "labels")
        )
        return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784), np.frombuffer(labels, np.uint8, offset=8)

    for name, array in zip(("X.npy", "y.npy"), read_split("train"), strict=True):
        np.save(tmp_path / name, array)
    run_mpisgd(2, *"train X.npy --labels y.npy --loss logistic --hidden 256 -o model.npz".split(), cwd=tmp_path)
    X, y = read_split("t10k")
    assert (mpisgd.load_model(tmp_path / "model.npz").predict(X) == y).mean() >= 0.885
