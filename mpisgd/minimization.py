"""`minimize`: the training loop, for a model of the user's own."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data.digest import digest_bytes
from mpisgd.errors import ConvergenceWarning, InputError
from mpisgd.objectives.user import Gradient, UserObjective
from mpisgd.objectives.weight_tree import WeightTree
from mpisgd.runtime.communicator import open_communicator
from mpisgd.settings import SPECS, check_equal_across_ranks, validate_settings
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.preparation import TrainingData
from mpisgd.training.session import TrainingHooks, TrainingSession
from mpisgd.training.user_plan import prepare_row_indices, resolve_user_plan

_MODEL_SETTINGS = {name for name, spec in SPECS.items() if spec.group == "model"} - {"l1", "l2"} | {"init"}


class Result(NamedTuple):
    weights: Any  # with the structure, shapes and dtypes of `w0`
    history: list[dict[str, Any]]
    reason: str  # epochs, steps, tol, patience, callback; or signal or max-time, with a checkpoint to resume


def _describe_weights(tree: WeightTree) -> dict[str, Any]:
    return {"w0": digest_bytes(tree.initial_weights.tobytes()), "w0_shape": tree.describe_shapes()}


def _create_valid_mask(valid_rows: Any, row_count: int) -> np.ndarray:
    rows, mask = np.asarray(valid_rows), np.zeros(row_count, bool)
    if rows.dtype == bool and rows.shape == mask.shape:
        return rows
    if rows.ndim != 1 or (len(rows) and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= row_count)):
        raise InputError(
            f"valid_rows must be indices in [0, n_local) or a mask of that length, with n_local={row_count}"
        )
    mask[rows.astype(np.intp)] = True
    return mask


class _UserSession(TrainingSession):
    def __init__(self, plan: TrainingPlan, data: TrainingData, gradient: Gradient, tree: WeightTree) -> None:
        super().__init__(plan, data)
        self._tree = tree
        slice_size = -(-plan.sgd.batch_size // data.communicator.size)
        shared = data.train, plan.layout, plan.penalty, plan.center, data.thread_count, data.communicator
        self.objective = UserObjective(gradient, tree, slice_size, *shared)

    def create_objective(self) -> UserObjective:
        return self.objective

    def get_initial_weights(self) -> np.ndarray:
        return self._tree.initial_weights

    def describe_data(self) -> dict[str, Any]:
        # Only the loss can tell one data set from another. It is rounded, as its sum depends on the ranks.
        loss = self.objective.compute_mean_loss(self.get_initial_weights(), self.data.train)
        sizes: dict[str, Any] = {
            "rows": self.data.shard.row_range.global_row_count,
            "w0_loss": float(f"{loss:.4g}") if math.isfinite(loss) else 0,
        }
        if self.data.valid is not None and not self.plan.settings.valid_fraction:
            rows = self.data.valid.list_rows().astype(np.uint64) + np.uint64(self.data.shard.row_range.start)
            sums = np.array([len(rows), rows.sum(), (rows * rows).sum()], np.uint64)
            sizes["valid_rows"] = digest_bytes(self.data.communicator.allreduce_sum(sums))
        return _describe_weights(self._tree) | sizes


def minimize(
    gradient: Gradient,
    w0: Any,
    n_local: int,
    *,
    comm: Any = None,
    valid_rows: Any = None,
    check_gradient: bool = True,
    callback: Callable[[Any, dict[str, Any]], object] | None = None,
    **options: Any,
) -> Result:
    """Minimize the mean of a loss over all ranks' rows. Every rank of `comm` (default: all) must call it.

    gradient: `gradient(w, rows)` returns the loss and its gradient, both *summed* over `rows`, which are
        indices into this rank's rows, possibly none. It must not communicate.
    w0: the initial weights, the same on every rank: an array of any shape, or nested dictionaries, lists and
        tuples of arrays. `w` and the gradient have the same structure. Float32 stays float32.
    n_local: this rank's row count.
    valid_rows: those of this rank's rows that are for validation and not for training, as indices or a mask.
    check_gradient: first test on a few rows that the results are sums, and that they match each other.
    callback: `callback(w, record)` at each evaluation. A true result on any rank stops the run.
    options: the settings of `mpisgd train` with underscores, such as optimizer, lr, batch_size, epochs,
        tol, l2 and checkpoint. There is no penalty unless you give one. `random_state` is `seed`.
    """
    hooks = TrainingHooks()
    with open_communicator(comm) as communicator:
        with communicator.propagate_errors():
            tree = WeightTree(w0)
            if not isinstance(n_local, Integral) or n_local < 0:
                raise InputError(f"n_local must be this rank's row count, got {n_local!r}")
            valid_mask = None if valid_rows is None else _create_valid_mask(valid_rows, int(n_local))
            if names := _MODEL_SETTINGS & set(options):
                raise InputError(f"minimize has no setting {min(names)!r}: that is up to your gradient")
            if "random_state" in options:
                options["seed"] = options.pop("random_state")
            settings = validate_settings(options | {"precision": tree.dtype.name})
        flags = {"check_gradient": check_gradient, "whether valid_rows is given": valid_rows is not None}
        check_equal_across_ranks(settings.values() | _describe_weights(tree) | flags, communicator)
        data = prepare_row_indices(int(n_local), settings, communicator, valid_mask=valid_mask)
        plan = resolve_user_plan(settings, data, tree.initial_weights.size)
        if valid_mask is not None:  # with patience, the plan takes any subset of the rows for the default fraction
            plan = replace(plan, settings=replace(plan.settings, valid_fraction=None))
        session = _UserSession(plan, data, gradient, tree)
        if callback:
            hooks.callback = lambda record: callback(tree.unflatten(session.get_weights()), record)
        with hooks.install_signal_handlers(settings):
            if check_gradient:
                session.objective.check_gradient(tree.initial_weights)
            result = session.run(hooks)
    if result.warning:
        warnings.warn(result.warning, ConvergenceWarning, stacklevel=2)
    return Result(tree.unflatten(session.get_weights().copy()), result.history, result.reason)
