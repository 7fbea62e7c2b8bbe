"""The weights, the optimizer's state and a step's gradient, of which every rank holds a replica.

They are stored in the order in which they become due (update_periods.py):

    [level 0 features (outputs, features) | biases | later layers | the other levels' features (features, outputs)]
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpisgd.optimizers import Hyperparameters, Optimizer
from mpisgd.parameters import step_kernel
from mpisgd.parameters.layout import ParameterLayout, Penalty
from mpisgd.parameters.step_kernel import TOTALS_SIZE, LowRankPreconditioner
from mpisgd.parameters.update_kernel import (
    COORDINATE_SCALE,
    FIRST_SLOT,
    L1,
    L1_MEMORY,
    L1_SUBGRADIENT,
    L2,
    WEIGHT,
    compile_update_kernel,
    count_fields,
)
from mpisgd.parameters.update_periods import UpdatePeriods
from mpisgd.runtime.jit import bind_kernel, kernel, pack_arguments
from mpisgd.runtime.memory import allocate_aligned
from mpisgd.runtime.simd import VECTOR_WIDTH
from mpisgd.settings import Settings

_TRANSPOSE_TILE = 32  # features


@kernel
def transpose_features(by_output: np.ndarray, features: np.ndarray, by_feature: np.ndarray, is_gather: bool) -> None:
    """Copy by_output[c, features[k]] to by_feature[k, c] if `is_gather`, or else back."""
    for start in range(0, len(features), _TRANSPOSE_TILE):
        for c in range(len(by_output)):
            for k in range(start, min(start + _TRANSPOSE_TILE, len(features))):
                if is_gather:
                    by_feature[k, c] = by_output[c, features[k]]
                else:
                    by_output[c, features[k]] = by_feature[k, c]


class ParameterStore:
    """A step fills `gradient_sums` and `batch_totals`, reduces `messages[due level]`, and calls `apply_step`.

    The first layer's biases belong to rows with `center` subtracted; `raw_bias` is for raw rows.
    """

    apply_step: Callable[[float, int, int, int, int], bool]  # see step_kernel.py

    def __init__(
        self,
        layout: ParameterLayout,
        periods: UpdatePeriods,
        center: np.ndarray,
        optimizer: Optimizer,
        settings: Settings,
        steps_per_epoch: int,
        sum_type: Any,
    ) -> None:
        self.layout, self.periods, self.dtype = layout, periods, np.dtype(settings.precision)
        self._optimizer, self._settings, self._steps_per_epoch = optimizer, settings, steps_per_epoch
        frequent_count = int(periods.level_stops[0])
        self._frequent_features, self._periodic_features = np.split(periods.features, [frequent_count])
        self.frequent_layout = layout._replace(feature_count=frequent_count)
        self.level_stops = self.frequent_layout.size + (periods.level_stops - frequent_count) * layout.output_count
        # An odd number of cache lines apart, so that a weight's fields do not compete for one cache set.
        stride = (layout.size // VECTOR_WIDTH + 1 | 1) * VECTOR_WIDTH
        self._fields = allocate_aligned((count_fields(optimizer, settings.l1 > 0), stride), self.dtype)
        self.weights = self._fields[WEIGHT, : layout.size]
        message = allocate_aligned((TOTALS_SIZE + int(self.level_stops[-1]),), sum_type)
        self.messages = [message[: TOTALS_SIZE + stop] for stop in self.level_stops]
        self.batch_totals, self.gradient_sums = message[:TOTALS_SIZE], message[TOTALS_SIZE:]
        self.raw_bias, self._center = np.zeros(layout.output_count), center[self._frequent_features]
        self._running_totals, self._rate_sums = np.zeros(2), np.zeros(len(self.level_stops))
        l1_subgradient = [FIRST_SLOT + optimizer.slot_count + L1_SUBGRADIENT] if settings.l1 else []
        self._state_fields = [*range(FIRST_SLOT, FIRST_SLOT + optimizer.slot_count), *l1_subgradient]

    def _split_field(self, field: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        frequent_size = self.frequent_layout.size
        periodic = self._fields[field, frequent_size : self.layout.size]
        shape = len(self._periodic_features), self.layout.output_count
        return *self.frequent_layout.split(self._fields[field, :frequent_size]), periodic.reshape(shape)

    def read_field(self, field: int = WEIGHT) -> np.ndarray:
        """Return a copy of one field (update_kernel.py) of every weight, in the layout's flat order."""
        if not len(self._periodic_features):
            return self._fields[field, : self.layout.size].copy()
        flat = np.empty(self.layout.size, self.dtype)
        (first_layer, others), (frequent, stored_others, periodic) = self.layout.split(flat), self._split_field(field)
        first_layer[:, self._frequent_features], others[:] = frequent, stored_others
        transpose_features(first_layer, self._periodic_features, periodic, False)
        return flat

    def write_field(self, flat: np.ndarray, field: int = WEIGHT) -> None:
        (first_layer, others), (frequent, stored_others, periodic) = self.layout.split(flat), self._split_field(field)
        frequent[:], stored_others[:] = first_layer[:, self._frequent_features], others
        if len(periodic):
            transpose_features(first_layer.astype(self.dtype, copy=False), self._periodic_features, periodic, True)
        if field == WEIGHT:
            step_kernel.compute_raw_bias(self._arguments)

    def _fill_field(self, field: int, by_feature: np.ndarray, others: np.ndarray) -> None:
        """`by_feature` is in the stored order."""
        frequent, stored_others, periodic = self._split_field(field)
        frequent[:], stored_others[:] = by_feature[: frequent.shape[1]], others
        periodic[:] = by_feature[frequent.shape[1] :, None]

    def configure_steps(
        self,
        penalty: Penalty,
        feature_scale: np.ndarray,
        other_scale: np.ndarray,
        l1_memory: float,
        preconditioner: LowRankPreconditioner | None,
    ) -> None:
        """Set the optimizer's coordinates, and bind `apply_step`. It must precede any `write_field`.

        feature_scale, other_scale: a weight per unit of its coordinate. Zero freezes the weight.
        l1_memory: the number of steps whose gradients L1 remembers.
        """
        optimizer, settings, self._penalty = self._optimizer, self._settings, penalty
        self._penalty_scale = penalty.feature_scale.take(self.periods.features)
        feature_scale = feature_scale.take(self.periods.features)
        feature_ratio, other_ratio = self._penalty_scale * feature_scale, penalty.other_scale * other_scale
        self._fill_field(COORDINATE_SCALE, feature_scale, other_scale)
        self._fill_field(
            L2, penalty.l2 * self._penalty_scale * feature_ratio, penalty.l2 * penalty.other_scale * other_ratio
        )
        for field, factor in {L1: penalty.l1, L1_MEMORY: l1_memory * penalty.l1}.items() if penalty.l1 else ():
            self._fill_field(FIRST_SLOT + optimizer.slot_count + field, factor * feature_ratio, factor * other_ratio)
        beta2 = optimizer.beta2 if settings.beta2 is None else settings.beta2
        preconditioner = preconditioner or LowRankPreconditioner(np.empty((0, 1)), np.empty(0))
        arguments = step_kernel.StepArguments(
            fields=self._fields,
            gradient_sums=self.gradient_sums,
            batch_totals=self.batch_totals,
            running_totals=self._running_totals,
            update_kernel=compile_update_kernel(optimizer.name, self.dtype, self.gradient_sums.dtype),
            hyperparameters=Hyperparameters(0.0, settings.momentum, beta2, settings.epsilon or optimizer.epsilon),
            max_gradient_norm=settings.clip or 0.0,
            has_l1=penalty.l1 > 0,
            steps_per_epoch=self._steps_per_epoch,
            level_stops=self.level_stops,
            rate_sums=self._rate_sums,
            center=self._center,
            centered_starts=np.unique(np.flatnonzero(self._center) // VECTOR_WIDTH) * VECTOR_WIDTH,
            raw_bias=self.raw_bias,
            preconditioner=preconditioner,
            projections=np.empty(len(preconditioner.shrinkage)),
            scratch=np.empty(len(self._center) + 1),
        )
        self._arguments = pack_arguments(arguments)
        self.apply_step = bind_kernel(step_kernel.apply_step, self._arguments, 1.0, 1, 1, 1, 1)

    def reset_momentum(self) -> None:
        self._fields[FIRST_SLOT : FIRST_SLOT + self._optimizer.slot_count] = 0

    def compute_penalty(self) -> float:
        """Return the penalty of the stored weights, without copying them into the flat order."""
        frequent, others, periodic = self._split_field(WEIGHT)
        frequent_scale, periodic_scale = np.split(self._penalty_scale, [frequent.shape[1]])
        parts = (frequent.T, frequent_scale), (others[:, None], self._penalty.other_scale), (periodic, periodic_scale)
        return sum(self._penalty.compute_part(*part) for part in parts)

    def pop_running_loss(self) -> float:
        """Return the mean loss of the batches since the last call."""
        loss, row_count = self._running_totals.tolist()
        self._running_totals[:] = 0
        return loss / row_count

    def get_state(self) -> dict[str, np.ndarray]:
        """Return all that steps change besides the weights, by checkpoint key."""
        slots = {f"slot_{k}": self.read_field(field) for k, field in enumerate(self._state_fields)}
        return {"seen": self._running_totals.copy(), "rate_sums": self._rate_sums.copy(), **slots}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self._running_totals[:] = state.get("seen", 0)
        if (rate_sums := state.get("rate_sums")) is not None and rate_sums.any():  # all zero at an epoch's end
            self._rate_sums[:] = rate_sums
        for k, field in enumerate(self._state_fields):
            if f"slot_{k}" in state:  # `partial_fit` may have turned L1 on
                self.write_field(state[f"slot_{k}"], field)
