"""Detects that many images have changed their class since production was published, as in a swap of directories."""

import numpy as np

from trainyard.release.formatting import format_name_list
from trainyard.release.promotion.image_predictions import NO_CLASS, ImagePredictions
from trainyard.release.promotion.thresholds import MIN_EVIDENCE_IMAGE_COUNT

#: The fractions of all images, and of one class's, that may change their label between two versions.
_MAX_RELABELED_FRACTION = 0.1
_MAX_RELABELED_CLASS_FRACTION = 0.5


def describe_label_changes(candidate: ImagePredictions, production: ImagePredictions, classes: list[str]) -> str | None:
    """Describe the changes between the labels of the same images, or return None if there are only a few."""
    is_known = production.labels != NO_CLASS
    previous_labels = production.labels[is_known]
    is_changed = previous_labels != candidate.labels[is_known]
    class_count = len(classes)
    image_counts = np.bincount(previous_labels, minlength=class_count)
    changed_counts = np.bincount(previous_labels[is_changed], minlength=class_count)
    has_class_changed = (changed_counts >= MIN_EVIDENCE_IMAGE_COUNT) & (
        changed_counts > _MAX_RELABELED_CLASS_FRACTION * image_counts
    )
    changed_count = int(changed_counts.sum())
    max_changed_count = max(_MAX_RELABELED_FRACTION * len(previous_labels), MIN_EVIDENCE_IMAGE_COUNT - 1)
    if changed_count <= max_changed_count and not has_class_changed.any():
        return None
    most_changed_first = np.argsort(-changed_counts, kind="stable")[: np.count_nonzero(changed_counts)]
    names = format_name_list([classes[label] for label in most_changed_first])
    return f"{changed_count:,} of its {len(previous_labels):,} test images, from {names}, are in another class now"
