"""A training process, which keeps its data, its state and its CUDA graphs from one generation to the next."""

import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple, NoReturn

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.distributed.elastic.coordinator import CoordinatorClient
from trainyard.distributed.elastic.protocol import (
    LEADER_RANK,
    RankAssignment,
    WorkerConfig,
    WorkerFailure,
    WorkerStatus,
)
from trainyard.distributed.elastic.worker_group import ElasticWorkerGroup
from trainyard.errors import TrainingDivergedError, TrainyardError
from trainyard.models.checkpoints.layout import RECOVERY_FILES, RUN_FILE_PATTERNS, RunIdentity
from trainyard.models.checkpoints.serialization import open_checkpoint_stream, open_spool_stream
from trainyard.runtime.device import initialize_device
from trainyard.schemas.settings.recipe import Recipe
from trainyard.storage import parse_storage_path
from trainyard.storage.writer import RunWriter
from trainyard.training.loop import TrainingSession
from trainyard.training.memory import translate_out_of_memory_errors
from trainyard.training.plan import TrainingPlan
from trainyard.training.run_identity import get_preferred_precision
from trainyard.training.worker_group import MembershipChangedError, StopRequestedError, WorkerGroup

log = logging.getLogger(__name__)

_MAX_TRACEBACK_LENGTH = 20_000
_CHUNK_BYTES = 8 * 2**20


def run_worker(config: WorkerConfig, name: str, dataset: PreparedDataset | None) -> NoReturn:
    """Train as one process of the worker `name`, and exit: with code 0 only if the run has finished.

    `dataset` is the data that the agent has preloaded, or None if this process must load it.
    """
    for signal_number in (signal.SIGTERM, signal.SIGINT):  # the fork inherited the agent's handlers
        signal.signal(signal_number, signal.SIG_DFL)
    local_rank = int(os.environ["LOCAL_RANK"])
    try:
        client = CoordinatorClient(config, WorkerStatus(writer_id=config.writer_id, name=name, local_rank=local_rank))
    except OSError as error:
        log.error("the launcher at %s is unreachable (%s), so the job is aborted", config.coordinator_host, error)
        _abort_job(config)
        os._exit(1)
    try:
        _TrainingProcess(config, client, local_rank).run(dataset)
    except TrainyardError as error:
        failure = WorkerFailure(
            message=str(error),
            exit_code=error.exit_code,
            is_retryable=error.retryable,
            has_diverged=isinstance(error, TrainingDivergedError),
        )
        client.send_status(failure=failure)
        with suppress(StopRequestedError):
            client.wait_for_assignment(after_generation=sys.maxsize)  # until the launcher terminates the job
    except Exception:
        traceback.print_exc()
        client.send_status(failure=WorkerFailure(message=traceback.format_exc()[-_MAX_TRACEBACK_LENGTH:]))
    os._exit(1)  # a normal interpreter shutdown would wait for the other ranks


def _abort_job(config: WorkerConfig) -> None:
    if config.is_on_kubernetes:  # a pod that only exits is restarted, and keeps its GPUs
        from trainyard.distributed.kubernetes.operators import delete_current_job

        delete_current_job(config)
    os.kill(os.getppid(), signal.SIGTERM)


class _RankState(NamedTuple):
    """The payload that each rank contributes to a generation's rendezvous."""

    #: The step count and the validation count. None if the process has not loaded the run's state yet.
    progress: list[int] | None
    preferred_precision: str
    resolved_precision: str | None


