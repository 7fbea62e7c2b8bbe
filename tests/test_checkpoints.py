"""A resumed run equals the uninterrupted one, and a mismatched checkpoint is refused. tests/mpi varies the ranks."""

import io
import json
import os
import signal

import numpy as np
import pytest
from launching import run_mpisgd, run_python
from reference import make_estimator, standardize_features
from resuming import ROW_COUNT, SHORT_RUN, make_small_data, read_saved_step, record_checkpoints, summarize_result

from mpisgd import Classifier, InputError, minimize
from mpisgd.optimizers import OPTIMIZERS
from mpisgd.runtime import signals
from mpisgd.runtime.archives import read_archive, write_archive
from mpisgd.runtime.files import make_temporary_path
from mpisgd.schedules import SCHEDULES
from mpisgd.training.checkpoint import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")

LAYOUTS = ["dense", "wide"]


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "job.ckpt"


def check_resume_from_every_step(data, checkpoint, **settings):
    """Resume from every checkpoint of a run that writes one per step. Returns the uninterrupted run."""
    uninterrupted = make_estimator(**settings).fit(*data)
    expected = summarize_result(uninterrupted)
    with record_checkpoints(checkpoint) as contents:
        recorded = make_estimator(**settings, checkpoint=checkpoint, checkpoint_every=0).fit(*data)
    assert summarize_result(recorded) == expected
    steps = [read_saved_step(io.BytesIO(content)) for content in contents]
    assert sorted(set(steps)) == list(range(uninterrupted.history_[-1]["step"] + 1))

    stride = len(steps) // 30 + 1  # a long run is resumed from about 30 of its steps
    for step, content in [*zip(steps, contents, strict=True)][::-stride]:
        checkpoint.write_bytes(content)
        records = []
        resumed = make_estimator(**settings, checkpoint=checkpoint)
        resumed.callback = lambda _, record, records=records: records.append(record)
        with record_checkpoints(checkpoint):
            assert summarize_result(resumed.fit(*data)) == expected, f"resumed from step {step}"
        assert all(record["step"] > step for record in records), "the run was restarted"
    return uninterrupted


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", ["auto", *OPTIMIZERS])
def test_optimizer_resumes_from_every_step(optimizer, layout, checkpoint):
    fitted = check_resume_from_every_step(make_small_data(layout), checkpoint, optimizer=optimizer, **SHORT_RUN)
    assert fitted.history_[-1]["step"] == 9


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_resumes_from_every_step(schedule, checkpoint):
    check_resume_from_every_step(make_small_data(), checkpoint, schedule=schedule, warmup=2, **SHORT_RUN)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("class_count", "settings"),
    [
        (2, {"l1": 0.01}),
        (2, {"average": 2}),
        (2, {"clip": 0.1, "shuffle": "uniform", "init": "random"}),
        (2, {"epochs": None, "steps": 8, "check_every": 2}),
        (2, {"class_weight": "balanced", "valid_fraction": 0.2}),
        (2, {"loss": "squared"}),
        (3, {}),
        (3, {"hidden": (5, 4)}),
    ],
    ids=str,
)
def test_other_state_resumes_from_every_step(class_count, settings, layout, checkpoint):
    data = make_small_data(layout, settings.get("loss", "logistic"), class_count)
    check_resume_from_every_step(data, checkpoint, **SHORT_RUN | settings)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("criterion", [{"patience": 2, "valid_fraction": 0.3}, {"tol": 0.05}], ids=str)
def test_early_stopping_resumes_from_every_step(criterion, layout, checkpoint):
    settings = {"batch_size": 32, "epochs": 100, "optimizer": "adam", "lr": 0.2, "schedule": "constant"}
    fitted = check_resume_from_every_step(make_small_data(layout), checkpoint, **settings, **criterion)
    assert fitted.stop_reason_ == next(iter(criterion))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("class_count", "settings"),
    [
        (2, {}),
        (3, {}),
        (2, {"optimizer": "lbfgs"}),
        (2, {"l1": 0.01}),
        pytest.param(2, {"loss": "hinge"}, marks=pytest.mark.slow),
        pytest.param(2, {"loss": "poisson", "precision": "float64", "tol": 1e-9}, marks=pytest.mark.slow),
        (2, {"l2": 1e-5, "patience": 2, "valid_fraction": 0.3}),
    ],
    ids=str,
)
def test_both_stages_resume_from_every_step(class_count, settings, layout, checkpoint):
    data = make_small_data(layout, settings.get("loss", "logistic"), class_count)
    fitted = check_resume_from_every_step(data, checkpoint, batch_size=32, **settings)
    assert fitted.stop_reason_ in ("converged", "patience")


@pytest.mark.parametrize("settings", [{"optimizer": "adam", "l1": 0.001}, {"hidden": (4,)}], ids=str)
def test_pending_sums_of_long_update_periods_resume_from_every_step(settings, checkpoint):
    check_resume_from_every_step(make_small_data("wide"), checkpoint, batch_size=5, steps=25, **settings)


