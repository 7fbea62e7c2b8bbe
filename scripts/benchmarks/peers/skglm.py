"""skglm's working-set solvers, for L1 and Poisson. Each unit of effort halves the tolerance."""

import numpy as np
from skglm import datafits, penalties, solvers

from benchmarks.peers.peer import GetWeights, Peer, Settings
from benchmarks.synthetic import Matrix

_DATAFITS = {"logistic": datafits.Logistic, "squared": datafits.Quadratic, "poisson": datafits.Poisson}


class Skglm(Peer):
    def list_variants(self) -> list[Settings]:
        if not self.objective.l1 and self.objective.loss != "poisson":
            return []
        return [{"solver": "AndersonCD" if self.objective.loss == "squared" else "ProxNewton"}]

    def supports_threads(self, settings: Settings) -> bool:
        return not self.problem.is_sparse  # through BLAS

    def prepare_data(self, settings: Settings) -> None:
        y = self.problem.y.astype(np.float64)
        self._X = self.problem.get_matrix("float64", column_major=True)
        self._y = 2 * y - 1 if self.objective.loss == "logistic" else y
        sample = self._X[:1000]
        self._solve(sample if self.problem.is_sparse else np.asfortranarray(sample), self._y[:1000], settings, 1e-2)

    def describe_effort(self, settings: Settings, effort: int) -> Settings:
        return {"tolerance": 0.5**effort * (64 * self.objective.l1 or 1)}

    def _solve(self, X: Matrix, y: np.ndarray, settings: Settings, tolerance: float) -> np.ndarray:
        l1, l2 = self.objective.l1, self.objective.l2
        penalty = penalties.L1(l1) if l1 else penalties.L1_plus_L2(l2, 0.0)
        options = {} if l1 else {"p0": X.shape[1]}  # without L1, every feature belongs to the working set
        solver = getattr(solvers, settings["solver"])(tol=tolerance, max_iter=200, fit_intercept=True, **options)
        return solver.solve(X, y, _DATAFITS[self.objective.loss](), penalty)[0]

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        weights = self._solve(self._X, self._y, settings, self.describe_effort(settings, effort)["tolerance"])
        return lambda: (weights[:-1], weights[-1:])
