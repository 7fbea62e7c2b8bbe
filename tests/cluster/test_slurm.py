"""The scripts of slurm/ under a real Slurm."""

import json
import os
import re
import sys

import pytest
from clusters import BLOCKING_MPISGD, SCRIPTS, wait_for_ranks
from launching import ROOT, require_module, run_process
from resuming import read_saved_step

TRAIN, REQUEUE, SWEEP = (ROOT / "slurm" / f"{name}.sbatch" for name in ("train", "requeue", "sweep"))
JOB = ["dense rows", "--batch-size", 32, "--epochs", 5]  # 15 steps


def read_logs(directory):
    return "".join(path.read_text() for path in sorted(directory.glob("slurm-*.out")))


def assert_job_ends(slurm, job, directory, status=0, restarts=0):
    end = slurm.wait_for_job(job)
    assert (end["ExitCode"], end["Restarts"]) == (f"{status}:0", str(restarts)), read_logs(directory)


def submit_blocking_job(slurm, directory, phase):
    """Submit requeue.sbatch with blocking_mpisgd.py for its mpisgd, and wait until that has reached `phase`."""
    (directory / "bin").mkdir()
    (directory / "bin" / "mpisgd").symlink_to(BLOCKING_MPISGD)
    (directory / "block").write_text(phase)
    arguments = [REQUEUE, "my job.ckpt", *JOB, "-o", "my model.npz", "--report", "run.json"]
    job = slurm.submit("--ntasks=2", *arguments, cwd=directory, env={"MPISGD_VENV": str(directory)})
    wait_for_ranks(directory, "blocked")
    return job


def read_last_run_steps(directory):
    return json.loads((directory / "run.json").read_text())["steps_in_this_run"]


@pytest.mark.parametrize("library", ["MPICH", "Open MPI"])
def test_train_script_uses_all_tasks_of_two_nodes(library, slurm, directory, train_uninterrupted, openmpi):
    env = {} if library == "MPICH" else openmpi | {"MPISGD_MPI": "pmix"}
    arguments = [TRAIN, *JOB, "-o", "$(touch run) model.npz", "--report", "run.json"]
    job = slurm.submit("--nodes=2", "--ntasks-per-node=2", *arguments, cwd=directory, env=env)
    assert_job_ends(slurm, job, directory)
    assert slurm.get_job_fields(job)["NumNodes"] == "2"
    assert json.loads((directory / "run.json").read_text())["ranks"] == 4
    assert (directory / "$(touch run) model.npz").read_bytes() == train_uninterrupted(*JOB)


