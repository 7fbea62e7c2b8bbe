"""Classification metrics are independent of the rank count, and approximate well beyond the threshold count."""

import io

import numpy as np
import pytest
import reference
from sklearn import metrics

from mpisgd.evaluation.classification import PredictionSpool, compute_confusion_metrics, compute_ranking_metrics
from mpisgd.runtime.communicator import Communicator

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(("block_size", "tolerance"), [(2**20, 1e-9), (300, 3e-3)])
def test_metrics_match_single_process_and_scikit_learn(block_size, tolerance, communicator):
    rng = np.random.default_rng(0)
    targets, weights = rng.random(5000) < 0.3, rng.exponential(size=5000)
    scores = 5 + 1e-9 * (rng.normal(size=5000) + targets).round(2)  # close together, and with ties

    def compute_metrics(communicator):
        spool = PredictionSpool(io.BytesIO(), block_size)
        for rows in np.array_split(*reference.get_local_rows(communicator, np.arange(5000)), 3):
            spool.add(scores[rows], targets[rows], scores[rows] > 5, weights[rows])
        rates, _, matrix = compute_confusion_metrics(spool, 2, communicator)
        return compute_ranking_metrics(spool, communicator) | rates | {"matrix": matrix.tolist()}

    result = compute_metrics(communicator)
    assert result == compute_metrics(Communicator())
    for name, function in {"auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}.items():
        assert result[name] == pytest.approx(function(targets, scores, sample_weight=weights), abs=tolerance)
    assert result["f1"] == pytest.approx(metrics.f1_score(targets, scores > 5, sample_weight=weights))
