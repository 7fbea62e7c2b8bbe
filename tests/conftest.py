import pytest
from hypothesis import settings

from mpisgd.runtime.communicator import open_communicator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

collect_ignore = ["cluster"]  # unless it is named, as scripts/test_cluster.sh does


@pytest.fixture
def communicator():
    with open_communicator() as world:
        yield world


def pytest_ignore_collect(collection_path, config):
    """Leave tests/mpi to the jobs that test_on_ranks.py launches."""
    return True if collection_path.name == "mpi" and not config.getoption("--with-mpi") else None
