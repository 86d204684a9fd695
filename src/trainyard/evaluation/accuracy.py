"""Implements the evaluate step: evaluates the checkpoints of a run, or a single model, and selects one."""

import itertools
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.evaluation.calibration import MIN_CALIBRATION_IMAGES
from trainyard.evaluation.data_leakage import exclude_training_images
from trainyard.evaluation.predictions import PredictionCollector
from trainyard.evaluation.sweep import CheckpointStream, CheckpointSweep, detect_catastrophic_overfitting
from trainyard.models.checkpoints.layout import EVENT_FILES, RUN_IDENTITY_FILE, resolve_run_link
from trainyard.models.checkpoints.reader import RunReader
from trainyard.models.checkpoints.serialization import Checkpoint, CheckpointMetadata
from trainyard.models.loading.loaded_model import LoadedModel
from trainyard.models.loading.loader import load_model, restore_model
from trainyard.runtime.progress import track_progress
from trainyard.runtime.tensorboard_events import encode_events
from trainyard.schemas.results.evaluation import (
    MISCLASSIFICATION_FILE_PATTERN,
    CheckpointMetrics,
    EvaluateResult,
    Misclassification,
    build_confusion_matrix,
)
from trainyard.schemas.results.model import MODEL_FILE
from trainyard.schemas.results.predictions import PREDICTIONS_FILE, encode_stored_predictions
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.settings.model_steps import EvaluateSettings
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import RESULT_FILE
from trainyard.storage.path import StoragePath
from trainyard.storage.uri import RedactedUri
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)

_UNCALIBRATED_WARNING = (
    f"The probabilities are not calibrated, because that needs {MIN_CALIBRATION_IMAGES} validation images that the "
    "model was not trained on."
)

#: Each checkpoint to evaluate, with the number of checkpoints that are known to follow it.
Candidates = Iterable[tuple[Checkpoint, int]]


def evaluate_accuracy(
    data_directory: StoragePath, model_reference: str, output_directory: StoragePath, settings: EvaluateSettings
) -> EvaluateResult:
    """Evaluate the run or the model at `model_reference`, and write the selected model with its test predictions."""
    file_patterns = [MODEL_FILE, PREDICTIONS_FILE, MISCLASSIFICATION_FILE_PATTERN, EVENT_FILES.glob_pattern]
    with ArtifactWriter(output_directory, "evaluate", file_patterns) as output:
        dataset = PreparedDataset(data_directory)
        stream = _open_checkpoint_stream(model_reference, settings)
        model, candidates = _load_model_and_candidates(model_reference, stream, settings, dataset.metadata)
        held_out = exclude_training_images(dataset, settings, model)
        sweep = CheckpointSweep(model, held_out, settings)
        latest_metadata = _evaluate_candidates(candidates, sweep, output, follow=settings.follow)

        selected = sweep.selected_checkpoint
        if stream:
            selected = selected.with_metadata(unfinished=stream.unfinished_reason)
        model = replace(model, checkpoint=selected).with_dataset_preprocessing(dataset.metadata)
        predictions = sweep.collect_predictions()
        warnings = [
            *model.warnings,
            *held_out.warnings,
            *(stream.warnings if stream else []),
            *detect_catastrophic_overfitting(sweep.checkpoint_metrics),
        ]
        if not predictions.scale.fitted:
            warnings.append(_UNCALIBRATED_WARNING)
        for warning in warnings:
            log.warning("%s", warning)

        misclassifications = _write_predictions(predictions, held_out.dataset, output)
        model = _write_model(model, predictions, output)

        class_names = dataset.metadata.classes
        confusion_cells = predictions.compute_confusion_cells(len(class_names))
        use_tta = (latest_metadata.recipe or {}).get("tta") if settings.tta is None else settings.tta
        return output.commit(
            EvaluateResult(
                settings=settings.model_dump(),
                inputs={"data": dataset.metadata.data_info.digest, **model.identity.input_digests},
                model=model.info,
                title=latest_metadata.title,
                data=dataset.metadata.data_info,
                data_location=str(data_directory),
                data_sources=_list_redacted_sources(dataset.metadata),
                data_splits=dataset.metadata.splits,
                run=_resolve_reference(model_reference),
                preprocessing=dataset.metadata.preprocessing,
                classes=class_names,
                placeholder_classes=_list_placeholder_classes(dataset.metadata),
                count=predictions.metrics.image_count,
                left_out=held_out.excluded_count,
                top_k=sweep.top_k,
                checkpoints=sweep.checkpoint_metrics,
                selected_step=selected.metadata.step,
                selected_by=sweep.selection_criterion,
                accuracy=predictions.metrics.accuracy,
                tta_accuracy=sweep.compute_tta_accuracy() if use_tta else None,
                confusion=build_confusion_matrix(confusion_cells, len(class_names)),
                confusion_cells=confusion_cells,
                calibration=predictions.compute_calibration_metrics(),
                mistakes=misclassifications,
                recipe=latest_metadata.recipe,
                history=latest_metadata.history,
                warnings=warnings,
            )
        )


