"""The predict step: decodes image files as prepare does, and returns the class and probability of each."""

import csv
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np

from trainyard.data.archive import ARCHIVE_NAME_PATTERN
from trainyard.data.file_tree import FileTree, read_with_size_limit
from trainyard.data.images.decoding import (
    IMAGE_NAME_PATTERN,
    MAX_IMAGE_BYTES,
    is_image,
    read_image_shape,
    translate_decode_errors,
)
from trainyard.data.images.preprocess import load_picture
from trainyard.errors import InputError
from trainyard.release.prediction.classifier import (
    THREAD_COUNT,
    ImageClassifier,
    load_onnx_classifier,
    select_batch_size,
)
from trainyard.release.serving.client import compute_probabilities
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.runtime.progress import track_progress
from trainyard.schemas.results.predictions import (
    PREDICTIONS_FILE,
    PROBABILITY_DIGITS,
    Prediction,
    PredictResult,
    decode_csv,
    encode_predict_csv,
)
from trainyard.schemas.results.prepare import Preprocessing
from trainyard.schemas.settings.model_steps import PredictSettings
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage import is_s3_uri, parse_storage_path
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import prefetch_files
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)

_MIN_REMOTE_THREAD_COUNT = 8
_UNCALIBRATED_WARNING = (
    "The probabilities are not calibrated. To calibrate them, run `trainyard evaluate` on data with a validation split."
)


def predict_images(
    model: str, input_paths: list[str], out: StoragePath | None, settings: PredictSettings
) -> PredictResult:
    """Classify the image files, directories and archives in `input_paths`.

    `out` is a CSV file, an output directory, or None to store nothing.
    """
    if not out:
        return _classify_images(model, input_paths, settings)
    if out.name.lower().endswith(".csv"):
        _validate_csv_overwrite(out)
        result = _classify_images(model, input_paths, settings)
        out.write(encode_predict_csv(result.predictions))
        return result
    with ArtifactWriter(out, "predict", [PREDICTIONS_FILE]) as writer:
        result = _classify_images(model, input_paths, settings)
        writer.write(PREDICTIONS_FILE, encode_predict_csv(result.predictions))
        return writer.commit(result)


def _validate_csv_overwrite(path: StoragePath) -> None:
    """Raise if `path` exists and predict did not write it.

    A single file has no result.json that records its writer, so it is recognized by a byte-identical round trip.
    """
    if not path.exists():
        return
    content = path.read()
    with suppress(ValueError, KeyError, TypeError, AttributeError, csv.Error):
        rows = (Prediction(row["file"], row["label"], float(row["probability"])) for row in decode_csv(content))
        if encode_predict_csv(rows) == content:
            return
    raise InputError(f"{path} exists and is not an unmodified predictions file; move it or choose another output")


def _classify_images(model: str, input_paths: list[str], settings: PredictSettings) -> PredictResult:
    loader = _ImageLoader(input_paths, skip_unreadable=settings.skip_unreadable)
    classifier = _load_classifier(model, settings, len(loader))
    calibration = classifier.calibration.model_dump()
    predictions: list[Prediction] = []

    with track_progress("predict") as report_progress:

        def record_predictions(logits: np.ndarray) -> None:
            with np.errstate(invalid="ignore"):
                probabilities = compute_probabilities(logits, calibration)
            for row, index in zip(probabilities, logits.argmax(1), strict=True):
                # A NaN or infinite logit makes the softmax NaN.
                label, confidence = ("", 0.0) if np.isnan(row[index]) else (classifier.classes[index], row[index])
                path = loader.loaded_paths[len(predictions)]
                predictions.append(Prediction(path, label, round(float(confidence), PROBABILITY_DIGITS)))
            report_progress(len(predictions) / len(loader), f"{len(predictions):,} images")

        classifier.run_batches(loader.load_batches(classifier.preprocessing), record_predictions)

    warnings = [*classifier.warnings, *([] if classifier.calibration.fitted else [_UNCALIBRATED_WARNING])]
    if loader.errors:
        warnings.append(f"Unreadable files skipped: {len(loader.errors):,}. First error: {loader.errors[0]}")
    for warning in warnings:
        log.warning("%s", warning)
    return PredictResult(
        settings=settings.model_dump(),
        inputs=classifier.metadata.identity.input_digests,
        model=classifier.metadata,
        warnings=warnings,
        temperature=classifier.calibration.temperature,
        unreadable=loader.errors,
        predictions=predictions,
    )


