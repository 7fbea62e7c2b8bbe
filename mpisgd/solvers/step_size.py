"""SGD's coordinates and learning rate from the curvature, for optimizers that are linear in the gradient.

docs/algorithm.md derives the rules. They use a sample of the rows at the current weights.
"""

import math
from typing import NamedTuple

import numpy as np

from mpisgd.data.dataset import gather_centered
from mpisgd.losses import LOG_LINK, evaluate_loss
from mpisgd.objectives.layer_factory import compute_linear_scores
from mpisgd.objectives.linear import LinearObjective
from mpisgd.parameters.step_kernel import LowRankPreconditioner
from mpisgd.runtime.reproducible_sum import sum_columns
from mpisgd.solvers.spectrum import MAX_FULL_SPECTRUM_SIZE, SubsampledHessian

_MAX_SAMPLE_SIZE, _MAX_SAMPLE_ENTRIES = 4096, 2**21
_MAX_PRECONDITIONER_RANK = 64


class StepGeometry(NamedTuple):
    """The Hessian H in the optimizer's coordinates, where the bias is one more feature, after the preconditioner."""

    coordinate_scale: np.ndarray  # (features + 1,): a weight per unit of its coordinate
    preconditioner: LowRankPreconditioner | None
    max_eigenvalue: float
    mean_eigenvalue: float
    leverage: float  # how far the rows that carry the curvature move their own derivative, at rate 1 and batch size 1


class _RowCurvatures(NamedTuple):
    rows: np.ndarray  # of the shard
    sample_size: int
    values: np.ndarray  # h of each row, times its sample weight
    mean: float
    effective: float  # mean(h**2) / mean(h): the h of the rows that carry the curvature
    max_weight: float  # of all rows


def _sample_curvatures(objective: LinearObjective, weights: np.ndarray, sample_size: int) -> _RowCurvatures:
    communicator, dataset = objective.communicator, objective.dataset
    sample = dataset.sample_rows(sample_size, communicator)
    rows, sample_size = sample.list_rows(), sample.global_row_count
    feature_weights, raw_bias = objective.split_raw_weights(weights)
    scores = np.tile(raw_bias, (len(rows), 1))
    if feature_weights.any():
        scores += compute_linear_scores(dataset.features, feature_weights, rows)
    _, gradients, curvatures = evaluate_loss(objective.loss, dataset.add_offsets(scores, rows), dataset.targets[rows])
    # A row with a large derivative is heading for scores where its curvature is larger than it is now.
    values = np.maximum(curvatures, abs(gradients) / 4).max(axis=1) * dataset.get_sample_weights(rows)
    values += 0.25 / sample_size
    mean, mean_square = sum_columns(np.column_stack([values, values**2]), sample_size, communicator) / sample_size
    # The sample may lack the heaviest row and, where the curvature follows the prediction, the largest target.
    max_target = dataset.targets.max(initial=0) if objective.loss.link is LOG_LINK else 0
    maxima = communicator.allreduce_max(np.array([dataset.sample_weights.max(initial=1), max_target], np.float64))
    if maxima[1]:  # replace the target by the curvature where it is predicted exactly
        maxima[1] = evaluate_loss(objective.loss, np.full((1, 1), math.log(maxima[1])), maxima[1:])[2].item()
    effective = max(mean_square / mean, max(mean, maxima[1]) * maxima[0] / 4)
    return _RowCurvatures(rows, sample_size, values, mean, effective, maxima[0])


def _sample_hessian(
    objective: LinearObjective, rows: np.ndarray, row_factors: np.ndarray, coordinate_scale: np.ndarray
) -> SubsampledHessian:
    z = gather_centered(objective.dataset.features, rows, objective.center, np.ones((len(rows), len(coordinate_scale))))
    z *= coordinate_scale
    z *= row_factors[:, None]
    return SubsampledHessian(z, sum(objective.communicator.allgather(len(rows))), objective.communicator)


def _invert_root(values: np.ndarray) -> np.ndarray:
    """Return 1 / sqrt(values), or zero where float32 could not hold it."""
    return np.divide(1, np.sqrt(values), out=np.zeros(len(values)), where=values > 1e-60)


