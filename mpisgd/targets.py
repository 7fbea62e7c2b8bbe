"""From labels as they were read to what a loss takes: class indices, or scaled numbers, and sample weights."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.data.shard import Labels, Shard
from mpisgd.errors import InputError, format_option
from mpisgd.losses import LOG_LINK, LOSSES, Loss
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.reproducible_sum import quantize_columns, sum_exactly
from mpisgd.runtime.threads import apply_to_tiles

MAX_CLASS_COUNT = 50_000
_MAX_TARGET = 1e25
_TILE_SIZE = 2**15  # rows
_MAX_UNCENTERED_RATIO = 256  # of an unscaled target's median to its spread: float32 then resolves 16 bits of the spread
_MAX_OFFSET = 80  # on a logarithmic scale
_MIN_QUANTITY_VALUE_COUNT = 1000  # distinct integers, from which they may be taken for quantities


@dataclass(frozen=True)
class TargetTransform:
    """How labels become targets. A scaled number is (y - center) / scale."""

    loss: str
    classes: np.ndarray | None = None  # sorted numbers or text
    class_names: list[str] = field(default_factory=list)  # as written in the input
    center: float = 0.0
    scale: float = 1.0

    @property
    def output_count(self) -> int:
        return 1 if self.classes is None or len(self.classes) == 2 else len(self.classes)

    def find_class_indices(self, labels: Labels) -> np.ndarray:
        """Return each label's index in `classes`, or -1. A number and a text match if they are written alike."""
        classes, values = self.classes, labels.values
        assert classes is not None
        if labels.names is None and classes.dtype.kind != "U":
            if len(classes) == 2:
                return (2 * (values == classes[1]).view(np.int8) - 1) + (values == classes[0]).view(np.int8)
            indices = np.minimum(np.searchsorted(classes, values), len(classes) - 1)
            return np.where(classes[indices] == values, indices, -1)
        names = labels.names
        if names is None:
            numbers, values = np.unique(values, return_inverse=True)
            names = [_format_number(number) for number in numbers.tolist()]
        index_by_name = {name: index for index, name in enumerate(self.class_names)}
        return np.array([index_by_name.get(name, -1) for name in names], np.int32)[values]

    def encode_offsets(self, shard: Shard) -> np.ndarray | None:
        """Return the float32 offsets to add to the scores. A residual-based loss has them in its targets instead."""
        if shard.offsets is None:
            return None
        loss = LOSSES[self.loss]
        if "exposure" in shard.encoding["offsets"] and loss.link is not LOG_LINK:
            names = ", ".join(name for name, other in LOSSES.items() if other.link is LOG_LINK)
            raise InputError(f"{format_option('exposure')} needs a loss with a log link ({names}), not {self.loss}")
        if self.output_count > 1:
            raise InputError(
                f"{format_option('offset')} needs one score per row, and there are {self.output_count} classes"
            )
        limit = _MAX_TARGET if loss.is_residual_based else _MAX_OFFSET
        for row in np.flatnonzero(abs(shard.offsets) > limit)[:1]:
            hint = f" It is a logarithm: give a multiplier as {format_option('exposure')}." * (loss.link is LOG_LINK)
            raise InputError(
                f"{shard.source}: row {shard.row_range.start + row + 1} has the offset {shard.offsets[row]:g}, and "
                f"{format_option('loss', self.loss)} takes offsets from {-limit:g} to {limit:g}.{hint}"
            )
        return None if loss.is_residual_based else shard.offsets.astype(np.float32)

    def encode_targets(self, shard: Shard, thread_count: int = 1) -> np.ndarray:
        """Return the float32 targets of this rank's labels."""
        labels, row_range, source = shard.labels, shard.row_range, shard.source
        assert labels
        if self.classes is not None:
            indices = self.find_class_indices(labels)
            if indices.min(initial=0) < 0:
                row = int(indices.argmin())
                label = labels.values[row].item() if labels.names is None else labels.names[labels.values[row]]
                raise InputError(
                    f"{source}: row {row_range.start + row + 1} has the label {label!r}, "
                    f"which is not among the model's classes {self.classes[:10].tolist()}"
                )
            return indices.astype(np.float32)
        _require_numbers(labels, self.loss, source)
        min_target = max(LOSSES[self.loss].min_target, -_MAX_TARGET)
        if len(labels.values) and not min_target <= labels.values.min() <= labels.values.max() <= _MAX_TARGET:
            row = int(np.argmax((labels.values < min_target) | (labels.values > _MAX_TARGET)))
            hint = f". {format_option('loss', 'tweedie')} also takes zeros." * int(labels.values[row] == 0)
            raise InputError(
                f"{source}: row {row_range.start + row + 1} has the target {labels.values[row]:g}, and "
                f"{format_option('loss', self.loss)} takes targets from {min_target:g} to {_MAX_TARGET:g}{hint}"
            )
        values, targets = _subtract_offsets(shard, LOSSES[self.loss]), np.empty(len(labels.values), np.float32)

        def scale_tile(tile: slice) -> None:
            centered = np.subtract(values[tile], self.center, dtype=np.float64)
            np.divide(centered, self.scale, out=targets[tile], casting="same_kind")

        apply_to_tiles(scale_tile, len(values), _TILE_SIZE, thread_count)
        return targets


