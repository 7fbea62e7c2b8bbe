"""The loss of the intercept-only model under offsets: the baseline of the explained deviance."""

from typing import IO

import numpy as np
lazy from scipy.optimize import minimize_scalar

from mpisgd.evaluation.metrics import WeightedMean
from mpisgd.model import Model
from mpisgd.runtime.communicator import Communicator


class OffsetNullLoss:
    """min over c of the mean loss at the scores c + offsets, for one output. The rows are buffered in `file`."""

    def __init__(self, model: Model, file: IO[bytes]) -> None:
        self._model, self._file, self._block_sizes = model, file, list[int]()

    def add(self, offsets: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        self._block_sizes.append(self._file.write(np.array([offsets, targets, weights], np.float64).tobytes()))

    def compute(self, communicator: Communicator) -> float:
        """Return NaN if there is no minimum. Collective: exact sums give every rank the same search."""

        def compute_mean_loss(intercept: float) -> float:
            mean = WeightedMean()
            with communicator.propagate_errors():
                self._file.seek(0)
                for size in self._block_sizes:
                    offsets, targets, weights = np.frombuffer(self._file.read(size)).reshape(3, -1)
                    mean.add(self._model.compute_losses(intercept + offsets[:, None], targets), weights)
            return mean.compute(communicator)

        start, scale = self._model.target_transform.center, self._model.target_transform.scale
        with np.errstate(all="ignore"):
            result = minimize_scalar(lambda step: compute_mean_loss(start + scale * step))
        return float(result.fun) if result.success and result.fun > 1e-30 else np.nan