def _is_uncorrelated(objective: LinearObjective, moments: np.ndarray) -> bool:
    """Return whether many features are so nearly uncorrelated that there are no leading eigenvalues to find."""
    size = len(moments)
    if size <= MAX_FULL_SPECTRUM_SIZE or objective.dataset.global_row_count < 8 * size:
        return False
    rows = objective.dataset.sample_rows(
        min(256, max(64, _MAX_SAMPLE_ENTRIES // size)), objective.communicator
    ).list_rows()
    hessian = _sample_hessian(objective, rows, np.ones(len(rows)), _invert_root(moments))
    return hessian.estimate_squared_norm() < 1.35 * int(np.count_nonzero(moments))


def measure_geometry(
    objective: LinearObjective,
    weights: np.ndarray,
    coordinate_scale: np.ndarray,
    batch_size: int,
    max_period: np.ndarray | None,
    whitens: bool,
    preconditions: bool,
) -> StepGeometry:
    """Return the geometry in the coordinates `coordinate_scale` (features + 1,), where zero freezes (collective).

    max_period: each feature's update period, for wide sparse rows, where only bounds on H are affordable.
    whitens: rescale the coordinates so that H has a unit diagonal.
    preconditions: also lower the leading eigenvalues to the level of the others.
    """
    statistics, penalty, size = objective.statistics, objective.penalty, len(coordinate_scale)
    moments = np.append(objective.estimate_second_moments(objective.center), 1.0)
    is_uncorrelated = max_period is None and _is_uncorrelated(objective, moments)
    sample_size = min(_MAX_SAMPLE_SIZE, max(512, 32 * size), max(objective.dataset.global_row_count // 16, 512))
    if max_period is None:
        sample_size = min(sample_size, max(64, _MAX_SAMPLE_ENTRIES // size))
    curvatures = _sample_curvatures(objective, weights, sample_size)
    # A feature's few large values must not overshoot in the batches that hold them, which a sample may lack.
    outlier_squares = np.maximum((statistics.max_abs - abs(objective.center)) ** 2 - 36 * moments[:-1], 0)
    diagonal = penalty.l2 * penalty.feature_scale**2 * (1 if max_period is None else max_period)
    outlier_curvature = curvatures.effective
    if whitens and objective.loss.has_bounded_gradient:  # an overshoot cannot feed itself, so a typical row counts
        outlier_curvature = curvatures.mean * max(curvatures.max_weight / 4, 1)
    diagonal = np.append(diagonal + outlier_curvature * outlier_squares / batch_size, 0)
    if whitens:
        coordinate_scale = _invert_root(curvatures.mean * moments + diagonal) * (coordinate_scale * moments > 0)
    data_diagonal, diagonal = curvatures.mean * moments * coordinate_scale**2, diagonal * coordinate_scale**2
    trace, direction_count = (
        float(data_diagonal.sum()),
        min(int(np.count_nonzero(coordinate_scale)), objective.dataset.global_row_count),
    )
    mean_eigenvalue = max(trace, 1e-30) / max(direction_count, 1)
    leverage = trace * curvatures.effective / curvatures.mean
    if max_period is not None:  # the trace bounds the largest eigenvalue
        return StepGeometry(coordinate_scale, None, leverage + diagonal.max(), mean_eigenvalue, leverage)
    if is_uncorrelated:
        return StepGeometry(coordinate_scale, None, (data_diagonal + diagonal).max(), mean_eigenvalue, leverage)

    hessian = _sample_hessian(objective, curvatures.rows, np.sqrt(curvatures.values), coordinate_scale)
    # A frozen coordinate, or one that the sample lacks, must not count as a flat direction.
    diagonal += np.where(coordinate_scale > 0, data_diagonal * size / curvatures.sample_size / 8, float(whitens))
    values, vectors = hessian.compute_eigenpairs(diagonal, _MAX_PRECONDITIONER_RANK if preconditions else 4)
    ceiling = max(values[-1], 1e-6 * values[0]) if preconditions else max(values[0], 1e-30)
    ceiling = float(values[values < 2 * ceiling].max(initial=ceiling))  # these are not worth a direction each
    vectors, shrinkage = vectors[:, values > ceiling], 1 - ceiling / values[values > ceiling]
    # `cumsum` adds in one order, where `sum` selects its order by the array's shape.
    removed = np.cumsum(hessian.project_rows(vectors) ** 2 * shrinkage, axis=1)[:, -1] if len(shrinkage) else 0
    leverages = np.maximum(hessian.squared_norms - removed, 1e-30)
    trace = hessian.compute_mean(leverages)
    max_leverage = objective.communicator.allreduce_max(np.array([leverages.max(initial=0)]))[0]
    leverage = max(hessian.compute_mean(leverages**2) / trace, max_leverage / 4)
    if not objective.loss.has_bounded_gradient:  # an overshoot would then feed itself
        leverage = (2 if objective.loss.is_quadratic else 6) * max(
            leverage, trace * curvatures.effective / curvatures.mean
        )
    preconditioner = LowRankPreconditioner(np.ascontiguousarray(vectors.T), shrinkage)
    return StepGeometry(coordinate_scale, preconditioner, ceiling, trace / max(direction_count, 1), leverage)


def select_learning_rate(
    geometry: StepGeometry, momentum: float, batch_size: int, step_count: int, epoch_count: float, decays: bool
) -> tuple[float, float]:
    """Return the peak learning rate, and the `inverse_time_decay` of the automatic schedule if it `decays`."""
    amplification = 1 / (1 - momentum)  # of a constant gradient
    stable_rate = 1 / (geometry.max_eigenvalue / math.sqrt(amplification) + geometry.leverage / batch_size)
    # The rate c / (eigenvalue * step) averages the batches efficiently. More epochs afford a larger c.
    late_rate = min(stable_rate, 4 * max(epoch_count, 1) ** 1.5 / (geometry.mean_eigenvalue * step_count))
    peak_rate = max(late_rate, stable_rate / 2) if decays else late_rate
    return peak_rate / amplification, peak_rate / late_rate - 1
