"""What the entry point passes to a command that runs on MPI ranks."""

from typing import NamedTuple

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.signals import InterruptState


class CommandContext(NamedTuple):
    communicator: Communicator
    interrupt_state: InterruptState  # with --checkpoint, it records signals from the start of the process
    start_time: float  # of the process, by `perf_counter`
