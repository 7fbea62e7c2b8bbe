"""Collectives that exceed the message size limit, which is lowered here. tests/cluster uses the real limit."""

import numpy as np
import pytest

from mpisgd.runtime import communicator as communicator_module

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture(autouse=True)
def lower_message_limit(monkeypatch):
    monkeypatch.setattr(communicator_module, "MAX_MESSAGE_BYTES", 400)


def test_split_allreduce_covers_every_element(communicator):
    expected = np.arange(333.0).reshape(3, -1)
    values = expected.copy()
    communicator.bind_allreduce_sum(values)()
    assert (values == communicator.size * expected).all()


def test_split_allgatherv_places_each_ranks_part(communicator):
    counts = [130 * rank for rank in range(communicator.size)]
    owners = np.repeat(np.arange(communicator.size), counts)
    expected = np.arange(len(owners))
    values = np.where(owners == communicator.rank, expected, -1)
    communicator.allgatherv(values, counts)
    assert (values == expected).all()


def test_allgather_mixes_small_and_large_items(communicator):
    expected = [None if rank % 2 else str(rank) * 1000 for rank in range(communicator.size)]
    assert communicator.allgather(expected[communicator.rank]) == expected


def test_alltoall_transposes_items(communicator):
    rank, ranks = communicator.rank, range(communicator.size)
    assert communicator.alltoall([(rank, other) for other in ranks]) == [(other, rank) for other in ranks]


def test_allreduce_object_merges_in_rank_order(communicator):
    assert communicator.allreduce_object([communicator.rank], list.__add__) == list(range(communicator.size))
