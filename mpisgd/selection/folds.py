"""Cross-validation folds. They share the shard's features, and do not depend on the ranks."""

from dataclasses import replace

import numpy as np

from mpisgd.errors import InputError, format_option
from mpisgd.runtime.randomness import RandomStream, derive_key, generate_bits
from mpisgd.settings import Settings
from mpisgd.training.preparation import TrainingData, measure_features, refit_targets


def assign_folds(data: TrainingData, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold that validates each of this rank's rows, or -1 if none does (collective).

    Each run of `fold_count` consecutive rows of a class goes to all folds, in a random rotation. A row of zero weight
    and a class's only row are never held out, so every fold trains on every class.
    """
    dataset, communicator, classes = data.train, data.communicator, data.target_transform.classes
    rows = np.flatnonzero(dataset.sample_weights) if len(dataset.sample_weights) else dataset.list_rows()
    strata = np.zeros(len(rows), np.uint16) if classes is None else dataset.targets[rows].astype(np.uint16)
    order = np.argsort(strata, kind="stable")
    rows, strata = rows[order], strata[order]
    counts = np.array(communicator.allgather(np.bincount(strata, minlength=1 if classes is None else len(classes))))
    own_counts, totals = counts[communicator.rank], counts.sum(axis=0)
    # A row's position among all ranks' rows of its class
    positions = (
        np.arange(len(rows)) + (counts[: communicator.rank].sum(axis=0) - own_counts.cumsum() + own_counts)[strata]
    )
    runs = (totals.cumsum() - totals)[strata] + positions // fold_count
    rotations = generate_bits(np.array([derive_key(seed, RandomStream.HOLDOUT, 1)]), runs.astype(np.uint64))
    folds = np.full(dataset.row_range.row_count, -1, np.int32)
    folds[rows] = np.where(
        totals[strata] > 1, (positions + (rotations >> np.uint64(32)).astype(np.int64)) % fold_count, -1
    )
    if (
        fold_count > totals.sum()
        or not communicator.allreduce_sum(np.bincount(folds + 1, minlength=fold_count + 1))[1:].all()
    ):
        raise InputError(
            f"{data.shard.source}: {totals.sum():,} rows are too few for {format_option('cv', fold_count)}"
        )
    return folds


def prepare_fold(data: TrainingData, is_valid: np.ndarray, settings: Settings) -> TrainingData:
    """Return the data of one fold, with all statistics measured on its training rows alone (collective)."""
    train, valid = (data.train.select_rows(np.flatnonzero(mask), data.communicator) for mask in (~is_valid, is_valid))
    return measure_features(refit_targets(replace(data, train=train, valid=valid), settings), train, settings)
