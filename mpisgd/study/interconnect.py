"""The latency-bandwidth (alpha-beta) model of an Allreduce."""

import math
from typing import NamedTuple, Self

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.probe import time_allreduce

_LARGE_MESSAGE_BYTES = 2**18


class InterconnectModel(NamedTuple):
    latency: float  # seconds for one exchange of a short message between two ranks
    bandwidth: float  # bytes per second that each rank can send

    @classmethod
    def measure(cls, communicator: Communicator) -> Self:
        """Fit the model to an Allreduce of 8 bytes and one of 256 KiB, on at least two ranks. Collective."""
        short, long = (time_allreduce(communicator, size) for size in (8, _LARGE_MESSAGE_BYTES))
        transfer_seconds = max(long - short, long / 100)  # on a busy machine, noise can exceed the difference
        sent_bytes = 2 * (1 - 1 / communicator.size) * _LARGE_MESSAGE_BYTES
        return cls(short / math.ceil(math.log2(communicator.size)), sent_bytes / transfer_seconds)

    def predict_allreduce(self, rank_count: int, message_bytes: float) -> float:
        """Return the seconds of the faster of recursive doubling, and reduce-scatter followed by allgather."""
        round_count, transfer_seconds = math.ceil(math.log2(rank_count)), message_bytes / self.bandwidth
        doubling_seconds = round_count * (self.latency + transfer_seconds)
        return min(doubling_seconds, 2 * (round_count * self.latency + (1 - 1 / rank_count) * transfer_seconds))

    def __str__(self) -> str:
        return f"latency {self.latency * 1e6:.3g} µs, bandwidth {self.bandwidth * 8e-9:.3g} Gbit/s"
