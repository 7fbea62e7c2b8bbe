"""The objective of a multilayer perceptron, and its gradient by BLAS on preallocated buffers."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from mpisgd.activations import Activation
from mpisgd.data.dataset import Dataset, gather_centered
from mpisgd.data.sampler import BatchSampler
from mpisgd.losses import Loss, evaluate_loss
from mpisgd.objectives.full_batch import sum_sample_weights
from mpisgd.objectives.layer_factory import create_scoring_layer, score_rows
from mpisgd.objectives.linear import create_step_layer, read_pending_sums, write_pending_sums
from mpisgd.objectives.objective import Objective, StepGradient, compute_accumulator_bounds, compute_center_shift
from mpisgd.parameters.store import ParameterStore
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.memory import allocate_aligned
from mpisgd.runtime.simd import VECTOR_WIDTH

type Layer = tuple[np.ndarray, np.ndarray]  # weights (outputs, inputs) and biases (outputs,)

MAX_TILE_ROW_COUNT = 2048  # bounds the buffers, whatever the batch size


def split_layers(flat: np.ndarray, sizes: tuple[int, ...]) -> list[Layer]:
    """Return views of each layer's weights and biases, for `sizes` from the input to the output."""
    layers, start = [], 0
    for input_count, output_count in pairwise(sizes):
        middle = start + output_count * input_count
        layers.append((flat[start:middle].reshape(output_count, input_count), flat[middle : middle + output_count]))
        start = middle + output_count
    return layers


def count_weights(sizes: tuple[int, ...]) -> int:
    return sum(output_count * (input_count + 1) for input_count, output_count in pairwise(sizes))


@kernel
def _begin_accumulation(layer: Any) -> None:
    layer.begin_accumulation(1.0)


@kernel
def _accumulate_rows(layer: Any, rows: np.ndarray, gradients: np.ndarray, limit: float, due_count: int) -> None:
    tile = np.zeros((gradients.shape[1], VECTOR_WIDTH))
    for start in range(0, len(rows), VECTOR_WIDTH):
        count = min(VECTOR_WIDTH, len(rows) - start)
        for i in range(count):
            for c in range(len(tile)):
                tile[c, i] = max(-limit, min(limit, gradients[start + i, c]))
        layer.accumulate_rows(rows, start, count, tile, False)
    layer.end_accumulation(1.0, due_count)


