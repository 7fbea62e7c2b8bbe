"""Multi-core LIBLINEAR. It has no iteration limit, so each unit of effort halves the tolerance."""

from functools import cached_property

import numpy as np
from liblinear import liblinearutil

from benchmarks.objective import Weights
from benchmarks.peers.peer import GetWeights, Peer, Settings
from benchmarks.synthetic import convert_to_csr

# By loss and solver. Only the primal solvers can leave the intercept unpenalised (-R).
_SOLVER_OPTIONS = {
    ("logistic", "primal"): "-s 0 -R",
    ("logistic", "dual"): "-s 7",
    ("logistic", "l1"): "-s 6 -R",
    ("squared", "primal"): "-s 11 -p 0 -R",
    ("squared", "dual"): "-s 12 -p 0",
}


class Liblinear(Peer):
    def list_variants(self) -> list[Settings]:
        if self.problem.output_count > 1:  # one-vs-rest is another objective
            return []
        solvers = ["l1"] if self.objective.l1 else ["primal", "dual"]
        return [{"solver": solver} for solver in solvers if (self.objective.loss, solver) in _SOLVER_OPTIONS]

    def supports_threads(self, settings: Settings) -> bool:
        return settings["solver"] != "dual"

    @cached_property
    def _native_problem(self) -> liblinearutil.problem:
        return liblinearutil.problem(self.problem.y.astype(np.float64), convert_to_csr(self.problem.X), bias=1)

    def prepare_data(self, settings: Settings) -> None:
        _ = self._native_problem

    def describe_effort(self, settings: Settings, effort: int) -> Settings:
        # The dual tolerance is absolute, and the others are relative to the initial gradient.
        return {"tolerance": (64 if settings["solver"] == "dual" else 1) * 0.5**effort}

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        loss, problem = self.objective.loss, self.problem
        cost = (0.5 if loss == "squared" else 1) / ((self.objective.l1 + self.objective.l2) * problem.row_count)
        tolerance = self.describe_effort(settings, effort)["tolerance"]
        threads = f"-m {self.thread_count}" if self.supports_threads(settings) else ""
        options = f"{_SOLVER_OPTIONS[loss, settings['solver']]} -B 1 -c {cost} -e {tolerance} {threads} -q"
        model = liblinearutil.train(self._native_problem, options)

        def get_weights() -> Weights:
            sign = 1 if loss == "squared" or model.get_labels()[0] == 1 else -1
            weights = sign * np.ctypeslib.as_array(model.w, (problem.feature_count + 1,))
            return weights[:-1], weights[-1:]

        return get_weights
