"""The objective of a linear model, and its mini-batch gradient."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from mpisgd.data.dataset import Dataset, estimate_row_work, take_rows
from mpisgd.data.sampler import BatchSampler
from mpisgd.data.shard import Csr
from mpisgd.data.statistics import FeatureStatistics
from mpisgd.losses import Loss
from mpisgd.objectives import row_kernel
from mpisgd.objectives.full_batch import LinearLoss
from mpisgd.objectives.layer_factory import create_layer
from mpisgd.objectives.layers import FeatureMap
from mpisgd.objectives.objective import (
    AccumulatorBounds,
    Objective,
    StepGradient,
    compute_accumulator_bounds,
    compute_center_shift,
)
from mpisgd.parameters.step_kernel import TOTALS_SIZE
from mpisgd.parameters.store import ParameterStore
from mpisgd.runtime.jit import bind_kernel, pack_arguments
from mpisgd.runtime.memory import allocate_aligned
from mpisgd.runtime.reproducible_sum import compute_rounding_constant, sum_columns
from mpisgd.runtime.threads import get_thread_pool

_MIN_STEP_WORK_PER_THREAD = 2**13  # multiplications


class LinearObjective(Objective):
    def __init__(self, loss: Loss, statistics: FeatureStatistics, *arguments: Any) -> None:
        """`arguments` are those of Objective."""
        super().__init__(*arguments)
        self.loss, self.statistics = loss, statistics

    def bind_gradient(self, store: ParameterStore, sampler: BatchSampler, limits_gradient: bool) -> StepGradient:
        return _LinearGradient(self, store, sampler, limits_gradient)

    def split_raw_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the feature weights (outputs, features), and the float64 biases for raw rows."""
        feature_weights, biases = self.layout.split(weights)
        return feature_weights, biases - compute_center_shift(feature_weights, self.center)

    def compute_mean_loss(self, weights: np.ndarray, dataset: Dataset) -> float:
        loss = LinearLoss(dataset, self.loss, self.layout.output_count, self.thread_count, self.communicator)
        return loss.compute_mean(*self.split_raw_weights(weights))

    @cached_property
    def _typical_ratios(self) -> np.ndarray:
        """The means of x / max_abs and of its square, over a sample's entries in the features without moments."""
        features, statistics, communicator = self.dataset.features, self.statistics, self.communicator
        if len(self._measured_features) == features.shape[1] or not isinstance(features, Csr):
            return np.ones(2)
        sample = take_rows(features, self.dataset.sample_rows(256, communicator).list_rows())
        is_estimated = (statistics.std[sample.indices] == 0) & (statistics.mean[sample.indices] == 0)
        ratios = (sample.values / statistics.max_abs[sample.indices])[is_estimated]
        count = sum(communicator.allgather(len(ratios)))
        return (sum_columns(np.array([ratios, ratios**2]).T, count, communicator) + 1) / (count + 1)

    @cached_property
    def _measured_features(self) -> np.ndarray:
        """The features whose mean and deviation are known."""
        return np.flatnonzero((self.statistics.mean != 0) | (self.statistics.std != 0))

    def bound_mean_magnitudes(self) -> np.ndarray:
        """Return an upper bound on each feature's mean(|x|) over the training rows (collective).

        A grid with headroom for the largest value in every row would round away a heavy-tailed feature's other terms.
        """
        statistics, measured, dataset = self.statistics, self._measured_features, self.dataset
        bounds = statistics.density * statistics.max_abs
        rounding = 2.0**-14 * statistics.max_abs[measured]  # of the measured deviation
        root_mean_squares = np.hypot(statistics.mean[measured], statistics.std[measured]) + rounding
        bounds[measured] = np.minimum(bounds[measured], root_mean_squares)
        if dataset.subset is not None:  # the statistics may be those of all rows
            bounds *= sum(self.communicator.allgather(dataset.features.shape[0])) / dataset.global_row_count
        return bounds

    def estimate_means(self) -> np.ndarray:
        """Return the features' means. Those of rare sparse ones are estimated (collective)."""
        means, measured = self.statistics.density * self.statistics.max_abs, self._measured_features
        means *= self._typical_ratios[0]
        means[measured] = self.statistics.mean[measured]
        return means

    def estimate_second_moments(self, center: np.ndarray) -> np.ndarray:
        """Return each feature's mean((x - center)**2). It is estimated for rare sparse ones (collective)."""
        statistics, measured = self.statistics, self._measured_features
        moments = self._typical_ratios[1] * statistics.density
        moments *= statistics.max_abs
        moments *= statistics.max_abs
        moments[measured] = statistics.std[measured] ** 2 + (statistics.mean[measured] - center[measured]) ** 2
        return moments


