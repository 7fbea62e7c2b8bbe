"""A mini-batch step whose gradient is autograd's and whose update is the user's optimizer's.

Micro-batch k of any rank has a mean loss L_k with the denominator d_k, by default its row count. The batch's loss is
sum(d_k L_k) / D, with D = sum(d_k). Each backward pass is scaled by d_k / B, where B is the batch's row count and
is known beforehand. The sum over the ranks is then the gradient, or needs the factor B / D if D is not B.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator
from mpisgd.settings import check_equal_across_ranks
from mpisgd.solvers.mini_batch import BoundSteps, MiniBatchSolver
from mpisgd.solvers.solver import Measurement, SolverState
from mpisgd.torch.exchange import BucketExchange, GradientExchange, StepTotals
from mpisgd.torch.loading import Batch, BatchLoader
from mpisgd.torch.objective import LossSum, ModuleObjective
from mpisgd.torch.random_streams import get_random_state, seed_generators, set_random_state
from mpisgd.torch.replica import Replica
from mpisgd.torch.serialization import pack_state, unpack_state
from mpisgd.torch.slices import Slicer
from mpisgd.torch.update import Updater
from mpisgd.training.plan import TrainingPlan


class ModuleSolver(MiniBatchSolver):
    """An exception in the user's code is held until the next Allreduce, after which every rank raises one."""

    def __init__(
        self,
        plan: TrainingPlan,
        replica: Replica,
        objective: ModuleObjective,
        updater: Updater,
        slicer: Slicer,
        loader: BatchLoader,
        communicator: Communicator,
    ) -> None:
        super().__init__(plan.settings, slicer.sampler, plan.sgd.step_count, 0, communicator)
        self._replica, self._objective, self._updater = replica, objective, updater
        self._slicer, self._loader, self._is_scaled = slicer, loader, updater.scaler.is_enabled()
        self.running_loss = LossSum(replica.device, skips_overflows=self._is_scaled)
        self._exchange, self._exception = GradientExchange([]), None
        self._batches: Iterator[Batch] | None = None
        self._totals, self._row_count = StepTotals(0, 0, 0), 0.0  # of the current step

    _exception: Exception | None

    def describe(self) -> dict[str, Any]:
        """Return what identifies the method in a checkpoint. Raise the version when a change alters its steps."""
        return {"name": "torch", "version": 1, "batch_size": self.sampler.batch_size, "step_count": self._step_count}

    def close(self) -> None:
        self._exchange.close()
        self._loader.close()
        self._batches = None
        self._replica.clear_gradients()

    def _shuffle(self, epoch: int) -> None:
        super()._shuffle(epoch)
        self._slices, self._batches = self._slicer.cut_slices(), None

    def _update_exchange(self) -> None:
        """A callback may have frozen or unfrozen parameters (collective)."""
        parameters, communicator = self._replica.list_trainable(), self._communicator
        trainable = set(parameters)
        indices = [index for index, parameter in enumerate(self._replica.parameters) if parameter in trainable]
        check_equal_across_ranks({"the list of trainable parameters": indices}, communicator)
        if not parameters:
            raise InputError("no parameter of the optimizer requires a gradient")
        if trainable == set(self._exchange.parameters):
            return
        self._exchange.close()
        sparse = {layer.weight for layer in self._replica.list_embeddings() if layer.sparse}
        is_alone = communicator.size == 1
        self._exchange = GradientExchange(parameters) if is_alone else BucketExchange(parameters, sparse, communicator)

    @contextmanager
    def _bind_steps(self, epoch: int, batches: range) -> Iterator[BoundSteps]:
        self._update_exchange()
        self._replica.clear_gradients()
        if self._batches is None:
            slices, key = self._slices, (self._settings.seed, self._communicator.rank, epoch + 1)
            self._batches = self._loader.load_batches(slices.rows, slices.edges[slices.starts[batches.start] :], key)
        yield BoundSteps(self._compute_gradient, [self._sum_gradients], self._apply_step, ((k, 0, ()) for k in batches))
        self._communicator.propagate_user_exception(self._exception, "a training step")

    def _compute_gradient(self, batch_index: int, due_level: int, interrupt: bool) -> None:
        denominator, slices = 0.0, self._slices
        self._row_count = slices.batch_sizes[batch_index]
        pass_count = 0 if self._exception else slices.starts[batch_index + 1] - slices.starts[batch_index]
        try:
            for remaining_count in range(pass_count, 0, -1):
                assert self._batches
                if (batch := next(self._batches)).denominator:  # otherwise its mean is 0 / 0
                    if pass_count == self._communicator.size == 1:
                        self._row_count = batch.denominator  # it is the whole batch, and needs no factor
                    self._run_pass(batch, is_last=remaining_count == 1)
                    denominator += batch.denominator
        except Exception as error:
            self._exception = error
        self._totals = StepTotals(interrupt, self._exception is not None, denominator)

    def _run_pass(self, batch: Batch, is_last: bool) -> None:
        loss = self._objective.compute_loss(batch)
        self.running_loss.add_loss(loss, batch.denominator)
        factor = batch.denominator / self._row_count
        if self._is_scaled:
            loss = self._updater.scaler.scale(loss)
        if is_last:
            self._exchange.begin_last_backward()
        loss.backward(None if factor == 1 else torch.full_like(loss, factor))

    def _sum_gradients(self) -> None:
        self._totals = self._exchange.sum_gradients(self._totals)

    def _apply_step(self) -> bool:
        interrupt_count, failure_count, denominator = self._totals
        if not failure_count:
            try:
                if denominator:
                    self._updater.apply_gradients(self._exchange.parameters, self._row_count / denominator)
                self._updater.end_step()
            except Exception as error:
                self._exception = error
        self._replica.clear_gradients()
        return bool(interrupt_count or failure_count)

    def merge_buffers(self) -> None:
        self._replica.merge_buffers(self._slicer.row_count, self._communicator)

    def _measure(self) -> Measurement:
        loss = self.running_loss.compute_mean(self._communicator)
        self.running_loss.set_sums(0.0, 0.0)
        self.merge_buffers()
        return Measurement(loss, 0.0, self._replica.compute_checksum() if self._communicator.size > 1 else 0)

    def get_weights(self) -> np.ndarray:
        """Return the packed parameters and buffers, which may have several dtypes."""
        return pack_state(self._replica.get_state())

    def get_state(self) -> SolverState:
        """Only rank 0 gets the arrays."""
        communicator, replica, arrays = self._communicator, self._replica, {}
        rank_state = {
            "buffers": replica.find_unequal_buffers(communicator),
            "random": get_random_state(replica.device),
            "loss_sums": self.running_loss.get_sums(),
        }
        with communicator.propagate_errors():
            block = pack_state(rank_state).tobytes()
            if communicator.rank == 0:
                arrays["update"] = pack_state(self._updater.get_state())
        for rank in range(communicator.size):
            arrays[f"rank_{rank}"] = np.frombuffer(communicator.send_to_root(block, rank) if rank else block, np.uint8)
        requires_grad = [parameter.requires_grad for parameter in replica.parameters]
        return SolverState({"step": self.step, "ranks": communicator.size, "requires_grad": requires_grad}, arrays)

    def set_state(self, weights: np.ndarray, state: SolverState) -> None:
        replica, communicator, saved_size = self._replica, self._communicator, state.scalars["ranks"]
        self._set_step(state.scalars["step"])
        self._updater.set_state(unpack_state(state.arrays["update"]))
        for parameter, requires_grad in zip(replica.parameters, state.scalars["requires_grad"], strict=True):
            parameter.requires_grad_(requires_grad)
        rank_state = unpack_state(state.arrays[f"rank_{communicator.rank % saved_size}"])
        replica_state = unpack_state(weights)
        replica_state["modules"] |= rank_state["buffers"]
        replica.set_state(replica_state)
        seed_generators((self._settings.seed, communicator.rank, 0, self.step), replica.device)
        if saved_size == communicator.size:
            set_random_state(rank_state["random"], replica.device)
            self.running_loss.set_sums(*rank_state["loss_sums"])
        elif communicator.rank == 0:
            sums = [unpack_state(state.arrays[f"rank_{rank}"])["loss_sums"] for rank in range(saved_size)]
            self.running_loss.set_sums(*np.sum(sums, axis=0).tolist())
