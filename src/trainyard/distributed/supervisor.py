"""The launcher's control loop: starts the coordinator and the workers, monitors them, and always cleans up."""

import logging
import threading
import time
from collections import Counter

from trainyard.distributed.backends.base import JobBackend
from trainyard.distributed.elastic.coordinator import MAX_CONSECUTIVE_FAILURES, Coordinator
from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.errors import TrainyardError
from trainyard.runtime.process import SHUTDOWN_GRACE_SECONDS
from trainyard.runtime.progress import track_progress
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage.path import StoragePath
from trainyard.storage.writer import RunWriter
from trainyard.training.worker_group import StopRequestedError

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = {"local": 0.1, "kubernetes": 1}


def supervise_job(
    data_directory: StoragePath,
    writer: RunWriter,
    total_steps: int,
    settings: LaunchSettings,
    stop_event: threading.Event,
) -> None:
    """Run an elastic job until its leader has committed the run's result.

    Raises:
        StopRequestedError: `stop_event` was set.
        TrainyardError: The job failed, or exceeded `start_seconds` or `timeout_seconds`.
    """
    backend = _create_backend(writer.location, settings)
    coordinator = Coordinator(backend.host, writer.writer_id, settings.min_workers, settings.frozen_seconds)
    worker_config = WorkerConfig.from_settings(
        str(data_directory), str(writer.location), settings, backend.host, coordinator.port, writer.writer_id
    )
    try:
        backend.start(worker_config)
        _monitor_job(backend, coordinator, total_steps, settings, stop_event)
    finally:
        coordinator.end_event.set()
        backend.stop()


def _create_backend(run_directory: StoragePath, settings: LaunchSettings) -> JobBackend:
    if settings.on == "kubernetes":
        from trainyard.distributed.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(run_directory, settings)
    from trainyard.distributed.backends.local import LocalBackend

    return LocalBackend(run_directory, settings)


def _monitor_job(
    backend: JobBackend,
    coordinator: Coordinator,
    total_steps: int,
    settings: LaunchSettings,
    stop_event: threading.Event,
) -> None:
    waiting_since = last_poll_time = time.monotonic()
    run_seconds = 0.0  # excludes the time in a queue, and accumulates across preemptions
    exit_counts: Counter[tuple[str, int]] = Counter()  # by worker name and training step
    pending_reason = last_exit_message = ""
    with track_progress("train") as report_progress:
        while not coordinator.end_event.wait(_POLL_INTERVAL_SECONDS[settings.on]):
            if stop_event.is_set():
                coordinator.request_stop()
                coordinator.end_event.wait(SHUTDOWN_GRACE_SECONDS)
                break
            while not coordinator.unresponsive_workers.empty():
                backend.restart_worker(coordinator.unresponsive_workers.get())
            status = backend.poll_status()
            now = time.monotonic()
            for name, exit_reason in status.worker_exits.items():
                last_exit_message = f"{name} exited: {exit_reason}"
                log.warning("%s", last_exit_message)
                exit_counts[name, coordinator.step] += 1
                if exit_counts[name, coordinator.step] >= MAX_CONSECUTIVE_FAILURES:
                    raise TrainyardError(
                        f"{name} exited {MAX_CONSECUTIVE_FAILURES} times in a row without progress: {exit_reason}"
                    )
            if status.pending_reason and status.pending_reason != pending_reason:
                log.info("%s", status.pending_reason)
            pending_reason = status.pending_reason

            if coordinator.worker_count and coordinator.progress_text:
                progress_text = f"{coordinator.progress_text}  workers: {coordinator.worker_count}"
                report_progress(coordinator.step / total_steps, progress_text)
            if coordinator.worker_count or status.is_queued:
                waiting_since = now
            if not status.is_queued:
                run_seconds += now - last_poll_time
            last_poll_time = now
            if now - waiting_since > settings.start_seconds:
                cause = (
                    pending_reason
                    or last_exit_message
                    or "the workers are running, but have not reached the launcher; see their logs above"
                )
                raise TrainyardError(
                    f"too few workers were ready within start_seconds={settings.start_seconds:g}: {cause}"
                )
            if run_seconds > settings.timeout_seconds:
                raise TrainyardError(f"training did not finish within timeout_seconds={settings.timeout_seconds:g}")
    if not coordinator.is_finished:
        raise coordinator.error or StopRequestedError
