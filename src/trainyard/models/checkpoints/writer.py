"""Writes checkpoints and TensorBoard events on a background thread, and applies the retention policy."""

import io
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import BinaryIO

from trainyard.models.checkpoints.layout import (
    CHECKPOINT_FILES,
    EVENT_FILES,
    RECOVERY_FILES,
    RUN_IDENTITY_FILE,
    StepFilePattern,
)
from trainyard.models.checkpoints.reader import BestCheckpoint, RunReader, get_recorded_metrics, select_best_checkpoint
from trainyard.models.checkpoints.serialization import Checkpoint, SerializedCheckpoint
from trainyard.runtime.histogram import Histogram
from trainyard.schemas.results.training import TrainingHistory
from trainyard.schemas.settings.recipe import Recipe
from trainyard.storage.writer import RunWriter

_MAX_PENDING_WRITES = 4
_MAX_PENDING_BYTES = 2**31
_RETAINED_RECOVERY_COUNT = 2  # the older checkpoint is the fallback if the newer is corrupt


def compute_max_pending_writes(checkpoint_bytes: int) -> int:
    """Return how many checkpoints may be queued for slow storage before training blocks."""
    return max(min(_MAX_PENDING_BYTES // checkpoint_bytes, _MAX_PENDING_WRITES), 1)


@dataclass(frozen=True)
class CheckpointSnapshot:
    """A cheap copy of the training state. `serialize` may be slow, and runs on the writer's thread."""

    step: int
    file_pattern: StepFilePattern
    serialize: Callable[[], SerializedCheckpoint]
    write_events: bool = True  # False while the validation of `step` is pending
    histograms: dict[str, Histogram] = field(default_factory=dict)


class CheckpointWriter:
    """Writes snapshots in order and stops at the first failure, so the stored checkpoints never have a gap."""

    def __init__(self, output: RunWriter, recipe: Recipe) -> None:
        self._output = output
        self._keep_count = recipe.keep
        self._selection_metric = recipe.selection_metric
        self._reader = RunReader(output.location)
        self._stored_steps = {
            pattern: pattern.parse_steps(self._reader.files)
            for pattern in (CHECKPOINT_FILES, RECOVERY_FILES, EVENT_FILES)
        }
        self._executor = ThreadPoolExecutor(1, "checkpoints")
        self._pending_writes: deque[Future[None]] = deque()
        self._write_error: BaseException | None = None

    @property
    def checkpoint_steps(self) -> list[int]:
        return self._stored_steps[CHECKPOINT_FILES]

    def select_best(self, history: TrainingHistory) -> BestCheckpoint:
        """Select the best stored checkpoint by the validation metrics in `history`."""
        return select_best_checkpoint(get_recorded_metrics(history, self.checkpoint_steps), self._selection_metric)

    def rewind_to_latest_valid(self) -> Checkpoint | None:
        """Return the latest valid checkpoint, and delete the files of all later steps."""
        latest = self._reader.open_latest_checkpoint()
        for pattern, steps in self._stored_steps.items():
            self._delete_files(pattern, [step for step in steps if not latest or step > latest.metadata.step])
        return latest

    def submit_snapshot(self, snapshot: CheckpointSnapshot) -> None:
        self._pending_writes.append(self._executor.submit(self._write_unless_failed, snapshot))

    def raise_if_failed(self) -> None:
        """Raise the error of any failed write, without blocking."""
        self.wait_for_writes(len(self._pending_writes))

    def wait_for_writes(self, max_pending: int = 0) -> None:
        """Block until at most `max_pending` writes are pending, and raise the error of any failed write."""
        while self._pending_writes and (len(self._pending_writes) > max_pending or self._pending_writes[0].done()):
            self._pending_writes.popleft().result()

    def close(self) -> None:
        """Finish all writes, delete the recovery checkpoints, and register the remaining files with the output."""
        self.wait_for_writes()
        self._delete_files(RECOVERY_FILES, self._stored_steps[RECOVERY_FILES])
        self._output.register_existing_file(RUN_IDENTITY_FILE)
        for pattern, steps in self._stored_steps.items():
            for step in steps:
                self._output.register_existing_file(pattern.format_name(step))

    def _write_unless_failed(self, snapshot: CheckpointSnapshot) -> None:
        if self._write_error:
            raise self._write_error
        try:
            self._write_snapshot(snapshot)
        except BaseException as error:
            self._write_error = error
            raise

    def _write_snapshot(self, snapshot: CheckpointSnapshot) -> None:
        serialized = snapshot.serialize()
        history = serialized.metadata.history or TrainingHistory()
        self._write_file(snapshot.file_pattern, snapshot.step, serialized.finalize_stream())
        last_event_step = max(self._stored_steps[EVENT_FILES], default=0)
        if snapshot.write_events and last_event_step < snapshot.step:
            events = _encode_new_events(history, snapshot, last_event_step)
            self._write_file(EVENT_FILES, snapshot.step, io.BytesIO(events))
        self._delete_files(RECOVERY_FILES, self._stored_steps[RECOVERY_FILES][:-_RETAINED_RECOVERY_COUNT])
        if self._keep_count and self.checkpoint_steps:
            best_step = self.select_best(history).step
            expired_steps = [step for step in self.checkpoint_steps[: -self._keep_count] if step != best_step]
            self._delete_files(CHECKPOINT_FILES, expired_steps)

    def _write_file(self, pattern: StepFilePattern, step: int, content: BinaryIO) -> None:
        self._output.write_stream(pattern.format_name(step), content)
        self._stored_steps[pattern] = sorted({*self._stored_steps[pattern], step})

    def _delete_files(self, pattern: StepFilePattern, steps: list[int]) -> None:
        for step in steps:
            self._output.delete(pattern.format_name(step))
        self._stored_steps[pattern] = [step for step in self._stored_steps[pattern] if step not in steps]


def _encode_new_events(history: TrainingHistory, snapshot: CheckpointSnapshot, last_event_step: int) -> bytes:
    # Imported on the writer's thread, so that the import does not delay the start of training.
    from trainyard.runtime.tensorboard_events import SummaryValues, encode_events

    events: list[tuple[int, SummaryValues]] = [
        (point.step, {f"{split}/{name}": value for name, value in point.model_dump(exclude={"step"}).items()})
        for split, points in (("train", history.training), ("validation", history.validation))
        for point in points
        if point.step > last_event_step
    ]
    if snapshot.histograms:
        events.append((snapshot.step, snapshot.histograms))
    return encode_events(events)
