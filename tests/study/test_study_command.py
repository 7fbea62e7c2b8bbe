"""`mpisgd study` from end to end, on tiny problems."""

import csv
import os
import shlex
import signal

import numpy as np
import pytest
from launching import MPIEXEC, run_mpisgd, start_job, wait_for_job, wait_until

from mpisgd import Classifier, load_model
from mpisgd.cli.main import main
from mpisgd.data.digest import digest_bytes
from mpisgd.data.matrices import to_scipy
from mpisgd.study.storage import Study
from mpisgd.study.synthetic import generate_dense_rows, generate_sparse_rows

TINY_OPTIONS = ["--rows", 2000, "--features", 8, "--batch-size", 100, "--steps", 30, "--repeats", 2]


def read_runs(directory):
    return Study.open(directory).runs


def create_mock_launcher(directory):
    """mpiexec, unless a file `fail N` or `hang N` names the ranks. It logs each launch in `launches`."""
    script = directory / "launch it.sh"
    script.write_text(
        f"""cd "$(dirname "$0")"; ranks=$1; shift; echo "$ranks" >>launches
        if [ -e "fail $ranks" ]; then echo "no such queue" >&2; exit 3; fi
        if [ -e "hang $ranks" ]; then echo $$ >pid.new; mv pid.new pid; exec sleep 600; fi
        exec {shlex.quote(MPIEXEC)} -n "$ranks" "$@"
        """
    )
    return f"sh {shlex.quote(str(script))} {{ranks}}"


def has_launcher_exited(directory):
    try:
        os.kill(int((directory / "pid").read_text()), 0)
    except ProcessLookupError:
        return True
    return False


@pytest.mark.slow
def test_run_matches_train_command_and_has_consistent_timings(tmp_path):
    X, y = generate_dense_rows(0, 2000, 8, seed=0)
    np.save(tmp_path / "X.npy", X), np.save(tmp_path / "y.npy", y)
    run_mpisgd(None, "train", "X.npy", "--labels", "y.npy", *TINY_OPTIONS[4:8], "-o", "model.npz", cwd=tmp_path)
    model = load_model(tmp_path / "model.npz")

    directory = tmp_path / "$(touch run) a study"
    stdout = run_mpisgd(None, "study", "--ranks", 2, *TINY_OPTIONS, "-o", directory, cwd=tmp_path).stdout
    assert stdout == (directory / "summary.txt").read_text()
    assert not (tmp_path / "run").exists()
    with open(directory / "runs.csv") as file:
        assert [row["repeat"] for row in csv.DictReader(file)] == ["1", "2"]
    for run in read_runs(directory):
        assert run["digest"] == digest_bytes(model.coef.tobytes() + model.intercept.tobytes())
        assert (run["ranks"], run["steps"], run["hosts"], run["flops_per_row"]) == (2, 30, 1, 32)
        assert run["rows_per_second"] == pytest.approx(100 / run["step_seconds"])
        assert run["gflops"] == pytest.approx(32e-9 * run["rows_per_second"])
        assert 0 <= run["wait_least"] <= run["wait_mean"] <= run["wait_most"]
        assert run["allreduce_least"] == pytest.approx(run["allreduce_most"])
        assert 0 < run["seconds_to_target"] <= run["total_most"]
        assert run["oversubscribed"] == (run["cores"] < 2) == (run["latency"] is None)


@pytest.mark.slow
def test_whole_fit_over_thread_grid_matches_default_estimator(tmp_path):
    sizes = ["--rows", 3000, "--features", 5000, "--nonzeros", 10]
    grid = ["--ranks", "1,2", "--threads", "1,2", "--repeats", 1]
    stdout = run_mpisgd(None, "study", *sizes, *grid, "--whole-fit", "-o", tmp_path).stdout
    X, y = generate_sparse_rows(0, 3000, 5000, 10, seed=0)
    estimator = Classifier().fit(to_scipy(X), y)
    runs = read_runs(tmp_path)
    assert [(run["ranks"], run["threads"]) for run in runs] == [(1, 1), (2, 1), (1, 2), (2, 2)]
    for run in runs:
        assert run["digest"] == digest_bytes(estimator.model_.coef.tobytes() + estimator.model_.intercept.tobytes())
        assert run["reason"] == "converged" and run["steps"] > 0 and run["iterations"] > 0
        assert 0 < run["full_batch_most"] < run["total_most"]
        assert run["oversubscribed"] == (run["ranks"] * run["threads"] > run["cores"])
    assert "whole fits" in stdout and main(["plot", str(tmp_path)]) == 0
    assert "full-batch stage" in (tmp_path / "phases.svg").read_text()


@pytest.mark.slow
def test_weak_study_partitions_file_over_max_rank_count(tmp_path):
    X, y = generate_dense_rows(0, 1001, 3, seed=1)
    table = np.column_stack([X, y])
    np.savetxt(tmp_path / "t.csv", table, "%.4f", ",", header="a,b,c,label", comments="")
    grid = ["--mode", "weak", "--ranks", "1,3", "--batch-size", 20, "--steps", 5, "--repeats", 1]
    options = ["--target", "label", "--target-objective", 0]
    run_mpisgd(None, "study", "t.csv", *options, *grid, "-o", "study", cwd=tmp_path)
    runs = read_runs(tmp_path / "study")
    assert [(run["rows"], run["batch_size"], run["features"]) for run in runs] == [(333, 20, 3), (999, 60, 3)]
    assert [run["seconds_to_target"] for run in runs] == [None, None]


