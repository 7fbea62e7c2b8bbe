"""The training loop against naive NumPy, and the optimizers against PyTorch."""

import os

import numpy as np
import pytest
import reference
from hard_problems import (
    HardProblem,
    make_cauchy,
    make_independent,
    make_lognormal,
    make_outlier,
    make_random_walk,
    make_skewed_table,
    make_text,
)
from reference_solver import build_problem, compute_baseline, measure_optimality
from scipy import sparse

import mpisgd
from mpisgd.optimizers import OPTIMIZERS
from mpisgd.schedules import SCHEDULES, compute_rate_factors

pytestmark = pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")

PLAIN = {"optimizer": "sgd", "schedule": "constant", "init": "zeros"}
RUN = {"lr": 0.05, "batch_size": 16, "epochs": 3, "l2": 0.01}
CASES = [(name, 3) for name in reference.CLASSIFICATION_LOSSES] + [
    (name, 2) for name in (*reference.CLASSIFICATION_LOSSES, *reference.REGRESSION_LOSSES)
]


def run_naive_sgd(model, layout, X, y, **settings):
    """The weights after each epoch, with the scaling of `model`."""
    output_count = len(model.intercept)
    periods = reference.compute_update_periods(X, RUN["batch_size"]) if layout in ("filled", "wide") else 1
    rows, targets = reference.scale_features(model, X), reference.encode_targets(model, y)
    return list(reference.run_sgd(model.loss, rows, targets, output_count, periods=periods, **RUN | settings))


@pytest.mark.parametrize("layout", reference.LAYOUTS)
@pytest.mark.parametrize(("loss", "class_count"), CASES)
def test_weights_match_naive_sgd(layout, loss, class_count):
    X, y = reference.make_data(layout, loss, class_count)
    fitted = reference.make_estimator(loss, **PLAIN, **RUN).fit(X, y)
    expected = run_naive_sgd(fitted.model_, layout, X, y)[-1]
    np.testing.assert_allclose(reference.get_scaled_weights(fitted.model_), expected, atol=2e-5)
    problem, w = build_problem(fitted.model_, fitted.settings_, X, y)
    assert fitted.objective_ == pytest.approx(problem.compute_objective(w), rel=1e-4)


@pytest.mark.parametrize(("layout", "class_count"), [("dense", 2), ("wide", 2), ("wide", 3)])
def test_sample_weights_clipping_and_averaging_match_naive_sgd(layout, class_count):
    X, y = reference.make_data(layout, class_count=class_count)
    sample_weight = np.random.default_rng(0).exponential(size=len(y))
    fitted = mpisgd.Classifier(**PLAIN, **RUN, clip=0.3, average=2, class_weight={0: 3.0}).fit(X, y, sample_weight)
    epochs = run_naive_sgd(fitted.model_, layout, X, y, sample_weight=sample_weight * np.where(y, 1, 3), clip=0.3)
    np.testing.assert_allclose(reference.get_scaled_weights(fitted.model_), np.mean(epochs[1:], axis=0), atol=2e-5)


@pytest.mark.parametrize("layout", ["dense", "wide"])
@pytest.mark.parametrize("batch_size", [1, 16, 240])
def test_uniform_shuffle_is_textbook_sgd(batch_size, layout):
    X, y = reference.make_data(layout)
    X = reference.standardize_features(X).astype(np.float32)
    fitted = mpisgd.Classifier(
        **PLAIN, **RUN | {"batch_size": batch_size}, shuffle="uniform", scale="none", intercept=False
    )
    w = np.zeros((1, X.shape[1]))
    for batch in reference.generate_batches(len(y), batch_size, 3, method="uniform"):
        w -= 0.05 * (
            reference.compute_loss("logistic", X[batch] @ w.T, y[batch])[1].T @ X[batch] / len(batch) + 0.01 * w
        )
    np.testing.assert_allclose(fitted.fit(X if layout == "dense" else sparse.csr_array(X), y).coef_, w, atol=2e-5)
    assert fitted.intercept_ == 0


@pytest.fixture
def torch():
    return __import__("torch") if os.environ.get("CI") else pytest.importorskip("torch")


TORCH = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adagrad": ("Adagrad", {}),
    "adadelta": ("Adadelta", {}),
    "rmsprop": ("RMSprop", {}),
    "adam": ("Adam", {}),
    "adamw": ("AdamW", {}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "adamax": ("Adamax", {}),
    "nadam": ("NAdam", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "wide"])