class MlpObjective(Objective):
    """The first layer multiplies centered dense rows by BLAS or, if `is_wide`, raw sparse rows by a sparse layer."""

    def __init__(
        self,
        loss: Loss,
        activation: Activation,
        sizes: tuple[int, ...],
        max_abs: np.ndarray,
        is_wide: bool,
        precision: str,
        *arguments: Any,
    ) -> None:
        """`arguments` are those of Objective."""
        super().__init__(*arguments)
        self.loss, self.activation, self.sizes, self.max_abs, self.is_wide = loss, activation, sizes, max_abs, is_wide
        self.sum_type, self._typed_center = np.float64 if is_wide else precision, self.center.astype(precision)
        buffer_sizes = (0 if is_wide else sizes[0], *sizes[1:])
        self.activations = [allocate_aligned((MAX_TILE_ROW_COUNT, size), precision) for size in buffer_sizes]

    def get_gradient_center(self) -> np.ndarray:
        return self.center if self.is_wide else np.zeros_like(self.center)

    def bind_gradient(self, store: ParameterStore, sampler: BatchSampler, limits_gradient: bool) -> StepGradient:
        return _MlpGradient(self, store, sampler)

    def run_forward(
        self, layers: list[Layer], score_sparse: Callable[[np.ndarray], np.ndarray], dataset: Dataset, rows: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Fill `activations`. Return the summed loss, and its derivatives (rows, outputs)."""
        values = [buffer[: len(rows)] for buffer in self.activations]
        for k, (weights, biases) in enumerate(layers):
            if k:
                self.activation.apply(values[k])
            elif self.is_wide:
                values[1][:] = score_sparse(rows)
                continue
            else:
                gather_centered(dataset.features, rows, self._typed_center, values[0])
            np.matmul(values[k], weights.T, out=values[k + 1])
            values[k + 1] += biases
        losses, gradients, _ = evaluate_loss(self.loss, dataset.add_offsets(values[-1], rows), dataset.targets[rows])
        sample_weights = dataset.get_sample_weights(rows)
        return float(losses @ sample_weights), gradients * sample_weights[:, None]

    def compute_mean_loss(self, weights: np.ndarray, dataset: Dataset) -> float:
        layers, rows = split_layers(weights.astype(self._typed_center.dtype), self.sizes), dataset.list_rows()
        if self.is_wide:
            sparse_layer = create_scoring_layer(dataset.features, layers[0][0].astype(np.float64))
            raw_bias = layers[0][1] - compute_center_shift(layers[0][0], self.center)

        def score_sparse(rows: np.ndarray) -> np.ndarray:
            return score_rows([sparse_layer], rows, self.sizes[1]) + raw_bias

        tiles = (rows[start : start + MAX_TILE_ROW_COUNT] for start in range(0, len(rows), MAX_TILE_ROW_COUNT))
        loss = sum(self.run_forward(layers, score_sparse, dataset, tile)[0] for tile in tiles)
        return sum(self.communicator.allgather(loss)) / sum_sample_weights(dataset, self.communicator)


class _MlpGradient(StepGradient):
    def __init__(self, objective: MlpObjective, store: ParameterStore, sampler: BatchSampler) -> None:
        super().__init__(store, sampler)
        self._objective, sizes = objective, (store.frequent_layout.feature_count, *objective.sizes[1:])
        self._layers, self._sums = split_layers(store.weights, sizes), split_layers(store.gradient_sums, sizes)
        self._gradients = [np.empty_like(values) for values in objective.activations[1:]]
        self._ones = np.ones(MAX_TILE_ROW_COUNT, store.dtype)
        if objective.is_wide:
            bounds = compute_accumulator_bounds(objective.dataset, objective.loss, objective.communicator)
            bounds = bounds._replace(max_gradient=64 * bounds.max_gradient)  # later layers may amplify it
            self._gradient_limit = bounds.max_gradient * bounds.max_sample_weight
            self._sparse_layer = create_step_layer(
                objective.dataset, objective.max_abs, bounds, store, sampler.batch_size, store.gradient_sums
            )

    def _score_sparse(self, rows: np.ndarray) -> np.ndarray:
        return score_rows([self._sparse_layer], rows, self._objective.sizes[1]) + self.store.raw_bias

    def _run_backward(self, rows: np.ndarray, output_gradients: np.ndarray, due_count: int) -> None:
        """Overwrite the sums with these rows' gradient, from the activations of the forward pass."""
        objective, gradients = self._objective, self._gradients[-1][: len(rows)]
        gradients[:] = output_gradients
        for k in reversed(range(len(self._layers))):
            inputs, (weight_sums, bias_sums) = objective.activations[k][: len(rows)], self._sums[k]
            np.matmul(self._ones[: len(rows)], gradients, out=bias_sums)
            if k == 0 and objective.is_wide:
                _accumulate_rows(self._sparse_layer, rows, gradients, self._gradient_limit, due_count)
            else:
                np.matmul(gradients.T, inputs, out=weight_sums)
            if k:
                gradients = np.matmul(gradients, self._layers[k][0], out=self._gradients[k - 1][: len(rows)])
                objective.activation.backpropagate(gradients, inputs)

    def compute_gradient(self, step: int, due_level: int, interrupt: bool) -> None:
        objective, rows, loss = self._objective, self.sampler.get_slice(step), 0.0
        # A sparse layer accumulates over the tiles by itself.
        start = self._sums[0][0].size if objective.is_wide else 0
        sums = self.store.gradient_sums[start : self.store.frequent_layout.size]
        if objective.is_wide:
            _begin_accumulation(self._sparse_layer)
        for tile_start in range(0, max(len(rows), 1), MAX_TILE_ROW_COUNT):
            tile, earlier_sums = rows[tile_start : tile_start + MAX_TILE_ROW_COUNT], sums.copy() if tile_start else None
            tile_loss, gradients = objective.run_forward(self._layers, self._score_sparse, objective.dataset, tile)
            self._run_backward(tile, gradients, int(self.store.periods.level_stops[due_level]))
            loss += tile_loss
            if earlier_sums is not None:
                sums += earlier_sums
        self._set_batch_totals(loss, len(rows), interrupt)

    def get_pending_sums(self) -> np.ndarray:
        return read_pending_sums([self._sparse_layer]) if len(self.store.messages) > 1 else np.empty(0)

    def set_pending_sums(self, sums: np.ndarray) -> None:
        _begin_accumulation(self._sparse_layer)
        write_pending_sums(self._sparse_layer, sums)
