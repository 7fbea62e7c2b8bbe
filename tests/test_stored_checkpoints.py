"""Checkpoints of each format version resume. If a test here fails, users' checkpoints no longer do.

Another CPU type may have written the stored files, so results are compared to within rounding.
"""

import shutil

import numpy as np
import pytest
from launching import ROOT, run_mpisgd
from reference_solver import build_problem, compute_optimum, compute_tolerance, measure_optimality
from resuming import read_saved_step
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import log_loss
from stored.make_fixtures import CHECKPOINTS, RUNS, load_data, train_run

import mpisgd

pytestmark = pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")

STOPPED_STEP = 5
# The runs whose method still exists. The others resume as warm starts.
EXACT_RUNS = ["network", "momentum-epochs", "adam-average", "adagrad-patience", "minimize"]


def assert_stored_scores(scores, key):
    with np.load(CHECKPOINTS / "scores.npz") as stored:
        np.testing.assert_allclose(scores, stored[key], rtol=1e-4, atol=1e-4)


def copy_checkpoint(path, directory):
    with np.load(path) as archive:
        assert archive["format_version"] == 1
    return shutil.copy(path, directory / "job.ckpt")


@pytest.mark.filterwarnings("ignore:.*warm start")
@pytest.mark.parametrize("name", RUNS)
def test_checkpoint_restores_model_at_stopped_step(name, tmp_path):
    checkpoint = copy_checkpoint(CHECKPOINTS / f"{name}.npz", tmp_path)
    scores, reason, _ = train_run(name, checkpoint=checkpoint, max_time=0)
    assert reason == "max-time"
    assert_stored_scores(scores, f"{name}-stopped")


@pytest.mark.parametrize("name", EXACT_RUNS)
def test_checkpoint_resumes_exactly(name, tmp_path):
    checkpoint, steps = copy_checkpoint(CHECKPOINTS / f"{name}.npz", tmp_path), []
    scores, _, _ = train_run(name, checkpoint=checkpoint, callback=lambda _, record: steps.append(record["step"]))
    assert_stored_scores(scores, f"{name}-final")
    assert min(steps) > STOPPED_STEP


@pytest.mark.parametrize("name", [name for name in RUNS if name not in EXACT_RUNS])
def test_checkpoint_of_removed_method_resumes_as_warm_start(name, tmp_path):
    checkpoint = copy_checkpoint(CHECKPOINTS / f"{name}.npz", tmp_path)
    with pytest.warns(match="warm start"):
        scores, reason, fitted = train_run(name, checkpoint=checkpoint)
    optimality = measure_optimality(fitted, *load_data(name))
    if "epochs" in RUNS[name][2]:
        with np.load(CHECKPOINTS / "scores.npz") as stored:
            losses = [log_loss(load_data(name)[1], expit(values)) for values in (scores, stored[f"{name}-final"])]
        assert reason == "epochs" and losses[0] < 1.1 * losses[1]
    else:
        assert reason == "converged" and optimality.gap <= optimality.tolerance


def test_finished_checkpoint_gives_its_model(tmp_path):
    checkpoint = copy_checkpoint(CHECKPOINTS / "default-dense-finished.npz", tmp_path)
    scores, reason, _ = train_run("default-dense", checkpoint=checkpoint)
    assert reason == "converged"
    assert_stored_scores(scores, "default-dense-final")


def test_table_checkpoint_resumes_from_command_line(tmp_path):
    checkpoint, path = copy_checkpoint(CHECKPOINTS / "table.npz", tmp_path), tmp_path / "model.npz"
    result = run_mpisgd(2, "train", CHECKPOINTS / "table.csv", "--target", "y", "--checkpoint", checkpoint, "-o", path)
    assert result.stderr.count("warm start") == 1 and "converged" in result.stdout
    assert read_saved_step(checkpoint) > STOPPED_STEP
    X, y = mpisgd.load_shard(CHECKPOINTS / "table.csv", like=(model := mpisgd.load_model(path)))
    problem, w = build_problem(model, settings := mpisgd.Classifier(l2=1 / len(y)).get_params(), X, y)
    optimum, baseline = compute_optimum(problem, settings)
    assert problem.compute_objective(w) - optimum <= compute_tolerance(problem, settings, optimum, baseline)


def test_checkpoint_of_table_that_is_now_read_differently_is_refused_and_kept(tmp_path):
    """Version 1 read the zero-padded postcodes as numbers."""
    checkpoint = copy_checkpoint(CHECKPOINTS / "table-postcodes.npz", tmp_path)
    arguments = CHECKPOINTS / "table-postcodes.csv", "--target", "y", "--checkpoint", checkpoint, "-o", "model.npz"
    assert "reads it differently" in run_mpisgd(None, "train", *arguments, status=2, cwd=tmp_path).stderr
    assert checkpoint.read_bytes() == (CHECKPOINTS / "table-postcodes.npz").read_bytes()


def test_checkpoint_with_explicit_settings_resumes(tmp_path):
    checkpoint = copy_checkpoint(ROOT / "tests/stored/checkpoint_v1.npz", tmp_path)  # at step 4 of 9
    X = np.arange(24 * 3).reshape(24, 3) ** 2 % 17 / 4
    y, steps = (X[:, 0] > X[:, 1]).astype(np.int64), []
    estimator = mpisgd.Classifier(optimizer="adam", lr=0.1, schedule="linear", l2=0.01, batch_size=8, epochs=3)
    expected = clone(estimator).set_params(scale="standard").fit(X, y).decision_function(X)  # version 1's "auto"
    estimator.set_params(checkpoint=checkpoint, callback=lambda _, record: steps.append(record["step"]))
    np.testing.assert_allclose(estimator.fit(X, y).decision_function(X), expected, atol=1e-4)
    assert steps == [6, 9]


@pytest.mark.parametrize("name", ["default-dense", "default-wide", "l1", "adam-wide", "network"])
def test_version_2_checkpoint_resumes_exactly(name, tmp_path):
    directory, steps = CHECKPOINTS.with_name("checkpoints-2"), []
    checkpoint = shutil.copy(directory / f"{name}.npz", tmp_path / "job.ckpt")
    saved_step = read_saved_step(checkpoint)
    stopped, _, _ = train_run(name, checkpoint=checkpoint, max_time=0)
    final, _, _ = train_run(name, checkpoint=checkpoint, callback=lambda _, record: steps.append(record["step"]))
    with np.load(directory / "scores.npz") as stored:
        np.testing.assert_allclose(stopped, stored[f"{name}-stopped"], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(final, stored[f"{name}-final"], rtol=1e-4, atol=1e-4)
    assert min(steps) > saved_step > 0
