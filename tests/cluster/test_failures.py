"""SIGKILL and a full disk. Killed ranks leave files in /dev/shm, which is private here."""

import errno
import os
import random

import pytest
from launching import run_mpisgd, run_process, run_python
from resuming import read_saved_step

# `mpisgd`, in which one rank gets SIGKILL after a given number of calls and returns in mpisgd and zipfile,
# counted from when the checkpoint is opened. The launcher then kills the others, wherever they are.
KILL_AFTER_EVENTS = """
import itertools, os, signal, sys
from mpisgd.cli.main import main
from mpisgd.training.checkpoint import CheckpointFile
killed_rank, kill_event = map(int, sys.argv[1:3])
events, load = itertools.count(), CheckpointFile.read_contents
def count_event(frame, *event):
    if frame.f_globals.get("__name__", "").startswith(("mpisgd", "zipfile")) and next(events) == kill_event:
        open("killed", "x")
        os.kill(os.getpid(), signal.SIGKILL)
def load_and_count(self):
    if self._communicator.rank == killed_rank:
        sys.setprofile(count_event)
    return load(self)
CheckpointFile.read_contents = load_and_count
main(sys.argv[3:])
"""


def test_checkpoint_survives_repeated_sigkill(directory, train_uninterrupted):
    job = ["sparse rows", "--batch-size", 3, "--epochs", 300]
    train = ["train", *job, "-o", "model.npz", "--checkpoint", "job.ckpt"]
    expected, checkpoint, rng = train_uninterrupted(*job), directory / "job.ckpt", random.Random(0)
    run_mpisgd(None, *train, "--max-time", 0, cwd=directory, status=75)
    steps, temporary_files = [0], set()
    for _ in range(40):
        ranks = rng.choice([1, 1, 1, 2, 2, 3])
        kill_arguments = ["-c", KILL_AFTER_EVENTS, rng.randrange(ranks), rng.randrange(8000)]  # about five saves
        result = run_python(ranks, *kill_arguments, *train, "--checkpoint-every", 0, cwd=directory, status=None)
        assert result.returncode and (directory / "killed").exists(), result.stderr
        (directory / "killed").unlink()
        steps.append(read_saved_step(checkpoint))
        temporary_files.update(directory.glob(".job.ckpt.*.tmp"))
    print(f"{len(set(steps))} different steps were saved, and {len(temporary_files)} writes were interrupted")
    assert steps == sorted(steps) and len(set(steps)) > 8
    assert len(temporary_files) > 3

    run_mpisgd(2, *train, cwd=directory)
    assert (directory / "model.npz").read_bytes() == expected
    assert not list(directory.glob(".*"))


@pytest.fixture
def disk(tmp_path):
    """A file system of 1 MB."""
    (path := tmp_path / "disk").mkdir()
    run_process("mount", "-t", "tmpfs", "-o", "size=1m", "disk", path)
    yield path
    run_process("umount", path)


def test_full_disk_reports_one_error_and_keeps_checkpoint(disk, directory, train_uninterrupted):
    job, checkpoint = ["sparse rows", "--epochs", 3], disk / "job.ckpt"
    train = ["train", *job, "-o", "model.npz", "--checkpoint", checkpoint, "--checkpoint-every", 0]
    run_mpisgd(None, *train, "--max-time", 0, cwd=directory, status=75)
    before = checkpoint.read_bytes()
    free = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(free.f_bavail * free.f_bsize - len(before) // 2))  # half a checkpoint fits

    error = run_mpisgd(2, *train, cwd=directory, status=1).stderr
    assert error.count(f"{checkpoint}: cannot write: {os.strerror(errno.ENOSPC)}. It still holds step 0.") == 1
    assert "Traceback" not in error
    assert checkpoint.read_bytes() == before
    assert sorted(os.listdir(disk)) == ["filler", "job.ckpt"]

    (disk / "filler").unlink()
    run_mpisgd(None, *train, cwd=directory)
    assert (directory / "model.npz").read_bytes() == train_uninterrupted(*job)
