"""Standard errors of a linear model's weights at the optimum (docs/glm.md).

The covariance is dispersion * H^-1 J H^-1, with H the penalized Hessian of the summed loss. For a likelihood, J is
the expected information, which is also H's unpenalized part. Otherwise J is the sum of the gradients' outer products.
"""

from typing import Any

import numpy as np
lazy import scipy.sparse
lazy from scipy.linalg import lapack, lu_factor, lu_solve
lazy from threadpoolctl import threadpool_limits

from mpisgd.data.dataset import take_rows
from mpisgd.data.encoding.schema import get_column_rescaling
from mpisgd.data.matrices import partition_rows
from mpisgd.data.pipeline import map_ordered
from mpisgd.data.rescaling import Rescaling
from mpisgd.data.shard import Csr
from mpisgd.errors import InputError, format_option
from mpisgd.losses import evaluate_loss
from mpisgd.objectives.layer_factory import compute_linear_scores
from mpisgd.objectives.linear import LinearObjective
from mpisgd.runtime.memory import require_memory
from mpisgd.runtime.reproducible_sum import sum_exactly
from mpisgd.training.plan import TrainingPlan, get_loss
from mpisgd.training.preparation import TrainingData

MAX_WEIGHT_COUNT = 5000
_NULL_PIVOT = 1e-10  # of a matrix with a unit diagonal: below it, a column is a combination of the others
_CHUNK_SIZE = 256  # right-hand sides solved at once. It is fixed, so that the ranks and threads change no bit


def check_standard_errors(plan: TrainingPlan, data: TrainingData) -> None:
    """Raise InputError, before training, if this run cannot have standard errors (collective)."""
    option = format_option("standard_errors")
    if not plan.has_full_batch_stage:
        raise InputError(f"{option} needs a linear model that is trained until it has converged")
    if not get_loss(plan.settings).is_smooth:
        raise InputError(f"{option} needs a smooth loss, and {format_option('loss', plan.settings.loss)} has a kink")
    weight_count = (np.count_nonzero(data.statistics.density) + 1) * plan.layout.output_count
    if weight_count > MAX_WEIGHT_COUNT:
        raise InputError(f"{option} supports up to {MAX_WEIGHT_COUNT:,} weights in use, and there are {weight_count:,}")
    hint = f"Leave out {option}, or run fewer ranks per host."
    require_memory(80 * int(weight_count) ** 2, "the covariance matrix", hint, data.communicator)


