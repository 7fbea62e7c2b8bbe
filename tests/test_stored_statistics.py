"""A checkpoint of release 0.2.0 resumes with that release's statistics, scales and rescaling."""

import shutil

import numpy as np
import pytest
from resuming import read_saved_step
from stored.make_checkpoints_2_statistics import DIRECTORY, RUNS, make_data, train_run

import mpisgd


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
@pytest.mark.parametrize("name", RUNS)
def test_checkpoint_resumes_with_its_own_statistics(name, tmp_path):
    checkpoint = shutil.copy(DIRECTORY / f"{name}.npz", tmp_path / "job.ckpt")
    assert read_saved_step(checkpoint) > 0
    with np.load(DIRECTORY / "predictions.npz") as stored:
        expected = stored[name]
    tolerance = 0.05 if name == "path" else 1e-3  # its last fit ends anywhere within the solver's tolerance
    for _ in range(2):  # the second run reads the finished checkpoint
        np.testing.assert_allclose(train_run(name, checkpoint=checkpoint)[0], expected, atol=tolerance)


def test_new_run_on_the_same_rows_has_other_statistics():
    model = mpisgd.Regressor().fit(*make_data()).model_
    assert model.encoding["rescaling"]["columns"] == [2] and model.feature_scale[1] <= 3
