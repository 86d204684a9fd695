"""A fake training-operator v1.9, which creates each PyTorchJob's Pods and Services with the real operator's quirks."""

import copy
import re
import threading
from contextlib import contextmanager

from trainyard.distributed.kubernetes.api_client import POD, PYTORCH_JOB, KubernetesApiError, ResourceKind

SERVICE = ResourceKind("Service", "v1")
JOB_NAME_LABEL, REPLICA_INDEX_LABEL = "training.kubeflow.org/job-name", "training.kubeflow.org/replica-index"


def validate_pytorch_job(job):
    """Assert the requirements of the real webhook and controller that the CRD's schema does not check."""
    spec = job["spec"]
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,51}", job["metadata"]["name"])
    assert list(spec["pytorchReplicaSpecs"]) == ["Worker"]
    worker_spec, policy = spec["pytorchReplicaSpecs"]["Worker"], spec["elasticPolicy"]
    assert [container["name"] for container in worker_spec["template"]["spec"]["containers"]] == ["pytorch"]
    assert policy["minReplicas"] <= worker_spec["replicas"] <= policy["maxReplicas"]
    # A gang scheduler would otherwise wait for every replica.
    assert spec["runPolicy"]["schedulingPolicy"]["minAvailable"] == policy["minReplicas"]
    assert policy.get("rdzvConf") != []
    assert "nProcPerNode" not in policy
    assert spec["nprocPerNode"].isdecimal()


def _reconcile_job(cluster, job):
    validate_pytorch_job(job)
    name, worker_spec = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]["Worker"]
    pods = {
        int(pod["metadata"]["labels"][REPLICA_INDEX_LABEL]): pod
        for pod in cluster.list_objects(POD, JOB_NAME_LABEL, name)
    }
    condition_types = [condition["type"] for condition in job.get("status", {}).get("conditions", [])]
    # The real operator marks the job as succeeded as soon as any pod exits with code 0.
    succeeded = "Succeeded" in condition_types or any(pod["status"]["phase"] == "Succeeded" for pod in pods.values())
    state = "Succeeded" if succeeded else "Suspended" if job["spec"]["runPolicy"].get("suspend") else "Running"
    desired_indices = range(worker_spec["replicas"] if state == "Running" else 0)
    for index, pod in pods.items():
        if index not in desired_indices and pod["status"]["phase"] != "Succeeded":
            cluster.delete_object(POD, pod)
    for index in set(desired_indices) - set(pods):
        _create_worker(cluster, job, index)
    if condition_types != ["Created", state]:
        conditions = [{"type": condition_type, "status": "True"} for condition_type in ("Created", state)]
        path = f"{PYTORCH_JOB.api_path}/namespaces/{cluster.namespace}/pytorchjobs/{name}/status"
        cluster.send_request("PATCH", path, {"status": {"conditions": conditions, "replicaStatuses": {}}})


def _create_worker(cluster, job, index):
    name, policy = job["metadata"]["name"], job["spec"]["elasticPolicy"]
    worker_spec = job["spec"]["pytorchReplicaSpecs"]["Worker"]
    labels = {JOB_NAME_LABEL: name, REPLICA_INDEX_LABEL: str(index), "training.kubeflow.org/replica-type": "worker"}
    owner = {
        "apiVersion": job["apiVersion"],
        "kind": job["kind"],
        "name": name,
        "uid": job["metadata"]["uid"],
        "controller": True,
    }
    metadata = {"name": f"{name}-worker-{index}", "ownerReferences": [owner]}
    variables = {
        "PYTHONUNBUFFERED": "1",
        "PET_NNODES": f"{policy['minReplicas']}:{policy['maxReplicas']}",
        "PET_NPROC_PER_NODE": job["spec"]["nprocPerNode"],
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": f"{policy['rdzvHost']}:{policy['rdzvPort']}",
    }
    pod = copy.deepcopy(worker_spec["template"])
    pod["metadata"] |= metadata | {"labels": pod["metadata"]["labels"] | labels}
    pod["spec"]["restartPolicy"] = worker_spec["restartPolicy"]
    pod["spec"]["containers"][0]["env"] += [{"name": key, "value": value} for key, value in variables.items()]
    cluster.create_object(POD, pod)
    service = {"clusterIP": "None", "selector": labels, "ports": [{"name": "pytorchjob-port", "port": 23456}]}
    cluster.create_object(SERVICE, {"metadata": metadata | {"labels": labels}, "spec": service})


@contextmanager
def run_training_operator(cluster):
    """Reconcile the PyTorchJobs in the namespace on a background thread while the block runs."""
    stop_event = threading.Event()
    jobs_path = f"{PYTORCH_JOB.api_path}/namespaces/{cluster.namespace}/pytorchjobs"

    def reconcile_until_stopped():
        while not stop_event.wait(0.3):
            for job in cluster.send_request("GET", jobs_path)["items"]:
                try:
                    _reconcile_job(cluster, job)
                except KubernetesApiError as error:
                    if error.status not in (404, 409):  # These indicate a concurrent change to the job.
                        raise

    thread = threading.Thread(target=reconcile_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
