"""Observes a run: validation, the training curve, throughput, divergence, early stopping and tensor captures."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import TrainingDivergedError
from trainyard.evaluation.data_leakage import select_held_out_images
from trainyard.evaluation.evaluator import Evaluator
from trainyard.models.checkpoints.reader import EarlyStopping
from trainyard.models.checkpoints.serialization import Checkpoint, CheckpointMetadata
from trainyard.models.loading.loader import restore_module
from trainyard.runtime.device_transfer import transfer_module
from trainyard.runtime.rng import fork_rng
from trainyard.runtime.winograd.convolution import has_wide_layers
from trainyard.schemas.results.training import CurvePoint, TrainingHistory
from trainyard.schemas.settings.model_steps import EvaluateSettings
from trainyard.schemas.settings.recipe import AdversarySettings
from trainyard.training.flat_tensors import create_views, pad_to_alignment
from trainyard.training.memory import release_heap_if_large
from trainyard.training.plan import MAX_RESIDENT_BYTES, TrainingPlan
from trainyard.training.state import CURVE_TENSOR_NAME, DROPS_TENSOR_NAME
from trainyard.training.trainer import Trainer
from trainyard.training.training_record import create_training_record
from trainyard.training.worker_group import WorkerGroup, get_partition_range

_MAX_CONSECUTIVE_DROPS = 20


class TrainingMonitor:
    """Records the history of the run of `trainer`, and decides when to validate, to checkpoint and to stop.

    It validates on the images of `dataset` that `training_record`, from `create_training_record`, does not list.
    """

    def __init__(self, trainer: Trainer, dataset: PreparedDataset, training_record: CheckpointMetadata) -> None:
        self._trainer = trainer
        self._plan = trainer.plan
        self._dataset = dataset
        self._select_validation_images(training_record)
        self.restore_history(TrainingHistory())

    def _select_validation_images(self, training_record: CheckpointMetadata) -> None:
        self.training_record = training_record
        self.validation_image_count = 0
        self.warnings: list[str] = []
        if self._plan.has_validation_split:
            held_out = select_held_out_images(self._dataset, training_record)
            self._validator = Validator(self._trainer, held_out.dataset)
            self.validation_image_count = held_out.dataset.metadata.splits["validation"]
            self.warnings = held_out.list_warnings("validation")

    def restore_checkpoint(self, metadata: CheckpointMetadata) -> None:
        """Continue from the training record and the history in `metadata`, without validations on other images."""
        self._select_validation_images(create_training_record(self._plan, self._dataset, metadata))
        history = metadata.history or TrainingHistory()
        if not history.is_validated_on(self.validation_image_count, self._plan.data.splits["validation"]):
            history = history.model_copy(update={"validation": []})
        self.restore_history(history)

    def restore_history(self, history: TrainingHistory) -> None:
        """Continue from the validation results and elapsed time in `history`."""
        self.validation_history = list(history.validation)
        self._early_stopping = EarlyStopping(self._plan.recipe.selection_metric, self.validation_history)
        self._start_time = time.monotonic() - history.seconds
        self._validation_seconds = history.validation_seconds

    @property
    def is_validation_due(self) -> bool:
        """Whether the current step has a scheduled validation that has not run yet."""
        step = self._trainer.step
        is_validated = bool(self.validation_history) and self.validation_history[-1].step == step
        return self.validation_image_count > 0 and self._plan.is_validation_due(step) and not is_validated

    @property
    def is_finished(self) -> bool:
        """Whether training must stop. This depends only on the step and validation history, so all workers agree."""
        patience = self._plan.recipe.patience or math.inf
        has_stopped_early = self._early_stopping.validations_since_improvement >= patience
        return self._trainer.step == self._plan.step_count or has_stopped_early

    def is_checkpoint_due(self, step: int) -> bool:
        """Return whether `step` is scheduled, final, or an improvement that early stopping may select as the best."""
        is_improvement = self._plan.recipe.patience is not None and step in self._early_stopping.improved_steps
        is_final = step == self._trainer.step and self.is_finished
        return self._plan.is_checkpoint_due(step) or is_improvement or is_final

    def run_validation(self, group: WorkerGroup) -> None:
        """Validate the current weights and record the result. Every worker of `group` must call this method."""
        # Without this synchronization, queued training kernels would count as validation time.
        torch.get_device_module(self._trainer.device).synchronize()
        start_time = time.monotonic()
        try:
            self.validation_history.append(self._validator.compute_metrics(group))
            self._early_stopping.record_validation(self.validation_history[-1])
        finally:
            self._validation_seconds += time.monotonic() - start_time

    def check_progress(self) -> str:
        """Return a one-line status, or raise `TrainingDivergedError`. This method synchronizes with the device."""
        plan = self._plan
        step = self._trainer.step
        state = self._trainer.state
        curve_point = state.curve[(step - 1) // plan.steps_per_curve_point]
        loss_sum, _, image_count, *drops = torch.cat([curve_point, state.drop_counts]).tolist()
        dropped_steps = _check_dropped_steps(drops, plan, step)
        training_seconds = time.monotonic() - self._start_time - self._validation_seconds
        fields = [f"step {step:,}/{plan.step_count:,}"]
        if image_count:
            fields.append(f"loss {loss_sum / image_count:.3f}")
        if self.validation_history:
            fields.append(f"validation {self.validation_history[-1].accuracy:.2%}")
        fields.append(f"{step * plan.recipe.batch_size / training_seconds:,.0f} images/s")
        if dropped_steps:
            fields.append(f"{dropped_steps} dropped")
        return "  ".join(fields)

    def capture_history(self) -> Callable[[Mapping[str, Tensor]], TrainingHistory]:
        """Capture the host-side history of the current step, without synchronizing with the device.

        The returned function takes this step's checkpoint tensors, and adds the training curve and dropped steps. It
        raises `TrainingDivergedError` if the run has diverged.
        """
        plan = self._plan
        step = self._trainer.step
        final_step = step if self.is_finished else plan.step_count
        host_history = TrainingHistory(
            validation=self.validation_history,
            validation_images=self.validation_image_count,
            seconds=time.monotonic() - self._start_time,
            validation_seconds=self._validation_seconds,
        )

        def build_history(tensors: Mapping[str, Tensor]) -> TrainingHistory:
            dropped_steps = _check_dropped_steps(tensors[DROPS_TENSOR_NAME].tolist(), plan, step)
            curve = _build_training_curve(tensors[CURVE_TENSOR_NAME], plan, step, final_step)
            return host_history.model_copy(update={"training": curve, "dropped_steps": dropped_steps})

        return build_history


def _build_training_curve(curve_sums: Tensor, plan: TrainingPlan, step: int, final_step: int) -> list[CurvePoint]:
    """Return the curve points that are complete at `step`."""
    points = []
    for index, (loss_sum, correct_count, image_count) in enumerate(curve_sums.tolist()):
        end_step = min((index + 1) * plan.steps_per_curve_point, final_step)
        if image_count and end_step <= step:
            points.append(CurvePoint(step=end_step, loss=loss_sum / image_count, accuracy=correct_count / image_count))
    return points


def _check_dropped_steps(drops: list[float], plan: TrainingPlan, step: int) -> int:
    """Return the total in `FlatState.drop_counts`, or raise `TrainingDivergedError` if too many steps were dropped."""
    total_drops, _, longest_streak = map(int, drops)
    streak_limit = min(_MAX_CONSECUTIVE_DROPS, math.ceil(plan.step_count / 2))
    if longest_streak >= streak_limit or total_drops > plan.step_count / 2:
        raise TrainingDivergedError(
            f"training has diverged: {total_drops} of the first {step} steps had non-finite gradients and were "
            "dropped. Lower optimizer.lr, or set precision=fp32"
        )
    return total_drops


class Validator:
    """Evaluates the current weights on the validation split.

    Images are partitioned by shard and not by worker, so each counts once and results are independent of the group.
    """

    def __init__(self, trainer: Trainer, dataset: PreparedDataset) -> None:
        self._trainer = trainer
        self._dataset = dataset
        self._image_count = dataset.metadata.splits["validation"]
        recipe = trainer.plan.recipe
        self._adversary = recipe.adversary or (AdversarySettings() if recipe.selection_metric == "robustness" else None)
        self._cached_chunks: dict[range, list[tuple[Tensor, Tensor]]] = {}
        self._model: nn.Module | None = None

    def compute_metrics(self, group: WorkerGroup) -> CurvePoint:
        """Evaluate this worker's shards, and return the metrics of all workers of `group` combined."""
        trainer = self._trainer
        plan = trainer.plan
        model = self._refresh_model()
        evaluator = Evaluator(model, trainer.device, trainer.dtype, optimize_model=has_wide_layers(model))
        # Robust accuracy costs about ten passes per image, and is needed only for selecting a checkpoint.
        adversary = self._adversary if plan.is_checkpoint_due(trainer.step) or plan.recipe.patience else None
        attacked_count = min(self._image_count, EvaluateSettings().robust_images) if adversary else 0
        shard_count = min(plan.shard_count, self._image_count)
        local_shards = group.get_assigned_shards(shard_count)
        class_count = len(plan.data.classes)
        field_lengths = [1, 1, class_count, class_count]
        rows = torch.zeros(len(local_shards), sum(field_lengths), dtype=torch.float64)
        for row, shard in zip(rows, local_shards, strict=True):
            loss_sum, robust_count, correct_counts, class_sizes = row.split(field_lengths)
            with fork_rng(shard, trainer.device):  # some networks are stochastic even in evaluation mode
                for images, labels in self._load_chunks(get_partition_range(self._image_count, shard_count, shard)):
                    group.raise_if_interrupted()
                    metrics = evaluator(images, labels)
                    loss_sum += metrics.loss_sum
                    correct_counts += metrics.labels[metrics.predicted == metrics.labels].bincount(
                        minlength=class_count
                    )
                    class_sizes += metrics.labels.bincount(minlength=class_count)
                if adversary:
                    attacked_indices = get_partition_range(attacked_count, shard_count, shard)
                    robust_count += self._count_robust_images(model, adversary, attacked_indices, group)
        total = group.sum_in_shard_order(rows.to(trainer.device), shard_count).cpu()
        loss_sum, robust_count, correct_counts, class_sizes = total.split(field_lengths)
        del evaluator
        release_heap_if_large(trainer.state.weights)
        recalls = (correct_counts / class_sizes)[class_sizes > 0].tolist()
        return CurvePoint(
            step=trainer.step,
            loss=float(loss_sum) / self._image_count,
            accuracy=float(correct_counts.sum()) / self._image_count,
            balanced_accuracy=math.fsum(recalls) / len(recalls),
            robust_accuracy=float(robust_count) / attacked_count if attacked_count else None,
        )

    def _refresh_model(self) -> nn.Module:
        """Load the current weights into a separate evaluation model, which is reused when possible."""
        trainer = self._trainer
        checkpoint = Checkpoint(CheckpointMetadata(model=trainer.plan.model_spec), trainer.state.named_tensors)
        release_heap_if_large(trainer.state.weights)
        model = transfer_module(restore_module(self._model, checkpoint, "the run"), trainer.device)
        if model is not self._model:
            _move_parameters_into(model, trainer.scratch_buffer)
            self._model = model
            release_heap_if_large(trainer.state.weights)
        return model

    def _count_robust_images(
        self, model: nn.Module, adversary: AdversarySettings, indices: range, group: WorkerGroup
    ) -> int:
        from trainyard.evaluation.attacks.api import compute_robust_accuracy

        robust_count = 0
        for images, labels in self._load_chunks(indices) if indices else []:
            group.raise_if_interrupted()
            robust_count += round(len(labels) * compute_robust_accuracy(model, images, labels, adversary))
        return robust_count

    def _load_chunks(self, indices: range) -> Iterable[tuple[Tensor, Tensor]]:
        """Return the validation images at `indices` with their labels, cached on the device if the split is small."""
        if indices in self._cached_chunks:
            return self._cached_chunks[indices]
        chunks = (
            (torch.from_numpy(images).to(self._trainer.device), torch.from_numpy(labels))
            for images, labels in self._dataset.iter_chunks("validation", indices.start, indices.stop)
        )
        plan = self._trainer.plan
        if plan.is_streaming or self._image_count * math.prod(plan.data.image_shape) > MAX_RESIDENT_BYTES:
            return chunks
        return self._cached_chunks.setdefault(indices, list(chunks))


