"""Runs a published version on new test images as a server would: its exported model, with its own preprocessing."""

import math
import tempfile
from typing import Any, NamedTuple

import numpy as np

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.models.checkpoints.header import parse_metadata_values
from trainyard.models.checkpoints.training_hashes import match_training_hashes, read_training_hashes
from trainyard.release.prediction.classifier import ImageClassifier, load_onnx_classifier, select_batch_size
from trainyard.release.promotion.image_predictions import NO_CLASS, ImagePredictions
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.runtime.progress import track_progress
from trainyard.schemas.results.evaluation import AttackResult
from trainyard.schemas.results.model import MODEL_FILE, ONNX_FILE, PROGRAM_FILE
from trainyard.schemas.results.release import BaselineResult
from trainyard.schemas.settings.model_steps import AttackSettings, BaselineSettings, ModelSettings, PredictSettings
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader

#: Above this many test pixels, the chance of a GPU is worth the time that PyTorch takes to start.
_MAX_ONNX_PIXEL_COUNT = 2**28
_UNKNOWN_TRAINING_DATA_WARNING = (
    "Production has no complete record of its training images. If it was trained on some of these test images, "
    "its accuracy here is overstated."
)


class VersionEvaluation(NamedTuple):
    result: BaselineResult
    #: The class indices are those of the data, and not of the version.
    predictions: ImagePredictions | None


def evaluate_version(files: ArtifactReader[Any], data: StoragePath, settings: BaselineSettings) -> VersionEvaluation:
    """Classify the test images of `data` that the version in `files` was not trained on, and attack it on them.

    There is no attack if `settings.skip_attack` is set, or if the version has other classes than `data`.

    Raises:
        InputError: The version cannot be loaded, or the test images cannot be preprocessed for it.
    """
    dataset = PreparedDataset(data)
    classifier = _load_classifier(files, dataset, settings)
    version_classes = files.result.classes or classifier.classes
    with tempfile.TemporaryDirectory(prefix="trainyard-") as directory_name:
        directory = parse_storage_path(directory_name)
        if classifier.preprocessing != dataset.metadata.preprocessing:
            from trainyard.data.reprocessing import prepare_test_split

            prepare_test_split(data, classifier.preprocessing, directory / "data")
            data = directory / "data"
            dataset = PreparedDataset(data)
        training_hashes = read_training_hashes(files.location)
        held_out = dataset
        if training_hashes is not None:
            digests = dataset.read_digests("test")
            held_out = dataset.exclude_images(digests[match_training_hashes(digests, training_hashes)], "test")
        if not (image_count := held_out.metadata.splits["test"]):
            raise InputError("there is no test image that it was not trained on")

        class_indices = {name: index for index, name in enumerate(dataset.metadata.classes)}
        class_mapping = np.array([*(class_indices.get(name, NO_CLASS) for name in version_classes), NO_CLASS])
        predicted = class_mapping[_classify_test_images(classifier, held_out)]
        labels = held_out.read_labels("test")
        predictions = ImagePredictions.from_rows(held_out.read_digests("test")[:, 0], labels, predicted)
        attack = None
        if not settings.skip_attack and version_classes == dataset.metadata.classes:
            attack = _attack_version(files, data, settings, directory / "attack")
            predictions = predictions.with_attack_outcomes(attack)

    is_record_incomplete = training_hashes is None or _read_metadata_values(files).get("has_unrecorded_images")
    result = BaselineResult(
        classes=version_classes,
        accuracy=float((predicted == labels).mean()),
        count=image_count,
        left_out=dataset.metadata.splits["test"] - image_count,
        robustness=attack.result.results[-1] if attack else None,
        attacked=attack.result.count if attack else None,
        warnings=[_UNKNOWN_TRAINING_DATA_WARNING] if is_record_incomplete else [],
    )
    return VersionEvaluation(result, predictions)


def _load_classifier(
    files: ArtifactReader[Any], dataset: PreparedDataset, settings: BaselineSettings
) -> ImageClassifier:
    image_count = dataset.metadata.splits["test"]
    is_small = image_count * math.prod(dataset.metadata.image_shape[1:]) <= _MAX_ONNX_PIXEL_COUNT
    should_use_onnx = settings.device == "cpu" or (settings.device == "auto" and is_small)
    if should_use_onnx and (classifier := load_onnx_classifier(str(files.location))):
        return classifier
    with suspend_gc_for_imports():
        from trainyard.release.prediction.torch_classifier import load_torch_classifier

    return load_torch_classifier(_select_model_file(files), PredictSettings(device=settings.device), image_count)


def _read_metadata_values(files: ArtifactReader[Any]) -> dict[str, Any]:
    return parse_metadata_values(files.read(MODEL_FILE))


def _select_model_file(files: ArtifactReader[Any]) -> str:
    """Select an exported program for a custom network, whose source code may have changed since it was published."""
    network = _read_metadata_values(files).get("model", {}).get("network", "")
    for name in [PROGRAM_FILE, ONNX_FILE] if is_custom_reference(network) else [MODEL_FILE]:
        if name in files.result.files:
            return str(files.location / name)
    raise InputError(f"it needs the code in {network}, and was exported without a program")


def _classify_test_images(classifier: ImageClassifier, dataset: PreparedDataset) -> np.ndarray:
    """Return the index in the classifier's classes of each test image, or `NO_CLASS` if its logits contain NaN."""
    batch_size = select_batch_size(classifier.preprocessing)
    batches = (
        images[start : start + batch_size]
        for images, _ in dataset.iter_chunks("test")
        for start in range(0, len(images), batch_size)
    )
    predicted: list[int] = []
    with track_progress("baseline") as report_progress:

        def record_predictions(logits: np.ndarray) -> None:
            predicted.extend(np.where(np.isnan(logits).any(1), NO_CLASS, logits.argmax(1)).tolist())
            report_progress(len(predicted) / dataset.metadata.splits["test"], f"{len(predicted):,} images")

        classifier.run_batches(batches, record_predictions)
    return np.array(predicted)


def _attack_version(
    files: ArtifactReader[Any], data: StoragePath, settings: BaselineSettings, output_directory: StoragePath
) -> ArtifactReader[AttackResult]:
    with suspend_gc_for_imports():
        from trainyard.evaluation.robustness import evaluate_robustness

    attack_keys = AttackSettings.model_fields.keys() - ModelSettings.model_fields.keys()
    # Test images that production was trained on can only favor production, so an unknown training set is acceptable.
    attack_settings = AttackSettings.parse(settings.model_dump(include=attack_keys) | {"assume_unseen": True})
    result = evaluate_robustness(data, _select_model_file(files), output_directory, attack_settings)
    return ArtifactReader(output_directory, result)
