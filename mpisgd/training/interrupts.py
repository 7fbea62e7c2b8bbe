"""Interrupts between steps: to show progress, to write a checkpoint, or to stop. They never change the result.

A rank requests one with a flag in a step's Allreduce, so all ranks are interrupted after the same step.
"""

import math
from collections.abc import Callable
from time import perf_counter

import numpy as np

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.signals import InterruptState
from mpisgd.runtime.timing import Timer
from mpisgd.settings import Settings

INTERRUPT_REASONS = ("signal", "max-time")  # the stop reasons after which a checkpoint can be resumed
_PROGRESS_INTERVAL = 0.25  # seconds


class InterruptHandler:
    def __init__(
        self,
        state: InterruptState,
        settings: Settings,
        timer: Timer,
        communicator: Communicator,
        save_checkpoint: Callable[[], None] | None,
        show_progress: Callable[[], None] | None,
    ) -> None:
        self.state, self._timer, self._communicator = state, timer, communicator
        self._save_checkpoint, self._show_progress = save_checkpoint, show_progress
        self._checkpoint_interval = settings.checkpoint_every if save_checkpoint else math.inf
        self._checkpoint_time = perf_counter() + self._checkpoint_interval
        state.stop_time = math.inf if settings.max_time is None else timer.start_time + settings.max_time

    def handle_interrupts(self) -> str | None:
        """Write a checkpoint and show progress if any rank requested it. Return a stop reason or None (collective)."""
        now = perf_counter()
        requests = np.array(
            [bool(self.state.signal), now >= self.state.stop_time, now >= self._checkpoint_time], np.int64
        )
        is_signalled, is_timed_out, _ = self._communicator.allreduce_max(requests).tolist()
        if self._save_checkpoint and requests.any():
            with self._timer.measure_phase("checkpoint"):
                self._save_checkpoint()
            self._checkpoint_time = perf_counter() + self._checkpoint_interval
        progress_time = math.inf
        if self._show_progress:
            self._show_progress()
            progress_time = now + _PROGRESS_INTERVAL
        self.state.deadline = min(self.state.stop_time, self._checkpoint_time, progress_time)
        if self.state.signal:  # it may have arrived just now
            self.state.deadline = -math.inf
        return "signal" if is_signalled else "max-time" if is_timed_out else None
