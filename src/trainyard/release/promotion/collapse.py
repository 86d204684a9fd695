"""Detects classes that a model fails on entirely, which may have too few images for a narrow confidence interval."""

import math

import numpy as np
from numpy.typing import NDArray

from trainyard.release.promotion.effect_sizes import Mask
from trainyard.release.promotion.thresholds import MIN_EVIDENCE_IMAGE_COUNT

Counts = NDArray[np.int64]

#: A class has collapsed if the candidate loses this fraction of the images that production classifies correctly.
_COLLAPSE_FRACTION = 0.8
#: Small classes are noisier than the average, so the probability of losing an image is never assumed to be lower.
_MIN_LOSS_RATE = 0.1
#: A collapse is proven, or suspected, if chance is expected to produce at most this many per comparison.
_PROVEN_EXPECTED_COUNT = 0.005
_SUSPECTED_EXPECTED_COUNT = 1


def find_collapsed_classes(
    image_counts: Counts, kept_counts: Counts, lost_counts: Counts, gained_counts: Counts
) -> tuple[Mask, Mask]:
    """Return the masks of the classes whose collapse is proven, and of those whose collapse is at least suspected.

    Among a thousand classes of five images, an equally good model loses a few classes by chance. Each collapse is
    therefore weighed against the rate at which the candidate loses the images of the other classes.

    Args:
        image_counts: The number of test images of each class.
        kept_counts: The number of those that both models classify correctly.
        lost_counts: The number of those that only production classifies correctly.
        gained_counts: The number of those that only the candidate classifies correctly.
    """
    production_counts = kept_counts + lost_counts
    net_lost_counts = lost_counts - gained_counts
    has_collapsed = (image_counts >= MIN_EVIDENCE_IMAGE_COUNT) & (production_counts > 0)
    has_collapsed &= net_lost_counts >= _COLLAPSE_FRACTION * production_counts
    other_lost_count, other_count = (int(counts[~has_collapsed].sum()) for counts in (lost_counts, production_counts))
    loss_rate = max(other_lost_count / max(other_count, 1), _MIN_LOSS_RATE)

    expected_counts = np.full(len(image_counts), np.inf)
    for label in np.flatnonzero(has_collapsed):
        # The union bound on the probability of losing that many images is exact if all of them are lost.
        log_probability = _compute_log_binomial(production_counts[label], net_lost_counts[label])
        log_probability += net_lost_counts[label] * math.log(loss_rate)
        expected_counts[label] = np.count_nonzero(image_counts) * math.exp(min(log_probability, 0))
    return expected_counts <= _PROVEN_EXPECTED_COUNT, expected_counts.round(9) <= _SUSPECTED_EXPECTED_COUNT


def _compute_log_binomial(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
