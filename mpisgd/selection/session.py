"""A training session that first selects its penalty (docs/selection.md)."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from mpisgd.errors import InputError, format_option
from mpisgd.objectives.full_batch import LinearLoss
from mpisgd.selection.folds import assign_folds, prepare_fold
from mpisgd.selection.grid import create_automatic_grid
from mpisgd.settings import DEFAULT_FOLD_COUNT, Settings
from mpisgd.solvers.path import PathConfig, PathSolver
from mpisgd.solvers.solver import SolverState
from mpisgd.training.checkpoint import CheckpointFile, SavedRun
from mpisgd.training.interrupts import InterruptHandler
from mpisgd.training.loop import run_training_loop
from mpisgd.training.plan import TrainingPlan, get_loss, resolve_plan
from mpisgd.training.preparation import TrainingData
from mpisgd.training.session import TrainingHooks, TrainingSession
from mpisgd.training.state import TrainingState

# A gap of 1% can cost as much held-out loss as a wrong value of the path does, and the last fit is a small part of it.
_FINAL_TOLERANCE_FACTOR = 0.1


@dataclass
class PathProgress:
    """The names are keys of the checkpoint format. The lists have an entry per finished fit, fold after fold."""

    values: list[float]  # descending
    valid_losses: list[float] = field(default_factory=list)  # in the target's units
    valid_weights: list[float] = field(default_factory=list)
    nonzero_counts: list[int] = field(default_factory=list)
    pass_count: int = 0


class SelectionSession(TrainingSession):
    """Fits the path on each fold. The final fit is then the ordinary run with the selected value."""

    def __init__(self, settings: Settings, data: TrainingData) -> None:
        assert settings.penalty_path
        if settings.cv and data.valid is not None:
            raise InputError(f"select by {format_option('cv')} or by validation data, not both")
        if data.initial_model and data.initial_model.hidden:
            raise InputError(f"{format_option('init')} names a network, and a penalty path needs a linear model")
        self.path = path = settings.penalty_path
        self.fold_count = 1 if data.valid is not None else settings.cv or DEFAULT_FOLD_COUNT
        self._requested = replace(settings, penalty_path=None, cv=None if data.valid is not None else self.fold_count)
        self._folds = assign_folds(data, self.fold_count, settings.seed) if data.valid is None else None
        self._progress = PathProgress(list(path.values))
        super().__init__(resolve_plan(self._get_settings(1.0), data), data)

    def _get_settings(self, value: float) -> Settings:
        penalties: dict[str, Any] = {"l2": self._requested.l2 or 0.0, self.path.name: value}
        return replace(self._requested, **penalties)

    @property
    def _is_path_complete(self) -> bool:
        return 0 < len(self._progress.valid_losses) == self.fold_count * len(self._progress.values)

    def describe_data(self) -> dict[str, Any]:
        return super().describe_data() | {"penalty_path": [self.path.name, self.path.values or "auto"]}

    def _get_selection_state(self) -> dict[str, Any]:
        return asdict(self._progress)

    def get_weights(self) -> np.ndarray:
        """A fold's weights are in its own scaling, so during the path these are the initial weights."""
        return super().get_weights() if self._is_path_complete else self.get_initial_weights()

    def summarize_path(self) -> dict[str, Any] | None:
        if not self._is_path_complete:
            return None
        progress, shape = self._progress, (self.fold_count, -1)
        losses, weights = np.reshape(progress.valid_losses, shape), np.reshape(progress.valid_weights, shape)
        means = np.average(losses, axis=0, weights=weights)
        errors = losses.std(axis=0, ddof=1) / np.sqrt(self.fold_count) if self.fold_count > 1 else None
        return {
            "parameter": self.path.name,
            "folds": self.fold_count,
            "values": progress.values,
            "valid_loss": means.tolist(),
            "valid_loss_error": None if errors is None else errors.tolist(),
            "nonzero_weights": np.reshape(progress.nonzero_counts, shape).mean(axis=0).tolist(),
            "selected": progress.values[int(means.argmin())],
            "passes": progress.pass_count,
        }

    def _adopt_selected_value(self) -> None:
        if summary := self.summarize_path():
            self.plan = plan = resolve_plan(self._get_settings(summary["selected"]), self.data)
            assert plan.lbfgs
            if plan.settings.tol is None and not plan.settings.standard_errors and get_loss(plan.settings).is_smooth:
                tolerance = plan.lbfgs.tolerance
                tolerance = tolerance._replace(relative=tolerance.relative * _FINAL_TOLERANCE_FACTOR)
                self.plan = replace(plan, lbfgs=replace(plan.lbfgs, tolerance=tolerance))

    def _load_checkpoint(self, file: CheckpointFile) -> SavedRun | None:
        if saved := super()._load_checkpoint(file):
            self._progress = PathProgress(**saved.selection_state)
            self._adopt_selected_value()
        return saved

    def _run_solvers(self, hooks: TrainingHooks, file: CheckpointFile | None, saved: SavedRun | None) -> str:
        if not self._is_path_complete:
            with hooks.timer.measure_phase("prepare"):
                if reason := self._fit_paths(hooks, file, saved):
                    return reason
                self._progress.pass_count = self._state.iteration_count
                self._state, self._solver, saved = TrainingState(), None, None
                self._adopt_selected_value()
        return super()._run_solvers(hooks, file, saved)

    def _fit_paths(self, hooks: TrainingHooks, file: CheckpointFile | None, saved: SavedRun | None) -> str | None:
        """Fit and score all that remains of the paths. Return the reason of an interrupt."""
        progress, interrupts = self._progress, self._create_interrupt_handler(hooks, file)
        if not progress.values:
            progress.values = create_automatic_grid(self.path.name, self.plan, self.create_linear_objective())
        assert self.plan.lbfgs
        # Another method's state is dropped, and that fit starts again.
        solver_state = (
            saved.solver_state if saved and saved.method == PathConfig(**vars(self.plan.lbfgs)).describe() else None
        )
        for fold in range(len(progress.valid_losses) // len(progress.values), self.fold_count):
            if reason := self._fit_fold(fold, solver_state, interrupts, hooks):
                return reason
            solver_state = self._solver = None
        return None

    def _fit_fold(
        self, fold: int, solver_state: SolverState | None, interrupts: InterruptHandler, hooks: TrainingHooks
    ) -> str | None:
        progress, data, name = self._progress, self.data, self.path.name
        if self._folds is not None:
            data = prepare_fold(data, self._folds == fold, self._requested)
        settings = replace(self._get_settings(1.0), optimizer="lbfgs", standard_errors=False)
        session = TrainingSession(resolve_plan(settings, data), data)
        plan, objective, weights = session.plan, session.create_linear_objective(), session.get_initial_weights()
        assert plan.lbfgs and data.valid
        valid_loss = LinearLoss(
            data.valid, objective.loss, plan.layout.output_count, data.thread_count, data.communicator
        )
        loss_unit, solver = data.target_transform.scale ** get_loss(plan.settings).homogeneity_degree, None
        for value in progress.values[len(progress.valid_losses) % len(progress.values) :]:
            self._state.path_status = f"fold {fold + 1} of {self.fold_count}, {name} {value:.3g}"
            previous, objective.penalty = objective.penalty, _replace_penalty(plan, name, value)
            if solver and bool(previous.l1) == bool(objective.penalty.l1):
                with hooks.timer.measure_phase("full_batch"):
                    solver.change_penalty(objective.penalty.l2, objective.penalty.l1)
            else:
                self._solver = solver = PathSolver(plan.lbfgs, objective, weights)
            if solver_state:
                solver.set_state(weights, solver_state)
                solver_state = None
            if reason := run_training_loop(solver, self._state, None, interrupts, hooks.timer):
                return reason
            with hooks.timer.measure_phase("evaluate"):
                weights = solver.predict_weights()
                progress.valid_losses.append(valid_loss.compute_mean(*objective.split_raw_weights(weights)) * loss_unit)
                progress.valid_weights.append(float(valid_loss.weight_sum))
                progress.nonzero_counts.append(int(np.count_nonzero(plan.layout.split(weights)[0])))
        return None


def _replace_penalty(plan: TrainingPlan, name: str, value: float) -> Any:
    return plan.penalty._replace(l2=value) if name == "l2" else plan.penalty._replace(l1=value)


def create_session(settings: Settings, data: TrainingData) -> TrainingSession:
    """Return the session of a whole fit, with or without a penalty path (collective)."""
    return (
        SelectionSession(settings, data)
        if settings.penalty_path
        else TrainingSession(resolve_plan(settings, data), data)
    )
