"""The checkpoint format (docs/checkpoints.md). It holds nothing about the ranks, so any number can resume it."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpisgd.data.digest import digest_bytes, digest_rows
from mpisgd.errors import InputError, MpisgdError, format_option
from mpisgd.runtime.archives import read_archive, write_archive
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.files import check_writable, remove_temporary_files
from mpisgd.settings import DEFAULTS, SPECS, find_differences
from mpisgd.solvers.solver import SolverState
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.preparation import TrainingData
from mpisgd.training.state import TrainingState

FORMAT_VERSION = 2

# Stored keys, and the fields of TrainingState that they hold.
PROGRESS_KEYS = {
    "sgd_steps": "sgd_step_count",
    "iterations": "iteration_count",
    "rate": "learning_rate",
    "history": "history",
    "reason": "reason",
    "warning": "warning",
    "objective": "objective",
    "optimality_gap": "optimality_gap",
    "best_valid_loss": "best_valid_loss",
    "checks_since_best": "evaluations_since_best",
    "averaged": "averaged_count",
}
_COPY_KEYS = {"copy_best": "best_weights", "copy_sum": "weight_sum"}


@dataclass
class SavedRun:
    identity: dict[str, Any]  # all that the result depends on, as JSON values
    state: TrainingState
    weights: np.ndarray  # flat
    center: np.ndarray  # of the rows that the biases in `weights` belong to
    scaling_version: int
    method: dict[str, Any]  # the description of the solver that was running
    solver_state: SolverState
    selection_state: dict[str, Any] = field(default_factory=dict)  # the progress of a penalty path


def describe_data(data: TrainingData) -> dict[str, Any]:
    """Return the sizes and digests that identify the rows, on any number of ranks (collective)."""
    shard, transform = data.shard, data.target_transform
    identity: dict[str, Any] = {"rows": shard.row_range.global_row_count, "features": shard.features.shape[1]}
    datasets = {"train": replace(data.train, row_range=shard.row_range)}
    if data.valid is not None and data.valid.subset is None:
        datasets["valid"] = data.valid
    for name, dataset in datasets.items():
        parts = {"features": dataset.features, "targets": dataset.targets, "weights": dataset.sample_weights}
        parts |= {} if dataset.offsets is None else {"offsets": dataset.offsets}
        identity |= {
            f"{name}_{key}": digest_rows(part, dataset.row_range, data.communicator) for key, part in parts.items()
        }
    labels = [transform.class_names, transform.center, transform.scale]
    identity["encoding"] = digest_bytes(json.dumps([shard.encoding, labels]).encode())
    if data.initial_model is not None:
        layers = data.initial_model.layers
        identity["initial_model"] = digest_bytes(b"".join(part.tobytes() for layer in layers for part in layer))
    return identity


def describe_settings(plan: TrainingPlan) -> dict[str, Any]:
    """Return the settings that affect the result. The solver's description covers a default length and batch size."""
    settings = replace(plan.settings, batch_size=plan.requested.batch_size, epochs=plan.requested.epochs)
    identity = {name: value for name, value in settings.values().items() if SPECS[name].affects_result}
    if isinstance(settings.class_weight, dict):
        identity["class_weight"] = "given"  # the digest of the sample weights covers its values
    if settings.init not in ("zeros", "random"):
        identity["init"] = None  # a model is identified by its digest, not by its path
    return identity


def deserialize_state(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> TrainingState:
    """Remove the copies of the weights from `arrays`."""
    scalars = {name: header["progress"][key] for key, name in PROGRESS_KEYS.items()}
    copies: dict[str, Any] = {name: arrays.pop(key, None) for key, name in _COPY_KEYS.items()}
    return TrainingState(**scalars, **copies)


def deserialize_run(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> SavedRun:
    state, weights, center = deserialize_state(header, arrays), arrays.pop("weights"), arrays.pop("center")
    solver_state = SolverState(header["solver_state"], arrays)
    return SavedRun(
        header["identity"],
        state,
        weights,
        center,
        header["scaling_version"],
        header["solver"],
        solver_state,
        header.get("selection", {}),
    )


def _serialize_run(run: SavedRun) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    progress = {"step": run.state.step_count} | {key: getattr(run.state, name) for key, name in PROGRESS_KEYS.items()}
    header = {
        "identity": run.identity,
        "progress": progress,
        "scaling_version": run.scaling_version,
        "solver": run.method,
        "solver_state": run.solver_state.scalars,
        "selection": run.selection_state,
    }
    copies = {key: copy for key, name in _COPY_KEYS.items() if (copy := getattr(run.state, name)) is not None}
    return header, {"weights": run.weights, "center": run.center, **copies, **run.solver_state.arrays}


class CheckpointFile:
    """Rank 0 reads and writes the file. Every method is collective."""

    def __init__(self, path: str, identity: dict[str, Any], communicator: Communicator) -> None:
        self.path, self.identity, self._communicator = path, json.loads(json.dumps(identity)), communicator
        self._saved_position: tuple[int, str | None] | None = None  # the step and the stop reason in the file

    def read_contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """Return the header and the arrays, if there is a file."""

        def read_on_root() -> Any:
            check_writable(self.path)
            remove_temporary_files(self.path)
            return read_archive(self.path, "checkpoint", FORMAT_VERSION) if os.path.exists(self.path) else None

        if contents := self._communicator.run_on_root(read_on_root):
            self._saved_position = contents[0]["progress"]["step"], contents[0]["progress"]["reason"]
        return contents

    def check_identity(self, saved: SavedRun, is_version_1: bool) -> None:
        # A setting that is newer than the checkpoint had its default.
        defaults = json.loads(json.dumps({name: DEFAULTS[name] for name in self.identity if name in DEFAULTS}))
        stored = defaults | saved.identity
        if differences := find_differences(stored, self.identity, "in the checkpoint", "in this run"):
            hint = f"Use the original settings and data, or another {format_option('checkpoint')} path."
            if is_version_1 and all(stored[name] == self.identity[name] for name in defaults):
                hint += (
                    " If the input is unchanged, this release reads it differently than the one that wrote the "
                    "checkpoint (see the changelog), so those weights cannot continue. The file is kept."
                )
            raise InputError(f"checkpoint {self.path} does not match this run: {differences}. {hint}")

    def write_run(self, state: TrainingState, collect_run: Callable[[], SavedRun]) -> None:
        """Write the result of the collective `collect_run`, unless the file already holds this step."""
        if self._saved_position == (position := (state.step_count, state.reason)):
            return
        run = collect_run()

        def write_on_root() -> None:
            try:
                write_archive(self.path, "checkpoint", FORMAT_VERSION, *_serialize_run(run))
            except InputError as error:
                kept = f" It still holds step {self._saved_position[0]:,}." if self._saved_position else ""
                raise MpisgdError(f"{error}.{kept} Free some disk space, and run the same command again.") from None

        self._communicator.run_on_root(write_on_root)
        self._saved_position = position
