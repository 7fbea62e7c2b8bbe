"""Passes of a linear model over all rows, in float64, with sums that do not depend on the ranks or threads.

A grid needs a bound on the terms before they are summed. A pass takes its bound from the previous pass, measures
the actual maxima, and is repeated if the bound was too low or far too high. So no value is ever clipped.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset, estimate_row_work
from mpisgd.data.shard import Csr
from mpisgd.losses import Loss
from mpisgd.objectives import row_kernel
from mpisgd.objectives.layer_factory import create_layer, create_scoring_layer, score_rows
from mpisgd.objectives.layers import FeatureMap
from mpisgd.objectives.wild_values import WildValues
from mpisgd.parameters.step_kernel import LOSS, LOSS_REMAINDER, TOTALS_SIZE
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import bind_kernel, pack_arguments
from mpisgd.runtime.memory import allocate_aligned
from mpisgd.runtime.reproducible_sum import compute_rounding_constant, sum_exactly
from mpisgd.runtime.threads import count_useful_threads, map_in_threads, map_partitions

_OVERFLOW = 1e80  # a row's loss or derivative from which it counts as infinite: exp saturates at 7e86
_SEGMENT_WORK = 2**28  # multiplications of a rank between two polls for a stop request


class PassInterruptedError(Exception):
    """A stop was requested during a long pass. It is raised on every rank."""


class RowMaxima(NamedTuple):
    """The largest weighted loss of a row, and the largest weighted factor of its features."""

    loss: float = 16.0
    factor: float = 1.0


def sum_sample_weights(dataset: Dataset, communicator: Communicator) -> float:
    """Collective. It differs from the row count for a subset of weighted rows."""
    if not any(communicator.allgather(len(dataset.sample_weights) > 0)):
        return dataset.global_row_count
    weights = dataset.sample_weights if dataset.subset is None else dataset.sample_weights[dataset.subset]
    return sum_exactly(weights, communicator) or 1.0


class _RowPasses:
    """The row kernel bound to all rows of a data set, for each thread."""

    def __init__(
        self,
        layers: list[Any],
        dataset: Dataset,
        loss: Loss,
        raw_bias: np.ndarray,
        messages: np.ndarray,
        bias_start: int,
        communicator: Communicator,
    ) -> None:
        self._row_count, self._communicator = dataset.global_row_count, communicator
        self.weight_sum = sum_sample_weights(dataset, communicator)
        rows = dataset.list_rows()
        work = int(estimate_row_work(dataset.features, len(raw_bias)) * len(rows))
        self._segment_count = max(communicator.allgather(work // (_SEGMENT_WORK * len(layers)))) + 1
        starts = np.arange(self._segment_count + 1) * len(rows) // self._segment_count
        self._passes = row_kernel.create_row_passes(
            layers, dataset, loss, rows, starts, raw_bias, messages[0], messages[1:], bias_start
        )
        self._kernels = [
            bind_kernel(row_kernel.process_slice, pack_arguments(work), 0, 0, 0, 0) for work in self._passes
        ]
        self.scalars, self._messages = self._passes[0].scalars, messages
        self.scalars[row_kernel.GRADIENT_LIMIT : row_kernel.LOSS_LIMIT + 1] = _OVERFLOW

    def _run_once(self, mode: int, due_count: int, should_stop: Callable[[], bool] | None) -> RowMaxima:
        for segment in range(self._segment_count):
            if segment and should_stop and self._communicator.allreduce_max(np.array([int(should_stop())]))[0]:
                raise PassInterruptedError
            flags = mode | row_kernel.BEGIN * (segment == 0) | row_kernel.END * (segment == self._segment_count - 1)
            map_in_threads(lambda process: process(segment, due_count, 0, flags), self._kernels)  # noqa: B023
        maxima = np.max([work.maxima for work in self._passes], axis=(0, 2))
        return RowMaxima(*self._communicator.allreduce_max(maxima).tolist())

    def run(
        self,
        mode: int,
        expected: RowMaxima,
        due_count: int = 0,
        should_stop: Callable[[], bool] | None = None,
        set_grids: Callable[[float], None] | None = None,
    ) -> tuple[float, RowMaxima]:
        """Return the mean loss and the actual maxima. Each thread's sums are left in its message (collective).

        set_grids: called with the bound on the rows' factors before each attempt.
        """
        scalars = self.scalars
        while True:
            loss_bound, factor_bound = 2.0**12 * expected.loss, 2.0**4 * expected.factor
            row_kernel.set_loss_grid(scalars, self._row_count, loss_bound)
            scalars[row_kernel.BIAS_CONSTANT] = compute_rounding_constant(self._row_count * factor_bound)
            scalars[row_kernel.CONSTANT_FACTOR] = scalars[row_kernel.BIAS_CONSTANT] / 6  # a power of two
            if set_grids:
                set_grids(factor_bound)
            for layer in (work.layer for work in self._passes if hasattr(work.layer, "stale_count")):
                layer.stale_count[0] = due_count
            actual = self._run_once(mode, due_count, should_stop)
            if actual.loss > 1e-20 * _OVERFLOW:
                return math.inf, expected
            is_loss_valid = 2.0**-30 * loss_bound <= actual.loss <= loss_bound or not actual.loss
            is_factor_valid = 2.0**-12 * factor_bound <= actual.factor <= factor_bound or not actual.factor
            expected = RowMaxima(actual.loss or expected.loss, actual.factor or expected.factor)
            if is_loss_valid and is_factor_valid:
                totals = self._communicator.allreduce_sum(self._messages[:, :TOTALS_SIZE].sum(axis=0))
                return float(totals[LOSS] + totals[LOSS_REMAINDER]) / self.weight_sum, expected


class LinearLoss:
    """The mean loss over all ranks' rows of a data set, for any number of weight vectors. It is collective."""

    def __init__(
        self, dataset: Dataset, loss: Loss, output_count: int, thread_count: int, communicator: Communicator
    ) -> None:
        features, self._raw_bias = dataset.features, np.zeros(output_count)
        work = estimate_row_work(features, output_count) * dataset.row_range.row_count
        # The layers are views of these weights, which have the order that they read.
        self._weights = np.empty((output_count, features.shape[1]), order="F" if isinstance(features, Csr) else "C")
        layers = [
            create_scoring_layer(features, self._weights) for _ in range(count_useful_threads(thread_count, work))
        ]
        messages = np.zeros((len(layers), TOTALS_SIZE + output_count))
        self._passes = _RowPasses(layers, dataset, loss, self._raw_bias, messages, TOTALS_SIZE, communicator)
        self.weight_sum = self._passes.weight_sum

    def compute_mean(self, weights: np.ndarray, raw_bias: np.ndarray) -> float:
        """weights: (outputs, features)."""
        self._weights[:], self._raw_bias[:] = weights, raw_bias
        return self._passes.run(0, RowMaxima())[0]


