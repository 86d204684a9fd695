"""Estimates how much better one model is than another on the same images, with the standard error of the estimate.

Only the images on which the two models disagree carry information about the difference, so pairing the predictions
gives much narrower intervals than comparing two accuracies would.
"""

import itertools
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Labels = NDArray[np.int64]

#: Added to each cell of a contingency table, so that a handful of images cannot give an interval of zero width
#: (Agresti and Min, Statistics in Medicine 24, 2005).
_PSEUDO_COUNT = 0.5


class PairedEstimate(NamedTuple):
    """One metric of a reference model and of the candidate."""

    reference: float
    candidate: float
    standard_error: float

    @property
    def difference(self) -> float:
        return self.candidate - self.reference

    def compute_interval(self, confidence: float, comparison_count: int = 1) -> tuple[float, float]:
        """Return the confidence interval of `difference`, with the Bonferroni correction for `comparison_count`."""
        half_width = self.standard_error * NormalDist().inv_cdf(1 - (1 - confidence) / (2 * comparison_count))
        return max(self.difference - half_width, -1), min(self.difference + half_width, 1)


def estimate_accuracies(reference_correct: Mask, candidate_correct: Mask) -> PairedEstimate:
    """Estimate the accuracies of two models from whether each one classifies each image correctly."""
    image_count = len(candidate_correct) + 4 * _PSEUDO_COUNT
    lost_count = int((reference_correct & ~candidate_correct).sum()) + _PSEUDO_COUNT
    gained_count = int((candidate_correct & ~reference_correct).sum()) + _PSEUDO_COUNT
    variance = (lost_count + gained_count - (gained_count - lost_count) ** 2 / image_count) / image_count**2
    return PairedEstimate(float(reference_correct.mean()), float(candidate_correct.mean()), variance**0.5)


def estimate_f1_scores(labels: Labels, reference: Labels, candidate: Labels, class_count: int) -> list[PairedEstimate]:
    """Estimate each class's F1 score for two models, with a standard error by the delta method.

    `reference` and `candidate` are the predicted classes, of which a negative one is no class.
    """
    # For one class, an image is in one of eight cells: whether its label, and each prediction, is that class.
    is_label, is_reference, is_candidate = np.array(list(itertools.product((0, 1), repeat=3))).T
    cell_counts = np.zeros((class_count, 8))
    columns = (labels, reference, candidate)
    for index, classes in enumerate(columns):
        is_counted = classes >= 0
        for earlier_classes in columns[:index]:
            is_counted &= classes != earlier_classes
        cells = 4 * (labels == classes) + 2 * (reference == classes) + (candidate == classes)
        np.add.at(cell_counts, (classes[is_counted], cells[is_counted]), 1)

    def compute_scores_and_influences(counts: np.ndarray, is_predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        numerator_terms = 2 * is_label * is_predicted
        denominator_terms = is_label + is_predicted
        denominators = np.maximum(counts @ denominator_terms, 1)
        scores = counts @ numerator_terms / denominators
        return scores, (numerator_terms - np.outer(scores, denominator_terms)) / denominators[:, None]

    reference_scores, _ = compute_scores_and_influences(cell_counts, is_reference)
    candidate_scores, _ = compute_scores_and_influences(cell_counts, is_candidate)
    smoothed_counts = cell_counts + _PSEUDO_COUNT
    _, reference_influences = compute_scores_and_influences(smoothed_counts, is_reference)
    _, candidate_influences = compute_scores_and_influences(smoothed_counts, is_candidate)
    variances = (smoothed_counts * (candidate_influences - reference_influences) ** 2).sum(1)
    return list(map(PairedEstimate, reference_scores.tolist(), candidate_scores.tolist(), np.sqrt(variances).tolist()))


def estimate_balanced_accuracy_over_chance(labels: Labels, predicted: Labels) -> PairedEstimate:
    """Compare the balanced accuracy of `predicted` with that of guessing the same classes regardless of the image."""
    classes, image_counts = np.unique(labels, return_counts=True)
    minimum_length = int(classes[-1]) + 1
    recalls = np.bincount(labels[predicted == labels], minlength=minimum_length)[classes] / image_counts
    guess_rates = np.bincount(predicted[predicted >= 0], minlength=minimum_length)[classes] / len(labels)
    variance = (guess_rates * (1 - guess_rates) / image_counts).sum() / len(classes) ** 2
    return PairedEstimate(1 / len(classes), float(recalls.mean()), float(variance) ** 0.5)
