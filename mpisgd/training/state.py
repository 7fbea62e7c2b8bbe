"""Where a run stands, apart from its solver's own state."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class TrainingState:
    sgd_step_count: int = 0
    iteration_count: int = 0  # of the full-batch stage
    learning_rate: float = 0.0  # the SGD stage's peak
    history: list[dict[str, Any]] = field(default_factory=list)
    path_status: str = ""  # the current fit of a penalty path, for the progress display

    # Once the run has ended
    reason: str | None = None
    warning: str | None = None
    objective: float | None = None
    optimality_gap: float | None = None

    # Early stopping and averaging, with flat weights
    best_valid_loss: float | None = None
    evaluations_since_best: int = 0
    best_weights: np.ndarray | None = None
    averaged_count: int = 0
    weight_sum: np.ndarray | None = None

    @property
    def step_count(self) -> int:
        """An iteration is a step on a batch of all rows."""
        return self.sgd_step_count + self.iteration_count
