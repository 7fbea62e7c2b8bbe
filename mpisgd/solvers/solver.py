"""What the training loop needs of a solver."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from mpisgd.runtime.signals import InterruptState
from mpisgd.runtime.timing import Timer


class Measurement(NamedTuple):
    """A solver's values at a point where the run is evaluated."""

    loss: float
    penalty: float
    checksum: int  # of the weights, to compare the replicas
    optimality_gap: float | None = None


class Advance(NamedTuple):
    step_count: int
    is_interrupted: bool  # whether any rank requested an interrupt
    measurement: Measurement | None = None


class SolverState(NamedTuple):
    """All that a solver needs to resume, besides its weights. The keys are those of the checkpoint format."""

    scalars: dict[str, Any]  # JSON values
    arrays: dict[str, np.ndarray]


class Solver(ABC):
    """A minimizer of an Objective. Every method but `get_weights` is collective."""

    step: int = 0  # the steps or iterations taken
    stop_reason: str | None = None

    @abstractmethod
    def advance(self, interrupt_state: InterruptState, timer: Timer) -> Advance:
        """Take steps until the next evaluation or interrupt."""

    @abstractmethod
    def get_weights(self) -> np.ndarray:
        """Return a flat copy of the weights, in the objective's layout."""

    @abstractmethod
    def get_state(self) -> SolverState: ...

    @abstractmethod
    def set_state(self, weights: np.ndarray, state: SolverState) -> None: ...
