"""Launch the tests of tests/pytorch on several ranks."""

import re

import pytest
import torch_reference  # noqa: F401
from launching import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [2, 3])
def test_pytorch_suite(rank_count):
    # With -x, a rank exits at its first failure, and mpi4py then aborts the others.
    arguments = "-m mpi4py -m pytest -x -q -p no:cacheprovider tests/pytorch".split()
    output = run_python(rank_count, *arguments, cwd=ROOT, timeout=420).stdout
    passed_counts = re.findall(r"(\d+) passed", output)
    assert passed_counts == passed_counts[:1] * rank_count and passed_counts, output
