"""The interface through which predict runs a model, and its implementation for exports on ONNX Runtime."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.model import (
    CALIBRATION_FILE,
    CLASSES_FILE,
    ONNX_FILE,
    PREPROCESSING_FILE,
    ModelMetadata,
    ModelResult,
)
from trainyard.schemas.results.prepare import Preprocessing
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import RESULT_FILE, BaseResult
from trainyard.storage.model_repository import resolve_current_version
from trainyard.storage.reader import ArtifactReader

THREAD_COUNT = min(os.cpu_count() or 1, 8)
#: A CPU is fastest while the activations of a batch fit in its cache.
_PIXELS_PER_BATCH = 2**16
#: Applies to small images too, because a model may return thousands of logits for each.
_MAX_BATCH_SIZE = 64

LogitsCallback = Callable[[np.ndarray], None]


@dataclass(frozen=True)
class ImageClassifier:
    #: Takes batches of uint8 images of shape (N, C, H, W), and passes their logits to the callback, in order.
    run_batches: Callable[[Iterable[np.ndarray], LogitsCallback], None]
    classes: list[str]
    preprocessing: Preprocessing
    calibration: TemperatureScaling
    metadata: ModelMetadata
    warnings: list[str]


def select_batch_size(preprocessing: Preprocessing) -> int:
    """Return the number of images to pass to a classifier at once."""
    return min(max(1, _PIXELS_PER_BATCH // (preprocessing.height * preprocessing.width)), _MAX_BATCH_SIZE)


def load_onnx_classifier(reference: str) -> ImageClassifier | None:
    """Load an export or a published location into ONNX Runtime, which starts much faster than PyTorch.

    Return None if `reference` is any other kind of model, or lacks the ONNX file or the calibration.
    """
    if is_custom_reference(reference) or (location := parse_storage_path(reference)).exists():
        return None
    directory = resolve_current_version(location)
    if not (directory / RESULT_FILE).exists():
        return None
    export = ArtifactReader.open(directory, BaseResult)
    if not {ONNX_FILE, CALIBRATION_FILE} <= export.result.files.keys():
        return None
    from trainyard.models.loading.onnx_session import create_onnx_session

    result = ModelResult.parse_document((directory / RESULT_FILE).read(), directory)
    session = create_onnx_session(export.read(ONNX_FILE), THREAD_COUNT)

    def run_batches(batches: Iterable[np.ndarray], on_logits: LogitsCallback) -> None:
        for images in batches:
            on_logits(session.run(["scores"], {"pixels": images.astype(np.float32) / 255})[0])

    return ImageClassifier(
        run_batches=run_batches,
        classes=json.loads(export.read(CLASSES_FILE)),
        preprocessing=Preprocessing.model_validate_json(export.read(PREPROCESSING_FILE)),
        calibration=TemperatureScaling.model_validate_json(export.read(CALIBRATION_FILE)),
        metadata=result.model_metadata,
        warnings=result.warnings,
    )
