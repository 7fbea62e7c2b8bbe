"""The tests in this directory need root. scripts/test_cluster.sh runs them."""

import os
import sys
from pathlib import Path

import pytest
from clusters import SCRIPTS, Slurm
from launching import run_process
from resuming import make_small_data
from sklearn.datasets import dump_svmlight_file


@pytest.fixture(scope="session", autouse=True)
def environment():
    """This Python's mpisgd and mpiexec come first, and the namespaces get names that nobody else has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("MPISGD_TEST_PREFIX", f"mpisgd{os.getpid()}")
        yield


@pytest.fixture(scope="session")
def slurm(environment):
    """A running Slurm with two nodes of 8 CPUs each."""
    run_process(SCRIPTS / "slurm.sh", "up")
    yield Slurm()
    run_process(SCRIPTS / "slurm.sh", "down")


@pytest.fixture
def hosts(request):
    """The names of 4 test hosts. An indirect parameter, such as 100mbit, slows their links."""
    yield run_process(SCRIPTS / "hosts.sh", "up", 4, getattr(request, "param", "")).stdout.strip().split(",")
    run_process(SCRIPTS / "hosts.sh", "down")


@pytest.fixture(scope="session")
def openmpi(environment):
    """Variables that put Open MPI's environment first, as root and with more ranks than cores."""
    venv = os.environ["MPISGD_OPENMPI_VENV"]  # scripts/test_cluster.sh makes it
    return {
        "PATH": f"{venv}/bin{os.pathsep}{os.environ['PATH']}",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm,tcp",
    }


@pytest.fixture
def directory(tmp_path):
    """A working directory with the files `dense rows` and `sparse rows`. All three names have a space."""
    directory = tmp_path / "my job"
    directory.mkdir()
    for storage in ("dense", "sparse"):
        dump_svmlight_file(
            *make_small_data({"sparse": "wide"}.get(storage, storage)),
            str(directory / f"{storage} rows"),
            zero_based=False,
        )
    return directory


@pytest.fixture
def train_uninterrupted(directory):
    """A function from arguments of `mpisgd train` to the bytes of the model that one process makes."""

    def train(*arguments):
        run_process("mpisgd", "train", *arguments, "-o", "uninterrupted.npz", cwd=directory)
        return (directory / "uninterrupted.npz").read_bytes()

    return train
