"""When the preconditioner is measured again, and how large its block is.

A refresh may cost about as much as the passes so far, so an easy problem never pays for a large block, and a hard one
ends with Newton's method. Costs are estimated from the problem's global sizes, in nominal nanoseconds of one core.
No clock is read, and the ranks do not enter.
"""

from enum import Enum, auto
from itertools import accumulate

import numpy as np

from mpisgd.solvers.preconditioner import RefreshPlan
from mpisgd.solvers.problem import FREE, NEARLY_FREE, FullBatchProblem

MAX_BLOCK_ENTRIES = 2**24  # over all outputs
_MAX_CANDIDATE_SCORES = 2**23
_ITERATION_OVERHEAD, _BLOCK_OVERHEAD = 2e5, 1.5e5  # of Python
_MIN_BUDGET, _MIN_URGENT_BUDGET = 2e6, 2e7
_PARTIAL_BLOCK_FRACTION, _MULTICLASS_BLOCK_FRACTION = 0.25, 0.6  # of the budget


class Urgency(Enum):
    """How much a complete block is worth."""

    NORMAL = auto()
    SLOW = auto()  # the run is converging slowly
    OVERSHOOT = auto()  # a step was far too long, which shows very unequal curvatures
    FINAL = auto()  # it is about to stop on an estimate that a complete block would confirm


