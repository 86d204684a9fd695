"""The training loop, for every recipe and any number of workers."""

import logging
import pkgutil
import time
from collections.abc import Collection

import torch

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.models.checkpoints.layout import RunIdentity, StepFilePattern
from trainyard.models.checkpoints.reader import RunReader
from trainyard.models.checkpoints.serialization import Checkpoint
from trainyard.models.checkpoints.writer import CheckpointSnapshot, CheckpointWriter
from trainyard.runtime.device import resolve_compute_dtype
from trainyard.runtime.progress import ProgressCallback
from trainyard.schemas.results.training import TrainingHistory, TrainResult
from trainyard.schemas.settings.registry import STRATEGIES
from trainyard.storage.writer import RunWriter
from trainyard.training.builder import build_trainer, create_data_loader
from trainyard.training.checkpoint_manager import CheckpointManager
from trainyard.training.finetuning import read_initial_weights
from trainyard.training.monitor import TrainingMonitor
from trainyard.training.plan import TrainingPlan
from trainyard.training.run_identity import fingerprint_custom_code, select_common_precision, validate_worker_identity
from trainyard.training.trainer import Trainer
from trainyard.training.training_record import create_training_record, validate_selection_images
from trainyard.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)

_PROGRESS_POLL_SECONDS = 0.25  # each poll synchronizes with the device