class _Design:
    """The training rows z = [1, x[features]]. With an intercept, products are returned for centered features."""

    def __init__(self, objective: LinearObjective, features: np.ndarray, has_intercept: bool) -> None:
        self._dataset, self._communicator, self._features = objective.dataset, objective.communicator, features
        statistics = objective.statistics
        self._max_abs = np.append(1, statistics.max_abs[features])
        self._center = np.append(0, statistics.mean[features]) * has_intercept
        self._row_length = (
            statistics.density.sum() if isinstance(self._dataset.features, Csr) else len(statistics.density)
        )

    def _get_tile(self, rows: np.ndarray, factors: np.ndarray, scale: np.ndarray) -> Any:
        """Return [f_1 z, ..., f_k z] * scale for `factors` (rows, k), as an array or a CSR array."""
        x, ones = take_rows(self._dataset.features, rows), np.ones((len(rows), 1))
        if not isinstance(x, Csr):
            z = np.hstack([ones, x[:, self._features]]) * scale
            return np.hstack([z * factor[:, None] for factor in factors.T])
        x = scipy.sparse.csr_array((x.values, x.indices, x.indptr), x.shape)[:, self._features]
        z = scipy.sparse.hstack([ones, x]) * scale
        return scipy.sparse.hstack([z * factor[:, None] for factor in factors.T], format="csr")

    def compute_gram(self, factors: np.ndarray) -> np.ndarray:
        """Return the sum of kron(f f', z z') over all ranks' rows, for `factors` (rows, k) (collective).

        Each entry is split into two integers, whose products add exactly. One integer, as in the preconditioner, would
        leave too much rounding error to recognize collinear features.
        """
        all_rows, size, count = self._dataset.list_rows(), len(self._max_abs), factors.shape[1]
        bit_count = (53 - self._dataset.global_row_count.bit_length()) // 2
        max_factor = self._communicator.allreduce_max(np.array([abs(factors).max(initial=0)]))[0]
        scale = np.ldexp(1.0, bit_count - np.frexp(self._max_abs * max_factor)[1])
        sums = np.zeros((3, count * size, count * size))
        for start, stop in partition_rows(0, len(all_rows), count * self._row_length):
            tile = self._get_tile(all_rows[start:stop], factors[start:stop], scale)
            high = np.rint(tile)
            low = np.rint((tile - high) * 2.0**bit_count)
            for total, product in zip(sums, (high.T @ high, high.T @ low, low.T @ low), strict=True):
                if isinstance(product, np.ndarray):
                    total += product
                else:  # it has no duplicate entries
                    entries = product.tocoo()
                    total[entries.coords] += entries.data
        high, mixed, low = self._communicator.allreduce_sum(sums)
        gram = (high + (mixed + mixed.T + low * 2.0**-bit_count) * 2.0**-bit_count).reshape(count, size, count, size)
        gram /= scale[:, None, None] * scale
        gram -= gram[..., :1] * self._center
        gram -= gram[:, :1] * self._center[:, None, None]
        return gram.reshape(count * size, -1)

    def compute_block_diagonal(self, factors: np.ndarray) -> np.ndarray:
        """Return `compute_gram` without the blocks between different outputs."""
        size, count = len(self._max_abs), factors.shape[1]
        gram = np.zeros((count, size, count, size))
        for output in range(count):
            gram[output, :, output] = self.compute_gram(factors[:, [output]])
        return gram.reshape(count * size, -1)


def _factorize_semidefinite(matrix: np.ndarray) -> np.ndarray:
    """Return R (size, rank) with R R' = `matrix`."""
    root = np.sqrt(np.maximum(matrix.diagonal(), 0))
    inverse_root = np.divide(1, root, out=np.zeros(len(root)), where=root > 0)
    factorize = lapack.dpstrf  # Cholesky's method with pivoting. It loads SciPy's own BLAS, which is then limited
    with threadpool_limits(1):
        factor, pivots, rank, _ = factorize(matrix * inverse_root * inverse_root[:, None], _NULL_PIVOT, lower=True)
    return root[:, None] * np.tril(factor[:, :rank])[np.argsort(pivots)]


def _compute_variances(hessian: np.ndarray, root: np.ndarray, contrasts: np.ndarray, data: TrainingData) -> np.ndarray:
    """Return the squared row norms of S = hessian^-1 root, followed by those of `contrasts` @ S (collective)."""
    communicator, starts = data.communicator, range(0, root.shape[1], _CHUNK_SIZE)
    sums, own = np.zeros((len(starts), len(root) + len(contrasts))), slice(communicator.rank, None, communicator.size)

    def sum_chunk(start: int) -> np.ndarray:
        solution = lu_solve((factor, pivots.copy()), root[:, start : start + _CHUNK_SIZE], check_finite=False)
        return np.square(np.vstack([solution, contrasts @ solution])).sum(axis=1)

    with threadpool_limits(1):
        factor, pivots = lu_factor(hessian, check_finite=False)
        for row, values in zip(sums[own], map_ordered(sum_chunk, starts[own], data.thread_count), strict=True):
            row[:] = values
    return communicator.allreduce_sum(sums).sum(axis=0)


