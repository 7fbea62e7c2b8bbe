"""One run of a module through the training loop, with its evaluations and its checkpoint."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch

from mpisgd.data.dataset import Dataset
from mpisgd.errors import DivergedError, InputError, format_option
from mpisgd.torch.datasets import DatasetShard, are_fingerprints_close, compute_fingerprint
from mpisgd.torch.devices import limit_threads
from mpisgd.torch.loading import BatchLoader, LoaderOptions
from mpisgd.torch.objective import LossSum, ModuleObjective, list_batch_norms
from mpisgd.torch.random_streams import CPU, fork_generators
from mpisgd.torch.replica import Replica
from mpisgd.torch.serialization import compute_checksums, pack_state, unpack_state
from mpisgd.torch.slices import Slicer, split_evenly
from mpisgd.torch.solver import ModuleSolver
from mpisgd.torch.update import Updater
from mpisgd.training.checkpoint import CheckpointFile, SavedRun, describe_settings, deserialize_run
from mpisgd.training.evaluator import Evaluator
from mpisgd.training.loop import run_training_loop
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.preparation import TrainingData
from mpisgd.training.session import TrainingHooks
from mpisgd.training.state import TrainingState

_SAMPLE_SIZE = 8  # rows that are compared between the ranks


class ModuleTask(NamedTuple):
    """The user's objects, checked and wrapped."""

    replica: Replica
    objective: ModuleObjective
    updater: Updater
    dataset: Any
    valid_dataset: Any
    loader_options: LoaderOptions
    micro_batch_size: int | None
    description: dict[str, Any]  # JSON values that must be equal on all ranks, and in a checkpoint


