"""Single-pass metrics. Memory is bounded, results are independent of the rank count, and `compute` is collective."""

import numpy as np

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.reproducible_sum import ExactSum


class WeightedMean:
    """sum(weights * values) / sum(weights), or NaN if all weights are zero."""

    def __init__(self) -> None:
        self._terms, self._weights = ExactSum(), ExactSum()

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            self._terms.add(np.where(weights > 0, values * weights, 0.0))
        self._weights.add(weights)

    def compute(self, communicator: Communicator) -> float:
        term_sum, weight_sum = self._terms.total(communicator), self._weights.total(communicator)
        return term_sum / weight_sum if weight_sum else np.nan


class SquaredError:
    """RMSE and R² (NaN for constant targets). A `shift` near the targets avoids cancellation in their variance."""

    def __init__(self, shift: float) -> None:
        self._shift = shift
        self._means = WeightedMean(), WeightedMean(), WeightedMean()

    def add(self, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            terms = (predictions - targets) ** 2, targets - self._shift, (targets - self._shift) ** 2
        for mean, values in zip(self._means, terms, strict=True):
            mean.add(values, weights)

    def compute(self, communicator: Communicator) -> dict[str, float]:
        error, first_moment, second_moment = (mean.compute(communicator) for mean in self._means)
        variance = second_moment - first_moment * first_moment
        return {"rmse": error**0.5, "r2": 1 - error / variance if variance > 1e-14 * second_moment else np.nan}
