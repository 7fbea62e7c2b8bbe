"""From a shard to training data: targets, the validation split, statistics and scaling, computed once."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.data.rescaling import restrict_rescaling
from mpisgd.data.scaling import SCALING_VERSION, FeatureScaling, compute_feature_scaling, compute_version_1_scaling
from mpisgd.data.shard import Csr, Labels, Shard
from mpisgd.data.statistics import FeatureStatistics, compute_feature_statistics
from mpisgd.errors import InputError, format_option
from mpisgd.losses import LOSSES
from mpisgd.model import Model
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.memory import require_memory
from mpisgd.runtime.randomness import RandomStream, derive_key, generate_uniform
from mpisgd.runtime.threads import resolve_thread_count
from mpisgd.settings import Settings
from mpisgd.targets import (
    SampleWeighting,
    TargetTransform,
    compute_sample_weights,
    fit_target_transform,
    make_class_transform,
    require_two_weighted_classes,
)

MEMORY_HINT = "Run fewer ranks per host on more hosts, or use fewer features, classes or hidden units."
BYTES_PER_FEATURE = 96  # of the statistics, the scaling and their temporaries


@dataclass(frozen=True)
class TrainingData:
    """One rank's part of the data of a run, with all that is derived from the rows of all ranks."""

    shard: Shard
    train: Dataset
    valid: Dataset | None
    target_transform: TargetTransform
    statistics: FeatureStatistics
    scaling: FeatureScaling
    initial_model: Model | None  # of a warm start
    thread_count: int
    communicator: Communicator
    is_wide: bool = False  # whether the rows are sparse, and have too many features to treat any of them as dense
    weighting: SampleWeighting = SampleWeighting()  # noqa: RUF009
    scaling_version: int = SCALING_VERSION
    valid_shard: Shard | None = None  # unless `valid` is a subset of `shard`


class IncrementalData(NamedTuple):
    """What the first part of the data fixes for the later ones."""

    target_transform: TargetTransform
    weighting: SampleWeighting


def use_version_1_scaling(data: TrainingData, settings: Settings) -> TrainingData:
    """Return `data` for a run that a version 1 checkpoint began."""
    scaling = compute_version_1_scaling(data.statistics, settings.scale, settings.intercept)
    return replace(data, scaling=scaling, scaling_version=1)


def get_valid_fraction(settings: Settings, has_valid_shard: bool) -> float | None:
    if has_valid_shard and settings.valid_fraction:
        raise InputError(f"give validation data or {format_option('valid_fraction')}, not both")
    return settings.valid_fraction or (0.1 if settings.patience and not has_valid_shard else None)


def get_hidden_sizes(settings: Settings, initial_model: Model | None) -> tuple[int, ...]:
    return settings.hidden or (initial_model.hidden if initial_model else ())


def split_validation_rows(
    dataset: Dataset, fraction: float | None, seed: int, communicator: Communicator
) -> tuple[Dataset, Dataset | None]:
    """Return the training and validation rows. A row's side depends on `seed` and its global index (collective)."""
    if not fraction:
        return dataset, None
    row_range = dataset.row_range
    is_valid = generate_uniform(derive_key(seed, RandomStream.HOLDOUT), row_range.start, row_range.row_count) < fraction
    train, valid = (dataset.select_rows(np.flatnonzero(mask), communicator) for mask in (~is_valid, is_valid))
    if not (train.global_row_count and valid.global_row_count):
        raise InputError(f"{dataset.global_row_count} rows are too few to hold out {fraction:.0%} of them")
    return train, valid


def _resolve_target_transform(
    shard: Shard,
    settings: Settings,
    initial_model: Model | None,
    classes: np.ndarray | None,
    scaling_version: int,
    communicator: Communicator,
) -> TargetTransform:
    loss = settings.loss
    if initial_model is not None:
        loss = loss or initial_model.loss
        if LOSSES[loss].is_classification != (initial_model.classes is not None):
            raise InputError(
                f"{format_option('init')}: a model with the loss {initial_model.loss} cannot start one with {loss}"
            )
        if initial_model.classes is not None:
            return replace(initial_model.target_transform, loss=loss)
    if classes is not None and loss:
        return make_class_transform(loss, classes, Labels(classes), shard.source)
    return _fit_target_transform(shard, loss, settings, scaling_version, communicator)


def _fit_target_transform(
    shard: Shard, loss: str | None, settings: Settings, scaling_version: int, communicator: Communicator
) -> TargetTransform:
    is_scaled = settings.scale != "none"
    is_centered = settings.intercept and (is_scaled or scaling_version > 2)
    return fit_target_transform(shard, loss, is_scaled, is_centered, communicator)


def _encode_shard(
    shard: Shard,
    transform: TargetTransform,
    settings: Settings,
    weighting: SampleWeighting | None,
    thread_count: int,
    communicator: Communicator,
) -> tuple[Dataset, SampleWeighting]:
    with communicator.propagate_errors():
        offsets, targets = transform.encode_offsets(shard), transform.encode_targets(shard, thread_count)
    weights, weighting = compute_sample_weights(
        shard, targets, settings.class_weight, transform, weighting, communicator
    )
    return Dataset(shard.features, targets, weights, shard.row_range, offsets=offsets), weighting


