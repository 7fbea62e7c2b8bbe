"""Schedules: the factor on the learning rate, as a function of the fraction of the steps already taken."""

import math
from collections.abc import Callable

import numpy as np

SCHEDULES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "constant": np.ones_like,
    "inverse-time": lambda fraction: 1 / (1 + 99 * fraction),  # ends at a hundredth
    "step": lambda fraction: np.array([1.0, 0.1, 0.01])[np.searchsorted([0.5, 0.75], fraction, side="right")],
    "linear": lambda fraction: 1 - fraction,
    # One value at a time: NumPy's cosine may round an element differently by its index in the array.
    "cosine": lambda fractions: np.array([(1 + math.cos(math.pi * fraction)) / 2 for fraction in fractions]),
}


def compute_rate_factors(
    name: str, steps: np.ndarray, step_count: int, warmup: int, inverse_time_decay: float = 0.0
) -> np.ndarray:
    """Return the factor for each of `steps` (from 0) of `step_count`: a linear rise over `warmup`, then the schedule.

    "auto" is (1 - t) / (1 + inverse_time_decay * t): linear, or with a large decay like 1/t until near its end.
    """
    fraction = np.maximum(steps - warmup, 0) / max(step_count - warmup, 1)
    factors = (1 - fraction) / (1 + inverse_time_decay * fraction) if name == "auto" else SCHEDULES[name](fraction)
    return factors * np.minimum((steps + 1) / max(warmup, 1), 1.0)
