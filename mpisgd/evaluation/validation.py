"""A run's scores on its validation rows."""

from collections.abc import Iterator

import numpy as np

from mpisgd.data.dataset import take_rows
from mpisgd.data.matrices import partition_rows
from mpisgd.data.shard import Csr, Labels
from mpisgd.evaluation.scoring import ScoredChunk, evaluate_model
from mpisgd.training.session import TrainingSession


def compute_validation_scores(session: TrainingSession) -> dict[str, float] | None:
    """Return the metrics that `mpisgd evaluate` gives for the validation rows, if there are any (collective)."""
    if (data := session.data).valid is None:
        return None
    model, shard, all_rows = session.export_model(), data.valid_shard or data.shard, data.valid.list_rows()
    features, labels = shard.features, shard.labels
    row_length = len(features.values) // max(features.shape[0], 1) if isinstance(features, Csr) else features.shape[1]

    def score_chunks() -> Iterator[ScoredChunk]:
        assert labels
        for start, stop in partition_rows(0, len(all_rows), max(row_length, model.target_transform.output_count)):
            rows = all_rows[start:stop]
            weights, offsets = (
                None if values is None else values[rows] for values in (shard.sample_weights, shard.offsets)
            )
            scores = model.compute_scores(take_rows(features, rows), offsets=offsets)
            yield ScoredChunk(scores, Labels(labels.values[rows], labels.names), weights, offsets)

    metrics = evaluate_model(model, score_chunks(), shard.source, data.communicator).metrics
    return {name: value for name, value in metrics.items() if np.isfinite(value)}
