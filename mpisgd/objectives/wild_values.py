"""Summation grids for features with a few wild values, such as a sentinel of 9999999999.

A grid that had headroom for such a value in every row would round the feature's other terms to zero. Once the model
fits a wild row, its derivative is tiny. So those rows are scored first, and the grid covers their actual terms.
"""

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.data.shard import Csr
from mpisgd.losses import Loss, evaluate_loss
from mpisgd.objectives.layer_factory import compute_linear_scores
from mpisgd.runtime.communicator import Communicator

_WILD_RATIO = 2**16  # times a feature's scale
_MAX_FEATURE_COUNT = 64


class WildValues:
    """Every method is collective."""

    def __init__(
        self, dataset: Dataset, features: np.ndarray, max_abs: np.ndarray, scale: np.ndarray, communicator: Communicator
    ) -> None:
        """`features` are indices, with their `max_abs` and `scale`."""
        self._dataset, self._features, self._communicator = dataset, features, communicator
        positions = np.flatnonzero((max_abs > _WILD_RATIO * scale) & (scale > 0))[:_MAX_FEATURE_COUNT]
        self._entries, self.positions, regular_maxima = [], [], []
        for position in positions:
            rows, magnitudes = self._read_column(features[position])
            is_wild = magnitudes > _WILD_RATIO * scale[position]
            if communicator.allreduce_sum(np.array([is_wild.sum()]))[0] <= 4 + dataset.global_row_count // 50:
                self._entries.append((rows[is_wild].astype(np.uint32), magnitudes[is_wild]))
                self.positions.append(int(position))
                regular_maxima.append(magnitudes[~is_wild].max(initial=scale[position]))
        self.regular_max_abs = communicator.allreduce_max(np.array(regular_maxima)) if len(positions) else np.empty(0)

    def _read_column(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the data set's rows that store `feature`, and their float64 magnitudes."""
        x, rows = self._dataset.features, self._dataset.list_rows()
        if not isinstance(x, Csr):
            return rows, abs(x[rows, feature].astype(np.float64))
        entries = x.indptr[0] + np.flatnonzero(x.indices[x.indptr[0] : x.indptr[-1]] == feature)
        is_used = np.isin(stored_rows := np.searchsorted(x.indptr, entries, side="right") - 1, rows)
        return stored_rows[is_used], abs(x.values[entries[is_used]].astype(np.float64))

    def compute_max_terms(self, loss: Loss, weights: np.ndarray, raw_bias: np.ndarray) -> np.ndarray:
        """Return each wild feature's largest term of the gradient, at `weights` (features, outputs)."""
        dataset, maxima = self._dataset, np.zeros(len(self._entries))
        all_weights = np.zeros((dataset.features.shape[1], len(raw_bias)))
        all_weights[self._features] = weights
        for index, (rows, magnitudes) in enumerate(self._entries):
            scores = dataset.add_offsets(compute_linear_scores(dataset.features, all_weights.T, rows) + raw_bias, rows)
            factors = abs(evaluate_loss(loss, scores, dataset.targets[rows])[1]).max(axis=1)
            maxima[index] = np.nan_to_num(factors * dataset.get_sample_weights(rows) * magnitudes).max(initial=0)
        return self._communicator.allreduce_max(maxima)
