"""Builds, finds, resizes and deletes training jobs: PyTorchJobs of the training operator, or TrainJobs of Trainer."""

import copy
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.kubernetes.api_client import (
    POD,
    PYTORCH_JOB,
    TRAIN_JOB,
    KubernetesClient,
    KubernetesObject,
    ResourceKind,
)
from trainyard.distributed.kubernetes.names import (
    JOB_LABEL,
    QUEUE_LABEL,
    WORKER_RANGE_ANNOTATION,
    WRITER_LABEL,
    derive_job_name,
)
from trainyard.distributed.kubernetes.pods import PodSpecBuilder, build_owner_metadata
from trainyard.errors import InputError, TrainyardError, TransientError
from trainyard.schemas.settings.training import validate_worker_count

_FINISHED_JOB_TTL_SECONDS = 600
_DELETION_TIMEOUT_SECONDS = 180
_EXTRA_WORKER_LABEL = "trainyard/extra-worker"
#: The name of both the replicated job and the container in Trainer's torch-distributed runtime.
_RUNTIME_NODE_NAME = "node"
#: The pod fields that Trainer 2.1 lets a TrainJob override. Trainer 2.2 adds the security context.
_OVERRIDABLE_POD_FIELDS = ("serviceAccountName", "imagePullSecrets", "nodeSelector", "tolerations", "volumes")


class OperatorAdapter(ABC):
    """The interface to the controller that creates a job's pods."""

    kind: ClassVar[ResourceKind]
    #: The RBAC verbs that the launcher needs on `kind`.
    required_verbs: ClassVar[tuple[str, ...]]

    def __init__(self, cluster: KubernetesClient) -> None:
        self.cluster = cluster

    @abstractmethod
    def build_manifests(self, pod_builder: PodSpecBuilder, worker_config: WorkerConfig) -> list[KubernetesObject]:
        """Build the objects that together run `max_workers` workers."""

    @abstractmethod
    def find_jobs(self, name: str) -> list[KubernetesObject]:
        """Return the objects that make up the job `name`, starting with the one that holds `min_workers`."""

    @abstractmethod
    def is_queued(self, jobs: list[KubernetesObject]) -> bool:
        """Return whether `jobs`, a result of `find_jobs`, is suspended in a queue."""

    @abstractmethod
    def resize_jobs(self, jobs: list[KubernetesObject], worker_count: int) -> None:
        """Make `jobs`, a result of `find_jobs`, run `worker_count` workers in total."""

    @abstractmethod
    def replace_failed_job(self, job: KubernetesObject) -> bool:
        """Replace `job` if a new one could succeed, and return whether it was replaced."""

    def find_jobs_by_writer(self, name: str, writer_id: str) -> list[KubernetesObject]:
        """Return the result of `find_jobs` without the objects of other launchers, such as a retry of this step."""
        return [job for job in self.find_jobs(name) if job["metadata"]["labels"].get(WRITER_LABEL) == writer_id]


