"""Reads the requested checkpoints of a run, evaluates each one, and selects the best on the validation split."""

import fnmatch
import functools
import math
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from trainyard.errors import InputError, TrainyardError
from trainyard.evaluation.attacks.api import compute_robust_accuracy
from trainyard.evaluation.calibration import CalibrationResult, TemperatureCalibrator, compute_prior_offsets
from trainyard.evaluation.data_leakage import HeldOutData, is_training_dataset
from trainyard.evaluation.evaluator import EvaluationMetrics, Evaluator, TtaWrapper
from trainyard.evaluation.predictions import PredictionCollector
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES, FAILURE_FILE
from trainyard.models.checkpoints.reader import (
    RunReader,
    ValidationMetrics,
    get_recorded_metrics,
    get_selection_metric,
    select_best_checkpoint,
)
from trainyard.models.checkpoints.serialization import Checkpoint
from trainyard.models.loading.loaded_model import LoadedModel
from trainyard.models.loading.loader import restore_module
from trainyard.runtime.device import initialize_device, resolve_inference_dtype
from trainyard.runtime.device_transfer import transfer_module
from trainyard.runtime.rng import fork_rng
from trainyard.schemas.results.evaluation import CheckpointMetrics
from trainyard.schemas.results.training import CurvePoint, SelectionCriterion, TrainingHistory, TrainResult
from trainyard.schemas.settings.model_steps import DEFAULT_ROBUST_IMAGE_COUNT, EvaluateSettings
from trainyard.schemas.settings.recipe import AdversarySettings, Recipe, SelectionMetric
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader, prefetch_files

#: A split up to this size stays on the device, and a larger one is streamed again for each checkpoint. The GPU limit
#: is higher because a GPU evaluates images faster than they can be read.
MAX_CACHED_SPLIT_BYTES = {"cpu": 2**26, "cuda": 2**30}
_POLL_INTERVAL_SECONDS = 0.5
_MIN_CATASTROPHIC_ACCURACY_DROP = 0.1


def select_checkpoint_steps(steps: list[int], selector: str, *, is_running: bool = False) -> list[int]:
    """Return the `steps` that match `selector`, a value of the `checkpoints` setting.

    Raises:
        InputError: A term matches no step, or a partial name matches several. Neither is an error if `is_running`,
            because the set of checkpoints is still changing.
    """
    selected_steps: set[int] = set()
    for term in _split_selector(selector):
        matches = _match_steps(steps, term)
        if not matches and not is_running:
            raise InputError(f"no checkpoint matches {term!r}; the run has {_format_steps(steps)}")
        if len(matches) > 1 and term != "all" and not _is_glob_pattern(term) and not is_running:
            raise InputError(f"{term!r} is ambiguous: it matches {_format_steps(matches)}")
        selected_steps.update(matches)
    return sorted(selected_steps)


def _split_selector(selector: str) -> list[str]:
    return [term.strip() for term in selector.split(",")]


def _match_steps(steps: list[int], term: str) -> list[int]:
    if term in ("all", "latest"):
        return steps if term == "all" else steps[-1:]
    if (number := term.removeprefix("step-")).isdecimal() and (number == term or int(number) in steps):
        return [step for step in steps if step == int(number)]
    pattern = term if _is_glob_pattern(term) else f"*{term}*"
    return [step for step in steps if fnmatch.filter(_list_checkpoint_aliases(step), pattern)]


def _is_glob_pattern(term: str) -> bool:
    return any(character in term for character in "*?[")


def _list_checkpoint_aliases(step: int) -> list[str]:
    path = CHECKPOINT_FILES.format_name(step)
    return [str(step), f"step-{step}", _format_file_stem(step), PurePosixPath(path).name, path]


def _format_file_stem(step: int) -> str:
    return PurePosixPath(CHECKPOINT_FILES.format_name(step)).stem


def _format_steps(steps: list[int]) -> str:
    names = [_format_file_stem(step) for step in steps]
    return ", ".join(names if len(names) <= 20 else [*names[:10], "...", *names[-10:]]) or "none"


