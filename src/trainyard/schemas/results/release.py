"""Results of the baseline and report steps.

The production model is the current version at a published location. The candidate is the model that may replace it.
"""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import Field

from trainyard.schemas.results.evaluation import RobustnessMetrics
from trainyard.schemas.results.model import ModelIdentity, ModelResult
from trainyard.schemas.results.prepare import DataInfo
from trainyard.schemas.settings.model_steps import PromotionPolicy
from trainyard.storage.documents import BaseResult, FrozenModel

REPORT_FILE = "report.html"
IMAGE_PREDICTIONS_FILE = "answers.safetensors"
BEST_VERSION_PREDICTIONS_FILE = "best-answers.safetensors"

# Values of `ThresholdCheck.name`.
ACCURACY = "accuracy"
BALANCED_ACCURACY = "balanced accuracy"
ROBUST_ACCURACY = "robust accuracy"


def get_utc_now() -> datetime:
    """Return the current UTC time, truncated to whole seconds."""
    return datetime.now(UTC).replace(microsecond=0)


class ProductionModel(FrozenModel):
    """The model that was current at a published location."""

    location: str
    version: int | None
    """None at an unversioned location."""
    date: datetime | None
    identity: ModelIdentity
    is_servable: bool = True
    hold: str | None = None
    """A description of the rollback that keeps this version current until a person releases it."""
    rolled_back: dict[int, ModelIdentity] = Field(default_factory=dict)
    """The model of each version that has been rolled back."""

    @property
    def title(self) -> str:
        """The name of the model in messages and reports."""
        return f"version {self.version}" if self.version else "the published model"


class PairedResult(FrozenModel):
    """A metric of the candidate and of an earlier version on the same images: overall, per class or under attack."""

    name: str
    count: int
    kept: int
    """Number of images that both models classify correctly."""
    lost: int
    """Number of images that only the earlier version classifies correctly."""
    gained: int
    """Number of images that only the candidate classifies correctly."""
    production: float = Field(default_factory=lambda fields: (fields["kept"] + fields["lost"]) / fields["count"])
    """The earlier version's accuracy, or for a class its F1 score."""
    candidate: float = Field(default_factory=lambda fields: (fields["kept"] + fields["gained"]) / fields["count"])
    interval: tuple[float, float] | None = None
    """The 95% interval of `candidate - production`, corrected for the number of classes or epsilons."""
    chance: float | None = None
    """The p-value that a format 2 result has instead of `interval`."""
    worse: bool
    """Whether the candidate is proven to be worse by more than the margin."""
    better: bool
    """Whether the whole of `interval` is positive."""

    @property
    def loss(self) -> float:
        """`production - candidate`, rounded so that a loss of exactly a margin does not exceed that margin."""
        return round(self.production - self.candidate, 12)


class ProductionComparison(FrozenModel):
    """The comparison of the candidate with guessing, with production and with the best earlier version."""

    production: ProductionModel | None
    """None if no model was published."""
    same_model: bool = False
    overall: PairedResult | None = None
    best: PairedResult | None = None
    """The overall comparison with the best earlier version, if that is not production."""
    best_version: int | None = None
    """The most accurate of the earlier versions, or None if the candidate is at least as accurate."""
    attacks: list[PairedResult] = Field(default_factory=list)
    classes: list[PairedResult] = Field(default_factory=list)
    """The classes with the largest losses of F1 score, proven losses first."""
    worse_classes: int = 0
    objections: list[str] = Field(default_factory=list)
    """The reasons to reject the candidate."""
    inconclusive_reasons: list[str] = Field(default_factory=list)
    """The reasons why the comparison is inconclusive."""
    gaps: list[str] = Field(default_factory=list)
    """Descriptions of what could not be compared."""
    notes: list[str] = Field(default_factory=list)
    """Descriptions of how production's metrics were obtained."""


