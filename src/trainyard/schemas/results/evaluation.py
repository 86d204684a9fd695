"""Results of the evaluate, attack and compare steps."""

from bisect import bisect_right
from collections.abc import Iterable
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field

from trainyard.schemas.results.model import ModelResult
from trainyard.schemas.results.prepare import DataInfo, Preprocessing
from trainyard.schemas.results.training import SelectionCriterion, TrainingHistory
from trainyard.storage.documents import BaseResult, FrozenModel

MISCLASSIFICATION_FILE_PATTERN = "mistakes/[0-9][0-9].png"
ADVERSARIAL_FILE = "adversarial.safetensors"
EXAMPLES_FILE = "examples.safetensors"
OUTCOMES_FILE = "outcomes.safetensors"

#: The maximum class count for which a result holds the dense confusion matrix, whose size is quadratic in that count.
MAX_DENSE_CLASSES = 300

#: The true class index, the predicted class index, and the number of images.
ConfusionCell = tuple[int, int, int]
#: `unresolved` means that the attack could not bypass the gradient masking, so robust accuracy may be overestimated.
MaskingStatus = Literal["none", "overcome", "unresolved"]


class CheckpointMetrics(FrozenModel):
    """The test and validation metrics of one checkpoint."""

    step: int
    test_loss: float
    test_accuracy: float
    test_top_k_accuracy: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    balanced_validation_accuracy: float | None = None
    robust_validation_accuracy: float | None = None
    best_step_so_far: int = 0


class ReliabilityBin(FrozenModel):
    """The test images whose prediction has a confidence in the interval (`low`, `high`]."""

    low: float
    high: float
    count: int
    probability: float
    """Mean confidence of the predictions."""
    accuracy: float


class ReliabilityMetrics(FrozenModel):
    """How well confidence matches accuracy on the test images."""

    error: float
    """Expected calibration error: the count-weighted mean of each bin's gap between confidence and accuracy."""
    loss: float
    bins: list[ReliabilityBin]
    """The non-empty bins, out of ten."""


class CalibrationMetrics(FrozenModel):
    """The effect of temperature scaling."""

    temperature: float
    """1 if no temperature was ever fitted."""
    fitted_on: int
    """Number of validation images in the fit. If 0, `temperature` is the value that the model already had."""
    before: ReliabilityMetrics
    """At temperature 1, and without logit offsets."""
    after: ReliabilityMetrics


class Misclassification(FrozenModel):
    """A misclassified test image."""

    file: str
    label: int
    """Index of the true class."""
    predicted: int
    probability: float
    picture: str
    """Path of a PNG thumbnail among the result's files."""


class ClassCounts(NamedTuple):
    """Per-class counts of true labels, predictions and correct predictions."""

    images: list[int]
    predicted: list[int]
    correct: list[int]

    @classmethod
    def from_confusion_cells(cls, cells: Iterable[ConfusionCell], class_count: int) -> Self:
        counts = cls([0] * class_count, [0] * class_count, [0] * class_count)
        for label, predicted, count in cells:
            counts.images[label] += count
            counts.predicted[predicted] += count
            counts.correct[label] += count if predicted == label else 0
        return counts

    @property
    def recall(self) -> list[float | None]:
        """Per-class recall, or None for a class without images."""
        return _divide_counts(self.correct, self.images)

    @property
    def precision(self) -> list[float | None]:
        """Per-class precision, or None for a class that was never predicted."""
        return _divide_counts(self.correct, self.predicted)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return fmean(recall for recall in self.recall if recall is not None)


def _divide_counts(counts: list[int], totals: list[int]) -> list[float | None]:
    return [count / total if total else None for count, total in zip(counts, totals, strict=True)]


def build_confusion_matrix(cells: Iterable[ConfusionCell], class_count: int) -> list[list[int]] | None:
    """Return the dense matrix with one row per true class, or None if `class_count` exceeds `MAX_DENSE_CLASSES`."""
    if class_count > MAX_DENSE_CLASSES:
        return None
    rows = [[0] * class_count for _ in range(class_count)]
    for label, predicted, count in cells:
        rows[label][predicted] = count
    return rows


def _count_classes(fields: dict[str, Any]) -> ClassCounts:
    return ClassCounts.from_confusion_cells(fields["confusion_cells"], len(fields["classes"]))