def _load_classifier(model: str, settings: PredictSettings, image_count: int) -> ImageClassifier:
    if not _needs_torch(settings) and (classifier := load_onnx_classifier(model)):
        return classifier
    with suspend_gc_for_imports():
        from trainyard.release.prediction.torch_classifier import load_torch_classifier

    return load_torch_classifier(model, settings, image_count)


def _needs_torch(settings: PredictSettings) -> bool:
    """Return whether `settings` requests a GPU or overrides a property of the model, which ONNX Runtime ignores.

    A `module:function` entry in `network` only permits that import, so it is not an override.
    """
    model_keys = settings.model_dump(exclude_defaults=True).keys() - {"network", "device", "skip_unreadable"}
    networks = [name for name in (settings.network or "").split(",") if name and not is_custom_reference(name)]
    return bool(model_keys or networks) or settings.device == "cuda"


class _ImageFile(NamedTuple):
    #: The path that the prediction is reported under, starting with the input path as the user gave it.
    display_path: str
    open: Callable[[], BinaryIO]


class _ImageLoader:
    """Lists and decodes images in the order of `input_paths`, and by name within a directory or an archive.

    Attributes:
        loaded_paths: The path of each image that `load_batches` has yielded so far.
        errors: The error message of each skipped file.
    """

    def __init__(self, input_paths: list[str], *, skip_unreadable: bool) -> None:
        self.loaded_paths: list[str] = []
        self.errors: list[str] = []
        self._skip_unreadable = skip_unreadable
        self._is_remote = any(map(is_s3_uri, input_paths))
        self._files = [file for input_path in input_paths for file in self._list_files(input_path)]

    def __len__(self) -> int:
        return len(self._files)

    def load_batches(self, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
        """Yield uint8 batches of shape (N, C, H, W). Background threads decode a few batches ahead."""
        batch_size = select_batch_size(preprocessing)
        thread_count = max(THREAD_COUNT, _MIN_REMOTE_THREAD_COUNT) if self._is_remote else THREAD_COUNT
        batches = [self._files[start : start + batch_size] for start in range(0, len(self), batch_size)]
        futures = prefetch_files(partial(_decode_files, preprocessing), batches, thread_count)
        for files, future in zip(batches, futures, strict=True):
            images = []
            for file, image_or_error in zip(files, future.result(), strict=True):
                if isinstance(image_or_error, InputError):
                    self._handle_error(str(image_or_error))
                else:
                    images.append(image_or_error)
                    self.loaded_paths.append(file.display_path)
            if images:
                yield np.stack(images)
        if not self.loaded_paths:
            raise InputError(f"no image could be read: {self.errors[0]}")

    def _list_files(self, input_path: str) -> list[_ImageFile]:
        location = parse_storage_path(input_path)
        # A file that is named explicitly is decoded regardless of its extension.
        if location.exists() and not ARCHIVE_NAME_PATTERN.fullmatch(location.name):
            return [_ImageFile(_escape_invalid_utf8(input_path), location.open)]
        tree = FileTree(location)
        for message in tree.errors:
            self._handle_error(message)
        if not (names := [name for name in tree.file_names if _is_image_file(tree, name)]):
            raise InputError(f"there is no image in {tree.source}")
        return [
            _ImageFile(_escape_invalid_utf8(f"{input_path.rstrip('/')}/{name}"), partial(tree.open_file, name))
            for name in names
        ]

    def _handle_error(self, message: str) -> None:
        if not self._skip_unreadable:
            raise InputError(f"{message}. --skip-unreadable continues without such images")
        self.errors.append(_escape_invalid_utf8(message))


def _is_image_file(tree: FileTree, name: str) -> bool:
    """Decide by the extension of `name`, or by the file's content if it has no extension."""
    if "." in name.rpartition("/")[2]:
        return bool(IMAGE_NAME_PATTERN.fullmatch(name))
    with tree.open_file(name) as stream:
        return is_image(stream)


def _escape_invalid_utf8(path: str) -> str:
    """Escape the bytes of `path` that are not UTF-8. The path is not normalized, so it still identifies the file."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _decode_files(preprocessing: Preprocessing, files: list[_ImageFile]) -> list[np.ndarray | InputError]:
    preprocessing_options = preprocessing.model_dump()
    results: list[np.ndarray | InputError] = []
    for file in files:
        try:
            with file.open() as stream:
                content = read_with_size_limit(stream, MAX_IMAGE_BYTES, file.display_path)
            with translate_decode_errors(file.display_path):
                read_image_shape(content)  # rejects an image with too many pixels before it is decoded
                results.append(load_picture(content, preprocessing_options))
        except InputError as error:
            results.append(error)
    return results