class _TrainingProcess:
    def __init__(self, config: WorkerConfig, client: CoordinatorClient, local_rank: int) -> None:
        self._config = config
        self._client = client
        self._local_rank = local_rank
        self._has_state = False
        self._is_leader = False

    def run(self, dataset: PreparedDataset | None) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: self._client.stop_event.set())
        threading.Thread(target=self._handle_stop_request, daemon=True).start()
        run_directory = parse_storage_path(self._config.run_uri)
        dataset = dataset or PreparedDataset(parse_storage_path(self._config.data_uri))
        identity = RunIdentity.read(run_directory)
        recipe = Recipe.parse_stored(identity.recipe)
        plan = TrainingPlan(recipe, dataset.metadata, identity.smooth_shrinking, identity.calibration_images)
        self._device = initialize_device(self._config.device, self._config.first_gpu_index + self._local_rank)
        self._writer = RunWriter(run_directory, "train", RUN_FILE_PATTERNS)
        with translate_out_of_memory_errors(plan):
            self._session = TrainingSession(plan, identity, dataset, self._writer, self._device)
            if identity.precision:  # the run has started, so compile now, before the other ranks have to wait for it
                self._session.resolve_precision([], identity.precision)
            try:
                self._run_generations()
            except StopRequestedError:
                self._session.save_recovery_checkpoint()
                self._exit_after_stop_request()
        os._exit(0)

    def _handle_stop_request(self) -> None:
        """Wait for a stop request. A follower has nothing to save, so it exits without finishing its step."""
        self._client.stop_event.wait()
        with suppress(OSError):
            self._client.send_status(is_stopping=True)
        if not self._is_leader:
            self._exit_after_stop_request()

    def _exit_after_stop_request(self) -> NoReturn:
        with suppress(OSError):
            self._client.send_status(is_stopping=True)
        os._exit(1)  # exit code 0 would mean that the run has finished

    def _run_generations(self) -> None:
        client = self._client
        client.record_activity()
        client.send_status(is_ready=True)  # only after loading, so that no other rank waits for this one to load
        assignment = RankAssignment()
        while not (assignment := client.wait_for_assignment(after_generation=assignment.generation)).is_finished:
            if assignment.rank == LEADER_RANK and not self._is_leader:
                self._become_leader(assignment.generation)
            group = ElasticWorkerGroup(client, assignment, self._config.coordinator_host, self._device)
            try:
                self._synchronize_state(group)
                self._run_training(group)
                # Keep the process group open, because the other ranks may still be using it.
                client.wait_for_assignment(after_generation=assignment.generation)
            except MembershipChangedError as error:
                client.send_status(failed_generation=assignment.generation, communication_error=str(error))
            group.close()

    def _become_leader(self, generation: int) -> None:
        self._is_leader = True
        self._writer.acquire_lease_for_term(self._config.writer_id, generation)
        self._session.become_leader(has_state=self._has_state)
        self._has_state = True

    def _synchronize_state(self, group: ElasticWorkerGroup) -> None:
        """Bring every rank to the leader's state and to one precision.

        A rank that is a step ahead also takes the leader's state, because only the leader knows which checkpoints are
        stored.
        """
        session = self._session
        local_state = _RankState(
            [session.trainer.step, len(session.monitor.validation_history)] if self._has_state else None,
            get_preferred_precision(self._device, session.plan.recipe.precision),
            session.identity.precision,
        )
        states = [_RankState(*payload) for payload in group.rendezvous(local_state)]
        leader_state = states[LEADER_RANK]
        if any(state.progress != leader_state.progress for state in states):
            if self._is_leader:
                checkpoint = session.create_snapshot(RECOVERY_FILES).serialize()
                broadcast_file(group, checkpoint.finalize_stream())
            elif local_state.progress == leader_state.progress:
                discard_file(group, LEADER_RANK)
            else:
                session.restore_checkpoint(
                    open_checkpoint_stream(receive_file(group, LEADER_RANK), "the state received from the leader")
                )
        self._has_state = True
        session.resolve_precision({state.preferred_precision for state in states}, leader_state.resolved_precision)

    def _run_training(self, group: ElasticWorkerGroup) -> None:
        session = self._session

        def report_progress(_fraction: float, text: str) -> None:
            stored_steps = session.checkpoint_writer.checkpoint_steps if session.checkpoint_writer else []
            self._client.send_status(
                step=session.trainer.step, last_stored_step=max(stored_steps, default=0), progress_text=text
            )

        session.run_training_loop(group, report_progress)
        if self._is_leader:
            session.commit_result()
            self._client.send_status(is_finished=True)
            self._client.wait_for_assignment(after_generation=sys.maxsize)


def broadcast_file(group: WorkerGroup, stream: BinaryIO) -> None:
    """Send `stream` to all other ranks in chunks, so that no rank holds the whole file in memory.

    Every other rank must call `receive_file` or `discard_file`.
    """
    group.broadcast(str(stream.seek(0, io.SEEK_END)).encode(), group.rank)
    stream.seek(0)
    while chunk := stream.read(_CHUNK_BYTES):
        group.broadcast(chunk, group.rank)


def receive_file(group: WorkerGroup, source_rank: int) -> BinaryIO:
    """Return a stream with the file that the source rank passes to `broadcast_file`."""
    byte_count = int(group.broadcast(b"", source_rank))
    with open_spool_stream(byte_count) as stream:
        stream.writelines(_receive_chunks(group, source_rank, byte_count))
        stream.flush()
    return stream


def discard_file(group: WorkerGroup, source_rank: int) -> None:
    """Take part in `broadcast_file` without keeping the file. A broadcast is a collective, which needs every rank."""
    for _ in _receive_chunks(group, source_rank, int(group.broadcast(b"", source_rank))):
        pass


def _receive_chunks(group: WorkerGroup, source_rank: int, byte_count: int) -> Iterator[bytes]:
    return (group.broadcast(b"", source_rank) for _ in range(0, byte_count, _CHUNK_BYTES))
