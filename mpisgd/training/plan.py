"""The plan of a run: the settings with every default resolved, and the solvers that follow from them.

Every choice follows from the settings and from global statistics, never from the number of ranks or threads.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpisgd.data.dataset import ROW_OVERHEAD
from mpisgd.data.sampler import MAX_ROW_COUNT, count_steps_per_epoch
from mpisgd.data.scaling import FeatureScaling, standardize_features
from mpisgd.data.shard import Csr
from mpisgd.errors import InputError, format_option
from mpisgd.losses import LOSSES, Loss
from mpisgd.objectives.mlp import count_weights, split_layers
from mpisgd.optimizers import OPTIMIZERS, Optimizer
from mpisgd.parameters.layout import ParameterLayout, Penalty
from mpisgd.parameters.update_periods import UpdatePeriods, compute_update_periods, make_unit_periods
from mpisgd.runtime.memory import require_memory
from mpisgd.settings import LOSS_PARAMETERS, Settings
from mpisgd.solvers.convergence import Tolerance
from mpisgd.solvers.intercept import InterceptFit, fit_intercept_only
from mpisgd.solvers.lbfgs import LbfgsConfig
from mpisgd.solvers.sgd import SgdConfig
from mpisgd.training.memory import estimate_memory
from mpisgd.training.preparation import MEMORY_HINT, TrainingData, get_hidden_sizes, get_valid_fraction

_LARGE_ROW_COUNT = 2**17
_FIRST_STAGE_STEP_COUNT = 200
_MIN_PRECONDITIONED_WORK = 2**23  # multiplications of an epoch
_MAX_SCALED_VALUE = 30  # in an adaptive optimizer's coordinates: every step moves a score by the rate times this
_FIXED_BY_FIRST_CALL = ("loss", "hidden", "activation", "scale", "intercept", "precision", "optimizer")


@dataclass(frozen=True)
class TrainingPlan:
    requested: Settings
    settings: Settings  # with the defaults filled in
    layer_sizes: tuple[int, ...]  # from the input to the output
    layout: ParameterLayout
    penalty: Penalty
    scaling: FeatureScaling  # that the model records for the penalty
    center: np.ndarray  # of the rows that the first layer's biases belong to: any center gives the same objective
    sgd: SgdConfig  # which may have no steps
    lbfgs: LbfgsConfig | None = None  # of a linear model, where it also checks the result of pure SGD
    has_full_batch_stage: bool = False
    intercept_fit: InterceptFit | None = None
    is_incremental: bool = False
    memory_bytes: int = 0  # per rank

    @property
    def weight_count(self) -> int:
        return self.layout.size

    @property
    def steps_per_epoch(self) -> int:
        return self.sgd.steps_per_epoch

    @property
    def solvers(self) -> list[SgdConfig | LbfgsConfig]:
        sgd_stage: list[SgdConfig | LbfgsConfig] = [self.sgd] if self.sgd.step_count else []
        return [*sgd_stage, self.lbfgs] if self.lbfgs and self.has_full_batch_stage else sgd_stage


def get_loss(settings: Settings) -> Loss:
    return LOSSES[str(settings.loss)].configure(**settings.values())


def _select_batch_size(data: TrainingData, is_pure: bool, is_linear_fit: bool) -> int:
    row_count = data.train.global_row_count
    # The power of two nearest to 1.5 sqrt(rows): the steps and their size grow together.
    size = min(max(2 ** round(math.log2(1.5 * math.sqrt(row_count))), 32), 4096)
    if not is_linear_fit or row_count < _LARGE_ROW_COUNT:
        return size
    if data.is_wide:  # a step exchanges many weights, and a rare one gains nothing from more steps
        return 4 * size
    # More steps would each cost an Allreduce, and save the full-batch stage no iteration.
    return size if is_pure else max(size, 2 ** round(math.log2(row_count / _FIRST_STAGE_STEP_COUNT)))


def resolve_length(
    settings: Settings, data: TrainingData, is_pure: bool, is_linear_fit: bool = False
) -> tuple[Settings, int]:
    """Return `settings` with the batch size and the length of a pure SGD run filled in, and the steps per epoch."""
    train = data.train
    batch_size = settings.batch_size or _select_batch_size(data, is_pure, is_linear_fit)
    steps_per_epoch = count_steps_per_epoch(train.global_row_count, batch_size)
    index_count = train.global_row_count if settings.shuffle == "uniform" else train.features.shape[0]
    if max(*data.communicator.allgather(index_count), steps_per_epoch) > MAX_ROW_COUNT:
        raise InputError(
            f"a rank, an epoch's steps and a uniform shuffle can each count at most {MAX_ROW_COUNT:,} rows"
        )
    epochs = settings.epochs
    if is_pure and not (epochs or settings.steps):
        epochs = max(5, math.ceil(3000 / steps_per_epoch))
    fraction = get_valid_fraction(settings, data.valid is not None and train.subset is None)
    return replace(settings, batch_size=batch_size, epochs=epochs, valid_fraction=fraction), steps_per_epoch


def _resolve_model(requested: Settings, data: TrainingData, previous: TrainingPlan | None) -> Settings:
    model, row_count = data.initial_model, data.train.global_row_count
    for name in _FIXED_BY_FIRST_CALL if previous else ():
        if previous and (before := getattr(previous.requested, name)) != getattr(requested, name):
            raise InputError(
                f"{format_option(name)} was {before!r} in the first call of partial_fit, and cannot change: call fit"
            )
    default_l2 = previous.settings.l2 if previous and previous.requested.l2 is None else None
    settings = replace(
        requested,
        loss=data.target_transform.loss,
        hidden=get_hidden_sizes(requested, model),
        activation=model.activation if model and model.hidden else requested.activation,
        l2=(0.0 if requested.l1 else default_l2 or 1 / row_count) if requested.l2 is None else requested.l2,
        batch_size=requested.batch_size or (previous.settings.batch_size if previous else None),
    )
    loss = LOSSES[data.target_transform.loss]
    for name in LOSS_PARAMETERS:
        if name == loss.parameter_name:
            value: Any = getattr(requested, name) or getattr(model, name, None) or loss.parameter
            settings = replace(settings, **{name: value})
        elif getattr(requested, name):
            raise InputError(f"{format_option(name)} does not apply to {format_option('loss', loss.name)}")
    if settings.hidden and settings.init == "zeros":
        raise InputError(f"{format_option('init', 'zeros')} would leave a network's hidden units identical: use random")
    return settings


def check_lbfgs(settings: Settings, is_available: bool) -> None:
    if settings.optimizer == "lbfgs" and (not is_available or settings.epochs or settings.steps or settings.average):
        names = ", ".join(map(format_option, ("hidden", "epochs", "steps", "average")))
        raise InputError(
            f"{format_option('optimizer', 'lbfgs')} trains a linear model on all rows until it has converged, so it "
            f"cannot be combined with {names}, partial_fit or minimize"
        )


def _get_rate_factor(settings: Settings) -> float:
    """Return a factor below 1 for a loss that grows faster with a score's error than the squared loss does."""
    return min(1.0, get_loss(settings).learning_rate / LOSSES["squared"].learning_rate)


