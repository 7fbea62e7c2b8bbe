import json
import os
import pty
import re
import subprocess
import sys
import termios

import numpy as np
import pytest
import reference
from data.reading import run_in_process
from launching import run_mpisgd, run_process, run_python
from sklearn.datasets import dump_svmlight_file

from mpisgd import Classifier, InputError, load_model
from mpisgd.settings import SPECS


@pytest.fixture
def directory(tmp_path):
    X, y = reference.make_data("wide", class_count=3)
    X = X.astype(float).tocsr()
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    dump_svmlight_file(X[np.argsort(y)], np.sort(y), str(tmp_path / "rows.svm"), zero_based=False)
    X, y = reference.make_data("dense")
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", y)
    return tmp_path


@pytest.mark.slow
def test_model_and_predictions_are_independent_of_rank_count(directory):
    outputs = set()
    for ranks in (None, 2, 3):
        run_mpisgd(ranks, *"train rows.svm --loss logistic --epochs 5 -o model.npz".split(), cwd=directory)
        run_mpisgd(ranks, *"predict model.npz rows.svm --proba -o predictions.txt".split(), cwd=directory)
        outputs.add(((directory / "model.npz").read_bytes(), (directory / "predictions.txt").read_bytes()))
    assert len(outputs) == 1


def test_summary_report_and_weights_match_estimator(directory):
    result = run_mpisgd(2, *"train X.npy --labels y.npy -o model.npz --report run.json".split(), cwd=directory)
    fitted = Classifier().fit(*reference.make_data("dense"))
    with np.load(directory / "model.npz", allow_pickle=False) as file:
        assert (file["coef"] == fitted.coef_).all() and (file["intercept"] == fitted.intercept_).all()
    for phrase in ("objective", "in communication", "batch size"):
        assert result.stdout.count(phrase) == 1
    assert "\r" not in result.stderr and result.stderr.startswith("step 0 of")

    run = json.loads((directory / "run.json").read_text())
    assert (run["rows"], run["features"], run["ranks"], run["objective"]) == (240, 21, 2, fitted.objective_)
    assert run["passes"] == fitted.n_iter_ and run["settings"]["l2"] == 1 / 240
    phases = [run["seconds"][name] for name in "load compile shuffle compute communicate update".split()]
    assert min(phases) > 0 and sum(phases) < run["seconds"]["total"]


def test_terminal_shows_progress_bar(directory):
    controller, terminal = pty.openpty()
    command = [sys.executable, *"-m mpisgd train X.npy --labels y.npy -o model.npz".split()]
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run(command, cwd=directory, stderr=terminal, timeout=180, check=True)
    os.close(terminal)
    assert b"\r" in (output := os.read(controller, 4096)) and b"step 0 of" not in output
    os.close(controller)


def test_dry_run_writes_nothing(directory):
    result = run_mpisgd(2, *"train rows.svm --loss hinge --dry-run -o model.npz".split(), cwd=directory)
    assert re.search(r"8 steps \w+ epoch", result.stdout) and re.search(r"MB \w+ rank", result.stdout)
    assert not (directory / "model.npz").exists()


@pytest.mark.parametrize(
    ("last_line", "options", "status", "message"),
    [
        ("1 3:x", "", 2, "rows.svm, line 241"),
        pytest.param("1 3:nan", "", 2, "rows.svm, line 241", marks=pytest.mark.slow),
        pytest.param("1 99999999999:1", "", 2, "rows.svm, line 241", marks=pytest.mark.slow),
        ("", "absent.svm", 2, "absent.svm"),
        ("", "-o absent/model.npz", 2, "absent"),
        ("", "-o rows.svm", 2, "rows.svm"),
        ("", "--batch-size 0", 2, "--batch-size must be"),
        ("", "--epoch 3", 2, "--epoch"),
        ("", "--hidden 900000,900000", 2, "rank, and this host has"),
        ("", "--loss squared --optimizer sgd --lr 1000 --epochs 3", 1, "Use an --lr below"),
    ],
)
def test_failure_prints_one_message_and_keeps_old_model(last_line, options, status, message, directory):
    (directory / "model.npz").write_text("the old model")
    with open(directory / "rows.svm", "a") as file:
        file.write(last_line)
    command = f"train rows.svm --loss logistic -q -o model.npz {options}"
    result = run_mpisgd(2, *command.split(), status=status, cwd=directory)
    (line,) = result.stderr.splitlines()
    assert line.startswith("mpisgd: error: ") and message in line
    assert (directory / "model.npz").read_text() == "the old model"


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "empty|no rows"), ("1 1:1\n1 2:1\n", "one class"), ("1 1:1\n2 1:2\n3 1:3\n", "logistic.*squared")],
)
def test_unusable_labels_are_rejected(text, message, tmp_path):
    (tmp_path / "rows.svm").write_text(text)
    result = run_mpisgd(2, "train", "rows.svm", "-o", "model.npz", status=2, cwd=tmp_path)
    assert re.fullmatch(f"mpisgd: error: rows.svm.*({message}).*\n", result.stderr)


