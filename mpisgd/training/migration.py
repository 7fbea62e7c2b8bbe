"""Reading the checkpoints of earlier releases.

The release that wrote format version 1 trained a linear model in restarts of doubling length unless it was given one,
tuned some learning rates in another way, updated wide sparse rows lazily, and scaled features by another rule. Its
other runs resume exactly.
"""

import os
from typing import Any

import numpy as np

from mpisgd.data.digest import digest_bytes
from mpisgd.data.scaling import SCALING_VERSION, compute_version_1_scaling, standardize_features
from mpisgd.runtime.archives import read_archive
from mpisgd.runtime.communicator import Communicator
from mpisgd.solvers.solver import SolverState
from mpisgd.training.checkpoint import FORMAT_VERSION, SavedRun, deserialize_state
from mpisgd.training.initialization import import_weights
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.preparation import TrainingData

_IDENTITY_KEYS = {
    "data": "train_features",
    "data targets": "train_targets",
    "data weights": "train_weights",
    "validation data": "valid_features",
    "validation data targets": "valid_targets",
    "validation data weights": "valid_weights",
    "columns and labels": "encoding",
    "starting model": "initial_model",
    "the shape of w0": "w0_shape",
    "the loss at w0": "w0_loss",
}


def read_scaling_version(checkpoint: str | None, communicator: Communicator) -> int:
    """Return the version of the rules by which a run must prepare its data to resume `checkpoint` (collective)."""

    def read_on_root() -> int:
        if not os.path.isfile(path := str(checkpoint)):
            return SCALING_VERSION
        # The session derives version 1's scaling from version 2's statistics.
        return max(read_archive(path, "checkpoint", FORMAT_VERSION)[0].get("scaling_version", 1), 2)

    return communicator.run_on_root(read_on_root) if checkpoint else SCALING_VERSION


def _compute_center(plan: TrainingPlan, data: TrainingData) -> np.ndarray:
    """Return the center of the rows that version 1's biases belong to."""
    settings, statistics = plan.settings, data.statistics
    if not plan.layer_sizes:
        return plan.center
    if settings.optimizer != "auto" or settings.hidden:
        return compute_version_1_scaling(statistics, settings.scale, settings.intercept).center
    return standardize_features(statistics, 0.5 if data.is_wide else -1, settings.intercept).center


def _is_method_unchanged(plan: TrainingPlan, identity: dict[str, Any]) -> bool:
    settings, sgd = plan.settings, plan.sgd
    has_length = identity["epochs"] or identity["steps"]
    has_known_rates = sgd.learning_rate or settings.schedule != "auto"  # only the peak rate is stored
    return bool(has_length and has_known_rates and not (sgd.is_wide or sgd.is_preconditioned))


def migrate_version_1(
    header: dict[str, Any],
    arrays: dict[str, np.ndarray],
    plan: TrainingPlan,
    data: TrainingData,
    identity: dict[str, Any],
) -> SavedRun:
    """Return the run in today's form. `identity` is that of the run that is to resume it."""
    progress, center = header["progress"], _compute_center(plan, data)
    stored = {_IDENTITY_KEYS.get(key, key): value for key, value in header["identity"].items()}
    is_unchanged = _is_method_unchanged(plan, stored)
    sizes = {"batch_size": stored["batch_size"], "step_count": progress["round_stop"]}
    method = plan.sgd.describe() | sizes | ({} if is_unchanged else {"version": 0})

    # Version 1 recorded resolved defaults, and identified an initial model by its weights in training's coordinates.
    for name in ["batch_size"] + ["epochs"] * bool(plan.settings.hidden or not plan.layer_sizes):
        stored[name] = stored[name] if identity[name] else None
    if data.initial_model and stored.get("initial_model") == digest_bytes(
        import_weights(data, plan.layer_sizes, center)
    ):
        stored["initial_model"] = identity["initial_model"]

    progress = progress | {"sgd_steps": progress["step"], "iterations": 0, "optimality_gap": None}
    state, weights = deserialize_state({"progress": progress}, arrays), arrays.pop("weights")
    solver_state = SolverState({"step": progress["step"], "learning_rate": progress["rate"]}, arrays)
    return SavedRun(stored, state, weights, center, 1 if is_unchanged or state.reason else 2, method, solver_state)
