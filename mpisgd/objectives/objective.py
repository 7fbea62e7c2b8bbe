"""What a solver needs of anything that it minimizes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.data.sampler import BatchSampler
from mpisgd.losses import Loss
from mpisgd.parameters.layout import ParameterLayout, Penalty
from mpisgd.parameters.step_kernel import INTERRUPT
from mpisgd.parameters.store import ParameterStore
from mpisgd.runtime.communicator import Communicator


class StepGradient(ABC):
    """An objective's mini-batch gradient, bound to the store whose weights it reads and whose sums it fills."""

    def __init__(self, store: ParameterStore, sampler: BatchSampler) -> None:
        self.store, self.sampler = store, sampler

    @abstractmethod
    def compute_gradient(self, step: int, due_level: int, interrupt: bool) -> None:
        """Sum over this rank's slice of the epoch's batch `step`."""

    @contextmanager
    def run_steps(self) -> Iterator[None]:
        """Return the context of consecutive steps. Leaving it is collective."""
        yield

    def get_pending_sums(self) -> np.ndarray:
        """Return this rank's sums for the features that were not due at the last step, in the store's order."""
        return np.empty(0)

    def set_pending_sums(self, sums: np.ndarray) -> None:  # noqa: B027
        pass

    def _set_batch_totals(self, loss: float, row_count: int, interrupt: bool) -> None:
        self.store.batch_totals[: INTERRUPT + 1] = loss, 0, row_count, interrupt


class Objective(ABC):
    """The mean loss over all ranks' rows, plus a penalty. It holds no weights: they are passed in.

    Flat weights are in `layout`'s order, and their first layer's biases belong to rows with `center` subtracted.
    """

    sum_type: Any = np.float64  # of a step's gradient sums

    def __init__(
        self,
        dataset: Dataset,
        layout: ParameterLayout,
        penalty: Penalty,
        center: np.ndarray,
        thread_count: int,
        communicator: Communicator,
    ) -> None:
        self.dataset, self.layout, self.penalty, self.center = dataset, layout, penalty, center
        self.thread_count, self.communicator = thread_count, communicator

    @abstractmethod
    def bind_gradient(self, store: ParameterStore, sampler: BatchSampler, limits_gradient: bool) -> StepGradient:
        """With `limits_gradient`, a row's derivative is clipped far beyond its size near the optimum (collective)."""

    @abstractmethod
    def compute_mean_loss(self, weights: np.ndarray, dataset: Dataset) -> float:
        """Return the mean loss over all ranks' rows of `dataset` (collective)."""

    def get_gradient_center(self) -> np.ndarray:
        """Return the center that the gradient sums do not yet account for."""
        return self.center

    def compute_penalty(self, weights: np.ndarray) -> float:
        return self.penalty.compute_value(*self.layout.split(weights))

    def compute_value(self, weights: np.ndarray, dataset: Dataset | None = None) -> float:
        """Return the objective on `dataset`, by default the training rows (collective)."""
        return self.compute_mean_loss(weights, dataset or self.dataset) + self.compute_penalty(weights)


def compute_center_shift(weights: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return `weights @ center` for `weights` (outputs, features), without BLAS."""
    centered = np.flatnonzero(center)
    return (weights[:, centered] * center[centered]).sum(axis=1)


class AccumulatorBounds(NamedTuple):
    """The limits on a row's derivative, loss and sample weight that fix the summation grids of an SGD step.

    Only a run that has diverged reaches the first two.
    """

    max_gradient: float
    max_loss: float
    max_sample_weight: float


def compute_accumulator_bounds(dataset: Dataset, loss: Loss, communicator: Communicator) -> AccumulatorBounds:
    """Collective. Version 1 checkpoints resume exactly only on the grids that these constants give."""
    targets = dataset.targets[: 0 if loss.is_classification or not loss.homogeneity_degree else None]
    maxima = [max(targets.max(initial=1), -targets.min(initial=0)), dataset.sample_weights.max(initial=1)]
    max_target, max_weight = communicator.allreduce_max(np.array(maxima, np.float64)).tolist()
    max_gradient = 1024 * max_target
    if loss.has_bounded_gradient:
        max_gradient = max(1.0, min(loss.parameter or 1.35, max_gradient))
    max_score = min(abs(loss.link.to_score(max_target)) + 1, max_target)
    return AccumulatorBounds(max_gradient, 2.0**20 * max_target * max_score, max_weight)
