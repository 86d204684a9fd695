"""Tests the comparison with production, and the decision that follows from it, on synthetic predictions."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load

from trainyard.release.promotion.comparison import Baseline, CandidateModel, compare_with_production
from trainyard.release.promotion.decision import decide_promotion
from trainyard.release.promotion.image_predictions import NO_CLASS, ImagePredictions
from trainyard.schemas.results.model import ModelIdentity, ModelMetadata
from trainyard.schemas.results.release import BaselineResult, ModelVersionMetadata, ProductionModel, ThresholdCheck
from trainyard.schemas.settings.model_steps import ReportSettings

CLASSES = ["cat", "dog", "fox", "owl"]
IMAGE_INDICES = np.arange(400)
LABELS = IMAGE_INDICES % len(CLASSES)
THREAT_MODEL = "auto, linf 8/255"


def select_first(image_count):
    """Return a mask that is true for the first `image_count` images."""
    return image_count > IMAGE_INDICES


def build_predictions(predicted, labels=LABELS):
    return ImagePredictions.from_rows(np.arange(len(labels), dtype=np.uint64), np.array(labels), np.array(predicted))


def build_model(correct_count, robust_count=None, threat=THREAT_MODEL):
    """Build predictions that are correct for the first `correct_count` images, and robust for the first few."""
    predictions = build_predictions(np.where(select_first(correct_count), LABELS, (LABELS + 1) % len(CLASSES)))
    if robust_count is None:
        return predictions
    return replace(predictions, attacked=select_first(400), robust={threat: select_first(robust_count)})


def select_images(predictions, image_count):
    return predictions.select_images(predictions.digests[:image_count])


def decide(candidate, production, best=None, *, classes=CLASSES, state=None, baseline=None, **options):
    """Decide on `candidate`. `options` are report settings, or `is_limited`, `adversarial` and report fields."""
    metadata = ModelMetadata(identity=ModelIdentity(weights="new"), adversarial=options.pop("adversarial", False))
    model = CandidateModel(metadata, classes, candidate, options.pop("is_limited", False))
    fields = {name: options.pop(name) for name in ("checks", "serving_defect") if name in options}
    result = BaselineResult()
    if production or baseline:
        identity = ModelIdentity(weights="old")
        published = ProductionModel(location="stable", version=3, date=None, identity=identity, **(state or {}))
        values = {"production": published, "classes": classes, "best_version": 1 if best else None}
        result = BaselineResult(**values | (baseline or {}))
    settings = ReportSettings(**options)
    comparison = compare_with_production(model, Baseline(result, production, best), settings)
    version = ModelVersionMetadata(
        kind="", model=metadata, comparison=comparison, promotion=settings.promotion, **fields
    )
    return decide_promotion(version), comparison


def assert_outcome(decision_and_comparison, outcome, reason=""):
    decision, _ = decision_and_comparison
    assert decision.outcome == outcome, decision.reasons
    assert reason in " ".join(decision.reasons)


@pytest.mark.parametrize(
    ("correct_count", "not_worse_outcome", "better_outcome"),
    [
        (270, "rejected", "rejected"),
        (290, "inconclusive", "inconclusive"),
        (298, "promoted", "inconclusive"),
        (300, "promoted", "inconclusive"),
        (310, "promoted", "promoted"),
    ],
)
def test_outcome_follows_the_interval_and_the_margin(correct_count, not_worse_outcome, better_outcome):
    candidate, production = build_model(correct_count), build_model(300)
    assert_outcome(decide(candidate, production), not_worse_outcome)
    assert_outcome(decide(candidate, production, promotion="better"), better_outcome)
    assert_outcome(decide(candidate, production, margin=0.2, class_margin=0.2), "promoted")


def test_default_margin_is_at_most_half_of_the_error_rate_of_production():
    assert_outcome(decide(build_model(394), build_model(396)), "inconclusive", "by more than 0.5 points")
    assert_outcome(decide(build_model(399), build_model(400)), "inconclusive", "may be worse than production: ")
    assert_outcome(decide(build_model(394), build_model(396), margin=0.02), "promoted")


def test_reason_states_both_accuracies_and_the_interval():
    expected = "68% against 75% on the same 400 images (-7.5 points, 95% interval -10.1 to -4.9)"
    assert_outcome(decide(build_model(270), build_model(300)), "rejected", expected)


def test_candidate_must_be_within_the_margin_of_the_best_version():
    production, best = build_model(300), build_model(308)
    decision, comparison = decide(build_model(300), production, best)
    assert (decision.outcome, comparison.best_version) == ("promoted", 1)
    assert_outcome(decide(build_model(299), production, best), "inconclusive", "best earlier model, version 1")
    assert decide(build_model(308), production, best)[1].best_version is None
    assert decide(build_model(299), production, build_model(290))[1].best_version == 3


def test_best_version_counts_even_if_production_is_constant():
    constant = build_predictions(LABELS * 0)
    assert_outcome(decide(build_model(300), constant, build_model(400)), "inconclusive", "best earlier model")
    assert_outcome(decide(build_model(400), constant, build_model(400)), "promoted")


@pytest.mark.parametrize("production", [None, build_model(300)], ids=["first", "later"])
def test_constant_model_is_rejected(production):
    assert_outcome(decide(build_predictions(LABELS * 0), production), "rejected", "25% against 25% on 400 images")


def test_first_model_must_be_significantly_better_than_guessing():
    assert_outcome(decide(build_model(110), None), "inconclusive", "not significantly better")
    assert_outcome(decide(build_model(140), None), "promoted", "first model")
    assert_outcome(decide(build_predictions([0, 0], [0, 0]), None), "inconclusive", "all of one class")
    assert_outcome(decide(build_predictions(np.minimum(LABELS, 2)), None), "rejected", "no test image of owl")


def test_model_that_finds_a_rare_class_replaces_a_more_accurate_constant_one():
    labels = (IMAGE_INDICES >= 380).astype(int)
    candidate = build_predictions((IMAGE_INDICES >= 330).astype(int), labels)
    assert_outcome(decide(candidate, build_predictions(labels * 0, labels), classes=CLASSES[:2]), "promoted")


def test_collapsed_class_rejects_model_that_is_better_overall():
    candidate = build_predictions(np.where(LABELS == 2, 3, LABELS))
    decision, comparison = decide(candidate, build_model(200))
    assert (comparison.overall.better, decision.outcome) == (True, "rejected")
    assert "in the class fox: an F1 score of 0% against 50% on the same 100 images" in decision.reasons[0]


@pytest.mark.parametrize(("class_count", "image_count", "outcome"), [(1000, 6, "rejected"), (10, 3, "inconclusive")])
def test_collapse_of_a_small_class_is_detected(class_count, image_count, outcome):
    labels = np.repeat(np.arange(class_count), [image_count, *[30] * (class_count - 1)])
    production = build_predictions(np.where(np.arange(len(labels)) % 30 == 10, NO_CLASS, labels), labels)
    candidate = build_predictions(np.maximum(labels, 1), labels)
    classes = list(map(str, range(class_count)))
    assert_outcome(decide(candidate, production, classes=classes), outcome, "in the class 0")


def test_bias_of_production_towards_a_class_is_no_veto():
    biased = build_predictions(np.where(select_first(180), LABELS, 0))
    assert_outcome(decide(build_model(330), biased), "promoted", "better than production")


def test_limit_requires_an_interval_within_the_margin():
    candidate, production = select_images(build_model(400), 40), build_model(400)
    assert_outcome(decide(candidate, production), "promoted")
    assert_outcome(decide(candidate, production, is_limited=True), "inconclusive", "only part of the test split")
    assert_outcome(decide(build_model(330), build_model(300), is_limited=True), "promoted")
    without_owls = build_model(330).select_images(np.flatnonzero(LABELS < 3).astype(np.uint64))
    assert_outcome(decide(without_owls, build_model(300), is_limited=True), "inconclusive", "limit leaves for owl")


def test_too_few_common_images_are_inconclusive():
    assert_outcome(decide(build_model(400), select_images(build_model(400), 9)), "inconclusive", "there are 9")
    assert_outcome(decide(build_model(400), select_images(build_model(400), 99)), "inconclusive", "only part")
    assert_outcome(decide(build_model(400), select_images(build_model(400), 100)), "promoted")


def test_published_predictions_are_used_only_if_they_cover_the_test_split():
    baseline = {"obstacle": "its checkpoint is corrupt"}
    assert_outcome(decide(build_model(300), build_model(300), baseline=baseline), "promoted")
    for production in (None, select_images(build_model(300), 399)):
        assert_outcome(decide(build_model(300), production, baseline=baseline), "inconclusive", "checkpoint is corrupt")


def test_added_class_needs_no_force_and_hides_no_regression():
    baseline = {"classes": CLASSES[:3]}
    production = build_predictions(np.minimum(LABELS, 2))
    assert_outcome(decide(build_model(396), production, baseline=baseline), "promoted")
    candidate = build_predictions(np.where(select_first(280), LABELS, 3))
    assert_outcome(decide(candidate, production, baseline=baseline), "rejected", "in the classes that both have")


def test_removed_class_is_rejected():
    baseline = {"classes": [*CLASSES, "yak"]}
    assert_outcome(decide(build_model(400), build_model(300), baseline=baseline), "rejected", "production has: yak")


def test_many_changed_labels_are_inconclusive():
    def relabel_first(image_count):
        labels = np.where(select_first(image_count), (LABELS + 1) % len(CLASSES), LABELS)
        return build_predictions(labels, labels)

    decision, comparison = decide(relabel_first(40), build_model(400))
    assert (decision.outcome, comparison.overall.gained) == ("promoted", 40)
    assert_outcome(decide(relabel_first(41), build_model(400)), "inconclusive", "41 of its 400 test images")


def test_two_swapped_classes_among_many_are_inconclusive():
    labels = np.repeat(np.arange(100), 5)
    swapped = np.where(labels < 2, 1 - labels, labels)
    candidate, production = build_predictions(swapped, swapped), build_predictions(labels, labels)
    assert_outcome(decide(candidate, production, classes=list(map(str, range(100)))), "inconclusive", "from 0, 1,")


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({}, "promoted"),
        ({"min_robust_accuracy": 0.1}, "rejected"),
        ({"adversarial": True}, "rejected"),
        ({"baseline": {"adversarial": True}}, "rejected"),
    ],
)
def test_robustness_vetoes_only_where_it_was_asked_for(options, outcome):
    assert_outcome(decide(build_model(300, robust_count=100), build_model(300, robust_count=200), **options), outcome)


def test_masked_attack_is_no_evidence_for_either_model():
    weak, strong = build_model(300, robust_count=100), build_model(300, robust_count=200)
    assert_outcome(decide(weak, replace(strong, masked=True), adversarial=True), "promoted")
    assert_outcome(decide(strong, weak, adversarial=True, promotion="better"), "promoted")
    assert_outcome(decide(replace(strong, masked=True), weak, adversarial=True), "inconclusive", "its gradients")


def test_incomparable_attacks_are_inconclusive():
    attacked = build_model(300, robust_count=100)
    other_attack = build_model(300, robust_count=100, threat="fgsm")
    assert_outcome(decide(attacked, other_attack, adversarial=True), "inconclusive", "production faced fgsm")
    small_sample = replace(attacked, attacked=select_first(9))
    assert_outcome(decide(attacked, small_sample, adversarial=True), "inconclusive", "there are 9")
    assert_outcome(decide(build_model(300), attacked, baseline={"adversarial": True}), "inconclusive", "not attacked")


def test_force_overrides_the_comparison_but_neither_a_threshold_nor_a_hold():
    candidate, production = build_model(200), build_model(300)
    decision, comparison = decide(candidate, production, promotion="force")
    assert (decision.outcome, decision.overridden[0]) == ("promoted", comparison.objections[0])
    checks = [ThresholdCheck(name="accuracy", value=0.5, floor=0.6, count=400)]
    assert_outcome(decide(candidate, production, promotion="force", checks=checks), "rejected", "below the threshold")
    assert_outcome(decide(candidate, production, promotion="force", state={"hold": "Held."}), "inconclusive", "Held.")


def test_state_of_the_location_can_reject_a_better_model():
    candidate, production = build_model(350), build_model(300)
    rolled_back = {"rolled_back": {4: ModelIdentity(weights="new")}}
    assert_outcome(decide(candidate, production, state=rolled_back), "rejected", "version 4, which was rolled back")
    assert_outcome(decide(candidate, production, state=rolled_back | {"hold": "Held."}), "inconclusive", "Held.")
    assert_outcome(decide(candidate, production, serving_defect="no ONNX"), "rejected", "No server can load it")
    assert_outcome(decide(candidate, production, serving_defect="no ONNX", state={"is_servable": False}), "promoted")


def test_classes_are_matched_by_name():
    predictions = build_predictions([0, 1, 2, NO_CLASS], [0, 1, 2, 2]).reindex_classes(["a", "b", "c"], ["c", "x", "a"])
    assert predictions.predicted.tolist() == [2, NO_CLASS, 0, NO_CLASS]
    assert predictions.labels.tolist() == [2, NO_CLASS, 0, 0]


def test_serialized_predictions_take_under_30_bytes_per_image():
    content = build_model(300, robust_count=100).to_bytes()
    assert len(content) < 30 * len(IMAGE_INDICES)
    assert load(content)["robust"].sum(1).tolist() == [100]
