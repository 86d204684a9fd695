"""Compares a model with guessing, which needs no earlier version and therefore applies to the first one too."""

import numpy as np

from trainyard.release.formatting import format_count
from trainyard.release.promotion.effect_sizes import Labels, estimate_balanced_accuracy_over_chance
from trainyard.release.promotion.paired_results import CONFIDENCE
from trainyard.schemas.formatting import format_percentage

#: A class is unlearned if random guesses are expected to miss at most this many such classes entirely.
_MAX_EXPECTED_MISSED_CLASSES = 0.005


def is_no_better_than_guessing(labels: Labels, predicted: Labels) -> bool:
    """Return whether always predicting the largest class would be at least as good as `predicted`.

    A model that is trained to find rare classes may be less accurate than that. It is still better if its balanced
    accuracy is closer to 1 than to chance.
    """
    balanced = estimate_balanced_accuracy_over_chance(labels, predicted)
    is_more_accurate = (predicted == labels).sum() > np.bincount(labels).max()
    return not is_more_accurate and balanced.candidate < (balanced.reference + 1) / 2


def is_significantly_better_than_guessing(labels: Labels, predicted: Labels) -> bool:
    return estimate_balanced_accuracy_over_chance(labels, predicted).compute_interval(CONFIDENCE)[0] > 0


def find_unlearned_classes(labels: Labels, predicted: Labels) -> list[int]:
    """Return the classes with no correct prediction, among so many images that random guesses would have had one."""
    image_counts = np.bincount(labels)
    correct_counts = np.bincount(labels[predicted == labels], minlength=len(image_counts))
    class_count = np.count_nonzero(image_counts)
    expected_counts = class_count * (1 - 1 / class_count) ** image_counts
    return np.flatnonzero((correct_counts == 0) & (expected_counts <= _MAX_EXPECTED_MISSED_CLASSES)).tolist()


def format_accuracy_against_guessing(labels: Labels, predicted: Labels) -> str:
    accuracy, majority_fraction = (
        format_percentage(int(count) / len(labels), len(labels))
        for count in ((predicted == labels).sum(), np.bincount(labels).max())
    )
    return f"{accuracy} against {majority_fraction} on {format_count(len(labels), 'image')}"