@pytest.mark.slow
def test_study_resumes_after_failure_signal_and_timeout(tmp_path):
    directory = tmp_path / "study"
    command = [
        "study",
        "--ranks",
        "1,2,3",
        *TINY_OPTIONS,
        "--launcher",
        create_mock_launcher(tmp_path),
        "-o",
        directory,
    ]
    (tmp_path / "fail 1").touch(), (tmp_path / "hang 3").touch()
    process = start_job(None, "-m", "mpisgd", *command)
    wait_until(lambda: (tmp_path / "pid").exists() or process.poll() is not None, "the third launch")
    process.send_signal(signal.SIGTERM)
    stopped = wait_for_job(process)
    assert stopped.returncode == 75, stopped.stderr
    assert has_launcher_exited(tmp_path)
    (log,) = (directory / "failed").iterdir()
    assert "status 3" in log.read_text() and "no such queue" in log.read_text()
    saved = read_runs(directory)
    assert [run["ranks"] for run in saved] == [2, 2]

    (tmp_path / "fail 1").unlink(), (tmp_path / "pid").unlink()
    timed_out = run_mpisgd(None, *command, "--ranks", "2,3", "--timeout", 2, status=1)
    assert "timed out after 2 s" in timed_out.stdout and has_launcher_exited(tmp_path)

    (tmp_path / "hang 3").unlink()
    run_mpisgd(None, *command)
    assert (tmp_path / "launches").read_text().split() == ["1", "2", "3", "3", "1", "3"]
    assert read_runs(directory)[:2] == saved and len(read_runs(directory)) == 6
    assert not Study.open(directory).read_failures()

    rejected = run_mpisgd(None, *command, "--steps", 31, status=2)
    assert "steps is 30 in the study and 31" in rejected.stderr and len(read_runs(directory)) == 6


@pytest.mark.slow
def test_out_of_memory_fails_only_that_configuration(tmp_path):
    rows = ["--rows", f"{2**45},2000"]
    stdout = run_mpisgd(None, "study", "--ranks", 1, *TINY_OPTIONS, *rows, "-o", tmp_path, status=1).stdout
    assert "synthetic rows would take" in stdout
    assert {run["rows"] for run in read_runs(tmp_path)} == {2000}


@pytest.mark.slow
def test_input_error_ends_study_with_one_message(tmp_path):
    (tmp_path / "bad").write_text("1 1:1\n-1 2:x\n")
    stderr = run_mpisgd(None, "study", "bad", "--ranks", "1,2,3", "-o", "study", status=2, cwd=tmp_path).stderr
    assert stderr.count("line 2") == 1 and "ranks3" not in stderr and "Traceback" not in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", "1,0"], "--ranks must be positive"),
        (["--threads", "2,0"], "--threads must be positive"),
        (["--whole-fit", "--steps", "5"], "mutually exclusive"),
        (["--nonzeros", "9", "--features", "100,8"], "--features must be in [9, "),
        (["absent.csv", "--nonzeros", "3"], "--nonzeros applies to synthetic rows"),
        (["--ranks", "two"], "--ranks"),
        (["--repeats", "0"], "--repeats must be positive"),
        (["--steps", "0"], "--steps must be"),
        (["--timeout", "nan"], "--timeout must be positive"),
        (["--target", "y"], "there is no DATA"),
        (["absent.csv"], "absent.csv: no such file"),
        (["absent.csv", "--features", "3"], "--features applies to synthetic rows"),
        (["--launcher", "no-such-launcher -x"], "'no-such-launcher' was not found"),
        (["--launcher", "mpiexec 'open"], "No closing quotation"),
        (["--launcher", ""], "was not found"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_output(arguments, message, tmp_path, capsys):
    assert main(["study", *arguments, "-o", str(tmp_path / "study")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "study").exists()


def test_unrelated_files_are_not_overwritten(tmp_path, capsys):
    (tmp_path / "runs.csv").write_text("user data")
    assert main(["study", "-o", str(tmp_path)]) == 2
    assert "contains runs.csv but no study" in capsys.readouterr().err
    assert (tmp_path / "runs.csv").read_text() == "user data"


def test_study_is_rejected_under_launcher(tmp_path):
    assert run_mpisgd(2, "study", "-o", tmp_path, status=2).stderr.count("launches the ranks itself") == 1


def test_synthetic_rows_depend_only_on_global_index():
    start = 2**33  # beyond any 32-bit count
    X, y = generate_dense_rows(start, start + 500, 20, seed=3)
    later_X, later_y = generate_dense_rows(start + 123, start + 500, 20, seed=3)
    assert np.array_equal(X[123:], later_X) and np.array_equal(y[123:], later_y)
    assert not np.array_equal(X, generate_dense_rows(0, 500, 20, seed=3)[0])
    assert not np.array_equal(X, generate_dense_rows(start, start + 500, 20, seed=4)[0])
    assert 0.4 < y.mean() < 0.6 and abs(X.mean()) < 0.02 and X.var() == pytest.approx(1 / 3, rel=0.05)


def test_sparse_synthetic_rows_are_canonical_and_follow_zipf_law():
    X, y = generate_sparse_rows(2**33, 2**33 + 20_000, 1003, 10, seed=3)
    later_X, later_y = generate_sparse_rows(2**33 + 123, 2**33 + 20_000, 1003, 10, seed=3)
    assert np.array_equal(X.indices[1230:], later_X.indices) and np.array_equal(y[123:], later_y)
    assert (X.indices.reshape(-1, 10) // 100 == np.arange(10)).all() and 0.2 < y.mean() < 0.8
    expected = np.diff(np.log(np.arange(1, 102))) / np.log(101)
    assert np.bincount(X.indices % 100) / X.indices.size == pytest.approx(expected, rel=0.2)
