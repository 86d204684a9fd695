"""Tests the paired estimates against direct computations and against the bootstrap."""

import numpy as np
import pytest

from trainyard.release.promotion.effect_sizes import (
    estimate_accuracies,
    estimate_balanced_accuracy_over_chance,
    estimate_f1_scores,
)

CLASS_COUNT = 4


def sample_labels_and_predictions(seed, image_count):
    """Return labels, and two models' predictions of which some are no class."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(CLASS_COUNT, image_count, p=[0.5, 0.3, 0.15, 0.05])
    guesses = rng.integers(-1, CLASS_COUNT, (2, image_count))
    return labels, *np.where(rng.random((2, image_count)) < [[0.8], [0.7]], labels, guesses)


def compute_f1_score(labels, predicted, label):
    return (
        2
        * ((labels == label) & (predicted == label)).sum()
        / max((labels == label).sum() + (predicted == label).sum(), 1)
    )


@pytest.mark.parametrize("seed", range(20))
def test_f1_scores_match_direct_computation(seed):
    labels, reference, candidate = sample_labels_and_predictions(seed, image_count=3 + 5 * seed)
    for label, estimate in enumerate(estimate_f1_scores(labels, reference, candidate, CLASS_COUNT)):
        expected = [compute_f1_score(labels, predicted, label) for predicted in (reference, candidate)]
        assert [estimate.reference, estimate.candidate] == pytest.approx(expected)
        assert estimate.standard_error > 0


def test_standard_errors_match_bootstrap():
    columns = np.stack(sample_labels_and_predictions(seed=0, image_count=2000))

    def estimate_all(labels, reference, candidate):
        f1_scores = estimate_f1_scores(labels, reference, candidate, CLASS_COUNT)
        return [estimate_accuracies(reference == labels, candidate == labels), *f1_scores]

    resamples = np.random.default_rng(1).integers(0, 2000, (400, 2000))
    differences = [[estimate.difference for estimate in estimate_all(*columns[:, rows])] for rows in resamples]
    standard_errors = [estimate.standard_error for estimate in estimate_all(*columns)]
    assert standard_errors == pytest.approx(np.std(differences, axis=0), rel=0.12)


def test_interval_of_identical_models_has_positive_width():
    is_correct = np.ones(10, bool)
    assert estimate_accuracies(is_correct, is_correct).compute_interval(0.95) == pytest.approx(
        (-0.163, 0.163), abs=1e-3
    )


def test_guessing_exceeds_chance_at_the_nominal_rate():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 3], [200, 60, 40])
    estimates = [estimate_balanced_accuracy_over_chance(labels, rng.permutation(labels)) for _ in range(2000)]
    assert np.mean([estimate.compute_interval(0.95)[0] > 0 for estimate in estimates]) == pytest.approx(
        0.025, abs=0.012
    )
