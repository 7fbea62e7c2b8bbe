"""Studies under a real Slurm, and over test hosts."""

import shlex

import pandas as pd
import pytest
from clusters import SSH, run_on_host
from launching import ROOT

SHORT_STUDY = ["--steps", 10, "--repeats", 1]


def read_runs(study_directory):
    return pd.read_csv(study_directory / "runs.csv").to_dict("records")


def test_study_script_runs_each_rank_count(slurm, directory):
    name = "$(touch run) study"
    arguments = [ROOT / "slurm" / "study.sbatch", "dense rows", *SHORT_STUDY, "-o", name]
    end = slurm.wait_for_job(slurm.submit("--nodes=2", "--ntasks-per-node=2", *arguments, cwd=directory))
    assert end["ExitCode"] == "0:0", next(directory.glob("slurm-*.out")).read_text()
    runs = read_runs(directory / name)
    assert [run["ranks"] for run in runs] == [1, 2, 4]
    assert [run["hosts"] for run in runs] == [1, 1, 2]
    assert len({run["digest"] for run in runs}) == 1
    assert not (directory / "run").exists()


@pytest.mark.parametrize("hosts", ["100mbit"], indirect=True)
def test_study_on_two_hosts_measures_interconnect(hosts, directory):
    launcher = ["mpiexec", "-launcher", "ssh", "-launcher-exec", str(SSH), "-hosts", ",".join(hosts[:2])]
    arguments = ["dense rows", "--ranks", "1,2", *SHORT_STUDY, "--launcher", shlex.join(launcher), "-o", "study"]
    run_on_host(hosts[0], "mpisgd", "study", *arguments, cwd=directory, env={"UCX_TLS": "tcp,self"})
    one_rank, two_ranks = read_runs(directory / "study")
    assert (one_rank["hosts"], two_ranks["hosts"]) == (1, 2)
    assert one_rank["digest"] == two_ranks["digest"]
    assert two_ranks["latency"] > 0 and two_ranks["bandwidth"] > 0
