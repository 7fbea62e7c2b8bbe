"""Worker tasks that time mpisgd's penalty paths and table features through Python. They run on every rank."""

from typing import Any

import pyarrow as pa
from mpi4py import MPI
from pyarrow import csv

import mpisgd
from benchmarks.mpisgd_tasks import get_peak_memory, time_collective
from benchmarks.path_problems import FOLD_COUNT, load_problem
from benchmarks.sections.text_encoding import COLUMN, read_documents
from benchmarks.timing import Measurement
from mpisgd.data.frames import build_shard_from_frame
from mpisgd.data.options import ReadOptions
from mpisgd.runtime.communicator import Communicator

_WORLD = MPI.COMM_WORLD


def _get_own_rows(row_count: int) -> slice:
    return slice(row_count * _WORLD.rank // _WORLD.size, row_count * (_WORLD.rank + 1) // _WORLD.size)


def time_path(name: str) -> Measurement:
    problem = load_problem(name)
    X, y = problem.train
    rows = _get_own_rows(len(y))
    estimator_class = mpisgd.Classifier if problem.loss == "logistic" else mpisgd.Regressor
    estimator = estimator_class(**{problem.penalty: problem.values}, cv=FOLD_COUNT, scale="none", threads=1)
    X, y = X[rows], y[rows]
    estimator.fit(X, y)  # loads the modules and the kernels
    measurement = time_collective(lambda: estimator.fit(X, y))
    test_loss = problem.compute_test_loss((estimator.coef_, estimator.intercept_))
    details = {"test_loss": test_loss, "selected": estimator.path_["selected"], "passes": estimator.path_["passes"]}
    return _WORLD.bcast(measurement | details)


def time_text_encoding(thread_count: int) -> Measurement:
    """Time what `fit` does with a frame before it trains. The conversion of Python strings to Arrow is included."""
    documents = read_documents()

    def encode_documents() -> None:
        build_shard_from_frame(pa.table({COLUMN: documents}), ReadOptions(), None, thread_count, Communicator())

    encode_documents()
    return time_collective(encode_documents)


def time_table_operation(command: str, path: str, options: dict[str, Any], thread_count: int | None) -> Measurement:
    """Time the Python equivalent of `command` on an Arrow table in memory. `options` are those of training."""
    table = csv.read_csv(path)
    X, target = table[_get_own_rows(len(table))], options.pop("target")
    y, estimator_class = X[target].to_numpy(), mpisgd.Classifier if target == "label" else mpisgd.Regressor
    X, estimator = X.drop_columns(target), estimator_class(**options, threads=thread_count)
    estimator.fit(X, y)
    operation = {
        "train": lambda: estimator.fit(X, y),
        "predict": lambda: estimator.predict(X),
        "evaluate": lambda: estimator.score(X, y),
        "inspect": lambda: estimator.get_feature_names_out()[abs(estimator.coef_[0]).argsort()[-20:]],
    }[command]
    if command != "train":
        operation()
    return time_collective(operation) | get_peak_memory()
