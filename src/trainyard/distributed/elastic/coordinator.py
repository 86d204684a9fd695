"""The coordinator, which assigns ranks to the training processes, and the client through which they reach it.

Membership has a single authority, so a network partition cannot split a job into two groups.
"""

import asyncio
import logging
import os
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

import tenacity
from torch.distributed import TCPStore

from trainyard.distributed.elastic.protocol import (
    HEARTBEAT_INTERVAL_SECONDS,
    LEADER_RANK,
    RankAssignment,
    WorkerConfig,
    WorkerFailure,
    WorkerStatus,
)
from trainyard.errors import InputError, TrainingDivergedError, TrainyardError, TransientError
from trainyard.training.worker_group import StopRequestedError

log = logging.getLogger(__name__)

#: The job fails once one worker has failed this many times without a training step in between.
MAX_CONSECUTIVE_FAILURES = 3
#: The job fails once this many generations with the same members have failed without a training step in between.
_MAX_FAILED_GENERATIONS = 5
#: Heartbeats come from a separate thread, which a deadlock would not block. They therefore stop once the training
#: thread has been inactive for this long.
STALL_TIMEOUT_SECONDS = 900


@dataclass(eq=False)
class _Member:
    """A training process that is connected to the coordinator."""

    connection: asyncio.StreamWriter
    status: WorkerStatus


class Coordinator:
    """Tracks the membership of the worker group on a background thread, and hosts the rendezvous store.

    Attributes:
        port: The port that `CoordinatorClient` connects to.
        step: The highest training step that any process has reported.
        progress_text: The leader's latest progress line.
        is_finished: Whether the leader has committed the run's result.
        error: The first error that ended the job.
        unresponsive_workers: The names of workers whose heartbeat timed out, for the launcher to restart.
        end_event: Set once the job has finished, failed or stopped.
    """

    def __init__(self, host: str, writer_id: str, min_workers: int, heartbeat_timeout_seconds: float) -> None:
        self.step = 0
        self.progress_text = ""
        self.is_finished = False
        self.error: TrainyardError | None = None
        self.unresponsive_workers: SimpleQueue[str] = SimpleQueue()
        self.end_event = threading.Event()
        self._writer_id = writer_id
        self._min_workers = min_workers
        self._heartbeat_timeout_seconds = heartbeat_timeout_seconds
        self._is_stopping = False
        self._generation = 0
        self._failed_generation_count = 0
        self._members: list[_Member] = []  # in order of joining, so that the leader changes only when it disconnects
        self._consecutive_failures: Counter[str] = Counter()

        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener, store_listener = (socket.create_server((host, 0), family=family) for _ in range(2))
        self.port = listener.getsockname()[1]
        store_port = store_listener.getsockname()[1]
        self._store = TCPStore(
            host, store_port, is_master=True, wait_for_workers=False, master_listen_fd=store_listener.detach()
        )
        threading.Thread(target=asyncio.run, args=[self._serve_forever(listener)], daemon=True).start()

    @property
    def worker_count(self) -> int:
        """The number of workers in the group, or 0 before the first generation."""
        return self._count_ready_workers() if self._generation else 0

    def request_stop(self) -> None:
        """Request the leader to save a recovery checkpoint and exit. `end_event` is set once it has disconnected."""
        self._is_stopping = True
        if not self.worker_count:
            self.end_event.set()

    async def _serve_forever(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._handle_connection, sock=listener, limit=2**20)
        await server.serve_forever()

    async def _handle_connection(self, reader: asyncio.StreamReader, connection: asyncio.StreamWriter) -> None:
        member = None
        try:
            while line := await asyncio.wait_for(reader.readline(), self._heartbeat_timeout_seconds):
                status = WorkerStatus.model_validate_json(line)
                if status.writer_id != self._writer_id:
                    break
                member = member or _Member(connection, status)
                member.status = status
                self._handle_status(member)
        except TimeoutError:
            if member:
                log.warning(
                    "%s sent no heartbeat within frozen_seconds=%g", member.status.name, self._heartbeat_timeout_seconds
                )
                self.unresponsive_workers.put(member.status.name)
        except (OSError, ValueError):
            pass  # the connection failed, or the client does not use this protocol
        connection.close()
        if member and not self.end_event.is_set():
            self._handle_disconnection(member)

    def _handle_status(self, member: _Member) -> None:
        status = member.status
        if status.step > self.step:
            self.step = status.step
            self._failed_generation_count = 0
            self._consecutive_failures.clear()
        if self._is_leader(member):
            self.progress_text = status.progress_text

        if status.failure and status.failure.exit_code:
            self._fail_job(_convert_failure_to_error(status.failure))
        elif status.is_finished:
            self.is_finished = True
            self.end_event.set()
        elif status.is_ready and member not in self._members:
            self._members.append(member)
            self._handle_membership_change(f"{status.name} joined")
        elif status.failed_generation == self._generation > 0:
            self._failed_generation_count += 1
            if self._failed_generation_count >= _MAX_FAILED_GENERATIONS:
                message = f"the workers reach the launcher but not each other: {status.communication_error}"
                self._fail_job(TrainyardError(message))
            self._start_generation()
        self._send_assignment(member)

    def _handle_disconnection(self, member: _Member) -> None:
        status = member.status
        if self._is_stopping and self._is_leader(member):
            self.end_event.set()
            return
        if not status.is_stopping:
            self._consecutive_failures[f"{status.name}/{status.local_rank}"] += 1
        if max(self._consecutive_failures.values(), default=0) >= MAX_CONSECUTIVE_FAILURES:
            message = f"{status.name} failed {MAX_CONSECUTIVE_FAILURES} times in a row without progress"
            if status.failure:
                message += f":\n{status.failure.message}"
            else:
                message += ", and reported no error: the process was killed, or ran out of memory"
            self._fail_job(TrainyardError(message))
        if member in self._members:
            self._members.remove(member)
            self._handle_membership_change(f"{status.name} left")

    def _handle_membership_change(self, description: str) -> None:
        self._failed_generation_count = 0
        log.info("%s at step %d; workers now: %d", description, self.step, self._count_ready_workers())
        self._start_generation()

    def _start_generation(self) -> None:
        # `min_workers` applies only to the first generation, because the result is the same for any worker count.
        if self._generation or self._count_ready_workers() >= self._min_workers:
            self._generation += 1
            for member in self._members:
                self._send_assignment(member)

    def _send_assignment(self, member: _Member) -> None:
        assignment = RankAssignment(is_finished=self.is_finished)
        if member in self._members and not self.is_finished:
            assignment = RankAssignment(
                generation=self._generation,
                rank=self._members.index(member),
                world_size=len(self._members),
                store_port=self._store.port,
                last_stored_step=self._members[LEADER_RANK].status.last_stored_step,
                should_stop=self._is_stopping and self._is_leader(member),
            )
        with suppress(OSError):
            member.connection.write(assignment.model_dump_json().encode() + b"\n")

    def _fail_job(self, error: TrainyardError) -> None:
        self.error = self.error or error
        self.end_event.set()

    def _is_leader(self, member: _Member) -> bool:
        return bool(self._members) and self._members[LEADER_RANK] is member

    def _count_ready_workers(self) -> int:
        """Count the distinct workers among the members. A worker with several GPUs has several members."""
        return len({member.status.name for member in self._members})


