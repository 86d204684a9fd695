"""Combines the upstream results, the threshold checks and the comparison into the result of the report step."""

from trainyard.release.formatting import format_count, format_name_list
from trainyard.release.promotion.decision import decide_promotion
from trainyard.release.promotion.serving_state import describe_export_defect
from trainyard.release.promotion.thresholds import check_thresholds, compute_lower_bound
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.evaluation import AttackResult, EvaluateResult
from trainyard.schemas.results.model import ExportResult, ModelMetadata, ModelResult
from trainyard.schemas.results.release import ProductionComparison, ReportResult, ThresholdCheck, get_utc_now
from trainyard.schemas.settings.model_steps import ReportSettings
from trainyard.storage.reader import ArtifactReader


def build_report_result(
    evaluation: EvaluateResult,
    attack: AttackResult | None,
    export: ArtifactReader[ExportResult] | None,
    comparison: ProductionComparison | None,
    settings: ReportSettings,
) -> ReportResult:
    """Build the report's result, including the decision."""
    results: list[ModelResult] = [result for result in (evaluation, attack, export and export.result) if result]
    checks = check_thresholds(evaluation, attack, settings)
    report = ReportResult(
        settings=settings.model_dump(),
        inputs=evaluation.inputs,
        model=_merge_model_metadata(results),
        date=get_utc_now(),
        run=settings.run_name or evaluation.run,
        data=evaluation.data,
        data_location=evaluation.data_location,
        data_sources=evaluation.data_sources,
        data_splits=evaluation.data_splits,
        classes=evaluation.classes,
        selected_step=evaluation.selected_step,
        accuracy=evaluation.accuracy,
        balanced_accuracy=evaluation.balanced_accuracy,
        count=evaluation.count,
        left_out=evaluation.left_out,
        tta_accuracy=evaluation.tta_accuracy,
        robustness=attack.results[-1] if attack else None,
        attacked=attack.count if attack else None,
        attack_settings=attack.settings if attack else None,
        checks=checks,
        promotion=settings.promotion,
        comparison=comparison,
        serving_defect=describe_export_defect(export) if export else None,
        not_gated=[
            *_list_unset_checks(attack, comparison, settings),
            *_list_uncertain_checks(checks),
            *_list_failing_classes(evaluation),
            *(comparison.gaps if comparison else []),
            "Calibration is shown, but not checked. No check covers images unlike the test images.",
        ],
        warnings=list(dict.fromkeys(warning for result in results for warning in result.warnings)),
    )
    return report.with_decision(decide_promotion(report))


def _merge_model_metadata(results: list[ModelResult]) -> ModelMetadata:
    """Return the first result's metadata, marked as unfinished or random if any of `results` marks it so."""
    entries = [result.model_metadata for result in results]
    unfinished = next((entry.unfinished for entry in entries if entry.unfinished), None)
    return entries[0].model_copy(update={"unfinished": unfinished, "random": any(entry.random for entry in entries)})


def _list_unset_checks(
    attack: AttackResult | None, comparison: ProductionComparison | None, settings: ReportSettings
) -> list[str]:
    risks = []
    if settings.promotion == "force":
        risks.append("No comparison with production can fail the model, as promotion is force.")
    elif not comparison:
        risks.append("This report has no comparison with production. Publish makes one before it adds a version.")
    thresholds = {
        "accuracy": settings.min_accuracy,
        "balanced accuracy": settings.min_balanced_accuracy,
        "the other classes" if settings.class_floors else "single classes": settings.min_class_accuracy,
    }
    if attack:
        thresholds["accuracy under attack"] = settings.min_robust_accuracy
    if unset := [name for name, threshold in thresholds.items() if not threshold]:
        risks.append(f"No threshold was set on {' or '.join(filter(None, [', '.join(unset[:-1]), unset[-1]]))}.")
    if not attack:
        risks.append("No attack was run, so the model's robustness is unknown.")
    return risks


def _list_uncertain_checks(checks: list[ThresholdCheck]) -> list[str]:
    return [
        f"The {check.name} meets its threshold on {format_count(check.count, 'image')}, but its 95% interval starts "
        f"at {format_percentage(lower_bound, check.count)}."
        for check in checks
        if check.passed and check.count and (lower_bound := compute_lower_bound(check)) < check.floor
    ]


def _list_failing_classes(evaluation: EvaluateResult) -> list[str]:
    names = [name for name, value in zip(evaluation.classes, evaluation.class_accuracy, strict=True) if value == 0]
    return [f"No test image of {format_name_list(names)} is classified correctly."] if names else []
