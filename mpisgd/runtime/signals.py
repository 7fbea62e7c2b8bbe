"""Recording a request to stop. This imports nothing heavy, so that a command can install handlers at its start."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_DEBOUNCE_SECONDS = 1.0  # within which a second SIGINT counts as the first one, delivered twice


class InterruptState:
    """The signal that this rank has received, and when (by `perf_counter`) it next interrupts the training loop."""

    def __init__(self) -> None:
        self.deadline = self.stop_time = math.inf
        self.signal: str | None = None
        self._first_sigint_time = math.inf

    def is_stop_due(self) -> bool:
        return bool(self.signal) or perf_counter() >= self.stop_time

    def handle_signal(self, number: int, frame: object = None) -> None:
        if number == signal.SIGINT:
            self._first_sigint_time = min(self._first_sigint_time, perf_counter())
            if perf_counter() > self._first_sigint_time + _DEBOUNCE_SECONDS:  # do not wait for a long load to end
                raise KeyboardInterrupt
        self.signal, self.deadline = signal.Signals(number).name, -math.inf

    @contextmanager
    def install_signal_handlers(self, restore: bool = True) -> Iterator[None]:
        """Handle SIGUSR1, SIGTERM and SIGINT.

        Afterwards the previous handlers are restored or, in a process that is about to exit, the signals
        are ignored: a late one must not change its exit status.
        """
        numbers = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
        previous_handlers = [signal.signal(number, self.handle_signal) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, previous_handlers, strict=True):
                signal.signal(number, (handler or signal.SIG_DFL) if restore else signal.SIG_IGN)
