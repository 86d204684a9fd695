"""The names and labels of trainyard's Kubernetes objects."""

import hashlib
import os

ROLE_LABEL = "trainyard/role"
LAUNCHER_ROLE = "launcher"
WORKER_ROLE = "worker"
JOB_LABEL = "trainyard/job"
WRITER_LABEL = "trainyard/writer"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
#: The job's minimum and maximum worker count, as `MIN:MAX`.
WORKER_RANGE_ANNOTATION = "trainyard/workers"
#: The name that Argo, and therefore KFP, uses for the container that runs a step.
STEP_CONTAINER = "main"
POD_NAME_VARIABLE = "TRAINYARD_POD_NAME"
#: The service account in manifests/rbac, for launchers that run outside a pipeline.
SERVICE_ACCOUNT = "trainyard"
#: If this secret exists in the namespace, its `MLFLOW_*` keys become environment variables of every step.
MLFLOW_SECRET = "trainyard-mlflow"
#: The .invalid domain cannot be registered, so this name never resolves to a third party's image.
PLACEHOLDER_IMAGE = "registry.invalid/trainyard:set-your-image"


def get_current_pod_name() -> str | None:
    """Return the name of this process's pod, or None unless KFP or trainyard created the pod."""
    return os.environ.get("KFP_POD_NAME") or os.environ.get(POD_NAME_VARIABLE)


def derive_job_name(run_uri: object) -> str:
    """Derive a job name from the run's URI alone, so that a retried step finds the job of the previous attempt."""
    return f"trainyard-{hashlib.sha256(str(run_uri).partition('://')[2].encode()).hexdigest()[:12]}"
