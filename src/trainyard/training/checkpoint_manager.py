"""Schedules, captures and restores one worker's checkpoints, and keeps them complete across a leader failover."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from trainyard.models.checkpoints.layout import CHECKPOINT_FILES, RECOVERY_FILES, RunIdentity, StepFilePattern
from trainyard.models.checkpoints.serialization import (
    MAX_IN_MEMORY_BYTES,
    Checkpoint,
    SerializedCheckpoint,
)
from trainyard.models.checkpoints.writer import CheckpointSnapshot, CheckpointWriter, compute_max_pending_writes
from trainyard.runtime.histogram import Histogram
from trainyard.training.memory import release_heap_if_large
from trainyard.training.monitor import TrainingMonitor, capture_step_tensors
from trainyard.training.trainer import Trainer

log = logging.getLogger(__name__)


class CheckpointManager:
    """The checkpoint bookkeeping of one worker.

    Every worker takes a snapshot at each scheduled checkpoint. The leader submits the snapshot to its `writer`. A
    follower retains the snapshot until the leader has stored that step, and writes it if the leader fails first.
    """

    def __init__(
        self,
        trainer: Trainer,
        monitor: TrainingMonitor,
        identity: RunIdentity,
    ) -> None:
        #: None on a follower.
        self.writer: CheckpointWriter | None = None
        self._trainer = trainer
        self._plan = trainer.plan
        self._monitor = monitor
        self._identity = identity
        self._max_pending_writes = compute_max_pending_writes(trainer.state.nbytes)
        self._retained_snapshots: deque[CheckpointSnapshot] = deque(maxlen=self._max_pending_writes + 1)
        self._last_saved_step = 0
        self._last_save_time = time.monotonic()

    def save_if_due(self) -> None:
        """Save a scheduled checkpoint, or on the leader a recovery checkpoint every `checkpoint_seconds`."""
        step = self._trainer.step
        if step <= self._last_saved_step:
            return
        if self._monitor.is_checkpoint_due(step):
            self._wait_for_writer_capacity()
            snapshot = self.create_snapshot(CHECKPOINT_FILES)
            if self.writer and self._plan.recipe.histograms:
                snapshot = replace(snapshot, histograms=capture_step_tensors(self._trainer, Histogram.from_tensor))
            self._save_snapshot(snapshot)
        elif self.writer and time.monotonic() - self._last_save_time >= self._plan.recipe.checkpoint_seconds:
            self._wait_for_writer_capacity()
            self._save_snapshot(self.create_snapshot(RECOVERY_FILES))

    def save_recovery_checkpoint(self) -> None:
        """Block until the current step is in storage. On a follower, do nothing."""
        if not self.writer:
            return
        step = self._trainer.step
        if step > self._last_saved_step:
            self._save_snapshot(self.create_snapshot(RECOVERY_FILES))
        self.writer.wait_for_writes()
        if step:
            log.info("saved step %d; train again with the same output location to resume", step)

    def raise_if_write_failed(self) -> None:
        """Raise the error of a failed background write, without waiting for pending writes."""
        if self.writer:
            self.writer.raise_if_failed()

    def create_snapshot(self, file_pattern: StepFilePattern) -> CheckpointSnapshot:
        """Capture the current step without synchronizing with the device.

        The snapshot's `serialize` waits for the copy, and raises `TrainingDivergedError` if the run has diverged.
        """
        step = self._trainer.step
        state = self._trainer.state
        build_history = self._monitor.capture_history()
        write_events = not self._monitor.is_validation_due

        def serialize_tensors(tensors: dict[str, Tensor]) -> SerializedCheckpoint:
            fields = self._identity.model_dump(include={"recipe", "code", "pretrained_licenses"})
            fields |= {"step": step, "history": build_history(tensors)}
            metadata = self._monitor.training_record.model_copy(update=fields)
            return SerializedCheckpoint.from_checkpoint(Checkpoint(metadata, tensors))

        # A large state on the CPU is serialized to a file immediately, which avoids a copy in memory.
        if state.values.is_cpu and state.nbytes > MAX_IN_MEMORY_BYTES:
            serialized = serialize_tensors(state.get_checkpoint_tensors())
            return CheckpointSnapshot(step, file_pattern, lambda: serialized, write_events)
        wait_for_tensors = state.copy_to_host_async()
        return CheckpointSnapshot(step, file_pattern, lambda: serialize_tensors(wait_for_tensors()), write_events)

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Replace the training state, step and history with those of `checkpoint`."""
        self._trainer.state.load_checkpoint_tensors(checkpoint.tensors)
        release_heap_if_large(self._trainer.state.weights)
        self._trainer.step = checkpoint.metadata.step
        self._monitor.restore_checkpoint(checkpoint.metadata)
        self._last_saved_step = 0

    def discard_stored_snapshots(self, last_stored_step: int) -> None:
        """Release the retained snapshots up to `last_stored_step`, which the leader has written."""
        while self._retained_snapshots and self._retained_snapshots[0].step <= last_stored_step:
            self._retained_snapshots.popleft()

    def find_unwritten_snapshots(self, writer: CheckpointWriter) -> list[CheckpointSnapshot] | None:
        """Return the snapshots that a failed leader did not store, or None if this worker joined too late for one."""
        snapshots_by_step = {snapshot.step: snapshot for snapshot in self._retained_snapshots}
        interval = self._plan.recipe.strategy.steps_per_sync
        sync_steps = range(max(writer.checkpoint_steps, default=0) + interval, self._trainer.step, interval)
        missing_steps = [step for step in sync_steps if self._monitor.is_checkpoint_due(step)]
        if not snapshots_by_step.keys() >= set(missing_steps):
            return None
        return [snapshots_by_step[step] for step in missing_steps]

    def start_writing(
        self, writer: CheckpointWriter, identity: RunIdentity, unwritten_snapshots: Iterable[CheckpointSnapshot]
    ) -> None:
        """Take the leader's role for the run with the stored `identity`, and submit `unwritten_snapshots` first."""
        self.writer = writer
        self._identity = identity
        self._last_saved_step = max(writer.checkpoint_steps, default=0)
        self._last_save_time = time.monotonic()
        for snapshot in unwritten_snapshots:
            self._save_snapshot(snapshot)
        self._retained_snapshots.clear()

    def _wait_for_writer_capacity(self) -> None:
        """Apply backpressure before a snapshot is taken, so that slow storage cannot exhaust host memory."""
        if self.writer:
            self.writer.wait_for_writes(self._max_pending_writes - 1)

    def _save_snapshot(self, snapshot: CheckpointSnapshot) -> None:
        if self.writer:
            self.writer.submit_snapshot(snapshot)
        else:
            self._retained_snapshots.append(snapshot)
        self._last_saved_step = snapshot.step
        self._last_save_time = time.monotonic()
