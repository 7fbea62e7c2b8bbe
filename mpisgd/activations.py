"""Activations of hidden layers. Both functions work in place."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Activation(NamedTuple):
    apply: Callable[[np.ndarray], object]
    backpropagate: Callable[[np.ndarray, np.ndarray], object]  # (gradients, outputs): multiplies by the derivative
    gain: float  # the variance of initial weights is gain / input count


ACTIVATIONS = {
    "relu": Activation(
        lambda values: np.maximum(values, 0, out=values),
        lambda gradients, outputs: np.multiply(gradients, outputs > 0, out=gradients),
        gain=2.0,
    ),
    "tanh": Activation(
        lambda values: np.tanh(values, out=values),
        lambda gradients, outputs: np.multiply(gradients, 1 - outputs * outputs, out=gradients),
        gain=1.0,
    ),
}
