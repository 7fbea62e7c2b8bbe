"""The problems of the path section: a workload's rows split for training and testing, and 20 penalty values."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import public, workloads
from benchmarks.cache import get_cached_path
from benchmarks.objective import Weights
from benchmarks.preprocessing import scale_columns
from benchmarks.synthetic import Data

VALUE_COUNT, FOLD_COUNT, TEST_FRACTION = 20, 5, 0.2
DATA_NAMES = ["higgs", "kddcup04_bio", "a9a", "reuters", "clothing_reviews", "nycflights13"]


@dataclass
class PathProblem:
    train: Data
    test: Data
    loss: str
    penalty: str  # l2 or l1
    values: np.ndarray  # descending, for the mean loss

    def compute_test_loss(self, weights: Weights) -> float:
        """Return the log loss or the mean squared error."""
        (X, y), (coefficients, intercept) = self.test, weights
        scores = X @ np.ravel(coefficients).astype(np.float64) + np.ravel(intercept)
        return float(np.mean(np.logaddexp(0, scores) - y * scores if self.loss == "logistic" else (scores - y) ** 2))


def _load_higgs() -> Data:
    read_table = partial(public.read_table, "higgs_train_10k.csv", target="response")

    def write_arrays(directory) -> None:
        X, y = read_table()
        public.save_arrays(directory, scale_columns(X), y.astype(np.int32))

    return public.load_arrays(get_cached_path("higgs", write_arrays))


def load_problem(name: str) -> PathProblem:
    """`name` is that of a data set, followed by -l2 or -l1."""
    data_name, _, penalty = name.rpartition("-")
    X, y = _load_higgs() if data_name == "higgs" else workloads.load_workload(data_name)
    order = np.random.default_rng(0).permutation(len(y))
    test, train = ((X[rows], y[rows]) for rows in np.split(order, [round(TEST_FRACTION * len(y))]))
    X, y = train
    if penalty == "l2":
        values = 10 ** (4 - np.arange(VALUE_COUNT) / 3) / len(y)
    else:
        values = abs(X.T @ (y - y.mean(dtype=np.float64))).max() / len(y) * np.logspace(0, -3, VALUE_COUNT)
    return PathProblem(train, test, "logistic" if y.dtype.kind == "i" else "squared", penalty, values)
