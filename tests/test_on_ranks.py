"""Launch the pytest-mpi tests in tests/mpi."""

import re

import pytest
from launching import ROOT, run_python

PYTEST_MPI = ["-m", "mpi4py", "-m", "pytest", "--with-mpi", "-q", "-s", "-p", "no:cacheprovider"]


@pytest.mark.parametrize(
    ("rank_count", "selection"),
    [
        pytest.param(2, ["-m", "not slow"], id="2"),
        pytest.param(3, [], id="3", marks=pytest.mark.slow),
        pytest.param(5, ["-k", "more_ranks_than_rows or another_rank_count"], id="5", marks=pytest.mark.slow),
    ],
)
def test_mpi_suite(rank_count, selection):
    output = run_python(rank_count, *PYTEST_MPI, *selection, "tests/mpi", cwd=ROOT, timeout=420).stdout
    passed_counts = re.findall(r"(\d+) passed", output)
    assert passed_counts == passed_counts[:1] * rank_count and passed_counts, output
    assert not re.search(r"\d+ (skipped|xfailed)", output), output
