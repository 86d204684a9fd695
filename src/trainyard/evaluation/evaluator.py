"""Evaluates a model in low precision, and recomputes near ties so that the accuracy equals that of fp32."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainyard.models.architectures.adapters import get_max_image_area
from trainyard.runtime.device import exact_fp32
from trainyard.runtime.device_transfer import to_float_pixels
from trainyard.runtime.inference import ForwardFunction, OptimizedInferenceModel
from trainyard.runtime.out_of_memory import AdaptiveBatchSize
from trainyard.runtime.rng import fork_rng

#: Receives `(images, labels, logits)`.
BatchCallback = Callable[[Tensor, Tensor, Tensor], None]

# A CPU is fastest while the activations of a batch fit its cache.
_BATCH_PIXELS = {"cpu": 128 * 32 * 32, "cuda": 2560 * 32 * 32}
_MIN_BATCH_SIZE = 16  # Winograd convolution gives no speedup on smaller batches
# Logits are processed in slices, because those of a complete split need memory for images x classes values.
_MAX_LOGITS_PER_SLICE = 2**21
_MIN_SLICE_SIZE = 256

# The number of images that are always recomputed, to measure the rounding error.
_PROBE_IMAGE_COUNT = 64
_FP32_PROBE_IMAGE_COUNT = 8
# The assumed error of an optimized fp32 model, relative to the largest logit: about ten times the actual error.
_FP32_RELATIVE_ERROR = 1e-4
_ERROR_SAFETY_FACTOR = 2


@dataclass(frozen=True)
class EvaluationMetrics:
    image_count: int
    loss_sum: float
    correct_count: int
    top_k_correct_count: int
    labels: Tensor
    #: -1 where a logit is NaN. For a misclassified image, low precision and fp32 may predict different wrong classes.
    predicted: Tensor

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(
            image_count=sum(part.image_count for part in parts),
            loss_sum=sum(part.loss_sum for part in parts),
            correct_count=sum(part.correct_count for part in parts),
            top_k_correct_count=sum(part.top_k_correct_count for part in parts),
            labels=torch.cat([part.labels for part in parts]),
            predicted=torch.cat([part.predicted for part in parts]),
        )

    @property
    def loss(self) -> float:
        return self.loss_sum / self.image_count

    @property
    def accuracy(self) -> float:
        return self.correct_count / self.image_count

    @property
    def top_k_accuracy(self) -> float:
        return self.top_k_correct_count / self.image_count

    @property
    def balanced_accuracy(self) -> float:
        """The mean accuracy of the classes that have images."""
        image_counts = self.labels.bincount()
        correct_counts = self.labels.bincount((self.predicted == self.labels).double())
        return fmean((correct_counts / image_counts)[image_counts > 0].tolist())


class Evaluator:
    """Computes the loss and the accuracy of `model`, which must be an fp32 model in eval mode on `device`.

    If `dtype` is float32 and `optimize_model` is False, the model runs unmodified. Otherwise an optimized copy runs in
    `dtype`, and near ties are recomputed on the unmodified model. With both a low-precision `dtype` and
    `optimize_model`, near ties first go to an optimized fp32 copy.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        top_k: int = 1,
        *,
        optimize_model: bool = False,
    ) -> None:
        self._reference_model = model
        self._device = device
        self._dtype = dtype
        self._top_k = top_k
        self._uses_optimized_model = optimize_model or dtype != torch.float32
        self._batch_size: AdaptiveBatchSize | None = None
        self._optimized_model: OptimizedInferenceModel | None = None
        self._fp32_fallback = (
            Evaluator(model, device, torch.float32, top_k, optimize_model=True)
            if optimize_model and dtype != torch.float32
            else None
        )
        self._remaining_probe_count = 0
        self._max_error = 0.0

    @property
    def fp32_evaluator(self) -> "Evaluator":
        """An fp32 evaluator of the same model. This requires `optimize_model=True` or a float32 `dtype`."""
        return self._fp32_fallback or self

    def refresh_weights(self) -> None:
        """Update the optimized copies. Call this after the model's weights change."""
        if self._fp32_fallback:
            self._fp32_fallback.refresh_weights()
        if self._optimized_model and self._optimized_model.dtype == self._dtype:
            self._optimized_model.sync_weights()
        else:
            self._optimized_model = None  # the new weights may tolerate `dtype`, although the previous ones did not

    def __call__(self, images: Tensor, labels: Tensor) -> EvaluationMetrics:
        """Evaluate `images`, which are uint8, or floats in [0, 1]."""
        return self.evaluate_chunks([(images, labels)])

    @torch.no_grad()
    def evaluate_chunks(
        self, chunks: Iterable[tuple[Tensor, Tensor]], on_batch: BatchCallback | None = None
    ) -> EvaluationMetrics:
        """Evaluate `chunks` of `(images, labels)`.

        Each call measures the rounding error and seeds the generators again, so it is independent of earlier calls.
        """
        self._reset_error_estimate()
        slice_metrics = []
        slice_size = _MIN_SLICE_SIZE  # until the number of classes is known
        with fork_rng(device=self._device):
            for images, labels in chunks:
                while len(labels):
                    slice_images = images[:slice_size]
                    slice_labels = labels[:slice_size].to(self._device)
                    logits = self._compute_logits(slice_images, slice_labels)
                    slice_metrics.append(self._compute_metrics(logits, slice_labels))
                    if on_batch:
                        on_batch(slice_images, slice_labels, logits)
                    images, labels = images[slice_size:], labels[slice_size:]
                    slice_size = _MIN_SLICE_SIZE * max(1, _MAX_LOGITS_PER_SLICE // (_MIN_SLICE_SIZE * logits.shape[1]))
        return EvaluationMetrics.concatenate(slice_metrics)

    def _reset_error_estimate(self) -> None:
        self._remaining_probe_count = _FP32_PROBE_IMAGE_COUNT if self._dtype == torch.float32 else _PROBE_IMAGE_COUNT
        self._max_error = 0.0
        if self._fp32_fallback:
            self._fp32_fallback._reset_error_estimate()

    def _compute_logits(self, images: Tensor, labels: Tensor) -> Tensor:
        if not self._uses_optimized_model:
            return self._compute_reference_logits(images)
        if not self._optimized_model:
            sample = to_float_pixels(images[:_PROBE_IMAGE_COUNT].to(self._device))
            self._optimized_model = OptimizedInferenceModel(self._reference_model, self._dtype, sample)
        with exact_fp32() if self._dtype == torch.float32 else nullcontext():
            logits = self._run_in_batches(self._optimized_model, images)
        self._recompute_near_ties(logits, images, labels)
        return logits

    def _compute_reference_logits(self, images: Tensor) -> Tensor:
        with exact_fp32():
            return self._run_in_batches(self._reference_model, images)

    def _run_in_batches(self, model: ForwardFunction, images: Tensor) -> Tensor:
        def run_batch(rows: slice) -> Tensor:
            return model(to_float_pixels(images[rows].to(self._device))).float()

        if not self._batch_size:
            batch_size = _BATCH_PIXELS[self._device.type] // get_max_image_area(self._reference_model, images)
            self._batch_size = AdaptiveBatchSize(max(_MIN_BATCH_SIZE, batch_size))
        return torch.cat(self._batch_size.map_batches(run_batch, len(images)))

    def _recompute_near_ties(self, logits: Tensor, images: Tensor, labels: Tensor) -> None:
        """Overwrite the rows of `logits` in which rounding error could change the top-1 or the top-k result.

        A row is a near tie if its margin is within `_ERROR_SAFETY_FACTOR` times the largest observed error. Each
        recomputed row can increase that error, so the loop continues until no near tie remains.
        """
        top_logits = functional.pad(logits, (0, self._top_k + 1), value=-math.inf).topk(self._top_k + 1).values
        label_logits = logits.gather(1, labels[:, None])[:, 0]
        margins = torch.minimum(
            _compute_top_k_margin(label_logits, top_logits, 1),
            _compute_top_k_margin(label_logits, top_logits, self._top_k),
        ).nan_to_num(0, 0, 0)
        is_probe = torch.arange(len(logits), device=self._device) < self._remaining_probe_count
        self._remaining_probe_count = max(self._remaining_probe_count - len(logits), 0)
        if self._dtype == torch.float32:
            max_logit = float(logits.nan_to_num(0, 0, 0).abs().max())
            self._max_error = max(self._max_error, _FP32_RELATIVE_ERROR * max_logit)

        is_recomputed = torch.zeros_like(is_probe)
        while (is_pending := ~is_recomputed & (is_probe | (margins <= _ERROR_SAFETY_FACTOR * self._max_error))).any():
            pending_images = images[is_pending.to(images.device)]
            if self._fp32_fallback:
                fp32_logits = self._fp32_fallback._compute_logits(pending_images, labels[is_pending])
            else:
                fp32_logits = self._compute_reference_logits(pending_images)
            errors = logits[is_pending] - fp32_logits
            max_margin_error = float((errors.amax(1) - errors.amin(1)).nan_to_num(math.inf).max())
            self._max_error = max(self._max_error, max_margin_error)
            logits[is_pending] = fp32_logits
            is_recomputed |= is_pending

    def _compute_metrics(self, logits: Tensor, labels: Tensor) -> EvaluationMetrics:
        predicted = logits.argmax(1).where(~logits.isnan().any(1), -1)
        # The negated comparison ranks ties and NaN above the label.
        label_ranks = (~(logits < logits.gather(1, labels[:, None]))).sum(1) - 1
        is_correct = predicted == labels
        return EvaluationMetrics(
            image_count=len(labels),
            loss_sum=float(functional.cross_entropy(logits, labels, reduction="none").double().sum()),
            correct_count=int(is_correct.sum()),
            top_k_correct_count=int((is_correct | ((label_ranks < self._top_k) & (predicted >= 0))).sum()),
            labels=labels.cpu(),
            predicted=predicted.cpu(),
        )


def _compute_top_k_margin(label_logits: Tensor, top_logits: Tensor, k: int) -> Tensor:
    """Return how much each label's logit must change to enter or leave the top `k` of the sorted `top_logits`."""
    is_in_top_k = label_logits >= top_logits[:, k - 1]
    return torch.where(is_in_top_k, label_logits - top_logits[:, k], top_logits[:, k - 1] - label_logits)


class TtaWrapper(nn.Module):
    """Test-time augmentation over six views: the image and two one-pixel diagonal shifts, each with its mirror image.

    A shifted view has half the weight of an unshifted view.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        padded = functional.pad(pixels, (1, 1, 1, 1), "reflect")
        views = [(pixels, 1 / 4), (padded[..., :-2, :-2], 1 / 8), (padded[..., 2:, 2:], 1 / 8)]
        return torch.stack([weight * (self.model(view) + self.model(view.flip(-1))) for view, weight in views]).sum(0)
