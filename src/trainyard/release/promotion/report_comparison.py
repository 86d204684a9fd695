"""Compares the model of a report with production at the time of publishing, for a report that had no baseline."""

from contextlib import suppress

from trainyard.errors import InputError
from trainyard.release.promotion.baseline import is_trained_adversarially, measure_baseline
from trainyard.release.promotion.comparison import Baseline, CandidateModel, compare_with_production
from trainyard.release.promotion.image_predictions import ImagePredictions
from trainyard.release.versions import CurrentVersion
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.release import BaselineResult, ProductionComparison, ReportResult
from trainyard.schemas.settings.model_steps import BaselineSettings, ReportSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader


def compare_report_with_production(
    report: ArtifactReader[ReportResult], current: CurrentVersion | None
) -> ProductionComparison:
    """Measure the baseline with the data and the attack settings that `report` records, and compare with it."""
    result = report.result
    settings = ReportSettings.parse(
        {name: value for name, value in result.settings.items() if name in ReportSettings.model_fields}
    )
    candidate = CandidateModel.from_result(result, ImagePredictions.read(report))
    baseline = Baseline(BaselineResult())
    if current:
        needs_attack = candidate.requires_robustness(settings) or is_trained_adversarially(current)
        values = (needs_attack and result.attack_settings) or {"skip_attack": True}
        baseline_settings = BaselineSettings.parse(values | {"device": "auto", "progress": None})
        baseline = measure_baseline(current, _find_evaluated_data(result), result.classes, baseline_settings)
    return compare_with_production(candidate, baseline, settings)


def _find_evaluated_data(result: ReportResult) -> StoragePath | None:
    """Return the data that the candidate was evaluated on, or None if it has been moved or changed."""
    if result.data_location:
        with suppress(InputError):
            data = ArtifactReader.open(parse_storage_path(result.data_location), PrepareResult)
            return data.location if data.result.data_info.digest == result.data.digest else None
    return None