def _subtract_offsets(shard: Shard, loss: Loss) -> np.ndarray:
    assert shard.labels
    has_offsets = shard.offsets is not None and loss.is_residual_based
    return shard.labels.values - shard.offsets if has_offsets else shard.labels.values


def _format_number(label: object) -> str:
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def _require_numbers(labels: Labels, loss: str, source: str) -> None:
    if labels.names is not None:
        raise InputError(
            f"{source}: {format_option('loss', loss)} needs numbers, but the target holds text: {labels.names[:5]}"
        )


def _find_distinct_labels(labels: Labels, limit: int, communicator: Communicator) -> np.ndarray:
    """Return the sorted distinct labels of all ranks. If there are over `limit`, some of them, still over it."""
    values = labels.values
    distinct = np.unique([values.min(), values.max()]) if len(values) else values[:0]
    if sum(np.count_nonzero(values == value) for value in distinct) < len(values):  # two classes need no sort
        distinct = np.unique(values[: 4 * limit])
        distinct = distinct if len(distinct) > limit else np.unique(values)
    distinct = np.unique(np.concatenate([part for part in communicator.allgather(distinct[: limit + 1]) if len(part)]))
    return distinct if labels.names is None else np.array(labels.names)[distinct]


def _has_fractions(values: np.ndarray, communicator: Communicator) -> bool:
    return any(communicator.allgather(values.dtype.kind == "f" and bool((values != np.rint(values)).any())))


def _infer_loss(labels: Labels, source: str, communicator: Communicator) -> str:
    values = labels.values
    if labels.names is not None or len(_find_distinct_labels(labels, 2, communicator)) <= 2:
        return "logistic"
    if _has_fractions(values, communicator):
        return "squared"
    extremes = [float(values.max()), -float(values.min())] if len(values) else [-np.inf] * 2
    is_spread = communicator.allreduce_max(np.array(extremes)).sum() > 100 * _MIN_QUANTITY_VALUE_COUNT
    distinct_count = len(_find_distinct_labels(labels, _MIN_QUANTITY_VALUE_COUNT, communicator))
    if is_spread and distinct_count > _MIN_QUANTITY_VALUE_COUNT:  # such as prices
        return "squared"
    raise InputError(
        f"{source}: the labels are integers with more than two values, so they could be classes or quantities. Give "
        f"{format_option('loss', 'logistic')} to classify, or {format_option('loss', 'squared')} to predict a number."
    )


def make_class_transform(loss: str, classes: np.ndarray, labels: Labels, source: str) -> TargetTransform:
    """Return the transform for these sorted, distinct `classes`."""
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(
            f"{source}: the target has over {MAX_CLASS_COUNT:,} values, the maximum number of classes. "
            f"To predict a number, use {format_option('loss', 'squared')}."
        )
    names = [labels.original_text.get(label) or _format_number(label) for label in classes.tolist()]
    if len(classes) < 2:
        raise InputError(f"{source}: every row has the label {names[0]}: that is one class, and a classifier needs two")
    return TargetTransform(loss, classes, names)


def _fit_center_and_scale(
    values: np.ndarray, loss: Loss, row_range: RowRange, communicator: Communicator
) -> tuple[float, float]:
    row_count = row_range.global_row_count
    if loss.target_scaling == "robust":
        sample = np.concatenate(communicator.allgather(values[row_range.sample_indices(2**16)]))
        center = float(np.median(sample))
        # 1.4826 makes it the standard deviation of normal data. It is zero if over half the targets are equal.
        scale = 1.4826 * float(np.median(abs(sample - center)))
        return center, scale or sum_exactly(abs(values - center), communicator) / row_count
    center = sum_exactly(values, communicator) / row_count
    values -= center
    return center, (sum_exactly(np.square(values, out=values), communicator) / row_count) ** 0.5


