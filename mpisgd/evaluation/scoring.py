"""Evaluation of a model on labelled rows, for `mpisgd evaluate` and the estimators' `score`."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpisgd.data.shard import Labels
from mpisgd.errors import InputError, format_option
from mpisgd.evaluation.classification import PredictionSpool, compute_confusion_metrics, compute_ranking_metrics
from mpisgd.evaluation.metrics import SquaredError, WeightedMean
from mpisgd.evaluation.null_model import OffsetNullLoss
from mpisgd.evaluation.prediction import predict_classes
from mpisgd.losses import IDENTITY_LINK, LOSSES
from mpisgd.model import Model
from mpisgd.runtime.communicator import Communicator

_MAX_LISTED_LABELS = 5


class ScoredChunk(NamedTuple):
    scores: np.ndarray  # (rows, outputs), including the offsets
    labels: Labels | None
    sample_weights: np.ndarray | None
    offsets: np.ndarray | None = None


@dataclass
class Evaluation:
    metrics: dict[str, float]
    confusion_matrix: np.ndarray | None = None  # (true class, predicted class) sums of weights
    warning: str | None = None


class _RegressionMetrics:
    def __init__(self, model: Model, source: str, all_metrics: bool) -> None:
        self._model, self._source, self._center = model, source, model.target_transform.center
        self._definition, self._squared_error = LOSSES[model.loss], SquaredError(self._center)
        self._loss, self._absolute_error, self._target, self._center_loss = (WeightedMean() for _ in range(4))
        # Half a deviance is minimized by the mean. Robust and quantile losses are not.
        is_deviance = self._definition.link is not IDENTITY_LINK or self._definition.target_scaling == "standard"
        self._all_metrics, self._has_deviance = all_metrics, all_metrics and is_deviance

    def _compute_center_losses(self, targets: np.ndarray) -> np.ndarray:
        return self._model.compute_losses(np.full((len(targets), 1), self._center), targets)

    def add(self, scores: np.ndarray, labels: Labels, weights: np.ndarray) -> None:
        if labels.names is not None:
            examples = labels.names[:_MAX_LISTED_LABELS]
            raise InputError(f"{self._source}: the model predicts numbers, but the targets are {examples}")
        targets, predictions = labels.values.astype(np.float64), self._model.predict_from_scores(scores)
        if (targets < (min_target := self._definition.min_target)).any():
            loss = format_option("loss", self._model.loss)
            raise InputError(f"{self._source}: {loss} needs targets of at least {min_target:g}, got {targets.min():g}")
        self._loss.add(self._model.compute_losses(scores, targets), weights)
        self._squared_error.add(predictions, targets, weights)
        if self._all_metrics:
            self._absolute_error.add(abs(predictions - targets), weights)
        if self._has_deviance:
            self._target.add(targets, weights)
            self._center_loss.add(self._compute_center_losses(targets), weights)

    def compute(self, row_count: int, communicator: Communicator) -> Evaluation:
        metrics = {"loss": self._loss.compute(communicator), **self._squared_error.compute(communicator)}
        if self._all_metrics:
            metrics["mae"] = self._absolute_error.compute(communicator)
        if self._has_deviance:
            # A deviance is a Bregman divergence: mean d(y, mean y) = mean d(y, c) - d(mean y, c) for any constant c.
            center_loss = self._center_loss.compute(communicator)
            null_loss = center_loss - float(
                self._compute_center_losses(np.array([self._target.compute(communicator)]))[0]
            )
            metrics["explained_deviance"] = (
                1 - metrics["loss"] / null_loss if null_loss > 1e-13 * center_loss else np.nan
            )
        return Evaluation(metrics)


class _ClassificationMetrics:
    def __init__(self, model: Model, source: str, spool: PredictionSpool | None, threshold: float | None) -> None:
        self._model, self._source, self._spool, self._threshold = model, source, spool, threshold
        self._loss, self._accuracy = WeightedMean(), WeightedMean()
        self._unseen_row_count, self._unseen_labels = 0, set[str]()

    def add(self, scores: np.ndarray, labels: Labels, weights: np.ndarray) -> None:
        targets = self._model.target_transform.find_class_indices(labels)
        for value in np.unique(labels.values[targets < 0]).tolist():
            name = f"{value:.15g}" if labels.names is None else labels.names[value]
            self._unseen_labels = set(sorted({name, *self._unseen_labels})[:_MAX_LISTED_LABELS])
        self._unseen_row_count += int(np.count_nonzero(targets < 0))
        predictions = predict_classes(self._model, scores, self._threshold)
        self._accuracy.add(predictions == targets, weights)
        self._loss.add(self._model.compute_losses(scores, targets.clip(min=0)), weights * (targets >= 0))
        if self._spool:
            self._spool.add(scores[:, 0], targets, predictions, weights)

    def compute(self, row_count: int, communicator: Communicator) -> Evaluation:
        counts, labels = zip(*communicator.allgather((self._unseen_row_count, self._unseen_labels)), strict=True)
        unseen_count, class_names, spool = sum(counts), self._model.class_names, self._spool
        message = (
            f"{self._source}: {unseen_count:,} of {row_count:,} rows have labels that training never saw, such as "
            f"{sorted(set().union(*labels))[:_MAX_LISTED_LABELS]}."
        )
        # Many unseen labels mean that they are written differently; a few are a rare class. AUC admits none.
        if unseen_count and ((spool and len(class_names) == 2) or 2 * unseen_count > row_count):
            listed_classes = f"{class_names[:10]}{'...' * (len(class_names) > 10)}"
            raise InputError(f"{message} The model's classes are {listed_classes}: write the labels the same way.")
        metrics = {"loss": self._loss.compute(communicator), "accuracy": self._accuracy.compute(communicator)}
        evaluation = Evaluation(metrics)
        if spool:
            metrics |= compute_ranking_metrics(spool, communicator) if len(class_names) == 2 else {}
            rates, totals, evaluation.confusion_matrix = compute_confusion_metrics(
                spool, len(class_names), communicator
            )
            metrics |= rates
            if self._model.has_probabilities:
                fractions = totals[totals > 0] / totals.sum()
                null_loss = float(-(fractions * np.log(fractions)).sum())
                metrics["explained_deviance"] = 1 - metrics["loss"] / null_loss if null_loss else np.nan
        if unseen_count:
            metrics["unseen_rows"] = unseen_count
            evaluation.warning = f"{message} They count as misclassified, and are excluded from the loss."
        return evaluation


def evaluate_model(
    model: Model,
    chunks: Iterable[ScoredChunk],
    source: str,
    communicator: Communicator,
    *,
    all_metrics: bool = True,
    threshold: float | None = None,
) -> Evaluation:
    """Compute the metrics over all ranks' `chunks`, which messages call `source`. Collective.

    Without `all_metrics` there are only the loss, and accuracy or RMSE and R², which need no temporary file.
    """
    with tempfile.SpooledTemporaryFile(2**25) as file, tempfile.SpooledTemporaryFile(2**25) as offset_file:
        accumulator: _RegressionMetrics | _ClassificationMetrics = (
            _RegressionMetrics(model, source, all_metrics)
            if model.classes is None
            else _ClassificationMetrics(model, source, PredictionSpool(file) if all_metrics else None, threshold)
        )
        transform, row_count = model.target_transform, 0
        has_offsets = all_metrics and model.encoding.get("offsets") and transform.output_count == 1
        null_loss = OffsetNullLoss(model, offset_file) if has_offsets else None
        with communicator.propagate_errors():
            for scores, labels, weights, offsets in chunks:
                assert labels is not None
                accumulator.add(scores, labels, weights := np.ones(len(scores)) if weights is None else weights)
                if null_loss and offsets is not None:
                    targets = labels.values if model.classes is None else transform.find_class_indices(labels)
                    null_loss.add(offsets, targets, weights)
                row_count += len(scores)
        if not (row_count := sum(communicator.allgather(row_count))):
            raise InputError(f"{source}: holds no rows")
        evaluation = accumulator.compute(row_count, communicator)
        if null_loss and "explained_deviance" in evaluation.metrics:
            evaluation.metrics["explained_deviance"] = 1 - evaluation.metrics["loss"] / null_loss.compute(communicator)
    evaluation.metrics = {"rows": row_count} | evaluation.metrics
    return evaluation
