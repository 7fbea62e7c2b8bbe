"""Mini-batch SGD on a ParameterStore, with this package's optimizers and schedules."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import numpy as np

from mpisgd.data.sampler import BatchSampler
from mpisgd.losses import LOSSES
from mpisgd.objectives.linear import LinearObjective
from mpisgd.objectives.objective import Objective
from mpisgd.optimizers import Optimizer
from mpisgd.parameters.store import ParameterStore
from mpisgd.parameters.update_periods import UpdatePeriods
from mpisgd.schedules import compute_rate_factors
from mpisgd.settings import Settings
from mpisgd.solvers.mini_batch import BoundSteps, MiniBatchSolver
from mpisgd.solvers.solver import Measurement, SolverState
from mpisgd.solvers.step_size import measure_geometry, select_learning_rate

_MIN_L1_MEMORY, _MAX_L1_MEMORY = 2, 16  # epochs


@dataclass(frozen=True)
class SgdConfig:
    settings: Settings
    optimizer: Optimizer
    batch_size: int
    steps_per_epoch: int
    step_count: int
    periods: UpdatePeriods
    feature_scale: np.ndarray  # (features,): a first-layer weight per unit of its coordinate. Zero freezes it
    other_scale: np.ndarray  # the same for the biases and the later layers
    learning_rate: float = 0.0  # the peak. Zero selects it from the curvature
    inverse_time_decay: float = 0.0
    is_wide: bool = False  # whether the rows are sparse, with too many features for a dense sample
    is_preconditioned: bool = False
    previous_steps: int = 0  # of earlier `partial_fit` calls
    previous_epochs: int = 0

    def describe(self) -> dict[str, Any]:
        """Return what identifies the method in a checkpoint. Raise the version when a change alters its steps."""
        sizes = {"batch_size": self.batch_size, "step_count": self.step_count}
        # Version 2 takes longer steps in heavy-tailed columns (step_size.py). Other runs still resume exactly.
        version = 2 if self.is_preconditioned and LOSSES[str(self.settings.loss)].has_bounded_gradient else 1
        return {"name": "sgd", "version": version, "optimizer": self.optimizer.name, **sizes}


class SgdSolver(MiniBatchSolver):
    def __init__(self, config: SgdConfig, objective: Objective, initial_weights: np.ndarray) -> None:
        self.config, self._objective = config, objective
        settings, dataset, communicator = config.settings, objective.dataset, objective.communicator
        sampler = BatchSampler(dataset.row_range, config.batch_size, settings.shuffle, settings.seed, dataset.subset)
        super().__init__(settings, sampler, config.step_count, config.previous_epochs, communicator)
        self.store = store = ParameterStore(
            objective.layout,
            config.periods,
            objective.get_gradient_center(),
            config.optimizer,
            settings,
            config.steps_per_epoch,
            objective.sum_type,
        )
        self.learning_rate, self._inverse_time_decay = config.learning_rate, config.inverse_time_decay
        self._tuning_weights: np.ndarray | None = None
        self._configure_steps(initial_weights)
        store.write_field(initial_weights)
        self._gradient = objective.bind_gradient(store, self.sampler, limits_gradient=not settings.lr)
        self._allreduces = [communicator.bind_allreduce_sum(message) for message in store.messages]

    def _configure_steps(self, weights: np.ndarray) -> None:
        config, objective = self.config, self._objective
        # A long linear run affords a long memory in L1, which leaves fewer spurious weights.
        is_linear = isinstance(objective, LinearObjective)
        epochs = min(max(config.step_count / config.steps_per_epoch / 8 * is_linear, _MIN_L1_MEMORY), _MAX_L1_MEMORY)
        feature_scale, other_scale, preconditioner = config.feature_scale, config.other_scale, None
        if isinstance(objective, LinearObjective) and (config.is_preconditioned or not config.learning_rate):
            feature_scale, other_scale, preconditioner = self._follow_curvature(objective, weights)
        l1_memory = epochs * config.steps_per_epoch
        self.store.configure_steps(objective.penalty, feature_scale, other_scale, l1_memory, preconditioner)

    def _find_next_tuning_step(self) -> int | None:
        """The curvature changes as the weights leave the start, so it is measured after 1/8, 1, 2, 4, ... epochs."""
        config, epoch = self.config, self.step // self.config.steps_per_epoch
        if not config.is_preconditioned or config.learning_rate:
            return None
        if config.steps_per_epoch >= 128 and self.step < config.steps_per_epoch // 8:
            return config.steps_per_epoch // 8
        return config.steps_per_epoch << epoch.bit_length()

    def _tune_steps(self) -> None:
        if np.isfinite(weights := self.get_weights()).all():
            self._tuning_weights = weights
            self._configure_steps(weights)
            self.store.reset_momentum()

    def _follow_curvature(self, objective: LinearObjective, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """Select the learning rate unless it is given. Return the coordinate scales and the preconditioner."""
        config, settings, periods = self.config, self.config.settings, None
        if config.is_wide:
            periods = np.ones(len(config.feature_scale))
            periods[config.periods.features[: config.periods.level_stops[-1]]] = config.periods.list_periods()
        scale = np.append(config.feature_scale, config.other_scale[0])
        # L1's threshold works weight by weight, so its steps cannot be mixed.
        whitens, preconditions = config.is_preconditioned, config.is_preconditioned and not settings.l1
        geometry = measure_geometry(objective, weights, scale, config.batch_size, periods, whitens, preconditions)
        # Dividing by the largest eigenvalue makes a rate of 1 a Newton step, whatever the curvature is.
        normalizer = geometry.max_eigenvalue if whitens else 1.0
        if not config.learning_rate:
            rate, self._inverse_time_decay = select_learning_rate(
                geometry,
                settings.momentum if config.optimizer.slot_count else 0.0,
                config.batch_size,
                config.step_count,
                config.step_count / config.steps_per_epoch,
                decays=settings.schedule == "auto",
            )
            self.learning_rate = rate * normalizer
        scale = geometry.coordinate_scale / math.sqrt(normalizer)
        return scale[:-1], np.full(len(config.other_scale), scale[-1]), geometry.preconditioner

    @contextmanager
    def _bind_steps(self, epoch: int, batches: range) -> Iterator[BoundSteps]:
        config, settings = self.config, self.config.settings
        steps = np.arange(self.step, self.step + len(batches))
        factors = compute_rate_factors(
            settings.schedule, steps, config.step_count, settings.warmup, self._inverse_time_decay
        )
        rates, numbers = (self.learning_rate * factors).tolist(), count(config.previous_steps + self.step + 1)
        levels = config.periods.get_due_levels(steps, config.steps_per_epoch, config.step_count - 1).tolist()
        arguments = zip(batches, levels, zip(rates, numbers, repeat(epoch), batches, levels), strict=True)
        with self._gradient.run_steps():
            yield BoundSteps(self._gradient.compute_gradient, self._allreduces, self.store.apply_step, arguments)

    def _measure(self) -> Measurement:
        penalty = self.store.compute_penalty()
        return Measurement(self.store.pop_running_loss(), penalty, zlib.crc32(self.store.weights))

    def get_weights(self) -> np.ndarray:
        return self.store.read_field()

    def get_state(self) -> SolverState:
        arrays = self.store.get_state()
        if self.step % self.config.steps_per_epoch and len(pending := self._gradient.get_pending_sums()):
            arrays["pending_sums"] = self._communicator.allreduce_sum(pending)
        if self._tuning_weights is not None:
            arrays["tuning_weights"] = self._tuning_weights
        return SolverState({"step": self.step, "learning_rate": self.learning_rate}, arrays)

    def set_state(self, weights: np.ndarray, state: SolverState) -> None:
        self._set_step(state.scalars["step"])
        self._tuning_weights = state.arrays.get("tuning_weights")
        if self._tuning_weights is not None:
            self._configure_steps(self._tuning_weights)
        self.learning_rate = state.scalars.get("learning_rate", self.learning_rate)
        self.store.write_field(weights)
        self.store.set_state(state.arrays)
        if "pending_sums" in state.arrays and self._communicator.rank == 0:
            self._gradient.set_pending_sums(state.arrays["pending_sums"])
