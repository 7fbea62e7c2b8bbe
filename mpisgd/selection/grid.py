"""The penalty values of a path."""

import math

import numpy as np

from mpisgd.losses import LOG_LINK
from mpisgd.objectives.linear import LinearObjective
from mpisgd.solvers.problem import FullBatchProblem
from mpisgd.training.plan import TrainingPlan

VALUE_COUNT = 20


def compute_max_l1(plan: TrainingPlan, objective: LinearObjective) -> float:
    """Return the least l1 at which all feature weights are zero: the largest scaled gradient there (collective)."""
    assert plan.intercept_fit
    problem = FullBatchProblem(objective, plan.settings.intercept)
    problem.point[0] = plan.intercept_fit.scores
    # A kink is smoothed, since the intercept-only model may put all rows of a class on it.
    problem.evaluate(plan.intercept_fit.objective, problem.estimate_row_maxima(), None)
    gradient, is_penalized = problem.chunks.allgather(problem.gradient), problem.scale > 0
    return float((abs(gradient[is_penalized]) / problem.scale[is_penalized, None]).max(initial=0))


def create_automatic_grid(name: str, plan: TrainingPlan, objective: LinearObjective) -> list[float]:
    """Return descending, log-spaced values of the penalty `name`, with 3 significant digits (collective)."""
    row_count = objective.dataset.global_row_count
    if name == "l2":  # three per decade
        # The best value is proportional to the dispersion, which can be far from 1 for an unscaled target.
        assert plan.intercept_fit
        dispersion = 2 * plan.intercept_fit.objective if objective.loss.link is LOG_LINK else 1.0
        decades = 4 + round(math.log10(min(max(dispersion, 1e-3), 1e8)))
        values = 10 ** (decades - np.arange(VALUE_COUNT) / 3) / row_count
    else:
        is_underdetermined = np.count_nonzero(objective.statistics.density) > row_count
        values = (compute_max_l1(plan, objective) or 1.0) * np.logspace(
            0, -3 if is_underdetermined else -4, VALUE_COUNT
        )
    return [float(f"{value:.3g}") for value in values]
