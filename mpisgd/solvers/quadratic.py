"""Minimizing a quadratic, without and with an L1 term. Its matrix A is positive semidefinite, with a unit diagonal."""

import numpy as np

from mpisgd.runtime.jit import kernel
from mpisgd.runtime.simd import VECTOR_WIDTH, cast_like, fma, load, reduce_sum, store

_MIN_RIDGE = 1e-11  # the rounding of a sampled Hessian hides flatter directions
_MAX_ROUNDS, _SWEEPS_PER_ROUND = 12, 20


def factorize_matrix(matrix: np.ndarray, ridge: float = _MIN_RIDGE) -> np.ndarray:
    """Return the lower Cholesky factor of A plus a small ridge. The diagonal of `matrix` is overwritten."""
    while ridge < 1:
        matrix.flat[:: len(matrix) + 1] = 1 + ridge
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            ridge *= 1000
    return np.eye(len(matrix))


@kernel
def solve_cholesky(factor: np.ndarray, x: np.ndarray) -> None:
    """Replace x by (L L')^-1 x, for the lower triangular `factor` L."""
    size = len(x)
    for i in range(size):
        dot = cast_like(0.0, x)
        for j in range(0, i, VECTOR_WIDTH):
            dot = fma(load(factor, i * size + j, i - j), load(x, j, i - j), dot)
        x[i] = (x[i] - reduce_sum(dot)) / factor[i, i]
    for i in range(size - 1, -1, -1):
        x[i] /= factor[i, i]
        for j in range(0, i, VECTOR_WIDTH):
            store(x, j, i - j, fma(load(factor, i * size + j, i - j), -x[i], load(x, j, i - j)))


@kernel
def _sweep_coordinates(matrix: np.ndarray, gradient: np.ndarray, x: np.ndarray, thresholds: np.ndarray) -> float:
    """Minimize along each coordinate in turn, and update the smooth part's `gradient`. Return the decrease."""
    size, decrease = len(x), 0.0
    for i in range(size):
        target = x[i] - gradient[i]
        value = target - min(max(target, -thresholds[i]), thresholds[i])
        change = value - x[i]
        if change:
            decrease += thresholds[i] * (abs(x[i]) - abs(value)) - change * (gradient[i] + change / 2)
            x[i] = value
            for j in range(0, size, VECTOR_WIDTH):
                n = size - j
                store(gradient, j, n, fma(load(matrix, i * size + j, n), change, load(gradient, j, n)))
    return decrease


def solve_lasso(matrix: np.ndarray, gradient: np.ndarray, x: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the x + d that minimizes gradient'd + d'Ad / 2 + thresholds'|x + d|. `gradient` and `x` are overwritten.

    Coordinate descent finds the signs. Projected Newton steps on the non-zero variables cross the flat directions,
    where it is slow.
    """
    total_decrease, ridge, solved_signs = 0.0, 1e-6, None
    for _ in range(_MAX_ROUNDS):
        previous_decrease = total_decrease
        for _ in range(_SWEEPS_PER_ROUND):
            total_decrease += (decrease := _sweep_coordinates(matrix, gradient, x, thresholds))
            if decrease <= 1e-4 * total_decrease:
                break
        if solved_signs is not None and np.array_equal(np.sign(x), solved_signs):
            break
        free = np.flatnonzero((x != 0) | (thresholds == 0))
        rows, start, signs = matrix[free], x[free], np.sign(x[free] * thresholds[free])
        slope = gradient[free] + thresholds[free] * signs
        solve_cholesky(factorize_matrix(rows.take(free, axis=1), ridge), direction := -slope)
        for halving_count in range(20):
            trial = start + direction * 0.5**halving_count
            trial *= trial * signs >= 0
            product = (change := trial - start) @ rows
            if (decrease := -change @ (slope + product[free] / 2)) >= 0:
                x[free], gradient, total_decrease = trial, gradient + product, total_decrease + decrease
                break
        # A whole step leaves the gradient `ridge * direction`, which bounds what one more on the same signs can gain.
        is_solved = not halving_count and np.array_equal(np.sign(x[free]), np.sign(start))
        is_solved &= ridge**2 * (direction @ direction) <= 1e-3 * _MIN_RIDGE * total_decrease
        solved_signs = np.sign(x) if is_solved else None
        ridge = min(max(ridge * 4.0 ** (halving_count - 3), _MIN_RIDGE), 1e-2)
        if total_decrease - previous_decrease <= 1e-3 * total_decrease:
            break
    return x
