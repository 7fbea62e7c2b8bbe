"""Launcher detection from simulated environments. tests/cluster has the real launchers."""

import os

import pytest
from launching import run_mpisgd

from mpisgd.runtime.launcher import get_launch

SRUN_TERMINAL = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1"


def parse_variables(text):
    return dict(item.split("=") for item in text.split())


@pytest.mark.parametrize(
    ("variables", "is_parallel"),
    [
        ("", False),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", False),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", True),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 PMI_SIZE=1 PMI_RANK=0", False),
        ("SLURM_STEP_NUM_TASKS=4 PMI_RANK=0", True),
        ("OMPI_COMM_WORLD_SIZE=2", True),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2", True),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=1", False),
        ("PALS_RANKID=5 PALS_LOCAL_SIZE=1", True),
        ("PMIX_RANK=2", True),
        (SRUN_TERMINAL, False),
        (f"{SRUN_TERMINAL} PMI_SIZE=4 PMI_RANK=0", False),
        (f"{SRUN_TERMINAL} PMI_SIZE=4 PMI_RANK=0 MPI_LOCALNRANKS=4", True),
        (f"{SRUN_TERMINAL} SLURM_PROCID=1", True),
        (f"{SRUN_TERMINAL} SLURM_TASK_PID=self", True),
    ],
)
def test_parallel_launch_is_detected(variables, is_parallel, monkeypatch):
    monkeypatch.setattr(os, "environ", parse_variables(variables.replace("self", str(os.getpid()))))
    assert get_launch().is_parallel == is_parallel


@pytest.mark.parametrize("variables", ["PALS_RANKID=0 PALS_LOCAL_SIZE=2", "PALS_RANKID=1 PALS_LOCAL_SIZE=1"])
def test_mismatch_under_pals_is_reported(variables):
    error = run_mpisgd(None, "doctor", env=parse_variables(variables), status=2).stderr
    assert "PALS_RANKID" in error and "cray-mpich-abi" in error