def refit_targets(data: TrainingData, settings: Settings) -> TrainingData:
    """Return `data` with the target's scale and the weighting of its training rows alone (collective)."""
    shard, train, transform, communicator = data.shard, data.train, data.target_transform, data.communicator
    assert shard.labels and data.valid
    has_weights = any(communicator.allgather(len(train.sample_weights) > 0))
    if transform.classes is not None and not has_weights:
        return data
    rows = train.list_rows()
    train_shard = replace(
        shard,
        labels=Labels(shard.labels.values[rows]),
        row_range=train.row_range,
        sample_weights=None if shard.sample_weights is None else shard.sample_weights[rows],
        offsets=None if shard.offsets is None else shard.offsets[rows],
    )
    if transform.classes is None:
        transform = _fit_target_transform(train_shard, transform.loss, settings, data.scaling_version, communicator)
    _, weighting = compute_sample_weights(
        train_shard, train.targets[rows], settings.class_weight, transform, None, communicator
    )
    dataset, _ = _encode_shard(shard, transform, settings, weighting, data.thread_count, communicator)
    train, valid = (replace(dataset, row_range=part.row_range, subset=part.subset) for part in (train, data.valid))
    return replace(data, train=train, valid=valid, target_transform=transform, weighting=weighting)


def _measure_rows(rows: Dataset, source: str, min_density: float, data: TrainingData) -> FeatureStatistics:
    return compute_feature_statistics(
        rows.features, rows.row_range, source, lambda density: density > min_density, data.thread_count,
        data.communicator, rows.subset,
    )  # fmt: skip


def measure_features(data: TrainingData, rows: Dataset, settings: Settings) -> TrainingData:
    """Return `data` with the feature statistics of `rows`, and the scaling that follows from them (collective)."""
    min_density = 0.5 if data.is_wide and settings.scale != "standard" else -1  # of features that get their moments
    statistics, encoding = _measure_rows(rows, data.shard.source, min_density, data), data.shard.encoding
    scaling = compute_feature_scaling(
        data.train, statistics, encoding, settings.scale, settings.intercept, data.scaling_version, data.communicator
    )
    return replace(data, statistics=statistics, scaling=scaling)


def prepare_dataset(
    shard: Shard,
    settings: Settings,
    communicator: Communicator,
    *,
    valid_shard: Shard | None = None,
    initial_model: Model | None = None,
    classes: np.ndarray | None = None,
    is_incremental: bool = False,
    previous: IncrementalData | None = None,
    scaling_version: int = SCALING_VERSION,
) -> TrainingData:
    """Encode the targets, split off the validation rows and measure the features (collective).

    classes: all of them, sorted, where `shard` may hold only some.
    is_incremental: whether `shard` is one of several parts of the data, as in `partial_fit`.
    previous: what an earlier part has fixed.
    scaling_version: that of the checkpoint which the run resumes. Version 2 measured the held-out rows too.
    """
    shard = restrict_rescaling(shard, settings.intercept, settings.scale != "none")
    valid_shard = valid_shard and restrict_rescaling(valid_shard, settings.intercept, settings.scale != "none")
    initial_model = initial_model and initial_model.convert_encoding(shard.encoding)
    if previous:
        transform = previous.target_transform
    else:
        transform = _resolve_target_transform(shard, settings, initial_model, classes, scaling_version, communicator)
    thread_count = resolve_thread_count(settings.threads, communicator)
    fraction = get_valid_fraction(settings, valid_shard is not None)
    dataset, weighting = _encode_shard(
        shard, transform, settings, previous and previous.weighting, thread_count, communicator
    )
    train, valid = split_validation_rows(dataset, fraction, settings.seed, communicator)
    if not is_incremental:
        require_two_weighted_classes(train, transform, communicator)
    feature_count = shard.features.shape[1]
    require_memory(BYTES_PER_FEATURE * feature_count, f"{feature_count:,} features", MEMORY_HINT, communicator)
    is_linear = not get_hidden_sizes(settings, initial_model)
    has_many_weights = feature_count > 1024 or (is_linear and feature_count * transform.output_count > 2**13)
    is_wide = isinstance(shard.features, Csr) and has_many_weights
    data = TrainingData(
        shard, train, valid, transform, FeatureStatistics(*np.empty((4, 0))), FeatureScaling(*np.empty((2, 0))),
        initial_model, thread_count, communicator, is_wide, weighting, scaling_version, valid_shard,
    )  # fmt: skip
    if valid and scaling_version > 2:
        _measure_rows(dataset, shard.source, 1, data)  # rejects NaN, in the held-out rows too
        data = data if previous else refit_targets(data, settings)
        return measure_features(data, train, settings)
    data = measure_features(data, dataset, settings)
    if valid_shard is None:
        return data
    valid = _encode_shard(valid_shard, transform, settings, None, thread_count, communicator)[0]
    _measure_rows(valid, valid_shard.source, 1, data)  # rejects NaN
    return replace(data, valid=valid)
