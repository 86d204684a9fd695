"""Runs workers on Kubernetes, through the training operator that the cluster has installed."""

import logging
import socket
import threading
import time

from trainyard.distributed.backends.base import JobBackend, JobStatus
from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.kubernetes.api_client import POD, SECRET, KubernetesClient, KubernetesObject
from trainyard.distributed.kubernetes.argo_workflow import ArgoWorkflow
from trainyard.distributed.kubernetes.names import WRITER_LABEL, derive_job_name
from trainyard.distributed.kubernetes.object_store import (
    INITIAL_AWS_VARIABLES,
    read_launcher_config,
    resolve_store_config,
)
from trainyard.distributed.kubernetes.operators import delete_existing_objects, detect_operator
from trainyard.distributed.kubernetes.pods import (
    PodSpecBuilder,
    StartupErrorTimer,
    describe_exit,
    describe_scheduling_delay,
    describe_startup_error,
    get_container_status,
    get_step_container,
    get_terminated_state,
)
from trainyard.errors import TrainyardError, TransientError
from trainyard.runtime.progress import LOG_PREFIX
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage.documents import RESULT_FILE
from trainyard.storage.path import StoragePath

log = logging.getLogger(__name__)

#: How long `stop` waits for the workers' last log lines.
_LOG_DRAIN_TIMEOUT_SECONDS = 2


