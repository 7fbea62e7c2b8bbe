"""Snap ML's coordinate descent. Its thread count changes the iterates, so it is part of the settings."""

import numpy as np
import snapml

from benchmarks.peers.peer import GetWeights, Peer, Settings


class SnapMl(Peer):
    def list_variants(self) -> list[Settings]:
        if self.problem.output_count > 1 or self.objective.loss == "poisson":
            return []
        primal = [{"dual": False, "n_jobs": 2}]
        return primal if self.objective.l1 else [{"dual": True, "n_jobs": 2}, {"dual": True, "n_jobs": 1}, *primal]

    def supports_threads(self, settings: Settings) -> bool:
        return settings["n_jobs"] > 1

    def prepare_data(self, settings: Settings) -> None:
        self._labels = self.problem.y.astype(np.float32)
        self.problem.get_matrix(column_major=not settings["dual"])

    def describe_effort(self, settings: Settings, effort: int) -> Settings:
        return {"epochs": effort}

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        objective = self.objective
        estimator_class = snapml.LinearRegression if objective.loss == "squared" else snapml.LogisticRegression
        penalty = {
            "penalty": "l1" if objective.l1 else "l2",
            "regularizer": (objective.l1 + objective.l2) * self.problem.row_count,
        }
        model = estimator_class(max_iter=effort, fit_intercept=True, tol=0.0, **penalty, **settings)
        model.fit(self.problem.get_matrix(column_major=not settings["dual"]), self._labels)
        return lambda: (np.ravel(model.coef_), np.ravel(model.intercept_))
