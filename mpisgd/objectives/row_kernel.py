"""The pass over a linear model's rows: score, loss, derivative and exact accumulation, fused for 16 rows at a time.

It serves an SGD step's slice and a full batch alike. Each thread has its own arguments, as each rank has.
"""

from typing import Any, NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.losses import Loss, compile_loss_kernel
from mpisgd.parameters.step_kernel import INTERRUPT, LOSS, LOSS_REMAINDER, ROW_COUNT
from mpisgd.runtime.jit import KernelArguments, call_function_pointer, inline, kernel
from mpisgd.runtime.memory import allocate_aligned
from mpisgd.runtime.reproducible_sum import compute_rounding_constant, quantize, set_sticky_bit
from mpisgd.runtime.simd import (
    VECTOR_WIDTH,
    cast_like,
    load,
    load_scalar,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    store,
    store_scalar,
)
from mpisgd.runtime.spin import publish_counter, wait_for_counter

# The flags of a call. BEGIN resets the sums, and END writes out those of the due features.
BEGIN, END, GRADIENT, CURVATURE, INTERRUPTED, FORK = (1 << bit for bit in range(6))
# Its float64 scalars. A row's unweighted derivative and loss are clipped to the limits, which also replace NaN.
PARAMETER, SMOOTHING, GRADIENT_LIMIT, LOSS_LIMIT, CONSTANT_FACTOR = range(5)
BIAS_CONSTANT, LOSS_CONSTANT, REMAINDER_CONSTANT = range(5, 8)
# The int64 control block of a step's threads: the main thread's request, then a cache line for each thread's reply.
SEQUENCE, _STEP, _DUE_COUNT, _MESSAGE_SIZE = range(4)
CONTROL_STRIDE, SHUTDOWN = 16, 2**62

_PREFETCH_DISTANCE = 48  # rows


class RowPass(NamedTuple):
    layer: Any
    targets: np.ndarray
    sample_weights: np.ndarray
    offsets: np.ndarray  # empty if there are none
    rows: np.ndarray  # step k's slice is rows[starts[k] : starts[k + 1]]
    starts: np.ndarray
    raw_bias: np.ndarray
    loss_kernel: int  # an address
    scalars: np.ndarray
    thread_index: int
    messages: np.ndarray  # (other threads, size): their batch totals and sums
    control: np.ndarray
    # The outputs. The first two are views of this thread's message.
    message: np.ndarray
    bias_sums: np.ndarray
    maxima: np.ndarray  # (2, 16): the largest weighted loss and |factor| of each lane
    # Scratch
    scores: np.ndarray  # (outputs, 16)
    curvatures: np.ndarray
    bias_lanes: np.ndarray
    values: np.ndarray  # (16,)
    row_weights: np.ndarray
    row_offsets: np.ndarray


def create_row_passes(
    layers: list[Any],
    dataset: Dataset,
    loss: Loss,
    rows: np.ndarray,
    starts: np.ndarray,
    raw_bias: np.ndarray,
    message: np.ndarray,
    other_messages: np.ndarray,
    bias_start: int,
) -> list[RowPass]:
    """Return each thread's arguments. They share `scalars`. The bias sums are at `bias_start` in each message."""
    scalars, control = np.zeros(REMAINDER_CONSTANT + 1), allocate_aligned((len(layers) * CONTROL_STRIDE,), np.int64)
    scalars[PARAMETER], passes = loss.parameter, []
    offsets = np.empty(0, np.float32) if dataset.offsets is None else dataset.offsets
    for index, (layer, own) in enumerate(zip(layers, [message, *other_messages], strict=True)):
        tiles = allocate_aligned((3 * len(raw_bias) + 5, VECTOR_WIDTH), np.float64)
        tiles[1] = 1
        scores, curvatures, bias_lanes = tiles[5:].reshape(3, -1, VECTOR_WIDTH)
        passes.append(
            RowPass(
                layer, dataset.targets, dataset.sample_weights, offsets, rows, starts, raw_bias,
                compile_loss_kernel(loss.name), scalars, index, other_messages, control, own,
                own[bias_start : bias_start + len(raw_bias)], tiles[2:4], scores, curvatures, bias_lanes, tiles[0],
                tiles[1], tiles[4],
            )
        )  # fmt: skip
    return passes


def set_loss_grid(scalars: np.ndarray, row_count: int, max_weighted_loss: float) -> None:
    scalars[LOSS_CONSTANT] = compute_rounding_constant(row_count * max_weighted_loss)
    scalars[REMAINDER_CONSTANT] = compute_rounding_constant(row_count * scalars[LOSS_CONSTANT] * 2.0**-52)


@inline
def _gather_tile(source: np.ndarray, rows: np.ndarray, start: int, count: int, tile: np.ndarray) -> None:
    for i in range(count):
        prefetch(source, load_scalar(rows, min(start + i + _PREFETCH_DISTANCE, len(rows) - 1)))
        store_scalar(tile, i, load_scalar(source, load_scalar(rows, start + i)))