def write_checkpoint(checkpoint, data=None, **settings):
    """Run until a signal at the end of the next epoch stops it, and return the checkpoint's bytes."""
    estimator = Classifier(checkpoint=checkpoint, catch_signals=True, **SHORT_RUN | settings)
    estimator.callback = lambda *_: signal.raise_signal(signal.SIGTERM)
    assert estimator.fit(*data or make_small_data()).stop_reason_ == "signal"
    return checkpoint.read_bytes()


def test_estimator_returns_on_signal_and_resumes(checkpoint):
    handler = signal.getsignal(signal.SIGTERM)
    write_checkpoint(checkpoint)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert read_saved_step(checkpoint) in (3, 4)
    resumed = Classifier(checkpoint=checkpoint, **SHORT_RUN).fit(*make_small_data())
    assert summarize_result(resumed) == summarize_result(Classifier(**SHORT_RUN).fit(*make_small_data()))


def test_run_without_progress_does_not_rewrite_checkpoint(checkpoint):
    write_checkpoint(checkpoint)
    with record_checkpoints(checkpoint) as contents:
        estimator = Classifier(checkpoint=checkpoint, max_time=0, **SHORT_RUN).fit(*make_small_data())
    assert (estimator.stop_reason_, contents) == ("max-time", [])


def test_temporary_file_of_killed_writer_is_removed(checkpoint):
    make_temporary_path(checkpoint).write_bytes(b"half a checkpoint")
    write_checkpoint(checkpoint)
    assert os.listdir(checkpoint.parent) == [checkpoint.name]


def test_checkpoint_is_synced_before_rename_and_directory_after(checkpoint, monkeypatch):
    old_content, synced = write_checkpoint(checkpoint), []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, checkpoint.read_bytes())))
    new_content = write_checkpoint(checkpoint)
    assert synced == [(checkpoint.stat().st_ino, old_content), (checkpoint.parent.stat().st_ino, new_content)]


@pytest.mark.parametrize(
    "change",
    [{"random_state": 1}, {"lr": 0.5}, {"l2": 0.5}, {"epochs": 4}, {"batch_size": 16}, {"optimizer": "adam"}],
    ids=str,
)
def test_changed_setting_is_refused_by_name(change, checkpoint):
    content = write_checkpoint(checkpoint)
    [(name, value)] = change.items()
    with pytest.raises(InputError, match=f"job.ckpt.*({name.replace('random_state', 'random_state|seed')}).*{value}"):
        write_checkpoint(checkpoint, **change)
    assert checkpoint.read_bytes() == content


def test_settings_that_do_not_affect_result_may_change(checkpoint):
    write_checkpoint(checkpoint)
    step, moved = read_saved_step(checkpoint), checkpoint.rename(checkpoint.with_name("moved"))
    write_checkpoint(moved, checkpoint_every=5, max_time=1e6, threads=1)
    assert read_saved_step(moved) == step + 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_changed_data_is_refused_by_name(layout, checkpoint):
    X, y = make_small_data(layout)
    write_checkpoint(checkpoint, (X, y))
    perturbed, flipped = X.copy(), y.copy()
    (perturbed[50] if layout == "dense" else perturbed.data)[3] *= 1.0001
    flipped[50] ^= 1
    for data, message in [
        ((perturbed, y), "data|features"),
        ((X, flipped), "targets"),
        ((X[::-1], y[::-1]), "data|features"),
        ((X[:-1], y[:-1]), f"row.* {ROW_COUNT} .* {ROW_COUNT - 1}"),
    ]:
        with pytest.raises(InputError, match=f"job.ckpt.*({message})"):
            write_checkpoint(checkpoint, data)


def test_corrupt_checkpoint_is_refused_and_kept(checkpoint):
    content = write_checkpoint(checkpoint)
    for corrupt in (b"", b"notes\n", content[:-30], content.replace(b'"progress"', b"'progress\"")):
        checkpoint.write_bytes(corrupt)
        with pytest.raises(InputError, match=r"damaged|corrupt"):
            write_checkpoint(checkpoint)
        assert checkpoint.read_bytes() == corrupt


def test_bit_flip_in_array_header_is_detected(checkpoint):
    """NumPy trusts this header, and reads a shorter array without reaching the checksum."""
    content = write_checkpoint(checkpoint, make_small_data("wide"))
    start = content.index(b"\x93NUMPY", content.index(b"weights.npy"))
    for index in range(start, start + 128):
        for bit in (1, 2, 16):
            checkpoint.write_bytes(content[:index] + bytes([content[index] ^ bit]) + content[index + 1 :])
            with pytest.raises(InputError, match=r"damaged|corrupt"):
                read_archive(checkpoint, "checkpoint", FORMAT_VERSION)


