"""Cross-validated penalty paths by scikit-learn, glum and skglm, at their default tolerances. A worker task."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import glum
import numpy as np
from joblib import parallel_config
from scipy import sparse
from skglm import datafits, penalties, solvers
from sklearn.linear_model import LassoCV, LogisticRegressionCV, RidgeCV
from sklearn.model_selection import KFold
from threadpoolctl import threadpool_limits

from benchmarks.objective import Weights
from benchmarks.path_problems import FOLD_COUNT, PathProblem, load_problem
from benchmarks.peers.scikit import MAX_HESSIAN_SIZE
from benchmarks.synthetic import Data
from benchmarks.timing import Measurement, Measurements, repeat_timing, select_fastest, time_call

_MAX_SECONDS = 15.0
_FORK = multiprocessing.get_context("fork")


class Variant(NamedTuple):
    peer: str
    solver: str
    fit: Callable[[int], Weights]  # given the number of folds that run at once
    job_counts: tuple[int, ...] = (2, 1)


def _fit_estimator(create: Callable, data: Data, backend: str, job_count: int) -> Weights:
    with parallel_config(backend):
        estimator = create(n_jobs=job_count).fit(*data)
    return estimator.coef_, estimator.intercept_


def _list_scikit_variants(problem: PathProblem) -> Iterator[Variant]:
    (X, y), is_l1 = problem.train, problem.penalty == "l1"
    summed_values = problem.values * len(y) * (1 - 1 / FOLD_COUNT)
    if problem.loss == "logistic":
        names = ["liblinear", "saga"] if is_l1 else ["lbfgs", "newton-cg"]
        names = ["newton-cholesky"] * (not is_l1 and X.shape[1] <= MAX_HESSIAN_SIZE) + names
        options = {"alphas": summed_values, "l1_ratios": (float(is_l1),), "scoring": "neg_log_loss"}
        creators = {name: partial(LogisticRegressionCV, solver=name, cv=FOLD_COUNT, **options) for name in names}
    elif is_l1:
        creators = {"LassoCV": partial(LassoCV, alphas=problem.values, cv=FOLD_COUNT)}
    else:
        creators = {"RidgeCV": lambda n_jobs: RidgeCV(summed_values, cv=FOLD_COUNT)}
    for name, create in creators.items():
        backend = "threading" if name in ("saga", "LassoCV") else "loky"
        fit = partial(_fit_estimator, create, problem.train, backend)
        yield Variant("scikit-learn", name, fit, (1,) if name == "RidgeCV" else (2, 1))


def _list_glum_variants(problem: PathProblem) -> Iterator[Variant]:
    (X, y), is_l1 = problem.train, problem.penalty == "l1"
    family = "binomial" if problem.loss == "logistic" else "normal"
    options = {"family": family, "alphas": problem.values, "l1_ratio": float(is_l1), "cv": FOLD_COUNT}
    if is_l1 or X.shape[1] <= MAX_HESSIAN_SIZE:
        if sparse.issparse(X):  # in float32, its L2 solver finds a9a's one-hot columns singular
            X = X.tocsc().astype(np.float32 if is_l1 else np.float64)
        data = X, y.astype(X.dtype)
        create = partial(glum.GeneralizedLinearRegressorCV, **options)
        yield Variant("glum", "auto", partial(_fit_estimator, create, data, "loky"))


def _solve_skglm_path(problem: PathProblem, data: Data, values: np.ndarray) -> Iterator[Weights]:
    (X, y), is_logistic, is_l1 = data, problem.loss == "logistic", problem.penalty == "l1"
    X = (X.tocsc() if sparse.issparse(X) else np.asfortranarray(X)).astype(np.float64, copy=False)
    y, weights = 2.0 * y - 1 if is_logistic else y.astype(np.float64), np.zeros(X.shape[1] + 1)
    solver = (solvers.ProxNewton if is_logistic else solvers.AndersonCD)(**{} if is_l1 else {"p0": X.shape[1]})
    datafit = datafits.Logistic() if is_logistic else datafits.Quadratic()
    for value in values:
        penalty = penalties.L1(value) if is_l1 else penalties.L1_plus_L2(value, 0.0)
        weights = solver.solve(X, y, datafit, penalty, weights.copy(), X @ weights[:-1] + weights[-1])[0]
        yield weights[:-1], weights[-1:]


def _score_skglm_folds(problem: PathProblem, folds: list, connection: Connection | None = None) -> np.ndarray:
    (X, y), losses = problem.train, np.zeros(len(problem.values))
    for train, valid in folds:
        fold = PathProblem((X[train], y[train]), (X[valid], y[valid]), problem.loss, problem.penalty, problem.values)
        losses += list(map(fold.compute_test_loss, _solve_skglm_path(fold, fold.train, fold.values)))
    if connection:
        connection.send(losses)
    return losses


def _fit_skglm(problem: PathProblem, job_count: int) -> Weights:
    """skglm's own CV estimator copies the rows for each value and selects by accuracy, so this calls its solvers."""
    folds, (receiver, sender) = list(KFold(FOLD_COUNT).split(problem.train[1])), _FORK.Pipe(False)
    if job_count > 1:  # a fork inherits the compiled code
        _FORK.Process(target=_score_skglm_folds, args=(problem, folds[1::2], sender)).start()
    losses = _score_skglm_folds(problem, folds[::job_count]) + (receiver.recv() if job_count > 1 else 0)
    return next(_solve_skglm_path(problem, problem.train, problem.values[[losses.argmin()]]))


