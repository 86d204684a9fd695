"""Compares a candidate with guessing, with production and with the best earlier version, on the same images.

A loss that is proven to exceed its margin rejects the candidate. A result that proves no such loss, but does not
justify a promotion either, makes the decision inconclusive.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from trainyard.release.formatting import format_count, format_name_list, format_paired_result, format_points
from trainyard.release.promotion.collapse import find_collapsed_classes
from trainyard.release.promotion.effect_sizes import Labels, estimate_f1_scores
from trainyard.release.promotion.guessing import (
    find_unlearned_classes,
    format_accuracy_against_guessing,
    is_no_better_than_guessing,
    is_significantly_better_than_guessing,
)
from trainyard.release.promotion.image_predictions import NO_CLASS, ImagePredictions
from trainyard.release.promotion.label_changes import describe_label_changes
from trainyard.release.promotion.paired_results import build_paired_result, pair_accuracies, partition_outcomes
from trainyard.release.promotion.thresholds import MIN_EVIDENCE_IMAGE_COUNT
from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.results.model import ModelMetadata
from trainyard.schemas.results.release import BaselineResult, PairedResult, ProductionComparison, ReportResult
from trainyard.schemas.settings.model_steps import ReportSettings

_MIN_COMPARED_IMAGE_COUNT = 10
#: Fewer common images than this, and than half of the candidate's, do not represent the test split.
_REPRESENTATIVE_IMAGE_COUNT = 100
_MAX_LISTED_CLASSES = 10
_MAX_CLASS_REASONS = 3
_FORCE_HINT = "If that is deliberate, run once with promotion=force."


@dataclass(frozen=True)
class CandidateModel:
    metadata: ModelMetadata
    classes: list[str]
    #: None if the evaluation stores no per-image predictions.
    predictions: ImagePredictions | None
    #: Whether `limit` left part of the test split unevaluated.
    is_limited: bool = False

    @classmethod
    def from_result(cls, result: EvaluateResult | ReportResult, predictions: ImagePredictions | None) -> Self:
        is_limited = (result.count or 0) + result.left_out < result.data_splits.get("test", 0)
        return cls(result.model_metadata, result.classes, predictions, is_limited)

    def requires_robustness(self, settings: ReportSettings) -> bool:
        """Return whether the user asked for a robust model, by a threshold or by training it adversarially."""
        return bool(settings.min_robust_accuracy or self.metadata.adversarial)


class Baseline(NamedTuple):
    """The result of the baseline step with its per-image predictions, whose class indices are the candidate's."""

    result: BaselineResult
    production: ImagePredictions | None = None
    best: ImagePredictions | None = None


def compare_with_production(
    candidate: CandidateModel, baseline: Baseline, settings: ReportSettings
) -> ProductionComparison:
    """Measure the differences, and collect every reason against promoting `candidate`."""
    production = baseline.result.production
    if production and candidate.metadata.identity.serves_same_as(production.identity):
        return ProductionComparison(production=production, same_model=True)
    draft = _ComparisonDraft()
    if candidate.predictions:
        _Comparer(candidate, candidate.predictions, baseline, settings, draft).compare_all()
    elif production:
        draft.objections.append("The models are not comparable: this evaluation is of format 1, so evaluate again.")
    return ProductionComparison(production=production, **vars(draft))


