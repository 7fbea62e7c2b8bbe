"""`mpisgd predict` and `evaluate` on pipes, on redirected files, and in threads."""

import select
import subprocess
import sys

import numpy as np
import pytest
from data.reading import run_in_process
from launching import run_process, start_process, wait_for_job

from mpisgd.data import matrices

MPISGD = [sys.executable, "-m", "mpisgd"]


@pytest.fixture(autouse=True)
def train_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=500)
    rows = (f"{value},{'uv'[row % 2]},{'yes' if value > 0 else 'no'}\n" for row, value in enumerate(x))
    (tmp_path / "rows.csv").write_text("x,group,y\n" + "".join(rows))
    run_in_process(*"train rows.csv --target y --epochs 2 -q -o model.npz".split())


def test_rows_from_standard_input_are_answered_as_they_arrive():
    process = start_process(*MPISGD, "predict", "model.npz", "-", "-o", "-", stdin=subprocess.PIPE)
    for text, expected in [("x,group\n3,u\n", "yes\n"), ("-3,v\n", "no\n"), ("2,v\n", "yes\n")]:
        print(text, end="", file=process.stdin, flush=True)
        assert select.select([process.stdout], [], [], 120)[0] and process.stdout.readline() == expected
    assert wait_for_job(process).returncode == 0


@pytest.mark.slow
def test_redirected_input_is_evaluated_and_never_replaced():
    with open("rows.csv") as rows:
        output = run_process(*MPISGD, "evaluate", "model.npz", "-", stdin=rows).stdout
    assert output == run_in_process("evaluate", "model.npz", "rows.csv")
    with open("rows.csv") as rows:
        result = run_process(*MPISGD, "predict", "model.npz", "-", "-o", "rows.csv", stdin=rows, status=2)
    assert "already reads or writes" in result.stderr


@pytest.mark.parametrize("command", ["predict --proba -o -", "evaluate --json"])
def test_output_is_independent_of_thread_count(command, monkeypatch):
    expected = run_in_process(*command.split(), "model.npz", "rows.csv", "--threads", 1)
    monkeypatch.setattr(
        matrices, "partition_rows", lambda start, stop, _: [(n, n + 10) for n in range(start, stop, 10)]
    )
    assert run_in_process(*command.split(), "model.npz", "rows.csv", "--threads", 3) == expected


@pytest.mark.parametrize(
    "command",
    [
        "predict model.npz new.csv -o -",
        "evaluate model.npz new.csv",
        "train rows.csv --target y --valid new.csv -q --dry-run",
    ],
)
def test_unseen_levels_are_reported(command, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("x,group,y\n1,u,yes\n-1,w,no\n")
    run_in_process(*command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert "group: 1 of 2" in line and "'w'" in line


def test_closed_output_pipe_ends_command_without_message():
    process = start_process(*MPISGD, "predict", "model.npz", "rows.csv", "-o", "-")
    process.stdout.close()
    assert (process.wait(180), process.stderr.read()) == (1, "")
