"""The one kernel that applies an optimizer, with the penalties, to a range of weights.

Weights are stored in the input's units, ready for scoring. An optimizer sees scaled coordinates: with u for a
weight's COORDINATE_SCALE, it gets g = u * gradient + L2 * w, and w moves by -learning_rate * u * direction.

L1 is a soft threshold with a memory. A plain one would leave a weight that belongs at zero fluctuating with the
batches' noise. L1_SUBGRADIENT, p in [-1, 1], is a running estimate of the subgradient of |w|, so that a weight
leaves zero only when the gradients of many steps together exceed the penalty:

    s = learning_rate * u * step_scale;   v = w - learning_rate * u * direction + s * L1_MEMORY * p
    t = s * (L1_MEMORY + L1);   w = v - clip(v, -t, t);   p = clip(v, -t, t) / t

Its fixed points are the objective's, and with L1_MEMORY = 0 it is the plain proximal step.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from mpisgd.optimizers import OPTIMIZERS, Hyperparameters, Optimizer, State
from mpisgd.runtime.jit import compile_function_pointer
from mpisgd.runtime.simd import VECTOR_WIDTH, cast_like, load, maximum, minimum, store

# The fields of a weight. The optimizer's slots follow, and then, under an L1 penalty, the three of L1.
WEIGHT, COORDINATE_SCALE, L2, FIRST_SLOT = range(4)
L1, L1_MEMORY, L1_SUBGRADIENT = range(3)


def count_fields(optimizer: Optimizer, has_l1: bool) -> int:
    return FIRST_SLOT + optimizer.slot_count + 3 * has_l1


class UpdateScalars(NamedTuple):
    learning_rate: float
    gradient_factor: float  # turns summed gradients into the clipped mean
    penalty_factor: float  # the number of steps since the weights' last update
    hyperparameters: Hyperparameters
    has_l1: bool


@cache
def compile_update_kernel(name: str, weight_type: np.dtype, gradient_type: np.dtype) -> int:
    """Return the address of `f(fields, gradient_sums, start, stop, scalars)`, which updates weights [start, stop).

    `fields` is (field count, stride).
    """
    optimizer = OPTIMIZERS[name]
    function, is_decoupled, l1_fields = optimizer.function, optimizer.is_decoupled, FIRST_SLOT + optimizer.slot_count

    def update_range(fields: np.ndarray, sums: np.ndarray, start: int, stop: int, scalars: UpdateScalars) -> None:
        stride = fields.shape[1]
        for i in range(start, stop, VECTOR_WIDTH):
            n = stop - i
            weight = load(fields, i + WEIGHT * stride, n)
            scale = load(fields, i + COORDINATE_SCALE * stride, n)
            decay = load(fields, i + L2 * stride, n) * weight * scalars.penalty_factor
            g = cast_like(load(sums, i, n) * scalars.gradient_factor, fields) * scale
            state = State(fields, i + FIRST_SLOT * stride, stride, n)
            direction, step_scale = function(g if is_decoupled else g + decay, state, scalars.hyperparameters)
            weight = weight - scalars.learning_rate * scale * (direction + decay if is_decoupled else direction)
            if scalars.has_l1:
                step_size = scalars.learning_rate * scale * step_scale
                memory = step_size * load(fields, i + (l1_fields + L1_MEMORY) * stride, n)
                threshold = memory + step_size * load(fields, i + (l1_fields + L1) * stride, n) * scalars.penalty_factor
                weight = weight + memory * load(fields, i + (l1_fields + L1_SUBGRADIENT) * stride, n)
                clipped = minimum(maximum(weight, -threshold), threshold)
                store(fields, i + (l1_fields + L1_SUBGRADIENT) * stride, n, clipped / maximum(threshold, 1e-37))
                weight = weight - clipped
            store(fields, i + WEIGHT * stride, n, weight)

    scalars = UpdateScalars(1.0, 1.0, 1.0, Hyperparameters(1.0, 1.0, 1.0, 1.0), False)
    example = np.empty((0, 0), weight_type), np.empty(0, gradient_type), 0, 0, scalars
    return compile_function_pointer(update_range, f"update_{name}", *example)
