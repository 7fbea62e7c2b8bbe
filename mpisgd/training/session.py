"""The training session that the command line, the estimators, `partial_fit` and `minimize` share."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpisgd.activations import ACTIVATIONS
from mpisgd.data.dataset import Dataset
from mpisgd.data.shard import Csr
from mpisgd.errors import InputError, format_option
from mpisgd.model import Model
from mpisgd.objectives.linear import LinearObjective
from mpisgd.objectives.mlp import MlpObjective
from mpisgd.objectives.objective import Objective, compute_center_shift
from mpisgd.parameters.step_kernel import TOTALS_SIZE
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.signals import InterruptState
from mpisgd.runtime.threads import limit_blas_threads
from mpisgd.runtime.timing import Timer
from mpisgd.settings import Settings
from mpisgd.solvers.lbfgs import LbfgsConfig, LbfgsSolver
from mpisgd.solvers.sgd import SgdConfig, SgdSolver
from mpisgd.solvers.solver import SolverState
from mpisgd.training import checkpoint
from mpisgd.training.checkpoint import CheckpointFile, SavedRun
from mpisgd.training.evaluator import Callback, Evaluator
from mpisgd.training.initialization import export_weights, initialize_weights
from mpisgd.training.interrupts import InterruptHandler
from mpisgd.training.loop import run_training_loop
from mpisgd.training.migration import migrate_version_1
from mpisgd.training.outcome import DivergenceCheck, assess_weights
from mpisgd.training.plan import TrainingPlan, get_loss, resolve_plan
from mpisgd.training.preparation import IncrementalData, TrainingData, use_version_1_scaling
from mpisgd.training.standard_errors import check_standard_errors, compute_standard_errors
from mpisgd.training.state import TrainingState


@dataclass
class TrainingHooks:
    """How a caller observes a run. None of it changes the result, unless `callback` stops the run."""

    timer: Timer = field(default_factory=Timer)
    interrupt_state: InterruptState = field(default_factory=InterruptState)
    callback: Callback | None = None
    on_progress: Callable[[TrainingState], None] | None = None  # a few times per second, on the ranks that give it
    on_notice: Callable[[str], None] = warnings.warn  # on rank 0

    def install_signal_handlers(self, settings: Settings) -> AbstractContextManager:
        return self.interrupt_state.install_signal_handlers() if settings.catch_signals else nullcontext()

    def create_interrupt_handler(
        self, settings: Settings, state: TrainingState, save: Callable[[], None] | None, communicator: Communicator
    ) -> InterruptHandler:
        """`save` writes a checkpoint."""
        show = partial(self.on_progress, state) if self.on_progress else None
        return InterruptHandler(self.interrupt_state, settings, self.timer, communicator, save, show)


class TrainingResult(NamedTuple):
    reason: str
    objective: float | None
    optimality_gap: float | None
    warning: str | None
    history: list[dict[str, Any]]
    step_count: int  # SGD steps plus full-batch iterations
    iteration_count: int
    pass_count: int  # SGD epochs, the last one rounded up, plus full-batch iterations
    learning_rate: float


class IncrementalState(NamedTuple):
    """What one call of `partial_fit` passes to the next."""

    plan: TrainingPlan
    data: IncrementalData
    weights: np.ndarray
    optimizer_state: dict[str, np.ndarray]
    history: list[dict[str, Any]]


class StepWorkload(NamedTuple):
    """The mean work of an SGD step, for the cost model."""

    flops_per_row: float
    output_count: int
    weight_count: int
    updated_weight_count: float
    message_bytes: float
    max_slice_size: int  # this rank's rows in one step of the last epoch


class TrainingSession:
    """One run of a plan. A subclass may supply another objective, with its initial weights and its identity."""

    def __init__(self, plan: TrainingPlan, data: TrainingData, previous: IncrementalState | None = None) -> None:
        if path := plan.settings.penalty_path:
            raise InputError(
                f"a list or auto for {format_option(path.name)} is supported only by `mpisgd train` and fit"
            )
        if plan.settings.standard_errors:
            check_standard_errors(plan, data)
        self.plan, self.data, self._previous = plan, data, previous
        self._state = TrainingState(history=previous.history if previous else [])
        self._solver: SgdSolver | LbfgsSolver | None = None
        self._standard_errors: dict[str, Any] = {}  # fields of the Model
        self._weights, self._optimizer_state, self._max_slice_size = np.empty(0), dict[str, np.ndarray](), 0

    def create_objective(self) -> Objective:
        plan, data, settings = self.plan, self.data, self.plan.settings
        shared = data.train, plan.layout, plan.penalty, plan.center, data.thread_count, data.communicator
        if not settings.hidden:
            return LinearObjective(get_loss(settings), data.statistics, *shared)
        activation, max_abs = ACTIVATIONS[settings.activation], data.statistics.max_abs
        return MlpObjective(
            get_loss(settings), activation, plan.layer_sizes, max_abs, data.is_wide, settings.precision, *shared
        )

    def create_linear_objective(self) -> LinearObjective:
        objective = self.create_objective()
        assert isinstance(objective, LinearObjective)
        return objective

    def get_initial_weights(self) -> np.ndarray:
        return self._previous.weights if self._previous else initialize_weights(self.plan, self.data)

    def describe_data(self) -> dict[str, Any]:
        """Return the JSON values that identify the data in a checkpoint (collective)."""
        return checkpoint.describe_data(self.data)

    def summarize_path(self) -> dict[str, Any] | None:
        """Return the JSON values of the penalty path, once the run has fitted one."""
        return None

    def _get_selection_state(self) -> dict[str, Any]:
        return {}

    def run(self, hooks: TrainingHooks) -> TrainingResult:
        """Train from the initial weights, or from the checkpoint if there is one (collective)."""
        # A linear model's own threads run kernels, and BLAS's could change its bits.
        is_linear = self.plan.layer_sizes and not self.plan.settings.hidden
        # A run that diverges is reported once, not by a warning from each product.
        with limit_blas_threads(1 if is_linear else self.data.thread_count), np.errstate(all="ignore"):
            file = saved = None
            if path := self.plan.settings.checkpoint:
                with hooks.timer.measure_phase("checkpoint"):
                    identity = self.describe_data() | checkpoint.describe_settings(self.plan)
                    file = CheckpointFile(path, identity, self.data.communicator)
                    saved = self._load_checkpoint(file)
            reason = self._state.reason or self._run_solvers(hooks, file, saved)
            if file:
                with hooks.timer.measure_phase("checkpoint"):
                    self._save_checkpoint(file)
            self._release_solver()
            if self.plan.settings.standard_errors and reason in ("converged", "stalled"):
                with hooks.timer.measure_phase("evaluate"):
                    objective = self.create_linear_objective()
                    self._standard_errors = compute_standard_errors(self.plan, self.data, objective, self._weights)
        state, sgd = self._state, self.plan.sgd
        pass_count = sgd.previous_epochs + math.ceil(state.sgd_step_count / sgd.steps_per_epoch) + state.iteration_count
        return TrainingResult(
            reason, state.objective, state.optimality_gap, state.warning, state.history, state.step_count,
            state.iteration_count, pass_count, state.learning_rate,
        )  # fmt: skip

    def _load_checkpoint(self, file: CheckpointFile) -> SavedRun | None:
        """Take over the saved state, with all weights converted to this plan's center."""
        if not (contents := file.read_contents()):
            return None
        is_version_1 = "solver" not in contents[0]
        if is_version_1:
            saved = migrate_version_1(*contents, self.plan, self.data, file.identity)
        else:
            saved = checkpoint.deserialize_run(*contents)
        file.check_identity(saved, is_version_1)
        if saved.scaling_version == 1 and self.plan.layer_sizes:
            self.data = use_version_1_scaling(self.data, self.plan.settings)
            self.plan = resolve_plan(self.plan.requested, self.data)

        def convert_weights(flat: Any) -> Any:
            if flat is None or np.array_equal(saved.center, self.plan.center):
                return flat
            feature_weights, others = self.plan.layout.split(flat := flat.astype(np.float64))
            others[: len(feature_weights)] += compute_center_shift(feature_weights, self.plan.center - saved.center)
            return flat

        self._state = state = saved.state
        self._weights, state.best_weights, state.weight_sum = map(
            convert_weights, (saved.weights, state.best_weights, state.weight_sum)
        )
        if not state.reason:
            state.objective = None
        return saved

    def _save_checkpoint(self, file: CheckpointFile) -> None:
        def collect_run() -> SavedRun:
            solver = self._solver
            method, solver_state = (
                (solver.config.describe(), solver.get_state()) if solver else ({}, SolverState({}, {}))
            )
            scaling_version, center = self.data.scaling_version, self.plan.center
            return SavedRun(
                file.identity,
                self._state,
                self.get_weights(),
                center,
                scaling_version,
                method,
                solver_state,
                self._get_selection_state(),
            )

        file.write_run(self._state, collect_run)

    def _select_solvers(
        self, saved: SavedRun | None, hooks: TrainingHooks
    ) -> tuple[list[SgdConfig | LbfgsConfig], SolverState | None]:
        """Return the solvers that remain, and the state of the first if it continues."""
        configs, sgd = self.plan.solvers, self.plan.sgd
        if not saved:
            return configs, SolverState({"step": 0}, self._previous.optimizer_state) if self._previous else None
        for index, config in enumerate(configs):
            if config.describe() == saved.method:
                return configs[index:], saved.solver_state
        if self.data.communicator.rank == 0:
            hooks.on_notice(
                f"{self.plan.settings.checkpoint} was written by a method that this release does not have, so "
                "training continues as a warm start from its weights"
            )
        if self.plan.has_full_batch_stage:
            return configs[-1:], None
        fraction = self._state.sgd_step_count / saved.method.get("step_count", math.inf)
        self._state.sgd_step_count = min(round(fraction * sgd.step_count), sgd.step_count - 1)
        return configs, SolverState({"step": self._state.sgd_step_count}, {})

    def _start_solver(self, config: SgdConfig | LbfgsConfig, objective: Any, solver_state: SolverState | None) -> None:
        if isinstance(config, LbfgsConfig):
            self._solver = LbfgsSolver(config, objective, self._weights)
        else:  # its steps are tuned at the initial weights, also when it resumes
            self._solver = SgdSolver(config, objective, self.get_initial_weights() if solver_state else self._weights)
        if solver_state:
            self._solver.set_state(self._weights, solver_state)
        if isinstance(self._solver, SgdSolver):
            self._state.learning_rate = self._solver.learning_rate

    def _release_solver(self) -> None:
        """Keep the weights, and free the rest before the next stage allocates its own."""
        self._weights, solver, self._solver = self.get_weights(), self._solver, None
        if isinstance(solver, SgdSolver):
            self._max_slice_size = int(np.diff(solver.sampler.starts).max())
            self._optimizer_state = solver.store.get_state() if self.plan.is_incremental else {}

    def _create_interrupt_handler(self, hooks: TrainingHooks, file: CheckpointFile | None) -> InterruptHandler:
        save = partial(self._save_checkpoint, file) if file else None
        return hooks.create_interrupt_handler(self.plan.settings, self._state, save, self.data.communicator)

    def _run_solvers(self, hooks: TrainingHooks, file: CheckpointFile | None, saved: SavedRun | None) -> str:
        plan, state, timer = self.plan, self._state, hooks.timer
        with timer.measure_phase("prepare"):
            objective = self.create_objective()
            self._weights = self._weights if saved else self.get_initial_weights()
        configs, solver_state = self._select_solvers(saved, hooks)
        divergence = DivergenceCheck(plan, objective, state, self.get_initial_weights)

        def compute_loss(dataset: Dataset) -> float:
            return objective.compute_mean_loss(self.get_weights(), dataset)

        evaluator = Evaluator(plan, self.data, state, compute_loss, divergence.check_running_value, hooks.callback)
        interrupts = self._create_interrupt_handler(hooks, file)
        for config in configs:
            with timer.measure_phase("prepare"):
                self._release_solver()
                self._start_solver(config, objective, solver_state)
            assert self._solver
            if reason := run_training_loop(self._solver, state, evaluator, interrupts, timer):
                return reason
            if state.reason:
                break
            solver_state = None
        with timer.measure_phase("evaluate"):
            return self._finish_run(objective, divergence)

    def _finish_run(self, objective: Objective, divergence: DivergenceCheck) -> str:
        """Select the final weights, and record their objective. Return the stop reason."""
        state, solver = self._state, self._solver
        assert solver
        state.reason = reason = state.reason or str(solver.stop_reason)
        # An optimum that the solver has reached is the result only if no earlier weights validated better.
        has_best = state.best_weights is not None and state.evaluations_since_best > 0
        is_finished = isinstance(solver, LbfgsSolver) and reason == solver.stop_reason and not has_best
        if isinstance(solver, LbfgsSolver) and is_finished:
            state.optimality_gap = solver.optimality_gap
            state.objective = solver.compute_exact_value()
        del solver
        self._release_solver()
        if not is_finished:
            if state.best_weights is not None:
                self._weights = state.best_weights
                state.reason = reason = "patience" if reason in ("converged", "stalled") else reason
            elif state.weight_sum is not None:
                self._weights = (state.weight_sum / state.averaged_count).astype(self.plan.settings.precision)
            self._weights = assess_weights(self.plan, objective, state, self._weights, divergence)
        elif reason == "stalled":
            state.warning = (
                f"the solver stalled before confirming convergence: the objective may be {state.optimality_gap:.3g} "
                f"above the optimum. A larger {format_option('l2')} makes the problem better conditioned."
            )
        state.best_weights = state.weight_sum = None
        return reason

    def get_weights(self) -> np.ndarray:
        """Return the current flat weights, in training's coordinates. It is not collective."""
        return self._solver.get_weights() if self._solver else self._weights

    def export_model(self) -> Model:
        """Return the model with the current weights. It is not collective."""
        plan, data = self.plan, self.data
        layers = export_weights(self.get_weights(), plan.layer_sizes, plan.center, data.target_transform)
        scaling = (part.astype(np.float32) for part in plan.scaling)
        settings = plan.settings
        model = Model(
            layers, settings.activation, data.target_transform, settings.huber_delta, data.shard.encoding, *scaling
        )
        model.settings = {name: getattr(settings, name) for name in ("l2", "l1", "scale", "intercept")}
        model.tweedie_power, model.quantile = settings.tweedie_power, settings.quantile
        return replace(model, **self._standard_errors)

    def export_incremental_state(self) -> IncrementalState:
        data = IncrementalData(self.data.target_transform, self.data.weighting)
        return IncrementalState(self.plan, data, self._weights, self._optimizer_state, self._state.history)

    def describe_workload(self) -> StepWorkload:
        plan, sizes, sgd = self.plan, self.plan.layer_sizes, self.plan.sgd
        is_sparse = isinstance(self.data.train.features, Csr)
        entry_count = float(self.data.statistics.density.sum()) if is_sparse else sizes[0]
        flops = 4 * entry_count * sizes[1] + 6 * (plan.layout.later_count - sum(sizes[2:]))
        feature_updates = np.ceil(sgd.steps_per_epoch / sgd.periods.list_periods()).sum() / sgd.steps_per_epoch
        updated_count = float((feature_updates + 1) * sizes[1] + plan.layout.later_count)
        itemsize = np.dtype(plan.settings.precision if sizes[2:] and not sgd.is_wide else np.float64).itemsize
        message_bytes = (updated_count + TOTALS_SIZE) * itemsize
        return StepWorkload(flops, sizes[1], plan.weight_count, updated_count, message_bytes, self._max_slice_size)
