"""Creating the layer (layers.py) that suits a shard's storage and an output count, and scoring rows with one."""

import math
from typing import Any

import numpy as np

from mpisgd.data.dataset import estimate_row_work, get_mean_row_length, view_read_only
from mpisgd.data.shard import Csr, Matrix
from mpisgd.objectives.layers import DenseLayer, DenseMulticlassLayer, FeatureMap, SparseLayer, SparseMulticlassLayer
from mpisgd.runtime.communicator import partition_evenly
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.memory import allocate_aligned
from mpisgd.runtime.simd import VECTOR_WIDTH, load_scalar, store_scalar
from mpisgd.runtime.threads import count_useful_threads, map_in_threads


def _create_sparse_layer(x: Csr, weights: np.ndarray, accumulators: np.ndarray, *fields: Any) -> Any:
    output_count = fields[0].output_count
    if output_count == 1:
        return SparseLayer(x, weights, accumulators, *fields)
    dots = allocate_aligned((2, -(-output_count // VECTOR_WIDTH) * VECTOR_WIDTH), weights.dtype)
    return SparseMulticlassLayer(x, weights, accumulators, *fields, dots, allocate_aligned((output_count,), np.float64))  # type: ignore[call-arg]


def create_layer(
    features: Matrix,
    weights: np.ndarray,
    sums: np.ndarray,
    constants: np.ndarray,
    feature_map: FeatureMap,
    is_shuffled: bool = False,
) -> Any:
    """Return a layer that reads the flat `weights` and writes the flat `sums`. Each thread needs its own.

    A dense layer's weights come first in both, as (outputs, features). `feature_map` locates a sparse layer's.
    """
    x, output_count, feature_count = view_read_only(features), feature_map.output_count, features.shape[1]
    if not isinstance(x, Csr):
        fields = x, weights[: output_count * feature_count], sums[: output_count * feature_count], constants
        if output_count > 1:
            return DenseMulticlassLayer(*fields, np.zeros(VECTOR_WIDTH, np.int64))
        return DenseLayer(*fields, 48 if feature_count < 128 else 16)  # a short row takes less time than a fetch
    if output_count == 1:
        # The two arrays overlap: each feature has 8 bytes for its accumulator, then 8 for its weight.
        records = allocate_aligned((2 * feature_count + 1,), np.float64)
        accumulators, copies = records[:-1].reshape(-1, 2), records[1:].view(weights.dtype).reshape(feature_count, -1)
    else:
        accumulators = allocate_aligned((feature_count, output_count), np.float64)
        copies = allocate_aligned((feature_count, output_count), weights.dtype)
    stale_count = np.array([len(feature_map.features)])
    prefetch_length = min(math.ceil(1.5 * get_mean_row_length(x)), 256) * is_shuffled
    return _create_sparse_layer(
        x, copies, accumulators, feature_map, weights, sums, constants, stale_count, prefetch_length
    )


def create_scoring_layer(features: Matrix, weights: np.ndarray) -> Any:
    """Return a layer that can only score. It is fastest if sparse rows come with Fortran-ordered `weights`.

    weights: float64 (outputs, features).
    """
    feature_map, empty = FeatureMap(np.empty(0, np.int32), 0, 0, len(weights)), np.empty(0)
    if not isinstance(features, Csr):
        return create_layer(features, weights.ravel(), empty, empty, feature_map)
    fields = feature_map, empty, empty, empty, np.zeros(1, np.int64), 0
    return _create_sparse_layer(view_read_only(features), np.ascontiguousarray(weights.T), np.empty((0, 0)), *fields)


@kernel
def _score_rows(layer: Any, rows: np.ndarray, scores: np.ndarray, tile: np.ndarray) -> None:
    output_count = len(tile)
    for start in range(0, len(rows), VECTOR_WIDTH):
        count = min(VECTOR_WIDTH, len(rows) - start)
        layer.compute_scores(rows, start, count, tile)
        for i in range(count):
            for c in range(output_count):
                store_scalar(scores, (start + i) * output_count + c, load_scalar(tile, c * VECTOR_WIDTH + i))


def score_rows(layers: list[Any], rows: np.ndarray, output_count: int) -> np.ndarray:
    """Return float64 (rows, outputs) scores without biases. `layers` has one for each thread, with equal weights."""
    scores = np.empty((len(rows), output_count))

    def score_partition(index: int) -> None:
        part = slice(*partition_evenly(len(rows), index, len(layers)))
        _score_rows(layers[index], rows[part], scores[part], np.empty((output_count, VECTOR_WIDTH)))

    map_in_threads(score_partition, range(len(layers)))
    return scores


def compute_linear_scores(
    features: Matrix, weights: np.ndarray, rows: np.ndarray | None = None, thread_count: int = 1
) -> np.ndarray:
    """Return `features[rows] @ weights.T`. Unlike BLAS, it rounds a row the same way wherever the row lies."""
    rows = np.arange(features.shape[0], dtype=np.uint32) if rows is None else rows
    work = estimate_row_work(features, len(weights)) * len(rows)
    weights = np.asarray(weights, np.float64, order="F" if isinstance(features, Csr) else "C")
    layers = [create_scoring_layer(features, weights) for _ in range(count_useful_threads(thread_count, work))]
    return score_rows(layers, rows, len(weights))
