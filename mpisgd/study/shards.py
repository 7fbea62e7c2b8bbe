"""The rows that a grid point trains on: synthetic rows, or all or a subsample of the user's data."""

from dataclasses import replace

import numpy as np

from mpisgd.data.dataset import take_rows
from mpisgd.data.loading import read_shard
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Shard
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator
from mpisgd.study.config import GridPoint, StudyConfig
from mpisgd.study.synthetic import generate_shard


def _subsample_shard(shard: Shard, row_count: int, communicator: Communicator) -> Shard:
    """Keep `row_count` evenly spaced rows of all ranks: row r, if r * row_count // total increases after it."""
    start, stop, total = shard.row_range
    if not 0 < row_count <= total:
        raise InputError(f"{shard.source} has {total:,} rows, but {max(row_count, communicator.size):,} are required")
    assert shard.labels
    # The large product is reduced in Python's integers, so that NumPy's cannot overflow.
    kept = np.flatnonzero(np.diff((start * row_count % total + np.arange(stop - start + 1) * row_count) // total))
    return replace(
        shard,
        features=take_rows(shard.features, kept),
        labels=replace(shard.labels, values=shard.labels.values[kept]),
        sample_weights=None if shard.sample_weights is None else shard.sample_weights[kept],
        row_range=communicator.compute_row_range(len(kept)),
    )


def load_point_shard(config: StudyConfig, point: GridPoint, seed: int, communicator: Communicator) -> Shard:
    """Return this rank's rows. Collective."""
    if not config.data_paths:
        assert point.row_count and point.feature_count
        return generate_shard(point.row_count, point.feature_count, config.nonzero_count, seed, communicator)
    shard = read_shard(config.data_paths, ReadOptions(**config.read_options), communicator)
    total = shard.row_range.global_row_count
    row_count = total // config.max_rank_count * point.rank_count if config.max_rank_count else point.row_count
    return shard if row_count in (None, total) else _subsample_shard(shard, row_count or 0, communicator)
