"""Tests in this directory run on every rank of a job, which tests/test_on_ranks.py launches."""

import sys

import pytest

from mpisgd.runtime.communicator import load_mpi


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """End the job at the first failure: the other ranks would wait for this one for ever."""
    report = yield
    if report.failed and (world := load_mpi().COMM_WORLD).size > 1:
        print(f"rank {world.rank}: {item.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        world.Abort(1)
    return report


@pytest.fixture
def shared_directory(communicator, tmp_path):
    """A temporary directory that is the same on all ranks."""
    return communicator.broadcast(tmp_path)
