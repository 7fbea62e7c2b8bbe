"""L-BFGS's initial inverse Hessian: for each output, a block on some rows of a point, and a diagonal elsewhere."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.losses import evaluate_loss
from mpisgd.objectives.full_batch import RowMaxima
from mpisgd.runtime.reproducible_sum import sum_columns
from mpisgd.runtime.threads import apply_to_tiles
from mpisgd.solvers.hessian_block import BlockSampler
from mpisgd.solvers.problem import FREE, FullBatchProblem
from mpisgd.solvers.quadratic import factorize_matrix, solve_cholesky, solve_lasso

_TILE_SIZE = 2**15  # scores
_LEVEL_RIDGE = 1e-5
_DAMPING = 0.01  # of the mean curvature, added outside the block: the rows that carry the curvature will change


class RefreshPlan(NamedTuple):
    """How a preconditioner is measured."""

    block: np.ndarray  # rows of a point: the biases' first, then the dense features, then the others
    is_complete: bool  # whether the block covers every weight that can move
    candidate_count: int  # the rows whose curvature is computed
    sample_size: int  # those of them that a block is summed over
    uses_norms: bool  # whether rows are drawn by their norms too
    has_exact_diagonal: bool  # whether the diagonal takes a pass over the rows, or is estimated from the moments
    cost: float  # in passes


class Preconditioner:
    """The outputs' blocks are divided among the ranks. Every method is collective."""

    def __init__(self, problem: FullBatchProblem) -> None:
        self._problem, communicator = problem, problem.communicator
        self.inverse_diagonal = np.zeros(problem.point.shape)  # in this rank's chunks, and zero on the block
        self.block, self.mean_curvature = np.empty(0, np.intp), 0.0
        self._norms_key, self._norms = (b"", 0), np.empty(0)  # the candidates' norms on a block
        self._is_divided = problem.output_count > 1 and communicator.size > 1
        self._own_outputs = range(problem.output_count)[
            slice(communicator.rank, None, communicator.size) if self._is_divided else slice(None)
        ]
        # By output: the inverse root of the block's diagonal, and the scaled block's Cholesky factor (itself in L1).
        self._blocks: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def refresh(self, plan: RefreshPlan, smoothing: float, damping: float, row_maxima: RowMaxima) -> None:
        """Measure the Hessian at the last evaluated point, and overwrite the problem's gradient.

        damping: the change of a score that the curvature anticipates. Its square, times a typical curvature, is
            added to the block's diagonal too.
        """
        problem, communicator = self._problem, self._problem.communicator
        candidates = problem.dataset.sample_rows(plan.candidate_count, communicator)
        rows = candidates.list_rows()
        curvatures, mean_curvatures = self._compute_curvatures(candidates, rows, smoothing, damping)
        self.mean_curvature, self.block = float(mean_curvatures.mean()), plan.block
        self._refresh_diagonal(plan, mean_curvatures, smoothing, row_maxima)

        self._blocks = {}
        if not len(plan.block):
            return
        sampler = BlockSampler(problem, plan.block)
        if plan.uses_norms and (key := (plan.block.tobytes(), plan.candidate_count)) != self._norms_key:
            self._norms_key, self._norms = key, sampler.compute_norms(rows)
        norms = self._norms if plan.uses_norms else 1.0
        matrices = {}
        for output in range(problem.output_count):
            if len(plan.block) == problem.has_intercept:  # the bias alone needs no sample
                matrix = np.full((1, 1), mean_curvatures[output])
            else:
                matrix = sampler.compute_block(
                    rows, candidates.row_range, curvatures[:, output], norms, plan.sample_size, output
                )
            if output in self._own_outputs:
                matrices[output] = matrix
        for output, matrix in matrices.items():
            diagonal = matrix.diagonal() + problem.l2_curvature[plan.block]
            # A feature without curvature in the sample has some in other rows, or will have after a step.
            is_sampled = plan.sample_size < problem.dataset.global_row_count
            is_unknown = (matrix.diagonal() if is_sampled else diagonal) == 0
            if problem.is_sparse and is_sampled and not problem.l2 and is_unknown.any():
                # A column's sampled levels add up to the bias, although the gradient also has the missing ones' rows.
                diagonal *= 1 + _LEVEL_RIDGE * (~problem.is_dense[plan.block] & (plan.block > 0))
            diagonal += (is_unknown + damping**2) * mean_curvatures[output] * problem.compute_robust_moments(plan.block)
            scale = np.divide(1, np.sqrt(diagonal), out=np.zeros(len(diagonal)), where=diagonal > 0)
            matrix *= scale
            matrix *= scale[:, None]
            matrix.flat[:: len(matrix) + 1] = 1
            self._blocks[output] = scale, matrix if problem.l1 else factorize_matrix(matrix)

    def _compute_curvatures(
        self, candidates: Dataset, rows: np.ndarray, smoothing: float, damping: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted second derivatives (rows, outputs), and their positive means (outputs,)."""
        problem, loss = self._problem, self._problem.loss.replace_smoothing(smoothing)
        scores = None if loss.is_quadratic else candidates.add_offsets(problem.batch.compute_scores(rows), rows)
        weight_factor = problem.dataset.global_row_count / problem.batch.weight_sum

        def weigh_rows(select_values: Callable[[slice], np.ndarray]) -> np.ndarray:
            out = np.empty((len(rows), problem.output_count), order="F")

            def weigh_tile(tile: slice) -> None:
                weights = candidates.get_sample_weights(rows[tile])[:, None] * weight_factor
                np.multiply(select_values(tile), weights, out=out[tile])

            apply_to_tiles(weigh_tile, len(rows), _TILE_SIZE // out.shape[1] + 1, problem.objective.thread_count)
            return out

        def compute_means(values: np.ndarray) -> np.ndarray:
            return sum_columns(values, candidates.global_row_count, problem.communicator) / candidates.global_row_count

        if scores is None:
            curvature = evaluate_loss(loss, np.zeros((1, 1)), np.zeros(1))[2][0]
            return weigh_rows(lambda tile: curvature), curvature

        def evaluate_tile(tile: slice, shift: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
            return evaluate_loss(loss, scores[tile] + shift, candidates.targets[rows[tile]])[1:]

        def anticipate_curvatures(tile: slice) -> np.ndarray:
            if not damping or problem.is_coupled:
                return evaluate_tile(tile)[1]
            # A row that is about to reach a curved part counts already.
            above, below = (evaluate_tile(tile, shift)[0] for shift in (damping, -damping))
            return np.maximum(evaluate_tile(tile)[1], (above - below) / (2 * damping))

        curvatures = weigh_rows(anticipate_curvatures)
        if not (means := compute_means(curvatures)).all():  # every row is on a straight part
            slopes = compute_means(weigh_rows(lambda tile: abs(evaluate_tile(tile)[0])))
            means += slopes / candidates.global_row_count + 1e-30
        return curvatures, means

    def _refresh_diagonal(
        self,
        plan: RefreshPlan,
        mean_curvatures: np.ndarray,
        smoothing: float,
        row_maxima: RowMaxima,
    ) -> None:
        problem = self._problem
        if plan.has_exact_diagonal:
            problem.batch.compute_diagonal(problem.compute_raw_bias(), smoothing, row_maxima)
            problem.chunks.reduce_sum(problem.gradient)

        def invert_chunk(rows: slice) -> None:
            if plan.has_exact_diagonal:
                diagonal = problem.gradient[rows] * (1 / problem.batch.weight_sum)
                diagonal += problem.compute_robust_moments(rows)[:, None] * (_DAMPING * mean_curvatures)
                dense = problem.is_dense[rows].nonzero()[0]  # the pass does not center
                diagonal[dense] = problem.second_moments[rows][dense, None] * mean_curvatures
            else:
                diagonal = problem.second_moments[rows, None] * mean_curvatures
            diagonal += problem.l2_curvature[rows, None]
            diagonal[(problem.second_moments[rows] == 0) & (problem.l2_curvature[rows] == 0)] = np.inf
            np.divide(1, diagonal, out=self.inverse_diagonal[rows])

        problem.chunks.apply(invert_chunk)
        self.inverse_diagonal[plan.block] = 0

    def add_curvature(self, curvature: np.ndarray) -> None:
        """Add `curvature` (rows,), a change of the L2 penalty, to the Hessian's diagonal without measuring it again."""
        problem = self._problem

        def adjust_chunk(rows: slice) -> None:
            inverse = self.inverse_diagonal[rows]
            inverse /= np.maximum(1 + inverse * curvature[rows, None], 1e-6)

        problem.chunks.apply(adjust_chunk)
        for output, (scale, stored) in self._blocks.items():
            matrix = stored if problem.l1 else stored @ stored.T
            ratios = np.maximum(1 + curvature[self.block] * scale**2, 1e-6) ** -0.5
            matrix *= ratios
            matrix *= ratios[:, None]
            matrix.flat[:: len(matrix) + 1] = 1
            self._blocks[output] = scale * ratios, matrix if problem.l1 else factorize_matrix(matrix)

    def covers_free_rows(self, freedom: np.ndarray) -> bool:
        """Return whether the block has every row that L1 lets move, by `measure_freedom`. It is not collective."""
        return bool(np.count_nonzero(freedom[self.block] == FREE) == np.count_nonzero(freedom == FREE))

    def _combine_outputs(self, results: np.ndarray) -> np.ndarray:
        return self._problem.communicator.allreduce_sum(results) if self._is_divided else results

    def solve_blocks(self, vectors: np.ndarray) -> np.ndarray:
        """Return the inverse blocks times `vectors` (count, block rows, outputs)."""
        results = np.zeros(vectors.shape)
        for output, (scale, factor) in self._blocks.items():
            for vector, result in zip(vectors, results, strict=True):
                scaled = vector[:, output] * scale
                solve_cholesky(factor, scaled)
                result[:, output] = scaled * scale
        return self._combine_outputs(results)

    def solve_l1_blocks(self, gradient: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weights that minimize the blocks' quadratic model plus L1. All are (block rows, outputs)."""
        results, thresholds = np.zeros(gradient.shape), self._problem.l1 * self._problem.scale[self.block]
        for output, (scale, matrix) in self._blocks.items():
            start = np.divide(weights[:, output], scale, out=np.zeros(len(scale)), where=scale > 0)
            results[:, output] = scale * solve_lasso(matrix, gradient[:, output] * scale, start, thresholds * scale)
        return self._combine_outputs(results)

    def get_state(self) -> dict[str, np.ndarray]:
        size = len(self.block)
        blocks = np.zeros((self._problem.output_count, size + 1, size))
        for output, (scale, matrix) in self._blocks.items():
            blocks[output, 0], blocks[output, 1:] = scale, matrix
        return {
            "inverse_diagonal": self._problem.chunks.allgather(self.inverse_diagonal),
            "block_rows": self.block,
            "blocks": self._combine_outputs(blocks),
            "mean_curvature": np.array(self.mean_curvature),
        }

    def set_state(self, arrays: dict[str, np.ndarray]) -> None:
        self.inverse_diagonal[:], self.block = arrays["inverse_diagonal"], arrays["block_rows"]
        self.mean_curvature, blocks = float(arrays["mean_curvature"]), arrays["blocks"]
        self._blocks = {output: (blocks[output, 0].copy(), blocks[output, 1:].copy()) for output in self._own_outputs}
