"""Naive float64 NumPy implementations of the package's algorithms, and small synthetic data sets."""

import numpy as np
from scipy import sparse
from scipy.special import expit, logsumexp, xlogy

import mpisgd
from mpisgd.data.sampler import BatchSampler
from mpisgd.runtime.communicator import RowRange

CLASSIFICATION_LOSSES = ("logistic", "hinge", "squared-hinge")
REGRESSION_LOSSES = ("squared", "huber", "poisson")
# layout: (feature_count, density). On `filled` rows a batch has most of the features, and on `wide` rows few of them.
LAYOUTS = {"dense": (21, 1), "narrow": (60, 0.1), "filled": (1100, 0.03), "wide": (6000, 0.0015)}


def encode_one_hot(y, output_count):
    """Boolean (rows, outputs) for class indices `y`. A single output stands for class 1."""
    return np.asarray(y)[:, None] == (np.arange(output_count) if output_count > 1 else 1)


def compute_loss(loss, scores, y, parameter=1.35):
    """Values (rows,) and derivatives (rows, outputs) at `scores` (rows, outputs), for class indices or numbers `y`.

    `parameter` is Huber's delta, the Tweedie power or the quantile.
    """
    one_hot, y = encode_one_hot(y, scores.shape[1]), np.asarray(y, float)[:, None]
    if loss == "logistic" and scores.shape[1] > 1:
        normalizer = logsumexp(scores, 1, keepdims=True)
        return normalizer[:, 0] - scores[one_hot], np.exp(scores - normalizer) - one_hot
    sign, residual = np.where(one_hot, 1.0, -1.0), scores - y
    delta, a, b = parameter, 1 - parameter, 2 - parameter
    slack = np.maximum(1 - sign * scores, 0)
    values, derivatives = {
        "logistic": lambda: (np.logaddexp(0, -sign * scores), -sign * expit(-sign * scores)),
        "hinge": lambda: (slack, -sign * (slack > 0)),
        "squared-hinge": lambda: (slack**2, -2 * sign * slack),
        "squared": lambda: (residual**2 / 2, residual),
        "huber": lambda: (
            np.where(abs(residual) <= delta, residual**2 / 2, delta * (abs(residual) - delta / 2)),
            np.clip(residual, -delta, delta),
        ),
        "poisson": lambda: (np.exp(scores) - y + xlogy(y, y) - y * scores, np.exp(scores) - y),
        "gamma": lambda: (y / np.exp(scores) - 1 - np.log(y) + scores, 1 - y / np.exp(scores)),
        "tweedie": lambda: (
            y**b / (a * b) - y * np.exp(a * scores) / a + np.exp(b * scores) / b,
            np.exp(b * scores) - y * np.exp(a * scores),
        ),
        "quantile": lambda: (residual * ((residual > 0) - parameter), (residual > 0) - parameter),
    }[loss]()
    return values.sum(1), derivatives


def to_dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, float)


def standardize_features(X):
    """Dense rows in which mostly non-zero columns are standardised, and the others have a largest magnitude of 1."""
    X = to_dense(X)
    standardized = (X != 0).mean(0) > 0.5
    scale = np.where(standardized, X.std(0), abs(X).max(0))
    return (X - X.mean(0) * standardized) / np.where(scale > 0, scale, 1)


def scale_features(model, X):
    """Dense rows in the units of the model's penalty."""
    return (to_dense(X) - model.feature_centre) / model.feature_scale


def encode_targets(model, y):
    """Class indices, or targets in the units of the model's loss."""
    if model.classes is not None:
        return model.classes.searchsorted(y)
    return (np.asarray(y, float) - model.target_transform.center) / model.target_transform.scale


def get_scaled_weights(model):
    """A linear model's weights (outputs, features + 1) for `scale_features` and `encode_targets`, intercept last."""
    intercept = model.intercept + model.coef @ model.feature_centre - model.target_transform.center
    return np.column_stack([model.coef * model.feature_scale, intercept]) / model.target_transform.scale


