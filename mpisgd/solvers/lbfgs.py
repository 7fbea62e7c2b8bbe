"""Preconditioned L-BFGS on all rows, which takes a linear model to its optimum and measures the gap.

An iteration is one pass: the gradient at a trial point, one reduction, and an update that is the same on every rank.
A trial that does not lower the objective enough is rejected, and the next iteration tries another step.
"""

import math
import zlib
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any

import numpy as np

from mpisgd.objectives.full_batch import PassInterruptedError
from mpisgd.objectives.linear import LinearObjective
from mpisgd.runtime.signals import InterruptState
from mpisgd.runtime.timing import Timer
from mpisgd.solvers.chunks import CHUNK_SIZE
from mpisgd.solvers.convergence import GapEstimator, GradientBounds, Tolerance, estimate_gap
from mpisgd.solvers.history import History
from mpisgd.solvers.intercept import InterceptFit
from mpisgd.solvers.lbfgs_state import LbfgsState
from mpisgd.solvers.line_search import ROUNDING, review_trial
from mpisgd.solvers.preconditioner import Preconditioner
from mpisgd.solvers.problem import Evaluation, FullBatchProblem
from mpisgd.solvers.refresh_policy import RefreshPolicy, Urgency
from mpisgd.solvers.smoothing import continue_smoothing
from mpisgd.solvers.solver import Advance, Measurement, Solver, SolverState

MAX_ITERATIONS = 5000
_SHORT_STEP = 0.02  # a step length from which the preconditioner counts as wrong
_NEWTON_SAFETY = 8  # the gap over the decrease that Newton's method predicts


