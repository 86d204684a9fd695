"""Reads a run's checkpoints and selects the best. Retention, early stopping, evaluate and export share this rule."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from trainyard.errors import CorruptDataError, InputError
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES, FAILURE_FILE, RECOVERY_FILES, RUN_IDENTITY_FILE
from trainyard.models.checkpoints.serialization import Checkpoint, open_checkpoint_stream
from trainyard.schemas.results.training import CurvePoint, SelectionCriterion, TrainingHistory
from trainyard.schemas.settings.recipe import Recipe, SelectionMetric
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import RESULT_FILE
from trainyard.storage.path import PathNotFoundError, StoragePath

log = logging.getLogger(__name__)

_CRITERION_BY_METRIC: dict[SelectionMetric, SelectionCriterion] = {
    "accuracy": "validation",
    "balanced": "balanced validation",
    "robustness": "robust validation",
}


class ValidationMetrics(NamedTuple):
    """The metrics of one checkpoint on the validation split. A metric that was not computed is None."""

    step: int
    accuracy: float | None = None
    robust_accuracy: float | None = None
    balanced_accuracy: float | None = None

    @classmethod
    def from_curve_point(cls, point: CurvePoint) -> Self:
        return cls(point.step, point.accuracy, point.robust_accuracy, point.balanced_accuracy)

    def get_metric(self, metric: SelectionMetric) -> float | None:
        values = {"accuracy": self.accuracy, "balanced": self.balanced_accuracy, "robustness": self.robust_accuracy}
        return values[metric]


class BestCheckpoint(NamedTuple):
    step: int
    criterion: SelectionCriterion
    value: float | None = None


def get_selection_metric(recipe: Mapping[str, Any] | None) -> SelectionMetric:
    """Return the selection metric of a `recipe` that a checkpoint has stored."""
    return Recipe.parse_stored(recipe).selection_metric if recipe else "accuracy"


def select_best_checkpoint(candidates: Iterable[ValidationMetrics], metric: SelectionMetric) -> BestCheckpoint:
    """Select by `metric`, falling back to accuracy and then to the last step. The latest step wins a tie."""
    candidates = list(candidates)
    metric_priority: list[SelectionMetric] = [metric, "accuracy"]
    for name in metric_priority:
        ranking = [(value, metrics.step) for metrics in candidates if (value := metrics.get_metric(name)) is not None]
        if ranking:
            value, step = max(ranking)
            return BestCheckpoint(step, _CRITERION_BY_METRIC[name], value)
    return BestCheckpoint(max(metrics.step for metrics in candidates), "last")


def get_recorded_metrics(history: TrainingHistory | None, steps: Collection[int]) -> list[ValidationMetrics]:
    """Return the validation metrics in `history` for each of `steps`, with None values for unvalidated steps."""
    points = history.validation if history else []
    metrics_by_step = {point.step: ValidationMetrics.from_curve_point(point) for point in points}
    return [metrics_by_step.get(step, ValidationMetrics(step)) for step in steps]


class EarlyStopping:
    """Counts the validations since `metric` improved. A tie is not an improvement, so a plateau stops training."""

    def __init__(self, metric: SelectionMetric, points: Iterable[CurvePoint] = ()) -> None:
        self._metric = metric
        self._best_value = -math.inf
        self.improved_steps: set[int] = set()
        self.validations_since_improvement = 0
        for point in points:
            self.record_validation(point)

    def record_validation(self, point: CurvePoint) -> None:
        if (value := ValidationMetrics.from_curve_point(point).get_metric(self._metric)) is None:
            return
        self.validations_since_improvement += 1
        if value > self._best_value:
            self._best_value = value
            self.improved_steps.add(point.step)
            self.validations_since_improvement = 0


def open_checkpoint(file: StoragePath) -> Checkpoint:
    """Verify `file` and return a checkpoint whose tensors are read on access."""
    return open_checkpoint_stream(file.open(), file)


class RunReader:
    """Reads the checkpoints of a run directory, which is listed once at construction."""

    def __init__(self, location: StoragePath) -> None:
        self.location = location
        self.files = location.list_files()
        self.steps = CHECKPOINT_FILES.parse_steps(self.files)
        #: The corrupt checkpoint files that have been skipped so far.
        self.corrupt_files: list[str] = []

    @classmethod
    def from_checkpoint_path(cls, file: StoragePath) -> Self | None:
        """Return a reader for the run that contains the checkpoint `file`, or None if no run contains it."""
        directory, *relative_parts = str(file).rsplit("/", 2)
        name = "/".join(relative_parts)
        if not (CHECKPOINT_FILES.parse_steps([name]) or RECOVERY_FILES.parse_steps([name])):
            return None
        run_directory = parse_storage_path(directory or "/")
        return cls(run_directory) if (run_directory / RUN_IDENTITY_FILE).exists() else None

    @property
    def is_finished(self) -> bool:
        return RESULT_FILE in self.files

    @property
    def last_step(self) -> int:
        """The latest step with a regular or recovery checkpoint, or 0."""
        return max([0, *self.steps, *RECOVERY_FILES.parse_steps(self.files)])

    def get_unfinished_reason(self) -> str | None:
        """Return the warning for results that derive from an unfinished run, or None if the run finished."""
        if self.is_finished:
            return None
        message = f"The training run never finished: it was last saved at step {self.last_step}"
        if FAILURE_FILE not in self.files:
            return f"{message}, and was killed or is still running."
        cause = (self.location / FAILURE_FILE).read().decode(errors="replace").strip().partition("\n")[0]
        return f"{message} ({cause})."

    def read_step(self, step: int) -> Checkpoint:
        """Load the checkpoint at `step`. Raise `InputError` if it is missing, and `CorruptDataError` if corrupt."""
        if step not in self.steps:
            raise InputError(f"{self.location} has no checkpoint at step {step}; it has {self.steps or 'none'}")
        return open_checkpoint(self.location / CHECKPOINT_FILES.format_name(step)).load_into_memory()

    def read_step_if_valid(self, step: int) -> Checkpoint | None:
        """Load the checkpoint at `step`, or return None if it is missing or corrupt."""
        checkpoint = self._open_if_valid(CHECKPOINT_FILES.format_name(step))
        return checkpoint.load_into_memory() if checkpoint else None

    def open_latest_checkpoint(self) -> Checkpoint | None:
        """Open the latest valid regular or recovery checkpoint, without loading its tensors."""
        candidates = [
            (step, pattern.format_name(step))
            for pattern in (CHECKPOINT_FILES, RECOVERY_FILES)
            for step in pattern.parse_steps(self.files)
        ]
        for _, name in sorted(candidates, reverse=True):
            if checkpoint := self._open_if_valid(name):
                return checkpoint
        return None

    def read_best_checkpoint(self) -> Checkpoint | None:
        """Load the best valid checkpoint according to the run's selection metric."""
        if not (latest := self.open_latest_checkpoint()):
            return None
        candidate_steps = [step for step in self.steps if step <= latest.metadata.step]
        metric = get_selection_metric(latest.metadata.recipe)
        while candidate_steps:
            step = select_best_checkpoint(get_recorded_metrics(latest.metadata.history, candidate_steps), metric).step
            if checkpoint := latest if step == latest.metadata.step else self.read_step_if_valid(step):
                return checkpoint.load_into_memory()
            candidate_steps.remove(step)
        return latest.load_into_memory()

    def _open_if_valid(self, name: str) -> Checkpoint | None:
        if name in self.corrupt_files:
            return None
        try:
            return open_checkpoint(self.location / name)
        except PathNotFoundError:
            log.info("%s was deleted by the training run", name)
        except CorruptDataError as error:
            log.warning("%s; skipping this checkpoint", error)
            self.corrupt_files.append(name)
        return None
