"""scikit-learn's solvers, without its check of the input for NaN."""

import warnings
from typing import Any, ClassVar

import numpy as np
import sklearn
from sklearn import linear_model
from sklearn.neural_network import MLPClassifier

from benchmarks.peers.peer import GetWeights, Peer, Problem, Settings
from benchmarks.workloads import EPOCH_BATCH_SIZE

sklearn.set_config(assume_finite=True)
warnings.simplefilter("ignore")  # runs of a fixed length warn that they have not converged

MAX_HESSIAN_SIZE = 5000  # weights, for solvers that form the Hessian


def create_estimator(problem: Problem, **options: Any) -> Any:
    """Return the full-batch estimator of the problem's objective, with default settings except for `options`."""
    loss, l1, l2 = problem.objective.loss, problem.objective.l1, problem.objective.l2
    if loss == "logistic":
        return linear_model.LogisticRegression(alpha=(l1 + l2) * problem.row_count, l1_ratio=float(l1 > 0), **options)
    if loss == "poisson":
        return linear_model.PoissonRegressor(alpha=l2, **options)
    return linear_model.Lasso(l1, **options) if l1 else linear_model.Ridge(l2 * problem.row_count, **options)


class ScikitBatch(Peer):
    def list_variants(self) -> list[Settings]:
        problem, loss = self.problem, self.objective.loss
        has_small_hessian = problem.feature_count * problem.output_count <= MAX_HESSIAN_SIZE
        if self.objective.l1:
            solvers = ["cd"] if loss == "squared" else ["newton-cd", "saga", *["newton-cd-gram"] * has_small_hessian]
        elif loss == "squared":  # with an intercept, sparse rows take neither Cholesky nor SAGA
            solvers = ["sparse_cg", "lsqr", *["cholesky", "saga"] * (not problem.is_sparse)]
        else:
            solvers = ["lbfgs", "newton-cg", *["newton-cholesky"] * has_small_hessian, *["saga"] * (loss == "logistic")]
        return [
            {"solver": solver, "dtype": dtype}
            for solver in solvers
            for dtype in (["float32"] if solver == "saga" else problem.list_dtypes())
        ]

    def supports_threads(self, settings: Settings) -> bool:
        return settings["solver"] not in ("saga", "cd")

    def prepare_data(self, settings: Settings) -> None:
        self._get_matrix(settings)

    def _get_matrix(self, settings: Settings) -> Any:
        return self.problem.get_matrix(settings["dtype"], column_major=settings["solver"] in ("cd", "newton-cd"))

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        solver = settings["solver"]
        options = {"cd": {}, "saga": {"solver": solver, "random_state": 0}}.get(solver, {"solver": solver})
        # The inner coordinate descent of the newton-cd solvers would never stop at a tolerance of 0.
        options["tol"] = self.objective.l1 * 1e-4 if solver.startswith("newton-cd") else 1e-15
        model = create_estimator(self.problem, max_iter=effort, **options)
        model.fit(self._get_matrix(settings), self.problem.y)
        return lambda: (model.coef_, model.intercept_)


class ScikitSgd(Peer):
    epoch_settings: ClassVar[Settings] = {"schedule": "constant", "learning_rate": 1e-3}

    def list_variants(self) -> list[Settings]:
        problem = self.problem
        if problem.output_count > 1 or self.objective.loss == "poisson":  # one-vs-rest is another objective
            return []
        sample = problem.X[:1000]
        squared_norm = np.sum(np.square(sample.data if problem.is_sparse else sample, dtype=float)) / sample.shape[0]
        learning_rate = float(f"{1 / squared_norm:.1g}")
        return [
            {"schedule": "constant", "average": True, "learning_rate": learning_rate / 10},
            {"schedule": "invscaling", "learning_rate": learning_rate * 10},
        ]

    def supports_threads(self, settings: Settings) -> bool:
        return bool(self.problem.workload.hidden_units)

    def describe_effort(self, settings: Settings, effort: int) -> Settings:
        return {"epochs": effort}

    def _create_estimator(self, settings: Settings, effort: int) -> Any:
        options, objective = {"max_iter": effort, "random_state": 0}, self.objective
        if hidden_units := self.problem.workload.hidden_units:
            options |= {"solver": "sgd", "momentum": 0, "batch_size": EPOCH_BATCH_SIZE}
            return MLPClassifier((hidden_units,), alpha=objective.l2 * EPOCH_BATCH_SIZE, **options)
        options |= {
            "penalty": "l1" if objective.l1 else "l2",
            "alpha": objective.l1 + objective.l2,
            "learning_rate": settings["schedule"],
            "eta0": settings["learning_rate"],
            "average": settings.get("average", False) and self.problem.row_count * effort // 2,  # the second half
            "tol": None,
        }
        if objective.loss == "squared":
            return linear_model.SGDRegressor("squared_error", **options)
        return linear_model.SGDClassifier("log_loss", **options)

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        model = self._create_estimator(settings, effort).fit(self.problem.X, self.problem.y)
        return lambda: (model.coef_, model.intercept_)
