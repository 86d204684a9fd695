"""Collects the selected model's prediction and confidence for each test image."""

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.evaluation.calibration import (
    CalibrationResult,
    apply_calibration,
    compute_reliability,
    convert_to_logits,
)
from trainyard.evaluation.evaluator import Evaluator
from trainyard.schemas.results.evaluation import (
    CalibrationMetrics,
    ConfusionCell,
    Misclassification,
    ReliabilityMetrics,
)
from trainyard.schemas.results.predictions import PROBABILITY_DIGITS, StoredPrediction

_MAX_MISCLASSIFICATIONS = 12
_THUMBNAIL_SIZE = 128


class _MisclassifiedImage(NamedTuple):
    confidence: float
    image_index: int
    image: Tensor


class PredictionCollector:
    """Evaluates `chunks` on construction, and keeps a few numbers per image.

    To bound the memory use, pixels are kept only for the most confident misclassifications.
    """

    def __init__(
        self, evaluator: Evaluator, chunks: Iterable[tuple[Tensor, Tensor]], calibration: CalibrationResult
    ) -> None:
        self.scale = calibration.scale
        self._calibration_image_count = calibration.image_count
        # One result of `_compute_confidences_and_losses` per batch.
        self._uncalibrated_batches: list[Tensor] = []
        self._calibrated_batches: list[Tensor] = []
        self._misclassified: list[_MisclassifiedImage] = []
        self._image_count = 0
        self.metrics = evaluator.evaluate_chunks(chunks, self._add_batch)

    def compute_calibration_metrics(self) -> CalibrationMetrics:
        is_correct = self.metrics.predicted == self.metrics.labels

        def compute_for_batches(batches: list[Tensor]) -> ReliabilityMetrics:
            confidences, losses = torch.cat(batches, 1)
            return compute_reliability(confidences, losses, is_correct)

        return CalibrationMetrics(
            temperature=self.scale.temperature,
            fitted_on=self._calibration_image_count,
            before=compute_for_batches(self._uncalibrated_batches),
            after=compute_for_batches(self._calibrated_batches),
        )

    def compute_confusion_cells(self, class_count: int) -> list[ConfusionCell]:
        """Return the nonzero cells of the confusion matrix."""
        labels = self.metrics.labels
        # NaN logits give no prediction. Assign the next class, so that the image counts as exactly one error.
        predicted = self.metrics.predicted.where(self.metrics.predicted >= 0, (labels + 1) % class_count)
        flat_indices, counts = (labels * class_count + predicted).unique(return_counts=True)
        return [
            (*divmod(flat_index, class_count), count)
            for flat_index, count in zip(flat_indices.tolist(), counts.tolist(), strict=True)
        ]

    def iter_predictions(self, dataset: PreparedDataset, image_names: list[str]) -> Iterator[StoredPrediction]:
        class_names = dataset.metadata.classes
        source_digests = dataset.read_digests("test")[:, 0]
        confidences = torch.cat(self._calibrated_batches, 1)[0].tolist()
        pairs = zip(self.metrics.labels.tolist(), self.metrics.predicted.tolist(), strict=True)
        for index, (label, predicted) in enumerate(pairs):
            yield StoredPrediction(
                file=image_names[index],
                label=class_names[predicted] if predicted >= 0 else "",
                probability=round(confidences[index], PROBABILITY_DIGITS),
                true_label=class_names[label],
                correct=predicted == label,
                digest=f"{source_digests[index]:016x}",
            )

    def iter_misclassifications(self, image_names: list[str]) -> Iterator[tuple[Misclassification, bytes]]:
        """Yield the most confident misclassifications in descending order, each with a PNG thumbnail."""
        for rank, (confidence, index, image) in enumerate(self._misclassified, 1):
            misclassification = Misclassification(
                file=image_names[index].encode(errors="backslashreplace").decode(),
                label=int(self.metrics.labels[index]),
                predicted=int(self.metrics.predicted[index]),
                probability=round(confidence, PROBABILITY_DIGITS),
                picture=f"mistakes/{rank:02}.png",
            )
            yield misclassification, _encode_thumbnail(image)

    def _add_batch(self, images: Tensor, labels: Tensor, outputs: Tensor) -> None:
        logits = convert_to_logits(outputs, self.scale)
        predicted = outputs.argmax(1)
        calibrated_logits = apply_calibration(logits, self.scale)
        self._uncalibrated_batches.append(_compute_confidences_and_losses(logits, predicted, labels))
        self._calibrated_batches.append(_compute_confidences_and_losses(calibrated_logits, predicted, labels))
        error_confidences = self._calibrated_batches[-1][0].where((predicted != labels).cpu(), 0)
        top_rows = error_confidences.argsort(descending=True, stable=True)[:_MAX_MISCLASSIFICATIONS].tolist()
        if error_rows := [row for row in top_rows if error_confidences[row]]:
            error_images = torch.stack([images[row] for row in error_rows]).cpu()  # one synchronization for all
            self._misclassified += [
                _MisclassifiedImage(float(error_confidences[row]), self._image_count + row, image.clone())
                for row, image in zip(error_rows, error_images, strict=True)
            ]
        self._misclassified.sort(key=lambda entry: -entry.confidence)
        del self._misclassified[_MAX_MISCLASSIFICATIONS:]
        self._image_count += len(labels)


def _compute_confidences_and_losses(logits: Tensor, predicted: Tensor, labels: Tensor) -> Tensor:
    """Return a [2, N] host tensor: the probability of the predicted class (0 for NaN logits), and the cross-entropy."""
    log_probabilities = logits.log_softmax(1)
    confidences = log_probabilities.gather(1, predicted[:, None])[:, 0].exp().nan_to_num(0)
    return torch.stack([confidences, -log_probabilities.gather(1, labels[:, None])[:, 0]]).cpu()


def _encode_thumbnail(image: Tensor) -> bytes:
    thumbnail = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    stream = io.BytesIO()
    thumbnail.save(stream, "PNG")
    return stream.getvalue()