def _convert_failure_to_error(failure: WorkerFailure) -> TrainyardError:
    if failure.exit_code == InputError.exit_code:
        return InputError(failure.message)
    if failure.has_diverged:
        return TrainingDivergedError(failure.message)
    return TransientError(failure.message) if failure.is_retryable else TrainyardError(failure.message)


class CoordinatorClient:
    """A training process's connection to the coordinator.

    The constructor raises `OSError` if the coordinator is unreachable. If the connection is lost later, the process
    exits, and its agent restarts it.

    Attributes:
        assignment: The coordinator's latest message.
        stop_event: Set by SIGTERM, or by an assignment with `should_stop`.
    """

    def __init__(self, config: WorkerConfig, status: WorkerStatus) -> None:
        self.assignment = RankAssignment()
        self.stop_event = threading.Event()
        self._status = status
        self._assignment_condition = threading.Condition()
        self._send_lock = threading.Lock()
        self.record_activity()
        retry_policy = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OSError),
            stop=tenacity.stop_after_delay(config.heartbeat_timeout_seconds),
            wait=tenacity.wait_fixed(HEARTBEAT_INTERVAL_SECONDS),
            reraise=True,
        )
        retry_policy(self._open_connection, config)
        for target in (self._receive_assignments, self._send_heartbeats):
            threading.Thread(target=target, daemon=True).start()

    def send_status(self, **updates: object) -> None:
        """Apply `updates` to the fields of this process's `WorkerStatus`, and send the whole status."""
        with self._send_lock:
            self._status = self._status.model_copy(update=updates)
            self._socket.sendall(self._status.model_dump_json().encode() + b"\n")

    def record_activity(self) -> None:
        """Restart the stall timeout. The training thread calls this to keep the heartbeats going."""
        self._last_activity_time = time.monotonic()

    def wait_for_assignment(self, after_generation: int) -> RankAssignment:
        """Block until a generation later than `after_generation` starts, or the run finishes.

        Raises:
            StopRequestedError: `stop_event` was set first.
        """
        with self._assignment_condition:
            while not (self.assignment.is_finished or self.assignment.generation > after_generation):
                if self.stop_event.is_set():
                    raise StopRequestedError
                self.record_activity()
                self._assignment_condition.wait(HEARTBEAT_INTERVAL_SECONDS)
            return self.assignment

    def _open_connection(self, config: WorkerConfig) -> None:
        address = (config.coordinator_host, config.coordinator_port)
        self._socket = socket.create_connection(address, config.heartbeat_timeout_seconds)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")
        self.send_status()
        if not self._reader.readline():
            raise ConnectionRefusedError("the address now belongs to another job's launcher")

    def _send_heartbeats(self) -> None:
        with suppress(OSError):
            while not self._status.is_ready or time.monotonic() - self._last_activity_time < STALL_TIMEOUT_SECONDS:
                self.send_status()
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)

    def _receive_assignments(self) -> None:
        with suppress(OSError, ValueError):
            for line in self._reader:
                with self._assignment_condition:
                    self.assignment = RankAssignment.model_validate_json(line)
                    if self.assignment.should_stop:
                        self.stop_event.set()
                    self._assignment_condition.notify_all()
                if self.assignment.is_finished:
                    return
        log.error("lost the connection to the launcher")
        # Exit immediately, from this thread: a process that is no longer a member must not write to the run directory.
        os._exit(1)
