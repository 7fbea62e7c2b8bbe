"""Judging a run that the full-batch stage did not finish: whether it diverged, or ended far from the optimum."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from mpisgd.errors import DivergedError, format_option
from mpisgd.objectives.linear import LinearObjective
from mpisgd.objectives.objective import Objective
from mpisgd.runtime.signals import InterruptState
from mpisgd.runtime.timing import Timer
from mpisgd.solvers.lbfgs import LbfgsSolver
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.state import TrainingState

_FAR = 0.05  # the fraction of the objective above the optimum that earns a warning
_BLOWUP = 1e4  # times the baseline, from which a run is ended at once
_PROBE_ITERATIONS, _WILD_PROBE_ITERATIONS = 4, 100


class DivergenceCheck:
    """Every method is collective."""

    def __init__(
        self,
        plan: TrainingPlan,
        objective: Objective,
        state: TrainingState,
        get_initial_weights: Callable[[], np.ndarray],
    ) -> None:
        self._plan, self._objective, self._state, self.get_initial_weights = (
            plan,
            objective,
            state,
            get_initial_weights,
        )

    @property
    def is_recoverable(self) -> bool:
        """Whether the objective is convex and the learning rate automatic. An overshoot is then no error."""
        return self._plan.lbfgs is not None and not self._plan.settings.lr

    @cached_property
    def _baseline(self) -> float:
        """The objective of the initial weights or, if a model's is higher, of zeros."""
        weights = self.get_initial_weights()
        references = [weights, np.zeros_like(weights)] if self._plan.layer_sizes else [weights]
        return max(map(self._objective.compute_value, references))

    def exceeds_baseline(self, value: float, margin: float) -> bool:
        """Return whether `value` is above the baseline by `margin` times its size. It is computed only if in doubt."""
        if self._plan.intercept_fit and value <= self._plan.intercept_fit.objective:
            return False
        return not value <= self._baseline + margin * abs(self._baseline)

    def check_running_value(self, value: float, is_epoch_end: bool) -> None:
        is_blown_up = is_epoch_end and value > _BLOWUP and not self.is_recoverable
        if not math.isfinite(value) or (is_blown_up and self.exceeds_baseline(value, _BLOWUP)):
            raise self._create_error(value)

    def check_final_value(self, value: float) -> None:
        if self._plan.is_incremental:  # the objective of one part of the data may well rise
            self.check_running_value(value, True)
        elif self.exceeds_baseline(value, 1):
            raise self._create_error(value)

    def _create_error(self, value: float) -> DivergedError:
        settings, state = self._plan.settings, self._state
        scale_hint = f", or leave {format_option('scale')} at auto" * (settings.scale == "none")
        return DivergedError(
            f"training diverged: by step {state.step_count:,} the objective had gone from {self._baseline:.4g} to "
            f"{value:.4g}. Use an {format_option('lr')} below {state.learning_rate:.3g}"
            f"{' or none at all' * bool(settings.lr)}, or {format_option('clip')}{scale_hint}."
        )


def _probe_optimum(plan: TrainingPlan, objective: LinearObjective, weights: np.ndarray) -> tuple[float, float, float]:
    """Return the objective at `weights`, the estimated gap, and the decrease that a few iterations achieve."""
    assert plan.lbfgs
    solver = LbfgsSolver(plan.lbfgs, objective, weights)
    solver.advance(InterruptState(), Timer())
    value = solver.value if solver.has_exact_value else objective.compute_value(weights)
    # A wild value shrinks SGD's steps in its column, and hides that column's signal from the first iterations.
    has_wild_value = plan.settings.scale == "auto" and (objective.statistics.std > 8 * plan.scaling.scale).any()
    while solver.step < (_WILD_PROBE_ITERATIONS if has_wild_value else _PROBE_ITERATIONS) and not solver.stop_reason:
        is_near = solver.has_exact_value and value - solver.value + solver.predicted_decrease <= _FAR * value
        is_far = solver.has_exact_value and value - solver.value > _FAR * value
        if is_far if has_wild_value else is_near:
            break
        solver.advance(InterruptState(), Timer())
    decrease = max(value - solver.compute_exact_value(), 0)
    return value, min(decrease + solver.predicted_decrease, value), decrease


def _shorten_overshoot(
    objective: Objective, weights: np.ndarray, divergence: DivergenceCheck
) -> tuple[np.ndarray, float]:
    """Return the best point from the initial weights towards `weights`, and its objective (collective)."""
    start = divergence.get_initial_weights()
    best, best_value = start, objective.compute_value(start)
    for fraction in 0.5 ** np.arange(24):
        trial = start + fraction * np.nan_to_num(weights - start, posinf=0, neginf=0)
        if (value := objective.compute_value(trial)) < best_value:
            best, best_value = trial, value
        elif best is not start:
            break
    return best, best_value


def assess_weights(
    plan: TrainingPlan, objective: Objective, state: TrainingState, weights: np.ndarray, divergence: DivergenceCheck
) -> np.ndarray:
    """Return the final weights, and set their objective, gap and any warning, or raise DivergedError (collective)."""
    decrease = 0.0
    # Early stopping and a weight decay do not aim for the optimum.
    seeks_optimum = state.best_weights is None and not plan.sgd.optimizer.is_decoupled
    if isinstance(objective, LinearObjective) and plan.lbfgs and seeks_optimum:
        value, state.optimality_gap, decrease = _probe_optimum(plan, objective, weights)
    else:
        value = objective.compute_value(weights)
    if divergence.is_recoverable and plan.intercept_fit and not value <= plan.intercept_fit.objective:
        weights, value = _shorten_overshoot(objective, weights, divergence)
        state.optimality_gap, decrease = None, 0.0
    divergence.check_final_value(value)
    state.objective = value
    if not plan.is_incremental and divergence.exceeds_baseline(value, _FAR):
        evidence = "the objective is higher than it started"
    elif plan.intercept_fit and decrease > max(_FAR * value, 1e-4 * plan.intercept_fit.objective):
        evidence = f"the objective can fall by at least {decrease / value:.0%} more"
    else:
        return weights
    names = ", ".join(map(format_option, ("epochs", "steps")))
    hint = f"Without {names} and {format_option('average')}, a linear model is trained until it has converged"
    if state.reason in ("tol", "callback"):
        hint = f"It was stopped early by {format_option('tol') if state.reason == 'tol' else 'the callback'}"
    state.warning = f"the run ended far from converged: {evidence}. {hint}."
    return weights
