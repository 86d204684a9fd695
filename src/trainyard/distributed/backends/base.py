"""The interface through which the launcher starts, monitors and stops workers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from trainyard.distributed.elastic.protocol import WorkerConfig


@dataclass
class JobStatus:
    #: The exit reason of each worker that has failed since the previous poll, by worker name.
    worker_exits: dict[str, str] = field(default_factory=dict)
    #: Why a worker is not running, if the backend can determine that.
    pending_reason: str = ""
    is_queued: bool = False


class JobBackend(ABC):
    #: The address at which workers reach the launcher.
    host: str

    @abstractmethod
    def start(self, worker_config: WorkerConfig) -> None:
        """Start the maximum number of workers that the launch settings allow."""

    @abstractmethod
    def poll_status(self) -> JobStatus:
        """Return the job's current status. Raise `TrainyardError` if the job cannot continue."""

    @abstractmethod
    def restart_worker(self, name: str) -> None:
        """Kill the unresponsive worker `name`, so that a replacement starts."""

    @abstractmethod
    def stop(self) -> None:
        """Terminate all workers."""
