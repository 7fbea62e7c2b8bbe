"""The flat order of a model's weights, and the penalty on them."""

from typing import NamedTuple

import numpy as np

_TILE_SIZE = 2**14  # weights, whose temporaries stay in the cache


class ParameterLayout(NamedTuple):
    """Flat weights are [first layer (outputs, features) | its biases (outputs,) | all later layers]."""

    output_count: int
    feature_count: int
    later_count: int = 0

    @property
    def size(self) -> int:
        return self.output_count * (self.feature_count + 1) + self.later_count

    def split(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the first layer's weights (outputs, features), and of all other weights."""
        count = self.output_count * self.feature_count
        return flat[:count].reshape(self.output_count, self.feature_count), flat[count:]


class Penalty(NamedTuple):
    """l2/2 |v|^2 + l1 |v|_1, where v is a weight times its scale. A scale of zero means unpenalized."""

    l2: float
    l1: float
    feature_scale: np.ndarray  # (features,) for the first layer
    other_scale: np.ndarray  # for its biases and the later layers

    def compute_part(self, weights: np.ndarray, scale: np.ndarray) -> float:
        """Return the penalty of `weights` (rows, columns), each of whose rows has one `scale`."""
        value, tile_size = 0.0, _TILE_SIZE // max(weights.shape[1], 1) + 1
        for start in range(0, len(scale), tile_size):
            tile = weights[start : start + tile_size]
            scaled = np.multiply(tile, scale[start : start + tile_size, None], order="C").ravel()
            value += self.l2 / 2 * np.einsum("i,i", scaled, scaled) + (self.l1 and self.l1 * abs(scaled).sum())
        return float(value)

    def compute_value(self, feature_weights: np.ndarray, other_weights: np.ndarray) -> float:
        first_layer = self.compute_part(feature_weights.T, self.feature_scale)
        return first_layer + self.compute_part(other_weights[:, None], self.other_scale)