def generate_batches(row_count, batch_size, epoch_count, seed=0, method="blocks"):
    """Yield every batch of a run, as global row indices."""
    sampler = BatchSampler(RowRange(0, row_count, row_count), batch_size, method, seed)
    for epoch in range(epoch_count):
        sampler.shuffle(epoch)
        yield from (sampler.get_slice(step).astype(int) for step in range(sampler.steps_per_epoch))


def compute_update_periods(X, batch_size):
    """The number of steps between updates of each column of the wide sparse matrix `X` (docs/algorithm.md)."""
    row_count, counts = X.shape[0], np.maximum((X != 0).sum(0), 1)
    step_count = -(-row_count // batch_size)
    update_counts = np.minimum(counts, np.maximum(step_count * np.sqrt(counts / row_count), np.sqrt(counts)))
    return 2 ** np.floor(np.log2(np.maximum(step_count / update_counts, 1)))


def run_sgd(loss, X, y, output_count, *, lr, batch_size, epochs, l2=0, sample_weight=None, clip=None, periods=1):
    """Yield the weights (outputs, features + 1) after each epoch of plain SGD from zero, intercept last.

    A feature's gradient accumulates until it is due: every `periods` steps, and at the end of an epoch.
    """
    row_count, step_count = len(X), -(-len(X) // batch_size)
    sample_weight = np.ones(row_count) if sample_weight is None else sample_weight / sample_weight.mean()
    periods = np.append(np.broadcast_to(periods, X.shape[1]), 1)
    X = np.column_stack([X, np.ones(row_count)])
    w, is_penalized = np.zeros((output_count, X.shape[1])), np.arange(X.shape[1]) < X.shape[1] - 1
    gradient_sums, elapsed_steps = np.zeros_like(w), np.zeros(X.shape[1])
    for step, batch in enumerate(generate_batches(row_count, batch_size, epochs)):
        derivatives = compute_loss(loss, X[batch] @ w.T, y[batch])[1] * sample_weight[batch, None]
        gradient_sums += derivatives.T @ X[batch]
        elapsed_steps += 1
        step_in_epoch = step % step_count + 1
        is_due = (step_in_epoch % periods == 0) | (step_in_epoch == step_count)
        gradient = is_due * gradient_sums / len(batch)
        gradient *= min(1, clip / np.linalg.norm(gradient)) if clip else 1
        w = w - lr * (gradient + l2 * is_penalized * is_due * elapsed_steps * w)
        gradient_sums[:, is_due], elapsed_steps[is_due] = 0, 0
        if step_in_epoch == step_count:
            yield w


def make_data(layout="dense", loss="logistic", class_count=2, row_count=240, seed=0):
    """Float32 features with one of the LAYOUTS, and noisy targets that suit `loss`."""
    rng = np.random.default_rng(seed)
    feature_count, density = LAYOUTS[layout]
    X = np.zeros((row_count, feature_count), np.float32)
    is_stored = rng.random(X.shape, np.float32) < density
    X[is_stored] = rng.standard_normal(is_stored.sum())
    X[:, 0] = 50 + 3 * rng.standard_normal(row_count)  # never zero, with a large mean
    X[:, 1] *= 1000
    X[::3, 2] = 1
    scores = standardize_features(X) @ rng.standard_normal((feature_count, class_count))
    scores = (scores - scores.mean(0)) / scores.std() + 0.3 * rng.standard_normal(scores.shape)
    if loss in CLASSIFICATION_LOSSES:
        y = scores.argmax(1)
    else:
        y = rng.poisson(np.exp(scores[:, 0] / 2)) if loss == "poisson" else 10 * scores[:, 0] + 100
    return (X if layout == "dense" else sparse.csr_array(X)), y


def get_local_rows(communicator, *arrays):
    """This rank's rows of each array. The shards are deliberately uneven."""
    start, stop = (
        arrays[0].shape[0] * rank**2 // communicator.size**2 for rank in (communicator.rank, communicator.rank + 1)
    )
    return [array[start:stop] for array in arrays]


def make_estimator(loss="logistic", **parameters):
    return (mpisgd.Classifier if loss in CLASSIFICATION_LOSSES else mpisgd.Regressor)(loss=loss, **parameters)
