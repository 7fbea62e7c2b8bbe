"""Recording the checkpoints of small runs, and comparing resumed runs with uninterrupted ones."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import reference

ROW_COUNT = 90
SHORT_RUN = {"batch_size": 32, "epochs": 3}  # nine steps, three per epoch


def make_small_data(layout="dense", loss="logistic", class_count=2):
    return reference.make_data(layout, loss, class_count, ROW_COUNT)


def read_saved_step(checkpoint):
    """Read a checkpoint's step as slurm/requeue.sbatch and docs/checkpoints.md do."""
    with np.load(checkpoint) as archive:
        return json.loads(archive["header"].item())["progress"]["step"]


@contextmanager
def record_checkpoints(checkpoint):
    """Yield a list that receives the bytes of each file that this process renames to `checkpoint`."""
    contents, replace = [], os.replace

    def record_and_replace(source, destination):
        if Path(destination).name == checkpoint.name:
            contents.append(Path(source).read_bytes())
        replace(source, destination)

    with patch("os.replace", record_and_replace), patch("os.fsync"):
        yield contents


def summarize_result(estimator):
    """Everything that resuming must preserve: the weights' bytes, the stop reason, and the history without times."""
    weights = [array.tobytes() for layer in estimator.model_.layers for array in layer]
    history = [record | {"seconds": None} for record in estimator.history_]
    return weights, estimator.stop_reason_, estimator.objective_, estimator.n_iter_, history
