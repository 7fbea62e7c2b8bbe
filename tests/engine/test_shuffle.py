"""The batch sampler and its random generator."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import generate_batches
from scipy.stats import chisquare

from mpisgd.data.sampler import BatchSampler
from mpisgd.runtime.communicator import RowRange
from mpisgd.runtime.randomness import RandomStream, derive_key, generate_bits, generate_uniform

METHODS = ["blocks", "uniform"]


@given(st.integers(1, 700), st.integers(1, 800), st.lists(st.floats(0, 1), max_size=5), st.sampled_from(METHODS))
def test_batches_are_independent_of_sharding_and_use_each_row_once(row_count, batch_size, cuts, method):
    batches = list(generate_batches(row_count, batch_size, 1, method=method))
    assert sorted(np.concatenate(batches)) == list(range(row_count))
    sizes = [len(batch) for batch in batches]
    assert max(sizes) <= batch_size and min(sizes) >= (max(sizes) - 1 if method == "blocks" else 1)
    edges = [0, *sorted(int(cut * row_count) for cut in cuts), row_count]
    samplers = [
        BatchSampler(RowRange(edges[r], edges[r + 1], row_count), batch_size, method, 0) for r in range(len(edges) - 1)
    ]
    for sampler in samplers:
        sampler.shuffle(0)
    for step, batch in enumerate(batches):
        assert sorted(
            np.concatenate([sampler.get_slice(step) + sampler.row_range.start for sampler in samplers])
        ) == sorted(batch)


def test_large_data_is_assigned_in_contiguous_runs_uniformly():
    row_count, batch_size, step_count = 140_003, 512, 274
    batches = list(generate_batches(row_count, batch_size, 1))
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(row_count))
    leading_rows = np.array([batch[: row_count // step_count] for batch in batches])
    assert (leading_rows // step_count == np.arange(row_count // step_count)).all()  # one row of each block
    assert 0.9 < (np.diff(leading_rows, axis=0) == 1).mean() < 0.95
    assert chisquare(np.bincount(leading_rows[::16].ravel() % step_count)).pvalue > 0.001
    sampler = BatchSampler(RowRange(1000, 90_001, row_count), batch_size, "blocks", 0)
    sampler.shuffle(0)
    for step, batch in enumerate(batches):
        assert np.array_equal(sampler.get_slice(step) + 1000, batch[(batch >= 1000) & (batch < 90_001)])


@pytest.mark.parametrize("method", METHODS)
def test_order_changes_with_epoch_and_seed(method):
    orders = [np.concatenate(list(generate_batches(100, 10, 2, seed, method))) for seed in (0, 1)]
    assert len({tuple(order[start : start + 100]) for order in orders for start in (0, 100)}) == 4


@pytest.mark.parametrize("method", METHODS)
def test_permutations_are_uniformly_distributed(method):
    orders = np.concatenate(list(generate_batches(4, 1, 4800, method=method))).reshape(-1, 4)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and chisquare(counts).pvalue > 0.001


def test_generator_is_splitmix64_and_pinned():
    def mix_state(state):
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    bits = generate_bits(np.array([7], np.uint64), np.arange(3, dtype=np.uint64))
    assert bits.tolist() == [mix_state((7 + k * 0x9E3779B97F4A7C15) % 2**64) for k in (1, 2, 3)]
    # Checkpoints resume on these streams, so they may never change.
    assert np.concatenate(list(generate_batches(10, 4, 1))).tolist() == [2, 5, 6, 9, 1, 3, 8, 0, 4, 7]
    assert np.concatenate(list(generate_batches(10, 4, 1, method="uniform"))).tolist() == [9, 4, 8, 2, 7, 0, 3, 5, 6, 1]
    assert generate_uniform(derive_key(0, RandomStream.HOLDOUT), 5, 1)[0] == 0.23158146797083956
