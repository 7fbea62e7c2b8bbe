"""`mpisgd doctor`. tests/cluster runs it under Slurm, under Open MPI and across hosts."""

import os
import re
import socket
import sys
from pathlib import Path

import pytest
from launching import run_mpisgd

from mpisgd.cli.doctor import RankInfo, _group_by_host, find_network_problems, find_setup_problems

HEALTHY_RANK = RankInfo("a", {0, 1}, 10**9, 1, "x86_64 zen", "MPICH 5", "/opt/site/libmpi.so", "numpy 2.0", None)


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    monkeypatch.delenv("SLURM_NTASKS", raising=False)


def test_report_lists_library_host_and_network():
    report = run_mpisgd(2, "doctor").stdout
    [library] = re.findall(r"^MPI +\w.*, from (.+)$", report, re.MULTILINE)
    assert Path(library).is_file() and "mpi" in Path(library).name and "mpi4py" not in library
    assert f"{socket.gethostname()}: ranks 2, cores " in report
    for figure in (r"latency +([\d,.]+) us", r"bandwidth +([\d,.]+) [MG]B"):
        assert float(re.search(figure, report)[1].replace(",", "")) > 0


def test_environment_problems_are_detected(tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "OPENBLAS_NUM_THREADS": str(os.cpu_count() + 1),
        "MPISGD_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "SLURM_NTASKS": "4",
    }
    report = run_mpisgd(None, "doctor", env=environment).stdout
    hints = re.findall(r"^problem .*\n  hint +(\w+ \w+)", report, re.MULTILINE)
    assert hints == ["Put srun", "Unset OPENBLAS_NUM_THREADS", "Set MPISGD_CACHE_DIR"]


@pytest.mark.parametrize(
    ("environment", "hint"),
    [({"OMPI_COMM_WORLD_SIZE": "4"}, "own mpiexec"), ({"MPI4PY_LIBMPI": "absent.so"}, "pip install mpich")],
    ids=["another library's launcher", "no library"],
)
def test_unusable_setup_exits_with_hint(environment, hint):
    error = run_mpisgd(None, "doctor", env=environment, status=2).stderr
    assert hint in error and "Traceback" not in error


@pytest.mark.parametrize("other", [{}, {"cores": {2}}, {"host": "b", "thread_count": 2}], ids=str)
def test_healthy_setup_has_no_problems(other):
    assert not list(find_setup_problems([HEALTHY_RANK, HEALTHY_RANK._replace(**other)]))


@pytest.mark.parametrize(
    ("both", "other", "message"),
    [
        ({"cores": {0}}, {}, "more ranks than usable cores on a"),
        ({"thread_count": 2}, {}, "threads would outnumber the cores on a"),
        ({}, {"host": "b", "cpu": "arm"}, "a has x86_64 zen and b has arm"),
        ({}, {"host": "b", "mpi": "MPICH 4"}, "a has MPICH 5 and b has MPICH 4"),
        ({}, {"host": "b", "packages": "numpy 2.1"}, "a has numpy 2.0 and b has numpy 2.1"),
        ({}, {"host": "b", "cache_error": "Read-only file system"}, "written on b (Read-only file system)"),
        ({}, {"host": "b", "devices": (("0:1", "H100"),)}, "not all those on a"),
        ({"library": os.path.realpath(f"{sys.prefix}/lib/libmpi.so")}, {"host": "b"}, "fast network"),
    ],
)
def test_each_problem_is_reported(both, other, message):
    [(problem, _)] = find_setup_problems([HEALTHY_RANK._replace(**both), HEALTHY_RANK._replace(**both | other)])
    assert message in problem


def test_host_counts_each_gpu_once():
    first, second = ("0:1", "H100"), ("0:2", "H100")
    [host] = _group_by_host([HEALTHY_RANK._replace(devices=(first,)), HEALTHY_RANK._replace(devices=(first, second))])
    assert str(host).endswith("GPUs 2 x H100")


def test_high_latency_and_low_bandwidth_are_reported():
    assert not list(find_network_problems(latency=5e-6, bandwidth=3e9))
    (latency, _), (bandwidth, _) = find_network_problems(latency=2e-3, bandwidth=8e6)
    assert "2,000 us" in latency and "1.00 s per step" in bandwidth
