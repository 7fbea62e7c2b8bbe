"""The losses against NumPy and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import reference

from mpisgd.losses import LOSSES, evaluate_loss

MULTICLASS_CASES = [(name, 5) for name in reference.CLASSIFICATION_LOSSES]


def make_scores_and_targets(name, output_count, score_scale):
    rng = np.random.default_rng(0)
    scores, integers = (
        score_scale * rng.standard_normal((101, output_count)),
        rng.integers(0, max(output_count, 2), 101),
    )
    return scores, integers if LOSSES[name].is_classification else 2.5 * integers + (LOSSES[name].min_target > 0)


@pytest.mark.parametrize(("name", "output_count"), [(name, 1) for name in LOSSES] + MULTICLASS_CASES)
def test_derivatives_match_finite_differences(name, output_count):
    loss = replace(LOSSES[name].configure(huber_delta=1.35), smoothing=1.35)
    scores, y = make_scores_and_targets(name, output_count, 2)
    _, first, second = evaluate_loss(loss, scores, y)
    for c, step in enumerate(1e-6 * np.eye(output_count)):
        above, below = (evaluate_loss(loss, scores + sign * step, y) for sign in (1, -1))
        np.testing.assert_allclose(first[:, c], (above[0] - below[0]) / 2e-6, rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(second[:, c], (above[1] - below[1])[:, c] / 2e-6, rtol=1e-6, atol=1e-7)
    assert not loss.has_bounded_gradient or abs(first).max() <= 1.35


@pytest.mark.parametrize("score_scale", [0.01, 30])
@pytest.mark.parametrize(
    ("name", "output_count"),
    [(name, 1) for name in reference.CLASSIFICATION_LOSSES + reference.REGRESSION_LOSSES] + MULTICLASS_CASES,
)
def test_value_and_derivative_match_numpy(name, output_count, score_scale):
    scores, y = make_scores_and_targets(name, output_count, score_scale)
    results = evaluate_loss(LOSSES[name].configure(huber_delta=1.35), scores, y)[:2]
    for actual, expected in zip(results, reference.compute_loss(name, scores, y), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-13)
