"""Worker tasks that time mpisgd through its public Python interface. They run on every rank."""

import resource
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from threadpoolctl import threadpool_limits

import mpisgd
from benchmarks import workloads
from benchmarks.public import save_arrays
from benchmarks.timing import Measurement, repeat_timing, summarize_runs, time_call

_WORLD = MPI.COMM_WORLD
_TIMED_EPOCH_COUNT = 5
_WARM_UP_STRIDE = 10

warnings.simplefilter("ignore", mpisgd.ConvergenceWarning)  # the benchmark computes the gap itself


def time_collective(function: Callable[[], object]) -> Measurement:
    """Repeat `function`, and take the slowest rank's time of each run."""

    def time_run() -> float:
        _WORLD.Barrier()
        return _WORLD.allreduce(time_call(function), MPI.MAX)

    return repeat_timing(time_run)


def get_peak_memory() -> Measurement:
    return {"peak_bytes": _WORLD.allreduce(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, MPI.MAX)}


def _create_estimator(workload: str, **settings: Any) -> Any:
    """The arrays are already scaled, and `scale="none"` keeps the penalty on the peers' weights."""
    objective, hidden_units = workloads.get_objective(workload), workloads.WORKLOADS[workload].hidden_units
    estimator_class = mpisgd.Classifier if objective.loss == "logistic" else mpisgd.Regressor
    settings |= {"l1": objective.l1} if objective.l1 else {}
    settings |= {"hidden": (hidden_units,)} if hidden_units else {}
    return estimator_class(loss=objective.loss, scale="none", **settings)


def encode_table(path: str, read_options: dict[str, Any], output_directory: str) -> None:
    X, y = mpisgd.load_shard(path, **read_options)
    save_arrays(Path(output_directory), X, np.asarray(y, np.float64))


def time_epoch(workload: str, batch_size: int) -> Measurement:
    """Time from the end of one epoch to the end of the next, within a fit, on one thread per rank."""
    model = _create_estimator(workload, batch_size=batch_size, epochs=1 + _TIMED_EPOCH_COUNT, threads=1)
    model.fit(*workloads.load_workload(workload, _WORLD.rank, _WORLD.size))
    end_times = [record["seconds"] for record in model.history_]
    assert len(end_times) == 1 + _TIMED_EPOCH_COUNT, "expected one history record per epoch"
    return _WORLD.bcast(summarize_runs(np.diff(end_times).tolist()))


def time_default_fit(workload: str, thread_count: int = 1) -> Measurement:
    X, y = workloads.load_workload(workload, _WORLD.rank, _WORLD.size)
    model = _create_estimator(workload, threads=thread_count)
    model.fit(X[::_WARM_UP_STRIDE], y[::_WARM_UP_STRIDE])  # loads the modules and most kernels
    measurement = time_collective(lambda: model.fit(X, y))
    if _WORLD.allreduce(model.seconds_["compile"], MPI.MAX) > 0:  # a single run, which still loaded a kernel
        measurement = time_collective(lambda: model.fit(X, y))
    optimum = workloads.get_optimum(workload)
    value = workloads.get_objective(workload).compute_value(X, y, (model.coef_, model.intercept_))
    gap_ratio = optimum.compute_gap_ratio(_WORLD.allreduce(value * len(y)) / optimum.row_count)
    details = {"gap_ratio": gap_ratio, "passes": int(model.n_iter_), "reason": model.stop_reason_}
    return _WORLD.bcast(measurement | details | {"phases": model.seconds_})


def time_memory_limit(workload: str) -> Measurement:
    """Time the fastest sequential read of the dense rows, by NumPy or BLAS."""
    X = workloads.load_workload(workload, _WORLD.rank, _WORLD.size)[0]
    readers = [partial(np.matmul, X, np.ones(X.shape[1], X.dtype)), X.max, X.view(np.int32).max]
    with threadpool_limits(1):
        return {"seconds": min(time_collective(read)["seconds"] for read in readers)}


def time_blas_limit(workload: str, batch_size: int) -> Measurement:
    """Time only the five matrix products of each step of a network's epoch, on operands that stay in cache."""
    X, y = workloads.load_workload(workload)
    slice_size, unit_count = batch_size // _WORLD.size, workloads.WORKLOADS[workload].hidden_units
    rng, inputs = np.random.default_rng(0), X[:slice_size].copy()
    first = rng.standard_normal((X.shape[1], unit_count), np.float32)
    second = rng.standard_normal((unit_count, y.max() + 1), np.float32)
    hidden = inputs @ first
    scores = hidden @ second
    operands = [(inputs, first), (hidden, second), (hidden.T, scores), (scores, second.T), (inputs.T, hidden)]
    products = [partial(np.matmul, left, right, out=left @ right) for left, right in operands]

    def run_epoch() -> None:
        for _ in range(round(len(y) / batch_size)):
            for multiply in products:
                multiply()

    with threadpool_limits(1):
        return time_collective(run_epoch)


def time_loading(warm_up_path: str, path: str, read_options: dict[str, Any]) -> Measurement:
    mpisgd.load_shard(warm_up_path, **read_options)
    return time_collective(lambda: mpisgd.load_shard(path, **read_options)) | get_peak_memory()


def time_operation(
    command: str, path: str, read_options: dict[str, str], settings: dict[str, Any], model_path: str
) -> Measurement:
    """Time the Python equivalent of `command` on rows in memory. Only a CSV file is read within the time."""
    read_shard = partial(mpisgd.load_shard, path, **read_options)
    shard = None if path.endswith(".csv") else tuple(read_shard())
    estimator = mpisgd.Classifier(**settings)
    if command == "evaluate":
        estimator.fit(*shard)
    saved_model = mpisgd.load_model(model_path) if command == "predict" else None
    operation = {
        "train": lambda: estimator.fit(*(shard or read_shard())),
        "predict": lambda: saved_model.predict(shard[0]),
        "evaluate": lambda: estimator.score(*shard),
    }[command]
    operation()
    return time_collective(operation) | get_peak_memory()