FAIL_ON_RANK_ONE = """
import sys
from mpisgd.data.sampler import BatchSampler
from mpisgd.cli.main import main
shuffle = BatchSampler.shuffle
BatchSampler.shuffle = lambda self, epoch: 1 / 0 if self.row_range.start else shuffle(self, epoch)
"""


@pytest.mark.parametrize(
    "program",
    [
        "sys.exit(main('train X.npy --labels y.npy -o model.npz'.split()))",
        "import mpisgd; mpisgd.Classifier().fit(*mpisgd.load_shard('X.npy', labels='y.npy')[:2])",
    ],
    ids=["command", "library"],
)
def test_exception_on_one_rank_aborts_job(program, directory):
    result = run_python(2, "-c", FAIL_ON_RANK_ONE + program, status=None, cwd=directory)
    assert result.returncode and "ZeroDivisionError" in result.stderr


def test_mismatched_launcher_is_rejected(directory):
    result = run_mpisgd(None, "train", "rows.svm", env={"SLURM_STEP_NUM_TASKS": "4"}, status=2, cwd=directory)
    assert "alone as rank 0" in result.stderr and "srun --mpi=" in result.stderr


def test_missing_mpi_error_names_package(directory):
    result = run_mpisgd(None, "train", "rows.svm", env={"MPI4PY_LIBMPI": "absent.so"}, status=2, cwd=directory)
    assert "pip install mpich" in result.stderr and "Traceback" not in result.stderr


def test_help_lists_every_setting_once():
    text = run_mpisgd(2, "train", "--help").stdout
    assert text.count("usage:") == 1
    assert [name for name in SPECS if f"\n  --{name.replace('_', '-')}" not in text] == ["catch_signals"]


def test_init_warm_starts_from_model(directory):
    run_mpisgd(None, *"train X.npy --labels y.npy -o first.npz".split(), cwd=directory)
    options = "--init first.npz --steps 1 --lr 1e-9 --valid X.npy --valid-labels y.npy"
    run_mpisgd(2, *f"train X.npy --labels y.npy -o second.npz {options}".split(), cwd=directory)
    np.testing.assert_allclose(*(load_model(directory / f"{name}.npz").coef for name in ("first", "second")), 1e-5)


@pytest.fixture
def input_files(directory, monkeypatch):
    """Every kind of input in the working directory, with the content of each file."""
    monkeypatch.chdir(directory)
    (directory / "parts").mkdir()
    for name in ("p1.csv", "p2.csv"):
        (directory / "parts" / name).write_text("x,y\n" + "1,a\n2,b\n" * 5)
    run_in_process("prepare", "parts", "--target", "y", "-o", "prepared")
    run_in_process(*"train parts --target y --epochs 1 -q -o init.npz".split())
    np.save("w.npy", np.ones(240))
    (directory / "link.csv").symlink_to("parts/p2.csv")
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "train parts --target y -o parts/p1.csv",
        "train parts/*.csv --target y -o model.npz --report link.csv",
        "train **/p?.csv --target y -o model.npz --checkpoint parts/p1.csv",
        "train parts/p1.csv --valid parts --target y -o parts/p2.csv",
        "train prepared -o prepared/labels.npy",
        "train prepared -o model.npz --report prepared/mpisgd-prepared.json",
        "train X.npy --labels y.npy --weight w.npy -o w.npy",
        "train prepared --init init.npz -o model.npz --report init.npz",
        "train prepared --init init.npz -o model.npz --checkpoint init.npz",
        "predict init.npz parts -o parts/p2.csv",
        "predict init.npz prepared -o prepared/labels.npy",
        "predict init.npz parts -o init.npz",
    ],
)
def test_output_may_not_replace_input(command, input_files):
    with pytest.raises(InputError, match="already reads or writes"):
        run_in_process(*command.split())
    assert all(path.read_bytes() == content for path, content in input_files.items())


def test_output_may_update_init_in_place(input_files, directory):
    run_in_process(*"train parts --target y --epochs 1 -q --init init.npz -o init.npz".split())
    assert (directory / "init.npz").read_bytes() != input_files[directory / "init.npz"]


def test_address_space_limit_is_reported_without_traceback(tmp_path):
    (tmp_path / "rows.svm").write_text("1 1:1\n-1 60000000:1\n")
    command = ["sh", "-c", 'ulimit -v 3000000; exec "$0" -m mpisgd train rows.svm -o model.npz', sys.executable]
    (line,) = run_process(*command, cwd=tmp_path, status=2).stderr.splitlines()
    assert "60,000,000 features" in line
