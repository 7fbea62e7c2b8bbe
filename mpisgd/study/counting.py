"""Counting a run's MPI calls on arrays. It slows the run, so a study counts only in its warm-up."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from mpisgd.runtime.communicator import Communicator, load_mpi

# By method of an mpi4py communicator: the position of the argument that holds the data.
_BUFFER_POSITIONS = {"Allreduce": 1, "Allgatherv": 1, "Sendrecv": 0}


class CommunicationCounter(Communicator):
    """A Communicator that counts calls and bytes: "step" ones, which are prebound, and "other" ones."""

    def __init__(self, comm: Any) -> None:
        methods = {name: self._wrap_method(getattr(comm, name), index) for name, index in _BUFFER_POSITIONS.items()}
        super().__init__(type("CountingIntracomm", (load_mpi().Intracomm,), methods)(comm))
        self.call_counts: Counter[str] = Counter()
        self.byte_counts: Counter[str] = Counter()
        self._category = "other"

    def _wrap_method(self, method: Callable[..., Any], buffer_position: int) -> Callable[..., Any]:
        def count_and_call(_: Any, *arguments: Any, **options: Any) -> Any:
            message = arguments[buffer_position]
            self.call_counts[self._category] += 1
            self.byte_counts[self._category] += memoryview(message[0] if isinstance(message, list) else message).nbytes
            return method(*arguments, **options)

        return count_and_call

    def bind_allreduce_sum(self, values: np.ndarray) -> Callable[[], object]:
        allreduce = super().bind_allreduce_sum(values)

        def allreduce_as_step() -> None:
            self._category = "step"
            allreduce()
            self._category = "other"

        return allreduce_as_step
