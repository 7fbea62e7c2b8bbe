"""The scalars that L-BFGS carries from one iteration to the next."""

from dataclasses import dataclass, field

from mpisgd.objectives.full_batch import RowMaxima


@dataclass
class LbfgsState:
    """The field names are keys of the checkpoint format."""

    smoothing: float  # of the loss's kink, if it has one. It falls as the run converges
    row_maxima: list[float]
    loss: float = 0.0
    penalty: float = 0.0
    gap: float = 0.0
    slope: float = 0.0  # the derivative along the direction
    step_length: float = 0.0  # of the next trial. Zero evaluates the current point, and restarts the history
    too_short: float = 0.0  # the step lengths that bracket the line search, once they are known
    too_long: float = 0.0
    has_learned: bool = False  # whether a rejected trial from this point has entered the history
    values: list[float] = field(default_factory=list)  # the objective at each accepted point under this `smoothing`
    failure_count: int = 0  # of line searches in a row
    smoothing_gap: float = 1e300  # the expected part of the gap that is due to the smoothing
    damping: float = 0.0
    refresh_damping: float = 0.0
    refresh_step: int = 0
    refresh_value: float = 0.0
    refresh_cost: float = 0.0  # in passes
    has_complete_block: bool = False

    @property
    def value(self) -> float:
        return self.loss + self.penalty

    @property
    def predicted_decrease(self) -> float:
        """By the quadratic model along the direction."""
        return max(-self.slope / 2, 0.0)

    def get_row_maxima(self) -> RowMaxima:
        return RowMaxima(*self.row_maxima)
