"""Calibrates a model's probabilities with a temperature and logit offsets, and measures the calibration error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.evaluation import ReliabilityBin, ReliabilityMetrics
from trainyard.schemas.settings.recipe import Recipe

MIN_CALIBRATION_IMAGES = 4
# These limits bound the memory use. Fitting two parameters needs no more data.
_MAX_CALIBRATION_IMAGES = 10_000
_MAX_STORED_LOGITS = 2**24
_MAX_ABS_LOG_TEMPERATURE = math.log(1000)
_TEMPERATURE_BISECTION_STEPS = 16
_OFFSET_SCALE_BISECTION_STEPS = 7
_MAX_OFFSET_SCALE = 2
_OFFSET_SCALE_PRIOR_STD = 0.5
_OFFSET_DIGITS = 3
_RELIABILITY_BIN_COUNT = 10
_MIN_PROBABILITY = 1e-30


class CalibrationResult(NamedTuple):
    scale: TemperatureScaling
    #: The number of images that the temperature was fitted on, or 0 if it was not fitted.
    image_count: int


def convert_to_logits(outputs: Tensor, scale: TemperatureScaling) -> Tensor:
    """Return the logarithm of `outputs` if `scale` marks them as probabilities, and otherwise `outputs`."""
    return outputs.clamp(min=_MIN_PROBABILITY).log() if scale.scores_are_probabilities else outputs


def apply_calibration(logits: Tensor, scale: TemperatureScaling) -> Tensor:
    """Return the logits whose softmax is calibrated. Their argmax is not necessarily the predicted class."""
    if scale.logit_offsets:
        logits = logits + logits.new_tensor(scale.logit_offsets)
    return logits / scale.temperature


def compute_logit_adjustment(class_sizes: np.ndarray) -> Tensor:
    """Return each class's log frequency, which a loss adds to the logits so that the network does not learn it.

    See Menon et al., arXiv 2007.07314.
    """
    return torch.from_numpy(np.log(class_sizes.clip(min=1) / class_sizes.max())).float()


def compute_prior_offsets(recipe: Recipe, dataset: PreparedDataset) -> list[float]:
    """Return the logit offsets that undo the `balance` and `class_weights` of `recipe`, or [] if none are needed.

    With any `balance`, the network learns the posterior under a uniform class prior instead of that of `dataset`.
    """
    classes = dataset.metadata.classes
    offsets = -torch.tensor([recipe.class_weights.get(name, 1.0) for name in classes]).log()
    if recipe.has_class_balancing and len(labels := dataset.read_labels("train", "validation")):
        offsets += compute_logit_adjustment(np.bincount(labels, minlength=len(classes)))
    return _round_offsets(offsets)


def _round_offsets(offsets: Tensor) -> list[float]:
    rounded = [round(offset, _OFFSET_DIGITS) for offset in (offsets - offsets.max()).tolist()]
    return rounded if any(rounded) else []


class TemperatureCalibrator:
    """Collects a model's outputs on the first validation images, and fits the calibration to them."""

    def __init__(self, class_count: int) -> None:
        #: The number of additional images that `add_batch` will store.
        self.remaining_capacity = min(_MAX_CALIBRATION_IMAGES, _MAX_STORED_LOGITS // class_count)
        self._outputs: list[Tensor] = []
        self._labels: list[Tensor] = []

    @property
    def is_empty(self) -> bool:
        return not self._labels

    def add_batch(self, _images: Tensor, labels: Tensor, outputs: Tensor) -> None:
        """Store a batch, up to `remaining_capacity`. The signature is that of an `Evaluator` batch callback."""
        if self.remaining_capacity:
            self._outputs.append(outputs[: self.remaining_capacity])
            self._labels.append(labels[: self.remaining_capacity])
            self.remaining_capacity -= len(self._labels[-1])

    def fit(self, initial_scale: TemperatureScaling, *, may_overlap_training_data: bool) -> CalibrationResult:
        """Fit the temperature, and a common factor of the logit offsets of `initial_scale`.

        Return `initial_scale` if fewer than `MIN_CALIBRATION_IMAGES` have finite logits. If
        `may_overlap_training_data`, the temperature can only increase and the offsets are kept, because training
        images can show that a model is overconfident but not that it is underconfident.
        """
        batches = []
        for outputs, labels in zip(self._outputs, self._labels, strict=True):
            logits = convert_to_logits(outputs.cpu(), initial_scale)
            is_finite = logits.isfinite().all(1)
            batches.append((logits[is_finite], labels.cpu()[is_finite]))
        image_count = sum(len(labels) for _, labels in batches)
        if image_count < MIN_CALIBRATION_IMAGES:
            return CalibrationResult(initial_scale, 0)
        offsets = torch.tensor(initial_scale.logit_offsets or [0.0])
        if offsets.any() and not may_overlap_training_data:
            offsets *= _fit_offset_scale(batches, offsets)
        temperature = fit_temperature([(logits + offsets, labels) for logits, labels in batches])
        if may_overlap_training_data:
            temperature = max(temperature, initial_scale.temperature)
        changes = {"temperature": temperature, "logit_offsets": _round_offsets(offsets), "fitted": True}
        return CalibrationResult(initial_scale.model_copy(update=changes), image_count)


def _fit_offset_scale(batches: list[tuple[Tensor, Tensor]], offsets: Tensor) -> float:
    """Return the most probable factor of `offsets`, with a normal prior around 1 and the temperature fitted jointly.

    The factor is below 1 if the network fits its training images regardless of their weights, or if the validation
    images are more balanced than the training images.
    """
    label_logit_sum = sum(_sum_label_logits(logits, labels) for logits, labels in batches)
    label_offset_sum = sum(float(offsets[labels].sum()) for _, labels in batches)

    def compute_derivative(factor: float) -> float:
        logit_batches = [logits + factor * offsets for logits, _ in batches]
        temperature = _solve_temperature(logit_batches, label_logit_sum + factor * label_offset_sum)
        expected_sum = sum(float(((logits / temperature).softmax(1) @ offsets).sum()) for logits in logit_batches)
        return (expected_sum - label_offset_sum) / temperature + (factor - 1) / _OFFSET_SCALE_PRIOR_STD**2

    return _find_minimum(compute_derivative, 0, _MAX_OFFSET_SCALE, _OFFSET_SCALE_BISECTION_STEPS)


def fit_temperature(batches: list[tuple[Tensor, Tensor]]) -> float:
    """Return the most probable temperature for `batches` of `(logits, labels)`, to three significant digits.

    Without any misclassified image, the maximum-likelihood temperature is 0, which makes every prediction certain. A
    temperature below 1 is therefore fitted as if there were one additional error, as in Laplace's rule of succession.
    """
    logit_batches = [logits for logits, _ in batches]
    image_count = sum(map(len, logit_batches))
    label_logit_sum = 0.0
    competing_logit_sum = 0.0
    for logits, labels in batches:
        label_logit_sum += _sum_label_logits(logits, labels)
        competing_logit_sum += float(logits.scatter(1, labels[:, None], -math.inf).amax(1).double().sum())
    temperature = _solve_temperature(logit_batches, label_logit_sum)
    if temperature < 1:
        smoothed_sum = label_logit_sum + (competing_logit_sum - label_logit_sum) / (image_count + 2)
        temperature = max(temperature, min(_solve_temperature(logit_batches, smoothed_sum), 1))
    return float(f"{temperature:.3g}")


def _sum_label_logits(logits: Tensor, labels: Tensor) -> float:
    return float(logits.gather(1, labels[:, None]).double().sum())


def _solve_temperature(logit_batches: list[Tensor], label_logit_sum: float) -> float:
    """Minimize the cross-entropy. A standard normal prior on log(temperature) regularizes small samples."""

    def compute_derivative(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        expected_logit_sum = sum(
            float(((logits / temperature).softmax(1) * logits).sum(1).double().sum()) for logits in logit_batches
        )
        return (label_logit_sum - expected_logit_sum) / temperature + log_temperature

    bound = _MAX_ABS_LOG_TEMPERATURE
    return math.exp(_find_minimum(compute_derivative, -bound, bound, _TEMPERATURE_BISECTION_STEPS))


def _find_minimum(compute_derivative: Callable[[float], float], low: float, high: float, step_count: int) -> float:
    """Return the minimizer of a unimodal function between `low` and `high`, by bisection on its derivative."""
    for _ in range(step_count):
        middle = (low + high) / 2
        low, high = (low, middle) if compute_derivative(middle) > 0 else (middle, high)
    return (low + high) / 2


def compute_reliability(probabilities: Tensor, losses: Tensor, correct: Tensor) -> ReliabilityMetrics:
    """Compute the reliability diagram and the expected calibration error.

    Each argument has one value per image. `probabilities` holds the probability of the predicted class.
    """
    bin_indices = ((probabilities * _RELIABILITY_BIN_COUNT).ceil().long() - 1).clamp(0, _RELIABILITY_BIN_COUNT - 1)
    bins = []
    for index in torch.unique(bin_indices).tolist():
        is_in_bin = bin_indices == index
        bins.append(
            ReliabilityBin(
                low=index / _RELIABILITY_BIN_COUNT,
                high=(index + 1) / _RELIABILITY_BIN_COUNT,
                count=int(is_in_bin.sum()),
                probability=float(probabilities[is_in_bin].double().mean()),
                accuracy=float(correct[is_in_bin].double().mean()),
            )
        )
    error = sum(entry.count * abs(entry.probability - entry.accuracy) for entry in bins) / len(probabilities)
    return ReliabilityMetrics(error=error, loss=float(losses.double().mean()), bins=bins)