class PyTorchJobAdapter(OperatorAdapter):
    """Runs all workers as one elastic PyTorchJob of Kubeflow's training operator."""

    kind = PYTORCH_JOB
    required_verbs = ("create", "get", "delete")

    def build_manifests(self, pod_builder: PodSpecBuilder, worker_config: WorkerConfig) -> list[KubernetesObject]:
        return [build_pytorch_job(pod_builder, worker_config)]

    def find_jobs(self, name: str) -> list[KubernetesObject]:
        return [job] if (job := self.cluster.get_object(self.kind, name)) else []

    def is_queued(self, jobs: list[KubernetesObject]) -> bool:
        return bool(jobs[0]["spec"]["runPolicy"].get("suspend"))

    def resize_jobs(self, jobs: list[KubernetesObject], worker_count: int) -> None:
        # Patch the job itself, because Kubeflow's profile roles do not grant access to the scale subresource.
        patch = {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": worker_count}}}}
        self.cluster.patch_object(self.kind, jobs[0]["metadata"]["name"], patch)

    def replace_failed_job(self, job: KubernetesObject) -> bool:
        return False  # the operator restarts workers without limit, so a job fails only for a permanent cause


class TrainJobAdapter(OperatorAdapter):
    """Runs workers as TrainJobs of Kubeflow Trainer.

    A TrainJob cannot be resized. One base job therefore holds `min_workers`, and each additional worker is a separate
    job. The coordinator combines the workers of all jobs into one group.
    """

    kind = TRAIN_JOB
    required_verbs = ("create", "list", "delete")

    def build_manifests(self, pod_builder: PodSpecBuilder, worker_config: WorkerConfig) -> list[KubernetesObject]:
        settings = pod_builder.settings
        metadata, pod = _build_metadata_and_pod_template(pod_builder, worker_config)
        (container,) = pod["spec"]["containers"]
        spec: KubernetesObject = {
            "runtimeRef": {"name": "torch-distributed"},
            "trainer": {
                **{key: container[key] for key in ("image", "command", "env")},
                "numNodes": settings.min_workers,
                "numProcPerNode": settings.processes_per_worker,
                "resourcesPerNode": container["resources"],
            },
        }
        if self.cluster.has_spec_field(self.kind, "runtimePatches"):
            spec["runtimePatches"] = [_build_runtime_patch(pod)]
            spec["activeDeadlineSeconds"] = round(settings.timeout_seconds)
        else:
            spec["podTemplateOverrides"] = [_build_pod_template_override(pod)]
        base_job = _clone_train_job({"metadata": metadata, "spec": spec})
        extra_jobs = [_build_extra_worker_job(base_job) for _ in range(settings.min_workers, settings.max_workers)]
        return [base_job, *extra_jobs]

    def find_jobs(self, name: str) -> list[KubernetesObject]:
        """Return the base job, followed by the extra workers' jobs from oldest to newest."""
        jobs = self.cluster.list_objects(self.kind, JOB_LABEL, name)
        return sorted(
            (job for job in jobs if "deletionTimestamp" not in job["metadata"]),
            key=lambda job: (_EXTRA_WORKER_LABEL in job["metadata"]["labels"], job["metadata"]["creationTimestamp"]),
        )

    def is_queued(self, jobs: list[KubernetesObject]) -> bool:
        return bool(jobs[0]["spec"].get("suspend"))

    def resize_jobs(self, jobs: list[KubernetesObject], worker_count: int) -> None:
        base_job, *extra_jobs = jobs
        extra_worker_count = worker_count - base_job["spec"]["trainer"]["numNodes"]
        for job in extra_jobs[extra_worker_count:]:
            self.cluster.delete_object(self.kind, job)
        for _ in range(len(extra_jobs), extra_worker_count):
            self.cluster.create_object(self.kind, _build_extra_worker_job(base_job))

    def replace_failed_job(self, job: KubernetesObject) -> bool:
        # A TrainJob fails once it has lost a few pods, even if training is making progress.
        self.cluster.create_object(self.kind, _clone_train_job(job))
        self.cluster.delete_object(self.kind, job)
        return True


def detect_operator(cluster: KubernetesClient) -> OperatorAdapter:
    """Return the adapter for the installed operator. PyTorchJob takes precedence if both are installed."""
    for operator in (PyTorchJobAdapter(cluster), TrainJobAdapter(cluster)):
        if cluster.supports_kind(operator.kind):
            return operator
    raise TrainyardError(
        "the cluster has neither the PyTorchJob nor the TrainJob CRD: "
        "install Kubeflow's training operator (v1.9) or Kubeflow Trainer (2.1 or later)"
    )


def resize_job(cluster: KubernetesClient, name: str, worker_count: int) -> None:
    """Resize the job `name`. Raise `InputError` if it does not exist, or `worker_count` is outside its range."""
    operator = detect_operator(cluster)
    jobs = operator.find_jobs(name)
    if not (worker_range := jobs and jobs[0]["metadata"].get("annotations", {}).get(WORKER_RANGE_ANNOTATION)):
        raise InputError(f"namespace {cluster.namespace!r} has no {operator.kind.name} {name!r} created by trainyard")
    validate_worker_count(worker_count, *map(int, worker_range.split(":")))
    operator.resize_jobs(jobs, worker_count)


def delete_existing_objects(
    cluster: KubernetesClient, kind: ResourceKind, name: str, find_objects: Callable[[str], list[KubernetesObject]]
) -> None:
    """Delete the objects that `find_objects(name)` returns, and wait until they and their worker pods are gone."""
    deadline = time.monotonic() + _DELETION_TIMEOUT_SECONDS
    while (existing_objects := find_objects(name)) or cluster.list_objects(POD, JOB_LABEL, name):
        for existing_object in existing_objects:
            cluster.delete_object(kind, existing_object)
        if time.monotonic() > deadline:
            raise TransientError(
                f"the previous {kind.name} {name} or its pods were not deleted within {_DELETION_TIMEOUT_SECONDS} s"
            )
        time.sleep(0.5)


def delete_current_job(config: WorkerConfig) -> None:
    """Delete the job of this worker. A worker calls this when its launcher is unreachable."""
    operator = detect_operator(KubernetesClient())
    for job in operator.find_jobs_by_writer(derive_job_name(config.run_uri), config.writer_id):
        operator.cluster.delete_object(operator.kind, job)


def build_pytorch_job(pod_builder: PodSpecBuilder, worker_config: WorkerConfig) -> KubernetesObject:
    settings = pod_builder.settings
    metadata, pod = _build_metadata_and_pod_template(pod_builder, worker_config)
    spec = {
        "nprocPerNode": str(settings.processes_per_worker),
        "elasticPolicy": {
            "minReplicas": settings.min_workers,
            "maxReplicas": settings.max_workers,
            "rdzvHost": worker_config.coordinator_host,
            "rdzvPort": worker_config.coordinator_port,
        },
        # `backoffLimit` is omitted, because it sums the restarts of all pods. The launcher detects a crash loop by
        # the absence of progress instead.
        "runPolicy": {
            "cleanPodPolicy": "Running",
            "activeDeadlineSeconds": round(settings.timeout_seconds),
            "ttlSecondsAfterFinished": _FINISHED_JOB_TTL_SECONDS,
            "suspend": bool(settings.queue),
            # Without `minAvailable`, a gang scheduler would wait until all `max_workers` pods can be scheduled.
            "schedulingPolicy": {"minAvailable": settings.min_workers},
        },
        "pytorchReplicaSpecs": {
            "Worker": {"replicas": settings.max_workers, "restartPolicy": "OnFailure", "template": pod}
        },
    }
    return {"apiVersion": PYTORCH_JOB.api_version, "kind": PYTORCH_JOB.name, "metadata": metadata, "spec": spec}


def _build_metadata_and_pod_template(
    pod_builder: PodSpecBuilder, worker_config: WorkerConfig
) -> tuple[KubernetesObject, KubernetesObject]:
    settings = pod_builder.settings
    name = derive_job_name(worker_config.run_uri)
    labels = {JOB_LABEL: name, WRITER_LABEL: worker_config.writer_id}
    metadata: KubernetesObject = {
        "name": name,
        "labels": labels | ({QUEUE_LABEL: settings.queue} if settings.queue else {}),
        "annotations": {WORKER_RANGE_ANNOTATION: f"{settings.min_workers}:{settings.max_workers}"},
    }
    if pod_builder.namespace:
        metadata["namespace"] = pod_builder.namespace
    if pod_builder.launcher_pod:
        metadata |= build_owner_metadata(pod_builder.launcher_pod)
    return metadata, pod_builder.build_worker_pod(labels, worker_config.python_arguments)


def _build_pod_template_override(pod: KubernetesObject) -> KubernetesObject:
    """Convert the template `pod` to an entry of `podTemplateOverrides`, for Trainer 2.1."""
    spec = {key: pod["spec"][key] for key in _OVERRIDABLE_POD_FIELDS}
    spec["containers"] = [{"name": _RUNTIME_NODE_NAME, "volumeMounts": pod["spec"]["containers"][0]["volumeMounts"]}]
    return {"targetJobs": [{"name": _RUNTIME_NODE_NAME}], "metadata": pod["metadata"], "spec": spec}


def _build_runtime_patch(pod: KubernetesObject) -> KubernetesObject:
    """Convert the template `pod` to an entry of `runtimePatches`, for Trainer 2.2 and later."""
    spec = _build_pod_template_override(pod)["spec"] | {"securityContext": pod["spec"]["securityContext"]}
    spec["containers"][0]["securityContext"] = pod["spec"]["containers"][0]["securityContext"]
    pod_template = {"metadata": pod["metadata"], "spec": spec}
    jobs = [{"name": _RUNTIME_NODE_NAME, "template": {"spec": {"template": pod_template}}}]
    return {"manager": "trainyard/launcher", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}


def _clone_train_job(job: KubernetesObject) -> KubernetesObject:
    """Build a TrainJob with the settings of `job` and a new name, because a deleted job's pods may still exist."""
    copied_keys = ("namespace", "labels", "annotations", "ownerReferences")
    metadata = {key: copy.deepcopy(value) for key, value in job["metadata"].items() if key in copied_keys}
    metadata["name"] = f"{metadata['labels'][JOB_LABEL]}-{secrets.token_hex(3)}"
    spec = copy.deepcopy(job["spec"]) | {"suspend": QUEUE_LABEL in metadata["labels"]}
    return {"apiVersion": TRAIN_JOB.api_version, "kind": TRAIN_JOB.name, "metadata": metadata, "spec": spec}


def _build_extra_worker_job(base_job: KubernetesObject) -> KubernetesObject:
    job = _clone_train_job(base_job)
    job["metadata"]["labels"][_EXTRA_WORKER_LABEL] = "true"
    job["spec"]["trainer"]["numNodes"] = 1
    return job
