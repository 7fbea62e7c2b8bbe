"""The update of an SGD step, from the reduced gradient: centering, clipping, preconditioning, and each due level."""

from typing import Any, NamedTuple

import numpy as np

from mpisgd.optimizers import Hyperparameters
from mpisgd.parameters.update_kernel import COORDINATE_SCALE, L2, UpdateScalars
from mpisgd.runtime.jit import KernelArguments, call_function_pointer, inline, kernel
from mpisgd.runtime.simd import VECTOR_WIDTH, cast_like, fma, load, load_scalar, reduce_sum, store, store_scalar, where

# The batch totals that precede the gradient in a step's Allreduce. The loss is in two parts, each on its own grid.
LOSS, LOSS_REMAINDER, ROW_COUNT, INTERRUPT = range(4)
TOTALS_SIZE = 8  # padded, so that the gradient is aligned


class LowRankPreconditioner(NamedTuple):
    """P = I - sum_k shrinkage[k] v_k v_k', for each output's gradient in scaled coordinates, with the bias last."""

    eigenvectors: np.ndarray  # (rank, features + 1) float64
    shrinkage: np.ndarray  # (rank,)


class StepArguments(NamedTuple):
    fields: np.ndarray  # (field count, stride), see update_kernel.py
    gradient_sums: np.ndarray
    batch_totals: np.ndarray
    running_totals: np.ndarray  # the loss and the row count since the last history record
    update_kernel: int  # an address
    hyperparameters: Hyperparameters
    max_gradient_norm: float  # zero for no clipping
    has_l1: bool
    steps_per_epoch: int
    level_stops: np.ndarray  # (levels,) where each level's weights end
    rate_sums: np.ndarray  # (levels,) the learning rates since each level's last update
    # Kernels see raw rows, while the first layer's biases belong to centered ones.
    center: np.ndarray  # (features of level 0,) float64
    centered_starts: np.ndarray  # the start of each 16 features that include a centered one
    raw_bias: np.ndarray  # (outputs,) float64
    preconditioner: LowRankPreconditioner
    projections: np.ndarray  # (rank,) scratch
    scratch: np.ndarray  # (features of level 0 + 1,)


@inline
def _center_gradient(step: StepArguments) -> None:
    feature_count, output_count, sums = len(step.center), len(step.raw_bias), step.gradient_sums
    for c in range(output_count):
        bias_sum = load_scalar(sums, output_count * feature_count + c)
        for k in range(len(step.centered_starts)):
            j = step.centered_starts[k]
            index, n = c * feature_count + j, feature_count - j
            store(sums, index, n, fma(load(step.center, j, n), -bias_sum, load(sums, index, n)))


@inline
def _compute_raw_bias(step: StepArguments) -> None:
    feature_count, output_count = len(step.center), len(step.raw_bias)
    for c in range(output_count):
        shift = cast_like(0.0, step.center)
        for k in range(len(step.centered_starts)):
            j = step.centered_starts[k]
            n = feature_count - j
            shift = fma(load(step.center, j, n), load(step.fields, c * feature_count + j, n), shift)
        step.raw_bias[c] = load_scalar(step.fields, output_count * feature_count + c) - reduce_sum(shift)


@inline
def _precondition_gradient(step: StepArguments, factor: float) -> None:
    """Change the sums so that the optimizer gets P g, where g includes the L2 penalty."""
    eigenvectors, shrinkage = step.preconditioner
    fields, sums, scratch, stride = step.fields, step.gradient_sums, step.scratch, step.fields.shape[1]
    rank, size = eigenvectors.shape
    feature_count, output_count = size - 1, len(step.raw_bias)
    for c in range(output_count):
        start, bias = c * feature_count, output_count * feature_count + c
        for j in range(0, feature_count, VECTOR_WIDTH):
            index, n = start + j, feature_count - j
            decay = load(fields, L2 * stride + index, n) * load(fields, index, n)
            scale = load(fields, COORDINATE_SCALE * stride + index, n)
            store(scratch, j, n, fma(load(sums, index, n) * factor, scale, decay))
        bias_scale = fields[COORDINATE_SCALE, bias]
        scratch[feature_count] = sums[bias] * factor * bias_scale
        for k in range(rank):
            dot = cast_like(0.0, eigenvectors)
            for j in range(0, size, VECTOR_WIDTH):
                dot = fma(load(eigenvectors, k * size + j, size - j), load(scratch, j, size - j), dot)
            store_scalar(step.projections, k, reduce_sum(dot) * load_scalar(shrinkage, k) / factor)
        for j in range(0, size, VECTOR_WIDTH):
            removed = cast_like(0.0, eigenvectors)
            for k in range(rank):
                removed = fma(load(eigenvectors, k * size + j, size - j), load_scalar(step.projections, k), removed)
            store(scratch, j, size - j, removed)
        for j in range(0, feature_count, VECTOR_WIDTH):
            index, n = start + j, feature_count - j
            scale = load(fields, COORDINATE_SCALE * stride + index, n)
            store(sums, index, n, load(sums, index, n) - where(scale > 0.0, load(scratch, j, n) / scale, 0.0))
        sums[bias] -= scratch[feature_count] / bias_scale if bias_scale else 0.0


@inline
def _compute_gradient_norm(step: StepArguments, stop: int) -> float:
    squares = cast_like(0.0, step.raw_bias)
    for i in range(0, stop, VECTOR_WIDTH):
        scale = load(step.fields, COORDINATE_SCALE * step.fields.shape[1] + i, stop - i)
        g = cast_like(load(step.gradient_sums, i, stop - i), step.raw_bias) * scale
        squares = fma(g, g, squares)
    return np.sqrt(reduce_sum(squares))


@inline
def _apply_step(step: StepArguments, rate: float, number: int, epoch: int, index: int, due_level: int) -> bool:
    totals = step.batch_totals
    step.running_totals[0] += np.float64(totals[LOSS]) + totals[LOSS_REMAINDER]
    step.running_totals[1] += totals[ROW_COUNT]
    _center_gradient(step)
    factor: Any = 1.0 / np.float64(totals[ROW_COUNT])
    if step.max_gradient_norm > 0:
        factor = min(factor, step.max_gradient_norm / _compute_gradient_norm(step, step.level_stops[due_level]))
    if len(step.projections):
        _precondition_gradient(step, factor)
    _, momentum, beta2, epsilon = step.hyperparameters
    start = 0
    for level in range(len(step.level_stops)):
        step.rate_sums[level] += rate
        if level <= due_level:
            elapsed = np.float64((index & ((1 << level) - 1)) + 1)
            update_number = epoch * (((step.steps_per_epoch - 1) >> level) + 1) + (index >> level) + 1
            hyperparameters = Hyperparameters(np.float64(update_number if level else number), momentum, beta2, epsilon)
            scalars = UpdateScalars(step.rate_sums[level] / elapsed, factor, elapsed, hyperparameters, step.has_l1)
            stop = step.level_stops[level]
            call_function_pointer(step.update_kernel, (step.fields, step.gradient_sums, start, stop, scalars))
            step.rate_sums[level], start = 0.0, stop
    _compute_raw_bias(step)
    return totals[INTERRUPT] > 0


@kernel
def apply_step(packed: KernelArguments, rate: float, number: int, epoch: int, index: int, due_level: int) -> bool:
    """Apply the step `index` of `epoch`, which is step `number` (from 1) of all. Return whether to interrupt."""
    return _apply_step(packed.arguments, rate, number, epoch, index, due_level)


@kernel
def compute_raw_bias(packed: KernelArguments) -> None:
    _compute_raw_bias(packed.arguments)
