"""L-BFGS along a penalty path. Its fits are only scored, so they need not prove that they have converged.

A fit ends once the quadratic model predicts a decrease within the tolerance, and its result is the model's minimum.
That last step costs no pass: the next penalty's first pass checks it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mpisgd.objectives.linear import LinearObjective
from mpisgd.solvers.convergence import GradientBounds
from mpisgd.solvers.lbfgs import LbfgsConfig, LbfgsSolver
from mpisgd.solvers.problem import Evaluation
from mpisgd.solvers.refresh_policy import RefreshPolicy, Urgency

_MAX_PAIR_COUNT = 10  # every pair is adjusted to each new L2 penalty
_MAX_CARRIED_STEPS = 100
_MIN_BLOCK_LIMIT = 640  # rows of a point: a smaller complete block always pays
_PARTIAL_BLOCK_SIZE = 128  # the most frequent of the features that L1 lets move
_QUASI_NEWTON_SAFETY = 3  # the gap over the decrease that a model without the whole Hessian predicts


@dataclass(frozen=True)
class PathConfig(LbfgsConfig):
    @property
    def history_shape(self) -> tuple[int, type]:
        capacity, dtype = super().history_shape
        return min(capacity, _MAX_PAIR_COUNT), dtype

    def describe(self) -> dict[str, Any]:
        return {"name": "lbfgs-path", "version": 1}


class _SparseL1Policy(RefreshPolicy):
    """Under L1 every step factorizes the block, so it is limited to the size at which that takes about a pass."""

    def _select_block(
        self, rows: np.ndarray, complete_sizes: list[int], budget: float, urgency: Urgency
    ) -> tuple[np.ndarray, float, int]:
        max_size = max(int((40 * self._pass_cost) ** (1 / 3)), _MIN_BLOCK_LIMIT)
        if not (sizes := [size for size in complete_sizes if size <= max_size]):
            free_rows = rows[: complete_sizes[-1]]
            rows = free_rows[np.argsort(-self._priorities[free_rows], kind="stable")][:_PARTIAL_BLOCK_SIZE]
            sizes = [len(rows)]
        return super()._select_block(rows, sizes, budget, urgency)


class PathSolver(LbfgsSolver):
    def __init__(self, config: LbfgsConfig, objective: LinearObjective, initial_weights: np.ndarray) -> None:
        super().__init__(PathConfig(**vars(config)), objective, initial_weights)
        self._trusts_direction = False  # the iteration that ends a fit sets it, so a checkpoint does not hold it
        if self._problem.l1 and self._problem.is_sparse:
            self._policy = _SparseL1Policy(self._problem)

    @cached_property
    def _has_dominant_row(self) -> bool:
        """Whether one row can far outweigh all others in a feature's curvature, and so hide their signal."""
        problem = self._problem
        peaks, scale = problem.compute_peaks(slice(1, None)), problem.scale[1:]
        return bool((peaks**2 > 16 * problem.dataset.global_row_count * scale**2).any())

    def change_penalty(self, l2: float, l1: float) -> None:
        """Continue a finished run under another penalty, with its gradient, history and preconditioner.

        `l1` must be zero exactly if it was before.
        """
        problem, scalars, previous_value = self._problem, self._scalars, self.value
        l2_change, scalars.penalty = l2 - problem.l2, problem.change_penalty(l2, l1, self._gradient)
        if l2_change:
            self._history.add_curvature(l2_change * problem.scale**2)
            self._preconditioner.add_curvature(l2_change * problem.scale**2)
        # The step count sets the preconditioner's budget, and is limited to MAX_ITERATIONS for each penalty.
        excess = max(self.step - _MAX_CARRIED_STEPS, 0)
        self.step, scalars.refresh_step = self.step - excess, max(scalars.refresh_step - excess, 0)
        self.stop_reason, scalars.values, scalars.failure_count = None, [], 0
        scalars.refresh_value += self.value - previous_value
        if problem.loss.is_smooth:
            self._plan_step(Evaluation(scalars.loss, scalars.penalty, scalars.get_row_maxima()), 1.0)
        else:
            scalars.smoothing = min(16 * scalars.smoothing, self._max_smoothing)
            scalars.smoothing_gap, scalars.step_length = 1e300, 0.0

    def _plan_step(self, trial: Evaluation, step_length: float) -> None:
        self._trusts_direction = False
        super()._plan_step(trial, step_length)

    def _is_block_adequate(self) -> bool:
        """Return whether the preconditioner's block is complete or, for sparse rows under L2, need not be."""
        problem, has_complete_block = self._problem, self._scalars.has_complete_block
        if not (problem.l1 and has_complete_block):
            return has_complete_block or (problem.is_sparse and not problem.l1)
        return self._preconditioner.covers_free_rows(problem.measure_freedom(self._point, self._gradient))

    def _refresh_preconditioner(self, urgency: Urgency, step_length: float, limit: float) -> bool:
        """Neighboring penalties have similar Hessians, so one measurement serves for longer than in a single fit."""
        problem, scalars = self._problem, self._scalars
        min_age = scalars.refresh_cost * (1 if problem.l1 else 2)  # under L1 no history corrects the block
        is_regular = problem.loss.is_smooth and step_length == 1 and not scalars.damping
        if is_regular and self.step - scalars.refresh_step < min_age and self._is_block_adequate():
            return False
        return super()._refresh_preconditioner(urgency, step_length, limit)

    def _compute_direction(self) -> None:
        history = self._history
        if self._is_newton and self._problem.l1:
            history.slots.clear()
            self._scalars.slope = history.compute_l1_direction(self._preconditioner, self._gradient, self._direction)
        else:
            super()._compute_direction()

    def _find_direction(self, bounds: GradientBounds, limit: float) -> float:
        estimate, problem, scalars = super()._find_direction(bounds, limit), self._problem, self._scalars
        # Dense features outside the block can hide very flat directions from the model.
        is_modelled = scalars.has_complete_block or problem.is_sparse
        self._trusts_direction = problem.loss.is_smooth and is_modelled and not scalars.damping
        if not self._trusts_direction:
            return estimate
        predicted = scalars.predicted_decrease * (1 if self._is_newton else _QUASI_NEWTON_SAFETY)
        return min(estimate, max(predicted, bounds.outlier_gap * self._has_dominant_row))

    def predict_weights(self) -> np.ndarray:
        """Return the weights of a finished fit (collective)."""
        if not (self._trusts_direction and self.stop_reason == "converged"):
            return self.get_weights()
        self._move_point(1.0)
        weights = self.get_weights()
        self._move_point(0)
        return weights
