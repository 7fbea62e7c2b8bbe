"""The data and the plan of a run whose rows and model are known only to the user's code."""

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.data.scaling import FeatureScaling
from mpisgd.data.shard import Shard
from mpisgd.data.statistics import FeatureStatistics
from mpisgd.errors import InputError
from mpisgd.optimizers import OPTIMIZERS
from mpisgd.parameters.layout import ParameterLayout, Penalty
from mpisgd.parameters.update_periods import make_unit_periods
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.threads import resolve_thread_count
from mpisgd.settings import Settings
from mpisgd.solvers.sgd import SgdConfig
from mpisgd.targets import TargetTransform
from mpisgd.training.plan import TrainingPlan, check_lbfgs, resolve_length
from mpisgd.training.preparation import TrainingData, get_valid_fraction, split_validation_rows

_LEARNING_RATE = 0.02  # of Adam, for weights of about unit size


def _create_index_dataset(row_count: int, communicator: Communicator) -> Dataset:
    empty = np.empty(0, np.float32)
    return Dataset(np.empty((row_count, 0), np.float32), empty, empty, communicator.compute_row_range(row_count))


def prepare_row_indices(
    row_count: int,
    settings: Settings,
    communicator: Communicator,
    *,
    valid_mask: np.ndarray | None = None,
    valid_row_count: int | None = None,
) -> TrainingData:
    """Return the data of `row_count` local rows that have only indices (collective).

    Explicit validation rows are those of them in `valid_mask` (row_count,), or `valid_row_count` separate ones.
    """
    dataset = _create_index_dataset(row_count, communicator)
    if not dataset.global_row_count:
        raise InputError("no rank has any rows")
    fraction = get_valid_fraction(settings, valid_mask is not None or valid_row_count is not None)
    train, valid = split_validation_rows(dataset, fraction, settings.seed, communicator)
    if valid_mask is not None:
        train, valid = (dataset.select_rows(np.flatnonzero(mask), communicator) for mask in (~valid_mask, valid_mask))
    elif valid_row_count is not None:
        valid = _create_index_dataset(valid_row_count, communicator)
    if valid is not None and not (train.global_row_count and valid.global_row_count):
        raise InputError(f"no rank has any {'validation' if train.global_row_count else 'training'} rows")
    return TrainingData(
        Shard(dataset.features, None, dataset.row_range, {}), train, valid, TargetTransform(""),
        FeatureStatistics(*np.empty((4, 0))), FeatureScaling(*np.empty((2, 0))), None,
        resolve_thread_count(settings.threads, communicator), communicator,
    )  # fmt: skip


def resolve_user_plan(requested: Settings, data: TrainingData, weight_count: int) -> TrainingPlan:
    """Return the plan for `weight_count` weights that have no layers and no scaling (collective)."""
    check_lbfgs(requested, False)
    settings, steps_per_epoch = resolve_length(requested, data, True)
    is_automatic = settings.optimizer == "auto"
    optimizer = OPTIMIZERS["adam" if is_automatic else settings.optimizer]
    rate = _LEARNING_RATE if is_automatic else optimizer.learning_rate or optimizer.network_learning_rate
    step_count = settings.steps or (settings.epochs or 1) * steps_per_epoch
    ones, empty = np.ones(weight_count), np.empty(0)
    assert settings.batch_size
    sgd = SgdConfig(
        settings, optimizer, settings.batch_size, steps_per_epoch, step_count, make_unit_periods(0), empty, ones,
        settings.lr or rate,
    )  # fmt: skip
    penalty = Penalty(settings.l2 or 0.0, settings.l1, empty, ones)
    return TrainingPlan(requested, settings, (), ParameterLayout(0, 0, weight_count), penalty, data.scaling, empty, sgd)
