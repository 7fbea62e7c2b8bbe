"""Class predictions at a probability threshold."""

import numpy as np

from mpisgd.errors import InputError, format_option
from mpisgd.model import Model


def check_threshold(model: Model, threshold: float | None) -> None:
    if threshold is None:
        return
    if not 0 <= threshold <= 1:
        raise InputError(f"{format_option('threshold')} must be a probability in [0, 1], got {threshold}")
    if not (model.has_probabilities and len(model.classes) == 2):
        classes = "" if model.classes is None else f" and {len(model.classes):,} classes"
        raise InputError(
            f"{format_option('threshold')} needs two classes and {format_option('loss', 'logistic')}, "
            f"but the model has {format_option('loss', model.loss)}{classes}"
        )


def predict_classes(model: Model, scores: np.ndarray, threshold: float | None) -> np.ndarray:
    """Return class indices (rows,): with a `threshold`, 1 where the probability of class 1 is at least that."""
    if threshold is None:
        return model.predict_from_scores(scores)
    return (model.compute_probabilities(scores)[:, 1] >= threshold).astype(np.intp)