class KubernetesBackend(JobBackend):
    """The backend of a launcher that runs in a pod. The job is owned by that pod, and is deleted with it."""

    def __init__(self, run_directory: StoragePath, settings: LaunchSettings) -> None:
        self._cluster = cluster = KubernetesClient(settings.namespace)
        self._operator = detect_operator(cluster)
        self._kind = self._operator.kind
        self._job_name = derive_job_name(run_directory)
        self._run_directory = run_directory
        if not (launcher_pod := cluster.get_current_pod()):
            raise TrainyardError(f"this pod is not in namespace {cluster.namespace!r}, so it cannot own a job there")
        # The kubelet reports `podIP` shortly after the container starts. The hosts file has it from the start.
        self.host = launcher_pod["status"].get("podIP") or socket.gethostbyname(socket.gethostname())
        self._workflow = ArgoWorkflow.from_pod(cluster, launcher_pod)
        launcher_config = read_launcher_config(cluster, self._workflow)
        store = resolve_store_config(str(run_directory), settings, launcher_config, INITIAL_AWS_VARIABLES)
        credentials = store.collect_forwarded_credentials(get_step_container(launcher_pod))
        self._pod_builder = PodSpecBuilder(settings, store, cluster.namespace, launcher_pod, credentials)
        self._writer_id = ""
        self._pods: list[KubernetesObject] = []
        self._log_threads: dict[str, threading.Thread] = {}  # by container ID
        self._exited_container_ids: set[str] = set()
        self._startup_error_timer = StartupErrorTimer()

    def start(self, worker_config: WorkerConfig) -> None:
        self._writer_id = worker_config.writer_id
        delete_existing_objects(self._cluster, self._kind, self._job_name, self._operator.find_jobs)
        if self._pod_builder.forwarded_credentials:
            self._cluster.create_object(SECRET, self._pod_builder.build_secret(self._writer_id))
        for manifest in self._operator.build_manifests(self._pod_builder, worker_config):
            self._cluster.create_object(self._kind, manifest)
        log.info("created %s %s in namespace %s", self._kind.name, self._job_name, self._cluster.namespace)
        log.info("to resize the job: trainyard scale %s N --namespace %s", self._job_name, self._cluster.namespace)
        log.info(
            "to view live metrics, set S3_ENDPOINT and the store's credentials, and run: tensorboard --logdir %s",
            f"s3://{str(self._run_directory).partition('://')[2]}/tensorboard",
        )

    def poll_status(self) -> JobStatus:
        if not (jobs := self._operator.find_jobs_by_writer(self._job_name, self._writer_id)):
            raise TransientError(f"{self._kind.name} {self._job_name} was deleted or replaced")
        self._pods = self._cluster.list_objects(POD, WRITER_LABEL, self._writer_id)
        status = JobStatus(is_queued=self._operator.is_queued(jobs))
        for pod in self._pods:
            self._start_log_forwarding(pod)
            terminated_state = get_terminated_state(pod)
            container_id = terminated_state.get("containerID", "")
            if terminated_state.get("exitCode") and container_id not in self._exited_container_ids:
                self._exited_container_ids.add(container_id)
                if "deletionTimestamp" not in pod["metadata"]:
                    status.worker_exits[pod["metadata"]["name"]] = describe_exit(pod)
        # KFP's Terminate action does not signal this process, and without a running worker nothing deletes the job.
        has_running_pod = any(pod["status"].get("phase") == "Running" for pod in self._pods)
        if not has_running_pod and self._workflow and self._workflow.is_terminated():
            raise TrainyardError("the run was terminated")
        for job in jobs:
            self._handle_job_conditions(job)

        startup_errors = [describe_startup_error(pod) for pod in self._pods]
        self._startup_error_timer.record_error(startup_errors[0] if startup_errors and all(startup_errors) else "")
        reasons = [
            self._describe_pending_job(jobs[0], status.is_queued),
            *startup_errors,
            *map(describe_scheduling_delay, self._pods),
        ]
        status.pending_reason = next(filter(None, reasons), "")
        return status

    def restart_worker(self, name: str) -> None:
        for pod in self._pods:
            if pod["metadata"]["name"] == name:
                self._cluster.delete_object(POD, pod, gracePeriodSeconds=0)

    def stop(self) -> None:
        for job in self._operator.find_jobs_by_writer(self._job_name, self._writer_id):
            self._cluster.delete_object(self._kind, job)
            log.info("deleted %s %s", self._kind.name, job["metadata"]["name"])
        deadline = time.monotonic() + _LOG_DRAIN_TIMEOUT_SECONDS
        for thread in self._log_threads.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _handle_job_conditions(self, job: KubernetesObject) -> None:
        """Replace `job` if it has failed and the operator allows that. Raise if `job` has ended without a result."""
        display_name = f"{self._kind.name} {job['metadata']['name']}"
        if condition := _find_true_condition(job, "Failed"):
            message = f"{display_name} failed: {condition.get('message', condition.get('reason'))}"
            if not self._operator.replace_failed_job(job):
                raise TrainyardError(message)
            log.warning("%s; created a replacement", message)
        if _find_true_condition(job, "Succeeded", "Complete") and not (self._run_directory / RESULT_FILE).exists():
            raise TrainyardError(f"{display_name} is marked as succeeded, but the run has no {RESULT_FILE}")

    def _describe_pending_job(self, job: KubernetesObject, is_queued: bool) -> str:
        """Return why `job` has no pods, or an empty string if it has pods and is not queued."""
        if is_queued:
            return "the job is suspended, which is expected while it waits in a queue"
        if self._pods:
            return ""
        if not job.get("status"):
            return "the job has no status and no pods yet; if this persists, the training operator is not running"
        command = f"kubectl describe {self._kind.plural} {job['metadata']['name']}"
        return f"the operator has created no pods yet; if this persists, run `{command}`"

    def _start_log_forwarding(self, pod: KubernetesObject) -> None:
        """Copy the log of the current container of `pod` to this process's log, unless a thread already does."""
        container_status = get_container_status(pod)
        pod_name = pod["metadata"]["name"]
        if not (container_id := container_status.get("containerID")) or container_id in self._log_threads:
            return

        def forward_log_lines() -> None:
            for line in self._cluster.stream_log_lines(pod_name, container_status["name"], follow=True):
                log.info("%s | %s", pod_name.removeprefix(f"{self._job_name}-"), line.removeprefix(LOG_PREFIX))

        self._log_threads[container_id] = threading.Thread(target=forward_log_lines, daemon=True)
        self._log_threads[container_id].start()


def _find_true_condition(job: KubernetesObject, *condition_types: str) -> KubernetesObject | None:
    for condition in (job.get("status") or {}).get("conditions") or []:
        if condition["type"] in condition_types and condition["status"] == "True":
            return condition
    return None
