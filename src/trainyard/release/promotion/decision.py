"""The one function that decides whether a model becomes the current version. It needs neither NumPy nor a model."""

from trainyard.errors import TrainyardError
from trainyard.release.formatting import format_paired_result, format_sentence, format_threshold_check
from trainyard.schemas.results.release import (
    ROBUST_ACCURACY,
    Decision,
    ModelVersionMetadata,
    ProductionComparison,
)
from trainyard.storage.documents import BaseResult


class RejectedModelError(TrainyardError):
    """The decision is `rejected`. `result` is the step's result, with that decision."""

    def __init__(self, decision: Decision, result: BaseResult) -> None:
        super().__init__(f"the model is rejected. {' '.join(decision.reasons)}")
        self.result = result


def decide_promotion(candidate: ModelVersionMetadata) -> Decision | None:
    """Decide on `candidate` from its threshold checks and its comparison with production.

    Return None if it meets its thresholds and has no comparison, as in a run that publishes nothing.
    """
    failures = _list_failed_requirements(candidate)
    if not (comparison := candidate.comparison):
        return Decision(outcome="rejected", reasons=failures) if failures else None

    rejection_reasons = [*comparison.objections, *_list_location_rejection_reasons(candidate, comparison)]
    inconclusive_reasons = comparison.inconclusive_reasons
    overridden = []
    if candidate.promotion == "force":
        rejection_reasons, inconclusive_reasons, overridden = [], [], [*rejection_reasons, *inconclusive_reasons]
    # A recurring run could set force, so only a person's release ends a hold.
    holds = [comparison.production.hold] if comparison.production and comparison.production.hold else []

    if failures or rejection_reasons:
        return Decision(outcome="rejected", reasons=[*failures, *rejection_reasons, *inconclusive_reasons, *holds])
    if inconclusive_reasons or holds:
        return Decision(outcome="inconclusive", reasons=[*holds, *inconclusive_reasons])
    met_thresholds = [format_sentence(format_threshold_check(check)) for check in candidate.checks]
    reasons = [_describe_comparison(comparison, is_forced=candidate.promotion == "force"), *met_thresholds]
    return Decision(outcome="promoted", reasons=reasons, overridden=overridden)


def _list_failed_requirements(candidate: ModelVersionMetadata) -> list[str]:
    """Return the reasons for a rejection that `promotion=force` does not override."""
    reasons = [format_threshold_check(check) for check in candidate.checks if not check.passed]
    if unfinished := candidate.model_metadata.unfinished:
        reasons.append(unfinished)
    # A format 1 report can hold a robustness check that passed under a weaker attack.
    has_passed_robustness = any(check.name == ROBUST_ACCURACY and check.passed for check in candidate.checks)
    if has_passed_robustness and candidate.robustness and candidate.robustness.attack != "auto":
        reasons.append(f"the threshold needs the attack auto, but the attack was {candidate.robustness.attack}")
    return list(map(format_sentence, reasons))


def _list_location_rejection_reasons(candidate: ModelVersionMetadata, comparison: ProductionComparison) -> list[str]:
    """Return the reasons for a rejection that follow from the state of the published location."""
    if not (production := comparison.production) or comparison.same_model:
        return []
    # Training is deterministic, so a run on unchanged data reproduces the model that was rolled back. A hold already
    # prevents its promotion, and a rejection would fail every recurring run until the release.
    rejection_reasons = [
        f"This is the model of version {number}, which was rolled back."
        for number, identity in production.rolled_back.items()
        if not production.hold and not identity.find_differences(candidate.model_metadata.identity)
    ]
    if candidate.serving_defect and production.is_servable:
        rejection_reasons.append(f"No server can load it, unlike {production.title}: {candidate.serving_defect}.")
    return rejection_reasons


def _describe_comparison(comparison: ProductionComparison, *, is_forced: bool) -> str:
    if not (production := comparison.production):
        return "It is the first model at this location."
    if comparison.same_model:
        return f"It is the same model as production ({production.title}), so it adds no version."
    if is_forced or not comparison.overall:
        return f"With promotion=force, it replaces {production.title} regardless of a comparison."
    relation = "within the margin of" if comparison.overall.loss > 0 else "at least as accurate as"
    if comparison.overall.better:
        relation = "better than"
    return f"It is {relation} production ({production.title}): {format_paired_result(comparison.overall)}."