def _move_parameters_into(model: nn.Module, buffer: Tensor) -> None:
    """Store as many parameters of `model` in `buffer` as fit, so that a second model needs no additional memory."""
    for parameter in model.parameters():
        if parameter.dtype == buffer.dtype and parameter.numel() <= len(buffer):
            (view,) = create_views(buffer, [parameter])
            parameter.data = view.copy_(parameter.data)
            buffer = buffer[pad_to_alignment(parameter.numel()) :]


def capture_step_tensors[T](trainer: Trainer, convert: Callable[[Tensor], T]) -> dict[str, T]:
    """Run the next step's first shard without an update, and return `convert(tensor)` for each tensor by name.

    The tensors are the pixels, and the logits, leaf modules' outputs and weights together with their gradients.
    """
    captured: dict[str, T] = {}

    def record_value(name: str, value: object) -> None:
        if name not in captured and isinstance(value, Tensor):  # recomputation and adversaries run a layer repeatedly
            captured[name] = convert(value.detach())

    def record_output(name: str, _layer: nn.Module, _inputs: object, output: object) -> None:
        record_value(name, output)
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(record_value, f"gradients/{name}"))

    model = trainer.model
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda _, inputs: record_value("pixels", inputs[0])))
        hooks.enter_context(model.register_forward_hook(partial(record_output, "scores")))
        for name, layer in model.named_modules():
            if not list(layer.children()):
                hooks.enter_context(layer.register_forward_hook(partial(record_output, f"activations/{name}")))
        gradients = dict(zip(trainer.state.parameters, trainer.compute_mean_gradients(), strict=True))
    for name, parameter in model.named_parameters():
        record_value(f"weights/{name}", parameter)
        record_value(f"gradients/{name}", gradients.get(parameter))
    return captured