@dataclass(frozen=True)
class LbfgsConfig:
    tolerance: Tolerance
    intercept_fit: InterceptFit
    has_intercept: bool
    weight_count: int
    is_float64: bool

    @property
    def history_shape(self) -> tuple[int, type]:
        """The number of pairs, and their type. A large model's would take longer to read than its rows."""
        is_large = self.weight_count > 4 * CHUNK_SIZE
        capacity = min(max(2**21 // self.weight_count, 6), 40)
        return capacity, np.float32 if is_large and not self.is_float64 else np.float64

    def describe(self) -> dict[str, Any]:
        """Return what identifies the method in a checkpoint. Raise the version when a change alters its state."""
        return {"name": "lbfgs", "version": 1}


class LbfgsSolver(Solver):
    def __init__(self, config: LbfgsConfig, objective: LinearObjective, initial_weights: np.ndarray) -> None:
        self.config, self._initial_weights = config, initial_weights
        self._problem = problem = FullBatchProblem(objective, config.has_intercept)
        self._chunks, self._preconditioner = problem.chunks, Preconditioner(problem)
        self._history = History(problem, *config.history_shape)
        self._policy = RefreshPolicy(problem)
        self._gap_estimator = GapEstimator(problem)
        # These are valid in this rank's chunks. Between iterations, all of `problem.point` equals `_point`.
        self._point, self._gradient, self._direction = (np.zeros(problem.point.shape) for _ in range(3))
        # A residual's scale is that of the intercept-only model's loss.
        self._max_smoothing = 1.0 if problem.loss.is_classification else config.intercept_fit.objective or 1.0
        self._scalars = LbfgsState(self._max_smoothing, list(problem.estimate_row_maxima()))
        problem.load_weights(initial_weights)
        self._adopt_point()

    @property
    def optimality_gap(self) -> float:
        return self._scalars.gap

    @property
    def value(self) -> float:
        return self._scalars.value

    @property
    def has_exact_value(self) -> bool:
        """Whether `value` is the objective at the current weights, with no smoothing."""
        return self._problem.loss.is_smooth and bool(self._scalars.values)

    def compute_exact_value(self) -> float:
        """Return the objective at the current weights, with no smoothing (collective)."""
        return self.value if self.has_exact_value else self._problem.objective.compute_value(self.get_weights())

    @property
    def predicted_decrease(self) -> float:
        """By the quadratic model along the next direction, unless the gap is known to be smaller."""
        return min(-self._scalars.slope / 2, self._scalars.gap) if self._scalars.slope < 0 else self._scalars.gap

    @property
    def _is_newton(self) -> bool:
        """Whether the preconditioner models the whole Hessian."""
        return self._scalars.has_complete_block and not self._problem.is_coupled

    def _adopt_point(self) -> None:
        point = self._problem.point

        def copy_chunk(rows: slice) -> None:
            mean = point[rows].mean(axis=1, keepdims=True) if self._problem.is_shift_invariant else 0
            np.subtract(point[rows], mean, out=self._point[rows])

        self._chunks.apply(copy_chunk)

    def _move_point(self, step_length: float) -> float:
        """Set the problem's point along the direction. Return the linear model's change of the objective."""
        problem = self._problem

        def move_chunk(rows: slice) -> list[float]:
            start, trial = self._point[rows], problem.point[rows]
            if not step_length:
                trial[:] = start
                return [0.0]
            np.add(start, self._direction[rows] * step_length if step_length != 1 else self._direction[rows], out=trial)
            if not problem.l1:
                return [0.0]
            trial *= (trial * start >= 0) | (self._preconditioner.inverse_diagonal[rows] == 0)  # it stops at zero
            return [problem.compute_linear_change(self._point, self._gradient, trial, rows)]

        change = self._chunks.sum_results(move_chunk, 1)[0]
        self._chunks.allgather(problem.point)
        return float(change) if problem.l1 else step_length * self._scalars.slope

    def advance(self, interrupt_state: InterruptState, timer: Timer) -> Advance:
        problem, scalars = self._problem, self._scalars
        with timer.measure_phase("full_batch"):
            linear_change = self._move_point(scalars.step_length)
            try:
                trial = problem.evaluate(scalars.smoothing, scalars.get_row_maxima(), interrupt_state.is_stop_due)
            except PassInterruptedError:
                self._move_point(0)
                return Advance(0, True)
            self.step, timer.iteration_count = self.step + 1, timer.iteration_count + 1
            is_accepted = self._review_trial(trial, linear_change)
            if is_accepted:
                self._accept_trial(trial)
            else:
                self._move_point(0)
            if self.step >= MAX_ITERATIONS:
                self.stop_reason = self.stop_reason or "stalled"
            is_due = np.array([perf_counter() >= interrupt_state.deadline], np.int64)
            checksum = zlib.crc32(problem.point[: CHUNK_SIZE // problem.output_count + 1])
            measurement = Measurement(scalars.loss, scalars.penalty, checksum, scalars.gap) if is_accepted else None
            return Advance(1, bool(problem.communicator.allreduce_max(is_due)[0]), measurement)

    def _review_trial(self, trial: Evaluation, linear_change: float) -> bool:
        """Return whether to accept `trial`. If not, set up the next one."""
        scalars, baseline = self._scalars, self.config.intercept_fit
        if self.step == 1 and not trial.value <= 1.01 * baseline.objective:  # SGD or a warm start did harm
            self._problem.point[:], self._problem.point[0] = 0, baseline.scores
            self._adopt_point()
            self._initial_weights = np.nan_to_num(self._initial_weights, posinf=0, neginf=0)  # of the unused features
            return False
        if not scalars.step_length:
            return True
        length = scalars.step_length
        if review_trial(scalars, trial.value, linear_change):
            return True
        # The gradient beyond a moderate overshoot gives the curvature along the step, as an exact line search would.
        # Newton's method has that curvature already, so its overshoot shows that the objective is not quadratic.
        is_moderate = length == 1 and scalars.step_length > 0.05 and not scalars.has_learned
        if is_moderate and self._problem.loss.is_smooth and not (self._problem.l1 or self._is_newton):
            self._history.append_pair(self._point, self._gradient)
            self._compute_direction()
            scalars.step_length, scalars.too_long, scalars.has_learned = 1.0, 0.0, True
        return False

    def _accept_trial(self, trial: Evaluation) -> None:
        """Move to the trial point, and either stop or find the next direction."""
        scalars = self._scalars
        step_length, scalars.step_length, scalars.has_learned = scalars.step_length, 1.0, False
        if step_length:
            self._history.append_pair(self._point, self._gradient)
            scalars.failure_count *= self.value - trial.value <= 1e3 * ROUNDING * trial.value
        else:
            self._history.slots.clear()
        self._plan_step(trial, step_length)

    def _plan_step(self, trial: Evaluation, step_length: float) -> None:
        """Adopt the problem's point and gradient, which a step of `step_length` has reached."""
        problem, scalars = self._problem, self._scalars

        def copy_chunk(rows: slice) -> None:
            self._point[rows], self._gradient[rows] = problem.point[rows], problem.gradient[rows]

        self._chunks.apply(copy_chunk)
        scalars.loss, scalars.penalty, scalars.row_maxima = trial.loss, trial.penalty, list(trial.row_maxima)
        scalars.values.append(trial.value)
        bounds = self._gap_estimator.measure_gradient(self._point, self._gradient, self._preconditioner)
        # No loss is negative. The bound relies on the biases' curvature, which a smoothed kink may not keep.
        scalars.gap = min(bounds.upper_bound if problem.loss.is_smooth else math.inf, trial.value)
        if problem.loss.is_smooth and scalars.gap <= self.config.tolerance.compute_limit(trial.value, scalars.gap):
            self.stop_reason = "converged"
            return

        # Levenberg-Marquardt: a step that was far too long shows directions in which the block lacks curvature.
        if 0 < step_length < _SHORT_STEP:
            scalars.damping = min(max(4 * scalars.damping, 1e-3), 1.0)
        elif step_length == 1:
            scalars.damping = scalars.damping / 3 if scalars.damping > 1e-5 else 0.0
        limit, decreases = self.config.tolerance.compute_limit(trial.value, 0), -np.diff(scalars.values[-3:])
        is_slow = len(decreases) == 2 and decreases[1] > max(decreases[0] / 4, limit)
        urgency = Urgency.OVERSHOOT if scalars.damping else Urgency.SLOW if is_slow else Urgency.NORMAL
        self._refresh_preconditioner(urgency, step_length, limit)
        estimate = self._find_direction(bounds, limit)
        if (
            estimate <= limit
            and not scalars.has_complete_block
            and self._refresh_preconditioner(Urgency.FINAL, 1.0, limit)
        ):
            estimate = self._find_direction(bounds, limit)

        predicted = scalars.predicted_decrease
        # While an outlier's loss decays, each step gains less than the rounding, until its curvature is gone.
        is_hiding = bounds.outlier_gap > limit
        min_predicted = 0 if is_hiding and len(scalars.values) < 300 else ROUNDING * trial.value
        is_stalled = scalars.failure_count >= 2 or not predicted > min_predicted
        scalars.gap = min(scalars.gap, _NEWTON_SAFETY * predicted if is_stalled and not is_hiding else estimate)
        if not problem.loss.is_smooth and continue_smoothing(
            problem, scalars, self.config.tolerance, self._max_smoothing, is_stalled
        ):
            return
        is_converged = scalars.gap <= self.config.tolerance.compute_limit(trial.value, scalars.gap)
        self.stop_reason = "converged" if is_converged else "stalled" if is_stalled else None

    def _is_preconditioner_current(self, limit: float) -> bool:
        """Return whether the Hessian can have changed only little since it was measured."""
        scalars, loss = self._scalars, self._problem.loss
        return loss.is_quadratic or (
            loss.is_smooth and scalars.refresh_value - self.value <= min(30 * limit, 0.01 * self.value)
        )

    def _refresh_preconditioner(self, urgency: Urgency, step_length: float, limit: float) -> bool:
        """Measure the Hessian again if that is likely to pay, after a step of `step_length`. Return whether it was."""
        problem, scalars, preconditioner, freedom = self._problem, self._scalars, self._preconditioner, None
        if problem.l1:
            freedom = problem.measure_freedom(self._point, self._gradient)
            scalars.has_complete_block = preconditioner.covers_free_rows(freedom)
        plan = self._policy.plan_refresh(freedom, self.step, urgency)
        is_stale = not self._is_preconditioner_current(limit) or scalars.damping != scalars.refresh_damping
        is_stale, is_forced = is_stale or step_length < 1, step_length < _SHORT_STEP
        is_due = urgency is not Urgency.FINAL and self._policy.is_refresh_due(
            plan, len(preconditioner.block), self.step - scalars.refresh_step, self.step, is_stale
        )
        # An affordable complete block replaces a partial one at once, and is not given up for one later.
        if not (
            is_forced
            or plan.is_complete > scalars.has_complete_block
            or (is_due and plan.is_complete >= scalars.has_complete_block)
        ):
            return False
        preconditioner.refresh(plan, scalars.smoothing, scalars.damping, scalars.get_row_maxima())
        scalars.refresh_step, scalars.refresh_value, scalars.refresh_damping = self.step, self.value, scalars.damping
        scalars.has_complete_block, scalars.refresh_cost = plan.is_complete, plan.cost
        return True

    def _compute_direction(self) -> None:
        problem, scalars, history = self._problem, self._scalars, self._history
        if self._is_newton and (scalars.refresh_step == self.step or problem.l1):
            history.slots.clear()
        arguments = self._preconditioner, self._point, self._gradient, self._direction, not self._is_newton
        scalars.slope = history.compute_direction(*arguments)
        if not scalars.slope < 0 and history.slots:
            history.slots.clear()
            scalars.slope = history.compute_direction(*arguments)

    def _find_direction(self, bounds: GradientBounds, limit: float) -> float:
        """Compute the next direction, and return the estimated gap."""
        self._compute_direction()
        problem, scalars = self._problem, self._scalars
        is_newton, predicted = self._is_newton, scalars.predicted_decrease
        # Where the model nearly interpolates, a few rows carry the curvature, and each step changes which.
        has_few_rows = problem.dataset.global_row_count < 4 * len(self._preconditioner.block)
        has_heavy_row = 16 * self._policy.max_weight > problem.dataset.global_row_count > 16
        is_interpolating = has_few_rows or has_heavy_row or self.value < 0.01 * self.config.intercept_fit.objective
        if is_newton and is_interpolating and not problem.loss.is_quadratic:
            floor = bounds.linear_gap if problem.l1 else bounds.upper_bound / 4 if problem.l2 else 0
            return max(
                estimate_gap(scalars.values, predicted, 1000 if has_heavy_row else 15), bounds.outlier_gap, floor
            )
        if is_newton and self._is_preconditioner_current(limit) and not scalars.refresh_damping:
            # Under L1, a feature outside the block may yet enter, and open a flat direction.
            covers_all = len(self._preconditioner.block) == self._policy.informative_count
            return max(_NEWTON_SAFETY * predicted, bounds.outlier_gap, 0 if covers_all else bounds.linear_gap / 8)
        # Dense features outside the block can hide very flat directions. Rare sparse ones have the penalty's curvature.
        is_benign = (scalars.has_complete_block or problem.is_sparse) and not has_heavy_row
        estimate = estimate_gap(scalars.values, predicted, 15 if is_benign else 1000)
        return max(estimate, bounds.outlier_gap, bounds.diagonal_gap, bounds.linear_gap / 4)

    def get_weights(self) -> np.ndarray:
        return self._problem.store_weights(self._initial_weights.astype(np.float64))

    def get_state(self) -> SolverState:
        vectors = {"point": self._point, "gradient": self._gradient, "direction": self._direction}
        arrays = {name: self._chunks.allgather(vector) for name, vector in vectors.items()}
        scalars = asdict(self._scalars) | {"step": self.step}
        return SolverState(scalars, arrays | self._history.get_state() | self._preconditioner.get_state())

    def set_state(self, weights: np.ndarray, state: SolverState) -> None:
        scalars, arrays = dict(state.scalars), state.arrays
        self.step = scalars.pop("step")
        self._scalars = LbfgsState(**scalars)
        self._point[:] = self._problem.point[:] = arrays["point"]
        self._gradient[:], self._direction[:] = arrays["gradient"], arrays["direction"]
        self._history.set_state(arrays)
        self._preconditioner.set_state(arrays)