class CheckpointStream:
    """Iterates over the requested checkpoints of a run, and prefetches the next one during each evaluation.

    `skipped_files` and `unfinished_reason` are final once the iteration has ended.
    """

    def __init__(self, run_directory: StoragePath, settings: EvaluateSettings) -> None:
        self._run_directory = run_directory
        self._settings = settings
        self.skipped_files: list[str] = []
        self.unfinished_reason: str | None = None

    @property
    def warnings(self) -> list[str]:
        return [f"{name} is corrupt or missing, and was skipped." for name in self.skipped_files]

    def __iter__(self) -> Iterator[tuple[Checkpoint, int]]:
        """Yield each checkpoint in step order, with the number of checkpoints that are known to follow it."""
        visited_steps: set[int] = set()
        for run, steps in self._poll_run():
            self.unfinished_reason = run.get_unfinished_reason()
            while pending_steps := [step for step in self._select_steps(run, steps) if step not in visited_steps]:
                visited_steps.update(pending_steps)
                futures = prefetch_files(functools.partial(self._read_checkpoint, run), pending_steps, 1)
                for index, future in enumerate(futures):
                    if checkpoint := future.result():
                        yield checkpoint, len(pending_steps) - index - 1

    def _select_steps(self, run: RunReader, steps: list[int]) -> list[int]:
        """Apply the `checkpoints` setting. If the last checkpoint was skipped, `latest` means the one before it."""
        selector = self._settings.checkpoints
        is_running = self._settings.follow and not run.is_finished
        selected_steps = select_checkpoint_steps(steps, selector, is_running=is_running)
        if "latest" not in _split_selector(selector):
            return selected_steps
        readable_steps = [step for step in steps if CHECKPOINT_FILES.format_name(step) not in self.skipped_files]
        return sorted({*selected_steps, *readable_steps[-1:]})

    def _read_checkpoint(self, run: RunReader, step: int) -> Checkpoint | None:
        """Return None for a corrupt or missing checkpoint, or raise an error if it was requested by step number."""
        if str(step) in _split_selector(self._settings.checkpoints):
            return run.read_step(step)
        checkpoint = run.read_step_if_valid(step)
        file_name = CHECKPOINT_FILES.format_name(step)
        # A running job deletes its old checkpoints, so a missing file is reported only for a finished run.
        if not checkpoint and (run.is_finished or file_name in run.corrupt_files):
            self.skipped_files.append(file_name)
        return checkpoint

    def _poll_run(self) -> Iterator[tuple[RunReader, list[int]]]:
        """Yield the run and its checkpoint steps once or, with `follow`, after every change until the run finishes."""
        run_directory = self._run_directory
        idle_timeout_seconds = self._settings.idle_timeout_seconds
        previous_files = None
        last_change_time = time.monotonic()
        while not (run := RunReader(run_directory)).is_finished:
            if run.files != previous_files:
                yield run, run.steps
                if not self._settings.follow:
                    return
                if FAILURE_FILE in run.files:
                    failure_reason = (run_directory / FAILURE_FILE).read().decode(errors="replace")
                    raise TrainyardError(f"the run failed: {failure_reason}")
                previous_files = run.files
                last_change_time = time.monotonic()
            elif time.monotonic() - last_change_time > idle_timeout_seconds:
                raise TrainyardError(
                    f"no file in {run_directory} changed within idle_timeout_seconds={idle_timeout_seconds:g}. "
                    f"Check that the training job is running"
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
        yield run, ArtifactReader.open(run_directory, TrainResult).result.checkpoints


class CheckpointSweep:
    """Evaluates the checkpoints of one run in sequence, and tracks the best one.

    The module of `model` is reused where possible, because building and optimizing a module can take longer than
    evaluating it.
    """

    #: These two are set by the first call of `add_checkpoint`.
    selected_checkpoint: Checkpoint
    selection_criterion: SelectionCriterion

    def __init__(self, model: LoadedModel, held_out: HeldOutData, settings: EvaluateSettings) -> None:
        self._dataset = dataset = held_out.dataset
        self._settings = settings
        self._class_count = len(dataset.metadata.classes)
        self._load_cached_split = functools.cache(self._load_split)
        self.top_k = min(settings.top_k, self._class_count)

        self._device = initialize_device(settings.device)
        # Recomputing near ties requires a deterministic model.
        self._should_optimize = settings.precision == "auto" and not model.is_stochastic
        self._dtype = resolve_inference_dtype(self._device) if self._should_optimize else torch.float32
        self._initial_scale = model.temperature_scaling
        self._module = transfer_module(model.module, self._device)
        self._loaded_checkpoint = model.checkpoint
        self._evaluator = self._create_evaluator()

        metadata = model.checkpoint.metadata
        self._selection_metric: SelectionMetric = (
            get_selection_metric(metadata.recipe) if settings.select_by == "auto" else settings.select_by
        )
        recipe = Recipe.parse_stored(metadata.recipe) if metadata.recipe else None
        if recipe and not self._initial_scale.logit_offsets:
            offsets = compute_prior_offsets(recipe, dataset)
            self._initial_scale = self._initial_scale.model_copy(update={"logit_offsets": offsets})

        self._validation_count = dataset.metadata.splits["validation"]
        self._validation_split_size = self._validation_count + held_out.excluded_counts["validation"]
        self._is_training_dataset = is_training_dataset(metadata, dataset)
        # A format 1 run has no hashes, but it did not train on its own validation split.
        self._is_validation_held_out = metadata.trained_on is not None or (
            metadata.format == 1 and self._is_training_dataset and not (recipe and recipe.init.is_warm_start)
        )
        # The validation images that `train_on=all` withholds are only for calibration.
        self._can_select = (
            self._validation_count > 0 and self._is_validation_held_out and not (recipe and recipe.train_on == "all")
        )
        # True if the run computed its validation metrics with the same dataset and the same model code.
        self._can_reuse_run_metrics = (
            self._is_training_dataset and not settings.limit and not model.changed_source_files
        )

        self.checkpoint_metrics: list[CheckpointMetrics] = []
        self._validation_history: list[ValidationMetrics] = []
        # The validation outputs and the test predictions of the selected checkpoint.
        self._calibrator = TemperatureCalibrator(self._class_count)
        self._predictions: PredictionCollector | None = None

    def add_checkpoint(self, checkpoint: Checkpoint, *, is_last: bool) -> CheckpointMetrics:
        """Evaluate `checkpoint`, and select it if it is the best so far.

        If `is_last` and the checkpoint is selected, one pass over the test split also collects its predictions.
        """
        self._load_checkpoint(checkpoint)
        calibrator = TemperatureCalibrator(self._class_count)
        validation = self._find_recorded_validation() or self._evaluate_validation_split(calibrator)
        selection_metrics = self._compute_selection_metrics(validation)
        self._validation_history.append(selection_metrics)
        best = select_best_checkpoint(self._validation_history, self._selection_metric)
        self.selection_criterion = best.criterion
        if best.step == selection_metrics.step:
            self.selected_checkpoint = checkpoint
            self._calibrator = calibrator
            self._predictions = None

        if is_last and checkpoint is self.selected_checkpoint:
            test_metrics = self.collect_predictions().metrics
        else:
            test_metrics = self._evaluator.evaluate_chunks(self._read_chunks("test"))
        metrics = CheckpointMetrics(
            step=checkpoint.metadata.step,
            **_to_test_fields(test_metrics),
            validation_loss=validation.loss if validation else None,
            validation_accuracy=validation.accuracy if validation else None,
            balanced_validation_accuracy=validation.balanced_accuracy if validation else None,
            robust_validation_accuracy=selection_metrics.robust_accuracy,
            best_step_so_far=self.selected_checkpoint.metadata.step,
        )
        self.checkpoint_metrics.append(metrics)
        return metrics

    def collect_predictions(self) -> PredictionCollector:
        """Return the selected checkpoint's test predictions, computed in fp32 as in serving.

        The test metrics of that checkpoint in `checkpoint_metrics` are replaced by the fp32 values.
        """
        if not self._predictions:
            self._load_checkpoint(self.selected_checkpoint)
            self._predictions = PredictionCollector(
                self._evaluator.fp32_evaluator, self._read_chunks("test"), self._fit_calibration()
            )
            test_fields = _to_test_fields(self._predictions.metrics)
            selected_step = self.selected_checkpoint.metadata.step
            self.checkpoint_metrics = [
                metrics.model_copy(update=test_fields) if metrics.step == selected_step else metrics
                for metrics in self.checkpoint_metrics
            ]
        return self._predictions

    def compute_tta_accuracy(self) -> float:
        """Return the selected checkpoint's test accuracy with test-time augmentation."""
        self._load_checkpoint(self.selected_checkpoint)
        tta_model = TtaWrapper(self._module).eval()
        evaluator = Evaluator(tta_model, self._device, self._dtype, optimize_model=self._should_optimize)
        return evaluator.evaluate_chunks(self._read_chunks("test")).accuracy

    def _create_evaluator(self) -> Evaluator:
        return Evaluator(self._module, self._device, self._dtype, self.top_k, optimize_model=self._should_optimize)

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint is self._loaded_checkpoint:
            return
        description = f"the checkpoint of step {checkpoint.metadata.step}"
        if checkpoint.metadata.model != self._loaded_checkpoint.metadata.model:
            raise InputError(f"{description} is from a different model than the other checkpoints of the run")
        module = restore_module(self._module, checkpoint, description)
        if module is self._module:
            self._evaluator.refresh_weights()
        else:
            self._module = transfer_module(module, self._device)
            self._evaluator = self._create_evaluator()
        self._loaded_checkpoint = checkpoint

    def _read_chunks(self, split: str, max_count: int | None = None) -> Iterable[tuple[Tensor, Tensor]]:
        """Return the `(images, labels)` of `split`: one cached chunk if the split is small, and otherwise a stream."""
        metadata = self._dataset.metadata
        image_count = min(filter(None, [metadata.splits[split], self._settings.limit, max_count]))
        if image_count * math.prod(metadata.image_shape) <= MAX_CACHED_SPLIT_BYTES[self._device.type]:
            return [self._load_cached_split(split, image_count)]
        chunks = self._dataset.iter_chunks(split, stop=image_count)
        return ((torch.from_numpy(images), torch.from_numpy(labels)) for images, labels in chunks)

    def _load_split(self, split: str, limit: int) -> tuple[Tensor, Tensor]:
        images, labels = self._dataset.load_splits(split, limit=limit)
        return torch.from_numpy(images).to(self._device), torch.from_numpy(labels)

    def _get_run_history(self) -> TrainingHistory | None:
        """Return the loaded checkpoint's history, unless its validation is known to include training images."""
        history = self._loaded_checkpoint.metadata.history
        if history and self._is_training_dataset:
            return history if history.is_validated_on(self._validation_count, self._validation_split_size) else None
        return history

    def _find_recorded_validation(self) -> CurvePoint | None:
        """Return the run's validation metrics for the loaded checkpoint, if they are complete and can be reused."""
        history = self._get_run_history()
        # Training validates as `precision=auto` does, so its metrics cannot replace an fp32 evaluation.
        if not (history and self._can_reuse_run_metrics and self._should_optimize and self._can_select):
            return None
        complete_points = (point for point in history.validation if point.balanced_accuracy is not None)
        return next((point for point in complete_points if point.step == self._loaded_checkpoint.metadata.step), None)

    def _evaluate_validation_split(self, calibrator: TemperatureCalibrator) -> CurvePoint | None:
        if not self._can_select:
            return None
        metrics = self._evaluator.evaluate_chunks(self._read_chunks("validation"), calibrator.add_batch)
        return CurvePoint(
            step=self._loaded_checkpoint.metadata.step,
            loss=metrics.loss,
            accuracy=metrics.accuracy,
            balanced_accuracy=metrics.balanced_accuracy,
        )

    def _compute_selection_metrics(self, validation: CurvePoint | None) -> ValidationMetrics:
        """Prefer the run's recorded metrics, so that evaluate, export and the `keep` setting select the same step."""
        metadata = self._loaded_checkpoint.metadata
        settings = self._settings
        (recorded,) = get_recorded_metrics(self._get_run_history(), [metadata.step])
        if not validation:
            if settings.select_by in ("balanced", "robustness"):
                raise InputError(
                    f"select_by={settings.select_by} needs a validation split that the run did not train on"
                )
            return recorded
        if self._selection_metric != "robustness":
            robust_accuracy = None
        elif (
            self._can_reuse_run_metrics
            and settings.robust_images == DEFAULT_ROBUST_IMAGE_COUNT
            and recorded.robust_accuracy is not None
        ):
            robust_accuracy = recorded.robust_accuracy
        else:
            robust_accuracy = self._compute_robust_validation_accuracy()
        return ValidationMetrics.from_curve_point(validation)._replace(robust_accuracy=robust_accuracy)

    def _compute_robust_validation_accuracy(self) -> float:
        recipe = self._loaded_checkpoint.metadata.recipe or {}
        adversary = AdversarySettings.parse(recipe.get("adversary") or {})
        image_count = self._settings.robust_images
        images, labels = self._load_cached_split("validation", min(image_count, self._settings.limit or image_count))
        with fork_rng(device=self._device):
            return compute_robust_accuracy(self._module, images, labels, adversary)

    def _fit_calibration(self) -> CalibrationResult:
        calibrator = self._calibrator
        if calibrator.is_empty and self._validation_count:
            chunks = self._read_chunks("validation", calibrator.remaining_capacity)
            self._evaluator.evaluate_chunks(chunks, calibrator.add_batch)
        is_held_out = self._is_validation_held_out or self._settings.assume_unseen
        return calibrator.fit(self._initial_scale, may_overlap_training_data=not is_held_out)


def _to_test_fields(metrics: EvaluationMetrics) -> dict[str, Any]:
    """Return `metrics` as the `test_*` fields of `CheckpointMetrics`."""
    return {"test_loss": metrics.loss, "test_accuracy": metrics.accuracy, "test_top_k_accuracy": metrics.top_k_accuracy}


def detect_catastrophic_overfitting(checkpoint_metrics: list[CheckpointMetrics]) -> list[str]:
    """Return a warning if the robust validation accuracy drops sharply below its earlier peak.

    In catastrophic overfitting, a model learns to defeat its single-step training attack and loses its robustness.
    """
    history = [
        (metrics.robust_validation_accuracy, metrics.step)
        for metrics in checkpoint_metrics
        if metrics.robust_validation_accuracy is not None
    ]
    for (accuracy, step), (peak_accuracy, peak_step) in zip(history, accumulate(history, max), strict=True):
        if peak_accuracy - accuracy >= _MIN_CATASTROPHIC_ACCURACY_DROP and accuracy < peak_accuracy / 2:
            return [
                f"Catastrophic overfitting: robust validation accuracy fell from {peak_accuracy:.1%} at step "
                f"{peak_step} to {accuracy:.1%} at step {step}."
            ]
    return []
