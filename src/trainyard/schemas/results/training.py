"""Results of the train, tune and profile steps."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer

from trainyard.schemas.results.prepare import DataInfo
from trainyard.storage.documents import BaseResult, FrozenModel, RelativeFilePath
from trainyard.storage.redaction import redact_settings

TRACE_FILE = "trace.json"
DUMP_FILE = "dump.safetensors"

SelectionCriterion = Literal["robust validation", "balanced validation", "validation", "last"]


class CurvePoint(FrozenModel):
    """A point of a learning curve. Training metrics are means over the steps since the previous point."""

    step: int
    loss: float
    accuracy: float
    balanced_accuracy: float | None = None
    """Validation only: the mean accuracy of the classes that occur in the split."""
    robust_accuracy: float | None = None
    """Validation only: the accuracy under the threat model of the recipe's adversary."""


class TrainingHistory(FrozenModel):
    """The learning curves and the elapsed time of a run."""

    training: list[CurvePoint] = Field(default_factory=list)
    validation: list[CurvePoint] = Field(default_factory=list)
    validation_images: int | None = None
    """Number of held-out images behind `validation`. None for an older run, which validated on the whole split."""
    dropped_steps: int = 0
    """Number of steps that were skipped because of non-finite values."""
    seconds: float = 0
    """Elapsed time, including `validation_seconds`."""
    validation_seconds: float = 0

    @property
    def training_seconds(self) -> float:
        return self.seconds - self.validation_seconds

    def is_validated_on(self, held_out_count: int, split_size: int) -> bool:
        """Return whether `validation` covers exactly the held-out images of the run's own validation split."""
        return held_out_count == (split_size if self.validation_images is None else self.validation_images)


class TrainResult(BaseResult):
    """The summary of a finished training run."""

    kind: Literal["train"] = "train"
    steps: int
    """Number of completed steps, which is below the recipe's length after early stopping."""
    stopped_early: bool = False
    images_per_second: float
    seconds: float
    dropped_steps: int
    loss: float
    validation_accuracy: float | None
    """At the last step."""
    validation_images: int | None = None
    """Number of held-out images that the run validated on."""
    best_step: int | None = None
    """Step of the checkpoint that `select_by` selects."""
    best_validation: float | None = None
    """The value of the selection metric at `best_step`."""
    selected_by: SelectionCriterion | None = None
    checkpoints: list[int]
    device: str
    precision: str
    warnings: list[str] = Field(default_factory=list)


class TrialRun(FrozenModel):
    """The training run of one trial at one rung of successive halving."""

    folder: RelativeFilePath
    """Directory of the run, relative to the output of tune."""
    steps: int
    score: float | None
    """The best value of the validation metric, or None if the run diverged."""


class Trial(FrozenModel):
    """One hyperparameter configuration and its training runs."""

    number: int
    values: Annotated[dict[str, Any], PlainSerializer(redact_settings)]
    """The value of each searched recipe key."""
    runs: list[TrialRun]
    """One run for each rung that the trial reached."""
    full_steps: int
    """Number of steps of a full-length run of this configuration."""


class TuneResult(BaseResult):
    """The trials of a hyperparameter search."""

    kind: Literal["tune"] = "tune"
    data: DataInfo
    criterion: str
    """Name of the validation metric in `TrialRun.score`."""
    validation_images: int
    """Number of held-out validation images. If the trials differ in `init.weights`, the smallest number."""
    shares: list[float]
    """For each rung, the fraction of the full run length that its trials train for."""
    trials: list[Trial]
    """Ordered from best to worst."""
    warnings: list[str] = Field(default_factory=list)

    @property
    def best_trial(self) -> Trial:
        return self.trials[0]

    @property
    def steps(self) -> int:
        """The total number of steps of all runs."""
        return sum(run.steps for trial in self.trials for run in trial.runs)

    @property
    def full_steps(self) -> int:
        """The total number of steps that training every trial to its full length would take."""
        return sum(trial.full_steps for trial in self.trials)


class LayerCost(FrozenModel):
    """The cost of one layer for one image, excluding its submodules."""

    name: str
    kind: str
    output_shape: tuple[int, ...]
    parameters: int
    multiply_accumulates: int
    activation_bytes: int


class ProfileResult(BaseResult):
    """The per-layer costs, throughput and peak memory of a recipe. Parts that were not requested are None or empty."""

    kind: Literal["profile"] = "profile"
    device: str
    precision: str
    parameters: int
    layers: list[LayerCost] = Field(default_factory=list)
    input_images_per_second: float | None = None
    network_images_per_second: float | None = None
    peak_step_bytes: int | None = None