class Decision(FrozenModel):
    """Whether the candidate replaces production. If it is `inconclusive`, production stays and the run succeeds."""

    outcome: Literal["promoted", "inconclusive", "rejected"]
    reasons: list[str]
    overridden: list[str] = Field(default_factory=list)
    """The reasons against a promotion that `promotion=force` overrides."""


class BaselineResult(BaseResult):
    """Production's metrics on the candidate's data. Per-image predictions, if any, are in `IMAGE_PREDICTIONS_FILE`."""

    kind: Literal["baseline"] = "baseline"
    production: ProductionModel | None = None
    """None if no model is published."""
    classes: list[str] = Field(default_factory=list)
    """The class names of the production model."""
    adversarial: bool = False
    """Whether production was trained adversarially."""
    best_version: int | None = None
    """An earlier version that is more accurate than production, with predictions in `BEST_VERSION_PREDICTIONS_FILE`."""
    obstacle: str | None = None
    """The reason why production could not be evaluated on this data. If set, any predictions are the published ones."""
    accuracy: float | None = None
    count: int | None = None
    left_out: int = 0
    """Number of test images that were excluded because production was trained on them."""
    robustness: RobustnessMetrics | None = None
    attacked: int | None = None
    """Number of images that `robustness` was measured on."""
    warnings: list[str] = Field(default_factory=list)


class ThresholdCheck(FrozenModel):
    """The comparison of one metric with its minimum."""

    name: str
    value: float
    floor: float
    """The threshold that `value` must reach."""
    count: int | None = None
    """Number of images that `value` was measured on."""
    others: list[str] = Field(default_factory=list)
    """For a check that reports only the worst class: the other classes that are below the threshold."""
    objections: list[str] = Field(default_factory=list)
    """The reasons why the measurement is invalid. Any reason fails the check, regardless of `value`."""

    @property
    def passed(self) -> bool:
        return self.value >= self.floor and not self.objections


class ModelVersionMetadata(ModelResult):
    """The provenance, metrics and checks that a report records and that the published version retains."""

    date: datetime | None = None
    run: str | None = None
    data: DataInfo | None = None
    data_sources: list[str] = Field(default_factory=list)
    data_splits: dict[str, int] = Field(default_factory=dict)
    classes: list[str] = Field(default_factory=list)
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    count: int | None = None
    robustness: RobustnessMetrics | None = None
    attacked: int | None = None
    """Number of images that `robustness` was measured on."""
    checks: list[ThresholdCheck] = Field(default_factory=list)
    promotion: PromotionPolicy = "not-worse"
    comparison: ProductionComparison | None = None
    """None if the model was not compared with production."""
    serving_defect: str | None = None
    """The reason why no server can load the model's export."""
    decision: Decision | None = None
    """None if the model meets its thresholds and was not compared with production, and in formats 1 and 2."""


def _derive_passed(fields: dict[str, Any]) -> bool:
    """Derive `passed` for formats 1 and 2, which do not store it."""
    has_objections = fields["comparison"] and fields["comparison"].objections and fields["promotion"] != "force"
    is_unfinished = fields["model"] and fields["model"].unfinished
    return all(check.passed for check in fields["checks"]) and not has_objections and not is_unfinished


class ReportResult(ModelVersionMetadata):
    """The input of the gate. `warnings` holds the warnings of all upstream steps."""

    kind: Literal["report"] = "report"
    data: DataInfo
    selected_step: int
    accuracy: float
    left_out: int = 0
    """Number of test images that were excluded because the model was trained on them."""
    tta_accuracy: float | None
    not_gated: list[str] = Field(default_factory=list)
    """Descriptions of the possible defects that no configured check would detect."""
    data_location: str | None = None
    """With `attack_settings`, lets publish evaluate production like the candidate if `comparison` is None."""
    attack_settings: dict[str, object] | None = None
    passed: bool = Field(default_factory=_derive_passed)
    """Whether `gate` succeeds, which it does unless the model is rejected."""

    def with_decision(self, decision: Decision | None) -> Self:
        passed = not decision or decision.outcome != "rejected"
        return self.model_copy(update={"decision": decision, "passed": passed})