def create_step_layer(
    dataset: Dataset,
    max_abs: np.ndarray,
    bounds: AccumulatorBounds,
    store: ParameterStore,
    batch_size: int,
    sums: np.ndarray,
) -> Any:
    """Return a layer over the store's weights, whose grids have headroom for each feature's update period."""
    periods, frequent_layout = store.periods, store.frequent_layout
    features = periods.features[: periods.level_stops[-1]]
    bound = max_abs.take(features)
    bound *= batch_size * bounds.max_gradient * bounds.max_sample_weight
    bound *= periods.list_periods()
    feature_map = FeatureMap(
        features, frequent_layout.feature_count, frequent_layout.size, frequent_layout.output_count
    )
    return create_layer(dataset.features, store.weights, sums, compute_rounding_constant(bound), feature_map, True)


def read_pending_sums(layers: list[Any]) -> np.ndarray:
    """Return the sums (features, outputs) that sparse `layers` hold for the features above level 0."""
    feature_map = layers[0].feature_map
    pending = np.zeros((len(feature_map.features), feature_map.output_count))
    for layer in layers:
        start = layer.stale_count[0]
        accumulated = layer.accumulators[feature_map.features[start:], : feature_map.output_count]
        pending[start:] += accumulated - layer.constants[start:, None]
    return pending[feature_map.frequent_count :]


def write_pending_sums(layer: Any, sums: np.ndarray) -> None:
    feature_map = layer.feature_map
    layer.accumulators[feature_map.features, : feature_map.output_count] = layer.constants[:, None]
    layer.accumulators[feature_map.features[feature_map.frequent_count :], : feature_map.output_count] += sums


class _LinearGradient(StepGradient):
    def __init__(
        self, objective: LinearObjective, store: ParameterStore, sampler: BatchSampler, limits_gradient: bool
    ) -> None:
        super().__init__(store, sampler)
        dataset, loss, layout = objective.dataset, objective.loss, store.frequent_layout
        bounds = compute_accumulator_bounds(dataset, loss, objective.communicator)
        # Each thread also copies out and adds its sums, so it needs several rows per weight of level 0.
        step_work = (
            estimate_row_work(dataset.features, layout.output_count) * len(sampler.rows) / sampler.steps_per_epoch
        )
        thread_count = max(
            1, min(objective.thread_count, int(step_work / (_MIN_STEP_WORK_PER_THREAD + 4 * layout.size)))
        )
        message = store.messages[-1]
        other_messages = allocate_aligned((thread_count - 1, -(-len(message) // 16) * 16), np.float64)
        self._layers = [
            create_step_layer(
                dataset, objective.statistics.max_abs, bounds, store, sampler.batch_size, own[TOTALS_SIZE:]
            )
            for own in (message, *other_messages)
        ]
        bias_start = TOTALS_SIZE + layout.output_count * layout.feature_count
        passes = row_kernel.create_row_passes(
            self._layers,
            dataset,
            loss,
            sampler.rows,
            sampler.starts,
            store.raw_bias,
            message,
            other_messages,
            bias_start,
        )
        scalars, self._control = passes[0].scalars, passes[0].control
        gradient_limit = bounds.max_gradient / (64 if limits_gradient and not loss.has_bounded_gradient else 1)
        scalars[row_kernel.GRADIENT_LIMIT : row_kernel.CONSTANT_FACTOR + 1] = gradient_limit, bounds.max_loss, 1
        bias_bound = sampler.batch_size * bounds.max_gradient * bounds.max_sample_weight
        scalars[row_kernel.BIAS_CONSTANT] = compute_rounding_constant(bias_bound)
        row_kernel.set_loss_grid(scalars, sampler.batch_size, bounds.max_loss * bounds.max_sample_weight)

        main, *self._workers = map(pack_arguments, passes)
        self._process_slice = bind_kernel(row_kernel.process_slice, main, 0, 0, 0, 0)
        self._serve_steps = [bind_kernel(row_kernel.serve_steps, worker) for worker in self._workers]
        self._flags = row_kernel.BEGIN | row_kernel.GRADIENT | row_kernel.END | row_kernel.FORK * (thread_count > 1)
        self._due_sizes = list(zip(store.periods.level_stops.tolist(), map(len, store.messages), strict=True))

    def compute_gradient(self, step: int, due_level: int, interrupt: bool) -> None:
        due_count, message_size = self._due_sizes[due_level]
        self._process_slice(step, due_count, message_size, self._flags + row_kernel.INTERRUPTED * interrupt)

    @contextmanager
    def run_steps(self) -> Iterator[None]:
        self._control[:] = 0
        futures = [get_thread_pool(os.getpid()).submit(serve) for serve in self._serve_steps]
        try:
            yield
        finally:
            self._control[row_kernel.SEQUENCE] = row_kernel.SHUTDOWN
            for future in futures:
                future.result()

    def get_pending_sums(self) -> np.ndarray:
        return read_pending_sums(self._layers) if len(self._due_sizes) > 1 else np.empty(0)

    def set_pending_sums(self, sums: np.ndarray) -> None:
        # An empty batch copies the weights into the layer, after which its accumulators are no longer reset.
        self.sampler.starts[:] = 0
        self._process_slice(0, 0, 0, row_kernel.BEGIN)
        write_pending_sums(self._layers[0], sums)
