"""The publish step: decides on a model against the current state of a published location, and adds it as a version."""

import logging

from trainyard.errors import InputError, TrainyardError
from trainyard.release.export_validation import validate_export
from trainyard.release.promotion.decision import RejectedModelError, decide_promotion
from trainyard.release.promotion.serving_state import describe_export_defect, describe_production
from trainyard.release.registry import add_version, create_location_writer, repair_location
from trainyard.release.versions import CurrentVersion
from trainyard.schemas.results.model import ExportResult
from trainyard.schemas.results.registry import PublishResult
from trainyard.schemas.results.release import ProductionComparison, ReportResult
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader

log = logging.getLogger(__name__)


def publish_model(export_directory: StoragePath, report_directory: StoragePath, to: StoragePath) -> PublishResult:
    """Add the files of an export and of its report to `to` as the current version, if the model is promoted.

    If the decision is inconclusive, return the unchanged state of `to` with that decision.

    Raises:
        InputError: The report describes another model, or the model's training run is unfinished.
        RejectedModelError: The decision is `rejected`.
        TrainyardError: Another model has become current since the comparison.
    """
    report = ArtifactReader.open(report_directory, ReportResult)
    export = ArtifactReader.open(export_directory, ExportResult)
    validate_export(export, report)
    if export.result.model_metadata.unfinished and not report.result.model_metadata.unfinished:
        raise InputError(f"the model in {export_directory} is from a run that never finished; train again to finish it")
    create_location_writer(to)  # validates the location
    repair_location(to)

    current = CurrentVersion.read(to)
    candidate = _decide_on_candidate(report, export, current)
    assert candidate.decision
    if candidate.decision.outcome != "promoted":
        result = (current.result if current else PublishResult()).model_copy(update={"decision": candidate.decision})
        if candidate.decision.outcome == "rejected":
            raise RejectedModelError(candidate.decision, result)
        return result
    if candidate.serving_defect:
        log.warning("no server can load this version: %s", candidate.serving_defect)

    def validate_current(latest: CurrentVersion | None) -> None:
        is_retry = latest and _is_published(export.result, latest)
        if not is_retry and (latest and latest.result.switches) != (current and current.result.switches):
            raise TrainyardError(f"{to} changed while the model was compared with it; run publish again")

    files = {name: artifact.read(name) for artifact in (export, report) for name in artifact.result.files}
    return add_version(to, files, candidate, validate_current).model_copy(update={"decision": candidate.decision})


def validate_publish_destination(to: StoragePath) -> None:
    """Raise the error that a publish would raise for the contents or permissions of `to`, without changing it."""
    create_location_writer(to)
    to.check_writable()


def _decide_on_candidate(
    report: ArtifactReader[ReportResult], export: ArtifactReader[ExportResult], current: CurrentVersion | None
) -> ReportResult:
    """Return the report's result with the export's model, a comparison with `current`, and the decision."""
    unfinished = report.result.model_metadata.unfinished
    candidate = report.result.model_copy(
        update={
            "model": export.result.model_metadata.model_copy(update={"unfinished": unfinished}),
            "serving_defect": describe_export_defect(export),
            "comparison": None,
        }
    )
    if rejection := decide_promotion(candidate):  # no comparison can make up for a failed threshold
        return candidate.with_decision(report.result.decision or rejection)
    candidate = candidate.model_copy(update={"comparison": _obtain_comparison(report, export.result, current)})
    return candidate.with_decision(decide_promotion(candidate))


def _obtain_comparison(
    report: ArtifactReader[ReportResult], export: ExportResult, current: CurrentVersion | None
) -> ProductionComparison:
    """Return the report's comparison with the present state of `current`, or compare now if the report has none."""
    production = describe_production(current) if current else None
    if current and _is_published(export, current):
        return ProductionComparison(production=production, same_model=True)
    # Formats 1 and 2 have no decision, and their comparison followed another rule.
    comparison = report.result.comparison if report.result.decision else None
    compared = comparison.production if comparison else None
    if compared and compared.hold and not (production and production.hold):
        raise TrainyardError(
            "the report says that a rollback holds production, which no longer applies; run baseline and report again"
        )
    if comparison and (not production or (compared and compared.identity == production.identity)):
        # The number of the best version has no meaning at a location with another history.
        has_same_history = production and compared and compared.date == production.date
        best_version = comparison.best_version if has_same_history else None
        return comparison.model_copy(update={"production": production, "best_version": best_version})
    if report.result.promotion == "force":
        return ProductionComparison(production=production)
    if comparison and production:
        compared_name = f"{compared.title} of {compared.location}" if compared else "a location that held no model"
        raise TrainyardError(
            f"the model was compared with {compared_name}, but {production.location} now has another one "
            f"({production.title}); run baseline and report again"
        )
    # This imports NumPy, which a report that already has a comparison does not need.
    from trainyard.release.promotion.report_comparison import compare_report_with_production

    return compare_report_with_production(report, current)


def _is_published(export: ExportResult, current: CurrentVersion) -> bool:
    """Return whether `current` serves the model of `export`. Only its files can show that for a format 1 model."""
    has_same_files = export.files.items() <= current.open_files().result.files.items()
    return has_same_files or current.production.identity.serves_same_as(export.model_metadata.identity)
