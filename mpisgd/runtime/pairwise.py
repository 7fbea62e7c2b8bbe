"""Reduce-scatter and allgather of a large vector, by pairwise exchange in place.

MPI's own collectives may allocate a temporary of the vector's size at each call. These need one segment.
"""

from collections.abc import Iterator

import numpy as np

from mpisgd.runtime.communicator import Communicator

_SEGMENT_SIZE = 2**16  # elements per message: a received segment is added while it is in the cache


def _iterate_exchanges(
    values: np.ndarray, bounds: list[int], communicator: Communicator
) -> Iterator[tuple[int, int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield (destination, source, this rank's segment, the destination's, the source's). Any may be empty."""
    rank, size = communicator.rank, communicator.size
    parts = [values[bounds[index] : bounds[index + 1]] for index in range(size)]
    for distance in range(1, size):
        destination, source = (rank + distance) % size, (rank - distance) % size
        for start in range(0, max(map(len, parts)), _SEGMENT_SIZE):
            segment = slice(start, start + _SEGMENT_SIZE)
            yield destination, source, parts[rank][segment], parts[destination][segment], parts[source][segment]


def reduce_scatter_sum(values: np.ndarray, bounds: list[int], communicator: Communicator) -> None:
    """Sum the flat `values` over the ranks. Rank r gets the result in values[bounds[r] : bounds[r + 1]] only."""
    buffer = np.empty(_SEGMENT_SIZE, values.dtype)
    for destination, source, own, outgoing, _ in _iterate_exchanges(values, bounds, communicator):
        communicator.comm.Sendrecv(outgoing, destination, recvbuf=buffer[: len(own)], source=source)
        own += buffer[: len(own)]


def allgather_parts(values: np.ndarray, bounds: list[int], communicator: Communicator) -> None:
    """Copy values[bounds[r] : bounds[r + 1]] from each rank r to all ranks."""
    for destination, source, own, _, incoming in _iterate_exchanges(values, bounds, communicator):
        communicator.comm.Sendrecv(own, destination, recvbuf=incoming, source=source)