class TrainingSession:
    """One worker's view of a training run. Every worker has a session, and only the leader writes to `output`."""

    trainer: Trainer
    monitor: TrainingMonitor
    _checkpoints: CheckpointManager
    _configured_precision: str | None

    def __init__(
        self,
        plan: TrainingPlan,
        identity: RunIdentity,
        dataset: PreparedDataset,
        output: RunWriter,
        device: torch.device,
    ) -> None:
        self.plan = plan
        self.identity = identity
        self._dataset = dataset
        self._output = output
        self._data_loader = create_data_loader(plan, dataset, device)
        # A resumed run must not depend on the source of its initial weights, which may no longer be available.
        needs_initial_weights = (
            bool(plan.recipe.init.weights) and not RunReader(output.location).open_latest_checkpoint()
        )
        self._initialize_at_step_zero(load_initial_weights=needs_initial_weights)

    def run_training_loop(self, group: WorkerGroup, report_progress: ProgressCallback) -> None:
        """Train until the last step or an early stop.

        Raises:
            MembershipChangedError: `group` changed. The state is consistent, and another call continues the run.
            StopRequestedError: The process received SIGTERM.
            TrainingDivergedError: Too many steps had non-finite gradients.
        """
        trainer, monitor, checkpoints = self.trainer, self.monitor, self._checkpoints
        open_strategy = pkgutil.resolve_name(STRATEGIES[self.plan.recipe.strategy.name])
        with self._data_loader.share_files_with(group), open_strategy(trainer, group) as train_until_sync:
            is_first_iteration = True
            next_poll_time = 0.0
            while True:
                if monitor.is_validation_due:
                    monitor.run_validation(group)
                checkpoints.discard_stored_snapshots(group.last_stored_step)
                checkpoints.save_if_due()
                if monitor.is_finished:
                    return

                group.raise_if_interrupted()
                train_until_sync()
                if is_first_iteration:
                    trainer.state.validate_tensor_names()
                    is_first_iteration = False

                if time.monotonic() >= next_poll_time:
                    next_poll_time = time.monotonic() + _PROGRESS_POLL_SECONDS
                    report_progress(trainer.step / self.plan.step_count, monitor.check_progress())
                    checkpoints.raise_if_write_failed()

    def commit_result(self) -> TrainResult:
        """Wait for the pending checkpoints and mark the run as complete. Only the leader may call this method."""
        writer = self.checkpoint_writer
        assert writer
        device = self.trainer.device
        step_count = self.trainer.step
        history = self.monitor.capture_history()(self.trainer.state.named_tensors)
        writer.close()
        best = writer.select_best(history)
        return self._output.commit(
            TrainResult(
                settings=self.identity.recipe,
                inputs=self.identity.inputs,
                steps=step_count,
                stopped_early=step_count < self.plan.step_count,
                images_per_second=step_count * self.plan.recipe.batch_size / history.training_seconds,
                seconds=history.seconds,
                dropped_steps=history.dropped_steps,
                loss=history.training[-1].loss,
                validation_accuracy=history.validation[-1].accuracy if history.validation else None,
                validation_images=history.validation_images,
                best_step=best.step,
                best_validation=best.value,
                selected_by=best.criterion,
                checkpoints=writer.checkpoint_steps,
                device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
                precision=str(self.trainer.dtype).removeprefix("torch."),
                warnings=self.monitor.warnings,
            )
        )

    def resolve_precision(self, preferred_precisions: Collection[str], recorded_precision: str | None) -> None:
        """Switch to `recorded_precision`, from the leader's identity, or else to one that suits every worker."""
        precision = recorded_precision or select_common_precision(preferred_precisions)
        if self.identity.precision != precision:
            self.identity = self.identity.model_copy(update={"precision": precision})
            if self.checkpoint_writer:
                self.identity.write(self._output)
        if self._configured_precision != precision:
            self.trainer.configure_execution(resolve_compute_dtype(self.trainer.device, precision))
            self._configured_precision = precision

    def become_leader(self, *, has_state: bool) -> None:
        """Start writing the run's checkpoints, at the start of a job or after the previous leader failed.

        Training continues from the state in memory if `has_state` is set and this worker holds every checkpoint that
        is missing from storage. Otherwise the session rewinds to the latest valid stored checkpoint.
        """
        self.identity = RunIdentity.read(self._output.location)  # the previous leader may have resolved the precision
        writer = CheckpointWriter(self._output, self.plan.recipe)
        unwritten_snapshots = self._checkpoints.find_unwritten_snapshots(writer) if has_state else None
        if unwritten_snapshots is None:
            self._rewind_to(writer.rewind_to_latest_valid())
        self._checkpoints.start_writing(writer, self.identity, unwritten_snapshots or [])
        for warning in self.monitor.warnings:
            log.warning("%s", warning)

    @property
    def checkpoint_writer(self) -> CheckpointWriter | None:
        """The leader's writer, or None on a follower."""
        return self._checkpoints.writer

    def create_snapshot(self, file_pattern: StepFilePattern) -> CheckpointSnapshot:
        """Capture the current step without synchronizing with the device."""
        return self._checkpoints.create_snapshot(file_pattern)

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Replace the training state, step and history with those of `checkpoint`."""
        self._checkpoints.restore_checkpoint(checkpoint)

    def save_recovery_checkpoint(self) -> None:
        """Block until the current step is in storage. On a follower, do nothing."""
        self._checkpoints.save_recovery_checkpoint()

    def _initialize_at_step_zero(self, *, load_initial_weights: bool) -> None:
        plan = self.plan
        initial_weights = read_initial_weights(plan.model_spec, plan.recipe) if load_initial_weights else None
        record = create_training_record(plan, self._dataset, initial_weights.metadata if initial_weights else None)
        if initial_weights:
            validate_selection_images(plan, self._dataset, record)
        self.trainer = build_trainer(plan, self._data_loader, initial_weights)
        self.monitor = TrainingMonitor(self.trainer, self._dataset, record)
        self._checkpoints = CheckpointManager(self.trainer, self.monitor, self.identity)
        self._configured_precision = None
        # Custom code is fingerprinted after its import, so that an edit made before the import is always detected.
        fingerprints = fingerprint_custom_code(plan.recipe)
        fingerprints["initial_weights"] = initial_weights.digest if initial_weights else None
        validate_worker_identity(self.identity, plan.identity.model_copy(update=fingerprints))

    def _rewind_to(self, checkpoint: Checkpoint | None) -> None:
        """Restore `checkpoint`, or return to step zero if there is no checkpoint."""
        if checkpoint:
            self.restore_checkpoint(checkpoint)
            log.info("resuming from step %d", self.trainer.step)
        elif self.trainer.step:
            del self.trainer, self.monitor, self._checkpoints  # avoids holding two training states at once
            self._initialize_at_step_zero(load_initial_weights=True)
        else:
            self.monitor.restore_history(TrainingHistory())  # excludes the wait for other workers from training time