def _select_coordinates(
    settings: Settings, data: TrainingData, is_preconditioned: bool, is_incremental: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return training's center, and a first-layer weight per unit of the optimizer's coordinate."""
    statistics, (center, scale) = data.statistics, data.scaling
    if settings.optimizer in ("auto", "lbfgs") and not settings.hidden:
        center, scale = standardize_features(statistics, 0.5, settings.intercept)
    # A wild value does not set an automatic scale, so it would overshoot under a given learning rate too.
    ignores_wild_values = settings.scale == "auto" and data.scaling_version > 2
    if ignores_wild_values or (not settings.lr and data.scaling_version > 1):
        max_value = _MAX_SCALED_VALUE * _get_rate_factor(settings)
        scale = np.maximum(scale, (statistics.max_abs - abs(center)) / max_value)
    if is_preconditioned:
        center = statistics.mean * settings.intercept
    elif data.is_wide and settings.shuffle != "uniform":  # a centered feature is updated at every step
        center = center * (statistics.density > 0.5)
    if settings.scale == "auto":  # a wild value sets the mean, and a bias for that center would lose its precision
        center = np.where(statistics.std > 64 * data.scaling.scale, data.scaling.center * (center != 0), center)
    is_informative = (statistics.std > 0) | (statistics.max_abs != abs(center))  # not always at its center
    return center, (is_informative | is_incremental) / scale


def _select_periods(settings: Settings, data: TrainingData, steps_per_epoch: int) -> UpdatePeriods:
    density, row_count = data.statistics.density, data.shard.row_range.global_row_count
    entries_per_batch = density.sum() * data.train.global_row_count / steps_per_epoch
    if not data.is_wide or settings.shuffle == "uniform" or 8 * len(density) <= entries_per_batch:
        return make_unit_periods(len(density))
    return compute_update_periods(density, row_count, steps_per_epoch)


def _select_learning_rate(settings: Settings, data: TrainingData, optimizer: Optimizer, is_incremental: bool) -> float:
    """Return the default peak rate, or zero where it follows the curvature."""
    if settings.hidden:
        return optimizer.network_learning_rate
    # Steps of a fixed size in every weight move a score by more, the more entries a row has.
    length_factor = min(1.0, 64 / max(float(data.statistics.density.sum()), 1))
    if optimizer.learning_rate is None:
        return optimizer.network_learning_rate * length_factor * is_incremental
    if settings.optimizer == "auto":
        return get_loss(settings).learning_rate * math.sqrt(length_factor)
    return optimizer.learning_rate * _get_rate_factor(settings) * math.sqrt(length_factor)


def _count_first_epochs(settings: Settings, data: TrainingData) -> int:
    """Return the length of the SGD stage. More epochs pay where most weights belong to rare features."""
    weights_per_row = data.statistics.density.size * data.target_transform.output_count / data.train.global_row_count
    if settings.optimizer == "lbfgs":
        return 0
    return 1 if not data.is_wide or weights_per_row < 0.25 else 3 if weights_per_row < 64 else 5


def _plan_sgd(
    settings: Settings,
    data: TrainingData,
    steps_per_epoch: int,
    is_pure: bool,
    is_incremental: bool,
    previous: TrainingPlan | None,
) -> tuple[SgdConfig, np.ndarray]:
    """Return the SGD stage, and training's center."""
    is_automatic = settings.optimizer in ("auto", "lbfgs")
    # In a short first stage, measuring the curvature would take longer than the iterations that it saves.
    work = (
        data.train.global_row_count
        * (data.statistics.density.sum() + ROW_OVERHEAD)
        * data.target_transform.output_count
    )
    is_short = not (is_pure or settings.lr) and work < _MIN_PRECONDITIONED_WORK
    is_preconditioned = is_automatic and not (data.is_wide or settings.hidden or is_incremental or is_short)
    automatic_name = "adam" if settings.hidden else "nesterov" if is_preconditioned else "adagrad"
    optimizer = OPTIMIZERS[automatic_name if is_automatic else settings.optimizer]
    center, feature_scale = _select_coordinates(settings, data, is_preconditioned, is_incremental)
    rate, decay = _select_learning_rate(settings, data, optimizer, is_incremental), 0.0
    periods = _select_periods(settings, data, steps_per_epoch)
    if previous:
        center, feature_scale = previous.center, previous.sgd.feature_scale
        rate = rate if previous.requested.lr else previous.sgd.learning_rate
        if center[periods.features[periods.level_stops[0] :]].any():  # they were frequent in the first call
            density = np.where(center, 1, data.statistics.density)
            periods = compute_update_periods(density, data.shard.row_range.global_row_count, steps_per_epoch)
    step_count = settings.steps or (settings.epochs or _count_first_epochs(settings, data)) * steps_per_epoch
    if not (settings.hidden or is_incremental):
        # An adaptive optimizer's first steps move all of a row's weights together, which a short run cannot undo.
        rate *= min(1.0, 4 * step_count / max(float(data.statistics.density.sum()), 1))
    if is_automatic and data.is_wide and not (settings.hidden or is_incremental):
        decay = 0.0 if settings.lr else -0.6  # Adagrad's steps shrink by themselves
        rate *= min(1.0, math.sqrt(step_count / steps_per_epoch))
        if settings.l2:
            # Adagrad moves a weight by the whole rate however small its first gradient is. With this epsilon,
            # an epoch's steps take a rare feature's weight not much further than the penalty would let it stay.
            ratios = (data.scaling.scale * feature_scale) ** 2
            is_typical_one = settings.scale in ("auto", "maxabs")
            typical = 1.0 if is_typical_one else float(np.median(ratios[ratios > 0][:: len(ratios) // 2**14 + 1]))
            feature_scale /= np.sqrt(np.maximum(ratios / typical, 1))
            optimizer = replace(
                optimizer, epsilon=max(optimizer.epsilon, rate * settings.l2 * typical * steps_per_epoch / 3)
            )
    sizes = (*settings.hidden, data.target_transform.output_count)
    other_scale = np.maximum(_mark_later_weights(sizes), settings.intercept)
    assert settings.batch_size
    config = SgdConfig(
        settings, optimizer, settings.batch_size, steps_per_epoch, step_count, periods, feature_scale, other_scale,
        settings.lr or rate, decay, data.is_wide, is_preconditioned,
    )  # fmt: skip
    if previous:
        steps, epochs = previous.sgd.previous_steps + previous.sgd.step_count, previous.sgd.previous_epochs + 1
        config = replace(config, previous_steps=steps, previous_epochs=epochs)
    return config, center


def _mark_later_weights(sizes: tuple[int, ...]) -> np.ndarray:
    """Return 1 for a weight and 0 for a bias, from the first layer's biases on. `sizes` lack the input's."""
    is_weight = np.zeros(sizes[0] + count_weights(sizes))
    for weights, _ in split_layers(is_weight[sizes[0] :], sizes):
        weights[:] = 1
    return is_weight


def _compute_tolerance(settings: Settings, data: TrainingData, weight_count: int, baseline: float) -> Tolerance:
    if settings.tol is not None and not settings.standard_errors:
        return Tolerance(settings.tol, 0.0, 1e-12, 0.0, baseline)
    train, row_count = data.train, data.train.global_row_count
    if any(data.communicator.allgather(len(train.sample_weights) > 0)):
        weights = train.sample_weights if train.subset is None else train.sample_weights[train.subset]
        row_count = max(sum(data.communicator.allgather(int(np.count_nonzero(weights)))), 1)
    if settings.standard_errors:  # a gap of 0.001 dispersion / rows. An estimated dispersion is about 2 F*.
        is_fixed = get_loss(settings).dispersion == "fixed" and settings.class_weight is None
        relative = (
            (1 / max(baseline * data.weighting.divisor, 1) if is_fixed else 0.25) * 0.001 / train.global_row_count
        )
        return Tolerance(relative if settings.tol is None else min(relative, settings.tol), 0.0, 1e-13, 0.0, baseline)
    floor, relative_floor = (
        1e-12 if settings.precision == "float64" else 1e-7,
        0 if get_loss(settings).is_smooth else 1e-3,
    )
    return Tolerance(min(0.01, weight_count / (10 * row_count)), 0.01, floor, relative_floor, baseline)


def resolve_plan(
    requested: Settings, data: TrainingData, *, is_incremental: bool = False, previous: TrainingPlan | None = None
) -> TrainingPlan:
    """Resolve every default from `data`, and check that the run fits in memory (collective).

    previous: the plan of the last incremental call, whose scaling and defaults stay.
    """
    settings, communicator = _resolve_model(requested, data, previous), data.communicator
    is_linear_fit = not (settings.hidden or is_incremental)
    check_lbfgs(settings, is_linear_fit)
    if is_incremental:
        settings = replace(settings, epochs=1, steps=None, schedule="constant")
    # A weight decay or an average defines another answer than the objective's minimum.
    is_pure = not is_linear_fit or any(
        (settings.epochs, settings.steps, settings.average, settings.optimizer == "adamw")
    )
    settings, steps_per_epoch = resolve_length(settings, data, is_pure, is_linear_fit)
    sizes = (data.train.features.shape[1], *settings.hidden, data.target_transform.output_count)
    layout = ParameterLayout(sizes[1], sizes[0], count_weights(sizes[1:]))
    description = f"a model of {layout.size:,} weights and its rows"
    require_memory(16 * layout.size, description, MEMORY_HINT, communicator)  # before any array of that size
    sgd, center = _plan_sgd(settings, data, steps_per_epoch, is_pure, is_incremental, previous)
    scaling = previous.scaling if previous else data.scaling
    # A feature that no row stores keeps its initial weight, outside the objective.
    feature_scale = scaling.scale if is_incremental else scaling.scale * (data.statistics.density > 0)
    penalty = Penalty(settings.l2 or 0.0, settings.l1, feature_scale, _mark_later_weights(sizes[1:]))
    intercept_fit = fit_intercept_only(
        data.train, get_loss(settings), sizes[-1], settings.intercept, data.thread_count, communicator
    )
    lbfgs = None
    if is_linear_fit:
        tolerance = _compute_tolerance(
            settings, data, layout.size - sizes[-1] * (not settings.intercept), intercept_fit.objective
        )
        used_count = np.count_nonzero(data.statistics.density) if isinstance(data.train.features, Csr) else sizes[0]
        is_float64 = settings.precision == "float64"
        lbfgs = LbfgsConfig(tolerance, intercept_fit, settings.intercept, (int(used_count) + 1) * sizes[1], is_float64)
    memory_bytes = estimate_memory(data, layout, sgd, lbfgs)
    require_memory(memory_bytes, description, MEMORY_HINT, communicator)
    return TrainingPlan(
        requested, settings, sizes, layout, penalty, scaling, center, sgd, lbfgs, not is_pure, intercept_fit,
        is_incremental, memory_bytes,
    )  # fmt: skip
