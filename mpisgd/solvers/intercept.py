"""The intercept-only model: where training starts, and the baseline of the convergence tolerance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.losses import Loss, evaluate_loss
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.reproducible_sum import sum_columns
from mpisgd.runtime.threads import apply_to_tiles
from mpisgd.targets import sum_class_weights

_TILE_SIZE = 2**15  # scores evaluated at once, which stay in the cache
_MAX_STEPS = 40


class InterceptFit(NamedTuple):
    scores: np.ndarray  # (outputs,)
    objective: float  # the best with all feature weights zero, or a close lower bound


def _get_rows(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets and the sample weights, which may be empty."""
    rows = slice(None) if dataset.subset is None else dataset.subset
    return dataset.targets[rows], dataset.sample_weights[rows] if len(dataset.sample_weights) else np.empty(0)


def _fit_classes(
    dataset: Dataset, loss: Loss, output_count: int, has_intercept: bool, communicator: Communicator
) -> InterceptFit:
    assert loss.fit_class_scores
    class_count, row_count = max(output_count, 2), dataset.global_row_count
    fractions = sum_class_weights(*_get_rows(dataset), class_count, row_count, communicator)
    fractions /= fractions.sum() or 1
    # The scores that training starts from count half a row of every class, so that those of absent ones are finite.
    exact, smoothed = (
        loss.fit_class_scores((fractions + prior) / (1 + prior * class_count))[-output_count:] * has_intercept
        for prior in (0, 0.5 / row_count)
    )
    objective, step = 0.0, _TILE_SIZE // output_count + 1
    for start in range(0, class_count, step):
        labels = np.arange(start, min(start + step, class_count))
        objective += (evaluate_loss(loss, np.tile(exact, (len(labels), 1)), labels)[0] * fractions[labels]).sum()
    return InterceptFit(smoothed, float(objective))


def _fit_score(
    dataset: Dataset, loss: Loss, has_intercept: bool, thread_count: int, communicator: Communicator
) -> InterceptFit:
    (targets, weights), row_count = _get_rows(dataset), dataset.global_row_count
    is_weighted = any(communicator.allgather(len(weights) > 0))
    weight_sum = sum_columns(weights, row_count, communicator)[0] if is_weighted else row_count
    offsets = None if dataset.offsets is None else dataset.offsets[dataset.list_rows(), None].astype(np.float64)
    is_mean_optimal = loss.target_scaling != "robust" and offsets is None
    terms = np.empty((len(targets), 1 if is_mean_optimal else 3), order="F")

    def compute_means(terms: np.ndarray) -> np.ndarray:
        if is_weighted:
            terms *= weights[:, None]
        return sum_columns(terms, row_count, communicator) / (weight_sum or 1)

    def evaluate_score(score: float) -> np.ndarray:
        """Return the mean loss and, if they are needed, its two derivatives."""

        def evaluate_tile(tile: slice) -> None:
            scores = np.full((len(targets[tile]), 1), score) if offsets is None else offsets[tile] + score
            for column, result in zip(terms[tile].T, evaluate_loss(loss, scores, targets[tile]), strict=False):
                column[:] = result.ravel()

        apply_to_tiles(evaluate_tile, len(targets), _TILE_SIZE, thread_count)
        return compute_means(terms)

    def gather_sample(values: np.ndarray) -> np.ndarray:
        sample = values[dataset.sample_rows(2**14, communicator).list_rows()]
        return np.concatenate(communicator.allgather(sample))

    if not has_intercept:
        return InterceptFit(np.zeros(1), evaluate_score(0.0)[0])
    if loss.target_scaling == "robust":
        score = float(np.quantile(gather_sample(dataset.targets), 0.5 if loss.is_smooth else loss.parameter))
    else:
        terms[:, 0] = targets
        score = loss.link.to_score(compute_means(terms[:, :1])[0])
    if is_mean_optimal:
        return InterceptFit(np.array([score]), evaluate_score(score)[0])
    if dataset.offsets is not None:
        score -= loss.link.to_score(loss.link.to_prediction(gather_sample(dataset.offsets).astype(np.float64)).mean())
    if loss.is_smooth:
        return _minimize_by_newton(evaluate_score, score, 1 / row_count)
    return _minimize_by_tangents(evaluate_score, score)


def _minimize_by_newton(
    evaluate_score: Callable[[float], np.ndarray], score: float, min_curvature: float
) -> InterceptFit:
    (value, gradient, curvature), step_length = evaluate_score(score), 1.0
    for _ in range(_MAX_STEPS):
        step = step_length * gradient / max(curvature, min_curvature)
        if gradient * step <= 1e-9 * value:
            break
        trial = evaluate_score(score - step)
        if trial[0] < value:
            score, step_length, (value, gradient, curvature) = score - step, 1.0, trial
        else:
            step_length /= 4
    return InterceptFit(np.array([score]), value - gradient * step)


def _minimize_by_tangents(evaluate_score: Callable[[float], np.ndarray], score: float) -> InterceptFit:
    """Bracket the minimum of a piecewise linear function. The tangents at the ends then meet below it."""
    ends: dict[bool, tuple[float, float, float]] = {}  # by whether the slope is positive
    best, lower_bound = (np.inf, score), 0.0
    for step_index in range(_MAX_STEPS):
        value, slope, _ = evaluate_score(score).tolist()
        best, ends[slope > 0] = min(best, (value, score)), (score, value, slope)
        if not slope:
            lower_bound = value
        elif len(ends) == 1:
            score -= np.sign(slope) * 0.02 * 8**step_index * best[0]
        else:
            (left, left_value, left_slope), (right, right_value, right_slope) = ends[False], ends[True]
            score = left + (left_value - right_value + right_slope * (right - left)) / (right_slope - left_slope)
            lower_bound = left_value + left_slope * (score - left)
        if best[0] - lower_bound <= 1e-5 * best[0]:
            break
    return InterceptFit(np.array([best[1]]), lower_bound)


def fit_intercept_only(
    dataset: Dataset, loss: Loss, output_count: int, has_intercept: bool, thread_count: int, communicator: Communicator
) -> InterceptFit:
    """Return the best scores that ignore the features, which are zero without an intercept (collective)."""
    if loss.is_classification and dataset.offsets is None:
        return _fit_classes(dataset, loss, output_count, has_intercept, communicator)
    return _fit_score(dataset, loss, has_intercept, thread_count, communicator)
