"""Tests the estimation of the robustness curve from a sample, and the sampling of images."""

import numpy as np
import pytest

from trainyard.evaluation.chunked_attack import sample_by_digest
from trainyard.evaluation.robustness import compute_robustness_curve
from trainyard.schemas.results.attack_outcomes import AttackOutcomes


def simulate_attack(seed, image_count, searched_count, epsilons, estimate_noise=0.1):
    """Return the true minimum norms, of which a fifth are 0, and the curve that is estimated from them.

    The curve uses the true norms of the first `searched_count` images, and biased, noisy linear estimates of all.
    """
    rng = np.random.default_rng(seed)
    norms = rng.exponential(size=image_count) * (rng.random(image_count) > 0.2)
    is_correct = norms > 0
    is_robust = norms > np.array(epsilons)[:, None]
    is_searched = np.arange(image_count) < searched_count
    upper_bounds = np.array([*epsilons, np.inf])[is_robust.sum(0)] * is_correct
    known_norms = np.where(is_searched, norms, upper_bounds)
    outcomes = AttackOutcomes(np.empty(0), np.empty(0), is_correct, is_robust, known_norms, is_searched)
    linear_estimates = 0.7 * norms * rng.lognormal(0, estimate_noise, image_count)
    return norms, compute_robustness_curve(outcomes, linear_estimates, "l2", epsilons)


@pytest.mark.parametrize("seed", range(20))
def test_curve_is_monotonic_and_exact_at_attacked_epsilons_despite_noisy_estimates(seed):
    epsilons = sorted(np.random.default_rng(seed).exponential(size=1 + seed % 5).tolist())
    norms, curve = simulate_attack(seed, 500, searched_count=1 + seed, epsilons=epsilons, estimate_noise=3)
    assert curve.accuracies == sorted(curve.accuracies, reverse=True)
    for epsilon in [0, *epsilons]:
        assert curve.get_accuracy_at(epsilon) == (norms > epsilon).mean()


def test_small_sample_approximates_median_and_curve_of_all_images():
    norms, curve = simulate_attack(0, 10_000, searched_count=200, epsilons=[9.0])
    assert curve.median == pytest.approx(np.median(norms[norms > 0]), rel=0.03)
    errors = [abs(curve.get_accuracy_at(epsilon) - (norms > epsilon).mean()) for epsilon in np.linspace(0, 5, 99)]
    assert max(errors) < 0.02
    assert len(curve.epsilons) < 300


def test_digest_sample_is_uniform_order_independent_and_stable_when_images_are_added():
    digests = np.random.default_rng(0).integers(2**64, size=(20_000, 2), dtype=np.uint64)
    mask = sample_by_digest(digests, 1000)
    assert all(70 < count < 130 for count in mask.reshape(10, -1).sum(1))
    assert (sample_by_digest(digests[::-1], 1000)[::-1] == mask).all()
    assert (sample_by_digest(digests[:19_000], 1000) >= mask[:19_000]).all()