def compute_standard_errors(
    plan: TrainingPlan, data: TrainingData, objective: LinearObjective, flat_weights: np.ndarray
) -> dict[str, Any]:
    """Return a Model's fields of standard errors, with NaN where a weight is not estimated (collective)."""
    dataset, loss, communicator, has_intercept = data.train, objective.loss, data.communicator, plan.settings.intercept
    weights, raw_bias = objective.split_raw_weights(flat_weights)
    rows, output_count = dataset.list_rows(), len(weights)
    scores = dataset.add_offsets(compute_linear_scores(dataset.features, weights, rows) + raw_bias, rows)
    _, gradients, curvatures = evaluate_loss(loss, scores, dataset.targets[rows])
    row_weights = dataset.get_sample_weights(rows)[:, None] * data.weighting.divisor
    is_likelihood = loss.dispersion is not None and plan.settings.class_weight is None
    if is_likelihood and not loss.is_classification:  # the curvature is linear in the target
        curvatures = evaluate_loss(loss, scores, loss.link.to_prediction(np.ascontiguousarray(scores[:, 0])))[2]

    statistics = objective.statistics
    is_constant = (statistics.density == 1) & (statistics.std == 0) & has_intercept
    is_estimated = (statistics.density > 0) & ~is_constant & ((weights != 0) | (not plan.penalty.l1))
    features = np.flatnonzero(is_estimated.any(axis=0))
    design = _Design(objective, features, has_intercept)
    if output_count > 1 and loss.has_probabilities:  # diag(p) - p p'
        probabilities = evaluate_loss(loss, scores, np.full(len(rows), -1))[1]
        hessian = design.compute_block_diagonal(np.sqrt(row_weights * probabilities))
        hessian -= design.compute_gram(np.sqrt(row_weights) * probabilities)
    else:
        hessian = design.compute_block_diagonal(np.sqrt(row_weights * curvatures))
    middle = hessian if is_likelihood else design.compute_gram(row_weights * gradients)

    is_free = np.column_stack([np.full(output_count, has_intercept), is_estimated[:, features]])
    free = np.ix_(is_free.ravel(), is_free.ravel())
    root, dispersion = _factorize_semidefinite(middle[free]), 1.0
    if is_likelihood and loss.dispersion == "estimated":  # by Pearson's statistic
        residual_count = sum(communicator.allgather(int(np.count_nonzero(row_weights)))) - root.shape[1]
        statistic = sum_exactly((row_weights * gradients**2 / curvatures)[:, 0], communicator)
        dispersion = statistic / residual_count if residual_count > 0 else np.nan
    # The least ridge makes H invertible where features are collinear and l2 is zero.
    scale, weight_sum = plan.penalty.feature_scale[features], sum_exactly(row_weights[:, 0], communicator)
    min_ridge = 1e-10 * (hessian[0, 0] or 1) * np.append(1, np.minimum(scale, statistics.max_abs[features])) ** 2
    ridge = np.maximum(weight_sum * plan.penalty.l2 * np.append(0, scale) ** 2, min_ridge)
    hessian[np.diag_indices_from(hessian)] += np.tile(ridge, output_count)

    # An intercept is the score at the origin, of the model's input or of a table's columns. The biases are at the mean.
    rescalings = Rescaling.from_encoding(data.shard.encoding), get_column_rescaling(data.shard.encoding)
    origins = [-shift / divisor for shift, divisor in (part.get_parameters(features) for part in rescalings)]
    contrasts = np.vstack(
        [np.kron(np.eye(output_count), np.append(1, origin - statistics.mean[features])) for origin in origins]
    )
    variances = _compute_variances(hessian[free], root, contrasts[:, is_free.ravel()], data)
    deviations = np.sqrt(dispersion * variances) * data.target_transform.scale
    errors, result = np.full(is_free.shape, np.nan), np.full(weights.shape, np.nan)
    errors[is_free], intercept_errors = np.split(deviations, [-len(contrasts)])
    result[:, features] = errors[:, 1:] / rescalings[0].get_parameters(features)[1]
    intercept_errors = np.where(has_intercept, intercept_errors, np.nan).reshape(2, -1)
    return {
        "standard_errors": result,
        "intercept_standard_errors": intercept_errors[0],
        "unshifted_intercept_errors": intercept_errors[1] if rescalings[1] else None,
    }
