"""The baseline step: obtains the predictions of production and of the best earlier version on the candidate's data."""

import logging
from contextlib import suppress
from typing import Any

from trainyard.errors import CorruptDataError, InputError
from trainyard.models.checkpoints.header import parse_metadata_values
from trainyard.release.promotion.baseline_evaluation import VersionEvaluation, evaluate_version
from trainyard.release.promotion.comparison import Baseline
from trainyard.release.promotion.image_predictions import ImagePredictions
from trainyard.release.promotion.serving_state import describe_production
from trainyard.release.versions import CurrentVersion
from trainyard.schemas.results.model import MODEL_FILE
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.release import BEST_VERSION_PREDICTIONS_FILE, IMAGE_PREDICTIONS_FILE, BaselineResult
from trainyard.schemas.settings.model_steps import BaselineSettings
from trainyard.storage.path import PathNotFoundError, StoragePath
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)


def compute_baseline(
    data: StoragePath, production: StoragePath, out: StoragePath, settings: BaselineSettings
) -> BaselineResult:
    """Evaluate the current version at `production` on `data`. The result is empty if nothing is published there."""
    file_names = [IMAGE_PREDICTIONS_FILE, BEST_VERSION_PREDICTIONS_FILE]
    with ArtifactWriter(out, "baseline", file_names) as writer:
        metadata = ArtifactReader.open(data, PrepareResult).result
        baseline = Baseline(BaselineResult())
        if current := CurrentVersion.read(production):
            baseline = measure_baseline(current, data, metadata.classes, settings)
        for name, predictions in zip(file_names, (baseline.production, baseline.best), strict=True):
            if predictions:
                writer.write(name, predictions.to_bytes())
        for warning in baseline.result.warnings:
            log.warning("%s", warning)
        fields = {"settings": settings.model_dump(), "inputs": {"data": metadata.data_info.digest}}
        return writer.commit(baseline.result.model_copy(update=fields))


def read_baseline(directory: StoragePath) -> Baseline:
    artifact = ArtifactReader.open(directory, BaselineResult)
    best = ImagePredictions.read(artifact, BEST_VERSION_PREDICTIONS_FILE)
    return Baseline(artifact.result, ImagePredictions.read(artifact), best)


def measure_baseline(
    current: CurrentVersion, data: StoragePath | None, classes: list[str], settings: BaselineSettings
) -> Baseline:
    """Evaluate production and the best earlier version on `data`, which has `classes` and is None if it is gone.

    For a version that cannot be evaluated, the result has the predictions that were published with it.
    """
    if (number := current.result.version) and not current.open_version(number):
        obstacle = f"version {number} has been deleted, so no server can start; run `trainyard rollback`"
        return Baseline(BaselineResult(production=describe_production(current), obstacle=obstacle))
    production = _evaluate_or_read_version(current.open_files(), data, classes, settings)
    best = None
    if best_files := _find_best_version(current):
        unattacked_settings = settings.model_copy(update={"skip_attack": True})
        best = _evaluate_or_read_version(best_files, data, classes, unattacked_settings)
    fields = {
        "production": describe_production(current),
        "adversarial": is_trained_adversarially(current),
        "best_version": best_files.result.version if best_files else None,
    }
    return Baseline(production.result.model_copy(update=fields), production.predictions, best and best.predictions)


def is_trained_adversarially(current: CurrentVersion) -> bool:
    """Return whether production was trained adversarially. Formats 1 and 2 record that only in the model's recipe."""
    if (is_adversarial := current.result.model_metadata.adversarial) is not None:
        return is_adversarial
    with suppress(InputError):
        recipe = parse_metadata_values(current.open_files().read(MODEL_FILE)).get("recipe")
        return bool(recipe and recipe.get("adversary"))
    return False


def _find_best_version(current: CurrentVersion) -> ArtifactReader[Any] | None:
    """Open the earlier version that is more accurate than production, if there is one.

    A forced version starts a new history. If the best version was never recorded, or has been deleted, the accuracies
    that were published with the versions decide.
    """
    result = current.result
    if result.promotion == "force":
        return None
    if result.decision and result.comparison:
        if not result.comparison.best_version:
            return None
        if recorded_best := current.open_version(result.comparison.best_version):
            return recorded_best
    best = None
    best_accuracy = result.accuracy or 0
    for version in filter(None, map(current.open_version, reversed(result.lineage[:-1]))):
        if (accuracy := version.result.accuracy or 0) > best_accuracy:
            best, best_accuracy = version, accuracy
        if version.result.promotion == "force":
            break
    return best


def _evaluate_or_read_version(
    files: ArtifactReader[Any], data: StoragePath | None, classes: list[str], settings: BaselineSettings
) -> VersionEvaluation:
    published = None
    with suppress(PathNotFoundError, CorruptDataError):
        if stored_predictions := ImagePredictions.read(files):
            published = stored_predictions.reindex_classes(files.result.classes, classes)
    try:
        if not data:
            raise InputError("the data is no longer where evaluate read it")
        result, predictions = evaluate_version(files, data, settings)
    except InputError as error:
        return VersionEvaluation(BaselineResult(classes=files.result.classes, obstacle=str(error)), published)
    assert predictions
    if published and not (predictions.robust or settings.skip_attack):
        predictions = predictions.with_attack_outcomes_of(published)
    return VersionEvaluation(result, predictions.with_labels_of(published))