def list_variants(problem: PathProblem) -> list[Variant]:
    """Return the variants with the likely winner first, and compile skglm's code."""
    X, y = problem.train
    list(_solve_skglm_path(problem, (X[:500], y[:500]), problem.values[[0, 8]]))
    skglm = Variant("skglm", "ProxNewton" if problem.loss == "logistic" else "AndersonCD", partial(_fit_skglm, problem))
    others = [*_list_scikit_variants(problem), *_list_glum_variants(problem)]
    return [skglm, *others] if problem.penalty == "l1" and problem.loss == "logistic" else [*others, skglm]


def _run_variant(problem: PathProblem, variant: Variant, job_count: int, connection: Connection) -> None:
    os.setpgid(0, 0)  # so that its own workers end with it
    results = []

    def time_run() -> float:
        connection.send(None)
        return time_call(lambda: results.append(variant.fit(job_count)))

    with threadpool_limits(2 // job_count):
        if job_count > 1 and variant.peer != "skglm":  # start the pool's workers, and import the libraries in them
            for create in (LogisticRegressionCV, glum.GeneralizedLinearRegressorCV)[: 1 + (variant.peer == "glum")]:
                _fit_estimator(create, (np.arange(40.0)[:, None], np.arange(40) % 2), "loky", job_count)
        measurement = repeat_timing(time_run)
    details = {"solver": variant.solver, "jobs": job_count, "test_loss": problem.compute_test_loss(results[-1])}
    connection.send(measurement | details)


def time_variant(problem: PathProblem, variant: Variant, job_count: int, timeout: float) -> Measurement:
    """Time it in a child process, which is ended once one run has taken `timeout` seconds."""
    receiver, sender = _FORK.Pipe(False)
    process = _FORK.Process(target=_run_variant, args=(problem, variant, job_count, sender))
    process.start()
    sender.close()
    try:
        result = receiver.recv()
        while result is None:
            result = receiver.recv() if receiver.poll(timeout) else {"note": f"over {timeout:.2g} s"}
    except EOFError:
        result = {"note": "failed"}
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    return result


def time_peers(name: str) -> Measurements:
    """Return each peer's fastest variant. One that cannot be the fastest of all is not awaited."""
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"
    problem, timeout, measurements = load_problem(name), _MAX_SECONDS, {}
    for variant in list_variants(problem):
        for job_count in variant.job_counts:
            result = time_variant(problem, variant, job_count, timeout)
            measurements[variant.peer] = select_fastest([measurements.get(variant.peer, result), result])
            timeout = min(timeout, 1.3 * result.get("seconds", timeout) + 0.2)
    return measurements
