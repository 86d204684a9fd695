"""Implements `trainyard scale`, which changes the worker count of a running job."""

import time
from typing import Self

from pydantic import ConfigDict, Field

from trainyard.errors import CorruptDataError, InputError
from trainyard.models.checkpoints.layout import SCALE_FILE
from trainyard.schemas.settings.training import validate_worker_count
from trainyard.storage import is_s3_uri, parse_storage_path
from trainyard.storage.documents import VersionedDocument
from trainyard.storage.path import PathNotFoundError, StoragePath
from trainyard.storage.s3.config import has_explicit_endpoint

ACKNOWLEDGMENT_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.05


class ScaleRequest(VersionedDocument):
    """The file in the run directory through which `scale` reaches the launcher of local workers."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    #: Identifies the launcher that the request is addressed to.
    writer_id: str = Field(alias="writer")
    min_workers: int = Field(alias="least")
    max_workers: int = Field(alias="most")
    worker_count: int = Field(alias="workers")
    #: Set by the launcher once it has read the request. A killed launcher leaves the file, but never sets this.
    is_acknowledged: bool = Field(default=False, alias="accepted")

    @classmethod
    def read(cls, run_directory: StoragePath) -> Self | None:
        """Return the request in `run_directory`, or None if the file is missing or corrupt."""
        path = run_directory / SCALE_FILE
        try:
            return cls.parse_document(path.read(), path)
        except (PathNotFoundError, CorruptDataError):
            return None

    def write(self, run_directory: StoragePath) -> None:
        (run_directory / SCALE_FILE).write(self.model_dump_json().encode())


def scale_job(job: str, worker_count: int, namespace: str | None) -> str:
    """Request `worker_count` workers for `job`, and return a confirmation message.

    `job` is the name of a Kubernetes job in `namespace`, or the path or URI of a run directory.

    Raises:
        InputError: No such job is running, or `worker_count` is outside its range.
    """
    is_accessible = not is_s3_uri(job) or has_explicit_endpoint()
    if is_accessible and (request := ScaleRequest.read(parse_storage_path(job))):
        _scale_local_job(parse_storage_path(job), request, worker_count)
    elif "/" in job and not is_s3_uri(job):
        raise InputError(f"no running job writes to {job}")
    else:
        from trainyard.distributed.kubernetes.api_client import KubernetesClient
        from trainyard.distributed.kubernetes.names import derive_job_name
        from trainyard.distributed.kubernetes.operators import resize_job

        job_name = derive_job_name(parse_storage_path(job)) if is_s3_uri(job) else job
        resize_job(KubernetesClient(namespace), job_name, worker_count)
    return f"{job} now requests {worker_count} workers"


def _scale_local_job(run_directory: StoragePath, request: ScaleRequest, worker_count: int) -> None:
    validate_worker_count(worker_count, request.min_workers, request.max_workers)
    request.model_copy(update={"worker_count": worker_count, "is_acknowledged": False}).write(run_directory)
    deadline = time.monotonic() + ACKNOWLEDGMENT_TIMEOUT_SECONDS
    while (
        (response := ScaleRequest.read(run_directory))
        and response.writer_id == request.writer_id
        and time.monotonic() < deadline
    ):
        if response.is_acknowledged:
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise InputError(f"no running job writes to {run_directory}: the launcher did not acknowledge the request")
