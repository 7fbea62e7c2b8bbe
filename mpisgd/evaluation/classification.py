"""Classification metrics that need a second pass over the rows. Results are independent of the rank count."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from mpisgd.runtime.communicator import Communicator

MAX_CONFUSION_CLASS_COUNT = 1000
_RECORD = np.dtype([("score", np.float64), ("weight", np.float64), ("target", np.int32), ("prediction", np.int32)])


class PredictionSpool:
    """This rank's scored rows, buffered in `file` and read back `block_size` rows at a time."""

    def __init__(self, file: IO[bytes], block_size: int = 2**20) -> None:
        self._file, self.block_size = file, block_size
        self.row_count, self._max_weight = 0, 0.0

    def add(self, scores: np.ndarray, targets: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> None:
        """All arguments are (rows,). `targets` and `predictions` are class indices; a target of -1 is no class."""
        records = np.empty(len(scores), _RECORD)
        records["score"], records["weight"] = scores, weights
        records["target"], records["prediction"] = targets, predictions
        self._file.write(records.tobytes())
        self.row_count += len(records)
        self._max_weight = weights.max(initial=self._max_weight)

    def read_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        self._file.seek(0)
        for start in range(0, self.row_count, self.block_size):
            yield start, np.frombuffer(self._file.read(self.block_size * _RECORD.itemsize), _RECORD)

    def compute_weight_exponent(self, communicator: Communicator) -> int:
        """Return e such that float64 adds the integers rint(weight * 2**e) exactly, in any order. Collective."""
        row_counts, max_weights = zip(*communicator.allgather((self.row_count, self._max_weight)), strict=True)
        return int(52 - sum(row_counts).bit_length() - np.frexp(max(max_weights))[1])


def _divide(numerator: Any, denominator: Any) -> float:
    return float(numerator / denominator) if denominator else np.nan


def compute_ranking_metrics(spool: PredictionSpool, communicator: Communicator) -> dict[str, float]:
    """Return the ROC AUC (a tie counts half) and the average precision of class 1. Collective.

    The thresholds are the scores of `spool.block_size` sampled rows, so both are exact up to that many rows.
    With more rows, those between the same two thresholds count as tied.
    """
    indices = communicator.compute_row_range(spool.row_count).sample_indices(spool.block_size)
    exponent, sample = spool.compute_weight_exponent(communicator), [np.empty(0)]
    with communicator.propagate_errors():
        for start, block in spool.read_blocks():
            sample.append(block["score"][indices[(indices >= start) & (indices < start + len(block))] - start])
    thresholds = np.unique(np.concatenate(communicator.allgather(np.concatenate(sample))))
    histogram = np.zeros(2 * (2 * len(thresholds) + 1))  # per class, for each threshold and each interval
    with communicator.propagate_errors():
        for _, block in spool.read_blocks():
            order = np.argsort(block["score"])  # sorted queries keep the binary search in the cache
            scores = block["score"][order]
            bins = np.searchsorted(thresholds, scores, "left") + np.searchsorted(thresholds, scores, "right")
            weights = np.rint(np.ldexp(block["weight"][order], exponent))
            histogram += np.bincount(2 * bins + (block["target"][order] == 1), weights, len(histogram))
    negative, positive = communicator.allreduce_sum(histogram).reshape(-1, 2).T
    precisions = positive[::-1].cumsum() / np.maximum((negative + positive)[::-1].cumsum(), 1)
    return {
        "auc": _divide((positive * (negative.cumsum() - negative / 2)).sum(), negative.sum() * positive.sum()),
        "average_precision": _divide((positive[::-1] * precisions).sum(), positive.sum()),
    }


def compute_confusion_metrics(
    spool: PredictionSpool, class_count: int, communicator: Communicator
) -> tuple[dict[str, float], np.ndarray, np.ndarray | None]:
    """Return precision, recall and F1; each class's total weight; and the confusion matrix. Collective.

    With two classes the metrics are those of class 1. Otherwise they are means over the classes that occur or are
    predicted, in which 0/0 is 0. The matrix (true, predicted) is None for over MAX_CONFUSION_CLASS_COUNT classes.
    """
    exponent, totals = spool.compute_weight_exponent(communicator), np.zeros((3, class_count))
    cells = np.zeros(class_count**2 if class_count <= MAX_CONFUSION_CLASS_COUNT else 0)
    with communicator.propagate_errors():
        for _, block in spool.read_blocks():
            weights, predictions = np.rint(np.ldexp(block["weight"], exponent)), block["prediction"]
            targets, known_weights = block["target"].clip(min=0), weights * (block["target"] >= 0)
            totals[0] += np.bincount(targets, known_weights * (targets == predictions), class_count)
            totals[1] += np.bincount(targets, known_weights, class_count)
            totals[2] += np.bincount(predictions, weights, class_count)
            if len(cells):
                cells += np.bincount(targets * class_count + predictions, known_weights, len(cells))
    correct, actual, predicted = communicator.allreduce_sum(totals)
    metrics, is_present = {}, actual + predicted > 0
    for name, total in {"precision": predicted, "recall": actual, "f1": (actual + predicted) / 2}.items():
        macro_average = _divide((correct / np.maximum(total, 0.5)).sum(), is_present.sum())
        metrics[name] = _divide(correct[1], total[1]) if class_count == 2 else macro_average
    matrix = np.ldexp(communicator.allreduce_sum(cells), -exponent).reshape(class_count, -1) if len(cells) else None
    return metrics, actual, matrix