class RefreshPolicy:
    def __init__(self, problem: FullBatchProblem) -> None:
        self._problem, self._row_count, output_count = problem, problem.dataset.global_row_count, problem.output_count
        # A block takes rows of a point by descending priority, which below 1 is the feature's density.
        self._priorities = problem.density * (problem.second_moments > 0)
        self._row_length = float(self._priorities.sum())
        self._priorities[problem.is_dense & (self._priorities > 0)] = 2
        self._priorities[0] *= 3
        entry_cost = 1.5 + 0.5 * output_count if problem.is_sparse else 0.2 + 0.1 * output_count
        self._row_cost = 4 + 4 * output_count + self._row_length * entry_cost
        self._pass_cost = _ITERATION_OVERHEAD + self._row_count * self._row_cost + 25 * problem.point.size
        self._max_block_size = int((MAX_BLOCK_ENTRIES / output_count) ** 0.5)
        max_weight = np.array([problem.dataset.sample_weights.max(initial=1)], np.float64)
        self.max_weight = problem.communicator.allreduce_max(max_weight)[0]
        self.informative_count = int(np.count_nonzero(self._priorities))
        self._sorted_rows = None if problem.l1 else self._sort_rows()

    def _sort_rows(self) -> np.ndarray:
        """Return the rows of the highest positive priorities, in descending order."""
        priorities, count = self._priorities, self._max_block_size
        sample = priorities[:: len(priorities) // (4 * count) + 1]
        floor = np.partition(sample, -count)[-count] if len(sample) > count else 0  # which `count` rows reach
        rows = np.flatnonzero(priorities > floor)
        if floor and len(rows) < count:
            rows = np.append(rows, np.flatnonzero(priorities == floor)[:count])
        elif len(rows) > count:
            rows = rows[priorities[rows] >= np.partition(priorities[rows], -count)[-count]]
        return rows[np.argsort(-priorities[rows], kind="stable")][:count]

    def _estimate_block(self, rows: np.ndarray, budget: float, is_complete: bool) -> tuple[float, int]:
        """Return the cost of a block on `rows`, and its sample size."""
        size, output_count = len(rows), self._problem.output_count
        if self._problem.is_sparse:
            length = float(np.minimum(self._priorities[rows], 1).sum())
            dense_count = int(np.count_nonzero(self._priorities[rows] > 1))
            pair_cost = (0.5 + size / 2000) * (length - dense_count) ** 2 + 0.15 * length * dense_count
            row_cost = 30 + 2 * self._row_cost / output_count + 2 * self._row_length + 6 * length + pair_cost
        else:
            row_cost = 50 + 3 * self._row_length + 0.025 * size**2
        # Every rank repeats the factorization, which is seldom worth it for a partial block.
        fixed_cost = _BLOCK_OVERHEAD + (15 * size**2 + 0.012 * size**3) * (1 if is_complete or size < 1024 else 16)
        min_size = (3 if output_count > 1 else 8 if size <= 512 else 5) * size + 64
        max_size = max((256 if is_complete else 48) * size, 4096)  # a partial block is inexact anyway
        sample_size = int(min(max(budget / 4 / output_count / row_cost, min_size), max_size, self._row_count))
        return output_count * (fixed_cost + sample_size * row_cost), sample_size

    def _select_block(
        self, rows: np.ndarray, complete_sizes: list[int], budget: float, urgency: Urgency
    ) -> tuple[np.ndarray, float, int]:
        """Return the largest affordable prefix of `rows` in a block's order, its cost, and its sample size.

        complete_sizes: descending sizes, each of which covers every weight that can move.
        """
        problem, complete_budget = self._problem, budget
        if urgency is not Urgency.NORMAL:
            # Without a complete block, correlated dense features take many more passes.
            factor = 1 if problem.is_sparse else {Urgency.SLOW: 6, Urgency.OVERSHOOT: 16}.get(urgency, 1)
            complete_budget = max(_MIN_URGENT_BUDGET, factor * budget)
        options = [(size, complete_budget) for size in complete_sizes if size <= len(rows)]
        if problem.is_sparse and not problem.l1:  # rare sparse features seldom meet, so a partial block pays
            fraction = _MULTICLASS_BLOCK_FRACTION if problem.output_count > 1 else _PARTIAL_BLOCK_FRACTION
            options += [(2**power, fraction * budget) for power in range(12, 3, -1) if 2**power < len(rows)]
        for size, max_cost in options:
            cost, sample_size = self._estimate_block(block := rows[:size], budget, size >= complete_sizes[-1])
            if cost <= max_cost:
                return block[np.lexsort((block, ~problem.is_dense[block] & (block > 0)))], cost, sample_size
        return np.arange(int(problem.has_intercept)), 0.0, 0

    def plan_refresh(self, freedom: np.ndarray | None, pass_count: int, urgency: Urgency) -> RefreshPlan:
        """Return the best plan after `pass_count` passes. Under L1, `freedom` is from `measure_freedom`."""
        problem, budget = self._problem, max(_MIN_BUDGET, (pass_count + 1) * self._pass_cost)
        rows, complete_sizes = self._sorted_rows, [self.informative_count]
        if rows is None:
            assert freedom is not None
            # With the nearly free rows, or with all, the block stays complete when some of them enter.
            levels = [np.flatnonzero(freedom == level) for level in (FREE, NEARLY_FREE)]
            if self.informative_count <= self._max_block_size:
                levels.append(np.flatnonzero((freedom == 0) & (self._priorities > 0)))
            rows = np.concatenate(levels)[: self._max_block_size]
            complete_sizes = list(accumulate(map(len, levels)))[::-1]
        block, cost, sample_size = self._select_block(rows, complete_sizes, budget, urgency)
        is_complete, features = len(block) >= complete_sizes[-1], block[block > 0]

        # How many times one row can exceed a feature's mean square
        peak_ratio = (problem.compute_peaks(features) ** 2 / problem.second_moments[features]).max(initial=0)
        candidate_count = max(2 * sample_size, min(max(4 * sample_size, 4096), 16384) << min(pass_count // 2, 20))
        if max(peak_ratio * is_complete, 64 * self.max_weight) > candidate_count / 16:
            candidate_count = self._row_count  # a sample could lack the rows that matter
        candidate_count = min(
            candidate_count, self._row_count, max(_MAX_CANDIDATE_SCORES // problem.output_count, 4096)
        )
        uses_norms = sample_size < candidate_count and peak_ratio > sample_size / 16
        # With one output, rows differ so little in curvature that a short run gains nothing from an exact diagonal.
        is_diagonal_due = pass_count > (1 if problem.output_count > 1 else 5) or 4 * self._pass_cost < budget
        has_exact_diagonal = problem.is_sparse and not is_complete and is_diagonal_due
        cost += candidate_count * self._row_cost + has_exact_diagonal * self._pass_cost + 5 * problem.point.size
        sample_size = min(sample_size, candidate_count)
        return RefreshPlan(
            block, is_complete, candidate_count, sample_size, uses_norms, has_exact_diagonal, cost / self._pass_cost
        )

    def is_refresh_due(self, plan: RefreshPlan, block_size: int, age: int, pass_count: int, is_stale: bool) -> bool:
        """Return whether to replace a block of `block_size` rows that is `age` passes old."""
        if len(plan.block) >= 4 * block_size + 4:
            return True
        has_doubled = 2 * age >= pass_count
        if plan.is_complete and not self._problem.is_coupled:  # Newton's method gains from each refresh
            is_affordable = 2 * age >= plan.cost
        else:
            is_affordable = age >= plan.cost and has_doubled
        return is_affordable and (is_stale or (has_doubled and age >= 4))