def test_other_file_kind_or_newer_version_is_refused(checkpoint):
    write_checkpoint(checkpoint)
    header, arrays = read_archive(checkpoint, "checkpoint", FORMAT_VERSION)
    for kind, version, message in [("checkpoint", FORMAT_VERSION + 1, "Upgrade"), ("model", 1, "is a model")]:
        write_archive(checkpoint, kind, version, header, arrays)
        with pytest.raises(InputError, match=message):
            write_checkpoint(checkpoint)


def test_minimize_resumes_from_every_step(checkpoint):
    X, y = make_small_data(loss="squared")
    X = standardize_features(X)

    def solve(y, **options):
        def compute_gradient(w, rows):
            residuals = X[rows] @ w - y[rows]
            return residuals @ residuals / 2, residuals @ X[rows]

        return minimize(compute_gradient, np.zeros(X.shape[1]), ROW_COUNT, **SHORT_RUN, **options)

    with record_checkpoints(checkpoint) as contents:
        solve(y, checkpoint=checkpoint, checkpoint_every=0)
    assert len(contents) == 10
    for content in contents:
        checkpoint.write_bytes(content)
        assert solve(y, checkpoint=checkpoint).weights.tobytes() == solve(y).weights.tobytes()
    with pytest.raises(InputError, match=r"job\.ckpt.*loss"):
        solve(y + 20, checkpoint=checkpoint)


def test_second_sigint_raises_only_after_debounce_interval(monkeypatch):
    def raise_signal_at(now, number):
        monkeypatch.setattr(signals, "perf_counter", lambda: now)
        signal.raise_signal(number)

    def interrupt_repeatedly(*_):
        for now, number in [(100.0, signal.SIGINT), (100.1, signal.SIGINT), (105.0, signal.SIGTERM)]:
            raise_signal_at(now, number)  # `timeout` and some launchers deliver one SIGINT twice
        delivered.append(True)
        raise_signal_at(105.0, signal.SIGINT)

    delivered = []
    with pytest.raises(KeyboardInterrupt):
        Classifier(catch_signals=True, callback=interrupt_repeatedly, **SHORT_RUN).fit(*make_small_data())
    assert delivered == [True]


# The command line, with a statement that each rank runs when Python raises an audit event for a file.
INSTRUMENTED_COMMAND = """
import os, signal, sys, time
from mpisgd.cli.main import main
rank = int(os.environ.get("PMI_RANK", 0))
def handle_event(event, arguments):
    if event == {event!r} and any(str(argument).endswith({file_name!r}) for argument in arguments):
        {statement}
sys.addaudithook(handle_event)
status = main()
open(f"status {{rank}}", "w").write(str(status))
sys.exit(status)
"""
TRAIN = ["train", "X.npy", "--labels", "y.npy", "--batch-size", 32, "--epochs", 3]
RESUMABLE = [*TRAIN, "-o", "model.npz", "--checkpoint", "job.ckpt"]


@pytest.fixture
def job_directory(tmp_path):
    for name, array in zip("Xy", make_small_data(), strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    return tmp_path


def run_interrupted(directory, rank_count, event, file_name, statement, *options):
    """Check that the instrumented command stops resumably on every rank, and return the checkpoint's step."""
    program = INSTRUMENTED_COMMAND.format(event=event, file_name=file_name, statement=statement)
    result = run_python(rank_count, "-c", program, *RESUMABLE, *options, cwd=directory, status=75)
    assert [(directory / f"status {rank}").read_text() for rank in range(rank_count)] == ["75"] * rank_count
    assert result.stderr.count("same command") == 1
    assert not (directory / "model.npz").exists()
    return read_saved_step(directory / "job.ckpt")


@pytest.mark.slow
def test_signal_to_one_rank_stops_all_ranks_and_same_command_resumes(job_directory):
    while_loading = "open", "X.npy", "rank == 2 and signal.raise_signal(signal.SIGTERM)"
    assert run_interrupted(job_directory, 3, *while_loading) == 0
    while_training = "os.rename", "job.ckpt", "signal.raise_signal(signal.SIGUSR1)", "--checkpoint-every", 0
    step = run_interrupted(job_directory, 2, *while_training)
    assert 0 < step < 9

    run_mpisgd(None, *TRAIN, "-o", "uninterrupted.npz", cwd=job_directory)
    for step_count in (9 - step, 0):  # a finished job only writes its model
        run_mpisgd(None, *RESUMABLE, "--report", "run.json", cwd=job_directory)
        assert json.loads((job_directory / "run.json").read_text())["steps_in_this_run"] == step_count
        assert (job_directory / "model.npz").read_bytes() == (job_directory / "uninterrupted.npz").read_bytes()
        (job_directory / "model.npz").unlink()

    stderr = run_mpisgd(2, *RESUMABLE, "--seed", 5, cwd=job_directory, status=2).stderr
    assert stderr.count("error") == 1 and "seed" in stderr and "Traceback" not in stderr


@pytest.mark.slow
def test_max_time_includes_loading(job_directory):
    assert run_interrupted(job_directory, 1, "open", "y.npy", "time.sleep(3)", "--max-time", 3) == 0