class EvaluateResult(ModelResult):
    """The metrics of each evaluated checkpoint, and a detailed test evaluation of the selected one."""

    kind: Literal["evaluate"] = "evaluate"
    title: str
    run: str | None = None
    """Location of the evaluated run or model."""
    data: DataInfo
    data_location: str | None = None
    data_sources: list[str] = Field(default_factory=list)
    """The sources of the data, with credentials and signatures redacted."""
    data_splits: dict[str, int] = Field(default_factory=dict)
    """Number of images in each prepared split, before any exclusion."""
    preprocessing: Preprocessing | None = None
    classes: list[str]
    placeholder_classes: list[str] = Field(default_factory=list)
    """The classes without an image in any split, such as class 0 of data that is numbered from 1."""
    count: int
    """Number of evaluated test images."""
    left_out: int = 0
    """Number of test images that were excluded because the model was trained on them."""
    top_k: int
    checkpoints: list[CheckpointMetrics]
    selected_step: int
    selected_by: SelectionCriterion
    accuracy: float
    tta_accuracy: float | None
    confusion: list[list[int]] | None
    """One row per true class. None with more than `MAX_DENSE_CLASSES` classes."""
    confusion_cells: list[ConfusionCell]
    """The nonzero cells of the confusion matrix."""
    balanced_accuracy: float = Field(default_factory=lambda fields: _count_classes(fields).balanced_accuracy)
    class_accuracy: list[float | None] = Field(default_factory=lambda fields: _count_classes(fields).recall)
    class_precision: list[float | None] = Field(default_factory=lambda fields: _count_classes(fields).precision)
    calibration: CalibrationMetrics | None = None
    mistakes: list[Misclassification] = Field(default_factory=list)
    """The most confident misclassifications, in descending order of confidence."""
    recipe: dict[str, Any] | None
    history: TrainingHistory | None

    @property
    def class_counts(self) -> ClassCounts:
        return ClassCounts.from_confusion_cells(self.confusion_cells, len(self.classes))


class RobustnessMetrics(FrozenModel):
    """Robust accuracy under one attack at one epsilon."""

    attack: str
    norm: Literal["linf", "l2"]
    epsilon: float
    robust_correct: int
    robust_accuracy: float
    interval: tuple[float, float]
    """The 95% confidence interval of `robust_accuracy`."""
    class_correct: list[int]


class RobustnessCurve(FrozenModel):
    """Robust accuracy as a step function of epsilon, which agrees with every entry of `AttackResult.results`."""

    norm: Literal["linf", "l2"]
    epsilons: list[float]
    """Ascending from 0."""
    accuracies: list[float]
    """Each accuracy holds from its epsilon up to the next. The first is the clean accuracy."""
    median: float | None
    """The median minimum perturbation norm of the correctly classified images, or None if the search found none."""
    searched: int
    """Number of images in the minimum-norm search. If it is below `AttackResult.count`, the curve between the
    attacked epsilons is an estimate."""

    def get_accuracy_at(self, epsilon: float) -> float:
        return self.accuracies[bisect_right(self.epsilons, epsilon) - 1]


class AttackResult(ModelResult):
    """The robust accuracy of a model at each epsilon."""

    kind: Literal["attack"] = "attack"
    classes: list[str]
    count: int
    """Number of attacked test images."""
    left_out: int = 0
    """Number of test images that were excluded because the model was trained on them."""
    sampled_from: int | None = None
    """Number of test images that the attacked images were randomly sampled from. None without random sampling."""
    class_counts: list[int]
    clean_correct: int
    results: list[RobustnessMetrics]
    curve: RobustnessCurve | None = None
    """Computed only by the `auto` attack, for a model that has gradients."""
    masking: MaskingStatus | None = None
    """None for a replay, or if the stored result does not record it."""
    forward_passes: int
    backward_passes: int


class ComparedModel(FrozenModel):
    """The metrics of one model in a comparison."""

    title: str
    differences: dict[str, Any] = Field(default_factory=dict)
    """This model's values of the recipe keys that differ among the compared models."""
    accuracy: float
    robustness: RobustnessMetrics
    count: int | None = None
    """Number of images that `accuracy` was measured on."""
    attacked: int | None = None
    """Number of images that `robustness` was measured on."""
    parameters: int
    training_seconds: float | None
    warnings: list[str]


class CompareResult(BaseResult):
    """A comparison of several models on one dataset."""

    kind: Literal["compare"] = "compare"
    data: DataInfo
    contenders: list[ComparedModel]
    transfer: list[list[float]]
    """`transfer[i][j]` is the accuracy of model j on the adversarial examples of model i."""
    left_out: int = 0
    """Number of test images that `transfer` excludes because at least one model was trained on them."""
