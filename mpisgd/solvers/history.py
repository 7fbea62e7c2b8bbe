"""L-BFGS's pairs of steps s and gradient changes y, and the search direction that they give.

The two-loop recursion runs on the pairs' inner products, so it needs four sweeps over the chunks, and four small
reductions, whatever the number of pairs. With U the upper triangle of S'Y, and H0 the preconditioner:

    a = U^-1 S'g;   r = H0 (g - Y a);   direction = -(r + S U'^-1 (diag(U) a - Y'r))

Under L1, g is the pseudo-gradient. H0's diagonal acts only on the weights that are not held at zero (OWL-QN), and its
block takes a proximal Newton step.
"""

from typing import Any

import numpy as np

from mpisgd.solvers.preconditioner import Preconditioner
from mpisgd.solvers.problem import FullBatchProblem


def _find_rows(block: np.ndarray, rows: slice) -> np.ndarray:
    return (block >= rows.start) & (block < rows.stop)


class History:
    """Every method is collective."""

    def __init__(self, problem: FullBatchProblem, capacity: int, dtype: Any) -> None:
        self._problem, self._chunks = problem, problem.chunks
        self._steps, self._changes = (np.zeros((capacity, *problem.point.shape), dtype) for _ in range(2))
        self._products = np.zeros((capacity, capacity))  # s_i . y_j, where pair i is not newer than pair j
        self.slots: list[int] = []  # from the oldest pair to the newest

    def _get_pairs(self, vectors: np.ndarray, rows: slice, count: int) -> np.ndarray:
        """Return a view (count, elements) of the first `count` slots of `vectors`."""
        output_count = vectors.shape[2]
        return vectors.reshape(len(vectors), -1)[:count, rows.start * output_count : rows.stop * output_count]

    def append_pair(self, point: np.ndarray, gradient: np.ndarray) -> None:
        """Record the step from `point`, with `gradient`, to the problem's own."""
        problem, capacity = self._problem, len(self._steps)
        slot = self.slots.pop(0) if len(self.slots) == capacity else min(set(range(capacity)) - set(self.slots))
        count = max([slot, *self.slots]) + 1

        def record_chunk(rows: slice) -> np.ndarray:
            np.subtract(problem.point[rows], point[rows], out=self._steps[slot, rows], casting="same_kind")
            np.subtract(problem.gradient[rows], gradient[rows], out=self._changes[slot, rows], casting="same_kind")
            return self._get_pairs(self._steps, rows, count) @ self._changes[slot, rows].reshape(-1)

        products = self._chunks.sum_results(record_chunk, count)
        self._products[:count, slot] = products
        if 0 < products[slot] < np.inf:
            self.slots.append(slot)
        else:
            self._steps[slot] = self._changes[slot] = 0

    def add_curvature(self, curvature: np.ndarray) -> None:
        """Make the pairs those of the objective whose Hessian's diagonal is greater by `curvature` (rows,)."""
        count = max(self.slots, default=-1) + 1

        def adjust_chunk(rows: slice) -> np.ndarray:
            self._changes[:count, rows] += self._steps[:count, rows] * curvature[rows, None].astype(self._steps.dtype)
            return (self._get_pairs(self._steps, rows, count) @ self._get_pairs(self._changes, rows, count).T).ravel()

        if count:
            self._products[:count, :count] = self._chunks.sum_results(adjust_chunk, count**2).reshape(count, count)
            self.slots = [slot for slot in self.slots if self._products[slot, slot] > 0]

    def compute_l1_direction(
        self, preconditioner: Preconditioner, gradient: np.ndarray, direction: np.ndarray
    ) -> float:
        """As `compute_direction` without pairs, at the problem's point, if L1 holds all weights outside the block."""
        problem, block = self._problem, preconditioner.block
        block_gradient, weights = self._chunks.gather_rows(gradient, block), problem.point[block]
        solution = preconditioner.solve_l1_blocks(block_gradient, weights)
        self._chunks.apply(lambda rows: direction[rows].fill(0))
        direction[block] = solution - weights
        l1_change = problem.l1 * (problem.scale[block] @ (abs(solution) - abs(weights))).sum()
        return float(np.vdot(solution - weights, block_gradient) + l1_change)

    def compute_direction(
        self,
        preconditioner: Preconditioner,
        point: np.ndarray,
        gradient: np.ndarray,
        direction: np.ndarray,
        rescales: bool,
    ) -> float:
        """Fill `direction` in this rank's chunks, and return the objective's derivative along it.

        rescales: multiply H0 by s'y / y'H0 y of the newest pair.
        """
        problem, chunks, slots, block = self._problem, self._chunks, self.slots, preconditioner.block
        count, dtype = max(slots, default=-1) + 1, self._steps.dtype
        rescales = rescales and bool(slots)
        # Without L1 these are the gradient itself.
        pseudo_gradient = np.zeros(point.shape) if problem.l1 else gradient
        inverse_diagonal = np.zeros(point.shape) if problem.l1 else preconditioner.inverse_diagonal

        def multiply_pairs(vectors: np.ndarray, rows: slice, vector: np.ndarray) -> np.ndarray:
            return self._get_pairs(vectors, rows, count) @ vector[rows].reshape(-1).astype(dtype, copy=False)

        def combine_pairs(vectors: np.ndarray, rows: slice, ordered_coefficients: np.ndarray) -> np.ndarray:
            coefficients = np.zeros(count, dtype)
            coefficients[slots] = ordered_coefficients
            return (coefficients @ self._get_pairs(vectors, rows, count)).reshape(-1, problem.output_count)

        def project_gradient(rows: slice) -> np.ndarray:
            if problem.l1:
                pseudo_gradient[rows] = problem.compute_pseudo_gradient(point, gradient, rows)
                is_free = (point[rows] != 0) | (pseudo_gradient[rows] != 0)
                np.multiply(preconditioner.inverse_diagonal[rows], is_free, out=inverse_diagonal[rows])
            return multiply_pairs(self._steps, rows, pseudo_gradient)

        upper = np.triu(self._products[slots][:, slots]) if slots else np.empty((0, 0))
        inverse_upper = np.linalg.inv(upper) if slots else upper
        alphas = inverse_upper @ chunks.sum_results(project_gradient, count)[slots]

        def subtract_changes(rows: slice) -> list[float]:
            np.subtract(pseudo_gradient[rows], combine_pairs(self._changes, rows, alphas), out=direction[rows])
            if not rescales:
                return [0.0]
            change = self._changes[slots[-1], rows].astype(np.float64, copy=False)
            return [float(np.vdot(change * inverse_diagonal[rows], change))]

        change_norm = chunks.sum_results(subtract_changes, 1)[0]
        vectors = [chunks.gather_rows(direction, block)]
        if problem.l1:
            smooth_part = vectors[0] + chunks.gather_rows(gradient, block) - chunks.gather_rows(pseudo_gradient, block)
            block_weights = preconditioner.solve_l1_blocks(smooth_part, problem.point[block])
            block_solution = problem.point[block] - block_weights
            rescales = rescales and len(block) <= 1
        else:
            vectors += [chunks.gather_rows(self._changes[slots[-1]], block)] if rescales else []
            solutions = preconditioner.solve_blocks(np.array(vectors))
            block_solution, change_norm = solutions[0], change_norm + np.vdot(solutions[-1], vectors[-1])
        scale = upper[-1, -1] / change_norm if rescales and change_norm > 0 else 1.0

        def precondition_chunk(rows: slice) -> np.ndarray:
            chunk = direction[rows]
            chunk *= inverse_diagonal[rows]
            own = _find_rows(block, rows)
            direction[block[own]] = block_solution[own]
            if problem.is_shift_invariant:
                chunk -= (chunk @ np.full(problem.output_count, 1 / problem.output_count))[:, None]
            chunk *= -scale
            return multiply_pairs(self._changes, rows, direction)

        betas = inverse_upper.T @ (upper.diagonal() * alphas + chunks.sum_results(precondition_chunk, count)[slots])

        def add_steps(rows: slice) -> list[float]:
            chunk = direction[rows]
            if slots:
                chunk -= combine_pairs(self._steps, rows, betas)
            if not problem.l1:
                return [np.vdot(chunk, gradient[rows])]
            # Outside the block, a zero weight may move only against its pseudo-gradient. Inside, zeros are exact.
            is_outside, own = preconditioner.inverse_diagonal[rows] > 0, _find_rows(block, rows)
            chunk *= (point[rows] != 0) | (chunk * pseudo_gradient[rows] < 0) | ~is_outside
            direction[block[own]] = np.where(block_weights[own], direction[block[own]], -point[block[own]])
            inside = problem.compute_linear_change(point, gradient, point[rows] + chunk * ~is_outside, rows)
            return [np.vdot(chunk * is_outside, pseudo_gradient[rows]) + inside]

        return float(chunks.sum_results(add_steps, 1)[0])

    def get_state(self) -> dict[str, np.ndarray]:
        count = max(self.slots, default=-1) + 1
        for vector in (*self._steps[:count], *self._changes[:count]):
            self._chunks.allgather(vector)
        pairs = {"history_steps": self._steps[:count], "history_changes": self._changes[:count]}
        return pairs | {"history_products": self._products, "history_slots": np.array(self.slots, np.int64)}

    def set_state(self, arrays: dict[str, np.ndarray]) -> None:
        self._products[:], self.slots = arrays["history_products"], arrays["history_slots"].tolist()
        count = len(arrays["history_steps"])

        def copy_chunk(rows: slice) -> None:
            self._steps[:count, rows] = arrays["history_steps"][:, rows]
            self._changes[:count, rows] = arrays["history_changes"][:, rows]

        self._chunks.apply(copy_chunk)
