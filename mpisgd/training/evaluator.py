"""An evaluation, after each epoch or iteration: history, validation, early stopping, averaging and the callback.

All ranks decide from the same numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.errors import MpisgdError
from mpisgd.solvers.solver import Measurement, Solver
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.preparation import TrainingData
from mpisgd.training.state import TrainingState

# It gets each history record. A true result on any rank ends the run.
Callback = Callable[[dict[str, Any]], object]


def count_epochs(step_count: int, steps_per_epoch: int) -> float:
    """The result is an int if it is integral."""
    return step_count / steps_per_epoch if step_count % steps_per_epoch else step_count // steps_per_epoch


class Evaluator:
    def __init__(
        self,
        plan: TrainingPlan,
        data: TrainingData,
        state: TrainingState,
        compute_loss: Callable[[Dataset], float],
        check_divergence: Callable[[float, bool], None],
        callback: Callback | None,
    ) -> None:
        """Both functions are collective.

        compute_loss: returns the mean loss over `data.train` or `data.valid` at the current weights.
        check_divergence: gets the running objective, and whether an epoch has ended. It may raise DivergedError.
        """
        self._plan, self._data, self._state = plan, data, state
        self._compute_loss, self._check_divergence, self._callback = compute_loss, check_divergence, callback

    def evaluate_progress(self, solver: Solver, measurement: Measurement, seconds: float) -> None:
        """Append a history record, and set `state.reason` if a stopping rule fires (collective)."""
        plan, data, state, settings = self._plan, self._data, self._state, self._plan.settings
        loss, is_pure = measurement.loss, not plan.has_full_batch_stage
        epochs = count_epochs(state.sgd_step_count, plan.steps_per_epoch)
        if is_pure:
            self._check_divergence(loss + measurement.penalty, isinstance(epochs, int))
        elif not math.isfinite(loss + measurement.penalty):
            return  # the full-batch stage will start from the intercept-only model
        if is_pure and settings.tol is not None:
            loss = self._compute_loss(data.train)
        record = {
            "epoch": plan.sgd.previous_epochs + epochs + state.iteration_count,
            "step": plan.sgd.previous_steps + state.step_count,
            "loss": loss,
            "objective": loss + measurement.penalty,
            "seconds": seconds,
        }
        if measurement.optimality_gap is not None:
            record["optimality_gap"] = measurement.optimality_gap
        if is_pure and settings.tol is not None and state.history:
            last = state.history[-1]["objective"]
            state.reason = "tol" if abs(last - record["objective"]) < settings.tol * abs(last) else None
        if data.valid is not None:
            record["valid_loss"] = self._compute_loss(data.valid)
            if not (state.iteration_count == 1 and state.sgd_step_count):  # that pass is at SGD's last weights
                self._track_best(record["valid_loss"], solver)
        if settings.average and isinstance(epochs, int) and epochs >= settings.average:
            weights = solver.get_weights().astype(np.float64)
            state.weight_sum = weights if state.weight_sum is None else state.weight_sum + weights
            state.averaged_count += 1
        state.history.append(record)
        self._run_callback_and_verify_replicas(measurement.checksum, record)

    def _track_best(self, valid_loss: float, solver: Solver) -> None:
        state, patience = self._state, self._plan.settings.patience
        if patience is None:
            return
        state.evaluations_since_best += 1
        if state.best_valid_loss is None or valid_loss < state.best_valid_loss:
            state.best_valid_loss, state.evaluations_since_best = valid_loss, 0
            state.best_weights = solver.get_weights()
        if state.evaluations_since_best >= patience:
            state.reason = "patience"

    def _run_callback_and_verify_replicas(self, checksum: int, record: dict[str, Any]) -> None:
        """Both share one collective."""
        communicator, exception, should_stop = self._data.communicator, None, False
        try:
            should_stop = bool(self._callback and self._callback(dict(record)))
        except Exception as error:
            exception = error
        flags = np.array([checksum, -checksum, should_stop, exception is not None])
        highest, negated_lowest, should_stop, has_failed = communicator.allreduce_max(flags).tolist()
        if has_failed:
            communicator.propagate_user_exception(exception, "the callback")
        if highest != -negated_lowest:
            checksums = communicator.allgather(checksum)
            ranks = [rank for rank, other in enumerate(checksums) if other != checksums[0]]
            raise MpisgdError(
                f"after step {record['step']:,} the weights on ranks {ranks[:8]} differ from rank 0's. Check that "
                "all hosts have the same CPU type and package versions (`mpisgd doctor`), and no memory faults."
            )
        if should_stop:
            self._state.reason = "callback"
