"""Continuation for a loss with a kink: L-BFGS minimizes a smoothed loss, whose smoothing falls in stages."""

from mpisgd.solvers.convergence import Tolerance
from mpisgd.solvers.lbfgs_state import LbfgsState
from mpisgd.solvers.problem import FullBatchProblem


def continue_smoothing(
    problem: FullBatchProblem, state: LbfgsState, tolerance: Tolerance, max_smoothing: float, is_stalled: bool
) -> bool:
    """Return whether to go on, or else add the smoothing's part to the gap (collective).

    The smoothing falls once the smoothed problem is solved about as well as it approximates the true one.
    """
    limit = tolerance.compute_limit(state.value, state.gap)
    if state.gap > max(limit / 2, min(state.smoothing_gap, 0.1 * state.value) / 4) and not is_stalled:
        return True
    # The smoothed optimum is convex in the smoothing, so its tangent at zero is below the true optimum.
    raw_bias, row_maxima = problem.compute_raw_bias(), state.get_row_maxima()
    exact, wider = (problem.batch.compute_loss(raw_bias, factor * state.smoothing, row_maxima) for factor in (0, 1.001))
    smoothing_gap = max(exact - state.loss - 1000 * (state.loss - wider), 0)
    state.gap, state.smoothing_gap = state.gap + smoothing_gap, smoothing_gap / 8
    if state.gap <= limit or smoothing_gap <= limit / 2 or state.smoothing < 1e-10 * max_smoothing:
        return False
    state.smoothing /= 4
    state.step_length, state.values, state.failure_count = 0.0, [], 0
    return True
