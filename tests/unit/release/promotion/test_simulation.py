"""Tests the rates of each outcome over 365 simulated nights."""

import pytest

from tests.fixtures.promotion_simulation import (
    CLASS_COUNTS,
    INDEPENDENT_CANDIDATES,
    NIGHT_COUNT,
    NIGHTLY_DECLINE,
    SETTINGS,
    simulate_consecutive_nights,
    simulate_independent_nights,
)


@pytest.mark.parametrize("image_count", CLASS_COUNTS)
def test_equal_candidate_is_rarely_rejected(image_count):
    assert simulate_consecutive_nights(image_count).outcomes["rejected"] <= 0.05 * NIGHT_COUNT


@pytest.mark.parametrize("image_count", CLASS_COUNTS)
def test_small_losses_do_not_accumulate(image_count):
    year = simulate_consecutive_nights(image_count, NIGHTLY_DECLINE)
    assert year.outcomes["promoted"] > 0
    assert year.max_shortfall <= SETTINGS.accuracy_margin


@pytest.mark.parametrize("image_count", [300, 10_000])
def test_difference_of_five_points_decides_promotion(image_count):
    better, worse = (
        simulate_independent_nights(INDEPENDENT_CANDIDATES[f"five points {name}"], image_count)["promoted"]
        for name in ("better", "worse")
    )
    assert better >= 0.95 * NIGHT_COUNT
    assert worse <= 0.05 * NIGHT_COUNT


@pytest.mark.parametrize("image_count", CLASS_COUNTS)
@pytest.mark.parametrize("name", ["constant", "collapsed class"])
def test_degenerate_candidate_is_never_promoted(name, image_count):
    assert simulate_independent_nights(INDEPENDENT_CANDIDATES[name], image_count)["promoted"] == 0


def test_better_candidate_is_promoted_among_many_small_classes():
    sample_candidate = INDEPENDENT_CANDIDATES["five points better"]
    assert simulate_independent_nights(sample_candidate, 1000, class_count=200, night_count=40)["promoted"] >= 38
