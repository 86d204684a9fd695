"""Runs workers as local processes, and restarts them as the training operator would."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import torch

from trainyard.distributed.backends.base import JobBackend, JobStatus
from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.scaling import ScaleRequest
from trainyard.errors import InputError
from trainyard.models.checkpoints.layout import SCALE_FILE
from trainyard.runtime.process import SHUTDOWN_GRACE_SECONDS
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage.path import StoragePath


class LocalBackend(JobBackend):
    host = "127.0.0.1"

    def __init__(self, run_directory: StoragePath, settings: LaunchSettings) -> None:
        required_gpu_count = settings.max_workers * settings.processes_per_worker
        uses_gpus = settings.worker_device != "cpu" and (settings.gpus or torch.cuda.is_available())
        if uses_gpus and torch.cuda.device_count() < required_gpu_count:
            raise InputError(
                f"the workers need {required_gpu_count} GPUs, but this machine has {torch.cuda.device_count()}; "
                "lower --workers, or pass --device cpu"
            )
        self._run_directory = run_directory
        self._settings = settings
        self._requested_worker_count = settings.max_workers
        self._agents: dict[int, subprocess.Popen[bytes]] = {}
        #: For each agent that was sent SIGTERM by a scale-down, the time at which it gets SIGKILL.
        self._kill_deadlines: dict[int, float] = {}

    def start(self, worker_config: WorkerConfig) -> None:
        self._worker_config = worker_config
        ScaleRequest(
            writer_id=worker_config.writer_id,
            min_workers=self._settings.min_workers,
            max_workers=self._settings.max_workers,
            worker_count=self._settings.max_workers,
            is_acknowledged=True,
        ).write(self._run_directory)
        self.poll_status()

    def poll_status(self) -> JobStatus:
        if request := self._read_scale_request():
            self._requested_worker_count = min(request.worker_count, self._settings.max_workers)
            if not request.is_acknowledged:
                request.model_copy(update={"is_acknowledged": True}).write(self._run_directory)
        status = JobStatus()
        for index, agent in list(self._agents.items()):
            exit_code = agent.poll()
            if index in self._kill_deadlines:
                if exit_code is not None or time.monotonic() > self._kill_deadlines[index]:
                    self._remove_agent(index)
            elif exit_code:
                status.worker_exits[_format_worker_name(index)] = f"exit code {exit_code}"
                self._remove_agent(index)
            elif index >= self._requested_worker_count:
                agent.terminate()
                self._kill_deadlines[index] = time.monotonic() + SHUTDOWN_GRACE_SECONDS
        for index in set(range(self._requested_worker_count)) - set(self._agents):
            self._agents[index] = self._spawn_agent(index)
        return status

    def restart_worker(self, name: str) -> None:
        for index, agent in self._agents.items():
            if _format_worker_name(index) == name:
                _kill_agent(agent)

    def stop(self) -> None:
        for agent in self._agents.values():
            _kill_agent(agent)
        if self._read_scale_request():
            (self._run_directory / SCALE_FILE).delete()

    def _read_scale_request(self) -> ScaleRequest | None:
        """Return the request addressed to this launcher. A later launcher of the same run overwrites the file."""
        request = ScaleRequest.read(self._run_directory)
        return request if request and request.writer_id == self._worker_config.writer_id else None

    def _spawn_agent(self, index: int) -> subprocess.Popen[bytes]:
        config = self._worker_config.model_copy(update={"first_gpu_index": index * self._worker_config.process_count})
        loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
        return subprocess.Popen(
            [sys.executable, *config.python_arguments, _format_worker_name(index)],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback_interface, "NCCL_SOCKET_IFNAME": loopback_interface},
            stdin=subprocess.PIPE,  # the agent detects the launcher's exit by the end of file on this pipe
            stdout=2,  # the launcher's stdout is reserved for the result
            process_group=0,
        )

    def _remove_agent(self, index: int) -> None:
        _kill_agent(self._agents.pop(index))
        self._kill_deadlines.pop(index, None)


def _kill_agent(agent: subprocess.Popen[bytes]) -> None:
    """Kill `agent` together with its training processes, and reap it."""
    with suppress(ProcessLookupError):
        os.killpg(agent.pid, signal.SIGKILL)
    agent.communicate()


def _format_worker_name(index: int) -> str:
    return f"worker-{index}"
