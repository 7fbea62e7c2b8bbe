"""L-BFGS's line search. Each trial costs a pass over the rows, so the first adequate one is accepted."""

import math

from mpisgd.solvers.lbfgs_state import LbfgsState

ROUNDING = 1e-15  # of the objective, relative
_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant


def review_trial(state: LbfgsState, trial_value: float, linear_change: float) -> bool:
    """Return whether to accept the trial at `state.step_length`. If not, set the next one, or zero after a failure.

    linear_change: of the objective's linear model, over the trial step.
    """
    change, length = trial_value - state.value, state.step_length
    # One wild row can make the slope promise more than the whole objective, which is never negative.
    required_change = _SUFFICIENT_DECREASE * max(linear_change, -state.value)
    if linear_change < 0 and change <= required_change + ROUNDING * state.value:
        # After a rejection, a step that falls as steeply as at its start has stopped short of a sharp bend.
        if change > 0.95 * linear_change or not state.too_long > 1.3 * length:
            state.too_short = state.too_long = 0.0
            return True
        state.too_short = length
    else:
        state.too_long = length
    if state.too_short:
        is_bracketed = state.too_long <= 1.3 * state.too_short
        state.step_length = state.too_short if is_bracketed else math.sqrt(state.too_short * state.too_long)
        return False
    # The minimum of the parabola through both values and the first slope
    fraction = -linear_change / (2 * (change - linear_change)) if change > linear_change else 0.0
    state.step_length *= min(max(fraction, 0.05), 0.5) if linear_change < 0 else 0.25
    if not -state.slope * state.step_length > ROUNDING * state.value or state.step_length < 1e-20:
        state.step_length, state.too_long, state.failure_count = 0.0, 0.0, state.failure_count + 1
    return False
