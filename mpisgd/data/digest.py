"""Digests of rows. A checkpoint identifies its data by a digest that does not depend on the ranks."""

import hashlib
import math

import numpy as np

from mpisgd.data.dataset import take_rows, view_read_only
from mpisgd.data.shard import Csr, Matrix, Shard
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.randomness import generate_bits

_NO_STARTS = np.frombuffer(b"", np.int64)  # read-only, like a Csr's, so that one compiled kernel serves


@kernel
def _sum_row_hashes(words: np.ndarray, starts: np.ndarray, length: int, first_row: int, row_count: int) -> np.uint64:
    """Return the sum of a hash of each row's index and words: `length` of them, or those between `starts`."""
    digest = np.uint64(0)
    for row in range(row_count):
        start, stop = (starts[row], starts[row + 1]) if len(starts) else (row * length, (row + 1) * length)
        content = np.uint64(stop - start)
        for k in range(np.uint64(stop - start)):
            content += generate_bits(np.uint64(words[np.uint64(start) + k]) << np.uint64(32), k)
        digest += generate_bits(content, np.uint64(first_row + row))
    return digest


def digest_rows(rows: Matrix, row_range: RowRange, communicator: Communicator) -> str:
    """Return the digest of a feature matrix, or of one float32 per row (collective)."""
    rows = view_read_only(rows)
    if isinstance(rows, Csr):
        parts, starts, length = [rows.indices, rows.values], rows.indptr, 0
    else:
        parts, starts, length = [rows.ravel()], _NO_STARTS, math.prod(rows.shape[1:])
    sums = [_sum_row_hashes(part.view(np.uint32), starts, length, row_range.start, rows.shape[0]) for part in parts]
    return digest_bytes(communicator.allreduce_sum(np.array(sums, np.uint64)))


def has_duplicate_shards(shard: Shard, communicator: Communicator) -> bool:
    """Return whether a sample of the rows is identical on several ranks of 4 or more rows each (collective)."""
    row_count = shard.row_range.row_count
    if communicator.size == 1 or set(communicator.allgather(row_count)) != {row_count} or row_count < 4:
        return False
    assert shard.labels
    indices = RowRange(0, row_count, row_count).sample_indices(256)
    sample = take_rows(shard.features, indices)
    parts = [*(sample[:3] if isinstance(sample, Csr) else [sample]), shard.labels.values[indices]]
    return len(set(communicator.allgather(digest_bytes(b"".join(part.tobytes() for part in parts))))) == 1


def digest_bytes(content: np.ndarray | bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
