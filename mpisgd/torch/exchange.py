"""Replacing each rank's gradients by their sum over the ranks.

Every rank reduces the same buckets in the same order, whichever gradients it has, and even after an exception.
A small message of totals follows. It tells all ranks which parameters have a gradient, and which have a remainder
outside the buckets: a sparse gradient, or one that a nested backward pass added after its bucket had been sent.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from mpisgd.runtime.communicator import Communicator
from mpisgd.torch.buckets import create_buckets, get_sum_type
from mpisgd.torch.reduction import create_reducer


class StepTotals(NamedTuple):
    """Summed over the ranks."""

    interrupt_count: float
    failure_count: float
    denominator: float


class GradientExchange:
    """The exchange of a single rank, which leaves the gradients where autograd put them."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters

    def close(self) -> None:
        pass

    def begin_last_backward(self) -> None:
        """Declare that the next backward pass completes this step's gradients."""

    def sum_gradients(self, totals: StepTotals) -> StepTotals:
        """Set each `grad` to its sum over the ranks, or to None if no rank has one. Sum `totals` too (collective)."""
        return totals


class BucketExchange(GradientExchange):
    def __init__(self, parameters: list[torch.Tensor], sparse: set[torch.Tensor], communicator: Communicator) -> None:
        """The parameters in `sparse` are expected to have sparse gradients, and get no space in the buffer."""
        super().__init__(parameters)
        dense = {index: parameter for index, parameter in enumerate(parameters) if parameter not in sparse}
        self._communicator, self._buckets = communicator, create_buckets(dense, parameters[0].device)
        self._views = {index: view for bucket in self._buckets for index, view in bucket.gradients.items()}
        self._reducer = create_reducer([bucket.values for bucket in self._buckets], communicator)
        self._message = np.zeros(len(StepTotals._fields) + 3 * len(parameters))
        self._allreduce_message = communicator.bind_allreduce_sum(self._message)
        self._totals, flags = np.split(self._message, [len(StepTotals._fields)])
        self._is_packed, self._has_dense_remainder, self._has_sparse_remainder = flags.reshape(3, -1)
        self._remainder_flags = flags[len(parameters) :]
        self._next_bucket, self._missing = 0, list[set[int]]()  # by bucket, during a step's last backward pass
        self._hooks = [
            parameters[index].register_post_accumulate_grad_hook(partial(self._start_ready_buckets, number, index))
            for number, bucket in enumerate(self._buckets[:-1])
            for index in bucket.gradients
        ]

    def close(self) -> None:
        self._reducer.close()
        for hook in self._hooks:
            hook.remove()

    def begin_last_backward(self) -> None:
        if self._hooks:
            self._missing = [set(bucket.gradients) for bucket in self._buckets]

    def _start_ready_buckets(self, bucket_index: int, index: int, parameter: torch.Tensor) -> None:
        if self._missing:
            self._missing[bucket_index].discard(index)
            while not self._missing[self._next_bucket]:  # the last bucket has no hooks, so it ends this loop
                self._start_next_bucket()

    def _start_next_bucket(self) -> None:
        self._pack_bucket(self._next_bucket)
        self._reducer.start_bucket(self._next_bucket)
        self._next_bucket += 1

    def _pack_bucket(self, bucket_index: int) -> None:
        """Move a bucket's dense gradients into the buffer, with zeros for the others."""
        views, gradients = [], []
        for index, view in self._buckets[bucket_index].gradients.items():
            parameter = self.parameters[index]
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                view.zero_()
            else:
                views.append(view)
                gradients.append(gradient)
                self._is_packed[index], parameter.grad = 1, None
        if views:
            torch._foreach_copy_(views, gradients)

    def sum_gradients(self, totals: StepTotals) -> StepTotals:
        self._missing = []
        while self._next_bucket < len(self._buckets):
            self._start_next_bucket()
        self._next_bucket, remainders = 0, {}
        for index, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is not None:
                (self._has_sparse_remainder if gradient.is_sparse else self._has_dense_remainder)[index] = 1
                remainders[index], parameter.grad = gradient, None
        self._totals[:] = totals
        self._reducer.wait_for_buckets()
        self._allreduce_message()

        for index in self._is_packed.nonzero()[0].tolist():
            parameter, view = self.parameters[index], self._views[index]
            parameter.grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
        totals = StepTotals(*self._totals.tolist())
        if self._remainder_flags.any() and not totals.failure_count:
            self._add_remainders(remainders)
        self._message.fill(0)
        return totals

    def _add_remainders(self, remainders: dict[int, torch.Tensor]) -> None:
        for index in np.flatnonzero(self._has_dense_remainder + self._has_sparse_remainder).tolist():
            parameter = self.parameters[index]
            sum_remainder = self._sum_dense if self._has_dense_remainder[index] else self._sum_sparse
            total = sum_remainder(parameter, remainders.get(index)).to(parameter.device, parameter.dtype)
            parameter.grad = total if parameter.grad is None else parameter.grad.add_(total)

    def _sum_dense(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
        total = torch.zeros(parameter.shape, dtype=get_sum_type(parameter), device="cpu")
        if gradient is not None:
            total += gradient.cpu()
        self._communicator.allreduce_sum(total.numpy())
        return total

    def _sum_sparse(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
        part = None
        if gradient is not None:
            gradient = gradient.to(get_sum_type(parameter)).coalesce().cpu()
            part = gradient.indices().numpy(), gradient.values().numpy()
        indices, values = zip(*filter(None, self._communicator.allgather(part)), strict=True)
        parts = map(torch.from_numpy, (np.concatenate(indices, axis=1), np.concatenate(values)))
        # On the host, so that duplicates are summed in the same order on every rank.
        return torch.sparse_coo_tensor(*parts, parameter.shape, check_invariants=False).coalesce()