@pytest.mark.parametrize("name", TORCH)
def test_optimizer_matches_torch(name, layout, torch):
    X, y = reference.make_data(layout, class_count=3)
    lr = 1.0 if name == "adadelta" else 0.02
    fitted = mpisgd.Classifier(**PLAIN | RUN | {"optimizer": name, "lr": lr, "shuffle": "uniform"}).fit(X, y)

    rows, labels = torch.tensor(reference.scale_features(fitted.model_, X)), torch.tensor(y)
    w, b = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, X.shape[1]), 3))
    groups = [{"params": [w], "weight_decay": RUN["l2"]}, {"params": [b], "weight_decay": 0}]
    optimizer = getattr(torch.optim, TORCH[name][0])(groups, lr=lr, **TORCH[name][1])
    for batch in reference.generate_batches(len(y), RUN["batch_size"], RUN["epochs"], method="uniform"):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(rows[batch] @ w.T + b, labels[batch]).backward()
        optimizer.step()
    expected = torch.column_stack([w, b]).detach().numpy()
    np.testing.assert_allclose(reference.get_scaled_weights(fitted.model_), expected, atol=3e-5)


@pytest.mark.parametrize("layout", ["dense", "wide"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_default_learning_rate_approaches_optimum(name, layout):
    X, y = reference.make_data(layout, row_count=600)
    # Decoupled weight decay agrees with an L2 penalty only where both are negligible, so not on separable rows.
    if OPTIMIZERS[name].is_decoupled:
        X, y = reference.make_data("narrow" if layout == "wide" else layout, row_count=3000)
    l2 = 1e-6 if OPTIMIZERS[name].is_decoupled else None
    optimality = measure_optimality(mpisgd.Classifier(optimizer=name, l2=l2, epochs=200).fit(X, y), X, y)
    assert optimality.gap < (0.01 if layout == "dense" else 0.05) * optimality.optimum


@pytest.mark.parametrize(
    "problem",
    [
        HardProblem(make_independent, 3000, 20, "poisson", {"bias": 14, "signal": 1}),
        HardProblem(make_independent, 3000, 20, "poisson", {"signal": 8}),
        HardProblem(make_skewed_table, 5000, 2000, "poisson", {"bias": -3}),
        HardProblem(make_lognormal, 3000, 8, "squared"),
        HardProblem(make_cauchy, 3000, 6, "squared-hinge"),
        HardProblem(make_outlier, 2000, 3, "logistic"),
        HardProblem(make_random_walk, 1000, 300, "squared"),
        HardProblem(make_text, 1000, 3000, "squared"),
        HardProblem(make_independent, 3000, 10, "squared", {"weights": "lognormal"}),
    ],
    ids=lambda problem: problem.name,
)
@pytest.mark.parametrize("optimizer", ["auto", *OPTIMIZERS])
def test_automatic_learning_rate_does_not_diverge(optimizer, problem):
    data = problem.make_data()
    for length in ({"steps": 3}, {"epochs": 20}):
        fitted = reference.make_estimator(problem.loss, optimizer=optimizer, **length).fit(*data)
        assert fitted.stop_reason_ in length
    objective, w = build_problem(fitted.model_, fitted.settings_, *data)
    assert objective.compute_objective(w) < 1.1 * compute_baseline(objective)


@pytest.mark.parametrize("signal", [0.08, 3])
def test_one_epoch_is_within_three_times_the_sampling_error(signal):
    X, y, _ = HardProblem(make_independent, 100_000, 20, "logistic", {"signal": signal}).make_data()
    optimality = measure_optimality(mpisgd.Classifier(epochs=1).fit(X, y), X, y)
    assert optimality.gap < 3 * optimality.optimum * 21 / 100_000


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("inverse-time", [1, 1 / 25.75, 1 / 50.5, 1 / 75.25]),
        ("step", [1, 1, 0.1, 0.01]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
    ],
)
def test_schedule_factors_after_warmup(name, expected):
    np.testing.assert_allclose(compute_rate_factors(name, np.arange(6), 6, 2), [0.5, 1, *expected])


@pytest.mark.parametrize("name", SCHEDULES)
def test_loop_applies_schedule(name):
    def compute_constant_gradient(w, rows):
        return len(rows) * w[0], np.array([len(rows) * 1.0])

    options = {"optimizer": "sgd", "lr": 0.1, "schedule": name, "warmup": 3, "batch_size": 2, "steps": 5000}
    result = mpisgd.minimize(compute_constant_gradient, [0.0], 9000, **options)
    assert result.weights[0] == pytest.approx(-0.1 * compute_rate_factors(name, np.arange(5000), 5000, 3).sum())