@dataclass
class _ComparisonDraft:
    """A mutable draft of the `ProductionComparison` fields with the same names."""

    overall: PairedResult | None = None
    best: PairedResult | None = None
    best_version: int | None = None
    attacks: list[PairedResult] = field(default_factory=list)
    classes: list[PairedResult] = field(default_factory=list)
    worse_classes: int = 0
    objections: list[str] = field(default_factory=list)
    inconclusive_reasons: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Comparer:
    """Applies each rule of the comparison, and records the results in `draft`."""

    candidate: CandidateModel
    predictions: ImagePredictions
    baseline: Baseline
    settings: ReportSettings
    draft: _ComparisonDraft

    @cached_property
    def _production_classes(self) -> set[str]:
        return set(self.baseline.result.classes or self.candidate.classes)

    def compare_all(self) -> None:
        self._compare_with_guessing()
        if not self.baseline.result.production:
            return
        self._check_class_names()
        if not (pair := self._pair_with_production()):
            return
        candidate, production = pair
        production_correct = production.predicted == candidate.labels
        overall = pair_accuracies(
            "all classes", production_correct, candidate.is_correct, self.settings.accuracy_margin
        )
        self.draft.overall = overall
        # The images of an added class count overall. Elsewhere they would put production at a disadvantage.
        is_shared = np.array([name in self._production_classes for name in self.candidate.classes])[candidate.labels]
        labels, old, new = (array[is_shared] for array in (candidate.labels, production.predicted, candidate.predicted))
        if not is_shared.any() or is_no_better_than_guessing(labels, old):
            self.draft.notes.append("Production is no better than always predicting the largest class.")
            self._compare_with_best_version(loss_against_production=0)
            return
        self._check_accuracy_margin(overall)
        if not is_shared.all():
            shared = pair_accuracies("shared classes", old == labels, new == labels, self.settings.class_margin)
            self._check_loss(shared, self.settings.class_margin, "in the classes that both have")
        self._compare_classes(labels, old, new)
        self._compare_with_best_version(overall.loss)
        if self.candidate.requires_robustness(self.settings) or self.baseline.result.adversarial:
            self._compare_robustness(candidate, production)
        if self.settings.promotion == "better" and not any(result.better for result in [overall, *self.draft.attacks]):
            self.draft.inconclusive_reasons.append(
                f"With promotion=better, it must be significantly better than production, but it has "
                f"{format_paired_result(overall)}."
            )

    def _compare_with_guessing(self) -> None:
        labels, predicted = self.predictions.labels, self.predictions.predicted
        if len(np.unique(labels)) < 2:
            self.draft.inconclusive_reasons.append(
                "The test images are all of one class, so a constant model would pass."
            )
            return
        metrics = format_accuracy_against_guessing(labels, predicted)
        if is_no_better_than_guessing(labels, predicted):
            self.draft.objections.append(f"It is no better than always predicting the largest class: {metrics}.")
            return
        if not is_significantly_better_than_guessing(labels, predicted):
            self.draft.inconclusive_reasons.append(
                f"It is not significantly better than always predicting the largest class: {metrics}."
            )
        unlearned_names = {self.candidate.classes[label] for label in find_unlearned_classes(labels, predicted)}
        # The classes that production has are compared with production instead.
        if names := sorted(unlearned_names - set(self.baseline.result.classes)):
            self.draft.objections.append(f"It classifies no test image of {format_name_list(names)} correctly.")

    def _check_class_names(self) -> None:
        production_names, candidate_names = self._production_classes, set(self.candidate.classes)
        if removed_names := sorted(production_names - candidate_names):
            self.draft.objections.append(
                f"It lacks classes that production has: {format_name_list(removed_names)}. {_FORCE_HINT}"
            )
        if added_names := sorted(candidate_names - production_names):
            self.draft.notes.append(
                f"It adds classes, whose images production always misclassifies: {format_name_list(added_names)}."
            )

    def _pair_with_production(self) -> tuple[ImagePredictions, ImagePredictions] | None:
        """Return both models' predictions on their common images, or None if those are no basis for a comparison."""
        result, production = self.baseline.result, self.baseline.production
        self.draft.notes += result.warnings
        if result.left_out:
            self.draft.notes.append(
                f"Production was trained on {result.left_out:,} of the test images, so they were excluded."
            )
        if result.obstacle:
            failure = f"Production could not be evaluated on this data: {result.obstacle}."
            if not production or not np.isin(self.predictions.digests, production.digests).all():
                self.draft.inconclusive_reasons.append(failure)
                return None
            self.draft.notes.append(f"{failure} The predictions that were published with it are used.")
        assert production, "a baseline without predictions has an obstacle"
        candidate, production = self.predictions.intersect(production)
        if len(candidate.digests) < _MIN_COMPARED_IMAGE_COUNT:
            self.draft.inconclusive_reasons.append(
                f"A comparison needs {_MIN_COMPARED_IMAGE_COUNT} test images that neither model was trained on, "
                f"and there are {len(candidate.digests)}."
            )
            return None
        if changes := describe_label_changes(candidate, production, self.candidate.classes):
            self.draft.inconclusive_reasons.append(
                f"The labels have changed since production was published: {changes}. {_FORCE_HINT}"
            )
            self.draft.notes.append(
                "Production was trained on the earlier labels, so the new labels would understate its accuracy."
            )
            return None
        return candidate, production

    def _check_accuracy_margin(self, overall: PairedResult) -> None:
        """Accept a measured loss only if its whole interval is within the margin, and likewise any partial result."""
        assert overall.interval
        margin = self.settings.accuracy_margin
        if overall.worse:
            self.draft.objections.append(
                f"It is worse than production by more than the margin of {format_points(margin)}: "
                f"{format_paired_result(overall)}."
            )
            return
        if self.settings.margin is None:  # the default would allow a very accurate model's errors to multiply
            margin = min(margin, (1 - overall.production) / 2)
        is_partial = self.candidate.is_limited or overall.count < min(
            _REPRESENTATIVE_IMAGE_COUNT, len(self.predictions.digests) / 2
        )
        if (is_partial or overall.loss > 0) and overall.interval[0] < -margin:
            scope = ", as only part of the test split was compared" if is_partial else ""
            extent = f" by more than {format_points(margin)}" if margin else ""
            self.draft.inconclusive_reasons.append(
                f"It may be worse than production{extent}{scope}: {format_paired_result(overall)}."
            )

    def _compare_classes(self, labels: Labels, old: Labels, new: Labels) -> None:
        """Compare the classes that production predicts as `old`, and the candidate as `new`, by their F1 scores.

        Unlike a class's accuracy, its F1 score does not reward a model for predicting the class too often.
        """
        names = self.candidate.classes
        estimates = estimate_f1_scores(labels, old, new, len(names))
        image_counts, kept_counts, lost_counts, gained_counts = (
            np.bincount(labels[mask], minlength=len(names))
            for mask in (np.ones(len(labels), bool), *partition_outcomes(old == labels, new == labels))
        )
        tested_labels = np.flatnonzero(image_counts).tolist()
        is_collapse_proven, is_collapse_suspected = find_collapsed_classes(
            image_counts, kept_counts, lost_counts, gained_counts
        )

        margin = self.settings.class_margin
        results = []
        suspected_results = []
        for label in sorted(tested_labels, key=lambda label: estimates[label].difference):
            if estimates[label].difference >= 0:
                break
            counts = [int(values[label]) for values in (image_counts, kept_counts, lost_counts, gained_counts)]
            result = build_paired_result(names[label], counts, estimates[label], margin, len(tested_labels))
            assert result.interval
            has_material_loss = result.loss > margin and result.interval[1] < 0
            if is_collapse_proven[label]:
                result = result.model_copy(update={"worse": True})
            if not result.worse and (has_material_loss or is_collapse_suspected[label]):
                suspected_results.append(result)
            results.append(result)

        worse_results = [result for result in results if result.worse]
        self.draft.worse_classes = len(worse_results)
        self.draft.classes = sorted(results, key=lambda result: not result.worse)[:_MAX_LISTED_CLASSES]
        self.draft.objections += _describe_class_losses("is", worse_results)
        self.draft.inconclusive_reasons += _describe_class_losses("may be", suspected_results)
        sparse_names = [
            name
            for name, count in zip(names, image_counts, strict=True)
            if count < MIN_EVIDENCE_IMAGE_COUNT and name in self._production_classes
        ]
        if sparse_names:
            reason = f"No regression can be detected in a class with fewer than {MIN_EVIDENCE_IMAGE_COUNT} test images"
            if self.candidate.is_limited:
                self.draft.inconclusive_reasons.append(
                    f"{reason}, as limit leaves for {format_name_list(sparse_names)}."
                )
            else:
                self.draft.gaps.append(f"{reason} in common: {format_name_list(sparse_names)}.")

    def _compare_with_best_version(self, loss_against_production: float) -> None:
        """Keep small losses from accumulating over many promotions, and record which version is the best."""
        production, best_version = self.baseline.result.production, self.baseline.result.best_version
        if production and loss_against_production > 0:
            self.draft.best_version = production.version
        if not best_version:
            return
        title = f"version {best_version}"
        pair = self.predictions.intersect(self.baseline.best) if self.baseline.best else None
        if not pair or len(pair[0].digests) < _MIN_COMPARED_IMAGE_COUNT:
            self.draft.best_version = best_version
            self.draft.gaps.append(f"The best earlier model, {title}, has too few predictions for these test images.")
            return
        candidate, best = pair
        if is_no_better_than_guessing(candidate.labels, best.predicted):
            return
        margin = self.settings.accuracy_margin
        result = pair_accuracies(title, best.predicted == candidate.labels, candidate.is_correct, margin)
        self.draft.best = result
        if result.loss > max(loss_against_production, 0):
            self.draft.best_version = best_version
        # The best of many versions was lucky on these images, so a loss against it never rejects the candidate.
        if result.loss > margin:
            self.draft.inconclusive_reasons.append(
                f"It is more than {format_points(margin)} below the best earlier model, {title}: "
                f"{format_paired_result(result)}."
            )

    def _compare_robustness(self, candidate: ImagePredictions, production: ImagePredictions) -> None:
        """Compare under each threat model that both faced. An attack with unresolved masking is no evidence."""
        if not candidate.robust:
            has_lost_defense = self.baseline.result.adversarial and not self.candidate.metadata.adversarial
            reasons = self.draft.inconclusive_reasons if has_lost_defense else self.draft.gaps
            reasons.append("The models were not compared under attack, as the new model was not attacked.")
            return
        if candidate.masked:
            self.draft.inconclusive_reasons.append(
                "Its robustness is unknown, as the attack could not use its gradients."
            )
            return
        if not production.robust or production.masked:
            cause = (
                "the attack could not use production's gradients"
                if production.masked
                else "production was not attacked"
            )
            self.draft.gaps.append(f"The models were not compared under attack, as {cause}.")
            return
        if (strongest_threat := list(candidate.robust)[-1]) not in production.robust:
            self.draft.inconclusive_reasons.append(
                f"The models are not comparable under attack: this one faced {strongest_threat}, "
                f"and production faced {list(production.robust)[-1]}."
            )
            return
        is_relabeled = (production.labels != NO_CLASS) & (production.labels != candidate.labels)
        is_common = candidate.attacked & production.attacked & ~is_relabeled
        if (common_count := int(is_common.sum())) < _MIN_COMPARED_IMAGE_COUNT:
            self.draft.inconclusive_reasons.append(
                f"A comparison under attack needs {_MIN_COMPARED_IMAGE_COUNT} images on which both models were "
                f"attacked, and there are {common_count}."
            )
            return
        threats = [threat for threat in candidate.robust if threat in production.robust]
        margin = self.settings.accuracy_margin
        for threat in threats:
            old, new = (model.robust[threat][is_common] for model in (production, candidate))
            result = pair_accuracies(threat, old, new, margin, len(threats))
            self.draft.attacks.append(result)
            self._check_loss(result, margin, f"under attack ({threat})")

    def _check_loss(self, result: PairedResult, margin: float, scope: str) -> None:
        if result.worse or result.loss > margin:
            verb, reasons = (
                ("is", self.draft.objections) if result.worse else ("may be", self.draft.inconclusive_reasons)
            )
            reasons.append(f"It {verb} worse than production {scope}: {format_paired_result(result)}.")


def _describe_class_losses(verb: str, results: list[PairedResult]) -> list[str]:
    reasons = [
        f"It {verb} worse than production in the class {result.name}: an F1 score of {format_paired_result(result)}."
        for result in results[:_MAX_CLASS_REASONS]
    ]
    if (omitted_count := len(results) - _MAX_CLASS_REASONS) > 0:
        reasons.append(f"It {verb} worse in {format_count(omitted_count, 'more class', 'more classes')}.")
    return reasons
