"""The step loop. Every model and every interface takes its mini-batch steps in `MiniBatchSolver.advance`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import NamedTuple

from mpisgd.data.sampler import BatchSampler
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.signals import InterruptState
from mpisgd.runtime.timing import Timer
from mpisgd.settings import Settings
from mpisgd.solvers.solver import Advance, Measurement, Solver

_MAX_STEPS_PER_ADVANCE = 4096  # whose arguments and timestamps are held at once


class BoundSteps(NamedTuple):
    """The phases of consecutive steps. A due level selects the weights that a step updates (update_periods.py)."""

    compute_gradient: Callable[[int, int, bool], None]  # of the batch's index, the due level and the interrupt flag
    allreduces: Sequence[Callable[[], object]]  # by due level
    apply_step: Callable[..., bool]  # returns whether any rank set the interrupt flag
    arguments: Iterable[tuple[int, int, tuple]]  # per step: the batch's index, the due level, apply_step's arguments


class MiniBatchSolver(Solver):
    """A subclass supplies the gradient, its exchange and the update."""

    def __init__(
        self, settings: Settings, sampler: BatchSampler, step_count: int, first_epoch: int, communicator: Communicator
    ) -> None:
        self.sampler, self._settings, self._communicator = sampler, settings, communicator
        self._step_count, self._first_epoch = step_count, first_epoch
        self._shuffled_epoch: int | None = None

    @abstractmethod
    def _bind_steps(self, epoch: int, batches: range) -> AbstractContextManager[BoundSteps]:
        """Return the context of the next steps, on these `batches` of `epoch`. An interrupt may end them early."""

    @abstractmethod
    def _measure(self) -> Measurement:
        """The loss is the mean over the batches since the last measurement, each before its own step."""

    def _shuffle(self, epoch: int) -> None:
        self.sampler.shuffle(epoch)

    def _set_step(self, step: int) -> None:
        self.step = step
        if step == self._step_count:
            self.stop_reason = "steps" if self._settings.steps else "epochs"

    def _find_next_tuning_step(self) -> int | None:
        """Return the step before which `_tune_steps` is due, if there is one."""
        return None

    def _tune_steps(self) -> None:
        pass

    def advance(self, interrupt_state: InterruptState, timer: Timer) -> Advance:
        epoch, start = divmod(self.step, self.sampler.steps_per_epoch)
        if (epoch := self._first_epoch + epoch) != self._shuffled_epoch:
            with timer.measure_phase("shuffle"):
                self._shuffle(epoch)
            self._shuffled_epoch = epoch
        intervals = filter(None, (self.sampler.steps_per_epoch, self._settings.check_every))
        evaluation_step = min(self._step_count, *((self.step // interval + 1) * interval for interval in intervals))
        tuning_step = self._find_next_tuning_step()
        stop_step = min(evaluation_step, tuning_step or evaluation_step, self.step + _MAX_STEPS_PER_ADVANCE)

        with self._bind_steps(epoch, range(start, start + stop_step - self.step)) as steps:
            compute_gradient, allreduces, apply_step, arguments = steps
            timestamps = [now := perf_counter()]
            for batch, level, update_arguments in arguments:
                compute_gradient(batch, level, now >= interrupt_state.deadline)  # on this rank's slice of the batch
                computed = perf_counter()
                allreduces[level]()
                reduced = perf_counter()
                is_interrupted = apply_step(*update_arguments)  # the same on every rank
                timestamps += computed, reduced, (now := perf_counter())
                if is_interrupted:
                    break

        step_count = len(timestamps) // 3
        self._set_step(self.step + step_count)
        timer.record_steps(timestamps, self._communicator)
        if self.step == tuning_step and not self.stop_reason:
            with timer.measure_phase("prepare"):
                self._tune_steps()
        with timer.measure_phase("evaluate"):
            return Advance(step_count, is_interrupted, self._measure() if self.step == evaluation_step else None)
