"""An interrupted run ends with every scheduled checkpoint after it resumes."""

import os
import signal
import threading

import pytest

from tests.fixtures.commands import assert_same_state, list_checkpoint_steps, load_final_checkpoint
from tests.fixtures.training_builders import build_test_session, capture_checkpoint
from trainyard.errors import TransientError
from trainyard.models.checkpoints.writer import CheckpointWriter
from trainyard.storage.path import LocalPath, StorageError
from trainyard.training.monitor import Validator
from trainyard.training.trainer import Trainer
from trainyard.training.worker_group import MembershipChangedError, WorkerGroup

CHECKPOINT_EVERY_2_STEPS = ["checkpoint_every=2", "steps=12"]


@pytest.mark.parametrize("failing_step", [2, 6])
def test_failed_write_leaves_no_checkpoint_gap_after_resume(run_training, tmp_path, monkeypatch, failing_step):
    write_stream, submit_snapshot = LocalPath.write_stream, CheckpointWriter.submit_snapshot
    later_snapshot_queued = threading.Event()

    def submit_and_notify(writer, snapshot):
        submit_snapshot(writer, snapshot)
        if snapshot.step == failing_step + 4:
            later_snapshot_queued.set()

    def write_or_fail(location, content):
        if location.name == f"step-{failing_step:010}.safetensors":
            later_snapshot_queued.wait(60)
            raise StorageError("the store is full")
        write_stream(location, content)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "submit_snapshot", submit_and_notify)
        patch.setattr(LocalPath, "write_stream", write_or_fail)
        with pytest.raises(StorageError, match="full"):
            run_training(*CHECKPOINT_EVERY_2_STEPS)
    assert (
        run_training(*CHECKPOINT_EVERY_2_STEPS).checkpoints
        == list_checkpoint_steps(tmp_path / "run")
        == [2, 4, 6, 8, 10, 12]
    )


class InterruptingWorkerGroup(WorkerGroup):
    """A worker group that reports a membership change when `session` reaches `step`."""

    def __init__(self, session, step):
        super().__init__()
        self._session, self._step = session, step

    def raise_if_interrupted(self):
        if self._session.trainer.step == self._step:
            raise MembershipChangedError


def train_until_step(session, step):
    with pytest.raises(MembershipChangedError):
        session.run_training_loop(InterruptingWorkerGroup(session, step), lambda *_: None)


@pytest.mark.parametrize(
    ("stored_step", "join_step", "expected_resume_step"), [(3, 7, 2), (1, 5, 0), (3, 3, 9), (7, 7, 9)]
)
def test_leader_failure_after_join_leaves_no_checkpoint_gap(
    run_training, sample_data, tmp_path, stored_step, join_step, expected_resume_step
):
    """The leader has written only the checkpoints up to `stored_step` when it fails, at step 9."""
    run = tmp_path / "run"
    leader = build_test_session(sample_data, run, *CHECKPOINT_EVERY_2_STEPS)
    leader.become_leader(has_state=False)
    train_until_step(leader, stored_step)
    leader.checkpoint_writer.wait_for_writes()
    leader._checkpoints.writer = None
    train_until_step(leader, join_step)

    successor = build_test_session(sample_data, run, *CHECKPOINT_EVERY_2_STEPS)
    successor.restore_checkpoint(capture_checkpoint(leader))
    train_until_step(successor, 9)
    successor.become_leader(has_state=True)
    assert successor.trainer.step == expected_resume_step
    successor.run_training_loop(WorkerGroup(), lambda *_: None)
    assert successor.commit_result().checkpoints == list_checkpoint_steps(run) == [2, 4, 6, 8, 10, 12]
    run_training(*CHECKPOINT_EVERY_2_STEPS, "precision=fp32", out="uninterrupted")
    assert_same_state(tmp_path / "uninterrupted", run)


@pytest.mark.parametrize(
    ("patched_class", "method_name", "call_number", "step"),
    [(Trainer, "train_step", 6, 6), (Validator, "compute_metrics", 2, 8)],
)
def test_sigterm_saves_checkpoint_of_current_step(
    run_training, tmp_path, monkeypatch, patched_class, method_name, call_number, step
):
    """SIGTERM arrives during a training step, or during the validation that precedes a checkpoint."""
    original_method, call_counter = getattr(patched_class, method_name), iter(range(1, 99))

    def send_sigterm_and_call(*arguments):
        if next(call_counter) == call_number:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_method(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(patched_class, method_name, send_sigterm_and_call)
        with pytest.raises(TransientError, match="stopped by SIGTERM"):
            run_training("validate_every=4")
    assert load_final_checkpoint(tmp_path / "run").metadata.step == step
    assert "SIGTERM" in (tmp_path / "run/failure.txt").read_text()
    assert run_training("validate_every=4").checkpoints == [4, 8, 12]
    run_training("validate_every=4", out="uninterrupted")
    assert_same_state(tmp_path / "uninterrupted", tmp_path / "run")