def _select_unscaled_center(values: np.ndarray, row_range: RowRange, communicator: Communicator) -> float:
    """Return a sample's median if float32 would lose the variation around it, or else zero. An intercept absorbs it."""
    sample = np.sort(np.concatenate(communicator.allgather(values[row_range.sample_indices(256)])))
    low, median, high = sample[len(sample) * np.array([1, 5, 9]) // 10].astype(np.float64).tolist()
    return median if _MAX_UNCENTERED_RATIO * (high - low) < abs(median) <= _MAX_TARGET else 0.0


def fit_target_transform(
    shard: Shard, loss_name: str | None, is_scaled: bool, is_centered: bool, communicator: Communicator
) -> TargetTransform:
    """Resolve the loss, and the classes or the target's scale, from all ranks' labels (collective)."""
    labels, source = shard.labels, shard.source
    assert labels
    if not loss_name and "exposure" in shard.encoding.get("offsets", ()):
        loss_name = "poisson"
    loss = LOSSES[loss_name or _infer_loss(labels, source, communicator)]
    if loss.is_classification:
        classes = _find_distinct_labels(labels, MAX_CLASS_COUNT, communicator)
        if len(classes) > 2 and _has_fractions(labels.values, communicator):
            raise InputError(
                f"{source}: the target is continuous, and {format_option('loss', loss.name)} needs classes. "
                f"To predict a number, use {format_option('loss', 'squared')}."
            )
        return make_class_transform(loss.name, classes, labels, source)
    _require_numbers(labels, loss.name, source)
    if loss.target_scaling == "none" or not (is_scaled or is_centered):
        return TargetTransform(loss.name)
    values = _subtract_offsets(shard, loss)
    if not is_scaled:
        return TargetTransform(loss.name, center=_select_unscaled_center(values, shard.row_range, communicator))
    values = np.clip(values, -_MAX_TARGET, _MAX_TARGET, dtype=np.float64)
    center, scale = _fit_center_and_scale(values, loss, shard.row_range, communicator)
    return TargetTransform(loss.name, center=center * is_centered, scale=scale if scale > 1e-12 * abs(center) else 1.0)


class SampleWeighting(NamedTuple):
    """A row's weight in the objective is its sample weight, times its class's factor, divided by `divisor`."""

    balancing_factors: np.ndarray | None = None  # by class, for class_weight="balanced"
    divisor: float = 1.0


def sum_class_weights(
    targets: np.ndarray, weights: np.ndarray, class_count: int, global_row_count: int, communicator: Communicator
) -> np.ndarray:
    """Return each class's total weight over all ranks. Empty `weights` count the rows (collective)."""
    sums: np.ndarray
    if any(communicator.allgather(len(weights) > 0)):
        quantized = quantize_columns(weights.astype(np.float64), global_row_count, communicator)
        sums = np.bincount(targets.astype(np.intp), quantized, class_count)
    elif class_count == 2:
        sums = np.array([len(targets), 0]) + np.array([-1, 1]) * np.count_nonzero(targets != 0)
    else:
        sums = np.bincount(targets.astype(np.intp), minlength=class_count)
    return communicator.allreduce_sum(sums.astype(np.float64))


def _get_class_factors(class_weight: dict, classes: np.ndarray) -> np.ndarray:
    """Keys that are not among `classes` are allowed, since a fold or a part of the data may lack a class."""
    labels = classes.tolist()
    factors = np.array([class_weight.get(label, 1.0) for label in labels], float)
    if (class_weight and class_weight.keys().isdisjoint(labels)) or not ((factors >= 0) & np.isfinite(factors)).all():
        raise InputError(f"class_weight must map some of the classes {labels[:10]} to non-negative weights")
    return factors


def compute_sample_weights(
    shard: Shard,
    targets: np.ndarray,
    class_weight: str | dict | None,
    transform: TargetTransform,
    previous: SampleWeighting | None,
    communicator: Communicator,
) -> tuple[np.ndarray, SampleWeighting]:
    """Return float32 weights, which are empty if all are 1, and their weighting (collective).

    Their global mean is 1, unless `previous` gives the weighting of an earlier part of the data.
    """
    given, row_count = shard.sample_weights, shard.row_range.global_row_count
    balancing_factors, divisor = previous or SampleWeighting()
    if class_weight is None and divisor == 1 and not any(communicator.allgather(given is not None)):
        return np.empty(0, np.float32), SampleWeighting()
    weights = np.ones(len(targets)) if given is None else given.astype(np.float64)
    if class_weight is not None:
        if transform.classes is None:
            raise InputError(
                f"{format_option('class_weight')} needs classes, and {format_option('loss', transform.loss)} has none"
            )
        if isinstance(class_weight, dict):
            factors = _get_class_factors(class_weight, transform.classes)
        elif (factors := balancing_factors) is None:  # type: ignore[assignment]
            sums = sum_class_weights(targets, weights, len(transform.classes), row_count, communicator)
            factors = balancing_factors = 1 / np.where(sums > 0, sums, max(sums.max(), 1))
        weights *= factors[targets.astype(np.intp)]
    if previous is None and not 0 < (divisor := sum_exactly(weights, communicator) / row_count) < np.inf:
        raise InputError(f"the mean sample weight must be finite and above zero, got {divisor}")
    return (weights / divisor).astype(np.float32), SampleWeighting(balancing_factors, divisor)


def require_two_weighted_classes(dataset: Dataset, transform: TargetTransform, communicator: Communicator) -> None:
    """With only one class of positive weight, the intercept would be unbounded (collective)."""
    if transform.classes is None or not any(communicator.allgather(len(dataset.sample_weights) > 0)):
        return
    indices = dataset.targets[dataset.sample_weights > 0].astype(np.intp)
    if np.count_nonzero(communicator.allreduce_sum(np.bincount(indices, minlength=len(transform.classes)))) < 2:
        raise InputError("the weights leave only one class above zero, and a classifier needs two")
