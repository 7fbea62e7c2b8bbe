"""The interface of a peer, and the problem that it solves."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import workloads
from benchmarks.objective import Weights
from benchmarks.synthetic import Matrix
from benchmarks.timing import time_call

Settings = dict[str, Any]  # the search tunes "learning_rate" where it is present
GetWeights = Callable[[], Weights]

_FLOAT64_TOLERANCE = 1e-3  # relative to F*: below it, solvers can stall in float32


class Problem:
    """One workload in memory."""

    def __init__(self, name: str) -> None:
        self.name, self.workload, self.objective = name, workloads.WORKLOADS[name], workloads.get_objective(name)
        self.X, self.y = workloads.load_workload(name)
        self.row_count, self.feature_count = self.X.shape
        self.output_count = self.objective.count_outputs(self.y)
        self.is_sparse = sparse.issparse(self.X)
        self._matrices: dict[tuple[str, bool], Matrix] = {}

    def get_matrix(self, dtype: str = "float32", column_major: bool = False) -> Matrix:
        """Return X in another precision or layout. The conversion is cached."""
        if (dtype, column_major) not in self._matrices:
            X = self.X
            if column_major:
                X = X.tocsc() if self.is_sparse else np.asfortranarray(X)
            self._matrices[dtype, column_major] = X.astype(dtype, copy=False)
        return self._matrices[dtype, column_major]

    def list_dtypes(self) -> list[str]:
        optimum = workloads.get_optimum(self.name)
        return ["float32", "float64"] if optimum.tolerance < _FLOAT64_TOLERANCE * optimum.value else ["float32"]

    def compute_gap_ratio(self, weights: Weights, dtype: type = np.float64) -> float:
        """Return (F - F*) / tolerance, with matrix products in `dtype`."""
        with np.errstate(all="ignore"):
            value = self.objective.compute_value(self.X, self.y, weights, dtype)
        return workloads.get_optimum(self.name).compute_gap_ratio(value)


class Peer:
    epoch_settings: Settings  # for a peer that runs SGD: its cheapest optimizer

    def __init__(self, problem: Problem) -> None:
        self.problem, self.objective = problem, problem.objective
        self.thread_count = 1

    def list_variants(self) -> list[Settings]:
        """Return the starting points of the search, or none if the peer cannot minimise the objective."""
        raise NotImplementedError

    def supports_threads(self, settings: Settings) -> bool:
        return True

    def prepare_data(self, settings: Settings) -> None:
        """Convert the data to the peer's own format and compile its code. This is never timed."""

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        """Train from zero. `effort` >= 1 sets the passes, iterations or tolerance. The result is called untimed."""
        raise NotImplementedError

    def describe_effort(self, settings: Settings, effort: int) -> Settings:
        return {"iterations": effort}

    def time_call(self, function: Callable[[], object]) -> float:
        return time_call(function)
