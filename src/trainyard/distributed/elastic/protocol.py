"""A worker's configuration, and the messages between a training process and the coordinator.

Each message is one line of JSON that holds the sender's complete state.
"""

from typing import Self

from trainyard.schemas.settings.model_steps import DeviceName
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage.documents import FrozenModel

HEARTBEAT_INTERVAL_SECONDS = 0.5
#: The rank that writes the run's files.
LEADER_RANK = 0


class WorkerFailure(FrozenModel):
    message: str
    #: Nonzero if restarting the process would not help, in which case the job fails.
    exit_code: int = 0
    #: Whether restarting the whole job may help.
    is_retryable: bool = False
    has_diverged: bool = False


class WorkerStatus(FrozenModel):
    """Sent by a training process whenever its state changes, and as its heartbeat."""

    writer_id: str
    name: str
    local_rank: int = 0
    is_ready: bool = False
    step: int = 0
    #: The step of the newest checkpoint that this process has written.
    last_stored_step: int = 0
    progress_text: str = ""
    #: The latest generation in which communication with the other ranks failed, and the error that it failed with.
    failed_generation: int = 0
    communication_error: str = ""
    is_finished: bool = False
    #: The process was requested to stop, so its disconnection does not count as a crash.
    is_stopping: bool = False
    failure: WorkerFailure | None = None


class RankAssignment(FrozenModel):
    """The coordinator's reply to each `WorkerStatus`. Also sent to all members when a generation starts."""

    #: 0 while the process has no rank, and must wait.
    generation: int = 0
    rank: int = 0
    world_size: int = 0
    store_port: int = 0
    #: The step of the newest checkpoint that the leader has written.
    last_stored_step: int = 0
    is_finished: bool = False
    #: Set only for the leader, which then saves a recovery checkpoint and exits.
    should_stop: bool = False


class WorkerConfig(FrozenModel):
    """The command-line argument of an agent. The agent reads the recipe from the run directory."""

    data_uri: str
    run_uri: str
    coordinator_host: str
    coordinator_port: int
    #: Distinguishes this job from an earlier one whose coordinator had the same address.
    writer_id: str
    device: DeviceName
    process_count: int
    first_gpu_index: int = 0
    heartbeat_timeout_seconds: float
    is_on_kubernetes: bool

    @classmethod
    def from_settings(
        cls, data_uri: str, run_uri: str, settings: LaunchSettings, host: str, port: int, writer_id: str
    ) -> Self:
        return cls(
            data_uri=data_uri,
            run_uri=run_uri,
            coordinator_host=host,
            coordinator_port=port,
            writer_id=writer_id,
            device=settings.worker_device,
            process_count=settings.processes_per_worker,
            heartbeat_timeout_seconds=settings.frozen_seconds,
            is_on_kubernetes=settings.on == "kubernetes",
        )

    @property
    def python_arguments(self) -> list[str]:
        """The interpreter arguments that start an agent with this configuration."""
        return ["-m", "trainyard.distributed.elastic.entrypoint", self.model_dump_json()]
