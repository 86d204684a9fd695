"""Builds the report's per-class tables, in time and memory that are linear in the number of classes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from trainyard.schemas.results.attack_outcomes import AttackOutcomes
from trainyard.schemas.results.evaluation import OUTCOMES_FILE, AttackResult, ConfusionCell, EvaluateResult
from trainyard.storage.reader import ArtifactReader

_MAX_MATRIX_CLASSES = 20


class ClassRow(NamedTuple):
    label: int
    name: str
    image_count: int
    predicted_count: int
    correct_count: int
    #: The name and count of the most frequent wrong prediction.
    top_confusion: tuple[str, int] | None


class ConfusionRow(NamedTuple):
    name: str
    image_count: int
    counts: list[int]
    #: The number of images whose predicted class has no column.
    other_count: int


def build_class_rows(evaluation: EvaluateResult) -> list[ClassRow]:
    """Return one row per class, by ascending recall and then descending size. Classes without images come last."""
    top_confusions: dict[int, tuple[str, int]] = {}
    for label, predicted, count in _list_confusions(evaluation):
        top_confusions.setdefault(label, (evaluation.classes[predicted], count))
    entries = zip(evaluation.classes, *evaluation.class_counts, strict=True)
    rows = [ClassRow(label, *entry, top_confusions.get(label)) for label, entry in enumerate(entries)]
    return sorted(
        rows, key=lambda row: (row.correct_count / row.image_count if row.image_count else 2, -row.image_count)
    )


def build_confusion_matrix(evaluation: EvaluateResult) -> list[ConfusionRow]:
    """Return the confusion matrix. With many classes, it has only those that are confused most often."""
    labels = list(range(len(evaluation.classes)))
    if len(labels) > _MAX_MATRIX_CLASSES:
        confused_labels = dict.fromkeys(label for cell in _list_confusions(evaluation) for label in cell[:2])
        labels = list(confused_labels)[:_MAX_MATRIX_CLASSES]
    cells = Counter({(label, predicted): count for label, predicted, count in evaluation.confusion_cells})
    image_counts = evaluation.class_counts.images
    rows = {label: [cells[label, predicted] for predicted in labels] for label in labels}
    return [
        ConfusionRow(evaluation.classes[label], image_counts[label], counts, image_counts[label] - sum(counts))
        for label, counts in rows.items()
    ]


def count_clean_correct_by_class(attack: ArtifactReader[AttackResult] | None) -> list[int] | None:
    """Count each class's attacked images that were correct before the attack, or return None if that is unrecorded."""
    if not attack or OUTCOMES_FILE not in attack.result.files:
        return None
    outcomes = AttackOutcomes.read(attack)
    return np.bincount(outcomes.labels[outcomes.clean], minlength=len(attack.result.classes)).tolist()


def _list_confusions(evaluation: EvaluateResult) -> list[ConfusionCell]:
    """Return the off-diagonal cells of the confusion matrix, by descending count."""
    return sorted((cell for cell in evaluation.confusion_cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