class FullBatch:
    """The loss, gradient and Hessian diagonal of a linear model over the features that some row stores.

    Weights and sums are float64 matrices (1 + features, outputs), whose first row is the biases'.
    """

    def __init__(
        self,
        dataset: Dataset,
        loss: Loss,
        features: np.ndarray,
        max_abs: np.ndarray,
        mean_abs: np.ndarray,
        wild_values: WildValues,
        output_count: int,
        thread_count: int,
        communicator: Communicator,
    ) -> None:
        """`features` are int32 indices, with bounds on their largest and mean magnitudes. Dense rows need all."""
        self.is_sparse = isinstance(dataset.features, Csr)
        self._feature_count, shape = len(features), (len(features) + 1, output_count)
        size, work = math.prod(shape), estimate_row_work(dataset.features, output_count) * dataset.row_range.row_count
        thread_count = min(count_useful_threads(thread_count, work), max(1, int(work // (8 * size))))
        messages = allocate_aligned((thread_count, TOTALS_SIZE + -(-size // 16) * 16), np.float64)
        self._flat_weights, self._raw_bias = allocate_aligned((size,), np.float64), np.zeros(output_count)
        self._flat_sums = messages[:, TOTALS_SIZE : TOTALS_SIZE + size]
        self._max_abs, self._constants = max_abs, compute_rounding_constant(mean_abs)
        self._loss, self._wild_values = loss, wild_values
        feature_map = FeatureMap(features, 0, output_count, output_count)
        self._layers = [
            create_layer(dataset.features, self._flat_weights, sums, self._constants, feature_map)
            for sums in self._flat_sums
        ]
        bias_start = TOTALS_SIZE + (0 if self.is_sparse else size - output_count)
        self._passes = _RowPasses(self._layers, dataset, loss, self._raw_bias, messages, bias_start, communicator)
        self.weight_sum = self._passes.weight_sum
        # A dense layer has its own order, (outputs, features), so these are then copies.
        self.weights = self._flat_weights.reshape(shape) if self.is_sparse else allocate_aligned(shape, np.float64)
        self.sums = self._flat_sums[0].reshape(shape) if self.is_sparse else allocate_aligned(shape, np.float64)

    def _run(self, mode: int, raw_bias: np.ndarray, smoothing: float, *arguments: Any) -> tuple[float, RowMaxima]:
        self._raw_bias[:], self._passes.scalars[row_kernel.SMOOTHING] = raw_bias, smoothing
        count, output_count = self._feature_count * len(raw_bias), len(raw_bias)
        if not self.is_sparse:
            self._flat_weights[:count].reshape(output_count, -1)[:] = self.weights[1:].T
        result = self._passes.run(mode, arguments[0], self._feature_count, *arguments[1:])
        if mode:
            self._add_thread_sums()
        if mode and not self.is_sparse:
            sums = self._flat_sums[0]
            self.sums[0], self.sums[1:] = sums[count:], sums[:count].reshape(output_count, -1).T
        return result

    def _add_thread_sums(self) -> None:
        sums = self._flat_sums

        def add_partition(part: slice) -> None:
            for other in sums[1:]:
                sums[0, part] += other[part]

        map_partitions(add_partition, sums.shape[1], len(sums), sums.size)

    def compute_gradient(
        self, raw_bias: np.ndarray, smoothing: float, expected: RowMaxima, should_stop: Callable[[], bool] | None
    ) -> tuple[float, RowMaxima]:
        """Return the mean loss at `weights`, and leave this rank's gradient sums in `sums` (collective)."""
        wild = self._wild_values
        if not wild.positions:
            return self._run(row_kernel.GRADIENT, raw_bias, smoothing, expected, should_stop)
        max_terms = wild.compute_max_terms(self._loss.replace_smoothing(smoothing), self.weights[1:], raw_bias)

        def set_grids(factor_bound: float) -> None:
            bounds = np.maximum(wild.regular_max_abs, max_terms / factor_bound)
            self._constants[wild.positions] = compute_rounding_constant(bounds)

        return self._run(row_kernel.GRADIENT, raw_bias, smoothing, expected, should_stop, set_grids)

    def compute_loss(self, raw_bias: np.ndarray, smoothing: float, expected: RowMaxima) -> float:
        return self._run(0, raw_bias, smoothing, expected)[0]

    def compute_diagonal(self, raw_bias: np.ndarray, smoothing: float, expected: RowMaxima) -> None:
        """Leave this rank's sums of curvature * x**2 in `sums`. The rows must be sparse (collective)."""
        constants = self._constants.copy()
        self._constants[:] = compute_rounding_constant(self._max_abs**2)
        self._run(row_kernel.CURVATURE, raw_bias, smoothing, expected)
        self._constants[:] = constants

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        """Return the scores (rows, outputs) at the weights of the last pass."""
        layers = self._layers[: 1 + len(rows) // 2048]
        return score_rows(layers, rows, len(self._raw_bias)) + self._raw_bias