def test_job_requeues_at_time_limit_and_resumes(slurm, directory, train_uninterrupted):
    expected = train_uninterrupted(*JOB)
    job = submit_blocking_job(slurm, directory, "training")
    # A limit this close makes Slurm send the signal at its next look, which comes every 30 s.
    slurm.run_command("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_for_ranks(directory, "signalled")
    slurm.run_command("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    (directory / "block").unlink()

    assert_job_ends(slurm, job, directory, restarts=1)
    assert read_logs(directory).count("stopped by signal") == read_logs(directory).count("requeueing") == 1
    assert 0 < read_last_run_steps(directory) < 15
    assert (directory / "my model.npz").read_bytes() == expected


def test_preempted_job_resumes_from_checkpoint(slurm, directory, train_uninterrupted):
    job = submit_blocking_job(slurm, directory, "training")
    slurm.run_command("scontrol", "requeue", job)  # what preemption does: SIGTERM, and later SIGKILL
    wait_for_ranks(directory, "signalled")
    (directory / "block").unlink()
    assert_job_ends(slurm, job, directory, restarts=1)
    assert 0 < read_last_run_steps(directory) < 15, read_logs(directory)
    assert (directory / "my model.npz").read_bytes() == train_uninterrupted(*JOB)


def test_killed_job_can_be_requeued(slurm, directory, train_uninterrupted):
    job = submit_blocking_job(slurm, directory, "training")
    slurm.run_command("scancel", "--signal=KILL", f"{job}.0")
    assert_job_ends(slurm, job, directory, status=137)
    (directory / "block").unlink()
    slurm.run_command("scontrol", "requeue", job)
    assert_job_ends(slurm, job, directory, restarts=1)
    assert (directory / "my model.npz").read_bytes() == train_uninterrupted(*JOB)


@pytest.mark.parametrize("has_checkpoint", [False, True], ids=["first run", "later run"])
def test_job_without_progress_is_not_requeued(has_checkpoint, slurm, directory):
    checkpoint = directory / "my job.ckpt"
    if has_checkpoint:
        stop = ["-o", "my model.npz", "--checkpoint", checkpoint, "--max-time", 0]
        slurm.run_command("mpisgd", "train", *JOB, *stop, cwd=directory, status=75)
        before = os.stat(checkpoint)
    job = submit_blocking_job(slurm, directory, "loading")
    (directory / "block").unlink()
    slurm.run_command("scancel", "--signal=USR1", job)
    assert_job_ends(slurm, job, directory, status=75)
    assert "not requeued" in read_logs(directory) and read_saved_step(checkpoint) == 0
    assert not has_checkpoint or os.path.samestat(before, os.stat(checkpoint))


def test_invalid_input_fails_job_with_one_message(slurm, directory):
    job = slurm.submit("--ntasks=2", REQUEUE, "job.ckpt", "absent", "-o", "model.npz", cwd=directory)
    assert_job_ends(slurm, job, directory, status=2)
    assert read_logs(directory).count("mpisgd: error: absent") == 1


def test_sweep_script_trains_one_model_per_line(slurm, directory, train_uninterrupted):
    start = "$(touch run) *.npz"
    (directory / start).write_bytes(train_uninterrupted(*JOB))
    (directory / "my options").write_bytes(f"--l2 0.5 --seed 3\r\n--init '{start}'\n".encode())
    job = slurm.submit("--array=1-3", "--ntasks-per-node=2", SWEEP, "my options", "my sweep", *JOB, cwd=directory)
    for task, options in [(1, ["--l2", 0.5, "--seed", 3]), (2, ["--init", start])]:
        assert_job_ends(slurm, f"{job}_{task}", directory)
        assert (directory / "my sweep" / f"{task}.npz").read_bytes() == train_uninterrupted(*JOB, *options)
        assert json.loads((directory / "my sweep" / f"{task}.json").read_text())["ranks"] == 2
    assert_job_ends(slurm, f"{job}_3", directory, status=2)
    assert "no options on line 3" in read_logs(directory)


TORCH_SCRIPT = """
import pathlib, sys, torch, mpisgd.torch
from mpi4py import MPI
torch.manual_seed(0)
module, dataset = torch.nn.Linear(3, 1), [(x, x[:1]) for x in torch.randn(40, 3)]
def report_epoch(module, record):
    pathlib.Path(f"training {MPI.COMM_WORLD.rank}").touch()
result = mpisgd.torch.train(
    module.to(mpisgd.torch.select_device()), torch.nn.MSELoss(), mpisgd.torch.shard_dataset(dataset),
    torch.optim.Adam(module.parameters()), batch_size=8, epochs=int(sys.argv[2]), num_workers=1,
    checkpoint=sys.argv[1], catch_signals=True, max_time=float(sys.argv[3]), callback=report_epoch,
)
MPI.Finalize()
sys.exit(75 if result.reason == "signal" else 0)
"""


def test_gpu_script_stops_at_signal_and_resumes(slurm, directory):
    require_module("torch")
    (directory / "my script.py").write_text(TORCH_SCRIPT)
    arguments = ["--nodes=2", "--ntasks-per-node=1", ROOT / "slurm/gpu.sbatch", "my script.py", "job.ckpt", 10**6]
    job = slurm.submit(*arguments, 600, cwd=directory)
    wait_for_ranks(directory, "training")
    slurm.run_command("scancel", "--signal=USR1", job)
    assert_job_ends(slurm, job, directory, status=75)
    step = read_saved_step(directory / "job.ckpt")
    assert_job_ends(slurm, slurm.submit(*arguments, 0, cwd=directory), directory)
    assert read_saved_step(directory / "job.ckpt") == step > 0 and read_logs(directory).count(", GPUs ") == 4


def test_doctor_under_srun(slurm):
    report = slurm.run_command("srun", "--nodes=2", "--ntasks-per-node=2", "--mpi=pmi2", "mpisgd", "doctor").stdout
    assert len(set(re.findall(r"^host +(\S+): ranks 2,", report, re.MULTILINE))) == 2
    error = slurm.run_command("srun", "-n", 2, "--mpi=none", "mpisgd", "doctor", status=2).stderr
    assert error.count("srun --mpi=pmi2") == 1


@pytest.mark.parametrize("plugin", ["none", "pmi2"])
def test_commands_in_interactive_srun_shell(plugin, slurm, tmp_path):
    commands = ["mpisgd doctor >plain", "srun --overlap -n 2 --mpi=pmi2 sh -c 'mpisgd doctor; true' >step"]
    if plugin == "none":
        commands.append("srun --overlap -n 2 --mpi=none sh -c 'mpisgd doctor; true' 2>mismatch")
    (tmp_path / "keys").write_text("; ".join([*commands, "exit\n"]))
    in_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", SCRIPTS / "slurm.sh", "run"]
    with open(tmp_path / "keys") as keys:
        run_process(*in_terminal, "srun", "-n", 4, f"--mpi={plugin}", "--pty", "sh", cwd=tmp_path, stdin=keys)
    assert re.search(r"^ranks +1$", (tmp_path / "plain").read_text(), re.MULTILINE)
    assert re.search(r"^ranks +2$", (tmp_path / "step").read_text(), re.MULTILINE)
    assert plugin != "none" or "each is alone as rank 0" in (tmp_path / "mismatch").read_text()
