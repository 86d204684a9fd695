"""Runs the report step: combines the upstream results, decides on the model, and renders the HTML page."""

from safetensors.numpy import load

from trainyard.errors import InputError
from trainyard.release.export_validation import validate_export
from trainyard.release.promotion.baseline import read_baseline
from trainyard.release.promotion.comparison import CandidateModel, compare_with_production
from trainyard.release.promotion.image_predictions import ImagePredictions
from trainyard.release.promotion.report_result import build_report_result
from trainyard.release.reports.class_tables import count_clean_correct_by_class
from trainyard.release.reports.rendering import render_template
from trainyard.schemas.results.evaluation import EXAMPLES_FILE, AttackResult, EvaluateResult
from trainyard.schemas.results.model import ExportResult
from trainyard.schemas.results.release import IMAGE_PREDICTIONS_FILE, REPORT_FILE, ReportResult
from trainyard.schemas.settings.model_steps import ReportSettings
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.writer import ArtifactWriter


def create_report(
    evaluation_directory: StoragePath,
    attack_directory: StoragePath | None,
    export_directory: StoragePath | None,
    baseline_directory: StoragePath | None,
    out: StoragePath,
    settings: ReportSettings,
) -> ReportResult:
    """Write the report, whether or not the model passes. Raise `InputError` if the inputs describe different models."""
    with ArtifactWriter(out, "report", [REPORT_FILE, IMAGE_PREDICTIONS_FILE]) as writer:
        evaluation = ArtifactReader.open(evaluation_directory, EvaluateResult)
        attack = ArtifactReader.open(attack_directory, AttackResult) if attack_directory else None
        export = ArtifactReader.open(export_directory, ExportResult) if export_directory else None
        if attack and (differences := evaluation.result.find_differences(attack.result)):
            raise InputError(
                f"{attack.location} and {evaluation.location} differ in their {', '.join(differences)}; "
                "run both steps on the same model and data"
            )
        if export:
            validate_export(export, evaluation)
        predictions = ImagePredictions.from_artifacts(evaluation, attack)
        comparison = None
        if baseline_directory:
            baseline = read_baseline(baseline_directory)
            if baseline.result.inputs["data"] != evaluation.result.data.digest:
                raise InputError(
                    f"{baseline_directory} and {evaluation.location} differ in their data; "
                    "run both steps on the same data"
                )
            candidate = CandidateModel.from_result(evaluation.result, predictions)
            comparison = compare_with_production(candidate, baseline, settings)
        attack_result = attack.result if attack else None
        result = build_report_result(evaluation.result, attack_result, export, comparison, settings)
        page = render_template(
            "report.html",
            report=result,
            settings=settings,
            evaluation=evaluation.result,
            mistakes=[(mistake, evaluation.read(mistake.picture)) for mistake in evaluation.result.mistakes],
            attack=attack_result,
            clean_by_class=count_clean_correct_by_class(attack),
            examples=load(attack.read(EXAMPLES_FILE)) if attack else None,
            export=export.result if export else None,
        )
        writer.write(REPORT_FILE, page)
        if predictions:
            writer.write(IMAGE_PREDICTIONS_FILE, predictions.to_bytes())
        return writer.commit(result)