@inline
def _process_rows(work: RowPass, start: int, stop: int, due_count: int, flags: int) -> None:
    layer, rows, scores, scalars, totals = work.layer, work.rows, work.scores, work.scalars, work.message
    gradient_limit, loss_limit, bias_constant = scalars[GRADIENT_LIMIT], scalars[LOSS_LIMIT], scalars[BIAS_CONSTANT]
    loss_constant, remainder_constant = scalars[LOSS_CONSTANT], scalars[REMAINDER_CONSTANT]
    is_curvature, accumulates = flags & CURVATURE != 0, flags & (GRADIENT | CURVATURE) != 0
    if flags & BEGIN:
        layer.begin_accumulation(scalars[CONSTANT_FACTOR])
        totals[LOSS], totals[LOSS_REMAINDER], totals[ROW_COUNT] = 0.0, 0.0, 0.0
        store(work.maxima, 0, VECTOR_WIDTH, 0.0), store(work.maxima, VECTOR_WIDTH, VECTOR_WIDTH, 0.0)
        for c in range(len(scores)):
            store(work.bias_lanes, c * VECTOR_WIDTH, VECTOR_WIDTH, 0.0)
    loss = remainder = cast_like(0.0, scores)
    for tile_start in range(start, stop, VECTOR_WIDTH):
        count = min(VECTOR_WIDTH, stop - tile_start)
        _gather_tile(work.targets, rows, tile_start, count, work.values)
        if len(work.sample_weights):
            _gather_tile(work.sample_weights, rows, tile_start, count, work.row_weights)
        layer.compute_scores(rows, tile_start, count, scores)
        for c in range(len(scores)):
            score = load(scores, c * VECTOR_WIDTH, count) + load_scalar(work.raw_bias, c)
            store(scores, c * VECTOR_WIDTH, VECTOR_WIDTH, score)
        if len(work.offsets):
            _gather_tile(work.offsets, rows, tile_start, count, work.row_offsets)
            store(scores, 0, VECTOR_WIDTH, load(scores, 0, count) + load(work.row_offsets, 0, count))
        call_function_pointer(
            work.loss_kernel, (scores, work.curvatures, work.values, scalars[PARAMETER], scalars[SMOOTHING])
        )
        weight = load(work.row_weights, 0, count)
        value = minimum(loss_limit, load(work.values, 0, count)) * weight
        store(work.maxima, 0, VECTOR_WIDTH, maximum(load(work.maxima, 0, VECTOR_WIDTH), value))
        coarse = quantize(value, loss_constant)
        loss, remainder = loss + coarse, remainder + quantize(value - coarse, remainder_constant)
        if accumulates:
            max_factor = load(work.maxima, VECTOR_WIDTH, VECTOR_WIDTH)
            for c in range(len(scores)):
                index = c * VECTOR_WIDTH
                factor = load(work.curvatures, index, count) if is_curvature else load(scores, index, count)
                factor = maximum(-gradient_limit, minimum(gradient_limit, factor)) * weight
                max_factor = maximum(max_factor, abs(factor))
                store(scores, index, VECTOR_WIDTH, set_sticky_bit(factor))
                running = load(work.bias_lanes, index, VECTOR_WIDTH)
                store(work.bias_lanes, index, VECTOR_WIDTH, running + quantize(factor, bias_constant))
            store(work.maxima, VECTOR_WIDTH, VECTOR_WIDTH, max_factor)
            layer.accumulate_rows(rows, tile_start, count, scores, is_curvature)
    totals[LOSS] += reduce_sum(loss)
    totals[LOSS_REMAINDER] += reduce_sum(remainder)
    totals[ROW_COUNT] += stop - start
    totals[INTERRUPT] = flags & INTERRUPTED
    if flags & END and accumulates:
        layer.end_accumulation(scalars[CONSTANT_FACTOR], due_count)
        for c in range(len(scores)):
            work.bias_sums[c] = reduce_sum(load(work.bias_lanes, c * VECTOR_WIDTH, VECTOR_WIDTH))


@inline
def _process_slice(work: RowPass, step: int, due_count: int, message_size: int, flags: int) -> None:
    control, thread_count = work.control, len(work.messages) + 1
    sequence = control[SEQUENCE] + 1
    if flags & FORK:
        control[_STEP], control[_DUE_COUNT], control[_MESSAGE_SIZE] = step, due_count, message_size
        publish_counter(control, SEQUENCE, sequence)
    start, row_count = work.starts[step], work.starts[step + 1] - work.starts[step]
    stop = start + row_count * (work.thread_index + 1) // thread_count
    _process_rows(work, start + row_count * work.thread_index // thread_count, stop, due_count, flags)
    for index in range(1, thread_count if flags & FORK else 1):
        wait_for_counter(control, index * CONTROL_STRIDE, sequence)
        for i in range(0, message_size, VECTOR_WIDTH):
            other = load(work.messages, (index - 1) * work.messages.shape[1] + i, message_size - i)
            store(work.message, i, message_size - i, load(work.message, i, message_size - i) + other)


@kernel
def process_slice(packed: KernelArguments, step: int, due_count: int, message_size: int, flags: int) -> None:
    """Process this thread's part of a slice. With FORK, also have the other threads process theirs, and add them."""
    _process_slice(packed.arguments, step, due_count, message_size, flags)


@kernel
def serve_steps(packed: KernelArguments) -> None:
    """Process this thread's part of each step that the main thread forks, until the sequence is SHUTDOWN."""
    control, reply = packed.arguments.control, packed.arguments.thread_index * CONTROL_STRIDE
    flags: Any = np.int64(BEGIN | GRADIENT | END)  # not a literal type, which would compile the kernel again
    while True:
        sequence = control[reply] + 1
        wait_for_counter(control, SEQUENCE, sequence)
        if control[SEQUENCE] == SHUTDOWN:
            return
        process_slice(packed, control[_STEP], control[_DUE_COUNT], control[_MESSAGE_SIZE], flags)
        publish_counter(control, reply, sequence)