def _open_checkpoint_stream(model_reference: str, settings: EvaluateSettings) -> CheckpointStream | None:
    """Return None for a single model, which includes a run that was stopped before its first checkpoint."""
    if not is_custom_reference(model_reference):
        path = resolve_run_link(parse_storage_path(model_reference))
        is_run = (path / RUN_IDENTITY_FILE).exists()
        if is_run and (settings.follow or RunReader(path).steps):
            return CheckpointStream(path, settings)
        if settings.follow and not path.exists() and not (path / RESULT_FILE).exists():  # the run has not started yet
            return CheckpointStream(path, settings)
    if settings.follow or settings.checkpoints not in ("all", "latest"):
        setting = "follow" if settings.follow else f"checkpoints={settings.checkpoints}"
        raise InputError(f"{setting} is for a run with checkpoints, but {model_reference} is a single model")
    return None


def _load_model_and_candidates(
    model_reference: str, stream: CheckpointStream | None, settings: EvaluateSettings, data: PrepareResult
) -> tuple[LoadedModel, Candidates]:
    """Load the model from the first candidate, and check that it is compatible with `data`."""
    if not stream:
        model = load_model(model_reference, settings, data.image_shape, data.classes)
        model.validate_dataset(data)
        return model, [(model.checkpoint, 0)]
    candidates = iter(stream)
    if not (first_candidate := next(candidates, None)):
        raise InputError(" ".join([f"{model_reference} has no checkpoint to evaluate.", *stream.warnings]))
    model = restore_model(first_candidate[0], settings, model_reference)
    model.validate_dataset(data)
    return model, itertools.chain([first_candidate], candidates)


def _evaluate_candidates(
    candidates: Candidates, sweep: CheckpointSweep, output: ArtifactWriter, *, follow: bool
) -> CheckpointMetadata:
    """Add each candidate to `sweep`, and return the last one's metadata, which has the longest training history."""
    with track_progress("evaluate") as report_progress:
        for checkpoint, remaining_count in candidates:
            metrics = sweep.add_checkpoint(checkpoint, is_last=not (remaining_count or follow))
            latest_metadata = checkpoint.metadata
            evaluated_count = len(sweep.checkpoint_metrics)
            message = f"step {metrics.step}: test accuracy {metrics.test_accuracy:.2%}"
            report_progress(evaluated_count / (evaluated_count + remaining_count), message)
            if follow:
                log.info("%s", message)
                _write_tensorboard_events([metrics], sweep, output)
    if not follow:
        _write_tensorboard_events(sweep.checkpoint_metrics, sweep, output)
    return latest_metadata


def _write_tensorboard_events(
    new_metrics: list[CheckpointMetrics], sweep: CheckpointSweep, output: ArtifactWriter
) -> None:
    accuracy_by_step = {metrics.step: metrics.test_accuracy for metrics in sweep.checkpoint_metrics}

    def to_scalars(metrics: CheckpointMetrics) -> dict[str, float | None]:
        values = metrics.model_dump(exclude={"step", "best_step_so_far"})
        values["best_so_far"] = accuracy_by_step[metrics.best_step_so_far]
        return {f"sweep/{name}": value for name, value in values.items()}

    events = encode_events((metrics.step, to_scalars(metrics)) for metrics in new_metrics)
    output.write(EVENT_FILES.format_name(new_metrics[-1].step), events)


def _write_predictions(
    predictions: PredictionCollector, dataset: PreparedDataset, output: ArtifactWriter
) -> list[Misclassification]:
    """Write the predictions file and the thumbnails, and return the misclassifications that have a thumbnail."""
    image_names = dataset.read_image_names("test")
    output.write(PREDICTIONS_FILE, encode_stored_predictions(predictions.iter_predictions(dataset, image_names)))
    misclassifications = []
    for misclassification, thumbnail in predictions.iter_misclassifications(image_names):
        output.write(misclassification.picture, thumbnail)
        misclassifications.append(misclassification)
    return misclassifications


def _write_model(model: LoadedModel, predictions: PredictionCollector, output: ArtifactWriter) -> LoadedModel:
    """Add the test accuracy and calibration to `model`, write it without its training state, and return it."""
    checkpoint = model.checkpoint.with_metadata(
        test_accuracy=predictions.metrics.accuracy,
        test_images=predictions.metrics.image_count,
        temperature=predictions.scale.temperature if predictions.scale.fitted else None,
        logit_offsets=predictions.scale.logit_offsets,
        code=model.source_hashes,
    )
    output.write(MODEL_FILE, checkpoint.strip_training_state().to_bytes())
    return replace(model, checkpoint=checkpoint)


def _resolve_reference(model_reference: str) -> str:
    """Return the path that a run link points to, or a `package.module:function` reference unchanged."""
    if is_custom_reference(model_reference):
        return model_reference
    return str(resolve_run_link(parse_storage_path(model_reference)))


def _list_placeholder_classes(data: PrepareResult) -> list[str]:
    counts_by_class = zip(data.classes, *data.class_counts.values(), strict=True) if data.class_counts else ()
    return [name for name, *counts in counts_by_class if not any(counts)]


def _list_redacted_sources(data: PrepareResult) -> list[str]:
    """Return the parsable source URIs of `data` without credentials, which a format 1 result may contain."""
    sources = data.settings.get("source") or []
    redacted_sources = []
    for source in [sources] if isinstance(sources, str) else sources:
        with suppress(InputError):
            redacted_sources.append(str(RedactedUri.parse(source)))
    return redacted_sources
