"""Verifies that an export serves exactly the model that was evaluated."""

import logging

from trainyard.errors import InputError
from trainyard.models.checkpoints.header import parse_metadata_values
from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.results.model import MODEL_FILE, ExportResult
from trainyard.schemas.results.release import ReportResult
from trainyard.storage.reader import ArtifactReader

log = logging.getLogger(__name__)


def validate_export(
    export: ArtifactReader[ExportResult], evaluated: ArtifactReader[EvaluateResult] | ArtifactReader[ReportResult]
) -> None:
    """Raise `InputError` unless `export` serves the model that an evaluation, or a report on it, describes."""
    expected, actual = evaluated.result.model_metadata.identity, export.result.model_metadata.identity
    metadata = parse_metadata_values(export.read(MODEL_FILE))
    is_from_evaluation = metadata.get("test_accuracy") == evaluated.result.accuracy  # only evaluate records it
    if expected.digest or not is_from_evaluation:
        differences = expected.find_serving_differences(actual)
    elif export.result.format == 1 and not expected.network:
        differences = expected.find_differences(actual)  # format 1 serves only the model files
    else:  # a format 2 report lacks only the calibration, which the export has from the same evaluation
        differences = expected.model_copy(update={"calibration": actual.calibration}).find_serving_differences(actual)
    if differences:
        is_export_correct = is_from_evaluation and actual.digest and not expected.find_differences(actual)
        should_evaluate = is_export_correct or not expected.digest
        remedy = "run evaluate again, then export and report" if should_evaluate else "export the output of evaluate"
        raise InputError(
            f"{export.location} is not the model that {evaluated.location} describes: they differ in their "
            f"{', '.join(differences)}. To publish what was evaluated, {remedy}"
        )
    if metadata.get("trained_on"):
        log.warning("%s is from trainyard 0.2, so its files reveal the training images: export again", export.location)