class ModuleSession:
    """Every method is collective."""

    def __init__(self, plan: TrainingPlan, data: TrainingData, task: ModuleTask, hooks: TrainingHooks) -> None:
        self._plan, self._data, self._task, self._hooks = plan, data, task, hooks
        self._communicator, self.state = data.communicator, TrainingState()
        interleaves = self._should_interleave()
        slicer = Slicer(plan, data, task.micro_batch_size, interleaves)
        loader = BatchLoader(task.dataset.dataset if interleaves else task.dataset, task.loader_options)
        self._solver = ModuleSolver(plan, task.replica, task.objective, task.updater, slicer, loader, data.communicator)
        self._train_loader = self._valid_loader = BatchLoader(task.dataset, task.loader_options)  # for evaluations
        if task.valid_dataset is not None:
            self._valid_loader = BatchLoader(task.valid_dataset, task.loader_options)

    def _should_interleave(self) -> bool:
        """Batch normalization on shards of sorted rows would subtract each shard's classes from its features."""
        dataset, row_range = self._task.dataset, self._data.shard.row_range
        is_part_of_whole = (
            isinstance(dataset, DatasetShard)
            and dataset.indices == range(row_range.start, row_range.stop)
            and len(dataset.dataset) == row_range.global_row_count
        )
        has_batch_norm = bool(list_batch_norms(self._task.replica.modules))
        return all(self._communicator.allgather(is_part_of_whole and has_batch_norm))

    def _run_user_code[T](self, function: Callable[[], T], origin: str) -> T:
        result: Any = None
        exception = None
        try:
            result = function()
        except Exception as error:
            exception = error
        self._communicator.propagate_user_exception(exception, origin)
        return result

    def reject_copies(self) -> None:
        """Raise InputError if every rank has the same rows, as when `shard_dataset` was forgotten."""
        communicator, task, row_count = self._communicator, self._task, len(self._task.dataset)
        counts = set(communicator.allgather(0 if isinstance(task.dataset, DatasetShard) else row_count))
        if communicator.size == 1 or len(counts) > 1 or min(counts) < _SAMPLE_SIZE:
            return
        loader = BatchLoader(task.dataset, task.loader_options._replace(device=CPU, num_workers=0, denominator=None))
        rows = np.linspace(0, row_count - 1, _SAMPLE_SIZE).astype(int)
        batch = self._run_user_code(lambda: next(loader.load_batches(rows, [0, len(rows)], (0,))), "the dataset")
        checksums = communicator.allgather(compute_checksums(batch) if compute_checksums(batch.input) else None)
        if checksums[0] and checksums.count(checksums[0]) == len(checksums):
            raise InputError(
                f"all {communicator.size} ranks were given the same rows, so each row would count that many times: "
                "pass shard_dataset(dataset), or allow_copies=True"
            )

    def _compute_loss(self, dataset: Dataset) -> float:
        """Return the mean loss over `dataset`, in evaluation mode."""
        task, communicator = self._task, self._communicator
        loader = self._valid_loader if dataset is self._data.valid else self._train_loader
        rows, total = dataset.list_rows(), LossSum(task.replica.device)
        size = min(-(-self._plan.sgd.batch_size // communicator.size), task.micro_batch_size or len(rows))
        edges, key = [0, *split_evenly(0, len(rows), size)], (self._plan.settings.seed, communicator.rank, 0)

        def sum_losses() -> None:
            with task.replica.set_mode(False), torch.no_grad():
                for batch in loader.load_batches(rows, edges, key):
                    if batch.denominator:
                        total.add_loss(task.objective.compute_loss(batch), batch.denominator)

        self._run_user_code(sum_losses, "an evaluation")
        return total.compute_mean(communicator)

    def _check_divergence(self, loss: float = 0.0, is_epoch_end: bool = True) -> None:
        if not math.isfinite(loss) or any(self._communicator.allgather(self._task.replica.has_nan())):
            raise DivergedError(
                f"training diverged: by step {self.state.step_count:,} the loss or a weight was not finite. Check the "
                f"data for NaN, use a learning rate below {self._task.updater.get_learning_rate():.3g}, "
                f"or {format_option('clip')}."
            )

    def _end_evaluation(self, record: dict[str, Any]) -> object:
        """Step a scheduler that counts epochs, before the user's callback and any checkpoint."""
        updater, callback = self._task.updater, self._hooks.callback
        self.state.history[-1]["lr"] = record["lr"] = updater.get_learning_rate()
        if self._solver.step % self._plan.steps_per_epoch == 0:
            updater.end_epoch(record.get("valid_loss", record["loss"]))
        with self._task.replica.set_mode(None):
            return callback and callback(record)

    def _open_checkpoint(self, path: str) -> CheckpointFile:
        """Return the file, after resuming from it if it exists."""
        data, task, communicator = self._data, self._task, self._communicator
        fingerprint = compute_fingerprint(task.dataset, data.shard.row_range, communicator)
        identity = describe_settings(self._plan) | task.description
        identity |= {"rows": data.shard.row_range.global_row_count, "the sample of the rows": fingerprint}
        identity["the validation row count"] = data.valid and data.valid.global_row_count
        file = CheckpointFile(path, identity, communicator)
        with communicator.propagate_errors():  # a state that needs a pickle fails now, and not at the first checkpoint
            pack_state([task.updater.get_state(), self._solver.get_weights()])
        if not (contents := file.read_contents()):
            return file
        if contents[0].get("solver", {}).get("name") != "torch":
            raise InputError(f"checkpoint {path} was not written by mpisgd.torch.train: use another path")
        saved = deserialize_run(*contents)
        if are_fingerprints_close(saved.identity["the sample of the rows"], fingerprint):
            saved.identity["the sample of the rows"] = fingerprint
        file.check_identity(saved, is_version_1=False)
        self.state = saved.state
        self._run_user_code(lambda: self._solver.set_state(saved.weights, saved.solver_state), "loading the checkpoint")
        return file

    def _save_checkpoint(self, file: CheckpointFile) -> None:
        def collect_run() -> SavedRun:
            solver, is_root = self._solver, self._communicator.rank == 0
            self._check_divergence()  # keep the last usable checkpoint
            solver_state, weights = solver.get_state(), solver.get_weights() if is_root else np.empty(0)
            version = self._data.scaling_version
            return SavedRun(file.identity, self.state, weights, np.empty(0), version, solver.describe(), solver_state)

        file.write_run(self.state, collect_run)

    def _run_solver(self, file: CheckpointFile | None) -> str:
        hooks, state, solver = self._hooks, self.state, self._solver
        save = (lambda: self._save_checkpoint(file)) if file else None
        interrupts = hooks.create_interrupt_handler(self._plan.settings, state, save, self._communicator)
        evaluator = Evaluator(
            self._plan, self._data, state, self._compute_loss, self._check_divergence, self._end_evaluation
        )
        if reason := run_training_loop(solver, state, evaluator, interrupts, hooks.timer):
            solver.merge_buffers()  # the checkpoint has each rank's own
            return reason
        state.reason = state.reason or str(solver.stop_reason)
        if state.best_weights is not None:
            self._task.replica.set_state(unpack_state(state.best_weights))
            state.best_weights = None
        if save:
            save()
        return state.reason

    def run(self) -> str:
        """Train from rank 0's weights, or from the checkpoint if there is one. Return the stop reason."""
        settings, replica = self._plan.settings, self._task.replica
        with ExitStack() as stack:
            stack.enter_context(closing(self._solver))
            for loader in self._train_loader, self._valid_loader:
                stack.callback(loader.close)
            stack.enter_context(limit_threads(self._data.thread_count, settings.threads is not None))
            stack.enter_context(fork_generators((settings.seed, self._communicator.rank), replica.device))
            # A layer that was put in evaluation mode within a module in training mode is frozen on purpose.
            stack.enter_context(replica.set_mode(None if replica.modules["module"].training else True))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast(replica.device.type, enabled=False))
            if replica.device.type == "cuda":
                stack.enter_context(torch.cuda.device(replica.device))
            replica.broadcast_weights(self._communicator)
            self._task.updater.broadcast_optimizer_state(self._communicator)
            return self._run_solver(self._open_checkpoint(settings.checkpoint) if settings.checkpoint else None)
